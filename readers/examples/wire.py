"""The protobuf wire format, read in many messages at once.

Each step reads one field of every message that has one left. Whatever is rare or wrong goes to
`record.walk`, which also finishes the last few messages, where numpy's overhead would dominate.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np

from readers.arrow.buffers import offsets_from, padded, row_at, windows
from readers.examples.errors import MalformedExample, malformed
from readers.examples.record import (
    FIRST,
    FIXED32,
    FIXED64,
    MAX_VARINT_BYTES,
    SECOND,
    SIZED,
    VARINT,
    walk,
)

_FEW_MESSAGES = 24
_LENGTH_BYTES = 5
_LOW_BYTES = np.array([(1 << 8 * min(n, 8)) - 1 for n in range(MAX_VARINT_BYTES + 1)], np.uint64)


class Fields(NamedTuple):
    """Fields in the order of their bytes: each one's message, tag, and the range of its value."""

    owner: np.ndarray
    tag: np.ndarray
    start: np.ndarray
    end: np.ndarray

    def where(self, wanted: np.ndarray) -> Fields:
        """Keep the fields where `wanted` is true."""
        if wanted.all():
            return self
        picks = np.flatnonzero(wanted)
        return Fields(*(column.take(picks) for column in self))

    def tagged(self, tag: int) -> Fields:
        return self.where(self.tag == tag)


