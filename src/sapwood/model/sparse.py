"""Block-sparse tree attention for a GPU's learner: one FlexAttention call, which skips empty tiles.

Number the nodes in the order that a depth-first walk enters them. A node's subtree is then the span of
numbers from its `enter` up to its `leave`. A key is on a query's root path exactly if the query's number
lies in the key's span, so the mask is two comparisons and is never stored.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import pad

from sapwood.core.tree import ROOT
from sapwood.model.chain import Chain, nodes_of

TILE = 128
MAX_COMPILATIONS = 128  # one for each batch size, model and size of cache


class SparseAttention:
    """An `Attention` for the learner, in which a parent's number is lower than its children's."""

    def __init__(self, chains: Sequence[Chain], window: int | None) -> None:
        self._chains = chains
        self._window = window
        self._mask: BlockMask | None = None

    def __call__(self, layer: nn.Module, query: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        if self._mask is None:
            self._mask = tree_mask(self._chains, self._window, query.device)
        output = flex(query)(
            *map(in_whole_tiles, (query, keys, values)), block_mask=self._mask, scale=scale, enable_gqa=True
        )
        return output[0, :, : len(query)].transpose(0, 1)


def tree_mask(
    chains: Sequence[Chain], window: int | None, device: torch.device, tile: int = TILE
) -> BlockMask:
    """Build the mask of the chains' nodes as queries, and all nodes as keys. Both fill whole tiles."""
    enter, leave, depth = (torch.tensor(values, device=device) for values in _walk(chains, tile))  # [nodes]
    nodes = nodes_of(chains)
    # The last query is repeated as padding, since a softmax over no visible key is not defined.
    queries = torch.from_numpy(np.pad(nodes, (0, padding_of(len(nodes), tile)), "edge")).to(device)
    query_enter = enter[queries]
    query_depth = depth[queries]
    reach = torch.tensor(window or len(depth), device=device)  # a tensor, or each value would compile anew

    def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        on_path = (enter[key] <= query_enter[query]) & (query_enter[query] < leave[key])
        return on_path & (query_depth[query] - depth[key] < reach)

    # The same test on each tile's extremes tells the kernel which tiles to skip and which need no mask.
    min_enter, max_enter = enter.view(-1, tile).aminmax(dim=1)  # [key tiles]
    min_leave, max_leave = leave.view(-1, tile).aminmax(dim=1)
    min_depth, max_depth = depth.view(-1, tile).aminmax(dim=1)
    first, last = query_enter.view(-1, tile).aminmax(dim=1, keepdim=True)  # [query tiles, 1]
    shallowest, deepest = query_depth.view(-1, tile).aminmax(dim=1, keepdim=True)
    # Both are [query tiles, key tiles]. The first may hold an empty tile, which costs time and nothing else.
    any_visible = (min_enter <= last) & (first < max_leave) & (shallowest - max_depth < reach)
    all_visible = (max_enter <= first) & (last < min_leave) & (deepest - min_depth < reach)
    # The two leading axes say that it holds for any batch and any head.
    partial_tiles = counts_and_columns((any_visible & ~all_visible)[None, None])
    full_tiles = counts_and_columns(all_visible[None, None])
    return BlockMask.from_kv_blocks(*partial_tiles, *full_tiles, BLOCK_SIZE=tile, mask_mod=visible)


def flex(query: Tensor, *, fixed_shapes: bool = False) -> Callable[..., Any]:
    """Return FlexAttention: compiled on a GPU, and elsewhere in its slow form, which serves tests."""
    if query.is_cuda:
        return _compiled(fixed_shapes)
    return flex_attention


def counts_and_columns(tiles: Tensor) -> tuple[Tensor, Tensor]:
    """List a matrix of tiles for `BlockMask`: for each row how many are set, and their columns first."""
    columns = tiles.int().argsort(dim=-1, descending=True, stable=True)
    return tiles.sum(-1).int(), columns.int()


def in_whole_tiles(x: Tensor) -> Tensor:
    """Turn [length, heads, head_dim] into [1, heads, length with padding, head_dim]."""
    return pad(x.transpose(0, 1), (0, 0, 0, padding_of(len(x)))).contiguous()[None]


@functools.cache
def _compiled(fixed_shapes: bool) -> Callable[..., Any]:
    # The kernel for decoding needs a fixed batch. Torch keeps compilations by function, so it has its own.
    def decode(query: Tensor, keys: Tensor, values: Tensor, **options: Any) -> Any:
        return flex_attention(query, keys, values, **options)

    compiled = (
        torch.compile(decode, dynamic=False) if fixed_shapes else torch.compile(flex_attention, dynamic=True)
    )
    # Past its limit of compilations, torch would go over to the slow form, which needs far more memory.
    return torch._dynamo.config.patch(cache_size_limit=MAX_COMPILATIONS)(compiled)


def padding_of(nodes: int, tile: int = TILE) -> int:
    """Count the nodes that are missing to fill whole tiles."""
    # Two tiles at least: a single one is compiled apart, and the check at the start has few nodes.
    return max(-nodes % tile, 2 * tile - nodes)


def _walk(chains: Sequence[Chain], tile: int) -> tuple[list[int], list[int], list[int]]:
    """Return each node's `enter`, `leave` and depth. The chains' own nodes have the highest numbers."""
    nodes = 1 + int(nodes_of(chains).max())
    nodes += padding_of(nodes, tile)
    # A node that is on none of the paths stands alone, so that no query sees it.
    parent_of = np.full(nodes, ROOT)
    depths = np.zeros(nodes, int)
    for chain in chains:
        parent_of[chain.path[1:]] = chain.path[:-1]
        depths[chain.path] = np.arange(len(chain.path))
    parents = parent_of.tolist()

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
    return enter, leave, depths.tolist()
