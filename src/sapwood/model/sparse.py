"""Block-sparse tree attention for a GPU's learner: one FlexAttention call, which skips empty tiles.

Number the nodes in the order that a depth-first walk enters them. A key is then on a query's root path
exactly if the query's number lies in the key's span, so the mask is two comparisons and is never stored.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import pad

from sapwood.model.blocks import Chain

TILE = 128


def tree_mask(
    chains: Sequence[Chain], window: int | None, device: torch.device, tile: int = TILE
) -> BlockMask:
    """Over the chains' nodes, padded to whole tiles with nodes that see only themselves."""
    enter, leave, depth = (torch.tensor(values, device=device) for values in _walk(chains, tile))
    reach = torch.tensor(window or len(depth), device=device)  # a tensor, or each value would compile anew

    def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        on_path = (enter[key] <= enter[query]) & (enter[query] < leave[key])
        return on_path & (depth[query] - depth[key] < reach)

    (first, last), (soonest, latest), (shallow, deep) = (
        x.view(-1, tile).aminmax(dim=1) for x in (enter, leave, depth)
    )
    # Tiles of queries by tiles of keys. `some` may hold an empty one, which costs time and changes nothing.
    some = (first <= last[:, None]) & (first[:, None] < latest) & (shallow[:, None] - deep < reach)
    every = (last <= first[:, None]) & (last[:, None] < soonest) & (deep[:, None] - shallow < reach)
    return BlockMask.from_kv_blocks(
        *_listed(some & ~every), *_listed(every), BLOCK_SIZE=tile, mask_mod=visible
    )


def attend_sparsely(
    query: Tensor, key: Tensor, value: Tensor, mask: BlockMask, scale: float | None
) -> Tensor:
    """All tensors are [rows, heads, width]."""
    rows = len(query)
    query, key, value = (
        pad(x.transpose(0, 1), (0, 0, 0, _padding(rows, TILE))).contiguous()[None]
        for x in (query, key, value)
    )
    kernel: Any = _compiled() if query.is_cuda else flex_attention
    return kernel(query, key, value, block_mask=mask, scale=scale, enable_gqa=True)[0, :, :rows].transpose(
        0, 1
    )


@functools.cache
def _compiled() -> Callable[..., Any]:
    return torch.compile(flex_attention, dynamic=True)


def _padding(nodes: int, tile: int) -> int:
    """To two tiles at least, as a single one is compiled apart, and the check at the start has few nodes."""
    return max(-nodes % tile, 2 * tile - nodes)


def _walk(chains: Sequence[Chain], tile: int) -> tuple[list[int], list[int], list[int]]:
    """Each node's span, and its depth. A parent comes before its children."""
    depths = [depth for chain in chains for depth in range(len(chain.path) - chain.count, len(chain.path))]
    parents = [parent for chain in chains for parent in [-1, *chain.path][-chain.count - 1 : -1]]
    padding = _padding(len(parents), tile)
    depths, parents = depths + [0] * padding, parents + [-1] * padding
    sizes = [1] * (len(parents) + 1)  # the last stands for the root
    for node in reversed(range(len(parents))):
        sizes[parents[node]] += sizes[node]
    enter, free = [], [0] * len(sizes)
    for node, parent in enumerate(parents):
        enter.append(free[parent])
        free[node], free[parent] = free[parent] + 1, free[parent] + sizes[node]
    return enter, [start + size for start, size in zip(enter, sizes, strict=False)], depths


def _listed(tiles: Tensor) -> tuple[Tensor, Tensor]:
    """For each row, how many are set, and their columns first."""
    columns = tiles.int().argsort(dim=1, descending=True, stable=True)
    return tiles.sum(1).int()[None, None], columns.int()[None, None]
