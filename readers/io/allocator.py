"""Tells glibc to keep the memory that a loop frees and asks for again."""

from __future__ import annotations

import ctypes
import functools
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@functools.cache
def keep_freed_memory() -> None:
    """Sets the thresholds to the most that glibc itself would let them grow to.

    With low ones, each block or tensor gets its pages from the kernel anew, which doubles the CPU
    time of converting or training. They start low, and TensorFlow lowers them for good when a
    process first runs a Python generator.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 64 << 20)
