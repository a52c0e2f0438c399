"""The memory that holds a window's blocks, and the places of their records in it."""

from __future__ import annotations

import contextlib
import mmap
from array import array
from typing import NamedTuple

import numpy as np

from readers.examples.ordered import PADDING
from readers.formats.blocks import Block, Frames, Spans
from readers.formats.shard import ShardFile
from readers.loading.records import WINDOW_BYTES


class WantedBlock(NamedTuple):
    """Some records of one block, by their ascending numbers in it. None stands for all."""

    shard: int
    file: ShardFile
    block: Block
    rows: np.ndarray | None


class WindowBuffer:
    """Memory for one window after another. Its pages cost nothing until they are written to."""

    def __init__(self) -> None:
        self._memory = _allocate(2 * WINDOW_BYTES)
        self.clear()

    def clear(self) -> None:
        self.size = 0
        self._bounds = array("q")
        # For each block: its place here, its framing, and how many of the bounds are its own.
        self._blocks: list[tuple[int, int, int, int]] = []

    def room(self, size: int) -> memoryview:
        """Return the memory where the next `size` bytes go, growing the buffer if need be."""
        if (needed := self.size + size + PADDING) > len(self._memory):
            used, self._memory = memoryview(self._memory)[: self.size], _allocate(2 * needed)
            self._memory[: self.size] = used
        return memoryview(self._memory)[self.size : self.size + size]

    def add(self, frames: Frames, is_in_place: bool) -> None:
        """Append a block's records, copying them unless they were read into `room`."""
        data, bounds, before, after = frames
        if not is_in_place:
            self.room(len(data))[:] = data
        self._bounds += bounds
        self._blocks.append((self.size, before, after, len(bounds)))
        self.size += len(data)

    def spans(self, order: np.ndarray) -> Spans:
        """Return where the added records lie. `order` picks them by their places."""
        place, before, after, counts = np.array(self._blocks, np.int64).reshape(-1, 4).T
        block = np.arange(len(counts)).repeat(counts - 1)[order]
        bounds, first = np.array(self._bounds, np.int64), order + block
        starts = bounds[first] + (place + before)[block]
        return Spans(self._memory, starts, bounds[first + 1] + (place - after)[block])


def _allocate(size: int) -> mmap.mmap:
    # Unlike a bytearray's or an array's, the slices of a map are bytes: one copy makes a value.
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):  # Only Linux has them, and not always.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory
