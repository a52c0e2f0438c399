"""Encodes the nearly empty columns of a wide table one value at a time.

The column encoder's work grows with rows times columns. When thousands of columns hold a few values
each, as in a bag of words, it is much faster to visit only the values.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable

import numpy as np
import pyarrow as pa

from dataprep.encoding.entries import scalar_entry
from readers.arrow.buffers import binary_array, flags_of, offsets_from
from readers.schema import Feature

_FEWEST_COLUMNS = 128
# A column is sparse while it has at most so many values, plus one in so many rows.
_FREE_VALUES, _ROWS_PER_VALUE = 16, 64
_FEATURES = {
    arrow_type: Feature(kind, str(arrow_type).removeprefix("large_"), nullable=True)
    for kind, names in {
        "int64": "bool int8 int16 int32 int64 uint8 uint16 uint32",
        "float": "float double",
        "bytes": "string large_string binary large_binary",
    }.items()
    for arrow_type in map(pa.type_for_alias, names.split())
}


def sparse_columns(batch: pa.RecordBatch | pa.Table, is_special: Callable[[str], bool]) -> set[int]:
    """Return the indexes of the columns that are empty enough to encode one value at a time.

    `is_special` says by its name whether an option changes how a column is stored.
    """
    if batch.num_columns < _FEWEST_COLUMNS:
        return set()
    nulls = max(batch.num_rows - _FREE_VALUES - batch.num_rows // _ROWS_PER_VALUE, 1)
    columns = zip(batch.schema.names, batch.columns, strict=True)
    return {
        place
        for place, (name, column) in enumerate(columns)
        if column.null_count >= nulls and not is_special(name)
    }


class SparseRun:
    """Collects adjacent sparse columns, which together become one segment of each record."""

    def __init__(self, rows: int) -> None:
        self._rows = rows
        self._entries: defaultdict[int, bytearray] = defaultdict(bytearray)

    def add(self, name: str, column: pa.Array) -> Feature | None:
        """Encode a column and return its feature, or return None if the column encoder must."""
        feature = _FEATURES.get(column.type) if column.null_count else None
        if feature is None or column.null_count == self._rows:
            return feature
        rows = flags_of(column, 0).nonzero()[0].tolist()
        values = [column[row] for row in rows]
        entries = [
            scalar_entry(name, v.as_buffer().to_pybytes() if feature.kind == "bytes" else v.as_py())
            for v in values
        ]
        if None in entries:
            return None
        for row, entry in zip(rows, entries, strict=True):
            self._entries[row] += entry or b""
        return feature

    def finish(self) -> list[pa.Array]:
        """Return the segment of the columns added since the last call, or [] if all were null."""
        if not self._entries:
            return []
        rows = sorted(self._entries)
        entries = [self._entries.pop(row) for row in rows]
        sizes = np.zeros(self._rows, np.int64)
        sizes[rows] = [len(entry) for entry in entries]
        return [binary_array(b"".join(entries), offsets_from(sizes))]
