"""Environments on Ray. The harness stays in the training process, and only an environment's calls travel."""

import asyncio
import itertools
from collections.abc import Coroutine, Mapping
from typing import Any

import ray

from sapwood.config.settings import EnvSettings, Recipe, RolloutSettings
from sapwood.core.deadlines import deadline_paused
from sapwood.core.digest import digest
from sapwood.core.errors import InputError
from sapwood.core.redaction import Remembered, redact_streams, remember, remembered
from sapwood.envs.catalog import find_env
from sapwood.envs.hosts import Host, WorkerLost
from sapwood.envs.pool import EnvPool
from sapwood.runtime.cluster.actor_pool import ActorBase, ActorPool, PooledActor
from sapwood.runtime.cluster.reachability import OutageWatch, answers, loopback_addresses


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

    async def check_host(
        self, envs: Mapping[str, EnvSettings], digests: Mapping[str, str]
    ) -> tuple[str, int]:
        """Refuse a host on which an episode would go otherwise. Return the address of its Ray node."""
        for label, env in envs.items():
            if await asyncio.to_thread(_code_digest, env) != digests[label]:
                raise InputError(f"its host has another version of the code of {env.name}")
            for host, port in loopback_addresses(repr(env.options)):
                if not await answers(host, port):
                    raise InputError(
                        f"[env] names {host}:{port}, where nothing listens on the worker's own host. "
                        "Give an address that every node reaches"
                    )
        own_id = ray.get_runtime_context().get_node_id()
        (node,) = (node for node in ray.nodes() if node["NodeID"] == own_id)
        return node["NodeManagerAddress"], node["NodeManagerPort"]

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
        settings = recipe.cluster
        digests = {label: _code_digest(env) for label, env in envs.items() if settings.address}

        async def prepare(member: PooledActor) -> None:
            await member.call("prepare", envs, recipe.rollout, remembered())
            if settings.address:
                member.node = await member.call("check_host", envs, digests)

        self._max_load = settings.episodes_per_worker
        self.actors = ActorPool("worker", EnvWorker, prepare, settings.timeout, num_cpus=settings.worker_cpus)
        self.outages = OutageWatch()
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
        await self._call_worker("open", self._label)

    async def call(self, method: str, *arguments: Any) -> Any:
        try:
            return await self._call_worker("call", method, *arguments)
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

    async def _call_worker(self, method: str, *arguments: Any) -> Any:
        assert self._member
        node = self._member.node
        watching = asyncio.create_task(self._workers.outages.excuse(node)) if node else None
        try:
            return await self._member.call(method, self._number, *arguments)
        finally:
            if watching:
                watching.cancel()


def _code_digest(env: EnvSettings) -> str:
    source = find_env(env)
    return digest(source.code_digest(), source.files_digest("*.py"))  # of its other files, it may write some
