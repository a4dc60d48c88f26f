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
from sapwood.core.errors import InputError, RunError
from sapwood.core.sampling import Request, Sample
from sapwood.envs.hosts import MAX_WORKER_LOSSES, WorkerLost
from sapwood.model.affinity import Affinity
from sapwood.model.hardware import choose_hardware
from sapwood.model.policy import Policy, load_policy
from sapwood.model.remote import RemoteEngine
from sapwood.model.sampler import LocalSampler
from sapwood.model.sampler_thread import SamplerThread
from sapwood.runtime.cluster.actor_pool import ActorBase, ActorPool, PooledActor


@dataclass(frozen=True)
class _SharedWeights:
    """One version of the trained weights, in Ray's object store."""

    version: int
    dtype: torch.dtype
    tensors: Mapping[str, Any]  # references to their bytes, which Ray passes within a node without a copy


class SamplerWorker(ActorBase):
    """The actor, with a frozen copy of the policy and a sampler of its own."""

    async def prepare(self, model: ModelSettings, digest: str, seed: int, cache_gb: float | None) -> int:
        """Load the model, and return the capacity of its cache."""
        self._policy = await asyncio.to_thread(load_policy, model, seed, frozen=True)
        if self._policy.digest != digest:
            raise InputError(f"its host has another model under the name {model.name}")
        sampler = LocalSampler(self._policy, cache_gb)
        self._sampler = SamplerThread(sampler, "A sampler")
        return sampler.capacity

    async def load(self, weights: _SharedWeights) -> None:
        def copy() -> None:
            for name, reference in weights.tensors.items():
                data = torch.tensor(ray.get(reference))
                weight = self._policy.network.model.get_parameter(name)
                weight.data.copy_(data.view(weights.dtype).view(weight.shape))
            self._policy.version = weights.version

        await self._sampler.change_weights(copy)

    async def sample(self, request: Request) -> Sample:
        return await self._sampler.sample(request)


class RaySamplers(RemoteEngine):
    """An `Engine` on a pool of `SamplerWorker` actors."""

    def __init__(self, policy: Policy, model: ModelSettings, recipe: Recipe, loop: BackgroundLoop) -> None:
        super().__init__(policy, loaded=policy.key)
        self._model = model
        self._recipe = recipe
        self._loop = loop
        hardware = choose_hardware(model)
        settings = recipe.cluster
        # Weights travel in the type in which a sampler holds them, which for adapters is float32.
        self._dtype = torch.float32 if model.has_lora else hardware.dtype
        gpus = 1.0 if hardware.device.type == "cuda" else 0.0
        resources = {"num_gpus": gpus, "num_cpus": settings.worker_cpus}
        self.actors = ActorPool("sampler", SamplerWorker, self._prepare, settings.timeout, **resources)
        self._affinity = Affinity[PooledActor]()
        self._weights: _SharedWeights | None = None  # none while they are the model's own

    async def sample(self, request: Request) -> Sample:
        # A request holds its whole context and its seed, so if a sampler dies, another answers it the same.
        for _ in range(MAX_WORKER_LOSSES):
            await self.actors.until(lambda: self.actors.ready)
            member = self._affinity.route(request.group, self.actors.ready)
            with contextlib.suppress(WorkerLost):
                return await member.call("sample", request)
        raise RunError(
            f"{MAX_WORKER_LOSSES} samplers died on one request. Lower rollout.cache_gb, and pass --resume.",
            "model",
        )

    def publish(self) -> None:
        tensors = {}
        for name, weight in self._policy.trained.items():
            values = weight.detach().to("cpu", self._dtype).flatten()
            tensors[name] = ray.put(values.view(torch.uint8).numpy())  # as bytes, since numpy has no bfloat16
        weights = _SharedWeights(self._policy.version, self._dtype, tensors)
        self._loop.submit(self._switch_to(weights)).result()

    async def _switch_to(self, weights: _SharedWeights) -> None:
        async def load(member: PooledActor) -> None:
            with contextlib.suppress(WorkerLost):  # its replacement gets them in `_prepare`
                await member.call("load", weights)

        self._weights = weights
        await gather(map(load, self.actors.ready))

    async def _prepare(self, member: PooledActor) -> None:
        recipe = self._recipe
        capacity = await member.call(
            "prepare", self._model, self._policy.digest, recipe.seed, recipe.rollout.cache_gb
        )
        self.capacity = min(capacity, self.capacity or capacity)
        loaded = None
        while loaded is not self._weights:  # newer ones may come meanwhile
            loaded = self._weights
            await member.call("load", loaded)


@contextlib.contextmanager
def ray_samplers(
    policy: Policy, model: ModelSettings, recipe: Recipe, loop: BackgroundLoop
) -> Iterator[RaySamplers]:
    """Start `cluster.samplers` actors, and end them afterwards."""
    samplers = RaySamplers(policy, model, recipe, loop)
    try:
        loop.submit(samplers.actors.start(recipe.cluster.samplers)).result()
        yield samplers
    finally:
        loop.submit(samplers.actors.close()).result()
