"""Samplers on Ray, each with a copy of the policy. New weights reach them through the object store."""

import asyncio
import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import ray
import torch

from sapwood.config.models import ModelSettings
from sapwood.config.settings import Recipe
from sapwood.core.background import BackgroundLoop, gather
from sapwood.core.errors import RunError
from sapwood.core.sampling import Request, Sample
from sapwood.envs.hosts import MAX_WORKER_LOSSES, WorkerLost
from sapwood.model.affinity import Affinity
from sapwood.model.hardware import choose_hardware
from sapwood.model.policy import Policy, load_policy
from sapwood.model.remote import RemoteEngine
from sapwood.model.sampler import LocalSampler
from sapwood.model.sampler_thread import SamplerThread
from sapwood.runtime.cluster.actor_pool import ActorPool, Member, Worker


@dataclass(frozen=True)
class _Weights:
    version: int
    dtype: torch.dtype
    tensors: Mapping[str, Any]  # references to their bytes, which Ray passes within a node without a copy


class SamplerWorker(Worker):
    async def prepare(self, model: ModelSettings, seed: int, cache_gb: float | None) -> int:
        self._policy = await asyncio.to_thread(load_policy, model, seed, frozen=True)
        self._resident = SamplerThread(sampler := LocalSampler(self._policy, cache_gb), "A sampler")
        return sampler.capacity

    async def load(self, weights: _Weights) -> None:
        def copy() -> None:
            for name, reference in weights.tensors.items():
                data = torch.tensor(ray.get(reference))
                weight = self._policy.network.model.get_parameter(name)
                weight.data.copy_(data.view(weights.dtype).view(weight.shape))
            self._policy.version = weights.version

        await self._resident.change(copy)

    async def sample(self, request: Request) -> Sample:
        return await self._resident.sample(request)


class RaySamplers(RemoteEngine):
    def __init__(self, policy: Policy, model: ModelSettings, recipe: Recipe, loop: BackgroundLoop) -> None:
        super().__init__(policy, held=policy.key)
        self._model, self._recipe, self._loop = model, recipe, loop
        hardware, settings = choose_hardware(model), recipe.cluster
        self._dtype = torch.float32 if model.lora_rank else hardware.dtype
        resources = {"num_gpus": float(hardware.device.type == "cuda"), "num_cpus": settings.worker_cpus}
        self.actors = ActorPool("sampler", SamplerWorker, self._prepare, settings.timeout, **resources)
        self._affinity = Affinity[Member]()
        self._weights: _Weights | None = None  # none while they are the model's own

    async def sample(self, request: Request) -> Sample:
        """A request holds its whole context and its seed, so another sampler can answer it the same."""
        for _ in range(MAX_WORKER_LOSSES):
            await self.actors.until(lambda: self.actors.ready)
            with contextlib.suppress(WorkerLost):
                return await self._affinity.home(request.group, self.actors.ready).call("sample", request)
        raise RunError(
            f"{MAX_WORKER_LOSSES} samplers died on one request. Lower rollout.cache_gb, and pass --resume.",
            "model",
        )

    def publish(self) -> None:
        tensors = {
            name: ray.put(weight.detach().to("cpu", self._dtype).flatten().view(torch.uint8).numpy())
            for name, weight in self._policy.trained.items()
        }
        self._loop.submit(self._switch_to(_Weights(self._policy.version, self._dtype, tensors))).result()

    async def _switch_to(self, weights: _Weights) -> None:
        async def load(member: Member) -> None:
            with contextlib.suppress(WorkerLost):
                await member.call("load", weights)

        self._weights = weights
        await gather(map(load, self.actors.ready))

    async def _prepare(self, member: Member) -> None:
        capacity = await member.call("prepare", self._model, self._recipe.seed, self._recipe.rollout.cache_gb)
        self.capacity, loaded = min(capacity, self.capacity or capacity), None
        while loaded is not self._weights:  # newer ones may come meanwhile
            await member.call("load", loaded := self._weights)


@contextlib.contextmanager
def ray_samplers(
    policy: Policy, model: ModelSettings, recipe: Recipe, loop: BackgroundLoop
) -> Iterator[RaySamplers]:
    samplers = RaySamplers(policy, model, recipe, loop)
    try:
        loop.submit(samplers.actors.start(recipe.cluster.samplers)).result()
        yield samplers
    finally:
        loop.submit(samplers.actors.close()).result()
