"""Block-sparse tree attention for a GPU's learner: one FlexAttention call, which skips empty tiles.

Number the nodes in the order that a depth-first walk enters them. A node's subtree is then the span of
numbers from its `enter` up to its `leave`. A key is on a query's root path exactly if the query's number
lies in the key's span, so the mask is two comparisons and is never stored.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import pad

from sapwood.core.tree import ROOT
from sapwood.model.blocks import Chain

TILE = 128


def tree_mask(
    chains: Sequence[Chain], window: int | None, device: torch.device, tile: int = TILE
) -> BlockMask:
    """Build the mask over the chains' nodes, padded to whole tiles with nodes that see only themselves."""
    enter, leave, depth = (torch.tensor(values, device=device) for values in _walk(chains, tile))  # [nodes]
    reach = torch.tensor(window or len(depth), device=device)  # a tensor, or each value would compile anew

    def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        on_path = (enter[key] <= enter[query]) & (enter[query] < leave[key])
        return on_path & (depth[query] - depth[key] < reach)

    # The same test on each tile's extremes tells the kernel which tiles to skip and which need no mask.
    min_enter, max_enter = enter.view(-1, tile).aminmax(dim=1)  # [tiles]
    min_leave, max_leave = leave.view(-1, tile).aminmax(dim=1)
    min_depth, max_depth = depth.view(-1, tile).aminmax(dim=1)
    # Both are [query tiles, key tiles]. The first may hold an empty tile, which costs time and nothing else.
    any_visible = (
        (min_enter <= max_enter[:, None])
        & (min_enter[:, None] < max_leave)
        & (min_depth[:, None] - max_depth < reach)
    )
    all_visible = (
        (max_enter <= min_enter[:, None])
        & (max_enter[:, None] < min_leave)
        & (max_depth[:, None] - min_depth < reach)
    )
    partial_tiles = _counts_and_columns(any_visible & ~all_visible)
    full_tiles = _counts_and_columns(all_visible)
    return BlockMask.from_kv_blocks(*partial_tiles, *full_tiles, BLOCK_SIZE=tile, mask_mod=visible)


def attend_sparsely(
    query: Tensor, key: Tensor, value: Tensor, mask: BlockMask, scale: float | None
) -> Tensor:
    """Attend under a `tree_mask`. The three inputs and the result are [rows, heads, head_dim]."""
    rows = len(query)
    padding = _padding(rows, TILE)
    # To [1, heads, rows + padding, head_dim].
    query, key, value = (
        pad(x.transpose(0, 1), (0, 0, 0, padding)).contiguous()[None] for x in (query, key, value)
    )
    kernel: Any = _compiled() if query.is_cuda else flex_attention
    output = kernel(query, key, value, block_mask=mask, scale=scale, enable_gqa=True)
    return output[0, :, :rows].transpose(0, 1)


@functools.cache
def _compiled() -> Callable[..., Any]:
    return torch.compile(flex_attention, dynamic=True)


def _padding(nodes: int, tile: int) -> int:
    """Count the nodes that are missing to fill whole tiles."""
    # Two tiles at least: a single one is compiled apart, and the check at the start has few nodes.
    return max(-nodes % tile, 2 * tile - nodes)


def _walk(chains: Sequence[Chain], tile: int) -> tuple[list[int], list[int], list[int]]:
    """Return each node's `enter`, `leave` and depth. Among the chains, a parent comes before its children."""
    depths = [depth for chain in chains for depth in chain.depths]
    parents = [chain.path[depth - 1] if depth else ROOT for chain in chains for depth in chain.depths]
    padding = _padding(len(parents), tile)
    depths += [0] * padding
    parents += [ROOT] * padding

    # `sizes` and `next_free` have one more entry, for the root: ROOT is -1, which indexes the last.
    sizes = [1] * (len(parents) + 1)  # of each node's subtree
    # Backwards, so that a subtree is complete before it is added to its parent.
    for node in reversed(range(len(parents))):
        sizes[parents[node]] += sizes[node]

    # Each node takes the first numbers that are free in its parent's span.
    next_free = [0] * len(sizes)
    enter = []
    for node, parent in enumerate(parents):
        enter.append(next_free[parent])
        next_free[node] = enter[node] + 1
        next_free[parent] += sizes[node]
    leave = [start + size for start, size in zip(enter, sizes, strict=False)]
    return enter, leave, depths


def _counts_and_columns(tiles: Tensor) -> tuple[Tensor, Tensor]:
    """List a matrix of tiles for `BlockMask`: for each row how many are set, and their columns first."""
    columns = tiles.int().argsort(dim=1, descending=True, stable=True)
    return tiles.sum(1).int()[None, None], columns.int()[None, None]
