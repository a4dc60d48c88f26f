"""Making calls in a world, and recording what each does to its state."""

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

_VERBS = {"ok": "gives", "invalid": "is refused with"}


@dataclass(frozen=True)
class Effect:
    """One call, its result, and the states before and after it."""

    call: ToolCall
    status: str
    result: str
    before: DbImage
    after: DbImage

    @property
    def accepted(self) -> bool:
        return self.status == "ok"

    @property
    def crashed(self) -> bool:
        return self.status == "tool_error"

    @functools.cached_property
    def changes(self) -> Changes:
        return changes(self.before, self.after)

    def __str__(self) -> str:
        verb = _VERBS.get(self.status, "fails with")
        return f"`{as_reply(self.call, None)[:120]}` {verb} {self.result[:160]!r}"


@dataclass(frozen=True)
class CallTrace:
    """The effects of a sequence of calls, and any score that it earned."""

    effects: Sequence[Effect]
    score: Score | None = None
    failure: Failure | None = None  # of the verifier, or outside any call

    @property
    def solved(self) -> bool:
        return self.score is not None and self.score.solved

    @property
    def work(self) -> list[Effect]:
        """The effects without the call that ends the episode."""
        return [effect for effect in self.effects if effect.call.name not in CLOSINGS]

    @property
    def crash(self) -> Effect | None:
        return next((effect for effect in self.effects if effect.crashed), None)


@dataclass(frozen=True)
class CallRunner:
    """Makes calls through the pool, so that a tool has the deadline and the isolation of training."""

    world: World
    pool: EnvPool
    any_task: Task  # to open an episode with, whose state is then replaced

    async def play(self, calls: Sequence[ToolCall], task: Task) -> CallTrace:
        """Make the calls in an episode of the task, and score it."""
        return await self._run(calls, task, start=None)

    async def run_from(self, start: DbImage, calls: Sequence[ToolCall]) -> CallTrace:
        """Make the calls from any state. No task belongs to that state, so there is no score."""
        return await self._run(calls, self.any_task, start)

    async def _run(self, calls: Sequence[ToolCall], task: Task, start: DbImage | None) -> CallTrace:
        effects: list[Effect] = []
        try:
            async with self.pool.open(task) as live:
                await live.reset(0)
                if start:
                    await live.call("_load_state", start)
                state = start or await live.call("_state")
                for call in calls:
                    action = as_action(call, self.world)
                    try:
                        step = await live.step(action)
                    except Outage as outage:
                        return CallTrace([*effects, Effect(call, "tool_error", str(outage), state, state)])
                    after = await live.call("_state")
                    if after == state:
                        after = state  # so that memory holds one copy
                    result = "\n".join(step.observation)
                    effects.append(Effect(call, step.status, result, before=state, after=after))
                    state = after
                    if step.done:
                        break
                score = None if start else await live.verify()
                return CallTrace(effects, score)
        except Outage as outage:
            return CallTrace(effects, failure=outage.failure)


def value_pattern(value: Any) -> re.Pattern[str]:
    """Return a pattern for the whole value in a text: 12 is in 12.00, but not in 120 or 12.5."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        whole, _, fraction = f"{value:.10f}".rstrip("0").partition(".")
        digits = ",?".join(whole)  # commas may part the thousands
        decimals = rf"\.{fraction}0*" if fraction else r"(?:\.0+)?"
        return re.compile(rf"(?<!\d)(?<!\d\.){digits}{decimals}(?!\.?\d)")
    return re.compile(rf"(?<!\w){re.escape(str(value))}(?!\w)", re.I)
