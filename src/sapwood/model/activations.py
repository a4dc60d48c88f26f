"""What the sampler has computed, kept for the update, which would else repeat that forward pass.

The learner still runs the model, to build its graph, but a costly module looks its output up. The kernels are
batch-invariant, so that output is the very one that it would compute. Keeping more or less therefore changes
the time of a step, and no bit of its result.
"""

import contextlib
import contextvars
import hashlib
import itertools
import mmap
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from sapwood.core.tree import ROOT, TokenTree
from sapwood.model.chain import Nodes
from sapwood.model.cpu import kernels

Rows = slice | NDArray[np.int64]  # some of the rows of a pass
Outputs = tuple[Tensor, ...]  # each is [rows, ...]
Compute = Callable[[Rows], Outputs]
OutputRows = Mapping[nn.Module, Sequence[NDArray[Any]]]  # a row of each of a module's outputs, as an example

_ALL = slice(None)
_MISSING = -2
_ALIGNMENT = 4  # in bytes, which suits any number type here
_SPARE = 1.05  # room for a tree that is a little larger than expected
_GROWTH = 1.25  # and for one that has outgrown that


class PassHook(Protocol):
    """Stands between the costly modules of one pass and their arithmetic."""

    def outputs(self, module: nn.Module, compute: Compute) -> Outputs: ...


_hook: contextvars.ContextVar[PassHook | None] = contextvars.ContextVar("pass_hook", default=None)


def reusable(module: nn.Module, compute: Compute) -> Outputs:
    """Return a module's outputs for all rows of the pass, of which `compute` gives any."""
    hook = _hook.get()
    return hook.outputs(module, compute) if hook else compute(_ALL)


def recorded_in() -> "Activations | None":
    """Return where this pass's outputs are to be kept, for code that does not go through `reusable`."""
    hook = _hook.get()
    return hook.activations if isinstance(hook, _RecordHook) else None


def replay_with(module: nn.Module) -> "ReplayHook | None":
    """Return the hook of this pass, if it is a learner's and has the module's outputs for every row."""
    hook = _hook.get()
    return hook if isinstance(hook, ReplayHook) and hook.has(module) else None


@contextlib.contextmanager
def hooked(hook: PassHook | None) -> Iterator[None]:
    """Put a hook in force. None leaves things as they are."""
    token = _hook.set(hook or _hook.get())
    try:
        yield
    finally:
        _hook.reset(token)


@dataclass(frozen=True)
class TreeSize:
    nodes: int = 0
    depth: int = 0


class ActivationMemory:
    """Where a learner's activations are kept, step after step. Only pages that get written to are taken."""

    def __init__(self, usual_bytes: float, most_bytes: float, rows: int = 1) -> None:
        """It takes `usual_bytes` and the outputs of that many of the longest rows, within `most_bytes`."""
        self._rows = rows
        # It is mapped apart from the heap, whose pages are in use already and which it would fragment.
        mapped = mmap.mmap(-1, max(int(most_bytes), mmap.PAGESIZE), flags=mmap.MAP_PRIVATE)
        with contextlib.suppress(AttributeError, OSError):  # only Linux has huge pages, and not every one
            mapped.madvise(mmap.MADV_HUGEPAGE)
        self.bytes = np.frombuffer(mapped, np.uint8)
        self.last_tree = TreeSize()  # which is about as large at each step
        self._usual_bytes = int(usual_bytes)

    def room(self, row_bytes: int) -> int:
        """Return how many bytes may be used. `row_bytes` are the outputs of the longest row."""
        return min(len(self.bytes), self._usual_bytes + self._rows * row_bytes)


