"""Computes each node of a minibatch's tree once, however many micro-batches it is cut into.

Nodes that a later micro-batch needs too get a pass of their own, whose graph is kept. Their keys, values and
hidden states go on as leaves of autograd, in which the gradients of all that follows add up. After the last
micro-batch that needs them, one backward pass takes those sums through the kept graph. Micro-batches come in
depth-first order, so no more than about one root path is kept at a time.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from sapwood.core.tree import ROOT, TokenTree, shared_length
from sapwood.model.attention import KeyValueStore
from sapwood.model.chain import Chain, Nodes, nodes_of
from sapwood.model.recompute import recomputable

Sequences = Sequence[Sequence[int]]
# It gets a pass's nodes in the whole tree, its chains by the rows of the store, and the store.
RunPass = Callable[[Nodes, Sequence[Chain], KeyValueStore], Tensor]

# A pass reads all the weights, so fewer nodes than this join the pass before them, and are kept as long.
MIN_PASS = 64
_HIDDEN = "hidden"


class SharedPrefixes:
    """The forward passes of a series of micro-batches. Call `forward` and `finish` for each in turn."""

    def __init__(self, batches: Sequence[Sequences]) -> None:
        self._batches = batches
        self._index = 0  # of the present micro-batch
        self._kept: list[_Pass] = []  # parents before their children

    @property
    def tree(self) -> TokenTree:
        return self._layout.tree

    @functools.cached_property
    def _layout(self) -> "_Layout":  # late, as flat rows and sharded learners never ask for it
        return _Layout(self._batches)

    def forward(self, run: RunPass) -> tuple[Tensor, list[Nodes]]:
        """Return the hidden states of the micro-batch, and where each sequence's are among them."""
        passes = []
        for chains, last_use in self._layout.passes(self._index):
            earlier = self._kept_on([chain.path for chain in chains])
            this = _Pass(nodes_of(chains), earlier, is_kept=last_use > self._index)
            this.last_until(last_use)
            rows = self._rows_among([*earlier, this])
            renumbered = [Chain(rows[chain.path], chain.count) for chain in chains]
            hidden = run(this.nodes, renumbered, this)
            if this.is_kept:
                this.keep(_HIDDEN, hidden)
                self._kept.append(this)
            else:
                passes.append((this, hidden))

        paths = self._layout.paths[self._index]
        parts = [(kept, kept.leaves[_HIDDEN]) for kept in self._kept_on(paths)] + passes
        rows = self._rows_among([part for part, _ in parts])
        return _joined(*(hidden for _, hidden in parts)), [rows[path] for path in paths]

    def finish(self) -> None:
        """After the micro-batch's backward pass, go back through the kept passes that nothing else needs."""
        for kept in reversed(self._kept):
            if kept.last_use == self._index:
                kept.backward()
        self._kept = [kept for kept in self._kept if kept.last_use > self._index]
        self._index += 1

    def close(self) -> None:
        """Free the graphs that are still kept, as after running out of memory."""
        for kept in self._kept:
            kept.free()

    def _kept_on(self, paths: Sequence[Nodes]) -> list["_Pass"]:
        is_on_a_path = np.zeros(len(self.tree), bool)
        for path in paths:
            is_on_a_path[path] = True
        return [kept for kept in self._kept if is_on_a_path[kept.nodes].any()]

    def _rows_among(self, passes: Sequence["_Pass"]) -> Nodes:
        """Return each node's row, if those of the passes are put end to end."""
        nodes = np.concatenate([one.nodes for one in passes])
        rows = np.empty(len(self.tree), np.int32)
        rows[nodes] = np.arange(len(nodes))
        return rows


