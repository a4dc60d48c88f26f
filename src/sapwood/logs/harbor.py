"""The reader of Harbor's trajectories, in its format ATIF.

A trial is a folder with agent/trajectory.json, and with result.json, which has the reward.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from sapwood.core.episode import Ending, Failure
from sapwood.logs.conversations import read_chat, tool_names
from sapwood.logs.lines import read_document
from sapwood.logs.records import Rollout
from sapwood.logs.values import lookup, numbers_in, task_name, to_count, to_dict, to_list, to_text

_RESULT = "result.json"
_PLAIN_NAME = re.compile(r"\w[\w .-]{0,200}", re.ASCII)
_ROLES = {"agent": "assistant", "user": "user"}
_LIMITS: dict[str, Ending] = {
    "AgentTimeoutError": "turn_cap",
    "ContextLengthExceededError": "context_limit",
    "OutputLengthExceededError": "token_cap",
}


def read_trajectories(paths: Sequence[Path], notes: Counter[str]) -> Iterator[Rollout]:
    """Yield a rollout for each trial or lone trajectory. `paths` are trajectories and results."""
    folders_with_main = {path.parent for path in paths if path.name == "trajectory.json"}
    started_trials = {path.parent.parent for path in paths if path.parent.name == "agent"}
    for path in paths:
        if path.name == _RESULT:
            if path.parent not in started_trials:  # it failed to start, and has no trajectory
                result = to_dict(read_document(path, notes))
                yield _rollout(f"{path.parent.name}/{_RESULT}", [{}], result)
            continue
        # A trial's other files continue its trajectory.json, or are those of a model that summarised it.
        is_side_file = path.name.startswith("trajectory.") and path.stem != "trajectory"
        if is_side_file and path.parent in folders_with_main:
            continue
        parts = _with_continuations(path, notes)
        trial = path.parent.parent
        if path.parent.name == "agent" and (trial / _RESULT).is_file():
            result = to_dict(read_document(trial / _RESULT, notes))
            yield _rollout(f"{trial.name}/agent/{path.name}", parts, result)
        else:
            yield _rollout(path.name, parts, {})


def _rollout(place: str, parts: Sequence[Mapping[str, Any]], result: Mapping[str, Any]) -> Rollout:
    messages = [message for step in _steps(parts) for message in _messages(step)]
    prompt, moves = read_chat(messages, tool_names(lookup(parts[0], "agent.tool_definitions")))
    channels = numbers_in(to_dict(lookup(result, "verifier_result.rewards")))
    total = sum(channels.values()) if channels else None
    reward = channels.pop("reward", total)
    error = to_text(lookup(result, "exception_info.exception_type"))
    failure = Failure("state", error) if error and reward is None else None
    ending: Ending = "failure" if failure else _LIMITS.get(error, "done")
    return Rollout(
        place=place,
        task=to_text(result.get("task_name")) or task_name(prompt),
        prompt=prompt,
        moves=moves,
        reward=reward,
        channels=channels,
        ending=ending if result else None,
        tokens=to_count(lookup(parts[-1], "final_metrics.total_completion_tokens")),
        failure=failure,
        harness=to_text(lookup(parts[0], "agent.name")),
    )


def _with_continuations(path: Path, notes: Counter[str]) -> list[Mapping[str, Any]]:
    """Read a trajectory and the files that continue it. Only those beside it are followed, each once."""
    parts: dict[str, Mapping[str, Any]] = {}
    name = path.name
    while True:
        parts[name] = to_dict(read_document(path.with_name(name), notes))
        name = to_text(parts[name].get("continued_trajectory_ref"))
        if name in parts or not _PLAIN_NAME.fullmatch(name) or not path.with_name(name).is_file():
            break
    if name:
        notes["Trajectories that continue in a file which is not beside them"] += 1
    return list(parts.values())


def _steps(parts: Sequence[Mapping[str, Any]]) -> Iterator[Mapping[str, Any]]:
    """Yield each step once. Of the context that was copied in, only the first file's prompt is kept."""
    for index, part in enumerate(parts):
        for step in map(to_dict, to_list(part.get("steps"))):
            is_prompt = index == 0 and step.get("source") != "agent"
            if is_prompt or not step.get("is_copied_context"):
                yield step


def _messages(step: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield a step as OpenAI messages: its own, and one for each result."""
    observation = to_dict(step.get("observation"))
    source = to_text(step.get("source"))
    if source in _ROLES or not observation:
        role = _ROLES.get(source, "system")
        yield {"role": role, "content": step.get("message"), "tool_calls": step.get("tool_calls")}
    for result in map(to_dict, to_list(observation.get("results")) or [observation]):
        if result.get("content") is not None:
            yield {"role": "tool", "content": result["content"], "tool_call_id": result.get("source_call_id")}
