"""Playing many episodes at once, each with its own deadline and retries."""

import asyncio
import functools
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

from sapwood.chat.response_cache import raise_if_cache_stopped
from sapwood.config.settings import RolloutSettings
from sapwood.core.background import gather
from sapwood.core.episode import Ending, Episode, Failure, Score
from sapwood.core.task import Task
from sapwood.core.usage import Usage, metered
from sapwood.envs.errors.verifier_errors import count_as_failed
from sapwood.envs.hosts import MAX_WORKER_LOSSES
from sapwood.envs.layers.stack import LayeredTask, LayerStack
from sapwood.envs.live import FinalOutage, Outage, WorkerOutage
from sapwood.envs.pool import EnvPool
from sapwood.envs.rewards import Reply
from sapwood.harness.harness import Harness, VerifierResult
from sapwood.harness.trace import Trace
from sapwood.rollout.task_order import RolloutRequest, evaluation_batches

log = logging.getLogger(__name__)

T = TypeVar("T")

SLOW_SECONDS = 10.0
PROMPT_TOO_LONG = Failure("tasks", "the prompt alone fills the context")
_STOPPED_BEFORE_REPLY = Failure("harness", "a guard stopped it before the model's first reply")

OnEpisode = Callable[[Episode], None]
Postprocess = Callable[[RolloutRequest, Episode], Awaitable[Episode]]


class _PlayResult(NamedTuple):
    episode: Episode
    ungraded_reply: Reply | None  # if reward functions have yet to score the episode
    outage: type[Outage] | None


