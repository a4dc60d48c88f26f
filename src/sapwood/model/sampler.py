"""The in-process sampler. Episodes ask from their own thread, and the model runs on the caller's."""

import asyncio
import contextlib
import queue
import time
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Protocol, TypeVar

import torch

from sapwood.core.errors import RunError
from sapwood.core.sampling import Request, Sample, Sampler
from sapwood.model.cpu.linear import packed_weights
from sapwood.model.flat_decoder import FlatDecoder, bytes_per_flat_token, ignores_left_padding
from sapwood.model.hardware import Hardware, if_out_of_memory
from sapwood.model.jobs import Job
from sapwood.model.policy import Policy
from sapwood.model.tree_decoder import TreeDecoder, bytes_per_token

T = TypeVar("T")

MEMORY_SHARE = 0.25
# A quick environment's next request is worth a short wait: missing a pass costs its episode a whole one.
QUIET_SECONDS = 0.004
GATHER_SECONDS = 0.1


@dataclass(frozen=True)
class SamplerUsage:
    """Tokens that went through the model, and tokens dropped from the cache for room."""

    computed_tokens: int | None = 0
    evicted_tokens: int | None = 0


class Engine(Sampler, Protocol):
    """A sampler of the policy in training, here or elsewhere."""

    capacity: int  # the longest context, in tokens
    usage: SamplerUsage  # of the last `serve`

    def sync_weights(self) -> None:
        """From now on, sample from the policy's present weights, with no cache of older ones."""

    def serve(self, work: Future[T]) -> T:
        """Answer requests at least until `work` is done, and return its result."""

    def check_step(self, gaps: Sequence[float]) -> None:
        """Raise `RunError` if it has drifted from the learner. `gaps` are between their log-probs."""


def default_cache_gb(hardware: Hardware) -> float:
    return MEMORY_SHARE * hardware.memory_bytes / 1e9


class LocalSampler:
    def __init__(self, policy: Policy, cache_gb: float | None = None) -> None:
        self._policy = policy
        network = policy.network
        budget = cache_gb * 1e9 if cache_gb else MEMORY_SHARE * policy.hardware.memory_bytes
        self.capacity = int(budget / (bytes_per_token if network.on_tree else bytes_per_flat_token)(network))
        self.usage = SamplerUsage()  # of the last `serve`
        self._can_pad = not network.on_tree and ignores_left_padding(network)
        self._arrivals: queue.SimpleQueue[Job | None] = queue.SimpleQueue()

    async def sample(self, request: Request) -> Sample:
        if not request.context or request.max_tokens < 1:
            raise ValueError("a request needs a context, and room for at least one token")
        self._arrivals.put(job := Job(request))
        return await asyncio.wrap_future(job.result)

    def sync_weights(self) -> None:
        """It samples from the learner's own weights."""

    def check_step(self, gaps: Sequence[float]) -> None:
        """It computes as the learner does, and so cannot drift."""

    @torch.inference_mode()
    def serve(self, work: Future[T]) -> T:
        """Answer requests until `work` is done, and return its result.

        The cache lives for this call only. It cannot outlive an update, and the learner gets its memory.
        Replies that are under way wait for the next call, and go on under the weights as they are then.
        """
        key, decoder = self._policy.key, self._new_decoder()
        work.add_done_callback(lambda _: self._arrivals.put(None))
        expecting = True
        refusal = RunError("Memory ran out in sampling. Lower rollout.cache_gb, and pass --resume.", "model")
        try:
            with (
                if_out_of_memory(refusal),
                packed_weights(self._policy.network.model),
                self._policy.lowered(),
            ):
                while not work.done():
                    self._collect(decoder, patient=expecting or not decoder.busy)
                    if self._policy.key != key:
                        raise RuntimeError("the weights changed under the sampler's cache")
                    expecting = decoder.busy and not work.done() and decoder.advance()
        finally:
            work.cancel()
            for job in decoder.jobs:
                job.suspend()
                self._arrivals.put(job)
            self.usage = SamplerUsage(decoder.computed_tokens, decoder.evicted_tokens)
        return work.result()

    def _new_decoder(self) -> TreeDecoder | FlatDecoder:
        network, version = self._policy.network, self._policy.version
        if network.on_tree:
            return TreeDecoder(network, self.capacity, version)
        return FlatDecoder(network, self.capacity, version, can_pad=self._can_pad)

    def _collect(self, decoder: TreeDecoder | FlatDecoder, *, patient: bool) -> None:
        arrived = []
        with contextlib.suppress(queue.Empty):
            if not decoder.busy:
                arrived.append(self._arrivals.get(timeout=1))  # on Windows an endless wait is deaf to Ctrl-C
            deadline = time.monotonic() + GATHER_SECONDS
            while None not in arrived:
                arrived.append(self._arrivals.get(patient and time.monotonic() < deadline, QUIET_SECONDS))
        # In an order of their own, so that the arithmetic does not depend on the threads' timing.
        for job in sorted(filter(None, arrived), key=lambda job: (job.request.context, job.request.seed)):
            if not job.over:
                decoder.add(job)
