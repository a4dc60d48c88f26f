"""The tools of an MCP server, for the questions of a task file."""

import inspect
import json
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

from pydantic import PositiveFloat

from sapwood.adapters.mcp.connection import Connection, McpServer, tools_of
from sapwood.chat.models import ChatModel
from sapwood.config.base import KeyEnv, is_plain_url
from sapwood.core.env import Action, Opening, Step, ToolCall
from sapwood.core.episode import Score
from sapwood.core.errors import InputError, RunError, suggest
from sapwood.core.extras import optional
from sapwood.core.task import Task
from sapwood.envs.qa import QA
from sapwood.envs.questions import as_opening
from sapwood.envs.rewards import Reply, Rewards
from sapwood.envs.tools import join_steps


class Mcp(QA):
    """Questions to answer with a server's tools. A reply without a call is the answer.

    With `command`, each episode has a server of its own.
    """

    instructions = "Use the tools as you need them. Then give your answer, without a call."
    accepts_text = True

    def __init__(
        self,
        command: Sequence[str] = (),
        url: str | None = None,
        variables: Sequence[KeyEnv] = (),
        only: Sequence[str] = (),
        score_tool: str | None = None,
        verifier: Literal["exact", "numeric", "math", "judge"] | Rewards = "exact",
        success: str | None = None,
        full_reward: PositiveFloat | None = None,
        judge: ChatModel | None = None,
        rubric: list[str] | dict[str, PositiveFloat] | None = None,
    ) -> None:
        super().__init__(verifier, success, full_reward, judge, rubric)
        if bool(command) == bool(url) or (url and not is_plain_url(url)):
            raise InputError(
                'Give either env.command, as in ["python", "server.py"], or env.url, with no key in it.',
                "state",
            )
        for name in variables:
            if name not in os.environ:
                raise InputError(f"env.variables names {name}, which is not set. Export it.", "state")
        self.server = McpServer(tuple(command), tuple(variables), url)
        self.score_tool = score_tool
        offered = {tool.name: tool for tool in tools_of(self.server)}
        for wanted in (*only, score_tool):
            if wanted and wanted not in offered:
                raise InputError(f"{self.server} has no tool {wanted}. {suggest(wanted, offered)}", "state")
        shown = set(only or offered) - {score_tool}
        self.tools = [tool for name, tool in offered.items() if name in shown]
        self._scored_by = offered[score_tool] if score_tool else None
        if score_tool:  # then a task needs no answer
            self.columns = [replace(column, required=column.name == "question") for column in self.columns]
        self.connection = Connection(self.server)

    async def reset(self, task: Task, seed: int) -> Opening:  # type: ignore[override]
        self.client = await self.connection.open()
        return as_opening(task)

    async def step(self, action: Action) -> Step:  # type: ignore[override]
        if not action.calls:
            return super().step(action)
        return join_steps([await self._call(call) for call in action.calls])

    async def verify(self, task: Task) -> Score | Reply:  # type: ignore[override]
        if not self._scored_by:
            score = super().verify(task)
            return await score if inspect.isawaitable(score) else score
        available = {**task.data, "reply": self.action.text}
        arguments = {name: available[name] for name in self._scored_by.parameters if name in available}
        step = await self._call(ToolCall(self._scored_by.name, arguments))
        try:
            return Score(float(json.loads(str(step.observation))))
        except (ValueError, TypeError):
            raise RunError(
                f"{self.score_tool} gave {step.observation!r:.200}, and no number", "verifier"
            ) from None

    async def close(self) -> None:
        await self.connection.close()

    def reference(self, task: Task) -> Sequence[str] | None:
        """Prefer the column `reference`, which may list calls, in the line format, before the answer."""
        moves = task.data.get("reference")
        if isinstance(moves, list):
            return moves
        return None if self.score_tool else super().reference(task)

    async def _call(self, call: ToolCall) -> Step:
        errors = optional("mcp.shared.exceptions", "mcp")
        try:
            result = await self.client.call_tool(call.name, dict(call.arguments))
        except (errors.ConnectionClosedError, errors.RequestTimeoutError, errors.SessionNotFoundError):
            raise  # an outage, and no fault of the model's
        except errors.MCPError as error:
            return Step(str(error), status="invalid")
        text = "\n".join(map(_as_text, result.content)) or json.dumps(result.structured_content or "Done.")
        return Step(text, status="tool_error" if result.is_error else "ok")


def _as_text(part: Any) -> str:
    """Return the text of a part of a result, or else a placeholder with its type."""
    content = getattr(part, "resource", part)
    text = getattr(content, "text", None)
    return f"[{part.type}]" if text is None else text
