"""Runs the sampler's passes on a paged cache. Those that only decode are replayed from CUDA graphs."""

import functools
import logging
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from sapwood.core.errors import first_line
from sapwood.core.image import Image
from sapwood.model.attention import TreePass
from sapwood.model.cache import HeldPath, TreeCache
from sapwood.model.chain import Chain, depths_of, nodes_of
from sapwood.model.network import Network
from sapwood.model.paged.attention import PADDING_ROW, PagedAttention, PageTables
from sapwood.model.paged.tree import PAGE, PagedTree
from sapwood.model.passes import HIDDEN, Run

log = logging.getLogger(__name__)

# Decoding is padded to one of these. Each is compiled once, and a GPU multiplies the rows between for free.
BATCH_SIZES = (8, 32, 128, 256, 512)


class PagedPasses:
    """`Passes` whose every tensor has its size from the start, so that a graph's addresses stay valid."""

    def __init__(self, network: Network, capacity: int) -> None:
        pages = capacity // PAGE
        self._network = network
        self._spare_node = (pages - 1) * PAGE  # which takes the keys of padding
        self._tables = PageTables(pages, network.hardware.device)
        self._graphs: dict[int, _Graph] = {}  # by batch size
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
            self._graphs[size] = _Graph(self._decode, self._network.tensor(padded))
        return lambda images: self._graphs[size].replay(torch.from_numpy(padded))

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


class _Graph:
    """Work on one tensor of inputs. A GPU captures it at its first run, and then launches it whole."""

    def __init__(self, work: Callable[[Tensor], None], inputs: Tensor) -> None:
        self._work = work
        self._inputs = inputs
        self._graph: torch.cuda.CUDAGraph | None = None
        self._is_new = True

    def replay(self, inputs: Tensor) -> None:
        self._inputs.copy_(inputs, non_blocking=True)
        if self._graph:
            self._graph.replay()
            return
        # The first run also compiles the kernels and allocates the cache, which a capture must not.
        self._work(self._inputs)
        if self._is_new and self._inputs.is_cuda:
            self._graph = self._capture()
        self._is_new = False

    def _capture(self) -> torch.cuda.CUDAGraph | None:
        graph = torch.cuda.CUDAGraph()
        try:
            # Another role's sampler may be using the GPU from its own thread.
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                self._work(self._inputs)
        except RuntimeError as error:  # a model that reads a value on the host, as some route their experts
            log.debug("Decoding runs without a CUDA graph: %s", first_line(error))
            return None
        return graph
