"""The in-process sampler.

Episodes run on an event loop in a background thread, and put their requests in a queue. The model runs on
the thread that calls `sample_until_done`, which is the one that also trains it.
"""

import asyncio
import contextlib
import queue
import time
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, TypeVar

import torch

from sapwood.core import main_thread
from sapwood.core.errors import RunError
from sapwood.core.sampling import Request, Sample, Sampler
from sapwood.model.activations import Activations
from sapwood.model.cpu.linear import packed_weights
from sapwood.model.flat_decoder import FlatDecoder, bytes_per_flat_token, ignores_left_padding
from sapwood.model.gpu.tuning import pass_runner
from sapwood.model.hardware import BYTES_PER_GB, Hardware, if_out_of_memory
from sapwood.model.jobs import SamplingJob
from sapwood.model.passes import Passes, TreePasses, cache_bytes
from sapwood.model.policy import Policy
from sapwood.model.recurrent.states import STATES_PER_PATH
from sapwood.model.tree_decoder import TreeDecoder

if TYPE_CHECKING:
    from sapwood.model.gpu.passes import PassRunner

T = TypeVar("T")

MEMORY_SHARE = 0.25  # of the device's memory, for a cache whose size is not set
MAX_STATES = 2048  # of recurrent layers, which take up to half of the cache

# A quick environment's next request is worth a short wait: missing a pass costs its episode a whole one.
QUIET_SECONDS = 0.004  # stop waiting when no request has come for this long
MAX_WAIT_SECONDS = 0.1
IDLE_POLL_SECONDS = 1  # on Windows, Ctrl-C cannot end a wait that has no timeout


@dataclass(frozen=True)
class SamplerUsage:
    """The tokens that went through the model, and those evicted from the cache. None if not known."""

    computed_tokens: int | None = 0
    evicted_tokens: int | None = 0


class Engine(Sampler, Protocol):
    """A sampler of the policy in training, here or elsewhere."""

    capacity: int  # the longest context, in tokens
    usage: SamplerUsage  # of the last `sample_until_done`

    def sync_weights(self) -> None:
        """From now on, sample from the policy's present weights, with no cache of older ones."""

    def sample_until_done(self, work: Future[T]) -> T:
        """Answer requests at least until `work` is done, and return its result."""

    def check_step(self, gaps: Sequence[float]) -> None:
        """Raise `RunError` if it has drifted from the learner. `gaps` are between their log-probs."""


def default_cache_gb(hardware: Hardware) -> float:
    return MEMORY_SHARE * hardware.memory_bytes / BYTES_PER_GB


