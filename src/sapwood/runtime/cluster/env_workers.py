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
from sapwood.runtime.cluster.actor_pool import ActorPool, Member, Worker


class EnvWorker(Worker):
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
        if host := self._hosts.pop(number, None):
            await host.release()

    async def _run(self, number: int, call: Coroutine[Any, Any, Any]) -> Any:
        await self._cancel_last(number)
        task = self._calls[number] = asyncio.create_task(call)
        return await task

    async def _cancel_last(self, number: int) -> None:
        """The deadline is the training process's. It goes on to the next call once the last has passed it."""
        if (last := self._calls.pop(number, None)) and last.cancel():
            await asyncio.wait([last])


class EnvWorkers:
    def __init__(self, envs: Mapping[str, EnvSettings], recipe: Recipe) -> None:
        async def prepare(member: Member) -> None:
            await member.call("prepare", envs, recipe.rollout, remembered())

        self._settings = settings = recipe.cluster
        self.actors = ActorPool("worker", EnvWorker, prepare, settings.timeout, num_cpus=settings.worker_cpus)
        self._numbers = itertools.count()
        self._queue = asyncio.Lock()  # so that only the first in line is woken

    def host(self, label: str) -> Host:
        return _RemoteHost(self, label, next(self._numbers))

    async def seat(self) -> Member:
        async with self._queue:
            await self.actors.until(
                lambda: any(m.load < self._settings.episodes_per_worker for m in self.actors.ready)
            )
            (member := min(self.actors.ready, key=lambda member: member.load)).load += 1
            return member

    def vacate(self, member: Member) -> None:
        member.load -= 1
        self.actors.notify()


class _RemoteHost:
    def __init__(self, workers: EnvWorkers, label: str, number: int) -> None:
        self._workers, self._label, self._number = workers, label, number
        self._member: Member | None = None

    async def open(self) -> None:
        with deadline_paused():
            self._member = await self._workers.seat()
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
            self._workers.vacate(self._member)
            if not self._member.lost:
                self._member.actor.release.remote(self._number)
