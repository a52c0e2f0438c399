"""Loads windows of records that are mostly one `bytes` value, such as a JPEG, with one copy of it.

Only the records' seams go into the window's buffer. `readers.formats.seams` explains the two steps.
"""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from readers.formats import seams
from readers.formats.lookup import OpenShard
from readers.loading.columns import Columns, dicts, objects, split
from readers.loading.decoding import Decoder, Payloads, step_of
from readers.loading.records import LoadedWindow
from readers.loading.window_buffer import WantedBlock, WindowBuffer

# With smaller records, the reads of their seams cost more than the copy that they save.
_LEAST_RECORD_BYTES = 64 << 10
_PROBED_BLOCKS = 4


class _AddedBlock(NamedTuple):
    """A block in the buffer: its place, its count of records, and whether only seams are there."""

    wanted: WantedBlock
    place: int
    records: int
    is_outline: bool


def _can_read(wanted: WantedBlock) -> bool:
    """Return True if reading this block in two steps is possible, and pays."""
    _, file, block, rows = wanted
    return (
        block.size >= block.records * _LEAST_RECORD_BYTES
        and rows is None
        and block.crc is not None
        and file.is_plain_file
        and file.format == "recordio"
        and hasattr(os, "RWF_NOWAIT")  # Only Linux has it.
    )


class DirectLoader:
    """Loads one window after another.

    Args:
        open_shard: Opens a shard by its number.
        load: Adds a block to `buffer` in the usual way.
    """

    def __init__(
        self,
        decoder: Decoder,
        buffer: WindowBuffer,
        open_shard: Callable[[int], OpenShard],
        load: Callable[[WantedBlock], None],
    ) -> None:
        self._decoder, self._buffer = decoder, buffer
        self._open_shard, self._load = open_shard, load
        # Each window's values replace the last one's a few at a time, and so reuse their memory.
        self._values: list[bytes] = []

    def suits(self, blocks: Sequence[WantedBlock]) -> bool:
        """Return True if a window has large records, and seems to be in the page cache."""
        probed = list(itertools.islice(filter(_can_read, blocks), _PROBED_BLOCKS))
        return bool(probed) and all(
            seams.is_cached(self._open_shard(one.shard).descriptor, one.block) for one in probed
        )

    def window(self, blocks: Sequence[WantedBlock], order: np.ndarray) -> LoadedWindow | None:
        """Load a window, or return None if its records have another layout or fail a checksum."""
        self._buffer.clear()
        added = list(map(self._add, blocks))
        counts = [one.records for one in added]
        spans = self._buffer.spans(np.arange(sum(counts)))
        if (payloads := self._decoder.payloads(spans)) is None:
            return None
        places = np.repeat([one.place for one in added], counts)
        starts, ends = (payloads.starts - places).tolist(), (payloads.ends - places).tolist()
        ranges, memory, at = list(zip(starts, ends, strict=True)), memoryview(spans.data), 0
        for (shard, _, block, _), place, count, is_outline in added:
            own = slice(at, at := at + count)
            if is_outline:
                descriptor, room = self._open_shard(shard).descriptor, memory[place:][: block.size]
                values = seams.read_payloads(descriptor, block, room, ranges[own])
            else:
                values = [spans.data[place + start : place + end] for start, end in ranges[own]]
            if values is None:
                return None
            self._values[own] = values
        del self._values[at:]
        return _window_of(self._values, payloads, order, step_of(spans))

    def _add(self, wanted: WantedBlock) -> _AddedBlock:
        buffer, block, frames = self._buffer, wanted.block, None
        place = buffer.size
        if _can_read(wanted):
            descriptor = self._open_shard(wanted.shard).descriptor
            frames = seams.read_seams(descriptor, block, buffer.room(block.size))
        if frames:
            buffer.add(frames, is_in_place=True)
        else:
            self._load(wanted)
        records = block.records if wanted.rows is None else len(wanted.rows)
        return _AddedBlock(wanted, place, records, frames is not None)


def _window_of(
    values: list[bytes], payloads: Payloads, order: np.ndarray, step: int
) -> LoadedWindow:
    name, others, places = payloads.name, payloads.others(order), order.tolist()

    def rows() -> Iterator[Any]:
        own = map(values.__getitem__, places)
        if name is None:
            return own
        return dicts({n: own if n == name else split(c) for n, c in others.items()}, len(places))

    def columns(part: slice) -> Columns:
        own = objects([values[place] for place in places[part]])
        if name is None:
            return own
        return {n: own if n == name else column[part] for n, column in others.items()}

    return LoadedWindow(len(places), step, rows, columns)
