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


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right`, for matrices, outside autograd."""
    if not (PREFERS_ONEDNN and left.is_cpu and left.dtype == right.dtype == torch.float32):
        return left @ right
    if not left.is_contiguous():
        left = _transposed(left.T)  # a contiguous copy
    return _onednn(left, right.T)


def pack_weight(weight: Tensor) -> Tensor:
    """Copy a layer's weights into the order that the kernel reads them, for `packed_matmul`."""
    return torch.ops.mkldnn._reorder_linear_weight(weight.detach(), _TYPICAL_ROWS)


def packed_matmul(rows: Tensor, packed: Tensor) -> Tensor:
    return _onednn(rows, packed)


def _onednn(rows: Tensor, weight: Tensor) -> Tensor:
    """Return `rows @ weight.T`, with no bias and no activation."""
    return torch.ops.mkldnn._linear_pointwise(rows, weight, None, "none", [], "")


def _transposed(matrix: Tensor) -> Tensor:
    # Shuffling the channels of one pixel is torch's only vectorised transpose, and three times as fast.
    pixel = matrix.reshape(1, 1, 1, -1).permute(0, 3, 1, 2)
    return torch.native_channel_shuffle(pixel, len(matrix)).view(matrix.shape[::-1])
