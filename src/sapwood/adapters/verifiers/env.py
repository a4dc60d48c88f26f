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

GuestMessage = wire.AssistantRequest | wire.EpisodeScore | wire.EnvFailure


class Verifiers(Env):
    """The taskset `id`, or the module `id` with its `load_environment`. `config` has its settings."""

    accepts_text = True
    accepts_cut_replies = True

    def __init__(
        self,
        id: str,
        config: dict[str, JsonValue] | None = None,
        python: str = sys.executable,
        size: PositiveInt | None = None,
        full_reward: PositiveFloat | None = None,
    ) -> None:
        self.id = id
        self.full_reward = full_reward
        self.guest = guest_for(str(Path(python).expanduser()), id, config or {}, size)
        functions = [tool["function"] for tool in self.guest.loaded.tools]
        self.tools = [
            tool_from_schema(function["name"], function.get("description"), function["parameters"])
            for function in functions
        ]
        # In a game, all tasks may open with the same words.
        self.columns = [Column("prompt", required=False, identifies=self.guest.prompts_differ)]
        self.writer: asyncio.StreamWriter | None = None
        self.has_replied = False
        self.last_received: GuestMessage

    def tasks(self) -> Iterator[Task]:
        """Yield each task once. One that the package trains and evaluates on is held out, unless all are."""
        loaded = self.guest.loaded
        indexes = sorted(self.guest.task_indexes.values())
        first_held_out = len(loaded.tasks) - loaded.held_out
        has_training_tasks = indexes[0] < first_held_out
        for index in indexes:
            is_held_out = has_training_tasks and index >= first_held_out
            yield Task(str(index), loaded.tasks[index], "test" if is_held_out else "train")

    async def reset(self, task: Task, seed: int) -> Opening:
        index = self.guest.task_indexes.get(as_key(dict(task.data)))
        if index is None:
            raise RunError(f"{self.id} has no such task. It brings its own, so leave out env.tasks", "tasks")
        self.reader, self.writer = await asyncio.open_connection(
            "127.0.0.1", self.guest.loaded.port, limit=wire.MAX_LINE_BYTES
        )
        received = await self._exchange(wire.BeginEpisode(self.guest.secret, index))
        if not isinstance(received, wire.AssistantRequest):
            cause = received.cause if isinstance(received, wire.EnvFailure) else "it never asked the model"
            raise RunError(f"{self.id} failed: {cause}", "state")
        return [{"role": message["role"], "content": _text(message)} for message in received.messages]

    async def step(self, action: Action) -> Step:
        self.has_replied = True
        calls = [{"name": call.name, "arguments": dict(call.arguments)} for call in action.calls]
        received = await self._exchange(wire.AssistantReply(action.text, action.with_reasoning, calls))
        if not isinstance(received, wire.AssistantRequest):
            return Step(done=True)
        texts = [_text(message) for message in received.messages]
        last = max(len(calls), 1) - 1  # what a user adds goes with the last result
        return Step([*texts[:last], "\n\n".join(texts[last:])])

    async def verify(self, task: Task) -> Score:
        if not self.has_replied:  # as after malformed calls alone; rewards count on a last message
            await self.step(Action(""))
        if isinstance(self.last_received, wire.AssistantRequest):  # the episode was cut short
            await self._exchange(wire.StopEpisode())
        received = self.last_received
        if isinstance(received, wire.EnvFailure):
            raise RunError(f"{self.id} failed: {received.cause}", "verifier")
        assert isinstance(received, wire.EpisodeScore)
        passed = {name: score >= 1 for name, score in received.parts.items()}
        # Success comes from a reward that is named for correctness, unless `full_reward` gives the scale.
        judges = [] if self.full_reward else named_for_correctness(received.parts)
        judge = judges[0] if judges else None
        success = received.parts[judge] if judge else received.reward / (self.full_reward or 1.0)
        score = as_score(received.reward, success)
        return replace(score, assertions=passed, rewards=received.parts, judged_by=judge)

    async def close(self) -> None:
        if self.writer:
            self.writer.close()

    async def _exchange(self, record: object) -> GuestMessage:
        """Send a message to the guest, and return its next one."""
        assert self.writer
        self.writer.write(wire.encode(record))
        line = await self.reader.readline()
        if not line:
            raise RunError(f"the process of {self.id} was lost: {self.guest.cause_of_exit()}", "state")
        self.last_received = wire.decode(line)
        if isinstance(self.last_received, wire.EnvFailure) and not self.last_received.in_scoring:
            raise RunError(f"{self.id} failed: {self.last_received.cause}", "state")
        return self.last_received


def _text(message: Mapping[str, Any]) -> str:
    content = message.get("content") or ""
    if isinstance(content, str):
        return content
    for part in content:
        if part["type"] != "text":
            raise RunError(f"a message holds {part['type']}, and only text is supported", "state")
    return "\n".join(part["text"] for part in content)
