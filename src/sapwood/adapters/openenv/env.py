"""The environment of an OpenEnv server."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from pydantic import PositiveFloat, PositiveInt

from sapwood.adapters.openenv.server import Refusal, Result, Session, offer_of, shelves_of
from sapwood.chat.calls import as_text
from sapwood.config.base import is_plain_url
from sapwood.core.env import Action, Env, Step, Tool
from sapwood.core.episode import Score
from sapwood.core.errors import InputError, RunError, suggest
from sapwood.core.extras import require
from sapwood.core.task import Task
from sapwood.envs.datasets.splits import SPLIT_NAMES, generate_tasks
from sapwood.envs.rewards.success import as_score
from sapwood.envs.tools import join_steps, tool_from_schema

SEEDS = 1000


class OpenEnv(Env):
    """A task is the arguments of the server's `reset`, and the reward is the sum of the steps'."""

    def __init__(
        self,
        url: str,
        show: Sequence[str] = (),
        full_reward: PositiveFloat = 1.0,
        size: PositiveInt | None = None,
    ) -> None:
        require("websockets", "openenv")
        if not is_plain_url(url):
            raise InputError("Give env.url as in http://127.0.0.1:8000, with no key in it.", "state")
        self.url, self.show, self.full_reward, self.size = url.rstrip("/"), show, full_reward, size
        self.offer = offer = offer_of(self.url)
        if unknown := [name for name in show if name not in offer.observed]:
            raise InputError(
                f"env.show: an observation has no {unknown[0]}. {suggest(unknown[0], offer.observed)}",
                "state",
            )
        self.is_mcp = self.accepts_text = bool(offer.tools)
        self.text_field: str | None = None
        if self.is_mcp:
            self.tools = [
                tool_from_schema(t["name"], t["description"], t["input_schema"]) for t in offer.tools
            ]
            self.instructions = "Use the tools as you need them. When you are done, say so without a call."
        elif field := _only_text(act := _as_tool(offer.action)):
            self.text_field = field
            meaning = act.schema_of(field).get("description")
            self.instructions = f"Reply with only the {field}{f' ({meaning})' if meaning else ''}."
        else:
            self.tools = [act]
        self.session, self.total = Session(self.url), 0.0

    def tasks(self) -> Iterator[Task]:
        if not (shelves := shelves_of(self.url)):
            yield from generate_tasks(lambda rng: {"seed": rng.randrange(1 << 30)}, self.size or SEEDS)
        for shelf in shelves:
            split = SPLIT_NAMES.get(shelf.kind, "validation") if len(shelves) > 1 else "train"
            for index in range(shelf.count)[: self.size]:
                yield Task(f"{shelf.name}/{index}", {"split": shelf.name, "index": index}, split)

    async def reset(self, task: Task, seed: int) -> str:
        arguments = {name: value for name, value in task.data.items() if name != "reference"}
        # One seed for all of a task's episodes, or a group would compare different problems.
        return self._shown((await self.session.open("reset", {"seed": 0, **arguments})).observation)

    async def step(self, action: Action) -> Step:
        if self.text_field:
            return await self._take({self.text_field: action.text.strip()})
        steps = []
        for call in action.calls:
            as_mcp = {"type": "call_tool", "tool_name": call.name, "arguments": dict(call.arguments)}
            steps.append(await self._take(as_mcp if self.is_mcp else dict(call.arguments)))
            if steps[-1].done:
                break
        return join_steps(steps) if steps else Step(done=True)

    def verify(self, task: Task) -> Score:
        return as_score(self.total, self.total / self.full_reward)

    async def close(self) -> None:
        await self.session.close()

    def reference(self, task: Task) -> Sequence[str] | None:
        return task.data.get("reference")

    async def _take(self, action: Mapping[str, Any]) -> Step:
        try:
            result = await self.session.ask("step", action)
        except Refusal as refusal:
            if refusal.code != "VALIDATION_ERROR":
                raise
            problems = [f"{'.'.join(map(str, p['loc']))}: {p['msg']}." for p in refusal.problems[:3]]
            return Step(" ".join(problems), status="invalid")
        self.total += result.reward or 0.0
        return _tool_step(result) if self.is_mcp else Step(self._shown(result.observation), result.done)

    def _shown(self, observation: Mapping[str, Any]) -> str:
        """`metadata` is for whoever runs the environment, unless there is nothing else."""
        if self.show:
            fields = {name: observation.get(name) for name in self.show}
        else:
            fields = {name: value for name, value in observation.items() if name != "metadata"}
            fields = fields or observation.get("metadata", {})
        return as_text(*fields.values()) if len(fields) == 1 else json.dumps(fields, ensure_ascii=False)


def _as_tool(action: Mapping[str, Any]) -> Tool:
    act = tool_from_schema("act", action.get("description"), action)
    return replace(
        act,
        parameters={name: schema for name, schema in act.parameters.items() if name != "metadata"},
        optional=[name for name in act.optional if name != "metadata"],
    )


def _only_text(act: Tool) -> str | None:
    """The action's field, if it has just one and that takes any text."""
    (name, *others) = act.parameters or [""]
    is_free = name and act.schema_of(name).get("type") == "string" and "enum" not in act.schema_of(name)
    return name if is_free and not others else None


def _tool_step(result: Result) -> Step:
    if error := result.observation.get("error"):
        if error["error_type"] in ("transport_error", "timeout"):
            raise RunError(f"a tool of the OpenEnv server failed: {error['message']:.300}", "state")
        has_run = error["error_type"] == "execution_error"
        return Step(error["message"], result.done, "tool_error" if has_run else "invalid")
    value = result.observation.get("result")
    if isinstance(value, dict) and isinstance(parts := value.get("content"), list):
        value = "\n".join(part.get("text", f"[{part.get('type')}]") for part in parts)
    return Step("Done." if value in (None, "") else as_text(value), result.done)
