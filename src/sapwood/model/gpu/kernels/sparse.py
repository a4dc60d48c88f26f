"""The learner's tree attention, forward and backward, over the tiles that `gpu/tiles.py` lists.

Each output is summed by one program in a fixed order, so a gradient is the same to the last bit every time.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from sapwood.model.attention import Scoring
from sapwood.model.gpu.kernels.softmax import (
    LOG2_E,
    NO_PEAK,
    add_keys,
    is_in_reach,
    logits_of,
    multiply,
    places,
)

_FORWARD = {"num_warps": 4, "num_stages": 2}
_BACKWARD = {"num_warps": 4, "num_stages": 2}
_COUNTS = ["query_count", "key_count"]  # Triton would compile anew for counts that divide by 16


def attend(
    inputs: Sequence[Tensor], tiles: Sequence[Tensor], window: int | None, scoring: Scoring
) -> tuple[Tensor, Tensor]:
    """Return the output for a query, keys and values, and each softmax's log-sum: [heads, rows]."""
    query = inputs[0]
    rows, heads, _ = query.shape
    output = torch.empty_like(query)
    log_sums = query.new_empty((heads, rows), dtype=torch.float32)
    query_fields, key_fields, keys_by_query, _ = tiles
    arguments = (*inputs, scoring.sinks, output, log_sums, query_fields, key_fields, keys_by_query)
    _forward[len(query_fields), heads](*arguments, **_sizes(inputs, tiles, window, scoring), **_FORWARD)
    return output, log_sums


