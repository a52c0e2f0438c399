"""Tells glibc to keep the memory that a loop frees and asks for again."""

from __future__ import annotations

import ctypes
import functools
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@functools.cache
def keep_freed_memory() -> None:
    """Raise malloc's thresholds for this process, unless DATAPREP_KEEP_FREED_MEMORY is 0.

    With low ones, each block or tensor gets its pages from the kernel anew, which doubles the CPU
    time of converting or training. They start low, and TensorFlow lowers them for good when a
    process first runs a Python generator. These values are the most that glibc would choose itself.
    """
    if os.environ.get("DATAPREP_KEEP_FREED_MEMORY") != "0" and platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 64 << 20)
