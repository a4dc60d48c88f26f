"""Matrix products through the faster of torch's two libraries.

torch multiplies with MKL, which is slow on a few rows, and on any number on AMD. oneDNN is neither. The
choice follows from the processor and never from a timing, so that a run repeats exactly.
"""

import platform

import torch
from torch import Tensor

HAS_ONEDNN = platform.machine().lower() in ("x86_64", "amd64") and torch.backends.mkldnn.is_available()
PROCESSOR = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
PREFERS_ONEDNN = HAS_ONEDNN and "AMD" in PROCESSOR.get("cpu_name", "")
_TYPICAL_ROWS = 64


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, for matrices, outside autograd."""
    if not (PREFERS_ONEDNN and left.is_cpu and left.dtype == right.dtype == torch.float32):
        return left @ right
    return _onednn(left if left.is_contiguous() else _transposed(left.T), right.T)


def pack(weight: Tensor) -> Tensor:
    """A copy of a layer's weights in the order that the kernel reads them, for `packed_product`."""
    return torch.ops.mkldnn._reorder_linear_weight(weight.detach(), _TYPICAL_ROWS)


def packed_product(rows: Tensor, packed: Tensor) -> Tensor:
    return _onednn(rows, packed)


def _onednn(rows: Tensor, weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(rows, weight, None, "none", [], "")


def _transposed(matrix: Tensor) -> Tensor:
    # Shuffling the channels of one pixel is torch's only vectorised transpose, and three times as fast.
    pixel = matrix.reshape(1, 1, 1, -1).permute(0, 3, 1, 2)
    return torch.native_channel_shuffle(pixel, len(matrix)).view(matrix.shape[::-1])
