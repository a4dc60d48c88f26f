"""Playing a plan: all episodes at once, each with its own deadline and retries."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from sapwood.chat.response_cache import raise_cache_error
from sapwood.config.settings import RolloutSettings
from sapwood.core.background import gather
from sapwood.core.episode import Ending, Episode, Failure, Score
from sapwood.core.task import Task
from sapwood.core.usage import Usage, metered
from sapwood.envs.errors.verifier_errors import count_as_failed
from sapwood.envs.hosts import MAX_WORKER_LOSSES
from sapwood.envs.layers.stack import LayeredTask, LayerStack
from sapwood.envs.live import Outage, WorkerOutage
from sapwood.envs.pool import EnvPool
from sapwood.envs.rewards import Reply
from sapwood.harness.harness import Harness, Verdict
from sapwood.harness.trace import Trace
from sapwood.rollout.task_order import RolloutRequest, in_batches

log = logging.getLogger(__name__)

T = TypeVar("T")

SLOW_SECONDS = 10.0
PROMPT_TOO_LONG = Failure("tasks", "the prompt alone fills the context")
_STOPPED_AT_ONCE = Failure("harness", "a guard stopped it before the model's first reply")

OnEpisode = Callable[[Episode], None]
Then = Callable[[RolloutRequest, Episode], Awaitable[Episode]]


class Runner:
    """`harnesses` and `pools` have an entry for each environment, by its label."""

    def __init__(
        self,
        harnesses: Mapping[str, Harness],
        pools: Mapping[str, EnvPool],
        settings: RolloutSettings,
        concurrency: int = 0,
        stacks: Mapping[str, LayerStack] | None = None,
    ) -> None:
        self._harnesses = harnesses
        self._pools, self._stacks = pools, stacks or {}
        self._settings = settings
        self._seats = asyncio.Semaphore(concurrency or settings.concurrency)
        self._shown_failures: set[tuple[str, bool]] = set()
        self.episodes_played = 0  # episodes

    async def play(
        self, plan: Sequence[RolloutRequest], temperature: float, on_episode: OnEpisode | None = None
    ) -> list[Episode]:
        """An evaluation's episodes, in the plan's order however they finish."""

        async def report(_: RolloutRequest, episode: Episode) -> Episode:
            if on_episode:
                on_episode(episode)
            return episode

        playing = gather(self.play_batch(batch, temperature, report) for batch in in_batches(plan))
        batches = await self.with_watchdog(playing)
        return self.score_verifier_errors([episode for batch in batches for episode in batch])

    def score_verifier_errors(self, episodes: Sequence[Episode]) -> list[Episode]:
        """Those that the verifier raised on."""
        wrong = {label: pool.grader.wrong_scores for label, pool in self._pools.items() if pool.grader}
        return count_as_failed(episodes, wrong)

    async def play_batch(
        self, plan: Sequence[RolloutRequest], temperature: float, then: Then
    ) -> list[Episode]:
        """Reward functions score its replies together. `then` gets each episode once it has its verdict."""
        episodes: dict[str, Episode] = {}
        replies: dict[str, Reply] = {}

        async def play(request: RolloutRequest) -> None:
            async with self._seats:
                self.episodes_played += 1
                episode, reply = await self._play_with_retries(request, temperature)
            if reply:
                episodes[request.id] = episode
                replies[request.id] = reply
            else:
                episodes[request.id] = await then(request, episode)

        async def conclude(request: RolloutRequest, verdict: Score | Failure) -> None:
            episode = episodes[request.id]
            if isinstance(verdict, Failure):
                self.log_first_failure(verdict, episode.task)
                episode = replace(episode, failure=verdict)
            else:
                episode = replace(episode, score=verdict)
            episodes[request.id] = await then(request, episode)

        await gather(map(play, plan))
        for label, pool in self._pools.items():
            waiting = [one for one in plan if one.env == label and one.id in replies]
            if waiting and pool.grader:
                verdicts = await pool.grader.grade([replies[one.id] for one in waiting])
                await gather(map(conclude, waiting, verdicts))
        return [episodes[request.id] for request in plan]

    async def with_watchdog(self, work: Awaitable[T]) -> T:
        """Meanwhile, name the calls of the environments that are slow."""
        watchdog = asyncio.create_task(self._name_slow_calls())
        try:
            return await work
        finally:
            watchdog.cancel()

    async def _play_with_retries(
        self, request: RolloutRequest, temperature: float
    ) -> tuple[Episode, Reply | None]:
        """An attempt that a dead worker cut short is no retry. Whatever an attempt played is thrown away."""
        failures: list[Failure] = []
        losses = 0
        while True:
            episode, reply, lost = await self._attempt(request, temperature)
            excused = lost and losses < MAX_WORKER_LOSSES
            if episode.failure and not excused:
                self.log_first_failure(episode.failure, request.task)
            spent = not excused and len(failures) - losses == self._settings.retries
            if episode.failure is None or episode.ending != "failure" or spent:
                return replace(episode, retried=tuple(failures)), reply
            failures.append(episode.failure)
            losses += excused

    async def _attempt(
        self, request: RolloutRequest, temperature: float
    ) -> tuple[Episode, Reply | None, bool]:
        """With its reply, if that is still to be scored, and whether its worker was lost."""
        lost, layered = False, self._layered(request)
        trace = Trace(
            request.seed,
            temperature,
            fork=request.fork,
            fork_points=request.fork_points,
            group_id=request.group_id,
        )
        ending: Ending = "failure"
        verdict: Verdict | None = None
        harness, usage = self._harnesses[request.env], Usage()
        try:
            with metered(usage):
                async with asyncio.timeout(self._settings.episode_timeout):
                    ending, verdict = await harness.for_task(layered.task).run(
                        lambda: layered.opener(layered.task), trace
                    )
            if not verdict:
                verdict = _STOPPED_AT_ONCE if ending == "guard" else PROMPT_TOO_LONG
        except Outage as outage:
            verdict = outage.failure
            # To play again after a reply that the verifier raised on would give the model a second chance.
            ending = "done" if verdict.is_of_reply else "failure"
            lost = isinstance(outage, WorkerOutage)
        except TimeoutError:
            summary = f"the episode took over {self._settings.episode_timeout:g} s (rollout.episode_timeout)"
            ending, verdict = "failure", Failure("harness", summary)
        raise_cache_error()
        episode = Episode(
            id=request.id,
            group_id=request.group_id,
            task=layered.task,
            seed=request.seed,
            turns=tuple(trace.turns),
            ending=ending,
            score=verdict if isinstance(verdict, Score) else None,
            last_observation=trace.last_observation,
            failure=verdict if isinstance(verdict, Failure) else None,
            env=request.env,
            branch=request.fork.branch if request.fork else None,
            layers=layered.names,
            usage=usage,
        )
        return episode, verdict if isinstance(verdict, Reply) else None, lost

    def _layered(self, request: RolloutRequest) -> LayeredTask:
        label, task = request.env, request.task
        seed = request.fork.point.seed if request.fork else request.seed
        if stack := self._stacks.get(label):
            layered = stack.wrap(
                task, request.group_id, request.step, seed, self._harnesses[label].exchange_messages
            )
        else:
            layered = LayeredTask(task, self._pools[label].open)
        return request.wrap_env(layered) if request.wrap_env else layered

    def log_first_failure(self, failure: Failure, task: Task) -> None:
        kind = (failure.part, failure.is_of_reply)
        if kind not in self._shown_failures:
            self._shown_failures.add(kind)
            log.warning(
                "Task %s failed in the %s: %s. Such episodes %s; only this first one is shown.\n%s",
                task.id,
                failure.part,
                failure.summary,
                "count as failed" if failure.is_of_reply else "are left unscored and counted",
                failure.traceback,
            )

    async def _name_slow_calls(self) -> None:
        while True:
            await asyncio.sleep(SLOW_SECONDS)
            for pool in self._pools.values():
                if (wait := pool.longest_wait()) and wait[1] >= SLOW_SECONDS:
                    log.warning("Waiting for %s, %.0f s so far.", *wait)
