"""Writes the protobuf wire format for all rows of a batch at once.

A record is a run of segments, such as a feature's header and then its values. A segment has some
bytes for each row. Short ones are kept in cells of one width, which numpy copies whole: the next
segment overwrites what a cell had beyond its size. Long ones are Arrow arrays, which Arrow joins.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dataprep.encoding.values import Values
from readers.arrow.buffers import binary_array, bytes_of, gather, offsets_from, padded, windows
from readers.examples.errors import RowError
from readers.examples.framing import entry_start
from readers.examples.record import FIRST, MAX_VARINT_BYTES

_MAX_RECORD_BYTES = 2**31 - 1
_MAX_CELL_BYTES = 64
_MAX_TABULATED_SIZE = 1024
# Rows are laid out so many bytes at a time: beyond the processor's cache it takes twice as long.
_TILE_BYTES = 1 << 20
_MIN_TILE_ROWS = 512
_NUMBERS_AT_ONCE = 1 << 14
_CONTINUATION_BITS = np.array(
    [
        int.from_bytes(b"\x80" * min(max(n - 1, 0), 8), "little")
        for n in range(MAX_VARINT_BYTES + 1)
    ],
    np.uint64,
)


class Cells(NamedTuple):
    """For each row a fixed-width item, of which the first `sizes` bytes count."""

    items: np.ndarray
    sizes: np.ndarray


Segment: TypeAlias = Cells | pa.Array


def feature_segments(
    name: str, values: Values, offsets: np.ndarray | None, present: np.ndarray | None
) -> list[Segment]:
    """The map entries of one feature. `offsets` and `present` are as in a `Leaf`."""
    payload, sizes = _single(values, present) if offsets is None else _listed(values, offsets)
    frame = _Frame(name, values.kind, offsets is None)
    largest = int(sizes.max(initial=0))
    room = payload.items.itemsize if isinstance(payload, Cells) else 0
    if largest < _MAX_TABULATED_SIZE:
        table, picks = _header_table(frame, 1 << largest.bit_length(), room), sizes
    else:
        distinct, picks = np.unique(sizes, return_inverse=True)
        table = frame.headers(distinct.tolist(), room)
    picks = picks.astype(np.int64, copy=False)
    headers = Cells(table.cells.items.take(picks), table.cells.sizes.take(picks))
    if present is not None:
        np.multiply(headers.sizes, present, out=headers.sizes)
    if payload is None:
        return [headers]
    if not isinstance(payload, Cells) or table.length is None:
        return [headers, payload]
    items = headers.items
    lines = items.view(np.uint8).reshape(-1, items.itemsize)
    lines[:, table.length : table.length + room].view(payload.items.dtype)[:, 0] = payload.items
    return [headers]


def examples(entries: list[Segment], rows: int) -> pa.ChunkedArray:
    """One serialized Example for each row."""
    sizes = np.zeros(rows, np.int64)
    for segment in entries:
        sizes += segment.sizes if isinstance(segment, Cells) else np.diff(bytes_of(segment)[1])
    if sizes.max(initial=0) > _MAX_RECORD_BYTES - 6:
        raise RowError(
            f"A row takes {sizes.max():,} bytes, and protobuf can't parse a record over 2 GiB. "
            "Divide it into several records in a hook.",
            int(sizes.argmax()),
        )
    return _join([*_field_starts(sizes), *entries])


def _single(values: Values, present: np.ndarray | None) -> tuple[Segment | None, np.ndarray]:
    """The payload of rows that hold one value, and its sizes."""
    if values.kind is None:
        return None, np.zeros(0 if present is None else len(present), np.int64)
    if values.offsets is not None:
        offsets, data = values.offsets, values.data
        if present is not None and ((offsets[1:] != offsets[:-1]) & ~present).any():
            sizes = np.diff(offsets) * present
            data, offsets = bytes_of(gather(data, offsets[:-1], offsets[:-1] + sizes))
        return _ranges(data, offsets)
    if values.kind == "int64":
        items, sizes = _varints(values.data)
    else:
        items, sizes = values.data, np.full(len(values.data), 4)
    if present is not None:
        sizes = sizes * present
    return Cells(items, sizes), sizes


def _listed(values: Values, offsets: np.ndarray) -> tuple[Segment | None, np.ndarray]:
    """The payload of rows that hold a list, and its sizes."""
    if values.kind is None:
        return None, np.zeros(len(offsets) - 1, np.int64)
    if values.kind == "float":
        return _ranges(values.data.view(np.uint8), offsets * 4)
    if values.offsets is not None:
        items, sizes = _ranges(values.data, values.offsets)
        fields = _join([*_field_starts(sizes), *([] if items is None else [items])])
        data, bounds = bytes_of(fields.combine_chunks())
    elif values.data.view(np.uint64).max(initial=0) < 0x80:
        return _ranges(values.data.astype(np.uint8), offsets)
    else:
        data, bounds = _packed_varints(values.data)
    return _ranges(data, bounds.take(offsets))


def _ranges(data: np.ndarray, offsets: np.ndarray) -> tuple[Segment | None, np.ndarray]:
    sizes = offsets[1:] - offsets[:-1]
    width = int(sizes.max(initial=0))
    if width == 0:
        return None, sizes
    if width > _MAX_CELL_BYTES:
        return binary_array(data, offsets), sizes
    if width * len(sizes) == len(data):
        return Cells(data.view(f"V{width}"), sizes), sizes
    width = _round_up(width, 8)
    return Cells(windows(padded(data, width), f"V{width}")[offsets[:-1]], sizes), sizes


def _varints(numbers: np.ndarray) -> Cells:
    numbers = numbers.view(np.uint64)
    longest = max(-(-int(numbers.max(initial=0)).bit_length() // 7), 1)
    sizes = np.ones(len(numbers), np.uint8)
    if longest == 1:
        return Cells(numbers.astype(np.uint8), sizes)
    for size in range(1, longest):
        sizes += (numbers >= 1 << 7 * size).view(np.uint8)
    # Open a gap for each continuation bit: between halves, then quarters, then bytes.
    low = numbers
    if longest > 4:
        low = low & 0x000000000FFFFFFF | (low & 0x00FFFFFFF0000000) << 4
    if longest > 2:
        low = low & 0x00003FFF00003FFF | (low & 0x0FFFC0000FFFC000) << 2
    low = low + (low & 0x3F803F803F803F80) | _CONTINUATION_BITS.take(sizes)
    if longest <= 8:
        return Cells(low, sizes)
    both = np.stack([low, numbers >> 56 | numbers >> 63 << 8], axis=1)
    return Cells(both.view("V16").ravel(), sizes)


def _packed_varints(numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The varints one after another, and their offsets."""
    parts, all_sizes = [], []
    for first in range(0, len(numbers), _NUMBERS_AT_ONCE):
        items, sizes = _varints(numbers[first : first + _NUMBERS_AT_ONCE])
        offsets = offsets_from(sizes)
        packed = np.empty(offsets[-1] + MAX_VARINT_BYTES, np.uint8)
        # Last bytes first: what a short varint spills over the next ones is then overwritten.
        for place in reversed(range(sizes.max())):
            packed[place:][offsets[:-1]] = items.view(np.uint8)[place :: items.itemsize]
        parts.append(packed[: offsets[-1]])
        all_sizes.append(sizes)
    return np.concatenate(parts), offsets_from(np.concatenate(all_sizes))