class Activations:
    """The outputs of the costliest modules, with a row for each node of the sampler's tree.

    As the tree outgrows the memory, the cheapest modules are dropped.
    """

    def __init__(
        self, model: nn.Module, examples: OutputRows, memory: ActivationMemory, temperature: float
    ) -> None:
        """`examples` has the modules in the order of how much a byte of their outputs saves."""
        self.temperature = temperature
        self.summaries: dict[bytes, tuple[float, float]] = {}  # of the softmax, by `state_keys`
        self.is_started = False
        self._tree = TokenTree()
        self._computed: set[int] = set()
        self._model = model
        self._weights = _fingerprint(model)
        self._matched: tuple[TokenTree, Nodes] | None = None
        self._examples = examples
        self._token_bytes = sum(row.nbytes for rows in examples.values() for row in rows)
        self._depth = 0
        self._memory = memory
        self.expected_nodes = int(memory.last_tree.nodes * _SPARE)
        self._lay_out(TreeSize(self.expected_nodes, memory.last_tree.depth))

    @property
    def are_current(self) -> bool:
        """Whether the model still has the weights that computed them."""
        return self._weights == _fingerprint(self._model)

    def follow(self, tree: TokenTree, computed: set[int]) -> None:
        """Start to record. `tree` and `computed` are those of the sampler's cache, which goes on changing."""
        self.is_started = True
        self._tree = tree
        self._computed = computed

    def recording(self, nodes: Nodes, depth: int) -> PassHook:
        """Return the hook of a sampler's pass over these nodes, of which the deepest lies at `depth`."""
        self._depth = max(self._depth, depth)
        size = TreeSize(len(self._tree.tokens), self._depth)
        self._memory.last_tree = size
        if self.arrays and size.nodes > len(self._rows):
            old_rows = self._rows
            self._lay_out(TreeSize(int(size.nodes * _GROWTH), size.depth))
            # Rows only get narrower, so none is overwritten before it has moved.
            for old, new in zip(old_rows, self._rows, strict=False):
                new[:] = old[: self.node_bytes]
        return _RecordHook(self, nodes.astype(np.intp))

    def replaying(self, tree: TokenTree, nodes: Nodes) -> PassHook:
        """Return the hook of a learner's pass over these nodes of its own tree."""
        if self._matched is None or self._matched[0] is not tree:
            self._matched = (tree, self._match(tree))
        ours = self._matched[1][nodes]
        return ReplayHook(self, ours.clip(min=0), np.flatnonzero(ours == _MISSING))

    def _lay_out(self, size: TreeSize) -> None:
        """Keep as many of the modules as fit for such a tree."""
        room = self._memory.room(size.depth * self._token_bytes)
        starts: dict[nn.Module, list[int]] = {}
        self.node_bytes = 0
        for module, rows in self._examples.items():
            sizes = [row.nbytes + -row.nbytes % _ALIGNMENT for row in rows]
            if (self.node_bytes + sum(sizes)) * max(size.nodes, 1) > room:
                break
            starts[module] = list(itertools.accumulate(sizes[:-1], initial=self.node_bytes))
            self.node_bytes += sum(sizes)

        # A node's outputs lie together, so memory past the last node is never touched and stays free.
        self._examples = {module: self._examples[module] for module in starts}
        capacity = room // self.node_bytes if starts else 0
        self._rows = self._memory.bytes[: capacity * self.node_bytes].reshape(capacity, self.node_bytes)
        self.arrays: dict[nn.Module, list[NDArray[Any]]] = {}
        self.addresses: dict[nn.Module, list[int]] = {}  # of the arrays
        for module, module_starts in starts.items():
            arrays = list(map(self._columns_like, self._examples[module], module_starts))
            self.arrays[module] = arrays
            self.addresses[module] = [array.ctypes.data for array in arrays]

    def _columns_like(self, row: NDArray[Any], start: int) -> NDArray[Any]:
        return self._rows[:, start : start + row.nbytes].view(row.dtype).reshape(-1, *row.shape)

    def _match(self, tree: TokenTree) -> Nodes:
        """Return our node for each of the tree's, in which a parent comes before its children."""
        ours: list[int] = []
        for parent, token in zip(tree.parents, tree.tokens, strict=True):
            node = self._tree.find(ROOT if parent == ROOT else ours[parent], token)
            ours.append(node if node is not None and node in self._computed else _MISSING)
        return np.array(ours, np.int32)


def state_keys(hidden: Tensor, temperature: float) -> list[bytes]:
    """Return a key for the softmax of each hidden state, by the state's bits."""
    states = hidden.detach().contiguous().numpy()
    salt = struct.pack("d", temperature)
    return [hashlib.blake2b(state, digest_size=16, salt=salt).digest() for state in states]


@dataclass(frozen=True)
class _RecordHook:
    activations: Activations
    nodes: NDArray[np.intp]  # of each row

    def outputs(self, module: nn.Module, compute: Compute) -> Outputs:
        outputs = compute(_ALL)
        for stored, output in zip(self.activations.arrays.get(module, ()), outputs, strict=False):
            stored[self.nodes] = output.numpy()  # several times as fast as torch on a few rows
        return outputs


@dataclass(frozen=True)
class ReplayHook:
    activations: Activations
    nodes: Nodes  # of each row; any for one that is missing
    missing: NDArray[np.int64]  # the rows that the sampler has not left
    unneeded: nn.Module | None = None  # a linear layer whose output nothing will read

    def has(self, module: nn.Module) -> bool:
        return module in self.activations.arrays and not len(self.missing)

    def look_up(self, module: nn.Module) -> Outputs:
        return tuple(kernels.gather(array, self.nodes) for array in self.activations.arrays[module])

    def outputs(self, module: nn.Module, compute: Compute) -> Outputs:
        if isinstance(module, nn.Linear) and module is self.unneeded:
            return (torch.zeros(len(self.nodes), module.out_features),)
        if module not in self.activations.arrays or len(self.missing) == len(self.nodes):
            return compute(_ALL)
        outputs = self.look_up(module)
        if len(self.missing):
            for output, computed in zip(outputs, compute(self.missing), strict=True):
                output.numpy()[self.missing] = computed.numpy()
        return outputs


def _fingerprint(model: nn.Module) -> list[tuple[int, int]]:
    # Torch counts the changes that are made in place, and swapping a tensor changes its address.
    return [(weight.data_ptr(), weight._version) for weight in model.parameters()]
