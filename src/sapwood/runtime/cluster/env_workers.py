"""Environments on Ray. The harness stays in the training process, and only an environment's calls travel."""

import asyncio
import itertools
from collections.abc import Coroutine, Mapping
from typing import Any

from sapwood.config.settings import EnvSettings, Recipe, RolloutSettings
from sapwood.core.deadlines import deadline_paused
from sapwood.core.redaction import Remembered, redact_streams, remember, remembered
from sapwood.envs.catalog import find_env
from sapwood.envs.hosts import Host, WorkerLost
from sapwood.envs.pool import EnvPool
from sapwood.runtime.cluster.actor_pool import ActorBase, ActorPool, PooledActor


class EnvWorker(ActorBase):
    """The actor. It hosts the environments of many episodes, each under a number."""

    async def prepare(
        self, envs: Mapping[str, EnvSettings], settings: RolloutSettings, secrets: Remembered
    ) -> None:
        remember(*secrets)
        redact_streams()
        self._pools = {label: EnvPool(find_env(env), settings) for label, env in envs.items()}
        self._hosts: dict[int, Host] = {}
        self._calls: dict[int, asyncio.Task[Any]] = {}  # the last of each host

    async def open(self, number: int, label: str) -> None:
        self._hosts[number] = self._pools[label].make_host()
        await self._run(number, self._hosts[number].open())

    async def call(self, number: int, method: str, *arguments: Any) -> Any:
        return await self._run(number, self._hosts[number].call(method, *arguments))

    async def release(self, number: int) -> None:
        await self._cancel_last(number)
        host = self._hosts.pop(number, None)
        if host:
            await host.release()

    async def _run(self, number: int, call: Coroutine[Any, Any, Any]) -> Any:
        await self._cancel_last(number)
        task = asyncio.create_task(call)
        self._calls[number] = task
        return await task

    async def _cancel_last(self, number: int) -> None:
        """End a host's last call, which still runs if the training process has timed it out and gone on."""
        last = self._calls.pop(number, None)
        if last and last.cancel():
            await asyncio.wait([last])


class EnvWorkers:
    """The pool of `EnvWorker` actors, each with room for `cluster.episodes_per_worker` episodes."""

    def __init__(self, envs: Mapping[str, EnvSettings], recipe: Recipe) -> None:
        async def prepare(member: PooledActor) -> None:
            await member.call("prepare", envs, recipe.rollout, remembered())

        settings = recipe.cluster
        self._max_load = settings.episodes_per_worker
        self.actors = ActorPool("worker", EnvWorker, prepare, settings.timeout, num_cpus=settings.worker_cpus)
        self._numbers = itertools.count()
        self._queue = asyncio.Lock()  # so that only the first in line is woken

    def host(self, label: str) -> Host:
        return _RemoteHost(self, label, next(self._numbers))

    async def acquire(self) -> PooledActor:
        """Wait until an actor has room, and add an episode to the least loaded."""
        async with self._queue:
            await self.actors.until(lambda: any(member.load < self._max_load for member in self.actors.ready))
            member = min(self.actors.ready, key=lambda member: member.load)
            member.load += 1
            return member

    def release(self, member: PooledActor) -> None:
        member.load -= 1
        self.actors.notify()


class _RemoteHost:
    """The `Host` of one episode, which forwards each call to its actor."""

    def __init__(self, workers: EnvWorkers, label: str, number: int) -> None:
        self._workers = workers
        self._label = label
        self._number = number
        self._member: PooledActor | None = None

    async def open(self) -> None:
        with deadline_paused():  # waiting for a free worker is no fault of the environment
            self._member = await self._workers.acquire()
        await self._member.call("open", self._number, self._label)

    async def call(self, method: str, *arguments: Any) -> Any:
        assert self._member
        try:
            return await self._member.call("call", self._number, method, *arguments)
        except WorkerLost:
            if method != "close":  # which has nothing left to do
                raise
            return None

    async def release(self) -> None:
        if self._member:
            self._workers.release(self._member)
            # It is not awaited, so an actor that is stuck cannot hold up the episode's end.
            if not self._member.lost:
                self._member.actor.release.remote(self._number)
