"""The sampler's recurrent states. One takes as much as a thousand nodes' keys, so only few nodes have one.

They are the tips of the paths, and the forks. A path that leaves the tree elsewhere is computed again from
the last node before it that has a state, and the new fork then gets one.
"""

from collections import OrderedDict
from collections.abc import Collection, Sequence

import numpy as np
import torch
from torch import Tensor

from sapwood.core.tree import ROOT, TokenTree
from sapwood.model.chain import Chain, Nodes, nodes_of
from sapwood.model.recurrent.scan import Scan
from sapwood.model.recurrent.segments import Segments, cut

STATES_PER_PATH = 2  # that a held path can count on: its tip's, and a fork's
_ROOT_SLOT = 0  # whose states are zeros


class States:
    """A slot for each of some nodes, in which every recurrent layer has a state. The oldest goes first."""

    def __init__(self, tree: TokenTree, capacity: int) -> None:
        self.capacity = capacity
        self._tree = tree
        self._slots: OrderedDict[int, int] = OrderedDict()  # by node
        self._free: list[int] = []
        self._tensors: dict[object, Tensor] = {}  # each is [slots, ...]

    @property
    def bytes_per_state(self) -> int:
        return sum(tensor[0].nbytes for tensor in self._tensors.values())

    def known_length(self, path: Nodes, in_pass: Collection[int]) -> int:
        """Return the length of the longest prefix whose last node has a state, or gets one in this pass."""
        if not len(path) or path.item(-1) in self._slots or path.item(-1) in in_pass:
            return len(path)
        (known,) = np.isin(path, [*self._slots, *in_pass]).nonzero()
        return int(known.max(initial=-1)) + 1

    def forget(self, node: int) -> None:
        if node in self._slots:
            self._free.append(self._slots.pop(node))

    def scan(self, chains: Sequence[Chain], device: torch.device) -> Scan:
        """Plan a pass, which must then run: from here on its nodes count as having their states."""
        tips = [int(chain.path[-1]) for chain in chains]
        forks = filter(self._tree.is_fork, nodes_of(chains).tolist())
        kept = list(dict.fromkeys([*tips, *forks]))[: self.capacity]
        segments = cut(chains, kept)
        start_slots = [_ROOT_SLOT if node == ROOT else self._slots[node] for node in segments.starts]
        # A layer reads its starts before it writes, so their slots may be taken again at once.
        for node in segments.starts:
            if node != ROOT and self._tree.is_fork(node):
                self._slots.move_to_end(node)
            else:
                self.forget(node)
        return _ScanFromStates(self, segments, start_slots, [self._take_slot(node) for node in kept], device)

    def tensor(self, name: object, like: Tensor) -> Tensor:
        """Return a layer's states, with a row for every slot that has been taken."""
        stored = self._tensors.get(name, like)
        needed = 1 + len(self._slots) + len(self._free)
        if len(stored) < needed:
            grown = like.new_zeros((min(1 + self.capacity, needed * 3 // 2), *like.shape[1:]))
            grown[: len(stored)] = stored
            self._tensors[name] = grown
        return self._tensors[name]

    def _take_slot(self, node: int) -> int:
        self.forget(node)
        if len(self._slots) == self.capacity:
            self.forget(next(iter(self._slots)))
        self._slots[node] = self._free.pop() if self._free else 1 + len(self._slots)
        return self._slots[node]


class _ScanFromStates(Scan):
    def __init__(
        self,
        states: States,
        segments: Segments,
        start_slots: list[int],
        kept_slots: list[int],
        device: torch.device,
    ) -> None:
        super().__init__(segments, device)
        self._states = states
        self._start_slots = self._tensor(start_slots)
        self._kept_slots = self._tensor(kept_slots)

    def _starts(self, name: object, like: Tensor) -> Tensor:
        return self._states.tensor(name, like).index_select(0, self._start_slots)

    def _keep(self, name: object, states: Tensor) -> None:
        self._states.tensor(name, states[:0]).index_copy_(0, self._kept_slots, states)
