"""Plans block-sparse tree attention: a mask of a few numbers a node, and the tiles in which it is not empty.

Sort the chains by their paths. Those that pass through a node are then neighbours, from its `first` to its
`last`. So a query sees a key if its chain's rank lies between the two, and the key is not deeper than it is.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sapwood.model.chain import Chain, depths_of

Table = NDArray[np.int32]


class Tiles(NamedTuple):
    queries: Table  # [query tiles, 2, side]: ranks and depths
    keys: Table  # [key tiles, 3, side]: firsts, lasts and depths
    # In these two, entries `n` and `n + 1` say where in the same table the list of tile `n` starts and ends.
    keys_by_query: Table
    queries_by_key: Table


def plan_tiles(chains: Sequence[Chain], nodes: int, window: int | None, side: int) -> Tiles:
    """The chains' nodes are the queries, and the first `nodes` of the tree are the keys."""
    order = sorted(range(len(chains)), key=lambda index: chains[index].path.tobytes())
    ranks = np.argsort(order).repeat([chain.count for chain in chains])
    queries = np.stack([ranks, depths_of(chains)])

    # A node on none of the paths keeps a `first` after its `last`, so that no query sees it.
    keys = np.repeat([[len(chains)], [-1], [0]], nodes, axis=1)
    first, last, depth = keys
    for rank, index in enumerate(order):
        path = chains[index].path
        first[path] = np.minimum(first[path], rank)
        last[path] = rank
        depth[path] = np.arange(len(path))

    # The same test on each tile's extremes may keep an empty tile, which costs time and nothing else.
    min_rank, min_query_depth = _extremes(np.minimum, queries, side)[:, :, None]
    max_rank, max_query_depth = _extremes(np.maximum, queries, side)[:, :, None]
    min_first, _, min_key_depth = _extremes(np.minimum, keys, side)
    _, max_last, max_key_depth = _extremes(np.maximum, keys, side)
    is_needed = (min_first <= max_rank) & (min_rank <= max_last) & (min_key_depth <= max_query_depth)
    if window:
        is_needed &= min_query_depth - max_key_depth < window
    # As padding, a key ends before every true rank, and a query's rank lies before every key's first.
    return Tiles(
        _in_tiles(queries, side, -2), _in_tiles(keys, side, -1), _listed(is_needed), _listed(is_needed.T)
    )


def _extremes(extreme: np.ufunc, fields: NDArray[np.int64], side: int) -> NDArray[np.int64]:
    return extreme.reduceat(fields, np.arange(0, fields.shape[1], side), axis=1)


def _in_tiles(fields: NDArray[np.int64], side: int, padding: int) -> Table:
    padded = np.pad(fields, ((0, 0), (0, -fields.shape[1] % side)), constant_values=padding)
    return np.ascontiguousarray(padded.reshape(len(fields), -1, side).swapaxes(0, 1), np.int32)


def _listed(is_needed: NDArray[np.bool_]) -> Table:
    starts = np.cumsum([len(is_needed) + 1, *is_needed.sum(1)])
    return np.concatenate([starts, is_needed.nonzero()[1]], dtype=np.int32)
