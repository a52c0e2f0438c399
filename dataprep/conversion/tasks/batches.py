"""Converts a batch of inputs at a time, in Arrow: with `prepare_batch`, or with no hook."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import pyarrow as pa
import pyarrow.compute as pc

from dataprep.conversion.tasks.conversion import Conversion, named, outputs
from dataprep.conversion.tasks.inputs import FileBatch, RowBatch
from dataprep.conversion.tasks.labels import LABEL
from dataprep.conversion.tasks.output import Records, Serialized
from dataprep.conversion.tasks.splitting import ABSENT, decode_feature
from dataprep.encoding.columns import encode_batch
from dataprep.encoding.features import SchemaConflictError, is_rounded
from dataprep.encoding.objects import as_ragged_table, as_rows, as_table
from dataprep.encoding.rows import drop_rests
from dataprep.runtime.breadcrumb import leave_breadcrumb
from readers.errors import DataprepError
from readers.examples.features import as_array
from readers.schema import Feature, Schema

Batch = FileBatch | RowBatch
B = TypeVar("B", FileBatch, RowBatch)


class _SplitFirst(Exception):
    """The hook leaves the `--split-by` column out, so its inputs must be divided by it."""


def add_batch(conversion: Conversion, batch: B) -> None:
    """Convert a batch and write its records. To skip only bad inputs, halve a batch that fails."""
    name, output = batch.name, conversion.output
    try:
        made = _prepare(conversion, batch)
    except _SplitFirst:
        for part in divided(conversion, batch):
            add_batch(conversion, part)
        return
    except DataprepError as error:
        leave_breadcrumb(None)
        if conversion.policy.skips and len(batch) > 1:
            add_batch(conversion, batch[: len(batch) // 2])
            add_batch(conversion, batch[len(batch) // 2 :])
            return
        if conversion.hook is None and hasattr(error, "row"):
            name = batch[error.row : error.row + 1].name
        conversion.reject(batch.numbers[0], name, named(error, name))
        return
    leave_breadcrumb(None)
    try:
        if isinstance(made, Records):
            count = len(made.values)
            output.write_batch(batch.numbers, batch.split, made, one_to_one=not conversion.hook)
        else:
            count, numbers = len(made), batch.numbers
            ranked = ((numbers[at * len(batch) // count], one) for at, one in enumerate(made))
            output.write_group(int(numbers[0]), int(numbers[-1]), ranked)
    except DataprepError as error:
        raise named(error, name) from None
    conversion.result.converted += min(count, len(batch))
    conversion.result.dropped += max(len(batch) - count, 0)


def encode_table(
    conversion: Conversion,
    table: pa.RecordBatch | pa.Table,
    split: Any,
    source: Schema,
    shaped: Collection[str] = (),
    raw: Collection[str] = (),
) -> Records:
    """Encode a table's rows. A feature that `source` stored exactly or raw is stored so again."""
    options, column = conversion.job.options, conversion.output.split_column
    if (labels := conversion.output.labels) is not None:
        table = labels.of_table(table)
    exact = {n for n, f in source.items() if f.kind == "bytes" and f.dtype in ("double", "uint64")}
    encoded = encode_batch(
        table,
        exact={*options.exact, *(n for n in exact if not is_rounded(n, options.float32))},
        float32=options.float32,
        raw_arrays=options.raw_arrays,
        raw={*raw, *(name for name, feature in source.items() if feature.raw)},
        shaped={*shaped, *(name for name, feature in source.items() if feature.shaped)},
    )
    splits = None
    if column is not None and len(table) and (column.name in table.schema.names or split is ABSENT):
        splits = column.of_table(table)
    return Records(encoded.records, encoded.schema, splits)


