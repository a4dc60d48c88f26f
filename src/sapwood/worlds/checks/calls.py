"""Making calls in a world, and watching what each does to its state."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sapwood.chat.calls import as_reply
from sapwood.core.env import ToolCall
from sapwood.core.episode import Failure, Score
from sapwood.core.task import Task
from sapwood.envs.live import Outage
from sapwood.envs.pool import EnvPool
from sapwood.envs.scripted import as_action
from sapwood.worlds.diff import Changes, changes
from sapwood.worlds.images import DbImage
from sapwood.worlds.world import CLOSINGS, World


@dataclass(frozen=True)
class Effect:
    call: ToolCall
    status: str
    result: str
    before: DbImage
    after: DbImage

    @property
    def accepted(self) -> bool:
        return self.status == "ok"

    @functools.cached_property
    def changes(self) -> Changes:
        return changes(self.before, self.after)

    def __str__(self) -> str:
        how = {"ok": "gives", "invalid": "is refused with"}.get(self.status, "fails with")
        return f"`{as_reply(self.call, None)[:120]}` {how} {self.result[:160]!r}"


@dataclass(frozen=True)
class CallTrace:
    effects: Sequence[Effect]
    score: Score | None = None
    failure: Failure | None = None  # of the verifier, or outside any call

    @property
    def solved(self) -> bool:
        return self.score is not None and self.score.solved

    @property
    def work(self) -> list[Effect]:
        """Without the call that ends it."""
        return [effect for effect in self.effects if effect.call.name not in CLOSINGS]

    @property
    def crash(self) -> Effect | None:
        return next((effect for effect in self.effects if effect.status == "tool_error"), None)


@dataclass(frozen=True)
class CallRunner:
    """It goes through the pool, so that a tool has the deadline and the isolation that it has in training."""

    world: World
    pool: EnvPool
    any_task: Task

    async def play(self, calls: Sequence[ToolCall], task: Task) -> CallTrace:
        return await self._play(calls, task, None)

    async def rehearse(self, calls: Sequence[ToolCall], start: DbImage) -> CallTrace:
        """From any state, and so without a score."""
        return await self._play(calls, self.any_task, start)

    async def _play(self, calls: Sequence[ToolCall], task: Task, start: DbImage | None) -> CallTrace:
        effects: list[Effect] = []
        try:
            async with self.pool.open(task) as live:
                await live.reset(0)
                if start:
                    await live.call("_enter", start)
                state = start or await live.call("_state")
                for call in calls:
                    action = as_action(call, self.world)
                    try:
                        step = await live.step(action)
                    except Outage as outage:
                        return CallTrace([*effects, Effect(call, "tool_error", str(outage), state, state)])
                    before, state = state, await live.call("_state")
                    state = before if state == before else state  # one copy in memory
                    effects.append(Effect(call, step.status, "\n".join(step.observation), before, state))
                    if step.done:
                        break
                return CallTrace(effects, None if start else await live.verify())
        except Outage as outage:
            return CallTrace(effects, failure=outage.failure)


def value_pattern(value: Any) -> re.Pattern[str]:
    """Of the whole value, so that 12 is not in 120 or 12.5, and is in 12.00."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        whole, _, fraction = f"{value:.10f}".rstrip("0").partition(".")
        digits = ",?".join(whole) + (rf"\.{fraction}0*" if fraction else r"(?:\.0+)?")
        return re.compile(rf"(?<!\d)(?<!\d\.){digits}(?!\.?\d)")
    return re.compile(rf"(?<!\w){re.escape(str(value))}(?!\w)", re.I)
