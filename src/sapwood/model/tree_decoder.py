"""Continuous batching on the token tree.

There is no separate prefill and decode. Each pass computes whatever the running jobs' paths lack in the
cache: a new prompt, a new observation, or the one token that was drawn last.
"""

import bisect
from collections import deque
from collections.abc import Sequence

from sapwood.core.errors import RunError
from sapwood.core.sampling import token_ids
from sapwood.model.activations import Activations
from sapwood.model.cache import HeldPath
from sapwood.model.chain import Chain, Nodes
from sapwood.model.cpu.head import KernelHead
from sapwood.model.jobs import SamplingJob
from sapwood.model.network import Network
from sapwood.model.passes import HIDDEN, Passes, Run
from sapwood.model.token_sampling import draw


class TreeDecoder:
    """Schedules jobs on one KV cache, which is valid for one version of the weights."""

    def __init__(
        self, network: Network, passes: Passes, policy_version: int, activations: Activations | None = None
    ) -> None:
        self.computed_tokens = 0
        self._network = network
        self._version = policy_version
        self._cache = passes.cache
        self._passes = passes
        self._activations = activations
        self._waiting: deque[SamplingJob] = deque()
        self._has_room = True  # false from when a job had to wait until another finishes
        self._paths: dict[SamplingJob, HeldPath] = {}
        # In the depth-first order of their contexts, in which neighbours share the most keys.
        self._running: list[SamplingJob] = []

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
        run = self.plan()
        if run:
            run(image for job in self._running for image in job.request.images)

        # A job with a long prompt may need several passes before it is ready.
        ready = [job for job in self._running if self._paths[job].tip in self._cache.computed]
        if ready:
            self._draw(ready)

        # These include the jobs whose episodes have cancelled them.
        finished = [job for job in self._running if job.done]
        for job in finished:
            self._running.remove(job)
            path = self._paths.pop(job)
            self._passes.forget(path)
            self._cache.release(path)
            self._has_room = True
        return bool(finished)

    def plan(self) -> Run | None:
        """Start the jobs that have room, and plan the next pass, if any of their nodes needs one."""
        self._admit()
        chains = self._next_chains()
        jobs = [job for job in self._running if job in chains]
        if not jobs:
            return None
        self.computed_tokens += sum(chain.count for chain in chains.values())
        return self._passes.plan([chains[job] for job in jobs], [self._paths[job] for job in jobs])

    def _admit(self) -> None:
        """Start waiting jobs in their order, as long as the cache has room for their longest reply."""
        while self._waiting and self._has_room:
            request = self._waiting[0].request
            path = self._cache.hold(token_ids(request.context), request.max_tokens, request.conversation)
            if path is not None:
                job = self._waiting.popleft()
                self._paths[job] = path
                bisect.insort(self._running, job, key=lambda job: self._paths[job].ids)
            elif self._running:  # later jobs wait too, or short ones could keep a long one out for ever
                self._has_room = False
            else:
                raise RunError("One context outgrows the sampler's cache. Raise rollout.cache_gb.")

    def _next_chains(self) -> dict[SamplingJob, Chain]:
        """Choose the nodes of the next pass: those that the jobs lack, up to the budget of a pass."""
        chains = {}
        in_pass: set[int] = set()
        computed = self._cache.computed
        budget = self._network.hardware.tokens_per_pass
        # The oldest jobs are served first, so that later ones cannot keep them waiting.
        for job, path in self._paths.items():
            # The computed nodes are always a prefix of a path, so what is missing is its end.
            nodes = path.nodes
            start = _computed_length(nodes, computed)
            if not budget or start == len(nodes):
                continue
            if self._cache.states:
                start = self._cache.states.known_length(nodes[:start], in_pass)
            count = min(budget, len(nodes) - start)
            chains[job] = Chain(nodes[: start + count], count)
            # Marked already now, so that a node which several jobs lack is taken once.
            new_nodes = chains[job].nodes.tolist()
            computed.update(new_nodes)
            in_pass.update(new_nodes)
            budget -= count
        return chains

    def _draw(self, jobs: Sequence[SamplingJob]) -> None:
        # Jobs that stand at the same node, such as a group at its first token, share one row of logits.
        row_of: dict[int, int] = {}
        rows = [row_of.setdefault(self._paths[job].tip, len(row_of)) for job in jobs]
        hidden = self._cache.read(HIDDEN)[self._network.tensor(list(row_of))]
        head = self._network.head
        with self._network.hardware.autocast():
            logits = head.logits(hidden)
        if self._activations and isinstance(head, KernelHead):
            head.record(hidden, logits, self._activations)
        draw(logits, rows, jobs, self._version)
        # A drawn token becomes a node that the next pass computes. A reply's last token needs none yet.
        for job in jobs:
            if not job.done:
                self._cache.grow(self._paths[job], job.ids[-1])


def _computed_length(nodes: Nodes, computed: set[int]) -> int:
    if len(nodes) > 1 and nodes.item(-2) in computed:  # as in decoding
        return len(nodes) - (nodes.item(-1) not in computed)
    return bisect.bisect_left(nodes, True, key=lambda node: node not in computed)
