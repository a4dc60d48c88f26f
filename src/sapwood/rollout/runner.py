"""Playing a plan: all episodes at once, each with its own deadline and retries."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from sapwood.chat.ledger import stop_if_refused
from sapwood.core.background import together
from sapwood.core.episode import Ending, Episode, Failure, Score
from sapwood.core.task import Task
from sapwood.core.usage import Usage, metered
from sapwood.envs.hosts import MAX_LOSSES
from sapwood.envs.layers.stack import Layered, Stack
from sapwood.envs.live import Lost, Outage
from sapwood.envs.pool import EnvPool
from sapwood.recipes.settings import RolloutSettings
from sapwood.rollout.dealing import Assignment
from sapwood.rollout.harness import Harness
from sapwood.rollout.voice import Trace

log = logging.getLogger(__name__)

T = TypeVar("T")

SLOW_SECONDS = 10.0
NO_ROOM = Failure("tasks", "the prompt alone fills the context")
_STOPPED_AT_ONCE = Failure("harness", "a guard stopped it before the model's first reply")

OnEpisode = Callable[[Episode], None]


class Runner:
    """`harnesses` and `pools` have an entry for each environment, by its label."""

    def __init__(
        self,
        harnesses: Mapping[str, Harness],
        pools: Mapping[str, EnvPool],
        settings: RolloutSettings,
        seats: int = 0,
        stacks: Mapping[str, Stack] | None = None,
    ) -> None:
        self._harnesses = harnesses
        self._pools, self._stacks = pools, stacks or {}
        self._settings = settings
        self._seats = asyncio.Semaphore(seats or settings.concurrency)
        self._failed_parts: set[str] = set()
        self.played = 0  # episodes

    async def play(
        self, plan: Sequence[Assignment], temperature: float, on_episode: OnEpisode | None = None
    ) -> list[Episode]:
        """The plan's episodes, in the plan's order however they finish."""

        async def reported(assignment: Assignment) -> Episode:
            episode = await self.play_one(assignment, temperature)
            if on_episode:
                on_episode(episode)
            return episode

        return await self.watching(together(map(reported, plan)))

    async def play_one(self, assignment: Assignment, temperature: float) -> Episode:
        async with self._seats:
            self.played += 1
            return await self._play_with_retries(assignment, temperature)

    async def watching(self, work: Awaitable[T]) -> T:
        """Meanwhile, name the calls of the environments that are slow."""
        watchdog = asyncio.create_task(self._name_slow_calls())
        try:
            return await work
        finally:
            watchdog.cancel()

    async def _play_with_retries(self, assignment: Assignment, temperature: float) -> Episode:
        """An attempt that a dead worker cut short is no retry. Whatever an attempt played is thrown away."""
        failures, losses = list[Failure](), 0
        while True:
            episode, lost = await self._attempt(assignment, temperature)
            if not (excused := lost and losses < MAX_LOSSES) and episode.failure:
                self.show_if_first(episode.failure, assignment.task)
            spent = not excused and len(failures) - losses == self._settings.retries
            if episode.failure is None or episode.ending != "failure" or spent:
                return replace(episode, retried=tuple(failures))
            failures.append(episode.failure)
            losses += excused

    async def _attempt(self, assignment: Assignment, temperature: float) -> tuple[Episode, bool]:
        """With whether its worker was lost."""
        lost, layered = False, self._layered(assignment)
        trace = Trace(
            assignment.seed,
            temperature,
            fork=assignment.fork,
            places=assignment.places,
            group=assignment.group_id,
        )
        ending: Ending = "failure"
        score: Score | None = None
        failure: Failure | None = None
        harness, usage = self._harnesses[assignment.env], Usage()
        try:
            with metered(usage):
                async with asyncio.timeout(self._settings.episode_timeout):
                    ending, score = await harness.for_task(layered.task).run(
                        lambda: layered.opener(layered.task), trace
                    )
            if not score:
                failure = _STOPPED_AT_ONCE if ending == "guard" else NO_ROOM
        except Outage as outage:
            ending, failure, lost = "failure", outage.failure, isinstance(outage, Lost)
        except TimeoutError:
            summary = f"the episode took over {self._settings.episode_timeout:g} s (rollout.episode_timeout)"
            ending, failure = "failure", Failure("harness", summary)
        stop_if_refused()
        episode = Episode(
            id=assignment.id,
            group_id=assignment.group_id,
            task=layered.task,
            seed=assignment.seed,
            turns=tuple(trace.turns),
            ending=ending,
            score=score,
            last_observation=trace.unseen,
            failure=failure,
            env=assignment.env,
            branch=assignment.fork.branch if assignment.fork else None,
            layers=layered.names,
            usage=usage,
        )
        return episode, lost

    def _layered(self, assignment: Assignment) -> Layered:
        label, task = assignment.env, assignment.task
        seed = assignment.fork.place.seed if assignment.fork else assignment.seed
        if stack := self._stacks.get(label):
            layered = stack.around(
                task, assignment.group_id, assignment.step, seed, self._harnesses[label].tell
            )
        else:
            layered = Layered(task, self._pools[label].open)
        return assignment.amend(layered) if assignment.amend else layered

    def show_if_first(self, failure: Failure, task: Task) -> None:
        if failure.part not in self._failed_parts:
            self._failed_parts.add(failure.part)
            log.warning(
                "Task %s failed in the %s: %s. Such episodes are left unscored and counted; "
                "only this first one is shown.\n%s",
                task.id,
                failure.part,
                failure.summary,
                failure.traceback,
            )

    async def _name_slow_calls(self) -> None:
        while True:
            await asyncio.sleep(SLOW_SECONDS)
            for pool in self._pools.values():
                if (wait := pool.longest_wait()) and wait[1] >= SLOW_SECONDS:
                    log.warning("Waiting for %s, %.0f s so far.", *wait)
