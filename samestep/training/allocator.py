"""The C library's allocator, which decides a good part of a step's time and memory on a CPU."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4


def tune_allocator(*, gathers_weights: bool) -> None:
    """Keep freed memory, so that each step need not page the same tensors in anew.

    Weights that are gathered and freed would riddle such a heap, so there large blocks go back at once.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    mallopt = ctypes.CDLL(None).mallopt
    if gathers_weights:
        mallopt(_M_MMAP_THRESHOLD, 1 << 20)
    else:
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)  # never
