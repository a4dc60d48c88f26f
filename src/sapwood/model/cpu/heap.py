"""Keeps freed memory in the process.

glibc hands large freed blocks back to the kernel, and every pass would fault them in again.
"""

import ctypes
import functools
import math
import mmap
import platform

import numpy as np
import psutil
import torch

# The numbers of two options of glibc's `mallopt`.
_TRIM_THRESHOLD = -1
_MMAP_MAX = -4
_CACHE_LINE = 64  # in bytes


def empty(*shape: int) -> torch.Tensor:
    """Return a float32 tensor whose memory, once freed, can hold the next one of its size.

    Torch has glibc align its tensors, which takes a little more room than a freed one leaves, so holes
    would pile up.
    """
    size = math.prod(shape) * torch.float32.itemsize
    memory = np.empty(size + _CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % _CACHE_LINE
    return torch.from_numpy(np.ndarray(shape, np.float32, memory, start))


@functools.cache
def keep_freed_memory() -> None:
    """Serve every allocation of this process from one heap that never shrinks, in huge pages."""
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_TRIM_THRESHOLD, -1)  # never shrink the heap
    libc.mallopt(_MMAP_MAX, 0)  # and put large blocks on it too

    # Grow the heap once, to ask for huge pages for it. That takes addresses only: a page takes memory when
    # it is written to.
    size = psutil.virtual_memory().total // 2
    libc.malloc.restype = ctypes.c_void_p
    start = libc.malloc(ctypes.c_size_t(size))
    if start:
        page = ctypes.c_void_p(start - start % mmap.PAGESIZE)
        libc.madvise(page, ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(start))
