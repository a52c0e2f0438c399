"""A number that a worker keeps in memory shared with its parent, which outlives a segfault."""

from __future__ import annotations

import mmap
import os

SIZE = 8

_cell = memoryview(bytearray(SIZE)).cast("q")


def share_breadcrumb(descriptor: int) -> None:
    global _cell
    _cell = memoryview(mmap.mmap(descriptor, SIZE)).cast("q")


def leave_breadcrumb(place: int | None) -> None:
    """Say which input this process is on, or that it is on none."""
    _cell[0] = 0 if place is None else place + 1


def find_breadcrumb(descriptor: int) -> int | None:
    stored = memoryview(os.pread(descriptor, SIZE, 0)).cast("q")[0]
    return stored - 1 if stored else None
