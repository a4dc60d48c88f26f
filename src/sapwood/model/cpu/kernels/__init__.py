"""Our own kernels for float32 on a CPU, as functions of tensors, outside autograd.

They are batch-invariant: a token's result is the same to the last bit in any pass. So the learner can take
over what the sampler has computed, and a run still repeats exactly, however its requests were batched.
"""

import ctypes
import functools
import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sapwood.model.cpu.heap import empty
from sapwood.model.cpu.kernels.library import library

_NORM_PARTS = 32  # into which the rows are cut, to sum the gradient of a norm's weight
_NO_WINDOW = 1 << 30
# Each kernel takes pointers (p), whole numbers (n) and real ones (x), and last the number of threads.
_SIGNATURES = {
    "linear": "pppnnn",
    "rms_norm": "pppxnn",
    "rms_norm_backward": "pppppxnnn",
    "rotate": "ppppnnn",
    "silu_gate": "pppnn",
    "silu_gate_backward": "pppppnn",
    "softmax_summary": "ppnn",
    "attention": "ppp",
    "attention_backward": "pppppppnn",
    "decoder_layer": "ppppppp",
    "int16_round": "pp",
    "int16_product": "pppnn",
    "adam": "pppppn",
    "sums_of_squares": "ppnn",
    "gather": "pppnnnn",
}


def are_available() -> bool:
    return library() is not None


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """Return `x @ weight.T`, for matrices."""
    outputs, inputs = weight.shape
    tokens = x.shape[0]
    check_shape(x, (tokens, inputs))
    y = empty(tokens, outputs)
    if tokens:
        call("linear", y, x, weight, tokens, inputs, outputs)
    return y


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    check_shape(weight, x.shape[-1:])
    y = empty(*x.shape)
    call("rms_norm", y, x, weight, epsilon, *_rows_and_width(x))
    return y


