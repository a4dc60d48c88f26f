"""The sampler's attention, which reads the cache in place through each path's table of nodes.

A CUDA graph fixes a kernel's arguments. So these kernels read the addresses of the cache and of the tables
from the device's memory, and both may move while the graph stays.

A *block* is a few consecutive rows of one chain. With the heads that share a key, they are a tile's queries.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from sapwood.model.attention import Scoring
from sapwood.model.chain import Chain
from sapwood.model.gpu.kernels.softmax import (
    LOG2_E,
    MIN_SIDE,
    NO_PEAK,
    add_keys,
    is_in_reach,
    logits_of,
    places,
    tile_side,
)

BLOCK_FIELDS = tl.constexpr(4)  # first row, count of rows, length of the path up to the last, table's address
MAX_BLOCK_ROWS = 32
_TILE_QUERIES = 64
_MAX_PROGRAMS = 256  # for each head. Each takes blocks in turn.
# With fewer programs than this, each path is split among several, or most of the GPU would stand idle.
_MIN_PROGRAMS = 512
_MAX_SPLITS = 16
_OPTIONS = {"num_warps": 4, "num_stages": 3}


class Blocks(NamedTuple):
    layout: Tensor  # from `lay_out_blocks`
    most_rows: int  # in any one of them


def block_rows(heads_per_key: int) -> int:
    """Return how many rows fill a tile."""
    return max(1, min(MAX_BLOCK_ROWS, _TILE_QUERIES // triton.next_power_of_2(heads_per_key)))


def lay_out_blocks(
    chains: Sequence[Chain], tables: Sequence[int], rows: int, most_rows: int
) -> NDArray[np.int64]:
    """Return the number of blocks, and then their fields. The length depends on `rows` alone.

    `tables` are the addresses of the chains' paths. Rows beyond those of the chains are padding.
    """
    # The padding is one more chain, whose path is empty.
    counts = [chain.count for chain in chains]
    counts.append(rows - sum(counts))
    path_lengths = np.array([*(len(chain.path) for chain in chains), 0])
    chain_ends = np.cumsum(counts)
    chain_of_row = np.arange(len(counts)).repeat(counts)
    place_in_chain = np.arange(rows) - (chain_ends - counts)[chain_of_row]

    starts = np.flatnonzero(place_in_chain % most_rows == 0)
    ends = np.append(starts[1:], rows)
    owners = chain_of_row[starts]
    lengths = np.maximum(0, path_lengths[owners] - (chain_ends[owners] - ends))
    fields = np.stack([starts, ends - starts, lengths, np.array([*tables, 0])[owners]], axis=1)
    layout = np.zeros(1 + BLOCK_FIELDS.value * rows, np.int64)
    layout[0] = len(starts)
    layout[1 : 1 + fields.size] = fields.ravel()
    return layout


def store(addresses: Tensor, nodes: Tensor, key: Tensor, value: Tensor) -> None:
    """Write each row to its node of the keys and the values at the two `addresses`. Skip negative nodes."""
    size = key[0].numel()
    _store[len(key),](addresses, nodes, key, value, size, triton.next_power_of_2(size))


def attend(
    addresses: Tensor, query: Tensor, kv_heads: int, blocks: Blocks, window: int | None, scoring: Scoring
) -> Tensor:
    rows, heads, width = query.shape
    side = tile_side(query)
    group = heads // kv_heads
    tile_queries = max(
        MIN_SIDE, blocks.most_rows, min(side, blocks.most_rows * triton.next_power_of_2(group))
    )
    head_programs = kv_heads * triton.cdiv(group, tile_queries // blocks.most_rows)
    splits = min(_MAX_SPLITS, triton.next_power_of_2(triton.cdiv(_MIN_PROGRAMS, rows * head_programs)))

    output = torch.empty_like(query)
    parts = output
    log_sums = None
    if splits > 1:
        parts = query.new_empty((rows, heads, splits, width), dtype=torch.float32)
        log_sums = query.new_empty((rows, heads, splits), dtype=torch.float32)
    _attend[head_programs, min(rows, _MAX_PROGRAMS), splits](
        *(addresses, query, scoring.sinks, parts, log_sums, blocks.layout),
        *(float(scoring.scale), splits, scoring.cap, window, heads, kv_heads, width),
        *(blocks.most_rows, tile_queries, side),
        **_OPTIONS,
    )
    if splits > 1:
        _join[rows * heads,](parts, log_sums, output, splits, _MAX_SPLITS, width, num_warps=1)
    return output


@triton.jit
def _pointer(address: tl.tensor, like: tl.tensor) -> tl.tensor:
    # Told that it is aligned, Triton reads 16 bytes at once.
    return tl.multiple_of(tl.load(address).to(like.dtype), 16)


@triton.jit
def _store(
    addresses: tl.tensor,
    nodes: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    size: tl.constexpr,
    span: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    node = tl.load(nodes + row)
    if node < 0:
        return
    lanes = tl.arange(0, span)
    is_stored = lanes < size
    source = row * size + lanes
    target = node * size + lanes
    tl.store(_pointer(addresses, keys) + target, tl.load(keys + source, is_stored), is_stored)
    tl.store(_pointer(addresses + 1, keys) + target, tl.load(values + source, is_stored), is_stored)


@triton.jit(do_not_specialize=["splits"])
def _attend(
    addresses: tl.tensor,
    queries: tl.tensor,
    sinks: tl.tensor,
    parts: tl.tensor,
    log_sums: tl.tensor,
    layout: tl.tensor,
    scale: tl.tensor,
    splits: tl.tensor,
    cap: tl.constexpr,
    window: tl.constexpr,
    heads: tl.constexpr,
    kv_heads: tl.constexpr,
    width: tl.constexpr,
    most_rows: tl.constexpr,
    tile_queries: tl.constexpr,
    side: tl.constexpr,
) -> None:
    group: tl.constexpr = heads // kv_heads
    tile_heads: tl.constexpr = tile_queries // most_rows
    kv_head = tl.program_id(0) % kv_heads
    split = tl.program_id(2)
    keys = _pointer(addresses, queries)
    values = _pointer(addresses + 1, queries)
    # Each query of the tile is one head of one row of the block.
    row_in_block = tl.arange(0, tile_queries) // tile_heads
    head_in_group = tl.program_id(0) // kv_heads * tile_heads + tl.arange(0, tile_queries) % tile_heads
    head = kv_head * group + head_in_group

    for block in range(tl.program_id(1), tl.load(layout).to(tl.int32), tl.num_programs(1)):
        fields = layout + 1 + block * BLOCK_FIELDS
        rows = tl.load(fields) + row_in_block
        count = tl.load(fields + 1).to(tl.int32)
        length = tl.load(fields + 2).to(tl.int32)
        table = tl.load(fields + 3).to(tl.pointer_type(tl.int32))
        is_query = (row_in_block < count) & (head_in_group < group)
        query = tl.load(queries + places(rows, head, heads, width), is_query[:, None], 0.0)
        query_depths = length - count + row_in_block

        oldest = 0
        if window is not None:
            oldest = tl.maximum(0, length - count - window + 1)
        share = tl.cdiv(length - oldest, splits * side) * side
        start = oldest + split * share
        end = tl.minimum(length, start + share)

        peak = tl.full([tile_queries], NO_PEAK, tl.float32)
        mass = tl.zeros([tile_queries], tl.float32)
        total = tl.zeros([tile_queries, width], tl.float32)
        if sinks is not None:  # which only the first split counts
            peak = tl.where(split == 0, tl.load(sinks + head, is_query, 0.0).to(tl.float32) * LOG2_E, peak)
            mass = tl.where(split == 0, 1.0, mass)
        for first_depth in range(start, end, side):
            depths = first_depth + tl.arange(0, side)
            # Past its end the path's last node is read again, and lies out of every query's reach.
            theirs = places(tl.load(table + tl.minimum(depths, length - 1)), kv_head, kv_heads, width)
            logits = logits_of(query, tl.load(keys + theirs), scale, cap)
            visible = is_in_reach(query_depths[:, None] - depths[None, :], window)
            logits = tl.where(visible, logits, -float("inf"))
            peak, mass, total = add_keys(logits, tl.load(values + theirs), peak, mass, total)

        mass = tl.where(mass > 0, mass, 1.0)  # padding sees no key, and gets zeros
        part = (rows * heads + head) * splits + split
        tl.store(parts + places(part, 0, 1, width), total / mass[:, None], is_query[:, None])
        if log_sums is not None:
            tl.store(log_sums + part, peak + tl.log2(mass), is_query)


@triton.jit(do_not_specialize=["splits"])
def _join(
    parts: tl.tensor,
    log_sums: tl.tensor,
    outputs: tl.tensor,
    splits: tl.tensor,
    max_splits: tl.constexpr,
    width: tl.constexpr,
) -> None:
    """Average the outputs of one query's splits, each by its share of the softmax."""
    query = tl.program_id(0)
    is_split = tl.arange(0, max_splits) < splits
    part = query * splits + tl.arange(0, max_splits)
    log_sum = tl.load(log_sums + part, is_split, -float("inf"))
    weights = tl.exp2(log_sum - tl.max(log_sum, 0))
    total = tl.sum(tl.load(parts + places(part, 0, 1, width), is_split[:, None], 0.0) * weights[:, None], 0)
    tl.store(outputs + query * width + tl.arange(0, width), total / tl.sum(weights, 0))
