"""The sampler's KV cache: a token tree whose nodes index its tensors, within a fixed capacity."""

import heapq
from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from sapwood.core.tree import ROOT, TokenTree


class TreeCache:
    """Paths that are *held* stay. The rest stay until room is needed, and then go oldest leaf first."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.tree = TokenTree()
        self.computed: set[int] = set()
        self.evicted = 0
        self._holders: Counter[int] = Counter()
        self._promised = 0
        self._released_at: dict[int, int] = {}
        self._clock = 0
        self._tensors: dict[object, Tensor] = {}
        self._writing = torch.empty(0)

    def hold(self, ids: Sequence[int], growth: int) -> list[int] | None:
        """Hold the path of `ids` with room for `growth` more nodes, or return None if that must wait.

        Promising the room up front means that a job, once started, never has to be stopped.
        """
        known = self.tree.match(ids)
        unheld = len(ids) - sum(node in self._holders for node in known)
        if len(self._holders) + self._promised + unheld + growth > self.capacity:
            return None
        self._holders.update(known)
        self._promised += len(ids) - len(known) + growth
        self._evict(len(self.tree) + self._promised - self.capacity)
        for token in ids[len(known) :]:
            self.grow(known, token)
        return known

    def grow(self, path: list[int], token: int) -> None:
        path.append(self.tree.child(path[-1] if path else ROOT, token))
        self._holders[path[-1]] += 1
        self._promised -= 1

    def release(self, path: Sequence[int], unused_growth: int) -> None:
        self._promised -= unused_growth
        self._clock += 1
        for node in path:
            self._holders[node] -= 1
            if not self._holders[node]:
                del self._holders[node]
                self._released_at[node] = self._clock

    def begin_pass(self, nodes: Tensor) -> None:
        self._writing = nodes

    def exchange(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        return self.write(("keys", layer), keys), self.write(("values", layer), values)

    def write(self, name: object, values: Tensor) -> Tensor:
        """Store a row for each node of this pass, and return the rows of all nodes."""
        stored = self._tensors.get(name, values[:0])
        if len(stored) < (needed := len(self.tree.tokens)):
            size = min(self.capacity, max(2 * needed, needed + self._promised))
            grown = self._tensors[name] = values.new_empty((size, *values.shape[1:]))
            grown[: len(stored)] = stored
            stored = grown
        return stored.index_copy_(0, self._writing, values)

    def read(self, name: object) -> Tensor:
        return self._tensors[name]

    @property
    def bytes_per_node(self) -> int:
        return sum(tensor[0].nbytes for tensor in self._tensors.values())

    def _evict(self, count: int) -> None:
        if count <= 0:
            return

        def is_evictable(node: int) -> bool:
            return node != ROOT and node not in self._holders and self.tree.is_leaf(node)

        leaves = [(time, node) for node, time in self._released_at.items() if is_evictable(node)]
        heapq.heapify(leaves)
        for _ in range(count):
            _, node = heapq.heappop(leaves)
            self.tree.remove(node)
            self.computed.discard(node)
            del self._released_at[node]
            if is_evictable(parent := self.tree.parents[node]):
                heapq.heappush(leaves, (self._released_at[parent], parent))
        self.evicted += count
