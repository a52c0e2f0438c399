"""Keeps a table's declared column types through a hook that takes the rows as dicts.

A Python value says less than a column's type does: int32 and int64 are both `int`, a map is a list
of pairs, and a datetime has no unit. So when the hook returns a value under its column's name, the
value is stored as the column would be, provided that it is unchanged or still fits the type.
"""

from __future__ import annotations

import contextlib
import itertools
import operator
import pickle
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

import pyarrow as pa

from dataprep.encoding.entries import Entries
from dataprep.encoding.features import Description, describe_schema
from dataprep.encoding.rows import RowEncoder
from readers.errors import DataprepError
from readers.schema import FIELD, LIST, RAW_DTYPES, Feature, Schema

# Python objects take many times the room of Arrow's, so few are made at once.
_ROWS_AT_ONCE = 1024
# The types that the row encoder gives to Python's own values.
_INFERRED = ("bool", "int64", "string", "binary")
_WIDEST = {"int64": "int64", "float": "double", "bytes": "binary"}
# Stands for a column that was null in all of a task's records. See `fill_null_columns`.
_ALL_NULL = Feature(None, nullable=True)

Encode = Callable[[str, pa.Array], tuple[list[bytes], Schema]]


class _DeclaredColumn:
    """One column of the table, with its values in the rows that the hook is now being given.

    Attributes:
        place: The column's index in the table.
        features: The features that the column is stored as. Empty if its type can't be stored.
        is_inferable: Whether the row encoder, given a changed value, makes features that agree with
            the column's.
        is_scalar: Whether each value is one number, text or bytes, which both encoders store alike.
    """

    def __init__(self, place: int, field: pa.Field, encode: Encode) -> None:
        self.place, self.name, self.type, self._encode = place, field.name, field.type, encode
        self.features: Schema = {}
        with contextlib.suppress(DataprepError):  # The hook may be there to convert this column.
            self.features = encode(self.name, pa.nulls(0, self.type))[1]
        self.is_inferable = all(map(_is_inferable, self.features.values()))
        is_plain = self.is_inferable and not isinstance(self.type, pa.BaseExtensionType)
        own = self.features.get(self.name)
        self.is_scalar = is_plain and own is not None and own.shape == () and not own.path
        self._values: pa.Array = pa.nulls(0)
        self._encoded: tuple[list[bytes], tuple[Description, ...]] | None = None

    def load(self, values: pa.Array) -> list[Any]:
        """Keep the column's values for the next rows, and return them as Python objects."""
        self._values, self._encoded = values, None
        try:
            return values.to_pylist()
        except (ValueError, OverflowError) as error:
            # Python has no nanoseconds without pandas. An unchanged value is stored with them.
            if pa.types.is_timestamp(self.type) and self.type.unit == "ns":
                return values.cast(pa.timestamp("us", self.type.tz), safe=False).to_pylist()
            if self.type == pa.duration("ns"):
                return values.cast(pa.duration("us"), safe=False).to_pylist()
            raise DataprepError(
                f"Column {self.name!r} has a value that Python can't hold ({error}). "
                "Write the hook as prepare_batch, or leave the column out with --columns."
            ) from None

    def unchanged(self, row: int) -> Entries:
        """Encode the table's own value in `row`. The first call encodes all the loaded rows."""
        if self._encoded is None:
            try:
                self._encoded = self._encode_values(self._values)
            except DataprepError:  # Some row can't be stored, and it may not be this one.
                self._encoded = [], ()
        records, features = self._encoded
        if not records:
            (records, features), row = self._encode_values(self._values.slice(row, 1)), 0
        return Entries.of_example(records[row], features)

    def encode_if_fits(self, value: Any) -> Entries | None:
        """Encode a changed value in the column's type, or return None if that would alter it."""
        with contextlib.suppress(pa.ArrowException, TypeError, ValueError, OverflowError):
            values = pa.array([value], self.type)
            if _strictly_equal(values[0].as_py(), value):
                (record,), features = self._encode_values(values)
                return Entries.of_example(record, features)
        return None

    def _encode_values(self, values: pa.Array) -> tuple[list[bytes], tuple[Description, ...]]:
        """Return an Example for each of `values`, and the descriptions of their features."""
        records, schema = self._encode(self.name, values)
        if self.name in schema:  # It is in every record that is made of a value.
            schema[self.name] = replace(schema[self.name], nullable=False)
        return records, describe_schema(schema)


