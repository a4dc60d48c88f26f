"""Opening an environment for each episode, on the host that the recipe asks for."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable

from sapwood.core.task import Task
from sapwood.envs.catalog import EnvSource
from sapwood.envs.hosts import Host, ProcessHost, ThreadHost, kill
from sapwood.envs.live import LiveEnv, Outage
from sapwood.recipes.settings import RolloutSettings

log = logging.getLogger(__name__)


class EnvPool:
    """Opens environments, always closes them, and knows which of them are being waited for."""

    def __init__(self, source: EnvSource, settings: RolloutSettings) -> None:
        self._source = source
        self.make_host: Callable[[], Host] = self._local_host
        self._settings = settings
        self._live: set[LiveEnv] = set()
        self._idle_workers: list[asyncio.subprocess.Process] = []

    def _local_host(self) -> Host:
        in_process = self._settings.isolation == "process"
        return ProcessHost(self._source, self._idle_workers) if in_process else ThreadHost(self._source)

    @contextlib.asynccontextmanager
    async def open(self, task: Task) -> AsyncIterator[LiveEnv]:
        host = self.make_host()
        env = LiveEnv(host, task, self._settings.call_timeout, self._source.settings.channels)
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
        while self._idle_workers:
            await kill(self._idle_workers.pop())
