"""The column encoder, which turns an Arrow batch into serialized Examples.

It works on whole columns, with no Python work for each row or value. `flatten` takes nested columns
apart, `values` converts their values, and `wire` writes the bytes.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dataprep.encoding import wire
from dataprep.encoding.flatten import Leaf, flatten
from dataprep.encoding.sparse import SparseRun, sparse_columns
from dataprep.encoding.values import Values, to_raw, to_stored
from readers.arrow.buffers import bytes_of, numbers_of, offsets_from
from readers.errors import DataprepError
from readers.examples.batches import read_features
from readers.examples.errors import RowError
from readers.examples.features import as_array
from readers.examples.framing import field
from readers.examples.record import FIRST, SECOND
from readers.examples.sequences import feature_list_entries, is_feature_list
from readers.schema import LIST, Feature, Schema, merge_schemas

# Enough rows to hide numpy's cost per call, and few enough to bound the memory of wide tables.
_CELLS_AT_ONCE = 1 << 20
_MIN_ROWS_AT_ONCE = 1024


class Encoded(NamedTuple):
    """A batch's serialized Examples, one for each row, and the schema of their features."""

    records: pa.Array
    schema: Schema


def encode_batch(
    batch: pa.RecordBatch | pa.Table,
    *,
    exact: Collection[str] = (),
    raw_arrays: bool = False,
    raw: Collection[str] = (),
) -> Encoded:
    """Encode each row of `batch` as an Example whose bytes don't depend on the other rows.

    Args:
        batch: The rows to encode.
        exact: The columns or features whose float64 and uint64 values are stored as 8 bytes each.
        raw_arrays: Whether to store every array of numbers as its little-endian bytes.
        raw: The features to store in that way even if `raw_arrays` is False.

    Raises:
        RowError: A value can't be stored. The error's `row` is the row's index in `batch`.
        DataprepError: A column's type can't be stored, or two columns would be the same feature.
    """
    parts, schema = [], None
    sparse = sparse_columns(batch, exact)
    width = max(batch.num_columns - len(sparse), 64)
    rows_at_once = max(_CELLS_AT_ONCE // width, _MIN_ROWS_AT_ONCE)
    slices = max(round(batch.num_rows / rows_at_once), 1)
    step = max(-(-batch.num_rows // slices), 1)
    for start in range(0, max(batch.num_rows, 1), step):
        try:
            rows = batch if slices == 1 else batch.slice(start, min(step, batch.num_rows - start))
            records, features = _encode_slice(rows, sparse, exact, raw_arrays, raw)
        except RowError as error:
            error.row += start
            raise
        parts += records.chunks
        schema = features if schema is None else merge_schemas(schema, features)
    assert schema is not None
    return Encoded(parts[0] if len(parts) == 1 else pa.concat_arrays(parts), schema)


def schema_of(
    arrow_schema: pa.Schema, *, exact: Collection[str] = (), raw_arrays: bool = False
) -> Schema:
    """Return the features that `encode_batch` makes of batches that have this Arrow schema.

    Masks are left out, because only the records with a null inside a list have them.
    """
    columns = [pa.nulls(0, arrow_type) for arrow_type in arrow_schema.types]
    batch = pa.RecordBatch.from_arrays(columns, arrow_schema.names)
    schema = encode_batch(batch, exact=exact, raw_arrays=raw_arrays).schema
    return {
        name: replace(f, nullable=bool(f.path) or arrow_schema.field(name).nullable)
        for name, f in schema.items()
    }


def select_columns(records: pa.Array, schema: Mapping[str, Feature]) -> pa.Array:
    """Rewrite Examples or SequenceExamples so that they hold only the features in `schema`."""
    context = select_features(records, {n: f for n, f in schema.items() if not is_feature_list(f)})
    if not (lists := {f.path[0] for f in schema.values() if is_feature_list(f)}):
        return context
    maps = (
        field(SECOND, b"".join(field(FIRST, entry) for entry in entries))
        for entries in feature_list_entries(records, lists)
    )
    return as_array([a + b for a, b in zip(context.to_pylist(), maps, strict=True)])


def select_features(records: pa.Array, schema: Mapping[str, Feature]) -> pa.Array:
    """Rewrite Examples so that they hold only the features in `schema`, in the schema's order.

    Records with equal values come out with equal bytes, whichever tool wrote them.
    """
    segments = []
    packed = {name: Feature("bytes") if f.raw else f for name, f in schema.items()}
    for name, stored in read_features(records, packed).items():
        kind = schema[name].kind
        if kind == "bytes":
            values = Values(kind, None, *bytes_of(stored.values))
        else:
            numbers = numbers_of(stored.values, np.float32 if kind == "float" else np.int64)
            values = Values(kind, None, numbers)
        segments += wire.feature_segments(name, values, offsets_from(stored.counts), stored.present)
    return wire.examples(segments, len(records)).combine_chunks()


def _encode_slice(
    batch: pa.RecordBatch | pa.Table,
    sparse: Collection[int],
    exact: Collection[str],
    raw_arrays: bool,
    raw: Collection[str],
) -> tuple[pa.ChunkedArray, Schema]:
    """Encode some rows of a batch. `sparse` holds the indexes of the nearly empty columns."""
    schema: Schema = {}
    segments = []
    run = SparseRun(batch.num_rows)
    for place, (name, column) in enumerate(zip(batch.schema.names, batch.columns, strict=True)):
        if isinstance(column, pa.ChunkedArray):
            column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
        if place in sparse and name not in schema and (feature := run.add(name, column)):
            schema[name] = feature
            continue
        segments += run.finish()
        for leaf in flatten(name, column):
            if leaf.name in schema:
                raise _name_collision_error(leaf, schema[leaf.name])
            as_raw = to_raw(leaf) if (raw_arrays and leaf.is_array) or leaf.name in raw else None
            values = as_raw or to_stored(leaf, name in exact or leaf.name in exact)
            path = () if leaf.path[1:] in ((), (LIST,)) else leaf.path
            nullable, is_raw = leaf.present is not None, as_raw is not None
            schema[leaf.name] = Feature(
                values.kind, values.dtype, leaf.shape, nullable, path, is_raw
            )
            offsets = None if is_raw else leaf.offsets
            segments += wire.feature_segments(leaf.name, values, offsets, leaf.present)
    return wire.examples(segments + run.finish(), batch.num_rows), schema


def _name_collision_error(leaf: Leaf, earlier: Feature) -> DataprepError:
    first = earlier.path[0] if earlier.path else leaf.name
    return DataprepError(
        f"The columns {first!r} and {leaf.path[0]!r} would both be stored as the feature "
        f"{leaf.name!r}. Rename one in a hook, or leave one out with --columns."
    )
