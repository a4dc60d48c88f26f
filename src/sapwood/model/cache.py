"""The sampler's KV cache: a token tree whose nodes index its tensors, within a fixed capacity.

Nothing here walks a whole context in Python, so a request costs by the tokens that are new in it.
"""

import bisect
import math
from collections import Counter, OrderedDict
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from sapwood.core.sampling import TokenIds
from sapwood.core.tree import ROOT, TokenTree, shared_length
from sapwood.model.chain import Nodes
from sapwood.model.recurrent.states import STATES_PER_PATH, States

MAX_CONVERSATIONS = 4096  # whose last paths are remembered
GROWTH = 1.5


@dataclass(eq=False)
class HeldPath:
    """A root path of the cache, with room to grow. Its table of nodes is only ever appended to."""

    ids: TokenIds
    table: Nodes  # the first `len(ids)` entries are in use
    conversation: str
    released_at: int = 0  # by the cache's count of the nodes that it has added

    @property
    def nodes(self) -> Nodes:
        return self.table[: len(self.ids)]

    @property
    def tip(self) -> int:
        return self.table.item(len(self.ids) - 1) if self.ids else ROOT


class TreeCache:
    """A prefix cache with a row of keys and values for each node.

    A running job *holds* its path, and held nodes stay. Released nodes stay too, for the episode's next turn
    or another episode of its group, until room is needed. Then the least recently released leaf goes first.
    As only leaves go, it is enough to hold the tip of a path.
    """

    def __init__(self, capacity: int, states: int = 0, *, by_head: bool = False) -> None:
        """`states` is the room for those of recurrent layers. `by_head` keeps each head's rows together."""
        self._by_head = by_head
        self.capacity = capacity  # in nodes
        self.tree = TokenTree()
        self.states = States(self.tree, states) if states else None
        self.computed: set[int] = set()  # the nodes whose rows have been written
        self.evicted = 0
        self.expected_nodes = 0  # if known, so that the tensors need not grow
        self._holders: Counter[int] = Counter()  # for each held tip, how many jobs hold it
        self._reserved = 0  # nodes that running jobs may still add
        self._released: OrderedDict[int, None] = OrderedDict()  # tips, the oldest first
        self._last_paths: OrderedDict[str, HeldPath] = OrderedDict()  # by conversation
        self._added = 0
        self._added_at: dict[int, int] = {}  # for each node, since an evicted one's number is used again
        self._tensors: dict[object, Tensor] = {}  # each is [nodes, ...]
        self.pass_nodes = torch.empty(0)

    def hold(self, ids: TokenIds, growth: int, conversation: str = "") -> HeldPath | None:
        """Hold the path of `ids` with room for `growth` more nodes, or return None if that must wait.

        Reserving the room up front means that a job, once started, never has to be preempted.
        """
        if self.states and STATES_PER_PATH * (self._holders.total() + 1) > self.states.capacity:
            return None
        table = np.empty(len(ids) + growth, np.int32)
        cached = self._match(ids, conversation, table)
        path = HeldPath(ids[:cached], table, conversation)
        self._holders[path.tip] += 1  # first, so that the cached prefix is not what gets evicted
        self._reserved += self._room_of(path)
        if not self._make_room(self._reserved):
            self.release(path)
            return None
        self._extend(path, ids[cached:])
        return path

    def grow(self, path: HeldPath, token: int) -> None:
        """Append a token to a held path, out of the room that was reserved for it."""
        parent = path.tip
        node = self.tree.child(parent, token)
        if node not in self._added_at:
            self._added += 1
            self._added_at[node] = self._added
        path.table[len(path.ids)] = node
        path.ids.append(token)
        self._let_go(parent)
        self._holders[node] += 1
        self._reserved -= 1

    def release(self, path: HeldPath) -> None:
        """Let go of a held path, and give back the room that its job did not use. Its nodes stay cached."""
        self._reserved -= self._room_of(path)
        tip = path.tip
        self._let_go(tip)
        if tip != ROOT:
            self._released[tip] = None
            self._released.move_to_end(tip)
        path.released_at = self._added
        self._last_paths[path.conversation] = path
        self._last_paths.move_to_end(path.conversation)
        if len(self._last_paths) > MAX_CONVERSATIONS:
            self._last_paths.popitem(last=False)

    def begin_pass(self, nodes: Tensor) -> None:
        """Name the nodes to which the rows of the next forward pass belong."""
        self.pass_nodes = nodes

    def exchange(self, layer: nn.Module, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Store a layer's keys and values for this pass, and return those of all nodes."""
        return self.write(("keys", layer), keys), self.write(("values", layer), values)

    def write(self, name: object, values: Tensor) -> Tensor:
        """Store a row for each node of this pass, and return the rows of all nodes."""
        return self.rows_for(name, values).index_copy_(0, self.pass_nodes, values)

    def rows_for(self, name: object, values: Tensor) -> Tensor:
        """Return the rows of all nodes, with room for those of this pass, which are like `values`."""
        stored = self._tensors.get(name)
        needed = len(self.tree.tokens)
        if stored is None or len(stored) < needed:
            # Tensors grow on demand, so a step with short episodes never takes the whole capacity.
            size = min(self.capacity, max(int(GROWTH * needed), needed + self._reserved, self.expected_nodes))
            if self._by_head:
                grown = values.new_empty((*values.shape[1:-1], size, values.shape[-1])).movedim(-2, 0)
            else:
                grown = values.new_empty((size, *values.shape[1:]))
            if stored is not None:
                grown[: len(stored)] = stored
            self._tensors[name] = grown
            stored = grown
        return stored

    def read(self, name: object) -> Tensor:
        return self._tensors[name]

    @property
    def bytes_per_node(self) -> int:
        return sum(tensor[0].nbytes for tensor in self._tensors.values())

    def _extend(self, path: HeldPath, ids: TokenIds) -> None:
        """Do as `grow` does, for many tokens that the tree lacks."""
        parent = path.tip
        nodes = self.tree.insert(ids, parent)
        self._added += len(nodes)
        self._added_at.update(dict.fromkeys(nodes, self._added))
        path.table[len(path.ids) : len(path.ids) + len(nodes)] = nodes
        path.ids += ids
        self._let_go(parent)
        self._holders[path.tip] += 1
        self._reserved -= len(nodes)

    def _match(self, ids: TokenIds, conversation: str, table: Nodes) -> int:
        """Fill in the nodes of the longest prefix of `ids` that is cached, and return its length."""
        length = 0
        last = self._last_paths.get(conversation)
        if last:
            # Eviction takes a path from its end, so the nodes that are still the same are a prefix.
            def is_replaced(depth: int) -> bool:
                return self._added_at.get(int(last.table[depth]), math.inf) > last.released_at

            length = bisect.bisect_left(range(shared_length(last.ids, ids)), True, key=is_replaced)
            table[:length] = last.table[:length]
        further = self.tree.match(ids[length:], int(table[length - 1]) if length else ROOT)
        table[length : length + len(further)] = further
        return length + len(further)

    def _make_room(self, nodes: int) -> bool:
        """Evict until that many more nodes fit, and say whether they do.

        Only leaves go, since a node's keys are of no use without its prefix's.
        """
        while len(self.tree) + nodes > self.capacity:
            if not self._released:
                return False
            # A tip that is held or has children is passed over. It comes back when it is a released leaf.
            node, _ = self._released.popitem(last=False)
            if node in self._holders or not self.tree.is_leaf(node):
                continue
            parent = self.tree.parents[node]
            self.tree.remove(node)
            self.computed.discard(node)
            if self.states:
                self.states.forget(node)
            del self._added_at[node]
            self.evicted += 1
            if parent != ROOT and parent not in self._released:
                self._released[parent] = None
                self._released.move_to_end(parent, last=False)
        return True

    def _room_of(self, path: HeldPath) -> int:
        return len(path.table) - len(path.ids)

    def _let_go(self, tip: int) -> None:
        self._holders[tip] -= 1
        if not self._holders[tip]:
            del self._holders[tip]