class Runner:
    """Turns rollout requests into episodes. `harnesses`, `pools` and `stacks` are by environment label."""

    def __init__(
        self,
        harnesses: Mapping[str, Harness],
        pools: Mapping[str, EnvPool],
        settings: RolloutSettings,
        concurrency: int = 0,
        stacks: Mapping[str, LayerStack] | None = None,
    ) -> None:
        self.episodes_played = 0
        self.harnesses = harnesses
        self.pools = pools
        self._stacks = stacks or {}
        self._settings = settings
        self._semaphore = asyncio.Semaphore(concurrency or settings.concurrency)
        self._logged_failures: set[tuple[str, bool]] = set()

    async def play_batch(
        self, requests: Sequence[RolloutRequest], temperature: float, postprocess: Postprocess
    ) -> list[Episode]:
        """Play and score the requests, and return their episodes in the same order.

        Each episode goes through `postprocess` as soon as it has its score or its failure.
        """
        episodes: dict[str, Episode] = {}
        ungraded: dict[str, Reply] = {}

        async def play_request(request: RolloutRequest) -> None:
            async with self._semaphore:
                self.episodes_played += 1
                episode, reply = await self._play_with_retries(request, temperature)
            # The semaphore is free again here, so a slow judge in `postprocess` holds up no other episode.
            if reply:
                episodes[request.id] = episode
                ungraded[request.id] = reply
            else:
                episodes[request.id] = await postprocess(request, episode)

        async def add_grade(request: RolloutRequest, grade: Score | Failure) -> None:
            episode = episodes[request.id]
            if isinstance(grade, Failure):
                self.log_first_failure(grade, episode.task)
                episode = replace(episode, failure=grade)
            else:
                episode = replace(episode, score=grade)
            episodes[request.id] = await postprocess(request, episode)

        await gather(map(play_request, requests))
        # Reward functions get all of an environment's replies in one call, as they do in TRL.
        for label, pool in self.pools.items():
            waiting = [request for request in requests if request.env == label and request.id in ungraded]
            if waiting and pool.grader:
                grades = await pool.grader.grade([ungraded[request.id] for request in waiting])
                await gather(map(add_grade, waiting, grades))
        return [episodes[request.id] for request in requests]

    async def play_evaluation(
        self, requests: Sequence[RolloutRequest], temperature: float, on_episode: OnEpisode | None = None
    ) -> list[Episode]:
        """Play an evaluation of any size, and return its episodes in the order of the requests."""

        async def report(_: RolloutRequest, episode: Episode) -> Episode:
            if on_episode:
                on_episode(episode)
            return episode

        # All batches play at once. A batch only decides which replies reward functions get together.
        playing = gather(
            self.play_batch(batch, temperature, report) for batch in evaluation_batches(requests)
        )
        batches = await self.with_watchdog(playing)
        return self.score_verifier_errors([episode for batch in batches for episode in batch])

    def score_verifier_errors(self, episodes: Sequence[Episode]) -> list[Episode]:
        """The episodes, with a failing score for each whose reply the verifier raised on."""
        graders = {label: pool.grader for label, pool in self.pools.items() if pool.grader}
        wrong_scores = {label: grader.wrong_scores for label, grader in graders.items()}
        return count_as_failed(episodes, wrong_scores)

    async def with_watchdog(self, work: Awaitable[T]) -> T:
        """Await the work, and meanwhile warn of any call of an environment that is slow."""
        watchdog = asyncio.create_task(self._warn_of_slow_calls())
        try:
            return await work
        finally:
            watchdog.cancel()

    def log_first_failure(self, failure: Failure, task: Task) -> None:
        """Log a failure in full, unless one of its kind has been logged."""
        kind = (failure.part, failure.is_of_reply)
        if kind not in self._logged_failures:
            self._logged_failures.add(kind)
            log.warning(
                "Task %s failed in the %s: %s. Such episodes %s; only this first one is shown.\n%s",
                task.id,
                failure.part,
                failure.summary,
                "count as failed" if failure.is_of_reply else "are left unscored and counted",
                failure.traceback,
            )

    async def _play_with_retries(
        self, request: RolloutRequest, temperature: float
    ) -> tuple[Episode, Reply | None]:
        """Play the episode from its start, and again after an outage. Only the last try's turns are kept."""
        failures: list[Failure] = []
        retries = 0
        lost_workers = 0
        while True:
            episode, reply, outage = await self._play_once(request, temperature)
            if episode.failure is None:
                break
            # A worker that dies says nothing about this episode, so it uses up no retry.
            if outage is WorkerOutage and lost_workers < MAX_WORKER_LOSSES:
                lost_workers += 1
            else:
                self.log_first_failure(episode.failure, request.task)
                # Only an outage is worth another try. A prompt that is too long, or a reply that the verifier
                # raised on, is final.
                if episode.ending != "failure" or outage is FinalOutage or retries == self._settings.retries:
                    break
                retries += 1
            failures.append(episode.failure)
        return replace(episode, retried=tuple(failures)), reply

    async def _play_once(self, request: RolloutRequest, temperature: float) -> _PlayResult:
        layered = self._apply_layers(request)
        # The trace is made here, so that an episode that fails or times out still has its turns.
        trace = Trace(
            request.seed,
            temperature,
            group_id=request.group_id,
            fork=request.fork,
            fork_points=request.fork_points,
        )
        usage = Usage()
        outage_kind = None
        ending: Ending
        result: VerifierResult | None
        try:
            with metered(usage):
                async with asyncio.timeout(self._settings.episode_timeout):
                    harness = self.harnesses[request.env].for_task(layered.task)
                    # The harness opens the environment itself, since a search needs several instances.
                    open_env = functools.partial(layered.opener, layered.task)
                    ending, result = await harness.play_and_verify(open_env, trace)
            if result is None:  # the model never got to reply
                result = _STOPPED_BEFORE_REPLY if ending == "guard" else PROMPT_TOO_LONG
        except Outage as outage:
            result = outage.failure
            # To play again after a reply that the verifier raised on would give the model a second chance.
            ending = "done" if result.is_of_reply else "failure"
            outage_kind = type(outage)
        except TimeoutError:
            summary = f"the episode took over {self._settings.episode_timeout:g} s (rollout.episode_timeout)"
            result = Failure("harness", summary)
            ending = "failure"
        raise_if_cache_stopped()  # a spending limit stops the run, and is no outage of this episode

        episode = Episode(
            id=request.id,
            group_id=request.group_id,
            task=layered.task,
            seed=request.seed,
            turns=tuple(trace.turns),
            ending=ending,
            score=result if isinstance(result, Score) else None,
            last_observation=trace.last_observation,
            failure=result if isinstance(result, Failure) else None,
            env=request.env,
            branch=request.fork.branch if request.fork else None,
            layers=layered.names,
            usage=usage,
        )
        ungraded_reply = result if isinstance(result, Reply) else None
        return _PlayResult(episode, ungraded_reply, outage_kind)

    def _apply_layers(self, request: RolloutRequest) -> LayeredTask:
        """The request's task and environment, within the recipe's layers and the request's own."""
        stack = self._stacks.get(request.env)
        if stack:
            # A fork's environment is reset with the seed of the episode that it goes on from.
            seed = request.fork.point.seed if request.fork else request.seed
            harness = self.harnesses[request.env]
            layered = stack.wrap(
                request.task, request.group_id, request.step, seed, harness.exchange_messages
            )
        else:
            layered = LayeredTask(request.task, self.pools[request.env].open)
        return request.wrap_env(layered) if request.wrap_env else layered

    async def _warn_of_slow_calls(self) -> None:
        while True:
            await asyncio.sleep(SLOW_SECONDS)
            for pool in self.pools.values():
                longest = pool.longest_wait()
                if longest is None:
                    continue
                call, seconds = longest
                if seconds >= SLOW_SECONDS:
                    log.warning("Waiting for %s, %.0f s so far.", call, seconds)
