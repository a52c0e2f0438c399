"""A shortcut for the usual table: short features that all records hold in the schema's order.

Then the bytes before each value are known but for their length, and one comparison checks them.
On batches of a thousand rows or more, this is two to three times as fast as the general parser.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from readers.arrow.buffers import bytes_of, gather, number_array, padded, windows
from readers.examples.errors import MalformedExample
from readers.examples.features import Stored, unpack_numbers
from readers.examples.record import FIRST, LIST_TAGS, SECOND
from readers.examples.wire import Batch
from readers.schema import Feature

# Up to this size, each length in an entry takes one byte.
_MAX_ENTRY_BYTES = 0x7F + 2
_TAGS_AND_LENGTHS = 10


def read_in_order(records: pa.Array, schema: Mapping[str, Feature]) -> dict[str, Stored] | None:
    """The stored values, or None unless the shortcut accounts for every byte of every record."""
    if records.nbytes > len(records) * (len(schema) + 1) * _MAX_ENTRY_BYTES:
        return None
    batch = Batch(*bytes_of(records))
    try:
        top = batch.fields(batch.offsets[:-1], batch.offsets[1:])
        if not np.array_equal(top.owner, np.arange(len(records))) or (top.tag != FIRST).any():
            return None
        data = padded(batch.data, 2 * _MAX_ENTRY_BYTES)
        found = _locate(data, top.start.copy(), top.end, schema)
        if found is None:
            return None
        return {name: _read(data, schema[name].kind, *found[name]) for name in schema}
    except MalformedExample:
        return None


def _locate(
    data: np.ndarray, at: np.ndarray, end: np.ndarray, schema: Mapping[str, Feature]
) -> dict[str, tuple[np.ndarray, np.ndarray, np.ndarray]] | None:
    """For each feature, the records that have it, and where its values start and end in those."""
    found = {}
    for name, feature in schema.items():
        key = name.encode()
        size = len(key) + _TAGS_AND_LENGTHS
        if feature.kind is None or size > _MAX_ENTRY_BYTES:
            return None
        headers, mask = _headers(key, feature.kind)
        heads = windows(data, headers.dtype)[at]
        lengths = heads.view(np.uint8)[1 :: heads.itemsize].astype(np.int64)
        words = (heads.view("<u8") ^ headers.take(lengths).view("<u8")).reshape(len(at), -1)
        differences = words[:, -1] & mask
        for word in range(words.shape[1] - 1):
            differences |= words[:, word]
        present = (differences == 0) & (at < end)
        start = at + size
        at = at + (lengths + 2) * present
        found[name] = (
            (present, start, at) if present.all() else (present, start[present], at[present])
        )
    return found if (at == end).all() else None


def _read(
    data: np.ndarray, kind: str | None, present: np.ndarray, start: np.ndarray, end: np.ndarray
) -> Stored:
    values, counts = gather(data, start, end), present.astype(np.int64)
    if kind != "bytes":
        numbers, offsets = unpack_numbers(kind, values)
        values, counts[present] = number_array(numbers), offsets[1:] - offsets[:-1]
    return Stored(present, counts, values)


@functools.lru_cache(maxsize=4096)
def _headers(key: bytes, kind: str) -> tuple[np.ndarray, np.uint64]:
    """For each value of an entry's length byte, all that must stand before its values.

    Headers are padded to whole words; the mask has the bits of the last word that count.
    """
    size = len(key) + _TAGS_AND_LENGTHS
    length = np.arange(256)
    left = length + 2 - size
    parts: list[Any] = [FIRST, length, FIRST, len(key), *key, SECOND, left + 4]
    parts += [LIST_TAGS[kind], left + 2, FIRST, left]
    headers = np.zeros((256, -(-size // 8) * 8), np.uint8)
    headers[:, :size] = np.stack(np.broadcast_arrays(*parts), axis=1)
    # An impossible length gets a header that its own length byte contradicts.
    headers[(left < 0) | (length >= 0x80), 1] ^= 1
    return headers.view(f"V{headers.shape[1]}").ravel(), np.uint64(2**64 - 1 >> -size % 8 * 8)
