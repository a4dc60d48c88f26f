"""Opening an environment for each episode, on the host that the recipe asks for."""

import asyncio
import contextlib
import logging
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from typing import Any

from sapwood.config.settings import RolloutSettings
from sapwood.core.deadlines import deadline
from sapwood.core.task import Task
from sapwood.envs.catalog import EnvSource
from sapwood.envs.hosts import EnvError, Host, ThreadHost, WatchedThreadHost, WorkerLost
from sapwood.envs.live import LiveEnv, Outage
from sapwood.envs.rewards.grader import Grader
from sapwood.envs.workers.fingerprint import EnvFingerprint
from sapwood.envs.workers.host import MAX_SHARED, Habits, WorkerHost, Workers

log = logging.getLogger(__name__)


class EnvPool:
    """Opens environments, always closes them, and knows which of them are being waited for."""

    def __init__(self, source: EnvSource, settings: RolloutSettings) -> None:
        self._source = source
        self.make_host: Callable[[], Host] = self._local_host
        self._settings = settings
        self._live: set[LiveEnv] = set()
        self._workers = _workers_for(source, settings)
        self._thread_host = ThreadHost
        self._has_tried_workers = settings.isolation != "auto"
        self._habits = defaultdict[str, Habits](Habits)  # of the episodes under "", and of reward functions
        self._turns = defaultdict[str, asyncio.Lock](asyncio.Lock)
        self._grading = asyncio.Semaphore(settings.concurrency)
        self.grader: Grader | None = None
        for rewards in source.rewards:
            self.grader = Grader(rewards, source, settings, self.call_grader)

    @property
    def plays_in_workers(self) -> bool:
        """With reward functions an episode only takes a reply, and the user's code runs in `call_grader`."""
        return self._workers is not None and not self._source.rewards

    def expect_fingerprint(self, original: EnvFingerprint) -> None:
        """Each worker is to load the same."""
        assert self._workers
        self._workers.original = original

    def stay_on_threads(self, reason: str) -> None:
        if self._workers:
            self._workers = None
            self._thread_host = WatchedThreadHost
            log.warning(
                "%s runs in the training process, where it has no main thread and cannot be cut off. %s",
                self._source.settings.name,
                reason,
            )

    async def _try_workers(self) -> None:
        """Some code can be loaded only once, as it listens on a port, or differs each time."""
        if (workers := self._workers) and not self._has_tried_workers:
            try:
                await workers.choose().loaded()
            except EnvError as error:
                self.stay_on_threads(f"Loading it in another process raised {error.summary.rstrip('.')}.")
                await workers.close()
            self._has_tried_workers = True

    def _local_host(self) -> Host:
        if self._workers and self.plays_in_workers:
            has_its_own = self._settings.isolation == "process"
            return WorkerHost(self._workers, self._habits[""], on_main_thread=has_its_own)
        return self._thread_host(self._source)

    async def call_grader(
        self, method: str, argument: Any, *, timeout: float, keeps_state: bool, name: str = ""
    ) -> Any:
        """Call a method of a new instance, in the one worker that holds the reward functions.

        Calls take turns on its main thread. Unless they are to see each other's effects in order, as
        `keeps_state` says, those of one `name` move to threads once they prove to spend their time waiting.
        """
        await self._try_workers()
        habits = self._habits[name]
        if self._workers:
            async with self._turns[name]:
                if keeps_state or not habits.should_overlap:
                    host = WorkerHost(self._workers, habits, on_main_thread=True)
                    return await _grade(host, method, argument, timeout, name or method)
        async with self._grading:
            other = WorkerHost(self._workers, habits) if self._workers else self._thread_host(self._source)
            return await _grade(other, method, argument, timeout, name or method)

    @contextlib.asynccontextmanager
    async def open(self, task: Task) -> AsyncIterator[LiveEnv]:
        if self.plays_in_workers and self.make_host == self._local_host:
            await self._try_workers()
        host = self.make_host()
        grade = self.grader.grade if self.grader else None
        env = LiveEnv(host, task, self._settings.call_timeout, self._source.settings.channels, grade)
        self._live.add(env)
        try:
            await env.call("__init__")
            try:
                yield env
            finally:
                try:
                    await env.call("close")
                except Outage as outage:
                    log.warning("An environment did not close: %s.", outage)
        finally:
            self._live.discard(env)
            await host.release()

    def longest_wait(self) -> tuple[str, float] | None:
        """The call that has been running longest, in words, and its seconds so far."""
        waits = [
            (f"{env.pending[0]} on task {env.task.id}", env.pending[1]) for env in self._live if env.pending
        ]
        return max(
            ((what, time.monotonic() - since) for what, since in waits), key=lambda w: w[1], default=None
        )

    async def close(self) -> None:
        if self._workers:
            await self._workers.close()


def _workers_for(source: EnvSource, settings: RolloutSettings) -> Workers | None:
    if settings.isolation == "thread":
        return None
    if source.rewards:
        return Workers(source, settings.call_timeout, most_shared=1)
    if settings.isolation == "process":
        return Workers(source, settings.call_timeout, most_shared=0)
    is_built_in = source.kind.__module__.startswith("sapwood.")
    return None if is_built_in else Workers(source, settings.call_timeout, MAX_SHARED)


async def _grade(host: Host, method: str, argument: Any, timeout: float, name: str) -> Any:
    try:
        async with deadline(timeout):
            await host.open()
            return await host.call(method, argument)
    except TimeoutError:
        raise Outage("verifier", f"{name} took over {timeout:g} s (rollout.call_timeout)") from None
    except WorkerLost:
        raise Outage("verifier", f"its process was lost again and again during {name}") from None
    except EnvError as error:
        raise Outage("verifier", f"{name} raised {error.summary}", error.trace) from error
    finally:
        await host.release()
