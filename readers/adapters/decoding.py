"""Records as one dict of numpy values each. A null is None, and no type depends on the batch."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa

from readers import examples
from readers.schema import Schema

_DTYPES = {int: np.int64, float: np.float32, bytes: object}


def decode_examples(records: list[bytes], schema: Schema | None) -> list[dict[str, Any]]:
    """Without a schema nothing tells one value from a list of one, so every feature is a list."""
    if schema is None:
        decoded = map(examples.decode_record, records)
        return [{name: _array(values) for name, values in one.items()} for one in decoded]
    arrays = examples.decode_numpy(records, schema)
    return _rows({name: _split(array) for name, array in arrays.items()}, len(records))


def decode_rows(batch: pa.RecordBatch) -> list[dict[str, Any]]:
    columns = zip(batch.schema.names, batch.columns, strict=True)
    return _rows({name: _values(column) for name, column in columns}, len(batch))


def _rows(columns: dict[str, list[Any]], count: int) -> list[dict[str, Any]]:
    return [{name: values[row] for name, values in columns.items()} for row in range(count)]


def _array(values: list[Any]) -> Any:
    if values and isinstance(values[0], list):  # The steps of a SequenceExample.
        return [_array(step) for step in values]
    return np.array(values, _DTYPES[type(values[0])] if values else None)


def _split(array: np.ndarray) -> list[Any]:
    # A copy, because PyTorch can't take the read-only views of Arrow's memory.
    values = list(np.array(np.ma.getdata(array)))
    if np.ma.isMaskedArray(array):
        masks = np.ma.getmaskarray(array).reshape(len(array), -1)
        for row in np.flatnonzero(masks.any(axis=1)):
            values[row] = None if masks[row].all() else array[row].copy()
    if array.dtype == object:
        return [value.copy() if isinstance(value, np.ndarray) else value for value in values]
    return values


def _is_plain(type: pa.DataType) -> bool:
    tests = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean)
    return any(test(type) for test in (*tests, pa.types.is_date, pa.types.is_timestamp))


def _values(column: pa.Array) -> list[Any]:
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if column.null_count:
        present = iter(_values(column.drop_null()))
        return [next(present) if valid else None for valid in column.is_valid().to_pylist()]
    if not len(column):
        return []
    if _is_plain(column.type):
        return list(column.to_numpy(zero_copy_only=False))
    if isinstance(column.type, pa.FixedShapeTensorType):
        return list(column.to_numpy_ndarray().copy())
    lists = pa.ListType | pa.LargeListType | pa.FixedSizeListType
    if isinstance(column.type, lists) and _is_plain(column.type.value_type):
        return [_list(row.values) for row in column]
    return column.to_pylist()


def _list(items: pa.Array) -> np.ndarray:
    values = items.drop_null().to_numpy(zero_copy_only=False, writable=True)
    if not items.null_count:
        return values
    masked = np.ma.masked_all(len(items), values.dtype)
    masked[items.is_valid().to_numpy(zero_copy_only=False)] = values
    return masked
