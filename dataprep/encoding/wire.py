"""Writes the protobuf wire format for all the rows of a batch at once.

A record is a sequence of *segments*, such as a feature's header and then its *payload*, the encoded
values. Each segment has some bytes for every row, in one of two forms:

- Short segments are `Cells` of one width. numpy copies each cell whole, and the next segment
  overwrites the unused end.
- Long segments are Arrow binary arrays, which Arrow joins.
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
    """A short segment: one fixed-width item for each row, whose first `sizes` bytes are used."""

    items: np.ndarray
    sizes: np.ndarray


Segment: TypeAlias = Cells | pa.Array


def feature_segments(
    name: str, values: Values, offsets: np.ndarray | None, present: np.ndarray | None
) -> list[Segment]:
    """Return the segments of one feature's map entry. `Leaf` explains `offsets` and `present`."""
    payload, sizes = (
        _scalar_payload(values, present) if offsets is None else _list_payload(values, offsets)
    )
    frame = _HeaderKey(name, values.kind, offsets is None)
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
    """Join the segments of all the features into one serialized Example for each row."""
    sizes = np.zeros(rows, np.int64)
    for segment in entries:
        sizes += segment.sizes if isinstance(segment, Cells) else np.diff(bytes_of(segment)[1])
    if sizes.max(initial=0) > _MAX_RECORD_BYTES - 6:
        raise RowError(
            f"A row takes {sizes.max():,} bytes, and protobuf can't parse a record over 2 GiB. "
            "Divide it into several records in a hook.",
            int(sizes.argmax()),
        )
    return _join_segments([*_field_starts(sizes), *entries])


def _scalar_payload(
    values: Values, present: np.ndarray | None
) -> tuple[Segment | None, np.ndarray]:
    """Return the payload of a feature with one value in each row, and its size in each row."""
    if values.kind is None:
        return None, np.zeros(0 if present is None else len(present), np.int64)
    if values.offsets is not None:
        offsets, data = values.offsets, values.data
        if present is not None and ((offsets[1:] != offsets[:-1]) & ~present).any():
            sizes = np.diff(offsets) * present
            data, offsets = bytes_of(gather(data, offsets[:-1], offsets[:-1] + sizes))
        return _cut_segment(data, offsets)
    if values.kind == "int64":
        items, sizes = _varint_cells(values.data)
    else:
        items, sizes = values.data, np.full(len(values.data), 4)
    if present is not None:
        sizes = sizes * present
    return Cells(items, sizes), sizes


def _list_payload(values: Values, offsets: np.ndarray) -> tuple[Segment | None, np.ndarray]:
    """Return the payload of a feature with a list in each row, and its size in each row."""
    if values.kind is None:
        return None, np.zeros(len(offsets) - 1, np.int64)
    if values.kind == "float":
        return _cut_segment(values.data.view(np.uint8), offsets * 4)
    if values.offsets is not None:
        items, sizes = _cut_segment(values.data, values.offsets)
        fields = _join_segments([*_field_starts(sizes), *([] if items is None else [items])])
        data, bounds = bytes_of(fields.combine_chunks())
    elif values.data.view(np.uint64).max(initial=0) < 0x80:
        return _cut_segment(values.data.astype(np.uint8), offsets)
    else:
        data, bounds = _packed_varints(values.data)
    return _cut_segment(data, bounds.take(offsets))


def _cut_segment(data: np.ndarray, offsets: np.ndarray) -> tuple[Segment | None, np.ndarray]:
    """Cut `data` at `offsets` into a segment, or None if it is empty, and return the sizes too."""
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


def _varint_cells(numbers: np.ndarray) -> Cells:
    """Encode each int64 as a varint in a cell of its own."""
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
    """Encode the numbers as consecutive varints. Return the bytes, and each varint's offset."""
    parts, all_sizes = [], []
    for first in range(0, len(numbers), _NUMBERS_AT_ONCE):
        items, sizes = _varint_cells(numbers[first : first + _NUMBERS_AT_ONCE])
        offsets = offsets_from(sizes)
        packed = np.empty(offsets[-1] + MAX_VARINT_BYTES, np.uint8)
        # Last bytes first: what a short varint spills over the next ones is then overwritten.
        for place in reversed(range(sizes.max())):
            packed[place:][offsets[:-1]] = items.view(np.uint8)[place :: items.itemsize]
        parts.append(packed[: offsets[-1]])
        all_sizes.append(sizes)
    return np.concatenate(parts), offsets_from(np.concatenate(all_sizes))


