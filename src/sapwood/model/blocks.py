"""Splits tree attention into small dense problems.

A token attends to its root path alone, so one mask over the whole tree would be mostly empty and would
cost the square of its size. Instead, neighbours in the tree form a *block* with just the keys that they
see, and blocks of about one shape form a *bucket*, which is one call of the attention kernel.

There are three stages: cut the chains into segments, merge neighbouring segments into blocks, and sort the
blocks into buckets. The last two are greedy, by one estimate of the cost.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from sapwood.model.chain import Chain

Indices = NDArray[np.int64]

# Costs in query-key pairs, as measured on a CPU.
KEY_COST = 24  # fetching a key
CALL_COST = 6000  # calling the kernel

# A chain is cut into segments of this length, or of a quarter of the keys before them if that is more.
MIN_SEGMENT = 64
KEYS_PER_QUERY = 4


@dataclass(frozen=True)
class Bucket:
    """Blocks that are padded to one shape, for one call of the attention kernel."""

    rows: Indices  # [blocks, queries], padded by repeating the last
    keys: Indices  # [blocks, keys], likewise
    visible: NDArray[np.bool_]  # [blocks, queries, keys]


@dataclass(frozen=True)
class _Segment:
    """Consecutive nodes of one chain, as queries."""

    first_row: int
    count: int
    keys: Indices  # the root path, from the oldest node that its first query sees to its last query


@dataclass
class _QueryBlock:
    segments: list[_Segment]
    queries: int
    keys: int  # the number of distinct ones


def plan_buckets(chains: Sequence[Chain], window: int | None) -> list[Bucket]:
    """Cover the chains' nodes, numbered as rows in the order given. Depth-first order shares the most."""
    nodes = 1 + max(int(chain.path.max()) for chain in chains)
    blocks = _merge(_cut(chains, window), nodes)
    # Largest first, so that a bucket's first block has its most queries.
    blocks.sort(key=lambda block: (block.queries, block.keys), reverse=True)
    buckets: list[list[_QueryBlock]] = []
    for block in blocks:
        if buckets and _is_worth_padding(buckets[-1], block):
            buckets[-1].append(block)
        else:
            buckets.append([block])
    return [_lay_out(bucket, window) for bucket in buckets]


def _cut(chains: Sequence[Chain], window: int | None) -> Iterator[_Segment]:
    """Cut long chains into segments, so that little of the work lies above the causal diagonal."""
    row = 0
    for chain in chains:
        path = np.asarray(chain.path, dtype=np.int64)
        depth = len(path) - chain.count
        while depth < len(path):
            oldest = max(0, depth - window + 1) if window else 0
            longest = max(MIN_SEGMENT, (depth - oldest) // KEYS_PER_QUERY)
            count = min(len(path) - depth, longest)
            yield _Segment(row, count, path[oldest : depth + count])
            row += count
            depth += count


def _merge(segments: Iterator[_Segment], nodes: int) -> list[_QueryBlock]:
    """Join each segment to the block before it, if sharing their keys saves more than masking wastes."""
    blocks: list[_QueryBlock] = []
    last_block_with = np.full(nodes, -1)  # for each node, the last block with it as a key, counted from 1
    for segment in segments:
        block = _QueryBlock([segment], segment.count, len(segment.keys))
        if blocks:
            last = blocks[-1]
            new_keys = int(np.count_nonzero(last_block_with[segment.keys] != len(blocks)))
            joined = _QueryBlock(
                [*last.segments, segment], last.queries + segment.count, last.keys + new_keys
            )
            if _padded_cost([joined]) <= _padded_cost([last]) + _padded_cost([block]):
                block = joined
                blocks.pop()
        blocks.append(block)
        last_block_with[segment.keys] = len(blocks)
    return blocks


def _is_worth_padding(bucket: Sequence[_QueryBlock], block: _QueryBlock) -> bool:
    """Say whether the block costs less in this bucket than in a kernel call of its own."""
    apart = _padded_cost(bucket) + _padded_cost([block]) + CALL_COST
    return _padded_cost([*bucket, block]) <= apart


def _padded_cost(blocks: Sequence[_QueryBlock]) -> int:
    # Every block is padded to the most queries, which the first has, and to the most keys.
    return len(blocks) * (blocks[0].queries + KEY_COST) * max(block.keys for block in blocks)


def _lay_out(blocks: Sequence[_QueryBlock], window: int | None) -> Bucket:
    """Write out the rows, the keys and the mask of each block."""
    most_queries = blocks[0].queries
    most_keys = max(block.keys for block in blocks)
    bucket = Bucket(
        rows=np.empty((len(blocks), most_queries), np.int64),
        keys=np.empty((len(blocks), most_keys), np.int64),
        visible=np.zeros((len(blocks), most_queries, most_keys), np.bool_),
    )
    for block, rows, keys, visible in zip(blocks, bucket.rows, bucket.keys, bucket.visible, strict=True):
        first_row = block.segments[0].first_row
        rows[:] = first_row + np.arange(most_queries).clip(max=block.queries - 1)
        union = np.unique(np.concatenate([segment.keys for segment in block.segments]))
        keys[: len(union)] = union
        keys[len(union) :] = union[-1]

        for segment in block.segments:
            # A segment's queries are the last of its keys. Each sees back along the path, within the window.
            depths = np.arange(len(segment.keys))
            distance = depths[-segment.count :, None] - depths  # [queries, keys]
            in_reach = (distance >= 0) & (distance < (window or len(depths)))
            start = segment.first_row - first_row
            visible[start : start + segment.count, union.searchsorted(segment.keys)] = in_reach
        # Padding repeats the last query, since a softmax over no visible key is not defined.
        visible[block.queries :] = visible[block.queries - 1]
    return bucket
