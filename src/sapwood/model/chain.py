"""What a forward pass on the tree computes: the ends of some root paths."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from sapwood.core.tree import ROOT

Nodes = NDArray[np.int32]


@dataclass(frozen=True)
class Chain:
    """The last `count` nodes of a root path, which are to be computed."""

    path: Nodes
    count: int

    @property
    def nodes(self) -> Nodes:
        return self.path[len(self.path) - self.count :]

    @property
    def parent(self) -> int:
        """The node before the first of them."""
        return self.path.item(-self.count - 1) if self.count < len(self.path) else ROOT


def nodes_of(chains: Sequence[Chain]) -> Nodes:
    """Return the node of each row of a pass."""
    return np.concatenate([chain.nodes for chain in chains])


def depths_of(chains: Sequence[Chain]) -> NDArray[np.int64]:
    """Return the position of each row of a pass in its sequence."""
    counts = [chain.count for chain in chains]
    lengths = np.array([len(chain.path) for chain in chains])
    # A chain's last row lies as far before the end of its rows as its last node does before that of its path.
    return np.arange(sum(counts)) + (lengths - np.cumsum(counts)).repeat(counts)