class Batch:
    """Records that lie one after another in `data`."""

    def __init__(self, data: np.ndarray, offsets: np.ndarray) -> None:
        self.data, self.offsets = data, offsets

    def fields(self, start: np.ndarray, end: np.ndarray) -> Fields:
        """Parse the fields of the messages in ascending ranges. `owner` indexes those ranges."""
        count = len(start)
        owner, at = np.arange(count), start
        steps: list[Fields] = []
        left_over = []
        while True:
            unfinished = at < end
            if not unfinished.all():
                picks = np.flatnonzero(unfinished)
                owner, at, end = owner.take(picks), at.take(picks), end.take(picks)
            if len(owner) < _FEW_MESSAGES:
                left_over.append((owner, at, end))
                break
            step, plain = self._step(owner, at, end)
            if not plain.all():
                left_over.append((owner[~plain], at[~plain], end[~plain]))
                step, end = step.where(plain), end[plain]
            steps.append(step)
            owner, at = step.owner, step.end
        walked = [self._walk(*messages) for messages in left_over if len(messages[0])]
        return _in_order(steps, walked, count)

    def keys_and_values(self, start: np.ndarray, end: np.ndarray) -> tuple[Fields, Fields]:
        """Parse map entries, and return their keys and their values."""
        if len(start) and (start < end).all():
            # Nearly always an entry is a key and then a value, and no fields need sorting.
            keys, plain = self._step(np.arange(len(start)), start, end)
            if (plain & (keys.tag == FIRST) & (keys.end < end)).all():
                values, plain = self._step(keys.owner, keys.end, end)
                if (plain & (values.tag == SECOND) & (values.end == end)).all():
                    return keys, values
        halves = self.fields(start, end)
        return halves.tagged(FIRST), halves.tagged(SECOND)

    def _step(
        self, owner: np.ndarray, at: np.ndarray, end: np.ndarray
    ) -> tuple[Fields, np.ndarray]:
        """Parse the next field of each message, and flag the fields that need no slower walk."""
        tag = self.data.take(at)
        size = self.data[1:].take(at, mode="clip") if len(self.data) > 1 else tag
        start = at + 2
        wire_type = tag & 0x87
        plain = wire_type == SIZED
        stop = start + size
        if size.max() >= 0x80:
            long = np.flatnonzero(size >= 0x80)
            start[long], stop[long] = self._long_lengths(at[long] + 1)
        if not plain.all():
            for fixed, width in ((FIXED32, 4), (FIXED64, 8)):
                stop = np.where(wire_type == fixed, at + 1 + width, stop)
            stop = np.where(wire_type == VARINT, start, stop)
            start = np.where(plain, start, at + 1)
            plain |= (wire_type == VARINT) | (wire_type == FIXED32) | (wire_type == FIXED64)
        plain &= stop <= end
        plain &= tag >= 8
        return Fields(owner, tag, start, stop), plain

    def _long_lengths(self, at: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Parse the lengths at `at`, and return where the content after each starts and ends.

        A varint that is too long to be a length gives a range outside the batch.
        """
        lengths = np.zeros(len(at), np.int64)
        going = np.ones(len(at), bool)
        for index in range(MAX_VARINT_BYTES):
            byte = self.data.take(at, mode="clip") * going
            lengths |= (byte & 0x7F).astype(np.int64) << 7 * min(index, _LENGTH_BYTES)
            at = at + going
            going = byte >= 0x80
            if not going.any():
                break
        at += going * len(self.data)
        return at, at + lengths

    def _walk(self, owner: np.ndarray, at: np.ndarray, end: np.ndarray) -> Fields:
        data = self.data.data
        found = []
        for start, stop in zip(at.tolist(), end.tolist(), strict=True):
            try:
                found.append(
                    np.fromiter(itertools.chain.from_iterable(walk(data, start, stop)), np.int64)
                )
            except MalformedExample as error:
                error.row = row_at(self.offsets, start)
                raise
        tags, starts, ends = np.concatenate(found).reshape(-1, 3).T
        return Fields(owner.repeat([len(numbers) // 3 for numbers in found]), tags, starts, ends)


def _in_order(steps: list[Fields], walked: list[Fields], count: int) -> Fields:
    """Merge fields that were found step by step into the order of their bytes."""
    parts = steps + walked
    if not parts:
        return Fields(*np.empty((4, 0), np.int64))
    if len(parts) == 1:
        return parts[0]
    counts = np.zeros(count, np.int64)
    for number, step in enumerate(steps):
        counts[step.owner] = number + 1
    for part in walked:
        np.add.at(counts, part.owner, 1)
    first = offsets_from(counts)
    places = [first.take(step.owner) + number for number, step in enumerate(steps)]
    for part in walked:
        # These are their messages' last fields, so count back from the next message's first.
        from_end = np.searchsorted(part.owner, part.owner, "right") - np.arange(len(part.owner))
        places.append(first.take(part.owner + 1) - from_end)
    tag, start, end = np.empty(first[-1], np.uint32), *np.empty((2, first[-1]), np.int64)
    for place, part in zip(places, parts, strict=True):
        tag[place], start[place], end[place] = part.tag, part.start, part.end
    return Fields(np.arange(count).repeat(counts), tag, start, end)


def unpack_short_varints(data: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """Decode varints of one or two bytes into numbers and their starts. Return None for longer.

    Pixels and most token numbers are that short, and need none of the 64-bit steps.
    """
    goes_on = data >= 0x80
    if not len(data) or goes_on[-1] or (goes_on[:-1] & goes_on[1:]).any():
        return None
    pairs = (data & 0x7F).astype(np.uint16)
    pairs[:-1] |= (data[1:] * goes_on[:-1].view(np.uint8)).astype(np.uint16) << 7
    is_first = np.ones(len(data), bool)
    np.logical_not(goes_on[:-1], out=is_first[1:])
    starts = np.flatnonzero(is_first)
    return pairs.take(starts), starts


def unpack_varints(data: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Decode runs of varints, and return the numbers with each run's offset among them.

    An error's `row` is the index of the run.
    """
    if not len(data) or data.max() < 0x80:
        return data.astype(np.int64), offsets
    filled = offsets[1:] > offsets[:-1]
    cut = filled & (data.take(offsets[1:] - 1) >= 0x80)
    if cut.any():
        raise malformed("a number is cut short", int(cut.argmax()))
    numbers, starts = unpack_short_varints(data) or _unpack_long_varints(data, offsets)
    one_each = len(numbers) == np.count_nonzero(filled)
    bounds = offsets_from(filled) if one_each else starts.searchsorted(offsets)
    return numbers.astype(np.int64, copy=False), bounds


def unpack_lone_varints(
    data: np.ndarray, starts: np.ndarray, ends: np.ndarray
) -> np.ndarray | None:
    """Decode ranges that each hold one varint of up to 8 bytes, or return None if any doesn't.

    `data` must have 8 bytes after each start.
    """
    sizes = ends - starts
    if len(sizes) and not 1 <= sizes.min() <= sizes.max() <= 8:
        return None
    low = _LOW_BYTES.take(sizes)
    words = windows(data, "<u8")[starts] & low
    goes_on = np.uint64(0x8080808080808080)
    return None if ((words ^ low >> 8) & goes_on).any() else _without_gaps(words)


def _without_gaps(values: np.ndarray) -> np.ndarray:
    """Close the gaps that continuation bits leave: in pairs of bytes, then fours, then eights."""
    values = values & 0x007F007F007F007F | (values & 0x7F007F007F007F00) >> 1
    values = values & 0x00003FFF00003FFF | (values & 0x3FFF00003FFF0000) >> 2
    return values & 0x000000000FFFFFFF | (values & 0x0FFFFFFF00000000) >> 4


def _unpack_long_varints(data: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    ends = np.flatnonzero(data < 0x80) + 1
    starts = np.concatenate([[0], ends[:-1]])
    sizes = ends - starts
    longest = sizes.max()
    if longest > MAX_VARINT_BYTES:
        raise malformed("a number is too long", row_at(offsets, starts[sizes.argmax()]))
    data = padded(data, MAX_VARINT_BYTES)
    values = _without_gaps(windows(data, "<u8")[starts] & _LOW_BYTES.take(sizes))
    for index in range(8, longest):
        long = np.flatnonzero(sizes > index)
        values[long] |= (data.take(starts[long] + index) & 0x7F).astype(np.uint64) << 7 * index
    return values.view(np.int64), starts
