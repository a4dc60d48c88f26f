"""The steps that the attention kernels share: FlashAttention's, on tiles of queries and keys.

Every tensor of heads is contiguous, [rows, heads, width], and its width is a power of two. Logits are in
units of log 2, in which a GPU's exponential works.
"""

import math

import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

LOG2_E = tl.constexpr(math.log2(math.e))
NO_PEAK = tl.constexpr(-1e30)  # finite, so that a query which has seen no key yet gives no NaN
MIN_SIDE = 16  # of the matrices that Triton multiplies


def in_one_width(*tensors: Tensor) -> list[Tensor]:
    """Pad the heads with zeros to one power of two. Most models need none."""
    width = max(MIN_SIDE, triton.next_power_of_2(max(x.shape[2] for x in tensors)))
    return [(x if x.shape[2] == width else pad(x, (0, width - x.shape[2]))).contiguous() for x in tensors]


def tile_side(heads: Tensor) -> int:
    """Return how many rows a tile has: as many as fit the shared memory of a consumer's card."""
    row_bytes = heads.shape[2] * heads.element_size()
    return max(MIN_SIDE, min(64, 16384 // row_bytes))


@triton.jit
def places(rows: tl.tensor, head: tl.tensor, heads: tl.constexpr, width: tl.constexpr) -> tl.tensor:
    """Return where one head of each row lies: [rows, width]."""
    return (rows.to(tl.int64) * heads + head)[:, None] * width + tl.arange(0, width)[None, :]


@triton.jit
def multiply(left: tl.tensor, right: tl.tensor, total: tl.tensor) -> tl.tensor:
    # By default float32 would be rounded to ten bits.
    return tl.dot(left.to(right.dtype), right, total, input_precision="ieee")


@triton.jit
def logits_of(left: tl.tensor, right: tl.tensor, scale: tl.tensor, cap: tl.constexpr) -> tl.tensor:
    products = multiply(left, tl.trans(right), None)
    if cap is None:
        logits = products * (scale * LOG2_E)
    else:
        tanh = 2 * tl.sigmoid(products * (2 * scale / cap)) - 1
        logits = tanh * (cap * LOG2_E)
    return logits


@triton.jit
def is_in_reach(distance: tl.tensor, window: tl.constexpr) -> tl.tensor:
    """Say whether a query sees the node that lies so far before it on its path."""
    in_reach = distance >= 0
    if window is not None:
        in_reach &= distance < window
    return in_reach


@triton.jit
def add_keys(
    logits: tl.tensor, values: tl.tensor, peak: tl.tensor, mass: tl.tensor, total: tl.tensor
) -> tl.tensor:
    """Add a tile to each query's largest logit, its sum of weights, and its weighted sum of values."""
    new_peak = tl.maximum(peak, tl.max(logits, 1))
    weights = tl.exp2(logits - new_peak[:, None])
    decay = tl.exp2(peak - new_peak)
    mass = mass * decay + tl.sum(weights, 1)
    total = multiply(weights, values, total * decay[:, None])
    return new_peak, mass, total
