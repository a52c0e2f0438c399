"""Converts between rows and `SequenceExample`s, in the layout of spark-tfrecord.

A column of arrays of arrays is a feature list, and the other columns are the context.
"""

from __future__ import annotations

import itertools

import pyarrow as pa
import pyarrow.compute as pc

from dataprep.encoding.columns import encode_batch, schema_of
from dataprep.encoding.features import ALL
from dataprep.spark.columns import refuse_masks
from readers.errors import DataprepError
from readers.examples import decode_batch, infer_schema
from readers.examples.framing import field
from readers.examples.record import FIRST, SECOND, walk
from readers.examples.sequences import as_feature_lists, is_feature_list


def _list_depth(kind: pa.DataType) -> int:
    return 1 + _list_depth(kind.value_type) if pa.types.is_list(kind) else 0


def decode(records: pa.Array, schema: pa.Schema) -> dict[str, pa.Array]:
    """Decode SequenceExamples into the columns of `schema`.

    A feature list with one value in each step may also be read as a plain array.
    """
    lists = {f.path[0] for f in infer_schema(records).values() if is_feature_list(f)}
    flat = {
        column.name for column in schema if column.name in lists and _list_depth(column.type) == 1
    }
    for column in schema:
        if column.name in lists and not _list_depth(column.type):
            raise DataprepError(f"{column.name!r} is a feature list. Give it an array type.")
    nested = pa.schema(f.with_type(pa.list_(f.type)) if f.name in flat else f for f in schema)
    batch = decode_batch(records, as_feature_lists(schema_of(nested)))
    return {
        name: _unwrap_steps(name, column) if name in flat else column
        for name, column in zip(batch.schema.names, batch.columns, strict=True)
    }


def _unwrap_steps(name: str, column: pa.Array) -> pa.Array:
    """Turn lists of one-value steps into lists of values, and refuse steps of any other length."""
    steps = column.values
    if set(pc.unique(steps.value_lengths()).to_pylist()) - {1}:
        raise DataprepError(
            f"Some steps of the feature list {name!r} don't have exactly one value. "
            "Give it the type of an array of arrays."
        )
    return type(column).from_arrays(column.offsets, steps.flatten(), mask=column.is_null())


def prepare_batch(batch: pa.RecordBatch) -> list[bytes]:
    """Encode each row as a SequenceExample. This is the hook that the Spark writer converts with.

    A context has the same bytes as an Example, so the column encoder writes it, and the feature
    lists are appended.
    """
    nested = [column.name for column in batch.schema if _list_depth(column.type) == 2]
    context = batch.select([name for name in batch.schema.names if name not in nested])
    starts = [b""] * len(batch)
    if context.num_columns:
        records, features = encode_batch(context, float32=[ALL])
        refuse_masks(features)
        starts = records.to_pylist()
    entries = [_feature_list_entries(name, batch[name]) for name in nested]
    return [
        start + field(SECOND, b"".join(lists))
        for start, *lists in zip(starts, *entries, strict=True)
    ]


def _feature_list_entries(name: str, column: pa.Array) -> list[bytes]:
    """Return each row's entry in the map of feature lists, or empty bytes if the row is null."""
    steps = column.flatten()
    if steps.null_count or steps.flatten().null_count:
        raise DataprepError(f"{name!r} has a null inside, which a feature list can't hold.")
    examples = (
        encode_batch(pa.record_batch({name: steps}), float32=[ALL]).records.to_pylist()
        if steps
        else []
    )
    features = (field(FIRST, _only_feature(example)) for example in examples)
    key = field(FIRST, name.encode())
    return [
        b""
        if count is None
        else field(FIRST, key + field(SECOND, b"".join(itertools.islice(features, count))))
        for count in column.value_lengths().to_pylist()
    ]


def _only_feature(example: bytes) -> bytes:
    """Return the serialized Feature inside an Example that has just one."""
    start, end = 0, len(example)
    for _ in ("features", "entry", "value"):
        *_, (_, start, end) = walk(example, start, end)
    return example[start:end]
