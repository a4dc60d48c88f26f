"""An environment of Prime Intellect's package `verifiers`, which plays its own loop and gives the score."""

import asyncio
import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import JsonValue, PositiveFloat, PositiveInt

from sapwood.adapters.verifiers.process import as_key, guest_for
from sapwood.adapters.verifiers.sapwood_guest import wire
from sapwood.core.correctness import named_for_correctness
from sapwood.core.env import Action, Env, Opening, Step
from sapwood.core.episode import Score
from sapwood.core.errors import RunError
from sapwood.core.task import Column, Task
from sapwood.envs.rewards.success import as_score
from sapwood.envs.tools import tool_from_schema


class Verifiers(Env):
    """`id` names a taskset, or a module with `load_environment`. `config` has its settings."""

    accepts_text = accepts_cut_replies = True

    def __init__(
        self,
        id: str,
        config: dict[str, JsonValue] | None = None,
        python: str = sys.executable,
        size: PositiveInt | None = None,
        full_reward: PositiveFloat | None = None,
    ) -> None:
        self.id, self.full_reward = id, full_reward
        self.guest = guest_for(str(Path(python).expanduser()), id, config or {}, size)
        functions = [tool["function"] for tool in self.guest.ready.tools]
        self.tools = [tool_from_schema(f["name"], f.get("description"), f["parameters"]) for f in functions]
        # In a game, all tasks may open with the same words.
        self.columns = [Column("prompt", required=False, identifies=self.guest.prompts_differ)]
        self.writer: asyncio.StreamWriter | None = None
        self.has_replied = False
        self.heard: wire.Ask | wire.Verdict | wire.Fault

    def tasks(self) -> Iterator[Task]:
        """One that the package both trains and evaluates on is held out, unless all are."""
        ready, places = self.guest.ready, sorted(self.guest.places.values())
        boundary = len(ready.tasks) - ready.held_out
        for place in places:
            yield Task(str(place), ready.tasks[place], "test" if places[0] < boundary <= place else "train")

    async def reset(self, task: Task, seed: int) -> Opening:
        if (place := self.guest.places.get(as_key(dict(task.data)))) is None:
            raise RunError(f"{self.id} has no such task. It brings its own, so leave out env.tasks", "tasks")
        self.reader, self.writer = await asyncio.open_connection(
            "127.0.0.1", self.guest.ready.port, limit=wire.MAX_LINE_BYTES
        )
        if not isinstance(heard := await self._tell(wire.Begin(self.guest.secret, place)), wire.Ask):
            cause = heard.cause if isinstance(heard, wire.Fault) else "it never asked the model"
            raise RunError(f"{self.id} failed: {cause}", "state")
        return [{"role": message["role"], "content": _text(message)} for message in heard.messages]

    async def step(self, action: Action) -> Step:
        self.has_replied = True
        calls = [{"name": call.name, "arguments": dict(call.arguments)} for call in action.calls]
        heard = await self._tell(wire.Reply(action.text, action.with_reasoning, calls))
        if not isinstance(heard, wire.Ask):
            return Step(done=True)
        texts = [_text(message) for message in heard.messages]
        last = max(len(calls), 1) - 1  # what a user adds goes with the last result
        return Step([*texts[:last], "\n\n".join(texts[last:])])

    async def verify(self, task: Task) -> Score:
        if not self.has_replied:  # as after malformed calls alone; rewards count on a last message
            await self.step(Action(""))
        heard = await self._tell(wire.Stop()) if isinstance(self.heard, wire.Ask) else self.heard
        if isinstance(heard, wire.Fault):
            raise RunError(f"{self.id} failed: {heard.cause}", "verifier")
        assert isinstance(heard, wire.Verdict)
        passed = {name: score >= 1 for name, score in heard.parts.items()}
        judges = [] if self.full_reward else named_for_correctness(heard.parts)
        judge = next(iter(judges), None)
        success = heard.parts[judge] if judge else heard.reward / (self.full_reward or 1.0)
        score = as_score(heard.reward, success)
        return replace(score, assertions=passed, rewards=heard.parts, judged_by=judge)

    async def close(self) -> None:
        if self.writer:
            self.writer.close()

    async def _tell(self, record: object) -> wire.Ask | wire.Verdict | wire.Fault:
        assert self.writer
        self.writer.write(wire.encoded(record))
        if not (line := await self.reader.readline()):
            raise RunError(f"the process of {self.id} was lost: {self.guest.cause_of_exit()}", "state")
        self.heard = wire.decoded(line)
        if isinstance(self.heard, wire.Fault) and not self.heard.in_scoring:
            raise RunError(f"{self.id} failed: {self.heard.cause}", "state")
        return self.heard


def _text(message: Mapping[str, Any]) -> str:
    if isinstance(content := message.get("content") or "", str):
        return content
    if others := [part["type"] for part in content if part["type"] != "text"]:
        raise RunError(f"a message holds {others[0]}, and only text is supported", "state")
    return "\n".join(part["text"] for part in content)
