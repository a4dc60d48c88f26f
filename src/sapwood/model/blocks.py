"""Splitting tree attention into small dense problems.

A token attends to its root path alone, so one mask over the whole tree would be mostly empty and would
cost the square of its size. Instead, neighbours in the tree form a *block* with just the keys that they
see, and blocks of about one shape form a *bucket*, which is one call of the attention kernel.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]

# Costs in query-key pairs, as measured on a CPU.
KEY_COST = 24  # fetching a key
CALL_COST = 6000  # calling the kernel
MIN_CHAIN = 64  # a chain is cut into pieces of this length, or of a quarter of its depth if that is more


@dataclass(frozen=True)
class Chain:
    """The last `count` nodes of a root path, which are to be computed."""

    path: Sequence[int]
    count: int


@dataclass(frozen=True)
class Bucket:
    rows: Indices  # [blocks, queries], padded by repeating the last
    keys: Indices  # [blocks, keys], likewise
    visible: NDArray[np.bool_]  # [blocks, queries, keys]


@dataclass(frozen=True)
class _Piece:
    first_row: int
    count: int
    keys: Indices  # what its last query sees, preceded by anything more that its first one does


@dataclass
class _Block:
    pieces: list[_Piece]
    queries: int
    keys: int


def plan_buckets(chains: Sequence[Chain], window: int | None) -> list[Bucket]:
    """Cover the chains' nodes, numbered as rows in the order given. Depth-first order shares the most."""
    nodes = 1 + max(max(chain.path) for chain in chains)
    buckets: list[list[_Block]] = []
    for block in sorted(_merge(_cut(chains, window), nodes), key=lambda b: (b.queries, b.keys), reverse=True):
        if buckets and _padded_cost([*buckets[-1], block]) <= (
            _padded_cost(buckets[-1]) + _padded_cost([block]) + CALL_COST
        ):
            buckets[-1].append(block)
        else:
            buckets.append([block])
    return [_lay_out(blocks, window) for blocks in buckets]


def _cut(chains: Sequence[Chain], window: int | None) -> Iterator[_Piece]:
    """Long chains in pieces, so that little of the work lies above the causal diagonal."""
    row = 0
    for chain in chains:
        path = np.asarray(chain.path, dtype=np.int64)
        depth = len(path) - chain.count
        while depth < len(path):
            oldest = max(0, depth - window + 1) if window else 0
            count = min(len(path) - depth, max(MIN_CHAIN, (depth - oldest) // 4))
            yield _Piece(row, count, path[oldest : depth + count])
            row, depth = row + count, depth + count


def _merge(pieces: Iterator[_Piece], nodes: int) -> list[_Block]:
    """Join each piece to the block before it, if fetching shared keys once saves more than masking wastes."""
    blocks: list[_Block] = []
    last_block_with = np.full(nodes, -1)
    for piece in pieces:
        alone = _Block([piece], piece.count, len(piece.keys))
        if blocks:
            last = blocks[-1]
            unseen = int(np.count_nonzero(last_block_with[piece.keys] != len(blocks)))
            joined = _Block([*last.pieces, piece], last.queries + piece.count, last.keys + unseen)
            if _padded_cost([joined]) <= _padded_cost([last]) + _padded_cost([alone]):
                alone = joined
                blocks.pop()
        blocks.append(alone)
        last_block_with[piece.keys] = len(blocks)
    return blocks


def _padded_cost(blocks: Sequence[_Block]) -> int:
    return len(blocks) * (blocks[0].queries + KEY_COST) * max(block.keys for block in blocks)


def _lay_out(blocks: Sequence[_Block], window: int | None) -> Bucket:
    shape = (len(blocks), blocks[0].queries, max(block.keys for block in blocks))
    bucket = Bucket(np.empty(shape[:2], np.int64), np.empty(shape[::2], np.int64), np.zeros(shape, np.bool_))
    for block, rows, keys, visible in zip(blocks, bucket.rows, bucket.keys, bucket.visible, strict=True):
        first_row = block.pieces[0].first_row
        rows[:] = first_row + np.arange(len(rows)).clip(max=block.queries - 1)
        union = np.unique(np.concatenate([piece.keys for piece in block.pieces]))
        keys[: len(union)], keys[len(union) :] = union, union[-1]
        for piece in block.pieces:
            depths = np.arange(len(piece.keys))
            distance = depths[-piece.count :, None] - depths
            start = piece.first_row - first_row
            visible[start : start + piece.count, union.searchsorted(piece.keys)] = (distance >= 0) & (
                distance < (window or len(depths))
            )
        visible[block.queries :] = visible[block.queries - 1]
    return bucket
