"""Two tasks in a row, under one limit of turns."""

from collections.abc import Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace

from sapwood.core.env import Action, Step
from sapwood.core.episode import Score
from sapwood.core.message import Message, images_in
from sapwood.core.task import Task
from sapwood.envs.layers.base import EnvWrapper, Opener


@dataclass
class Linked(EnvWrapper):
    """`held` holds the open environment. The first is closed before the second opens, as seats may be few."""

    held: AsyncExitStack
    opener: Opener
    second: Task
    first_score: Score | None = None

    async def reset(self, seed: int) -> tuple[Message, ...]:
        self._seed, self._opening = seed, await self.inner.reset(seed)
        return self._opening

    async def step(self, action: Action) -> Step:
        if not (step := await self.inner.step(action)).done or self.first_score:
            return step
        self.first_score = await self.inner.verify()
        await self.held.aclose()
        self.inner = await self.held.enter_async_context(self.opener(self.second))
        told = await self.inner.reset(self._seed)
        opening = [m.text for m in told if m.speaker != "system" or m not in self._opening]
        *others, last = step.observation
        observation = (*others, "\n".join(filter(None, [last, *opening])))
        return replace(step, done=False, observation=observation, images=(*step.images, *images_in(told)))

    async def finish(self) -> Score:
        return await self.verify()

    async def verify(self) -> Score:
        """The lower of the two verdicts. A task that was never reached is not solved."""
        last = await self.inner.verify()
        if (first := self.first_score) is None:
            success = None if last.success is None else 0.0
            return replace(last, success=success, assertions=dict.fromkeys(last.assertions, False))
        names = {**first.assertions, **last.assertions}
        assertions = {n: first.assertions.get(n, True) and last.assertions.get(n, True) for n in names}
        successes = [score.success for score in (first, last) if score.success is not None]
        return Score(
            success=min(successes, default=None),
            shaping=_added(first.shaping, last.shaping),
            assertions=assertions,
            rewards=_added(first.rewards, last.rewards),
            judged_by=last.judged_by or first.judged_by,
        )


def _added(first: Mapping[str, float], last: Mapping[str, float]) -> dict[str, float]:
    return {name: first.get(name, 0.0) + last.get(name, 0.0) for name in {**first, **last}}
