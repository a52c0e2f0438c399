"""Converts the objects that a hook returns to Arrow, and refuses those that pyarrow would alter."""

from __future__ import annotations

import contextlib
import datetime
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from dataprep.encoding.entries import surrogate_error, to_numpy
from readers.arrow.buffers import number_array, offsets_from
from readers.errors import DataprepError

_REFUSALS = (pa.ArrowException, TypeError, ValueError, OverflowError, RecursionError)
_PYTHON_TYPES = (
    *(pa.bool_(), pa.int64(), pa.float64()),
    *(pa.string(), pa.large_string(), pa.binary(), pa.large_binary()),
)


def one_row(name: str, value: Any) -> pa.Array:
    """Convert the value of the feature `name` to an Arrow column with one row."""
    with _naming_feature(name, value):
        if hasattr(value, "__array__"):
            return _from_numpy(to_numpy(name, value)[np.newaxis], name)
        # A table's map arrives as a list of pairs.
        if isinstance(value, list) and value and all(map(_is_map_item, value)):
            keys, items = (_infer_column(name, half) for half in zip(*value, strict=True))
            return pa.MapArray.from_arrays([0, len(value)], keys, items)
        return _infer_column(name, [value])


def as_table(result: Any) -> pa.RecordBatch | pa.Table:
    """Convert the result of `prepare_batch`, such as a DataFrame or a dict of columns, to Arrow."""
    if isinstance(result, pa.RecordBatch | pa.Table):
        return result
    try:
        if hasattr(result, "iloc") and hasattr(result, "columns"):
            return _from_pandas(result)
        if isinstance(result, Mapping):
            return pa.table({name: _to_column(name, values) for name, values in result.items()})
        return pa.table(result)
    except _REFUSALS as error:
        raise DataprepError(
            f"prepare_batch gave a {type(result).__name__} that is not a table ({error}). It must "
            "give a RecordBatch, a Table, a DataFrame, a dict of columns, a list of rows, or None."
        ) from None


def as_ragged_table(result: Any) -> tuple[pa.Table, list[str]] | None:
    """Turn a dict of columns with lists of vectors, such as documents' tokens, into a table.

    Returns:
        The table and the names of those columns, or None unless the table gives the very records
        and schema that `as_rows` would.
    """
    if not isinstance(result, Mapping) or not all(type(name) is str for name in result):
        return None
    ragged = [name for name, values in result.items() if _are_vectors(values)]
    others = {name: values for name, values in result.items() if name not in ragged}
    if not ragged or not all(map(_are_plain_scalars, others.values())):
        return None
    if len(set(map(len, result.values()))) > 1:
        return None
    columns = [_from_vectors(v) if n in ragged else _to_column(n, v) for n, v in result.items()]
    return pa.Table.from_arrays(columns, list(result)), ragged


def _are_vectors(values: Any) -> bool:
    """Return True for a list of one-dimensional numpy arrays with numbers of one type."""
    if not isinstance(values, list | tuple) or set(map(type, values)) != {np.ndarray}:
        return False
    is_uniform = {(one.dtype, one.ndim) for one in values} == {(values[0].dtype, 1)}
    return is_uniform and _has_plain_numbers(values[0]) and any(map(len, values))


