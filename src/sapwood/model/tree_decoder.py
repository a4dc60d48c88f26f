"""Continuous batching on the token tree.

There is no separate prefill and decode. Each pass computes whatever the running jobs' paths lack in the
cache: a new prompt, a new observation, or the one token that was drawn last.
"""

from collections import deque
from collections.abc import Sequence

import torch

from sapwood.core.errors import RunError
from sapwood.model.attention import TreePass
from sapwood.model.blocks import Chain
from sapwood.model.cache import TreeCache
from sapwood.model.jobs import SamplingJob
from sapwood.model.network import Network
from sapwood.model.token_sampling import draw

_HIDDEN = "hidden"  # the name under which the cache keeps the last hidden states, beside keys and values


class TreeDecoder:
    """Schedules jobs on one KV cache, which is valid for one version of the weights."""

    def __init__(self, network: Network, capacity: int, policy_version: int) -> None:
        self.computed_tokens = 0
        self._network = network
        self._version = policy_version
        self._cache = TreeCache(capacity)
        self._waiting: deque[SamplingJob] = deque()
        self._running: dict[SamplingJob, list[int]] = {}  # each with the path that it holds in the cache

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running)

    @property
    def jobs(self) -> list[SamplingJob]:
        return [*self._running, *self._waiting]

    @property
    def evicted_tokens(self) -> int:
        return self._cache.evicted

    def add(self, job: SamplingJob) -> None:
        self._waiting.append(job)

    def advance(self) -> bool:
        """Run one forward pass, draw a token for every job that is ready, and say whether any finished."""
        self._admit()
        chains = self._next_chains()
        if chains:
            self._compute(chains)

        # A job with a long prompt may need several passes before it is ready.
        ready = [job for job, path in self._running.items() if path[-1] in self._cache.computed]
        if ready:
            self._draw(ready)

        # These include the jobs whose episodes have cancelled them.
        finished = [job for job in self._running if job.done]
        for job in finished:
            path = self._running.pop(job)
            reserved_length = len(job.request.context) + job.request.max_tokens
            self._cache.release(path, unused_growth=reserved_length - len(path))
        return bool(finished)

    def _admit(self) -> None:
        """Start waiting jobs in their order, as long as the cache has room for their longest reply."""
        while self._waiting:
            request = self._waiting[0].request
            path = self._cache.hold(request.context, request.max_tokens)
            if path is not None:
                self._running[self._waiting.popleft()] = path
            elif self._running:  # later jobs wait too, or short ones could keep a long one out for ever
                return
            else:
                raise RunError("One context outgrows the sampler's cache. Raise rollout.cache_gb.")

    def _next_chains(self) -> list[Chain]:
        """Choose the nodes of the next pass: those that the jobs lack, up to the budget of a pass."""
        chains = []
        computed = self._cache.computed
        budget = self._network.hardware.tokens_per_pass
        for path in self._running.values():
            # The computed nodes are always a prefix of a path, so what is missing is its end.
            start = len(path)
            while start and path[start - 1] not in computed:
                start -= 1
            count = min(budget, len(path) - start)
            if count:
                chains.append(Chain(path[: start + count], count))
                # Marked already now, so that a node which several jobs lack is taken once.
                computed.update(path[start : start + count])
                budget -= count
        # In depth-first order, neighbouring chains share the most keys.
        return sorted(chains, key=lambda chain: list(chain.path))

    def _compute(self, chains: Sequence[Chain]) -> None:
        nodes = [node for chain in chains for node in chain.path[-chain.count :]]
        self._cache.begin_pass(self._network.tensor(nodes))
        tokens = [self._cache.tree.tokens[node] for node in nodes]
        images = (image for job in self._running for image in job.request.images)
        hidden = self._network.run_pass(tokens, TreePass(chains, self._cache), images)
        self._cache.write(_HIDDEN, hidden)  # so that a job that comes to a node later needs no pass
        self.computed_tokens += len(nodes)

    def _draw(self, jobs: Sequence[SamplingJob]) -> None:
        # Jobs that stand at the same node, such as a group at its first token, share one row of logits.
        last_nodes = self._network.tensor([self._running[job][-1] for job in jobs])
        nodes, rows = last_nodes.unique(return_inverse=True)
        with self._network.hardware.autocast():
            logits = self._network.head.logits(self._cache.read(_HIDDEN)[nodes])
        draw(logits, rows.tolist(), jobs, self._version)
        # A drawn token becomes a node that the next pass computes. A reply's last token needs none yet.
        for job in jobs:
            if not job.done:
                self._cache.grow(self._running[job], job.ids[-1])


@torch.inference_mode()
def bytes_per_token(network: Network) -> int:
    """Measure what one token takes in the cache, by running one through the model."""
    cache = TreeCache(capacity=1)
    cache.hold([0], growth=0)
    cache.begin_pass(network.tensor([0]))
    hidden = network.run_pass([0], TreePass([Chain([0], 1)], cache))
    cache.write(_HIDDEN, hidden)
    return cache.bytes_per_node
