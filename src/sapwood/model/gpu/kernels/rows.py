"""A GPU's `RowKernels`. Each reads its inputs once, computes in float32, and rounds once."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from sapwood.model.lean import RotaryKernels

_TILE_ELEMENTS = 2048
_MAX_PARTS = 512  # of a norm's weight's gradient, which are summed in a fixed order


def row_kernels(dtype: torch.dtype) -> RotaryKernels:
    """A norm gives `dtype`, or each linear layer after it would cast its output again."""
    norm = functools.partial(rms_norm, dtype=dtype)
    return RotaryKernels(norm, rms_norm_backward, silu_gate, silu_gate_backward, rotate)


def rms_norm(x: Tensor, weight: Tensor, epsilon: float, dtype: torch.dtype) -> Tensor:
    x = x.contiguous()
    output = torch.empty_like(x, dtype=dtype)
    count, width, span, tile = _shape_of(x)
    _rms_norm[triton.cdiv(count, tile),](x, weight, output, epsilon, count, width, span, tile)
    return output


def rms_norm_backward(
    gradient: Tensor, x: Tensor, weight: Tensor, epsilon: float
) -> tuple[Tensor, Tensor | None]:
    x = x.contiguous()
    x_gradient = torch.empty_like(x)
    count, width, span, tile = _shape_of(x)
    programs = triton.cdiv(count, tile)
    parts = None
    if weight.requires_grad:
        programs = min(programs, _MAX_PARTS)
        parts = x.new_empty((programs, width), dtype=torch.float32)
    tensors = (gradient.contiguous(), x, weight, x_gradient, parts)
    _rms_norm_backward[programs,](*tensors, epsilon, count, width, span, tile, num_warps=8)
    return x_gradient, None if parts is None else parts.sum(0)


def silu_gate(gate: Tensor, up: Tensor) -> Tensor:
    gate = gate.contiguous()
    output = torch.empty_like(gate)
    programs = triton.cdiv(gate.numel(), _TILE_ELEMENTS)
    _silu_gate[programs,](gate, up.contiguous(), output, gate.numel(), _TILE_ELEMENTS)
    return output


def silu_gate_backward(gradient: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    inputs = (gate.contiguous(), up.contiguous())
    gate_gradient, up_gradient = map(torch.empty_like, inputs)
    tensors = (gradient.contiguous(), *inputs, gate_gradient, up_gradient)
    _silu_gate_backward[triton.cdiv(gate.numel(), _TILE_ELEMENTS),](*tensors, gate.numel(), _TILE_ELEMENTS)
    return gate_gradient, up_gradient


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    x = x.contiguous()
    output = torch.empty_like(x)
    count, width, span, tile = _shape_of(x)
    tensors = (x, cos.contiguous(), sin.contiguous(), output)
    _rotate[triton.cdiv(count, tile),](*tensors, count, x.shape[1], width, span, tile)
    return output


def _shape_of(x: Tensor) -> tuple[int, int, int, int]:
    """Return the number of rows, their width, that rounded up to a power of two, and the rows of a tile."""
    width = x.shape[-1]
    span = 1 << (width - 1).bit_length()
    return x.numel() // width, width, span, max(1, _TILE_ELEMENTS // span)


@triton.jit
def _load(pointers: tl.tensor, is_inside: tl.tensor) -> tl.tensor:
    return tl.load(pointers, is_inside, 0.0).to(tl.float32)


@triton.jit
def _rows_of(index: tl.tensor, tile: tl.constexpr) -> tl.tensor:
    return (tl.cast(index, tl.int64) * tile + tl.arange(0, tile))[:, None]


@triton.jit(do_not_specialize=["count"])
def _rms_norm(
    xs: tl.tensor,
    weights: tl.tensor,
    outputs: tl.tensor,
    epsilon: tl.tensor,
    count: tl.tensor,
    width: tl.constexpr,
    span: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    rows = _rows_of(tl.program_id(0), tile)
    columns = tl.arange(0, span)[None, :]
    is_inside = (rows < count) & (columns < width)
    x = _load(xs + rows * width + columns, is_inside)
    scale = tl.rsqrt(tl.sum(x * x, 1) / width + epsilon)[:, None]
    tl.store(
        outputs + rows * width + columns, x * scale * _load(weights + columns, columns < width), is_inside
    )


@triton.jit(do_not_specialize=["count"])
def _rms_norm_backward(
    gradients: tl.tensor,
    xs: tl.tensor,
    weights: tl.tensor,
    x_gradients: tl.tensor,
    parts: tl.tensor,
    epsilon: tl.tensor,
    count: tl.tensor,
    width: tl.constexpr,
    span: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    columns = tl.arange(0, span)[None, :]
    weight = _load(weights + columns, columns < width)
    weight_gradient = tl.zeros([tile, span], tl.float32)
    for index in range(tl.program_id(0), tl.cdiv(count, tile), tl.num_programs(0)):
        rows = _rows_of(index, tile)
        cells = rows * width + columns
        is_inside = (rows < count) & (columns < width)
        x = _load(xs + cells, is_inside)
        gradient = _load(gradients + cells, is_inside)
        scale = tl.rsqrt(tl.sum(x * x, 1) / width + epsilon)[:, None]
        normed = x * scale
        weight_gradient += gradient * normed
        normed_gradient = gradient * weight
        along = tl.sum(normed_gradient * normed, 1)[:, None] / width  # which the norm takes out again
        tl.store(x_gradients + cells, (normed_gradient - along * normed) * scale, is_inside)
    if parts is not None:
        tl.store(
            parts + tl.program_id(0) * width + columns, tl.sum(weight_gradient, 0)[None, :], columns < width
        )


@triton.jit
def _silu_gate(
    gates: tl.tensor, ups: tl.tensor, outputs: tl.tensor, count: tl.tensor, tile: tl.constexpr
) -> None:
    cells = tl.program_id(0).to(tl.int64) * tile + tl.arange(0, tile)
    gate = _load(gates + cells, cells < count)
    tl.store(outputs + cells, gate * tl.sigmoid(gate) * _load(ups + cells, cells < count), cells < count)


@triton.jit
def _silu_gate_backward(
    gradients: tl.tensor,
    gates: tl.tensor,
    ups: tl.tensor,
    gate_gradients: tl.tensor,
    up_gradients: tl.tensor,
    count: tl.tensor,
    tile: tl.constexpr,
) -> None:
    cells = tl.program_id(0).to(tl.int64) * tile + tl.arange(0, tile)
    is_inside = cells < count
    gradient = _load(gradients + cells, is_inside)
    gate = _load(gates + cells, is_inside)
    sigmoid = tl.sigmoid(gate)
    slope = sigmoid * (1 + gate * (1 - sigmoid))  # that of silu
    tl.store(gate_gradients + cells, gradient * _load(ups + cells, is_inside) * slope, is_inside)
    tl.store(up_gradients + cells, gradient * gate * sigmoid, is_inside)


@triton.jit(do_not_specialize=["count"])
def _rotate(
    xs: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    outputs: tl.tensor,
    count: tl.tensor,
    heads: tl.constexpr,
    width: tl.constexpr,
    span: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """Each row is one head of a token. A number in its first half turns with its twin in the second."""
    half: tl.constexpr = width // 2
    rows = _rows_of(tl.program_id(0), tile)
    columns = tl.arange(0, span // 2)[None, :]
    cells = rows * width + columns
    is_inside = (rows < count) & (columns < half)
    first = _load(xs + cells, is_inside)
    second = _load(xs + cells + half, is_inside)
    cos = _load(cosines + rows // heads * width + columns, is_inside)
    sin = _load(sines + rows // heads * width + columns, is_inside)
    tl.store(outputs + cells, first * cos - second * sin, is_inside)
    tl.store(outputs + cells + half, second * cos + first * sin, is_inside)
