"""A digest of Arrow rows or records that follows their values alone.

Arrow's own serialization won't do: it carries along the bytes beyond a slice and under a null, and
it differs with where batches are cut.
"""

from __future__ import annotations

from collections import defaultdict

import numpy as np
import pyarrow as pa
import xxhash

from readers.arrow.buffers import validity_of
from readers.arrow.casts import without_views
from readers.base import Reader, Task

_OFFSETS = {
    **dict.fromkeys((pa.string().id, pa.binary().id), np.int32),
    **dict.fromkeys((pa.large_string().id, pa.large_binary().id), np.int64),
}

# The place of a column, or of a nested field, and perhaps a word for one aspect of it.
_Key = tuple[int | str, ...]


class RowHasher:
    """Each column's nulls, lengths and values go to hashers of their own, so cuts don't show."""

    def __init__(self) -> None:
        self._hashers: dict[_Key, xxhash.xxh3_128] = defaultdict(xxhash.xxh3_128)
        self._counts: dict[_Key, int] = defaultdict(int)
        self._ends_in_null: set[_Key] = set()
        self._schema: pa.Schema | None = None

    def add(self, batch: pa.Array | pa.RecordBatch) -> None:
        if isinstance(batch, pa.Array):
            self._add((), batch)
        elif len(batch):
            if self._schema is None or not batch.schema.equals(self._schema):
                self._schema = batch.schema
                fields = [(field.name, str(field.type)) for field in batch.schema]
                self._hashers["schema",].update(ascii(fields).encode())
            for number, column in enumerate(batch.columns):
                self._add((number,), without_views(column))

    def digest(self) -> str:
        hashes = sorted((str(key), one.hexdigest()) for key, one in self._hashers.items())
        counts = sorted((str(key), count) for key, count in self._counts.items() if count)
        return xxhash.xxh3_128_hexdigest(ascii([*hashes, *counts]).encode())

    def _add(self, key: _Key, values: pa.Array) -> None:
        kind = values.type
        if isinstance(kind, pa.BaseExtensionType):
            return self._add(key, values.storage)
        if isinstance(kind, pa.DictionaryType):
            return self._add(key, values.dictionary_decode())
        before = self._counts[key]
        self._counts[key] += len(values)
        if len(values) and (values.null_count or key in self._ends_in_null):
            self._add_runs(key, before, values)
            values = values.drop_null()
        if len(values):
            self._add_valid(key, values)
        return None

    def _add_runs(self, key: _Key, before: int, values: pa.Array) -> None:
        """Hash the places where runs of nulls begin and end."""
        valid = validity_of(values)
        valid = np.ones(1, bool) if valid is None else valid
        hasher = self._hashers[*key, "nulls"]
        if valid[0] == (key in self._ends_in_null):
            hasher.update(np.int64(before).tobytes())
        hasher.update((valid[1:] != valid[:-1]).nonzero()[0] + (before + 1))
        (self._ends_in_null.discard if valid[-1] else self._ends_in_null.add)(key)

    def _add_valid(self, key: _Key, values: pa.Array) -> None:
        kind, first, count = values.type, values.offset, len(values)
        if kind.id in _OFFSETS:
            _, offsets, data = values.buffers()
            ends = np.frombuffer(offsets, _OFFSETS[kind.id], first + count + 1)[first:]
            self._hashers[*key, "lengths"].update(ends[1:] - ends[:-1])
            self._hashers[key].update(memoryview(data or b"")[ends[0] : ends[-1]])
        elif pa.types.is_boolean(kind):
            self._hashers[key].update(values.to_numpy(zero_copy_only=False).view(np.uint8))
        elif pa.types.is_primitive(kind) or isinstance(kind, pa.FixedSizeBinaryType):
            width = kind.bit_width // 8
            self._hashers[key].update(values.buffers()[1][first * width : (first + count) * width])
        elif isinstance(kind, pa.StructType):
            for number, field in enumerate(values.flatten()):
                self._add((*key, number), field)
        elif isinstance(kind, pa.FixedSizeListType):
            self._add((*key, 0), values.flatten())
        elif isinstance(kind, pa.ListType | pa.LargeListType):  # Maps are lists too.
            ends = values.offsets.to_numpy()
            self._hashers[*key, "lengths"].update(ends[1:] - ends[:-1])
            self._add((*key, 0), values.values[ends[0] : ends[-1]])
        else:  # Unions, which few sources have.
            for value in values.to_pylist():
                self._hashers[key].update(f"{value!a},".encode())


def range_digest(reader: Reader, rows: Task) -> str:
    """Read a range of rows or records, and return its digest."""
    hasher = RowHasher()
    for batch in reader.read_batches(rows):
        hasher.add(batch)
    return hasher.digest()
