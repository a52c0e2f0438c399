"""Records as a dict of numpy values each, or as one dict of arrays for a batch of them.

In a record a null is None, and no type depends on the records around it.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from readers.arrow.buffers import gather, numpy_type, validity_of, windows
from readers.errors import DataprepError
from readers.examples import ordered
from readers.examples.annexes import join_annexes, reshaped, with_annexes
from readers.examples.batches import decode_numpy, to_numpy, with_nulls
from readers.examples.record import decode_with_shapes
from readers.examples.sequences import is_feature_list
from readers.examples.single import RecordBuffer, SingleDecoder, converter
from readers.examples.values import unpack_raw, value_type
from readers.examples.wire import unpack_lone_varints
from readers.formats.blocks import Spans
from readers.loading.columns import Columns, dicts, objects, split
from readers.schema import RAW_DTYPES, REST, Feature, Schema

_DTYPES = {int: np.int64, float: np.float64, bytes: object}
# With fewer records than this, decoding each alone is faster than a batch.
_FEW_RECORDS = 256
# A value this large is copied only when its record is served, so the processor still has it cached.
_LARGE_BYTES = 8 << 10
# Decoding is fastest on arrays that fit the processor's cache, yet hide numpy's cost per call.
_BYTES_AT_ONCE = 4 << 20
_RECORDS_AT_ONCE = 4096


def step_of(spans: Spans) -> int:
    """Choose how many of these records to decode together."""
    size = int((spans.ends - spans.starts).sum())
    return min(len(spans.starts) * _BYTES_AT_ONCE // (size + 1) + 1, _RECORDS_AT_ONCE)


class Payloads(NamedTuple):
    """The one large `bytes` value of each of some records.

    Attributes:
        name: Its feature, or None if it is the whole record.
        starts, ends: Where it lies in the records' buffer.
        others: Decodes the other features of the records that an array picks. A record's features
            are its keys, in order, and `name` has None.
    """

    name: str | None
    starts: np.ndarray
    ends: np.ndarray
    others: Callable[[np.ndarray], dict[str, Any]]


class Decoder:
    """Gives the records in a buffer as they are, as bytes.

    A buffer's slices must be bytes, and it must have `ordered.PADDING` bytes after its last record.

    Attributes:
        has_payloads: Whether `payloads` may find any. Without this it must not be called.
    """

    has_payloads = True

    def record(self, record: bytes) -> Any:
        """Decode one record."""
        return record

    def records(self, records: list[bytes]) -> list[Any]:
        """Decode several records, each into a value of its own."""
        return list(map(self.record, records))

    def rows(self, spans: Spans) -> Iterator[Any]:
        """Decode the records in a buffer, one at a time."""
        data, starts, ends = spans
        return (self.record(data[start:end]) for start, end in _ranges(starts, ends))

    def columns(self, spans: Spans) -> Columns:
        """Decode the records in a buffer into one batch."""
        return objects(_slices(*spans))

    def parts(self, spans: Spans) -> Callable[[slice], Columns]:
        """Return the function that decodes a slice of the records in a buffer into one batch."""
        return lambda rows: self.columns(spans.part(rows))

    def payloads(self, spans: Spans) -> Payloads | None:
        """Find the payloads of ascending records without reading them, or return None."""
        return Payloads(None, spans.starts, spans.ends, lambda _: {})


class SchemalessDecoder(Decoder):
    """Without a schema nothing tells one value from a list of one, so every feature is a list."""

    has_payloads = False

    def record(self, record: bytes) -> dict[str, Any]:
        features, shapes = decode_with_shapes(record)
        row = {name: _array(values) for name, values in features.items()}
        return row | {name: reshaped(row[name], shape) for name, shape in shapes.items()}

    def columns(self, spans: Spans) -> Columns:
        rows = list(self.rows(spans))
        names = {name: None for row in rows for name in row}
        return {name: objects([row.get(name) for row in rows]) for name in names}


class ExampleDecoder(Decoder):
    """Decodes Examples by their schema, and copies each large value once."""

    def __init__(self, schema: Schema) -> None:
        self._schema, self._held = schema, with_annexes(schema)
        self._single = SingleDecoder(schema)
        self._few = 2 if self._single.others else _FEW_RECORDS
        self._may_be_in_order = not any(
            is_feature_list(f) or (f.kind == "bytes" and f.shape and not f.raw)
            for f in schema.values()
        )
        self._binary = [
            name
            for name, f in schema.items()
            if f.kind == "bytes" and value_type(f.kind, f.dtype) == pa.binary() and not f.shaped
        ]
        self.has_payloads = self._may_be_in_order and bool(self._binary)

    def record(self, record: bytes) -> dict[str, Any]:
        return self._one(record, 0, len(record))

    def records(self, records: list[bytes]) -> list[Any]:
        if len(records) < self._few or sum(map(len, records)) >= len(records) * _LARGE_BYTES:
            return super().records(records)
        return list(_rows(decode_numpy(records, self._schema), len(records)))

    def rows(self, spans: Spans) -> Iterator[dict[str, Any]]:
        if _are_large(spans.starts, spans.ends):
            return self._large_rows(spans)
        step = step_of(spans)
        parts = (spans.part(slice(at, at + step)) for at in range(0, len(spans.starts), step))
        return itertools.chain.from_iterable(map(self._small_rows, parts))

    def columns(self, spans: Spans) -> dict[str, np.ndarray]:
        (data, starts, ends), places, found = self._locate(spans)
        if not found:
            columns = decode_numpy(gather(data, starts, ends), self._schema)
            return {name: column[places] for name, column in columns.items()}
        return {name: self._column(name, data, found, places) for name in self._schema}

    def parts(self, spans: Spans) -> Callable[[slice], Columns]:
        """Find large records' features once, since a slice has too few to pay for the search."""
        if self._single.others or not _are_large(spans.starts, spans.ends):
            return super().parts(spans)
        _, places, found = self._locate(spans)
        if not found:
            return super().parts(spans)
        large = [name for name in self._schema if _are_large(found[name].start, found[name].end)]
        if not all(self._is_whole(name, found) for name in large):
            return super().parts(spans)
        data, names = spans.data, list(self._schema)
        small = {n: self._column(n, data, found, places) for n in names if n not in large}
        return lambda rows: {
            n: small[n][rows] if n in small else self._column(n, data, found, places[rows])
            for n in names
        }

    def payloads(self, spans: Spans) -> Payloads | None:
        data, starts, ends = spans
        if found := ordered.locate(np.frombuffer(data, np.uint8), starts, ends, self._held):
            for name in self._binary:
                at = found[name]
                if at.present.all() and _are_large(at.start, at.end):
                    others = functools.partial(self._columns_without, name, data, found)
                    return Payloads(name, at.start, at.end, others)
        return None

    def _columns_without(
        self,
        left_out: str,
        data: RecordBuffer,
        found: dict[str, ordered.FeatureRanges],
        places: np.ndarray,
    ) -> dict[str, Any]:
        return {
            name: None if name == left_out else self._column(name, data, found, places)
            for name in self._schema
        }

    def _locate(
        self, spans: Spans
    ) -> tuple[Spans, np.ndarray, dict[str, ordered.FeatureRanges] | None]:
        """Sort the records by address. Return them, each one's place there, and their features."""
        # Arrow gathers ascending ranges only. One record may be here twice, in a weighted mix.
        starts, first, places = np.unique(spans.starts, return_index=True, return_inverse=True)
        ends, found = spans.ends[first], None
        if self._may_be_in_order:
            found = ordered.locate(np.frombuffer(spans.data, np.uint8), starts, ends, self._held)
        return Spans(spans.data, starts, ends), places, found

    def _small_rows(self, spans: Spans) -> Iterator[dict[str, Any]]:
        count = len(spans.starts)
        return self._each(spans) if count < self._few else _rows(self.columns(spans), count)

    def _large_rows(self, spans: Spans) -> Iterator[dict[str, Any]]:
        """Decode small values together, and each large value when its record is asked for."""
        if len(spans.starts) < _FEW_RECORDS or self._single.others:
            return self._each(spans)
        _, places, found = self._locate(spans)
        if not found:
            return self._each(spans)
        values = [
            self._large_values(name, spans, at.start[places], at.end[places])
            if at.present.all() and _are_large(at.start, at.end) and self._is_whole(name, found)
            else split(self._column(name, spans.data, found, places))
            for name, at in found.items()
            if name in self._schema
        ]
        return dicts(dict(zip(self._schema, values, strict=True)), len(places))

    def _is_whole(self, name: str, found: dict[str, ordered.FeatureRanges]) -> bool:
        """Return True if these records' values of the feature need none of its annexes."""
        feature = self._schema[name]
        return not (feature.has_rest and len(found[name + REST].start)) and not feature.needs_shapes

    def _large_values(
        self, name: str, records: Spans, starts: np.ndarray, ends: np.ndarray
    ) -> Iterator[Any]:
        data, convert = records.data, converter(self._schema[name])
        assert convert
        for row, (start, end) in enumerate(_ranges(starts, ends)):
            try:
                yield convert(data, start, end)
            except (ValueError, DataprepError):  # The general way says what is wrong.
                yield self.record(data[records.starts[row] : records.ends[row]])[name]

    def _each(self, spans: Spans) -> Iterator[dict[str, Any]]:
        return (self._one(spans.data, *span) for span in _ranges(spans.starts, spans.ends))

    def _one(self, data: RecordBuffer, start: int, end: int) -> dict[str, Any]:
        row, rest = self._single.decode(data, start, end), self._single.others
        if row is None:
            row, rest = {}, self._schema
        if rest:
            row |= next(_rows(decode_numpy([data[start:end]], rest), 1))
        return row

    def _column(
        self,
        name: str,
        data: RecordBuffer,
        found: dict[str, ordered.FeatureRanges],
        places: np.ndarray,
    ) -> np.ndarray:
        """Decode one feature of the records that `places` picks from those in `found`."""
        feature, at = self._schema[name], found[name]
        present = at.present[places]
        picks = places if present.all() else (at.present.cumsum() - 1)[places[present]]
        if self._is_whole(name, found):
            with contextlib.suppress(ValueError, DataprepError):  # The general way says what it is.
                values = _copied_once(feature, data, at.start[picks], at.end[picks])
                if values is not None:
                    return with_nulls(values, present)
        parts = {
            held: ordered.read(np.frombuffer(data, np.uint8), part.kind, found[held])
            for held, part in with_annexes({name: feature}).items()
        }
        stored = join_annexes(name, feature, parts)
        stored = unpack_raw(name, feature, stored) if feature.raw else stored
        return to_numpy(name, feature, stored)[places]


