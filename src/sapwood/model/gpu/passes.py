"""The sampler's passes on a GPU.

All that a pass needs to know is one vector of integers, whose length depends only on its number of rows. That
is padded to one of a few sizes, so a few CUDA graphs serve a whole run, for prompts and for decoding alike.
"""

import functools
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from sapwood.core.image import Image
from sapwood.model.attention import Scoring
from sapwood.model.cache import HeldPath, TreeCache
from sapwood.model.chain import Chain, Nodes, depths_of, nodes_of
from sapwood.model.gpu.graphs import Graphs, waits_for_the_device
from sapwood.model.gpu.kernels import cached
from sapwood.model.gpu.kernels.softmax import in_one_width
from sapwood.model.gpu.tables import PathTables
from sapwood.model.network import Network
from sapwood.model.passes import HIDDEN, Run
from sapwood.model.recurrent.scan import Scan
from sapwood.model.recurrent.states import STATES_PER_PATH

# A GPU multiplies a few more rows for free, so the small sizes lie further apart.
SIZES = (8, 32, 64, 128, 256, 512, 768, 1024, 1536, 2048, 3072, 4096)
_ROW_FIELDS = 3  # token, depth, node
_NO_NODE = -1


class PassRunner:
    """What outlives a cache: the graphs, and the memory from which their kernels read its addresses."""

    def __init__(self, network: Network) -> None:
        self.network = network
        config = network.model.config.get_text_config()
        heads = config.num_attention_heads
        self.block_rows = cached.block_rows(heads // (getattr(config, "num_key_value_heads", None) or heads))
        self.graphs: Graphs | None = None
        # For each layer, the addresses of its keys and of its values, and an empty tensor in their shape.
        self.layers: dict[nn.Module, tuple[Tensor, Tensor]] = {}

    def passes(self, capacity: int, states: int = STATES_PER_PATH) -> "GpuPasses":
        """Start a cache. That of an earlier call must not be used again."""
        if self.graphs:
            self.graphs.follow_weights()
        return GpuPasses(self, TreeCache(capacity, states if self.network.is_recurrent else 0))

    @torch.inference_mode()
    def use_graphs_if_possible(self) -> None:
        if self.network.is_recurrent:  # the shapes of a scan follow those of the tree
            return
        passes = self.passes(1)
        inputs = self.network.tensor(passes.inputs([], []))
        passes.forward(inputs)  # which compiles
        if not waits_for_the_device(lambda: passes.forward(inputs)):
            self.graphs = Graphs(self.network.model)


class GpuPasses:
    """`Passes` whose attention reads the cache in place, so that the host's work is that of the new rows."""

    def __init__(self, runner: PassRunner, cache: TreeCache) -> None:
        self.cache = cache
        self._runner = runner
        self._network = runner.network
        self._tables = PathTables(runner.network.hardware.device)
        self._room = 0  # the nodes for which every layer has rows

    def plan(self, chains: Sequence[Chain], paths: Sequence[HeldPath]) -> Run:
        inputs = self.inputs(chains, self._tables.addresses(paths))
        states = self.cache.states
        scan = states.scan(chains, self._network.hardware.device) if states else None
        return functools.partial(self._run, torch.from_numpy(inputs), nodes_of(chains), scan)

    def forget(self, path: HeldPath) -> None:
        self._tables.forget(path)

    def inputs(self, chains: Sequence[Chain], tables: Sequence[int]) -> NDArray[np.int64]:
        """Lay out the rows' fields, and after them the blocks."""
        used = sum(chain.count for chain in chains)
        sizes = SIZES if self._runner.graphs else ()
        size = next((size for size in sizes if size >= used), max(1, used))
        rows = np.repeat([[0], [0], [_NO_NODE]], size, axis=1)
        if chains:
            nodes = nodes_of(chains)
            tokens = [self.cache.tree.tokens[node] for node in nodes.tolist()]
            rows[:, :used] = tokens, depths_of(chains), nodes

        blocks = cached.lay_out_blocks(chains, tables, size, self._runner.block_rows)
        return np.concatenate([rows.ravel(), blocks])

    def forward(
        self, inputs: Tensor, images: Iterable[Image] | None = None, scan: Scan | None = None
    ) -> Tensor:
        size = len(inputs) // (_ROW_FIELDS + cached.BLOCK_FIELDS.value)
        tokens, depths, nodes = inputs[: _ROW_FIELDS * size].view(_ROW_FIELDS, size)
        blocks = cached.Blocks(inputs[_ROW_FIELDS * size :], self._runner.block_rows)
        return self._network.run_pass(tokens, depths, _CachedPass(self, nodes, blocks, scan), images)

    def addresses(self, layer: nn.Module, key: Tensor) -> Tensor:
        """Return the addresses of a layer's keys and values. Its first pass shows what shape they have."""
        layers = self._runner.layers
        if layer not in layers:
            layers[layer] = (key.new_empty(2, dtype=torch.int64), key.new_empty((0, *key.shape[1:])))
            self._make_room(layer)
        return layers[layer][0]

    def _run(self, inputs: Tensor, nodes: Nodes, scan: Scan | None, images: Iterable[Image]) -> None:
        if len(self.cache.tree.tokens) > self._room:
            self._room = min(map(self._make_room, self._runner.layers), default=0)
        graphs = self._runner.graphs
        has_images = bool(inputs[: len(nodes)].min() < 0)  # whose tokens need their encoder
        if graphs and not has_images and len(nodes) <= SIZES[-1]:
            hidden = graphs.run(self.forward, inputs)
        else:
            hidden = self.forward(self._network.tensor(inputs), images if has_images else None, scan)
        self.cache.begin_pass(self._network.tensor(nodes.astype(np.int64)))
        self.cache.write(HIDDEN, hidden[: len(nodes)])

    def _make_room(self, layer: nn.Module) -> int:
        """Give the layer a row for every node, tell its kernels where, and return how many rows it has."""
        addresses, like = self._runner.layers[layer]
        keys = self.cache.rows_for(("keys", layer), like)
        values = self.cache.rows_for(("values", layer), like)
        addresses.copy_(torch.tensor([keys.data_ptr(), values.data_ptr()]), non_blocking=True)
        return len(keys)


class _CachedPass:
    def __init__(self, passes: GpuPasses, nodes: Tensor, blocks: cached.Blocks, scan: Scan | None) -> None:
        self.scan = scan
        self._passes = passes
        self._nodes = nodes
        self._blocks = blocks

    def attend(
        self,
        layer: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        window: int | None,
        scoring: Scoring,
    ) -> Tensor:
        width = value.shape[2]
        query, key, value = in_one_width(query, key, value)
        addresses = self._passes.addresses(layer, key)
        cached.store(addresses, self._nodes, key, value)
        return cached.attend(addresses, query, key.shape[1], self._blocks, window, scoring)[:, :, :width]