class DeclaredTypes:
    """Gives a table's rows to a hook as dicts, and encodes the dicts that the hook returns.

    Iterate over `rows`, pass the hook's results for each row to `encode` before taking the next
    row, and call `restore` on the task's schema at the end.

    Nested and other compound values are compared with the table's row by row. The scalar columns of
    narrow types, such as int32, are only *watched*: their bytes are the same either way, so it is
    enough to know at the end whether the hook ever changed them.
    """

    def __init__(self, encoder: RowEncoder) -> None:
        self._encoder = encoder
        self._arrow_schema: pa.Schema | None = None
        self._columns: list[_DeclaredColumn] = []
        self._compound: list[_DeclaredColumn] = []
        self._nested: list[int] = []
        self._paths: dict[str, tuple[str, ...]] = {}
        self._changed: set[str] = set()
        self._watch([])
        self._first_names: list[str] | None = None
        self._row = 0
        self._values: tuple[Any, ...] = ()
        self._snapshots: dict[int, bytes | None] = {}

    def rows(self, batch: pa.RecordBatch) -> Iterator[dict[str, Any]]:
        """Yield each row of `batch` as a dict, and remember it for `encode` to compare with."""
        if batch.schema != self._arrow_schema:
            self._set_columns(batch.schema)
        names = batch.schema.names
        for start in range(0, len(batch), _ROWS_AT_ONCE):
            rows = batch.slice(start, _ROWS_AT_ONCE)
            lists = [c.load(values) for c, values in zip(self._columns, rows.columns, strict=True)]
            tuples = zip(*lists, strict=True) if lists else itertools.repeat((), len(rows))
            for self._row, values in enumerate(tuples):
                self._values = values
                if self._nested:  # The hook may change a list or a dict in place.
                    self._snapshots = {place: _snapshot(values[place]) for place in self._nested}
                yield dict(zip(names, values))  # noqa: B905

    def encode(self, row: Mapping[str, Any]) -> tuple[bytes, tuple[Description, ...]]:
        """Return the Example and the features of a dict that the hook made of the latest row."""
        if self._first_names is None:
            self._first_names = list(row)
        if self._watched:
            self._note_changes(row)
        if not self._compound:
            return self._encoder.encode(row)
        ready, has_struct = {}, False
        for column in self._compound:
            if (value := row.get(column.name)) is None:
                continue
            if self._is_unchanged(column.place, value):
                ready[column.name] = column.unchanged(self._row)
            elif not column.is_inferable and (entries := column.encode_if_fits(value)):
                ready[column.name] = entries
            else:
                has_struct |= type(value) is dict
        record, features = self._encoder.encode({**row, **ready})
        return record, tuple(map(self._with_struct_path, features)) if has_struct else features

    def restore(self, schema: Schema) -> Schema:
        """Put the declared types and the hook's order of columns back into the records' schema."""
        schema = dict(schema)
        for column in self._watched:
            declared, found = column.features[column.name], schema.get(column.name)
            if found and (found.dtype, found.shape) == (_WIDEST[declared.kind or ""], ()):
                schema[column.name] = replace(found, dtype=declared.dtype)
        order = {name: place for place, name in enumerate(self._first_names or ())}
        stored = {name: _column_of(name, f, order) for name, f in schema.items()}
        for name in (order.keys() & {c.name for c in self._columns}) - set(stored.values()):
            schema[name], stored[name] = _ALL_NULL, name
        names = sorted(schema, key=lambda name: order.get(stored[name], len(order)))
        return {name: schema[name] for name in names}

    def _set_columns(self, schema: pa.Schema) -> None:
        self._arrow_schema = schema
        self._columns = [
            _DeclaredColumn(i, field, self._encode_column) for i, field in enumerate(schema)
        ]
        self._compound = [c for c in self._columns if c.features and not c.is_scalar]
        self._nested = [c.place for c in self._compound if _is_nested(c.type)]
        self._paths = {n: f.path for c in self._compound for n, f in c.features.items() if f.path}
        scalars = [c for c in self._columns if c.is_scalar]
        self._watch([c for c in scalars if c.features[c.name].dtype not in _INFERRED])

    def _encode_column(self, name: str, values: pa.Array) -> tuple[list[bytes], Schema]:
        batch = pa.RecordBatch.from_arrays([values], [name])
        encoded = self._encoder.encode_table(batch)
        return encoded.records.to_pylist(), encoded.schema

    def _watch(self, columns: list[_DeclaredColumn]) -> None:
        """Watch those of `columns` that the hook has not changed so far."""
        self._watched = [column for column in columns if column.name not in self._changed]
        if self._watched:
            self._by_name = operator.itemgetter(*(column.name for column in self._watched))
            self._by_place = operator.itemgetter(*(column.place for column in self._watched))

    def _note_changes(self, row: Mapping[str, Any]) -> None:
        """Stop watching the columns whose value in `row` differs from the table's."""
        try:
            if type(row) is dict and self._by_name(row) == self._by_place(self._values):
                return
        except (KeyError, ValueError, TypeError, RuntimeError):  # Arrays have no truth value.
            pass
        for column in self._watched:
            value, given = row.get(column.name), self._values[column.place]
            if not (
                value is None or (type(value) is type(given) and _strictly_equal(value, given))
            ):
                self._changed.add(column.name)
        if any(column.name in self._changed for column in self._watched):
            self._watch(self._watched)

    def _is_unchanged(self, place: int, value: Any) -> bool:
        given = self._values[place]
        if place not in self._snapshots:
            return value is given
        return type(value) is type(given) and _snapshot(value) == self._snapshots[place]

    def _with_struct_path(self, feature: Description) -> Description:
        """Give a field of a changed struct its declared path, so that it decodes as that struct."""
        path = self._paths.get(feature[0]) if len(feature) == 4 else None
        if path is None or (path[-1] == LIST) != (len(feature[3]) == 1):
            return feature
        return (*feature[:3], (None,) if feature[3] else (), False, path)


