"""Batches of Examples as Arrow columns or numpy arrays."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from readers.arrow.buffers import flags_of, numbers_of, numpy_type, offsets_from
from readers.errors import DataprepError
from readers.examples.annexes import join_annexes, record_shapes, reshaped, with_annexes
from readers.examples.errors import RowError
from readers.examples.features import ParsedExamples, Records, Stored, as_array
from readers.examples.nesting import check_counts, nest
from readers.examples.ordered import read_in_order
from readers.examples.sequences import read_feature_lists
from readers.examples.values import restore, unpack_raw
from readers.schema import Feature

# Parsing is fastest while its arrays fit the processor's cache, yet hide numpy's cost per call.
_BYTES_AT_ONCE = 1 << 20
_MIN_RECORDS_AT_ONCE = 1024
_MIN_RECORDS_IN_ORDER = 512
# Absent values take memory too, so a few bytes of records could ask for any amount of it.
MAX_FREE_CELLS = 1 << 24
_CELLS_PER_BYTE = 16


def decode_batch(records: Records, schema: Mapping[str, Feature]) -> pa.RecordBatch:
    """Decode Examples into the Arrow columns that they were made from, nested ones included.

    Args:
        records: Serialized Examples, as an Arrow binary array or any iterable of bytes.
        schema: The features to decode, such as `reader.metadata.schema`. Others are ignored.

    Returns:
        A batch with a row for each record. Without records, it still has the Arrow schema.

    Raises:
        DataprepError: If a record doesn't fit the schema. Its `row` is the record's index.
        CorruptDataError: If a record is not an Example.

    Example:
        >>> from readers import Feature
        >>> record = b"\\n\\r\\n\\x0b\\n\\x02id\\x12\\x05\\x1a\\x03\\n\\x01\\x07"  # id: 7
        >>> decode_batch([record], {"id": Feature("int64")}).to_pylist()
        [{'id': 7}]
    """
    records = as_array(records)
    columns = nest(schema, read_features(records, schema))
    if not columns:
        rows = pa.Array.from_buffers(pa.struct([]), len(records), [None])
        return pa.RecordBatch.from_struct_array(rows)
    return pa.RecordBatch.from_arrays(list(columns.values()), list(columns))


def decode_numpy(records: Records, schema: Mapping[str, Feature]) -> dict[str, np.ndarray]:
    """Decode Examples into a numpy array for each feature.

    Args:
        records: Serialized Examples, as an Arrow binary array or any iterable of bytes.
        schema: The features to decode, such as `reader.metadata.schema`. Others are ignored.

    Returns:
        Arrays by feature, whose first axis is the records. Lists of varying length are arrays in
        an object array. A null is None in an object array, and masked in any other.

    Raises:
        DataprepError: If a record doesn't fit the schema. Its `row` is the record's index.
        CorruptDataError: If a record is not an Example.

    Example:
        >>> from readers import Feature
        >>> record = b"\\n\\r\\n\\x0b\\n\\x02id\\x12\\x05\\x1a\\x03\\n\\x01\\x07"  # id: 7
        >>> decode_numpy([record, record], {"id": Feature("int64")})
        {'id': array([7, 7])}
    """
    stored = read_features(as_array(records), schema)
    return {name: to_numpy(name, schema[name], part) for name, part in stored.items()}


def read_features(records: pa.Array, schema: Mapping[str, Feature]) -> dict[str, Stored]:
    """Collect the values of the schema's features, with raw arrays as their numbers."""
    _check_room(records, len(schema) * len(records))
    held = with_annexes(schema)
    stored = read_in_order(records, held) if len(records) >= _MIN_RECORDS_IN_ORDER else None
    stored = _read_any(records, held) if stored is None else stored
    stored = {name: join_annexes(name, feature, stored) for name, feature in schema.items()}
    stored |= read_feature_lists(records, schema)
    stored |= {name: unpack_raw(name, f, stored[name]) for name, f in schema.items() if f.raw}
    # A null array takes as much room as a full one.
    arrays = {name: math.prod(f.block) for name, f in schema.items() if f.shape and f.fixed}
    _check_room(records, sum(size * int((~stored[n].present).sum()) for n, size in arrays.items()))
    return stored


def _read_any(records: pa.Array, schema: Mapping[str, Feature]) -> dict[str, Stored]:
    """Collect stored values with the general parser, which takes features in any order."""
    slices = max(min(records.nbytes // _BYTES_AT_ONCE, len(records) // _MIN_RECORDS_AT_ONCE), 1)
    parts = []
    for start, end in itertools.pairwise(len(records) * i // slices for i in range(slices + 1)):
        try:
            parts.append(ParsedExamples(records[start:end]).read(schema))
        except RowError as error:
            error.row += start
            raise
    return {name: _concatenate([part[name] for part in parts]) for name in schema}


def _check_room(records: pa.Array, cells: int) -> None:
    """Refuse to make far more values than the records could hold."""
    if cells > MAX_FREE_CELLS and cells > _CELLS_PER_BYTE * records.nbytes:
        raise DataprepError(
            f"Decoding these {len(records):,} records would make {cells:,} values, nearly all of "
            "them null. Decode fewer records or fewer features at a time."
        )


def _concatenate(parts: list[Stored]) -> Stored:
    if len(parts) == 1:
        return parts[0]
    present, counts, values, _ = zip(*parts, strict=True)
    return Stored(np.concatenate(present), np.concatenate(counts), pa.concat_arrays(values))


def to_numpy(name: str, feature: Feature, stored: Stored) -> np.ndarray:
    """Convert one feature's stored values to the array that `decode_numpy` gives."""
    values = _flat_numpy(restore(name, feature, stored))
    present = stored.present
    if not feature.fixed:
        return _ragged(name, feature, stored, values)
    if feature.kind is None:
        return np.full(len(present), None)
    block = feature.block
    check_counts(name, stored, math.prod(block), repeated=False)
    return with_nulls(values.reshape(-1, *block), present)


def with_nulls(values: np.ndarray, present: np.ndarray) -> np.ndarray:
    """Put `values` in the rows where `present` is true. The other rows are None, or masked."""
    if len(values) == len(present):
        return values
    filler = {"O": None, "f": np.nan}.get(values.dtype.kind, 0)
    full = np.full((len(present), *values.shape[1:]), filler, values.dtype)
    full[present] = values
    if values.dtype == object:
        return full
    mask = np.ones(full.shape, bool)
    mask[present] = False
    return np.ma.MaskedArray(full, mask)


def _ragged(name: str, feature: Feature, stored: Stored, values: np.ndarray) -> np.ndarray:
    bounds = itertools.pairwise(offsets_from(stored.counts).tolist())
    rows = [values[start:end] for start, end in bounds]
    if stored.shapes is not None:
        rows = list(map(reshaped, rows, record_shapes(stored.shapes)))
    elif shape := feature.ragged_shape:
        check_counts(name, stored, -math.prod(shape), repeated=True)
        rows = [row.reshape(shape) for row in rows]
    ragged = np.fromiter(rows, object, len(rows))
    ragged[~stored.present] = None
    return ragged


def _flat_numpy(values: pa.Array) -> np.ndarray:
    """Copy values that have no nulls into a writable numpy array."""
    dtype = numpy_type(values.type)
    if dtype.kind == "b":
        return flags_of(values, 1)
    if dtype.kind in "Mm":
        return numbers_of(values, f"i{values.type.byte_width}").astype(dtype)
    if dtype.kind in "iuf":
        return numbers_of(values, dtype).copy()
    # `to_numpy` is no faster, and imports pandas.
    return np.fromiter(values.to_pylist(), object, len(values))
