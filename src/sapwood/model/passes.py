"""The sampler's forward passes: each computes the ends of some held paths, and stores them in the cache."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from sapwood.core.image import Image
from sapwood.core.sampling import token_ids
from sapwood.model.activations import Activations, hooked
from sapwood.model.attention import TreePass
from sapwood.model.cache import HeldPath, TreeCache
from sapwood.model.chain import Chain, depths_of, nodes_of
from sapwood.model.cpu.attention import KernelAttention
from sapwood.model.network import Network
from sapwood.model.recurrent.states import STATES_PER_PATH

# The cache keeps the last hidden states under this name, so that a job which comes to a node needs no pass.
HIDDEN = "hidden"

Run = Callable[[Iterable[Image]], None]  # a planned pass, which gets the images that its tokens may stand for


class Passes(Protocol):
    cache: TreeCache

    def plan(self, chains: Sequence[Chain], paths: Sequence[HeldPath]) -> Run:
        """Do the host's share of a pass. Each chain lies on the held path at its index."""

    def forget(self, path: HeldPath) -> None:
        """Note that a path is no longer held."""


class TreePasses:
    """`Passes` on a cache with any node in any row, which grows as it fills."""

    def __init__(
        self,
        network: Network,
        capacity: int,
        activations: Activations | None = None,
        states: int = STATES_PER_PATH,
    ) -> None:
        # Our kernel reads one head at a time, and a processor that reads ahead would fetch the others too.
        by_head = network.dense_attention is KernelAttention
        self.cache = TreeCache(capacity, states if network.is_recurrent else 0, by_head=by_head)
        self._network = network
        self._activations = activations
        if activations:
            activations.follow(self.cache.tree, self.cache.computed)
            self.cache.expected_nodes = activations.expected_nodes

    def plan(self, chains: Sequence[Chain], paths: Sequence[HeldPath]) -> Run:
        network = self._network
        nodes = nodes_of(chains)
        tokens = network.tensor([self.cache.tree.tokens[node] for node in nodes.tolist()])
        depths = network.tensor(depths_of(chains))
        deepest = max(len(chain.path) for chain in chains)
        scan = self.cache.states.scan(chains, network.hardware.device) if self.cache.states else None
        tree_pass = TreePass(self.cache, functools.partial(network.dense_attention, chains), scan)

        def run(images: Iterable[Image]) -> None:
            self.cache.begin_pass(network.tensor(nodes).long())
            with hooked(self._activations.recording(nodes, deepest) if self._activations else None):
                hidden = network.run_pass(tokens, depths, tree_pass, images)
            self.cache.write(HIDDEN, hidden)

        return run

    def forget(self, path: HeldPath) -> None:
        pass


def cache_bytes(passes: Passes) -> tuple[int, int]:
    """Measure what a token and a recurrent state take in the cache, by running one through the model."""
    hidden_states(passes, [0], [1])
    cache = passes.cache
    return cache.bytes_per_node, cache.states.bytes_per_state if cache.states else 0


@torch.inference_mode()
def hidden_states(passes: Passes, ids: Sequence[int], counts: Sequence[int]) -> Tensor:
    """Return a sequence's hidden states as the sampler computes them, in passes of `counts` tokens."""
    path = passes.cache.hold(token_ids(ids), growth=0)
    assert path is not None
    length = 0
    for count in counts:
        length += count
        passes.plan([Chain(path.nodes[:length], count)], [path])(())
    return passes.cache.read(HIDDEN)[path.nodes.tolist()]
