"""The environment of an OpenEnv server."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from pydantic import PositiveFloat, PositiveInt

from sapwood.adapters.openenv.server import ServerError, Session, StepResult, server_info, server_splits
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
SHOWN_PROBLEMS = 3  # of an action that the server refuses


class OpenEnv(Env):
    """A remote environment. A task is the arguments of its `reset`, and the steps' rewards add up."""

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
        self.url = url.rstrip("/")
        self.show = show
        self.full_reward = full_reward
        self.size = size
        self.info = server_info(self.url)  # which stays cached while an environment holds it
        fields = self.info.observation_fields
        for name in show:
            if name not in fields:
                raise InputError(f"env.show: an observation has no {name}. {suggest(name, fields)}", "state")
        self.is_mcp = bool(self.info.tools)
        self.accepts_text = self.is_mcp
        self.text_field: str | None = None
        self._choose_action_format()
        self.session = Session(self.url)
        self.total_reward = 0.0

    def tasks(self) -> Iterator[Task]:
        splits = server_splits(self.url)
        if not splits:
            yield from generate_tasks(lambda rng: {"seed": rng.randrange(1 << 30)}, self.size or SEEDS)
        for split in splits:
            # A server's only split is split again by us, whatever its name.
            our_split = SPLIT_NAMES.get(split.kind, "validation") if len(splits) > 1 else "train"
            for index in range(split.count)[: self.size]:
                yield Task(f"{split.name}/{index}", {"split": split.name, "index": index}, our_split)

    async def reset(self, task: Task, seed: int) -> str:
        arguments = {name: value for name, value in task.data.items() if name != "reference"}
        # One seed for all of a task's episodes, or a group would compare different problems.
        result = await self.session.open("reset", {"seed": 0, **arguments})
        return self._describe(result.observation)

    async def step(self, action: Action) -> Step:
        if self.text_field:
            return await self._send({self.text_field: action.text.strip()})
        steps = []
        for call in action.calls:
            request = dict(call.arguments)
            if self.is_mcp:
                request = {"type": "call_tool", "tool_name": call.name, "arguments": request}
            steps.append(await self._send(request))
            if steps[-1].done:
                break
        return join_steps(steps) if steps else Step(done=True)

    def verify(self, task: Task) -> Score:
        return as_score(self.total_reward, self.total_reward / self.full_reward)

    async def close(self) -> None:
        await self.session.close()

    def reference(self, task: Task) -> Sequence[str] | None:
        return task.data.get("reference")

    def _choose_action_format(self) -> None:
        """Offer an MCP server's tools, plain text for an action of one text field, or else the tool `act`."""
        if self.is_mcp:
            self.tools = [
                tool_from_schema(tool["name"], tool["description"], tool["input_schema"])
                for tool in self.info.tools
            ]
            self.instructions = "Use the tools as you need them. When you are done, say so without a call."
            return
        act = _as_tool(self.info.action)
        self.text_field = _only_text_field(act)
        if self.text_field:
            description = act.schema_of(self.text_field).get("description")
            explanation = f" ({description})" if description else ""
            self.instructions = f"Reply with only the {self.text_field}{explanation}."
        else:
            self.tools = [act]

    async def _send(self, action: Mapping[str, Any]) -> Step:
        try:
            result = await self.session.ask("step", action)
        except ServerError as error:
            if error.code != "VALIDATION_ERROR":
                raise
            shown = error.problems[:SHOWN_PROBLEMS]
            problems = [f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}." for problem in shown]
            return Step(" ".join(problems), status="invalid")
        self.total_reward += result.reward or 0.0
        return _tool_step(result) if self.is_mcp else Step(self._describe(result.observation), result.done)

    def _describe(self, observation: Mapping[str, Any]) -> str:
        """Return the fields in `show` as text, or else all but `metadata`, unless there is nothing else."""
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


def _only_text_field(act: Tool) -> str | None:
    """Return the action's field, if it has just one and that takes any text."""
    if len(act.parameters) != 1:
        return None
    (name,) = act.parameters
    schema = act.schema_of(name)
    return name if schema.get("type") == "string" and "enum" not in schema else None


def _tool_step(result: StepResult) -> Step:
    """Convert the result of an MCP tool."""
    error = result.observation.get("error")
    if error:
        if error["error_type"] in ("transport_error", "timeout"):
            raise RunError(f"a tool of the OpenEnv server failed: {error['message']:.300}", "state")
        has_run = error["error_type"] == "execution_error"
        return Step(error["message"], result.done, "tool_error" if has_run else "invalid")
    value = result.observation.get("result")
    if isinstance(value, dict) and isinstance(value.get("content"), list):
        value = "\n".join(part.get("text", f"[{part.get('type')}]") for part in value["content"])
    return Step("Done." if value in (None, "") else as_text(value), result.done)
