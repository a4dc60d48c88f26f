"""The layer that plays two tasks in a row, under one limit of turns."""

from collections.abc import Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace

from sapwood.core.env import Action, Step
from sapwood.core.episode import Score
from sapwood.core.message import Message, images_in
from sapwood.core.task import Task
from sapwood.envs.layers.base import EnvWrapper, Opener


@dataclass
class LinkWrapper(EnvWrapper):
    """Opens the second task when the first one ends."""

    exit_stack: AsyncExitStack  # holds the environment that is open
    opener: Opener
    second: Task
    first_score: Score | None = None

    async def reset(self, seed: int) -> tuple[Message, ...]:
        self._seed = seed
        self._opening = await self.inner.reset(seed)
        return self._opening

    async def step(self, action: Action) -> Step:
        step = await self.inner.step(action)
        if not step.done or self.first_score:
            return step
        self.first_score = await self.inner.verify()
        await self.exit_stack.aclose()  # before the second opens, as instances may be few
        self.inner = await self.exit_stack.enter_async_context(self.opener(self.second))

        # The second task's opening joins the last observation, without a system text that it repeats.
        opening = await self.inner.reset(self._seed)
        texts = [
            message.text for message in opening if message.speaker != "system" or message not in self._opening
        ]
        *others, last = step.observation
        observation = (*others, "\n".join(filter(None, [last, *texts])))
        return replace(step, done=False, observation=observation, images=(*step.images, *images_in(opening)))

    async def finish(self) -> Score:
        return await self.verify()

    async def verify(self) -> Score:
        """The lower success of the two, and the sum of their other rewards."""
        first = self.first_score
        last = await self.inner.verify()
        if first is None:  # the second task was never reached, so it is not solved
            success = None if last.success is None else 0.0
            return replace(last, success=success, assertions=dict.fromkeys(last.assertions, False))
        assertions = {
            name: first.assertions.get(name, True) and last.assertions.get(name, True)
            for name in {**first.assertions, **last.assertions}
        }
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