def _are_plain_scalars(values: Any) -> bool:
    """Return True for a column whose values keep their type when they are taken one by one."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values.type in _PYTHON_TYPES and not values.null_count
    if isinstance(values, list | tuple):
        return set(map(type, values)) in ({int}, {float}, {str}, {bytes})
    return _has_plain_numbers(values) and values.ndim == 1


def _has_plain_numbers(array: Any) -> bool:
    """Return True for a numpy array whose items Arrow can take as they are."""
    if type(array) is not np.ndarray:
        return False
    return array.dtype.kind in "biuf" and array.dtype.isnative and array.itemsize <= 8


def _from_vectors(vectors: Sequence[np.ndarray]) -> pa.Array:
    """Convert vectors to a column of lists, which has a fixed size if they all have one length."""
    items, lengths = number_array(np.concatenate(vectors)), np.array(list(map(len, vectors)))
    if lengths.min() == lengths.max():
        return pa.FixedSizeListArray.from_arrays(items, len(vectors[0]))
    return pa.LargeListArray.from_arrays(number_array(offsets_from(lengths)), items)


def as_rows(result: Any, raw_arrays: bool) -> list[dict[str, Any]] | None:
    """Turn a dict of columns into rows if one column is a list of arrays that Arrow can't type.

    That is so for arrays of several dimensions, and for any array if `raw_arrays` is set. Returns
    None for every other result, which `as_table` converts instead.
    """
    most_dimensions = 0 if raw_arrays else 1
    if not isinstance(result, Mapping) or not any(
        isinstance(values, list | tuple)
        and getattr(next((v for v in values if v is not None), None), "ndim", 0) > most_dimensions
        for values in result.values()
    ):
        return None
    columns = [v.to_pylist() if hasattr(v, "to_pylist") else v for v in result.values()]
    try:
        return [dict(zip(result, row, strict=True)) for row in zip(*columns, strict=True)]
    except (TypeError, ValueError):
        raise DataprepError("prepare_batch gave columns that differ in length.") from None


def _to_column(name: str, values: Any) -> pa.Array | pa.ChunkedArray:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    with _naming_feature(name, values):
        # pandas and Polars columns know their own Arrow types.
        if hasattr(values, "__array__") and not hasattr(values, "to_list"):
            return _from_numpy(to_numpy(name, values), name)
        return _infer_column(name, values)


def _from_numpy(array: np.ndarray, name: str) -> pa.Array:
    """Convert a numpy array to a column that has a row for each index of the first axis."""
    if not array.dtype.isnative:  # As in MNIST's files and in FITS. Arrow refuses them.
        array = array.astype(array.dtype.newbyteorder("="))
    flat = array.ravel()
    # `pyarrow.array` would import pandas.
    column = number_array(flat) if _has_plain_numbers(flat) else _infer_column(name, flat)
    for size in reversed(array.shape[1:]):
        column = pa.FixedSizeListArray.from_arrays(column, size)
    return column


def _from_pandas(frame: Any) -> pa.Table:
    """Convert a pandas DataFrame to a table.

    A named index holds data, as after `set_index` or `groupby`, so it becomes a column. An unnamed
    index only numbers the rows, and is dropped.
    """
    for name in reversed(frame.index.names):
        if name is None:
            continue
        if name not in frame.columns:
            frame = frame.reset_index(name)
        elif not frame.index.get_level_values(name).equals(type(frame.axes[1])(frame[name])):
            raise DataprepError(
                f"The DataFrame has an index and a column named {name!r}, with different values. "
                "Rename one, or drop the index with reset_index(drop=True)."
            )
    table = pa.Table.from_pandas(frame, preserve_index=False)
    for place, field in enumerate(table.schema):
        _check_times(field.name, frame.iloc[:, place], field.type)
    return table


def _infer_column(name: str, values: Any) -> pa.Array | pa.ChunkedArray:
    """Convert `values` to a column of the type that pyarrow infers, unless a time would change."""
    column = pa.array(values)
    if _holds_masked(values, column.type):  # pyarrow took the values under their masks.
        column = pa.array(_with_nulls(list(values)), column.type)
    _check_times(name, values, column.type)
    return column


def _holds_masked(values: Iterable[Any], kind: pa.DataType) -> bool:
    """Return True if any of these values of the type `kind` is, or contains, a masked array."""
    if isinstance(kind, pa.StructType):
        rows = [row for row in values if isinstance(row, dict)]
        return any(_holds_masked((row.get(f.name) for row in rows), f.type) for f in kind)
    if not isinstance(kind, pa.ListType):
        return False
    lists = [one for one in values if isinstance(one, list | tuple | np.ndarray)]
    items = itertools.chain.from_iterable(lists)
    return any(hasattr(one, "mask") for one in lists) or _holds_masked(items, kind.value_type)


def _with_nulls(value: Any) -> Any:
    """Replace each masked array inside lists and dicts by a list with None where it is masked."""
    if isinstance(value, dict):
        return {key: _with_nulls(item) for key, item in value.items()}
    if isinstance(value, list | tuple) or (type(value) is np.ndarray and value.dtype == object):
        return list(map(_with_nulls, value))
    return value.tolist() if isinstance(value, np.ma.MaskedArray) else value


def _check_times(name: str, values: Any, inferred: pa.DataType) -> None:
    """Refuse dates and times that would lose their nanoseconds, their zone or their time of day.

    pyarrow takes the type from the first date or time that it meets, and silently fits the other
    values to that type.
    """
    are_objects = str(getattr(values, "dtype", "object")).lower() == "object"
    if not (are_objects and any(word in str(inferred) for word in ("date", "time", "duration"))):
        return
    forms: dict[tuple[Any, ...], str] = {}
    for place, value in _nested_values(list(values), ()):
        if getattr(value, "nanosecond", 0) > 0 or getattr(value, "nanoseconds", 0) > 0:
            raise DataprepError(
                f"Feature {name!r} has the value {value}, whose nanoseconds would be lost. "
                "Give its .to_numpy(), or round it to microseconds."
            )
        if isinstance(value, datetime.time) and value.tzinfo is not None:
            raise DataprepError(
                f"Feature {name!r} has the time {value}, whose zone would be lost. "
                "Give a datetime, or the time's isoformat()."
            )
        if isinstance(value, datetime.date) and value == value:  # pandas's NaT is a null.
            form = "dates"
            if isinstance(value, datetime.datetime):
                form = f"datetimes with{'out' if value.tzinfo is None else ''} a zone"
            if forms.setdefault(place, form) != form:
                raise DataprepError(
                    f"Feature {name!r} mixes {forms[place]} and {form}, such as {value}. "
                    "Convert them all to one in the hook."
                )


def _nested_values(value: Any, place: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Yield each value inside lists and dicts, together with the dict keys that lead to it."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _nested_values(item, (*place, key))
    elif isinstance(value, list | tuple | set | np.ndarray):
        for item in value:
            yield from _nested_values(item, place)
    else:
        yield place, value


def _is_map_item(item: object) -> bool:
    """Return True for a key and a value, which is a tuple of two items of different types."""
    return type(item) is tuple and len(item) == 2 and type(item[0]) is not type(item[1])


@contextlib.contextmanager
def _naming_feature(name: str, value: Any) -> Iterator[None]:
    """Turn a failure to convert `value` into an error that names the feature and the remedy."""
    try:
        yield
    except UnicodeEncodeError as error:
        raise surrogate_error(name, error) from None
    except _REFUSALS as error:
        raise DataprepError(
            f"Feature {name!r} is a {type(value).__name__} that can't be stored ({error}). "
            "Give numbers, text, bytes, or lists or arrays of one of those."
        ) from None