class _Layout:
    """The tree of all the micro-batches, and which of them needs each node last."""

    def __init__(self, batches: Sequence[Sequences]) -> None:
        self.tree = TokenTree()
        self.paths: list[list[Nodes]] = [[] for _ in batches]
        self._chains: list[list[Chain]] = [[] for _ in batches]
        last_ids: Sequence[int] = []
        path = np.empty(0, np.int32)
        for sequences, paths, chains in zip(batches, self.paths, self._chains, strict=True):
            for ids in sequences:
                known_nodes = len(self.tree)
                # Neighbours share most of their tokens, which need no second walk.
                shared = shared_length(ids, last_ids)
                rest = self.tree.insert(ids[shared:], int(path[shared - 1]) if shared else ROOT)
                path = np.concatenate([path[:shared], np.array(rest, np.int32)])
                last_ids = ids
                paths.append(path)
                # What a sequence adds to the tree is the end of its path.
                if len(self.tree) > known_nodes:
                    chains.append(Chain(paths[-1], len(self.tree) - known_nodes))

        self._last_use = np.zeros(len(self.tree), int)
        for index, paths in enumerate(self.paths):
            for path in paths:
                self._last_use[path] = index

    def passes(self, index: int) -> Iterator[tuple[list[Chain], int]]:
        """Divide a micro-batch's new nodes into passes, each with the last micro-batch that needs it."""
        chains = self._chains[index]
        if not chains:
            return
        # A node is needed at least as long as its children, so from the longest down, parents come first.
        last_uses, counts = np.unique(self._last_use[nodes_of(chains)], return_counts=True)
        starts: list[int] = []
        for last_use, count in zip(last_uses[::-1].tolist(), counts[::-1].tolist(), strict=True):
            if not starts or count >= MIN_PASS or last_use == index:
                starts.append(last_use)

        for latest, next_latest in itertools.pairwise([*starts, index - 1]):
            pieces = [self._piece(chain, next_latest, latest) for chain in chains]
            yield [piece for piece in pieces if piece.count], latest

    def _piece(self, chain: Chain, after: int, until: int) -> Chain:
        """Return the part of a chain whose last use lies after one micro-batch and not after another."""
        last_uses = self._last_use[chain.nodes]
        beyond = int(np.count_nonzero(last_uses <= after))
        within = int(np.count_nonzero(last_uses <= until)) - beyond
        return Chain(chain.path[: len(chain.path) - beyond], within)


class _Pass:
    """One forward pass, and the `KeyValueStore` that gives it the keys and values of earlier ones."""

    def __init__(self, nodes: Nodes, earlier: list["_Pass"], *, is_kept: bool) -> None:
        self.nodes = nodes
        self.is_kept = is_kept
        self.last_use = 0
        self._earlier = earlier
        self.leaves: dict[object, Tensor] = {}
        self._outputs: dict[object, Tensor] = {}

    def last_until(self, last_use: int) -> None:
        """Stay until after that micro-batch, and so keep the passes to which this one hands a gradient."""
        if last_use > self.last_use:
            self.last_use = last_use
            for earlier in self._earlier:
                earlier.last_until(last_use)

    def exchange(self, layer: nn.Module, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        return self.write(("keys", layer), keys), self.write(("values", layer), values)

    def keep(self, name: object, output: Tensor) -> None:
        # Under gradient checkpointing a layer runs again, and the first outputs are those in the graph.
        if self.is_kept and name not in self._outputs:
            self._outputs[name] = output
            self.leaves[name] = output.detach().requires_grad_(output.requires_grad)

    def backward(self) -> None:
        reached = [name for name, leaf in self.leaves.items() if leaf.grad is not None]
        outputs = [self._outputs[name] for name in reached]
        torch.autograd.backward(outputs, [self.leaves[name].grad for name in reached])
        self.free()

    def free(self) -> None:
        # A checkpointed layer's graph refers to this store, in a cycle that Python's collector cannot see.
        self._outputs.clear()
        self.leaves.clear()

    def write(self, name: object, values: Tensor) -> Tensor:
        self.keep(name, values)
        return recomputable(_joined, *(earlier.leaves[name] for earlier in self._earlier), values)


def _joined(*parts: Tensor) -> Tensor:
    return torch.cat(parts) if len(parts) > 1 else parts[0]
