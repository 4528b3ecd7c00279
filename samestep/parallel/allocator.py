"""The C library's allocator, which decides a good part of a step's time and memory on a CPU."""

import ctypes
import platform
from typing import Any

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4


def return_freed_memory() -> None:
    """Slower, but without the holes that tensors leave in a heap as they come and go."""
    if glibc := _glibc():
        glibc.mallopt(_M_MMAP_MAX, 1 << 16)
        glibc.mallopt(_M_MMAP_THRESHOLD, 1 << 20)
        glibc.malloc_trim(0)


def keep_freed_memory() -> None:
    """So that each step need not page the same tensors in anew."""
    if glibc := _glibc():
        glibc.mallopt(_M_MMAP_MAX, 0)
        glibc.mallopt(_M_TRIM_THRESHOLD, -1)  # never


def _glibc() -> Any:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