def _copied_once(
    feature: Feature, data: RecordBuffer, starts: np.ndarray, ends: np.ndarray
) -> np.ndarray | None:
    """Copy large values and single numbers straight from the buffer. Return None for others."""
    declared = value_type(feature.kind, feature.dtype)
    if feature.kind == "bytes" and not feature.raw:
        if declared == pa.string():
            return objects([data[start:end].decode() for start, end in _ranges(starts, ends)])
        return objects(_slices(data, starts, ends)) if declared == pa.binary() else None
    block, is_stored_as_is = feature.block, feature.raw or declared == pa.float32()
    if feature.fixed and is_stored_as_is and declared != pa.bool_():
        dtype = np.dtype(RAW_DTYPES[str(declared)])
        size = math.prod(block) * dtype.itemsize
        if (ends - starts != size).any():
            raise ValueError
        rows = windows(np.frombuffer(data, np.uint8), f"V{size}")[starts]
        return rows.view(dtype).reshape(len(starts), *block)
    if feature.kind == "int64" and not feature.shape and pa.types.is_integer(declared):
        numbers = unpack_lone_varints(np.frombuffer(data, np.uint8), starts, ends)
        if numbers is None or int(numbers.max(initial=0)) > np.iinfo(numpy_type(declared)).max:
            return None
        return numbers.astype(numpy_type(declared))
    if not _are_large(starts, ends) or not (convert := converter(feature)):
        return None
    arrays = [convert(data, start, end) for start, end in _ranges(starts, ends)]
    if not feature.fixed:
        return objects(arrays)
    return np.array(arrays, numpy_type(declared)).reshape(len(arrays), *block)