def _field_starts(sizes: np.ndarray) -> list[Segment]:
    """The tag and length of a first field that holds `sizes` bytes."""
    tags = Cells(np.full(len(sizes), FIRST, np.uint8), np.ones(len(sizes), np.uint8))
    return [tags, _varints(sizes)]


class _Headers(NamedTuple):
    """Where all headers before a short payload have one `length`, the payload has the same place
    in every cell. The cells' sizes then count it, and the caller copies it in."""

    cells: Cells
    length: int | None


class _Frame(NamedTuple):
    """All that a feature's header depends on, apart from the size of its payload."""

    name: str
    kind: str | None
    single: bool

    def headers(self, sizes: Sequence[int], room: int) -> _Headers:
        """A cell for each size, with `room` for a short payload."""
        name, kind, single = self
        headers = [
            entry_start(name, kind, size, bool(kind and (single or (size and kind != "bytes"))))
            for size in sizes
        ]
        lengths = np.array([len(header) for header in headers])
        width = _round_up(int(lengths.max()) + room, 16)
        items = np.array(headers, f"S{width}").view(f"V{width}")
        distinct = set(lengths[np.array(sizes) > 0].tolist())
        if room and len(distinct) == 1:
            return _Headers(Cells(items, lengths + sizes), distinct.pop())
        return _Headers(Cells(items, lengths), None)


@functools.lru_cache(maxsize=4096)
def _header_table(frame: _Frame, limit: int, room: int) -> _Headers:
    return frame.headers(range(limit), room)


def _round_up(width: int, unit: int) -> int:
    """numpy has faster loops for items of round sizes."""
    return -(-width // unit) * unit


def _join(segments: Sequence[Segment]) -> pa.ChunkedArray:
    parts: list[pa.Array] = []
    for short, group in itertools.groupby(segments, lambda segment: isinstance(segment, Cells)):
        run = list(group)
        parts += [_lay_out(run)] if short else run
    if len(parts) == 1:
        return parts[0]
    nothing = binary_array(np.empty(0, np.uint8), np.zeros(2, np.int64))[0]
    return pc.binary_join_element_wise(*parts, nothing)


def _lay_out(segments: Sequence[Cells]) -> pa.ChunkedArray:
    """Join cells row by row, in lines that have room for all of them at full width."""
    rows, width = len(segments[0].items), sum(segment.items.itemsize for segment in segments)
    step = max(min(max(_TILE_BYTES // width, _MIN_TILE_ROWS), rows), 1)
    lines = np.frombuffer(pa.allocate_buffer(step * width), np.uint8)
    targets = {dtype: windows(lines, dtype) for dtype in {cells.items.dtype for cells in segments}}
    tiles = []
    for first in range(0, max(rows, 1), step):
        tile = slice(first, min(first + step, rows))
        starts = np.arange(tile.stop - first) * width
        ends = starts.copy()
        for items, sizes in segments:
            targets[items.dtype][ends] = items[tile]
            ends += sizes[tile]
        tiles.append(gather(lines, starts, ends))
    return pa.chunked_array(tiles)