def attend_backward(
    gradient: Tensor,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    tiles: Sequence[Tensor],
    window: int | None,
    scoring: Scoring,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Return the gradients of the query, the keys, the values and any sinks."""
    query, keys, _ = inputs
    output, log_sums = outputs
    query_gradient, key_gradient, value_gradient = map(torch.empty_like, inputs)
    means = torch.empty_like(log_sums)  # of the gradients of a query's weights, under those weights
    query_fields, key_fields, keys_by_query, queries_by_key = tiles
    shared = (*inputs, gradient.contiguous(), log_sums, means, query_fields, key_fields)
    options = _sizes(inputs, tiles, window, scoring) | _BACKWARD

    by_query = _query_gradient[len(query_fields), query.shape[1]]
    by_query(*shared, keys_by_query, output, query_gradient, **options)
    by_key = _key_and_value_gradients[keys.shape[1] * len(key_fields),]
    by_key(*shared, queries_by_key, key_gradient, value_gradient, **options)
    if scoring.sinks is None:
        return query_gradient, key_gradient, value_gradient, None
    sink_weights = (scoring.sinks.float()[:, None] - log_sums / LOG2_E.value).exp()
    return query_gradient, key_gradient, value_gradient, -(sink_weights * means).sum(1)


def _sizes(
    inputs: Sequence[Tensor], tiles: Sequence[Tensor], window: int | None, scoring: Scoring
) -> dict[str, Any]:
    query, keys, _ = inputs
    return {
        "query_count": len(query),
        "key_count": len(keys),
        "scale": float(scoring.scale),
        "cap": scoring.cap,
        "window": window,
        "heads": query.shape[1],
        "kv_heads": keys.shape[1],
        "width": query.shape[2],
        "side": tiles[0].shape[2],
    }


@triton.jit
def _is_visible(
    query_fields: tl.tensor, key_fields: tl.tensor, side: tl.constexpr, window: tl.constexpr
) -> tl.tensor:
    """The two point to the first field of a tile's queries and keys, one as a row and one as a column."""
    rank = tl.load(query_fields)
    is_on_path = (tl.load(key_fields) <= rank) & (rank <= tl.load(key_fields + side))
    return is_on_path & is_in_reach(tl.load(query_fields + side) - tl.load(key_fields + 2 * side), window)


@triton.jit
def _product_gradients(
    logits: tl.tensor, weights: tl.tensor, centred: tl.tensor, cap: tl.constexpr
) -> tl.tensor:
    """Go back through the softmax and the cap. `centred` are the weights' gradients less their mean."""
    gradients = weights * centred
    if cap is not None:
        tanh = logits / (cap * LOG2_E)
        gradients *= 1 - tanh * tanh
    return gradients


@triton.jit(do_not_specialize=_COUNTS)
def _forward(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    sinks: tl.tensor,
    outputs: tl.tensor,
    log_sums: tl.tensor,
    query_fields: tl.tensor,
    key_fields: tl.tensor,
    lists: tl.tensor,
    query_count: tl.tensor,
    key_count: tl.tensor,
    scale: tl.tensor,
    cap: tl.constexpr,
    window: tl.constexpr,
    heads: tl.constexpr,
    kv_heads: tl.constexpr,
    width: tl.constexpr,
    side: tl.constexpr,
) -> None:
    tile = tl.program_id(0)
    head = tl.program_id(1)
    lanes = tl.arange(0, side)
    rows = tile * side + lanes
    is_row = rows < query_count
    own = places(rows, head, heads, width)
    query = tl.load(queries + own, is_row[:, None], 0.0)
    own_fields = query_fields + tile * 2 * side + lanes[:, None]

    peak = tl.full([side], NO_PEAK, tl.float32)
    mass = tl.zeros([side], tl.float32)
    total = tl.zeros([side, width], tl.float32)
    if sinks is not None:
        peak = mass + tl.load(sinks + head).to(tl.float32) * LOG2_E
        mass += 1
    for entry in range(tl.load(lists + tile), tl.load(lists + tile + 1)):
        key_tile = tl.load(lists + entry)
        nodes = key_tile * side + lanes
        is_node = (nodes < key_count)[:, None]
        theirs = places(nodes, head // (heads // kv_heads), kv_heads, width)
        logits = logits_of(query, tl.load(keys + theirs, is_node, 0.0), scale, cap)
        visible = _is_visible(own_fields, key_fields + key_tile * 3 * side + lanes[None, :], side, window)
        logits = tl.where(visible, logits, -float("inf"))
        peak, mass, total = add_keys(logits, tl.load(values + theirs, is_node, 0.0), peak, mass, total)

    mass = tl.where(is_row, mass, 1.0)
    tl.store(outputs + own, total / mass[:, None], is_row[:, None])
    tl.store(log_sums + head * query_count + rows, peak + tl.log2(mass), is_row)


@triton.jit(do_not_specialize=_COUNTS)
def _query_gradient(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    output_gradients: tl.tensor,
    log_sums: tl.tensor,
    means: tl.tensor,
    query_fields: tl.tensor,
    key_fields: tl.tensor,
    lists: tl.tensor,
    outputs: tl.tensor,
    query_gradients: tl.tensor,
    query_count: tl.tensor,
    key_count: tl.tensor,
    scale: tl.tensor,
    cap: tl.constexpr,
    window: tl.constexpr,
    heads: tl.constexpr,
    kv_heads: tl.constexpr,
    width: tl.constexpr,
    side: tl.constexpr,
) -> None:
    """It also fills in `means`, for the other kernel of the backward pass."""
    tile = tl.program_id(0)
    head = tl.program_id(1)
    lanes = tl.arange(0, side)
    rows = tile * side + lanes
    is_row = rows < query_count
    own = places(rows, head, heads, width)
    query = tl.load(queries + own, is_row[:, None], 0.0)
    own_fields = query_fields + tile * 2 * side + lanes[:, None]
    output_gradient = tl.load(output_gradients + own, is_row[:, None], 0.0)
    log_sum = tl.load(log_sums + head * query_count + rows, is_row, 0.0)
    output = tl.load(outputs + own, is_row[:, None], 0.0)
    mean = tl.sum(output.to(tl.float32) * output_gradient.to(tl.float32), 1)
    tl.store(means + head * query_count + rows, mean, is_row)

    total = tl.zeros([side, width], tl.float32)
    for entry in range(tl.load(lists + tile), tl.load(lists + tile + 1)):
        key_tile = tl.load(lists + entry)
        nodes = key_tile * side + lanes
        is_node = (nodes < key_count)[:, None]
        theirs = places(nodes, head // (heads // kv_heads), kv_heads, width)
        key = tl.load(keys + theirs, is_node, 0.0)
        value = tl.load(values + theirs, is_node, 0.0)
        logits = logits_of(query, key, scale, cap)
        visible = _is_visible(own_fields, key_fields + key_tile * 3 * side + lanes[None, :], side, window)
        weights = tl.exp2(tl.where(visible, logits - log_sum[:, None], -float("inf")))
        centred = multiply(output_gradient, tl.trans(value), None) - mean[:, None]
        total = multiply(_product_gradients(logits, weights, centred, cap), key, total)
    tl.store(query_gradients + own, total * scale, is_row[:, None])


@triton.jit(do_not_specialize=_COUNTS)
def _key_and_value_gradients(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    output_gradients: tl.tensor,
    log_sums: tl.tensor,
    means: tl.tensor,
    query_fields: tl.tensor,
    key_fields: tl.tensor,
    lists: tl.tensor,
    key_gradients: tl.tensor,
    value_gradients: tl.tensor,
    query_count: tl.tensor,
    key_count: tl.tensor,
    scale: tl.tensor,
    cap: tl.constexpr,
    window: tl.constexpr,
    heads: tl.constexpr,
    kv_heads: tl.constexpr,
    width: tl.constexpr,
    side: tl.constexpr,
) -> None:
    """Its tiles have a row for each key. The first programs get the trunk, which has the most queries."""
    tile = tl.program_id(0) // kv_heads
    kv_head = tl.program_id(0) % kv_heads
    group: tl.constexpr = heads // kv_heads
    lanes = tl.arange(0, side)
    nodes = tile * side + lanes
    is_node = (nodes < key_count)[:, None]
    own = places(nodes, kv_head, kv_heads, width)
    key = tl.load(keys + own, is_node, 0.0)
    value = tl.load(values + own, is_node, 0.0)
    own_fields = key_fields + tile * 3 * side + lanes[:, None]

    key_total = tl.zeros([side, width], tl.float32)
    value_total = tl.zeros([side, width], tl.float32)
    for step in range(tl.load(lists + tile) * group, tl.load(lists + tile + 1) * group):
        query_tile = tl.load(lists + step // group)
        head = kv_head * group + step % group
        rows = query_tile * side + lanes
        is_row = rows < query_count
        theirs = places(rows, head, heads, width)
        query = tl.load(queries + theirs, is_row[:, None], 0.0)
        output_gradient = tl.load(output_gradients + theirs, is_row[:, None], 0.0)
        log_sum = tl.load(log_sums + head * query_count + rows, is_row, 0.0)
        mean = tl.load(means + head * query_count + rows, is_row, 0.0)
        logits = logits_of(key, query, scale, cap)
        visible = _is_visible(query_fields + query_tile * 2 * side + lanes[None, :], own_fields, side, window)
        weights = tl.exp2(tl.where(visible, logits - log_sum[None, :], -float("inf")))
        value_total = multiply(weights, output_gradient, value_total)
        centred = multiply(value, tl.trans(output_gradient), None) - mean[None, :]
        key_total = multiply(_product_gradients(logits, weights, centred, cap), query, key_total)
    tl.store(key_gradients + own, key_total * scale, is_node)
    tl.store(value_gradients + own, value_total, is_node)