def _are_large(starts: np.ndarray, ends: np.ndarray) -> bool:
    return int((ends - starts).sum()) >= len(starts) * _LARGE_BYTES


def _ranges(starts: np.ndarray, ends: np.ndarray) -> Iterator[tuple[int, int]]:
    return zip(starts.tolist(), ends.tolist(), strict=True)


def _slices(data: RecordBuffer, starts: np.ndarray, ends: np.ndarray) -> list[bytes]:
    return [data[start:end] for start, end in _ranges(starts, ends)]


def _rows(columns: dict[str, np.ndarray], count: int) -> Iterator[dict[str, Any]]:
    return dicts({name: split(column) for name, column in columns.items()}, count)


def _array(values: list[Any]) -> Any:
    if values and isinstance(values[0], list):  # The steps of a SequenceExample.
        return [_array(step) for step in values]
    array = np.array(values, _DTYPES[type(values[0])] if values else None)
    if values and array.dtype == np.float64:  # It is float32, unless the record held a rest.
        with np.errstate(over="ignore", invalid="ignore"):
            floats = array.astype(np.float32)
            return floats if floats.astype(np.float64).tobytes() == array.tobytes() else array
    return array


def table_rows(batch: pa.RecordBatch) -> list[dict[str, Any]]:
    """Convert a table's batch to a dict of numpy values for each row."""
    columns = zip(batch.schema.names, batch.columns, strict=True)
    return list(dicts({name: _values(column) for name, column in columns}, len(batch)))


def table_columns(batch: pa.RecordBatch) -> dict[str, np.ndarray]:
    """Convert a table's batch to a numpy array for each column."""
    return dict(zip(batch.schema.names, map(_table_column, batch.columns), strict=True))


def _table_column(column: pa.Array) -> np.ndarray:
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    items = column.drop_null()
    shape: tuple[int, ...] | None = None
    if _is_plain(column.type):
        shape = ()
    elif isinstance(column.type, pa.FixedShapeTensorType) and not column.type.permutation:
        items, shape = items.storage.flatten(), column.type.shape
    elif isinstance(column.type, pa.FixedSizeListType):
        items, shape = items.flatten(), (column.type.list_size,)
    if shape is None or not _is_plain(items.type) or items.null_count:
        return objects(_values(column))
    values = items.to_numpy(zero_copy_only=False).reshape(len(column) - column.null_count, *shape)
    return values if (valid := validity_of(column)) is None else with_nulls(values, valid)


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