def fill_null_columns(schema: Schema, declared: Callable[[str], Schema]) -> Schema:
    """Give each column that was null in every record the features of its declared type.

    `declared` takes a column's name and returns those features.
    """
    empty = {name: None for name, feature in schema.items() if feature == _ALL_NULL}
    filled = {_column_of(n, f, empty) for n, f in schema.items() if n not in empty}
    completed: Schema = {}
    for name, feature in schema.items():
        if name not in empty:
            completed[name] = feature
        elif name not in filled:
            own = {n: replace(f, nullable=True) for n, f in declared(name).items()}
            completed |= own or {name: feature}
    return completed


def _column_of(name: str, feature: Feature, columns: Collection[str]) -> str:
    """Return the name of the column that the feature `name` came from."""
    if feature.path:
        return feature.path[0]
    return name if name in columns else name.partition(".")[0]


def _is_inferable(feature: Feature) -> bool:
    """Return True for numbers, text and bytes that are nested only in structs and one last list."""
    steps = feature.path[1 : -1 if feature.path[-1:] == (LIST,) else None]
    is_number = feature.kind != "bytes" and feature.dtype in RAW_DTYPES
    is_text = feature.kind == "bytes" and (feature.dtype or "").startswith(
        ("string", "binary", "fixed_size_binary")
    )
    return (is_number or is_text) and all(step.startswith(FIELD) for step in steps)


def _is_nested(arrow_type: pa.DataType) -> bool:
    wrapped = getattr(arrow_type, "storage_type", None) or getattr(arrow_type, "value_type", None)
    return bool(arrow_type.num_fields) or (wrapped is not None and _is_nested(wrapped))


def _snapshot(value: Any) -> bytes | None:
    """Return bytes that are equal only for values of the same content and types.

    Returns None if the value can't be pickled. The bytes are only compared, and never unpickled.
    """
    try:
        return pickle.dumps(value)
    except Exception:
        return None


def _strictly_equal(a: Any, b: Any) -> bool:
    """Compare two values deeply, taking NaN as equal to NaN and 1 as different from 1.0."""
    if isinstance(a, dict) and isinstance(b, dict):
        return all(_strictly_equal(a.get(key), b.get(key)) for key in a.keys() | b.keys())
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(_strictly_equal, a, b))
    if isinstance(a, float) or isinstance(b, float):
        return isinstance(a, float) and isinstance(b, float) and (a == b or (a != a and b != b))
    return (a == b) is True
