"""A shortcut for the usual dataset, whose records hold their features in the schema's order.

Then the bytes before each value are known but for its length, and one comparison checks them.
Streams also rely on `locate`, which finds values where they lie and copies nothing.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from readers.arrow.buffers import bytes_of, gather, number_array, padded, windows
from readers.examples.errors import MalformedExample
from readers.examples.features import Stored, unpack_numbers
from readers.examples.record import FIRST, LIST_TAGS, SECOND
from readers.schema import Feature

# Up to this size, each length in an entry takes one byte.
_MAX_SHORT_BYTES = 0x7F + 2
_TAGS_AND_LENGTHS = 10
# How far past a record's end `locate` may look.
PADDING = 2 * _MAX_SHORT_BYTES


class FeatureRanges(NamedTuple):
    """The records that have a feature, and where its values start and end in each of those."""

    present: np.ndarray
    start: np.ndarray
    end: np.ndarray


def read_in_order(records: pa.Array, schema: Mapping[str, Feature]) -> dict[str, Stored] | None:
    """Collect stored values by the shortcut, or return None if it can't explain every byte."""
    if records.nbytes > len(records) * (len(schema) + 1) * _MAX_SHORT_BYTES:
        return None  # Padding would copy large values, and the parser's share of those is small.
    data, offsets = bytes_of(records)
    data = padded(data, PADDING)
    found = locate(data, offsets[:-1], offsets[1:], schema)
    if found is None:
        return None
    try:
        return {name: read(data, schema[name].kind, found[name]) for name in schema}
    except MalformedExample:
        return None


def locate(
    data: np.ndarray, start: np.ndarray, end: np.ndarray, schema: Mapping[str, Feature]
) -> dict[str, FeatureRanges] | None:
    """Find each feature in the records at these ranges of `data`.

    Returns None if any record has other features than the schema's, or has them in another order.
    """
    at, stop = _content(data, start, FIRST)
    if (stop != end).any():
        return None
    found = {}
    for name, feature in schema.items():
        key = name.encode()
        size = len(key) + _TAGS_AND_LENGTHS
        if feature.kind is None or size > _MAX_SHORT_BYTES:
            return None
        headers, mask = _headers(key, feature.kind)
        heads = windows(data, headers.dtype)[at]
        lengths = heads.view(np.uint8)[1 :: heads.itemsize].astype(np.int64)
        words = (heads.view("<u8") ^ headers.take(lengths).view("<u8")).reshape(len(at), -1)
        differences = words[:, -1] & mask
        for word in range(words.shape[1] - 1):
            differences |= words[:, word]
        present = differences == 0
        start, stop = at + size, at + lengths + 2
        if not present.all() and len(long := np.flatnonzero(lengths >= 0x80)):
            present[long], start[long], stop[long] = _long_entries(
                data, at[long], key, LIST_TAGS[feature.kind]
            )
        present &= stop <= end
        if present.all():
            found[name], at = FeatureRanges(present, start, stop), stop
        else:
            found[name] = FeatureRanges(present, start[present], stop[present])
            at = np.where(present, stop, at)
    return found if (at == end).all() else None


def read(data: np.ndarray, kind: str | None, found: FeatureRanges) -> Stored:
    """Copy a feature's stored values out of `data`. Its ranges must be ascending."""
    present, start, end = found
    values, counts = gather(data, start, end), present.astype(np.int64)
    if kind != "bytes":
        numbers, offsets = unpack_numbers(kind, values)
        values, counts[present] = number_array(numbers), offsets[1:] - offsets[:-1]
    return Stored(present, counts, values)


def _content(data: np.ndarray, at: np.ndarray, tag: int) -> tuple[np.ndarray, np.ndarray]:
    """Return where the content of each field at `at` starts and ends.

    A field with another tag than `tag`, or of 256 MiB or more, ends at -1.
    """
    word = windows(data, "<i8")[at]
    fits, going = (word & 0xFF) == tag, (word >> 15) & 1
    size, start = (word >> 8) & 0x7F, at + 2
    for index in (1, 2, 3):
        if not going.any():
            break
        byte = word >> 8 * (index + 1)
        size |= (byte & 0x7F) * going << 7 * index
        start += going
        going &= byte >> 7
    return start, np.where(fits & (going == 0), start + size, -1)


def _long_entries(
    data: np.ndarray, at: np.ndarray, key: bytes, tag: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Parse entries whose lengths take several bytes.

    Returns which entries hold one field under `key`, where its content starts, and where it ends.
    """
    at, stop = _content(data, at, FIRST)
    named = np.array(bytes([FIRST, len(key)]) + key, f"V{len(key) + 2}")
    fits = (stop >= 0) & (windows(data, named.dtype)[at] == named)
    at += named.itemsize
    for level in (SECOND, tag, FIRST):
        at, end = _content(data, at, level)
        fits &= end == stop
    return fits, at, stop


@functools.lru_cache(maxsize=4096)
def _headers(key: bytes, kind: str) -> tuple[np.ndarray, np.uint64]:
    """Build the bytes that must precede an entry's values, for each value of its length byte.

    Headers are padded to whole words. The mask has the bits of the last word that count.
    """
    size = len(key) + _TAGS_AND_LENGTHS
    length = np.arange(256)
    left = length + 2 - size
    parts: list[int | np.ndarray] = [FIRST, length, FIRST, len(key), *key, SECOND, left + 4]
    parts += [LIST_TAGS[kind], left + 2, FIRST, left]
    headers = np.zeros((256, -(-size // 8) * 8), np.uint8)
    headers[:, :size] = np.stack(np.broadcast_arrays(*parts), axis=1)
    # An impossible length gets a header that its own length byte contradicts.
    headers[(left < 0) | (length >= 0x80), 1] ^= 1
    return headers.view(f"V{headers.shape[1]}").ravel(), np.uint64(2**64 - 1 >> -size % 8 * 8)
