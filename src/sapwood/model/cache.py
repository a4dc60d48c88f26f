"""The sampler's KV cache: a token tree whose nodes index its tensors, within a fixed capacity."""

import heapq
from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from sapwood.core.tree import ROOT, TokenTree


class TreeCache:
    """A prefix cache with a row of keys and values for each node.

    A running job *holds* its path, and held nodes stay. Released nodes stay too, for the episode's next turn
    or another episode of its group, until room is needed. Then the least recently released leaf goes first.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity  # in nodes
        self.tree = TokenTree()
        self.computed: set[int] = set()  # the nodes whose rows have been written
        self.evicted = 0
        self._holders: Counter[int] = Counter()  # for each held node, how many jobs hold it
        self._reserved = 0  # nodes that running jobs may still add
        self._released_at: dict[int, int] = {}
        self._clock = 0
        self._tensors: dict[object, Tensor] = {}  # each is [nodes, ...]
        self._pass_nodes = torch.empty(0)

    def hold(self, ids: Sequence[int], growth: int) -> list[int] | None:
        """Hold the path of `ids` with room for `growth` more nodes, or return None if that must wait.

        Reserving the room up front means that a job, once started, never has to be preempted.
        """
        path = self.tree.match(ids)
        # Released nodes can be evicted, so only the held and the reserved ones count against the capacity.
        newly_held = len(ids) - sum(node in self._holders for node in path)
        if len(self._holders) + self._reserved + newly_held + growth > self.capacity:
            return None

        missing = ids[len(path) :]
        self._holders.update(path)  # first, so that the cached prefix is not what gets evicted
        self._reserved += len(missing) + growth
        self._evict(len(self.tree) + self._reserved - self.capacity)
        for token in missing:
            self.grow(path, token)
        return path

    def grow(self, path: list[int], token: int) -> None:
        """Append a token to a held path, out of the room that was reserved for it."""
        node = self.tree.child(path[-1] if path else ROOT, token)
        path.append(node)
        self._holders[node] += 1
        self._reserved -= 1

    def release(self, path: Sequence[int], unused_growth: int) -> None:
        """Let go of a held path, and give back the room that its job did not use. Its nodes stay cached."""
        self._reserved -= unused_growth
        self._clock += 1
        for node in path:
            self._holders[node] -= 1
            if not self._holders[node]:
                del self._holders[node]
                self._released_at[node] = self._clock

    def begin_pass(self, nodes: Tensor) -> None:
        """Name the nodes to which the rows of the next forward pass belong."""
        self._pass_nodes = nodes

    def exchange(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Store a layer's keys and values for this pass, and return those of all nodes."""
        return self.write(("keys", layer), keys), self.write(("values", layer), values)

    def write(self, name: object, values: Tensor) -> Tensor:
        """Store a row for each node of this pass, and return the rows of all nodes."""
        # Before the first write, an empty tensor of the same shape and type stands in.
        stored = self._tensors.get(name, values[:0])
        needed = len(self.tree.tokens)
        if len(stored) < needed:
            # Tensors grow on demand, so a step with short episodes never takes the whole capacity.
            size = min(self.capacity, max(2 * needed, needed + self._reserved))
            grown = values.new_empty((size, *values.shape[1:]))
            grown[: len(stored)] = stored
            self._tensors[name] = grown
            stored = grown
        return stored.index_copy_(0, self._pass_nodes, values)

    def read(self, name: object) -> Tensor:
        return self._tensors[name]

    @property
    def bytes_per_node(self) -> int:
        return sum(tensor[0].nbytes for tensor in self._tensors.values())

    def _evict(self, count: int) -> None:
        """Remove `count` nodes. Only leaves go, since a node's keys are of no use without its prefix's."""
        if count <= 0:
            return

        def is_evictable(node: int) -> bool:
            return node != ROOT and node not in self._holders and self.tree.is_leaf(node)

        # `hold` has checked that enough nodes are released. Removing a leaf may make its parent one.
        leaves = [(time, node) for node, time in self._released_at.items() if is_evictable(node)]
        heapq.heapify(leaves)
        for _ in range(count):
            _, node = heapq.heappop(leaves)
            self.tree.remove(node)
            self.computed.discard(node)
            del self._released_at[node]
            parent = self.tree.parents[node]
            if is_evictable(parent):
                heapq.heappush(leaves, (self._released_at[parent], parent))
        self.evicted += count
