"""FlexAttention over the cache's pages, by tables that stay on the device and are only appended to."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask

from sapwood.model.cache import HeldPath
from sapwood.model.hardware import to_device
from sapwood.model.paged.tree import PAGE
from sapwood.model.sparse import TILE, counts_and_columns, flex, in_whole_tiles, padding_of

PADDING_ROW = 0  # of the tables. It sees only the first node of the last page, which no path uses.
_FIRST_ROWS = 1024


@dataclass
class _Listed:
    row: int
    length: int = 0  # of the path, as far as the tables have it


class PageTables:
    """For each held path, how many nodes of each page it uses, and for each page, its first node's depth."""

    def __init__(self, pages: int, device: torch.device) -> None:
        self.used = torch.zeros(_FIRST_ROWS, pages, dtype=torch.int32, device=device)  # [rows, pages]
        self.used[PADDING_ROW, -1] = 1
        self.first_depths = torch.zeros(pages, dtype=torch.int32, device=device)
        self._listed: dict[HeldPath, _Listed] = {}
        self._free_rows = list(range(_FIRST_ROWS - 1, PADDING_ROW, -1))

    def rows_of(self, paths: Sequence[HeldPath]) -> list[int]:
        """Return the row of each path, after entering the nodes that it has gained."""
        listed = [self._listed.get(path) or self._list(path) for path in paths]
        gained = [path.nodes[entry.length :] for path, entry in zip(paths, listed, strict=True)]
        counts = [len(nodes) for nodes in gained]
        ends = np.cumsum(counts)
        for path, entry in zip(paths, listed, strict=True):
            entry.length = len(path.ids)
        rows = np.repeat([entry.row for entry in listed], counts)
        depths = np.arange(ends[-1]) + np.repeat([entry.length for entry in listed] - ends, counts)
        pages, places = np.divmod(np.concatenate(gained), PAGE)

        # Of a path's nodes in one page, the last says how many it uses.
        is_last = np.ones(len(pages), bool)
        is_last[:-1] = (pages[1:] != pages[:-1]) | (rows[1:] != rows[:-1])
        changes = np.stack([rows, pages, places + 1, depths - places])[:, is_last]
        row, page, used, first_depth = to_device(torch.from_numpy(changes), self.used.device)
        self.used[row, page] = used.int()
        self.first_depths[page] = first_depth.int()
        return [entry.row for entry in listed]

    def forget(self, path: HeldPath) -> None:
        entry = self._listed.pop(path, None)
        if entry:
            self.used[entry.row] = 0
            self._free_rows.append(entry.row)

    def _list(self, path: HeldPath) -> _Listed:
        if not self._free_rows:
            self._free_rows = list(range(len(self.used), 2 * len(self.used)))
            self.used = torch.cat([self.used, torch.zeros_like(self.used)])
        self._listed[path] = _Listed(self._free_rows.pop())
        return self._listed[path]


class PagedAttention:
    """An `Attention` that is planned on the device, with shapes that depend on the number of rows alone.

    When `decoding`, each row is a sequence of the kernel's batch. Otherwise the rows are one long sequence.
    """

    def __init__(
        self, tables: PageTables, rows: Tensor, depths: Tensor, window: int | None, *, decoding: bool
    ) -> None:
        """`rows` and `depths` give each query's row of the tables, and its depth."""
        self._decoding = decoding
        if not decoding:
            padded = torch.arange(len(rows) + padding_of(len(rows)), device=rows.device).clamp(
                max=len(rows) - 1
            )
            rows = rows[padded]
            depths = depths[padded]
        used = tables.used
        first_depths = tables.first_depths
        nodes = len(first_depths) * PAGE
        shallowest = depths - (window or nodes) + 1  # the least depth that each query sees

        def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            index = batch if decoding else query
            page = key // PAGE
            depth = first_depths[page] + key % PAGE
            on_path = key % PAGE < used[rows[index], page]
            return on_path & (depth <= depths[index]) & (depth >= shallowest[index])

        in_reach = (first_depths <= depths[:, None]) & (first_depths + PAGE > shallowest[:, None])
        reads = (used[rows] > 0) & in_reach  # [queries, pages]
        # To [batch, heads, query tiles, pages].
        tiles = reads[:, None, None] if decoding else reads.unflatten(0, (-1, TILE)).any(1)[None, None]
        self._block_mask = functools.partial(
            BlockMask.from_kv_blocks,
            *counts_and_columns(tiles),
            BLOCK_SIZE=TILE,
            mask_mod=visible,
            compute_q_blocks=False,  # only a backward pass needs them
        )
        self._masks: dict[int, BlockMask] = {}  # by the number of queries in a sequence

    def __call__(self, layer: nn.Module, query: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        nodes, kv_heads, _ = keys.shape
        # Views of [1, kv_heads, nodes, head_dim], which all sequences of the batch share.
        keys, values = (x.transpose(0, 1)[None] for x in (keys, values))
        # In decoding, the heads that share a key become the queries of one sequence. The fast kernel would do
        # that itself, but only if their number is a power of two.
        queries = query.unflatten(1, (kv_heads, -1)).contiguous() if self._decoding else in_whole_tiles(query)
        length = queries.shape[2]
        if length not in self._masks:
            self._masks[length] = self._block_mask(seq_lengths=(length, nodes))
        kernel = flex(query, fixed_shapes=self._decoding)
        output = kernel(queries, keys, values, block_mask=self._masks[length], scale=scale, enable_gqa=True)
        return output.flatten(1, 2) if self._decoding else output[0, :, : len(query)].transpose(0, 1)
