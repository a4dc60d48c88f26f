"""Keeps freed memory in the process.

glibc hands large freed blocks back to the kernel, and every pass would fault them in again.
"""

import ctypes
import functools
import mmap
import platform

import psutil

# The numbers of two options of glibc's `mallopt`.
_TRIM_THRESHOLD = -1
_MMAP_MAX = -4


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
