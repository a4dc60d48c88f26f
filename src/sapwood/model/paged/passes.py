"""Runs the sampler's passes on a paged cache. Those that only decode are replayed from CUDA graphs."""

import functools
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from sapwood.core.image import Image
from sapwood.model.attention import TreePass
from sapwood.model.cache import HeldPath, TreeCache
from sapwood.model.chain import Chain, depths_of, nodes_of
from sapwood.model.network import Network
from sapwood.model.paged.attention import PADDING_ROW, PagedAttention, PageTables
from sapwood.model.paged.graphs import Graph
from sapwood.model.paged.tree import PAGE, PagedTree
from sapwood.model.passes import HIDDEN, Run

# Decoding is padded to one of these. Each is compiled once, and a GPU multiplies the rows between for free.
BATCH_SIZES = (8, 32, 128, 256, 512)


class PagedPasses:
    """`Passes` whose every tensor has its size from the start, so that a graph's addresses stay valid."""

    def __init__(self, network: Network, capacity: int) -> None:
        pages = capacity // PAGE
        self._network = network
        self._spare_node = (pages - 1) * PAGE  # which takes the keys of padding
        self._tables = PageTables(pages, network.hardware.device)
        self._graphs: dict[int, Graph] = {}  # by batch size
        self._graphs_table = self._tables.used
        self.cache = TreeCache(self._spare_node, PagedTree(), fixed_rows=pages * PAGE)

    @staticmethod
    def longest_context(capacity: int) -> int:
        return (capacity // PAGE - 1) * PAGE - PagedTree.room_to_branch

    def plan(self, chains: Sequence[Chain], paths: Sequence[HeldPath]) -> Run:
        nodes = nodes_of(chains)
        tokens = [self.cache.tree.tokens[node] for node in nodes.tolist()]
        rows = np.repeat(self._tables.rows_of(paths), [chain.count for chain in chains])
        columns = np.stack([tokens, depths_of(chains), nodes, rows])
        # An image's tokens, which are negative, need their encoder.
        if len(nodes) > min(len(chains), BATCH_SIZES[-1]) or min(tokens) < 0:
            return functools.partial(self._prefill, self._network.tensor(columns))

        size = next(size for size in BATCH_SIZES if size >= len(nodes))
        padded = np.repeat([[0], [0], [self._spare_node], [PADDING_ROW]], size, axis=1)
        padded[:, : len(nodes)] = columns
        if self._graphs_table is not self._tables.used:  # it has grown, and so has moved
            self._graphs_table = self._tables.used
            self._graphs.clear()
        if size not in self._graphs:
            self._graphs[size] = Graph(self._network.model, self._network.tensor(padded))
        return lambda images: self._graphs[size].run(self._decode, torch.from_numpy(padded))

    def forget(self, path: HeldPath) -> None:
        self._tables.forget(path)

    def _prefill(self, columns: Tensor, images: Iterable[Image]) -> None:
        self._run(columns, images, decoding=False)

    def _decode(self, columns: Tensor) -> None:
        self._run(columns, None, decoding=True)

    def _run(self, columns: Tensor, images: Iterable[Image] | None, *, decoding: bool) -> None:
        tokens, depths, nodes, rows = columns
        self.cache.begin_pass(nodes)
        plan = functools.partial(PagedAttention, self._tables, rows, depths, decoding=decoding)
        hidden = self._network.run_pass(tokens, depths, TreePass(self.cache, plan), images)
        self.cache.write(HIDDEN, hidden)