def _prepare(conversion: Conversion, batch: Batch) -> Records | list[Serialized]:
    options, column = conversion.job.options, conversion.output.split_column
    source = (batch.schema if isinstance(batch, RowBatch) else None) or {}
    if conversion.hook is None and isinstance(batch, RowBatch) and batch.are_records:
        is_stored_anew = options.raw_arrays or (source and (options.float32 or options.exact))
        if not (is_stored_anew or _has_labels_to_number(conversion, batch)):
            splits = column.of_records(batch.values, batch.schema) if column else None
            values = batch.values
            if options.float32:
                values = as_array(drop_rests(one, options.float32) for one in values.to_pylist())
            return Records(values, batch.schema, splits)
        if options.raw_arrays and batch.schema is None:
            raise SchemaConflictError(
                "--raw-arrays needs the records' schema, and this dataset has none. "
                "Give the arrays their shapes and types in a hook."
            )
    result = given = batch.table()
    if conversion.hook is not None:
        result = conversion.call_hook(batch.name, (given,), _keywords(conversion, batch))
    split: Any = batch.split or (ABSENT if column else None)
    vectors: Collection[str] = ()
    if options.raw_arrays and (ragged := as_ragged_table(result)):
        (result, vectors), source = ragged, {}  # Like rows, these take nothing from the source.
    if (rows := _rows_in(result, batch.name, options.raw_arrays)) is not None:
        has_column = [
            isinstance(r, Mapping) and column is not None and column.name in r for r in rows
        ]
        if column and split is ABSENT and column.name in given.schema.names and not all(has_column):
            raise _SplitFirst
        records = [conversion.output.serialize(row, split) for row in rows]
        if (trace := conversion.output.trace) and rows:
            trace.add_rows(given, rows)
        return records
    table = as_table(result)
    if column and split is ABSENT and column.name in {*given.schema.names} - {*table.schema.names}:
        raise _SplitFirst
    columns = result.items() if isinstance(result, Mapping) else ()
    shaped = [name for name, values in columns if getattr(values, "ndim", 0) > 2]
    encoded = encode_table(conversion, table, split, source, shaped, vectors)
    if (trace := conversion.output.trace) and len(table):
        trace.add_batch(given, table)
    return _with_source_features(encoded, source, given, table) if source else encoded


def _has_labels_to_number(conversion: Conversion, batch: RowBatch) -> bool:
    """Return True if the records' labels are names for `--classes`. Check them if numbers."""
    if (labels := conversion.output.labels) is None:
        return False
    table = decode_feature(batch.values, LABEL, batch.schema)
    return labels.of_table(table) is not table


def _keywords(conversion: Conversion, batch: Batch) -> dict[str, Any]:
    if isinstance(batch, FileBatch) and conversion.hook and conversion.hook.annotations:
        rows = [getattr(file.item, "rows", None) for file in batch.files]
        return {} if None in rows else {"annotations": rows}
    return {}


def _rows_in(result: Any, name: str, raw_arrays: bool) -> list[Any] | None:
    """Return the hook's result as a list of records, or None if it is a table."""
    if result is None or isinstance(result, list | tuple | Iterator):
        return list(outputs(result, name))
    return as_rows(result, raw_arrays)


def divided(conversion: Conversion, batch: B) -> Iterator[B]:
    """Divide a batch by each input's value of the `--split-by` column."""
    import numpy as np

    column = conversion.output.split_column
    assert column is not None
    names = []
    for place, value in enumerate(batch.table()[column.name].to_pylist()):
        try:
            names.append(column.of_value(value))
        except DataprepError as error:
            one = batch[place : place + 1]
            conversion.reject(one.numbers[0], one.name, named(error, one.name))
            names.append("")
    for name in filter(None, dict.fromkeys(names)):
        yield batch.where(np.array(names) == name, name)


def _with_source_features(
    records: Records, source: Schema, given: pa.RecordBatch, table: pa.RecordBatch | pa.Table
) -> Records:
    """Give each column whose type the hook left alone its feature's description from `source`.

    Decoding into Arrow loses part of that description.
    """
    same = {f.name for f in table.schema if f.name in given.schema.names}
    same = {name for name in same if table.schema.field(name).type == given.schema.field(name).type}
    schema = dict(records.schema or {})
    for name, found in schema.items():
        was, column = source.get(name), (found.path or (name,))[0]
        if was and column in same and (was.kind, was.raw) == (found.kind, found.raw):
            keeps_shape = not found.shaped and _fits(was, found, table[column])
            schema[name] = replace(
                was,
                shape=was.shape if keeps_shape else found.shape,
                nullable=was.nullable or found.nullable,
                shaped=found.shaped,
            )
    return records._replace(schema=schema)


def _fits(was: Feature, found: Feature, column: pa.Array | pa.ChunkedArray) -> bool:
    """Return True if the column's arrays, which were decoded flat, still fit the shape of `was`."""
    if was.shape == found.shape or was.path or found.shape != (None,):
        return was.shape == found.shape
    if not was.ragged_shape:
        return False
    size = math.prod(length or 1 for length in was.shape)
    return all(n % size == 0 for n in pc.list_value_length(column).to_pylist() if n is not None)
