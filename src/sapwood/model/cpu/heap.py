"""glibc hands large freed blocks back to the kernel, and every pass would fault them in again."""

import ctypes
import functools
import mmap
import platform

import psutil

_TRIM_THRESHOLD, _MMAP_MAX = -1, -4  # the numbers of glibc's options


@functools.cache
def keep_freed_memory() -> None:
    """Serve every allocation of this process from one heap that never shrinks, in huge pages."""
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_TRIM_THRESHOLD, -1)
    libc.mallopt(_MMAP_MAX, 0)
    # Addresses only: a page takes memory once it is written to.
    libc.malloc.restype, size = ctypes.c_void_p, psutil.virtual_memory().total // 2
    if start := libc.malloc(ctypes.c_size_t(size)):
        page = ctypes.c_void_p(start - start % mmap.PAGESIZE)
        libc.madvise(page, ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(start))
