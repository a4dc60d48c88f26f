"""Matrix products in 16-bit integers, outside autograd. `int16.c` says how they are rounded.

Factors and results are float32. A row's result is the same to the last bit with any other rows and columns.
"""

import ctypes
import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from sapwood.model.cpu.heap import empty
from sapwood.model.cpu.kernels import address, call, check_shape

_BLOCK = 256
_WIDEST_PANEL = 32


@dataclass(frozen=True)
class Rounded:
    """A right factor, rounded once for many products."""

    panels: Tensor
    depth: int
    columns: int


def rounded(right: Tensor) -> Rounded:
    depth, columns = right.shape
    words = math.ceil(depth / _BLOCK) + math.ceil(depth / 2)
    panels = empty(math.ceil(columns / _WIDEST_PANEL), words * _WIDEST_PANEL)
    call("int16_round", panels, _LinesStruct.of(right.T))
    return Rounded(panels, depth, columns)


def matmul(left: Tensor, right: Tensor | Rounded) -> Tensor:
    """Return `left @ right`, for matrices."""
    right = right if isinstance(right, Rounded) else rounded(right)
    product = empty(len(left), right.columns)
    if not right.depth:
        return product.zero_()
    _multiply(product, left, right, adds=False)
    return product


def add_matmul(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Add `left @ right` to `total`, which must be contiguous."""
    _multiply(total, left, rounded(right), adds=True)


def _multiply(result: Tensor, left: Tensor, right: Rounded, *, adds: bool) -> None:
    check_shape(left, (len(left), right.depth))
    check_shape(result, (len(left), right.columns))
    call("int16_product", address(result), _LinesStruct.of(left), right.panels, right.columns, adds)


class _LinesStruct(ctypes.Structure):
    """The struct `Lines` of kernels.h."""

    _fields_ = [
        ("data", ctypes.c_void_p),
        *((name, ctypes.c_int64) for name in ("count", "depth", "stride", "step")),
    ]
    keeps_alive: Tensor

    @classmethod
    def of(cls, rows: Tensor) -> Any:
        """Return a pointer to the description of a matrix's rows, which are read in place if they can be."""
        count, depth = rows.shape
        if not rows.is_contiguous() and rows.T.is_contiguous():
            return ctypes.byref(cls(address(rows.T), count, depth, 1, count))
        contiguous = rows.contiguous()
        lines = cls(address(contiguous), count, depth, depth, 1)
        lines.keeps_alive = contiguous  # which may be a copy
        return ctypes.byref(lines)
