"""The readers of the library `verifiers`: its older results.jsonl, and the traces of its v1."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from sapwood.core.episode import AGENT, Ending, Failure
from sapwood.logs.conversations import as_chat, read_chat, tool_names
from sapwood.logs.lines import read_records
from sapwood.logs.records import Move, Rollout
from sapwood.logs.values import (
    lookup,
    numbers_in,
    single_answer,
    task_name,
    to_count,
    to_dict,
    to_finite,
    to_list,
    to_text,
)

# Numbers that are saved beside the rewards, and are none.
_NO_REWARD = re.compile(r"(^|_)(id|ms|calls|turns|tokens|step|timeouts?)$|^(is_|reward$|answer$|advantage$)")
_LIMITS: dict[str, Ending] = {
    "max_turns": "turn_cap",
    "max_turns_reached": "turn_cap",
    "prompt_too_long": "context_limit",
    "max_input_tokens": "context_limit",
    "max_total_tokens": "context_limit",
    "compaction_failed": "context_limit",
    "max_output_tokens": "token_cap",
    "max_total_completion_tokens_reached": "token_cap",
}


def read_results(path: Path, notes: Counter[str]) -> Iterator[Rollout]:
    """Yield the rollouts of a results.jsonl."""
    for place, row in read_records(path, notes):
        prompt_messages = as_chat(row.get("prompt"), "user")
        messages = [*prompt_messages, *as_chat(row.get("completion"), "assistant")]
        tools = tool_names(row.get("tool_defs") or lookup(row, "info.oai_tools"))
        prompt, moves = read_chat(messages, tools, len(prompt_messages))
        answer = single_answer(row.get("answer"))
        rollout = Rollout(
            place=place,
            # The older `id` does not match the prompt, and tasks may share one prompt.
            task=to_text(row.get("example_id")) or task_name(prompt, answer),
            prompt=prompt,
            moves=moves,
            tokens=to_count(lookup(row, "token_usage.output_tokens")),
            answer=answer,
        )
        if row.get("error"):  # an outage is saved as a reward of 0, which is left out here
            rollout.failure = _failure(row["error"])
            rollout.ending = "failure"
        else:
            numbers = numbers_in(to_dict(row.get("metrics")) or row)
            rollout.channels = {name: value for name, value in numbers.items() if not _NO_REWARD.search(name)}
            rollout.reward = to_finite(row.get("reward"))
            rollout.ending = _ending(row.get("stop_condition"), row.get("is_truncated"))
        yield rollout


def read_traces(path: Path, notes: Counter[str]) -> Iterator[Rollout]:
    """Yield the rollouts of a traces.jsonl, where a row has one trace for each agent, or is one itself."""
    for place, row in read_records(path, notes):
        traces = [to_dict(trace) for trace in to_list(row.get("traces"))] if "traces" in row else [row]
        first = traces[0] if traces else {}
        conversations = [_conversation(trace) for trace in traces]
        prompt = conversations[0][0] if conversations else ""
        calls = [to_dict(call) for call in to_list(first.get("calls"))]
        tokens = sum(to_count(lookup(call, "usage.completion_tokens")) or 0 for call in calls)
        rollout = Rollout(
            place=place,
            task=_task_id(row) or task_name(prompt),
            prompt=prompt,
            moves=[move for _, moves in conversations for move in moves],
            step=to_count(lookup(row, "run.work.step")),
            group=to_text(lookup(row, "group.id")),
            tokens=tokens or None,
            answer=single_answer(lookup(row, "task.data.answer")) if len(traces) == 1 else None,
            harness=to_text(lookup(first, "agent.config.harness.id")),
            held_out=lookup(row, "run.work.type") == "eval",
        )
        if row.get("ok", True):
            is_cut = calls[-1].get("finish_reason") == "length" if calls else None
            rollout.channels = _rewards(first)
            rollout.reward = sum(rollout.channels.values()) if rollout.channels else None
            rollout.ending = _ending(first.get("stop_condition"), is_cut)
        else:
            errors = to_list(row.get("errors"))
            last_error = errors[-1] if errors else None
            rollout.failure = _failure(last_error or "failed")
            rollout.ending = "failure"
        yield rollout


def _task_id(row: Mapping[str, Any]) -> str:
    for key in ("task.key", "task.hash", "task.data.idx"):
        task_id = to_text(lookup(row, key))
        if task_id:
            return task_id
    return ""


def _conversation(trace: Mapping[str, Any]) -> tuple[str, list[Move]]:
    """Return the prompt and the moves along the branch that ended last."""
    nodes = _last_branch([to_dict(node) for node in to_list(trace.get("nodes"))])
    sampled = [index for index, node in enumerate(nodes) if node.get("sampled")]
    messages = [node.get("message") for node in nodes]
    prompt, moves = read_chat(messages, tool_names(trace.get("tools")), in_prompt=min(sampled, default=0))
    role = to_text(lookup(trace, "agent.name")) or AGENT
    reward = sum(_rewards(trace).values())
    for move in moves:
        move.role = role
        move.reward = reward
    return prompt, moves


def _last_branch(nodes: list[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """Return the path from the root to the last node. Each node has the index of its parent."""
    path = []
    index = len(nodes) - 1
    while index >= 0:
        path.append(nodes[index])
        parent = to_count(nodes[index].get("parent"))
        if parent is None or parent >= index:  # the root, or damage that could lead in a circle
            break
        index = parent
    return path[::-1]


def _rewards(trace: Mapping[str, Any]) -> dict[str, float]:
    weighted = {}
    for name, reward in to_dict(trace.get("rewards")).items():
        score = to_finite(to_dict(reward).get("score"))
        if score is not None:
            weight = to_finite(reward.get("weight", 1)) or 0.0
            weighted[name] = score * weight
    return weighted


def _ending(stop_condition: Any, is_cut: Any) -> Ending | None:
    if stop_condition is None and is_cut is None:
        return None
    return _LIMITS.get(to_text(stop_condition), "token_cap" if is_cut else "done")


def _failure(error: Any) -> Failure:
    fields = [to_text(to_dict(error).get(key)) for key in ("error", "type", "message")]
    summary = ": ".join(filter(None, fields))
    return Failure("state", summary or to_text(error))