def rms_norm_backward(gradient: Tensor, x: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """Return the gradients of `x` and of `weight`."""
    x_gradient = empty(*x.shape)
    by_part = x.new_zeros(_NORM_PARTS, len(weight))
    sizes = (*_rows_and_width(x), _NORM_PARTS)
    call("rms_norm_backward", x_gradient, by_part, gradient, x, weight, epsilon, *sizes)
    return x_gradient, by_part.sum(0)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply the rotary embedding to [rows, heads, head_dim]. `cos` and `sin` are [1, rows, head_dim]."""
    rows, _, head_dim = x.shape
    check_shape(cos, (1, rows, head_dim))
    y = empty(*x.shape)
    call("rotate", y, x, cos, sin, *x.shape)
    return y


def silu_gate(gate: Tensor, up: Tensor) -> Tensor:
    """Return `silu(gate) * up`."""
    check_shape(up, gate.shape)
    y = empty(*gate.shape)
    call("silu_gate", y, gate, up, *_rows_and_width(gate))
    return y


def silu_gate_backward(gradient: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    gate_gradient = empty(*gate.shape)
    up_gradient = empty(*up.shape)
    call("silu_gate_backward", gate_gradient, up_gradient, gradient, gate, up, *_rows_and_width(gate))
    return gate_gradient, up_gradient


def softmax_summary(logits: Tensor) -> Tensor:
    """Return each row's log-sum-exp and the entropy of its softmax: [rows, 2]."""
    summary = empty(len(logits), 2)
    call("softmax_summary", summary, logits, *_rows_and_width(logits))
    return summary


def gather(table: NDArray[Any], rows: NDArray[np.int32]) -> Tensor:
    """Return `table[rows]` in float32. Each row is contiguous, in float32 or float16."""
    y = empty(len(rows), *table.shape[1:])
    if len(rows):
        sizes = (len(rows), table.strides[0], table[rows.max()].size)  # which also checks the rows
        call("gather", y, table.ctypes.data, rows.ctypes.data, *sizes, table.dtype == np.float16)
    return y


@dataclass(frozen=True)
class Queries:
    """What each query of an attention sees: a root path, down to its own depth and within the window."""

    paths: NDArray[np.uintp]  # the address of an int32 array of nodes, which the caller keeps alive
    depths: NDArray[np.int32]
    window: int | None
    scale: float


def attention(queries: Queries, query: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Return the output, [rows, heads, head_dim], and each softmax's log-sum-exp, [rows, heads].

    `keys` and `values` are [nodes, kv_heads, head_dim]. All three must be contiguous, but for that in those
    two, each head's rows may lie together.
    """
    output = empty(*query.shape)
    log_sums = empty(*query.shape[:2])
    call("attention", ctypes.byref(AttentionStruct.of(queries, query, keys, values)), output, log_sums)
    return output, log_sums


def attention_backward(
    queries: Queries, inputs: tuple[Tensor, Tensor, Tensor], outputs: tuple[Tensor, Tensor], gradient: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of the query, the keys and the values, given those and what `attention` gave."""
    query, keys, _ = inputs
    nodes, kv_heads, _ = keys.shape
    # Each part of the rows adds to a copy of its own, and there are enough to give every thread two.
    parts = math.ceil(2 * torch.get_num_threads() / kv_heads)
    query_gradient = empty(*query.shape)
    by_part = keys.new_zeros(2, parts, keys.numel())
    gradients = (query_gradient, *by_part)
    problem = ctypes.byref(AttentionStruct.of(queries, *inputs))
    call("attention_backward", problem, *outputs, gradient, *gradients, parts, nodes)
    key_gradient, value_gradient = (part.sum(0).as_strided(keys.shape, keys.stride()) for part in by_part)
    return query_gradient, key_gradient, value_gradient


class AttentionStruct(ctypes.Structure):
    """The struct `Attention` of kernels.h."""

    _fields_ = [
        *((name, ctypes.c_void_p) for name in ("query", "keys", "values", "paths", "depths")),
        *((name, ctypes.c_int64) for name in ("rows", "heads", "kv_heads", "head_dim")),
        *((name, ctypes.c_int64) for name in ("node_stride", "head_stride", "window")),
        ("scale", ctypes.c_double),
    ]

    @classmethod
    def of(cls, queries: Queries, query: Tensor, keys: Tensor, values: Tensor) -> Self:
        _, heads, head_dim = query.shape
        nodes, kv_heads, _ = keys.shape
        check_shape(query, (len(queries.depths), heads // kv_heads * kv_heads, head_dim))
        check_shape(keys, (nodes, kv_heads, head_dim))
        check_shape(values, keys.shape)
        strides = (kv_heads * head_dim, head_dim)
        if not keys.is_contiguous():
            keys = keys.transpose(0, 1)
            values = values.transpose(0, 1)
            strides = (head_dim, nodes * head_dim)
        tensors = map(address, (query, keys, values))
        tables = (queries.paths.ctypes.data, queries.depths.ctypes.data)
        sizes = (len(query), heads, kv_heads, head_dim)
        return cls(*tensors, *tables, *sizes, *strides, queries.window or _NO_WINDOW, queries.scale)


def call(name: str, *arguments: Any) -> None:
    """Call a kernel. Its outputs must be contiguous, and an input that is not is copied."""
    copies = [value.contiguous() if isinstance(value, Tensor) else value for value in arguments]
    values = [address(value) if isinstance(value, Tensor) else value for value in copies]
    if _kernel(name)(*values, torch.get_num_threads()):
        raise MemoryError(f"the kernel {name} is out of memory")


@functools.cache
def _kernel(name: str) -> Any:
    kernel = getattr(library(), name)
    types = {"p": ctypes.c_void_p, "n": ctypes.c_int64, "x": ctypes.c_double}
    kernel.argtypes = [*map(types.get, _SIGNATURES[name]), ctypes.c_int]
    return kernel


# A kernel gets bare addresses, so a tensor of another kind or shape would corrupt memory.
def address(tensor: Tensor, dtype: torch.dtype = torch.float32) -> int:
    if not (tensor.dtype is dtype and tensor.is_cpu and tensor.is_contiguous()):
        raise TypeError(f"a kernel takes contiguous {dtype} on a CPU, not {tensor.dtype} on {tensor.device}")
    return tensor.data_ptr()


def check_shape(tensor: Tensor, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise TypeError(f"a kernel needs a shape of {tuple(shape)}, not {tuple(tensor.shape)}")


def _rows_and_width(tensor: Tensor) -> tuple[int, int]:
    width = tensor.shape[-1]
    return tensor.numel() // width, width
