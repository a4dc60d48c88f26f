"""One task as the model will see it, and what was taken from its file. No model is needed."""

import contextlib
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NoReturn, cast

from sapwood.chat.endpoint import Endpoint
from sapwood.config.settings import Recipe
from sapwood.core.message import Message
from sapwood.core.task import Task
from sapwood.envs.datasets.task_set import TaskSet
from sapwood.envs.files.rows import plain_name
from sapwood.envs.live import Outage
from sapwood.eval.check_report import Preview, ShownMessage
from sapwood.harness.conversation import SamplingContext
from sapwood.harness.endpoint_client import EndpointClient
from sapwood.harness.harness import Harness
from sapwood.harness.trace import Trace
from sapwood.rollout.harnesses import prompt_for
from sapwood.rollout.loaded_env import LoadedEnv

_ANSWERS = (
    "answer",
    "query",
    "test",
    "result",
    "box",
)  # what environments call the column that they score by


class _FirstRequest(Exception):
    def __init__(self, messages: Sequence[Message]) -> None:
        self.messages = messages


@dataclass(frozen=True)
class _Recorder(EndpointClient):
    """Stands where the model would, and ends the episode at its first request."""

    past: Sequence[Message] = field(default=(), kw_only=True)
    out_of_room = False
    prefill = ""

    def new_conversation(self, past: Sequence[Message] = ()) -> "_Recorder":  # type: ignore[override]
        return replace(self, past=past)

    def copy(self) -> "_Recorder":
        return self

    async def reply(
        self, messages: Sequence[Message], context: SamplingContext, choices: Sequence[str] = ()
    ) -> NoReturn:
        raise _FirstRequest([*self.past, *messages])


async def preview(loaded_env: LoadedEnv, recipe: Recipe) -> Preview:
    task_set = loaded_env.tasks
    task = (task_set.split("train") or task_set.tasks)[0]
    messages, tools = await _first_request(loaded_env, recipe, task)
    spelt = {plain_name(name): name for name in getattr(task.data, "stored", ())}
    read = task_set.file_report.sources if task_set.file_report else {}
    sources = {ours: tuple(spelt.get(name, name) for name in theirs) for ours, theirs in read.items()}
    scored_by = next((name for name in _ANSWERS if name in sources), None)
    answer = task.data.get(scored_by) if scored_by else None
    if scored_by in (None, "answer"):
        with contextlib.suppress(Exception):  # the checks report that
            answer = task_set.env.expected(task)
    return Preview(
        env=loaded_env.label,
        task=task.id,
        messages=tuple(ShownMessage(m.speaker, "[image]\n" * len(m.images) + m.text) for m in messages),
        tools=tools,
        answer=None
        if answer is None
        else "\n".join(map(str, answer if isinstance(answer, list) else [answer])),
        answer_column=sources[scored_by][0] if scored_by else None,
        columns=sources,
        unread_columns=_unread(task_set, spelt),
        left_out=task_set.file_report.left_out if task_set.file_report else (),
    )


async def _first_request(
    loaded_env: LoadedEnv, recipe: Recipe, task: Task
) -> tuple[Sequence[Message], tuple[str, ...]]:
    """With the names of the tools that go beside it. A team and a user's harness write their own requests."""
    if loaded_env.team or loaded_env.function:
        return (), ()
    prompt = prompt_for(loaded_env, recipe.harness, "hermes")
    client = _Recorder(recipe.harness, cast(Endpoint, None), prompt.call_format)
    with contextlib.suppress(Outage):  # the checks report that
        harness = Harness(recipe.harness, prompt, client).for_task(task)
        try:
            async with loaded_env.pool.open(task) as env:
                await harness.play(env, Trace(recipe.seed, recipe.rollout.temperature))
        except _FirstRequest as request:
            tools = harness.prompt.tools if harness.prompt.schemas else ()
            return request.messages, tuple(tool.name for tool in tools)
    return (), ()


def _unread(task_set: TaskSet, spelt: Mapping[str, str]) -> tuple[str, ...]:
    """A user's environment may read a column that it does not declare, so its source is searched for it."""
    if not task_set.file_report:
        return ()
    source, code = task_set.source, ""
    if not source.kind.__module__.startswith("sapwood."):
        with contextlib.suppress(OSError, TypeError):
            code = Path(inspect.getfile(source.kind)).read_text(encoding="utf-8").lower()

    def is_read(name: str) -> bool:
        if f'"{name}"' in code or f"'{name}'" in code:
            return True
        return any(rewards.reads(spelt.get(name, name)) for rewards in source.rewards)

    return tuple(spelt.get(name, name) for name in task_set.file_report.unread if not is_read(name))