def _field_starts(sizes: np.ndarray) -> list[Segment]:
    """Return the segments of the tag and the length of a field 1 that holds `sizes` bytes."""
    tags = Cells(np.full(len(sizes), FIRST, np.uint8), np.ones(len(sizes), np.uint8))
    return [tags, _varint_cells(sizes)]


class _Headers(NamedTuple):
    """A feature's header for each of several payload sizes.

    Attributes:
        cells: One cell for each payload size.
        length: The length that all the headers share, or None. If it is set, a short payload starts
            at the same place in every cell. The caller then copies the payload into the cells,
            whose sizes already count it, and so saves a segment.
    """

    cells: Cells
    length: int | None


class _HeaderKey(NamedTuple):
    """All that a feature's header depends on, apart from the size of the payload.

    `single` is True if each row has one value, and False if it has a list.
    """

    name: str
    kind: str | None
    single: bool

    def headers(self, sizes: Sequence[int], room: int) -> _Headers:
        """Build the header for each payload size, with `room` spare bytes in each cell."""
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
def _header_table(frame: _HeaderKey, limit: int, room: int) -> _Headers:
    """Build the headers for all payload sizes below `limit`, so that a size is its own index."""
    return frame.headers(range(limit), room)


def _round_up(width: int, unit: int) -> int:
    """Round `width` up to a multiple of `unit`, because numpy copies such items faster."""
    return -(-width // unit) * unit


def _join_segments(segments: Sequence[Segment]) -> pa.ChunkedArray:
    """Concatenate the segments' bytes row by row."""
    parts: list[pa.Array] = []
    for short, group in itertools.groupby(segments, lambda segment: isinstance(segment, Cells)):
        run = list(group)
        parts += [_join_cells(run)] if short else run
    if len(parts) == 1:
        return parts[0]
    nothing = binary_array(np.empty(0, np.uint8), np.zeros(2, np.int64))[0]
    return pc.binary_join_element_wise(*parts, nothing)


def _join_cells(segments: Sequence[Cells]) -> pa.ChunkedArray:
    """Concatenate cells row by row: in their final place, unless a row is too short for that."""
    rows, widest = len(segments[0].items), max(cells.items.itemsize for cells in segments)
    sizes, head, head_sizes = np.zeros(rows, np.int64), 0, None
    for count, cells in enumerate(segments, 1):
        sizes += cells.sizes
        if rows and not head and sizes.min() >= widest:
            head, head_sizes = count, sizes.copy()
    if head_sizes is None or (sizes - head_sizes).min() < widest:
        return _join_with_gaps(segments)
    return _join_in_place(segments, offsets_from(sizes), head, widest)


def _join_in_place(
    segments: Sequence[Cells], offsets: np.ndarray, head: int, widest: int
) -> pa.ChunkedArray:
    """Write each row's cells at its offset, which spares a copy of all the bytes.

    The unused ends of a row's last cells run over the first `widest` bytes of the next row, so
    those are saved and put back. In every row, the first `head` segments must fill at least that
    many bytes, and so must the others.
    """
    rows, size = len(offsets) - 1, int(offsets[-1])
    data = np.frombuffer(pa.allocate_buffer(size + widest), np.uint8)
    targets = {dtype: windows(data, dtype) for dtype in {cells.items.dtype for cells in segments}}
    beginnings, step = windows(data, f"V{widest}"), max(_TILE_BYTES * rows // size, _MIN_TILE_ROWS)
    for first in range(0, rows, step):
        tile = slice(first, min(first + step, rows))
        data[offsets[first] : offsets[tile.stop]] = 0  # Scattered writes fill the cache slower.
        starts, ends = offsets[tile], offsets[tile].copy()
        for count, (items, sizes) in enumerate(segments, 1):
            targets[items.dtype][ends] = items[tile]
            ends += sizes[tile]
            if count == head:
                saved = beginnings[starts]
        beginnings[starts] = saved
    return pa.chunked_array([binary_array(data[:size], offsets)])


def _join_with_gaps(segments: Sequence[Cells]) -> pa.ChunkedArray:
    """Concatenate cells row by row, in a buffer with room for every cell at its full width."""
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