class LocalSampler:
    """An `Engine` that samples from the policy's own weights, in this process."""

    def __init__(self, policy: Policy, cache_gb: float | None = None) -> None:
        self._policy = policy
        network = policy.network
        self._runner: PassRunner | None = None
        self._states = STATES_PER_PATH  # that the cache has room for, if the model has recurrent layers
        self.token_bytes, state_bytes = self._measure()
        room = (cache_gb or default_cache_gb(policy.hardware)) * BYTES_PER_GB
        if state_bytes:
            self._states = max(self._states, min(MAX_STATES, int(room / 2 / state_bytes)))
        self.capacity = int(max(room / 2, room - self._states * state_bytes) / self.token_bytes)
        self.usage = SamplerUsage()
        self._can_pad = not network.on_tree and ignores_left_padding(network)
        # A None in the queue only wakes `sample_until_done`.
        self._queue: queue.SimpleQueue[SamplingJob | None] = queue.SimpleQueue()

    async def sample(self, request: Request) -> Sample:
        if not request.context or request.max_tokens < 1:
            raise ValueError("a request needs a context, and room for at least one token")
        job = SamplingJob(request)
        self._queue.put(job)
        # If the episode is cancelled, so is this future, and the decoder drops the job.
        return await asyncio.wrap_future(job.result)

    def sync_weights(self) -> None:
        """Do nothing, since it samples from the learner's own weights."""

    def check_step(self, gaps: Sequence[float]) -> None:
        """Do nothing, since it computes as the learner does and cannot drift."""

    @torch.inference_mode()
    def sample_until_done(self, work: Future[T]) -> T:
        """Answer requests until `work` is done, and return its result.

        The cache lives for this call only. It cannot outlive an update, and the learner gets its memory.
        Replies that are under way wait for the next call, and go on under the weights as they are then.
        """
        # The loop below may be waiting on an empty queue when the last episode ends.
        work.add_done_callback(lambda _: self._queue.put(None))
        out_of_memory = RunError(
            "Memory ran out in sampling. Lower rollout.cache_gb, and pass --resume.", "model"
        )
        try:
            with (
                if_out_of_memory(out_of_memory),
                packed_weights(self._policy.network.model),
                self._policy.in_compute_dtype(),
            ):
                self._decode_until_done(self._new_decoder(), work)
        finally:
            work.cancel()  # if sampling failed, its episodes must not wait for ever
        return work.result()

    @torch.inference_mode()
    def _measure(self) -> tuple[int, int]:
        """Check a GPU's kernels, and return what a token and a recurrent state take in the cache."""
        network = self._policy.network
        if not network.on_tree:
            return bytes_per_flat_token(network), 0
        if not network.sparse_attention:
            return cache_bytes(self._passes(1))
        with self._policy.in_compute_dtype():
            self._runner = pass_runner(network)
            return cache_bytes(self._passes(1))

    def _decode_until_done(self, decoder: TreeDecoder | FlatDecoder, work: Future[T]) -> None:
        weights_key = self._policy.key
        try:
            with main_thread.serving(lambda: self._queue.put(None)) as run_jobs:
                # Requests are due at the start, and whenever a reply has just gone back to its episode.
                expects_requests = True
                while not work.done():
                    with torch.inference_mode(False):  # they are the user's code
                        run_jobs()
                    self._take_requests(decoder, wait=expects_requests or not decoder.busy)
                    if self._policy.key != weights_key:
                        raise RuntimeError("the weights changed under the sampler's cache")
                    expects_requests = False
                    if decoder.busy and not work.done():
                        expects_requests = decoder.advance()
        finally:
            # Unfinished jobs go back into the queue, with their tokens so far as context.
            for job in decoder.jobs:
                job.suspend()
                self._queue.put(job)
            self.usage = SamplerUsage(decoder.computed_tokens, decoder.evicted_tokens)

    def _new_decoder(self) -> TreeDecoder | FlatDecoder:
        policy = self._policy
        network = policy.network
        if not network.on_tree:
            return FlatDecoder(network, self.capacity, policy.version, can_pad=self._can_pad)
        activations = policy.activations
        if activations and activations.is_started:  # an earlier call has filled them, and had another cache
            activations = None
        return TreeDecoder(network, self._passes(self.capacity, activations), policy.version, activations)

    def _passes(self, capacity: int, activations: Activations | None = None) -> Passes:
        if self._runner:
            return self._runner.passes(capacity, self._states)
        return TreePasses(self._policy.network, capacity, activations, self._states)

    def _take_requests(self, decoder: TreeDecoder | FlatDecoder, *, wait: bool) -> None:
        """Move queued jobs to the decoder. With `wait`, go on for as long as more keep arriving."""
        arrived = []
        with contextlib.suppress(queue.Empty):
            if not decoder.busy:
                arrived.append(self._queue.get(timeout=IDLE_POLL_SECONDS))
            deadline = time.monotonic() + MAX_WAIT_SECONDS
            while None not in arrived:
                block = wait and time.monotonic() < deadline
                arrived.append(self._queue.get(block, QUIET_SECONDS))
        # In an order of their own, so that the arithmetic does not depend on the threads' timing.
        for job in sorted(filter(None, arrived), key=lambda job: (job.request.context, job.request.seed)):
            if not job.done:
                decoder.add(job)
