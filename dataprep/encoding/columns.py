"""Arrow batch -> serialized Examples, a column at a time, with no Python work per row or value.

`flatten` takes nested columns apart, `values` converts their values, and `wire` writes the bytes.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

import pyarrow as pa

from dataprep.encoding import wire
from dataprep.encoding.flatten import Leaf, flatten
from dataprep.encoding.values import to_stored
from readers.errors import DataprepError
from readers.examples.errors import RowError
from readers.schema import LIST, Feature, Schema, merge_schemas

# Enough rows to hide numpy's cost per call, and few enough to bound the memory of wide tables.
_CELLS_AT_ONCE = 1 << 20
_MIN_ROWS_AT_ONCE = 1024


class Encoded(NamedTuple):
    """A batch's Examples, their features, and the float64 features that were stored as float32."""

    records: pa.Array
    schema: Schema
    narrowed: tuple[str, ...]


def encode_batch(batch: pa.RecordBatch | pa.Table, *, exact: Collection[str] = ()) -> Encoded:
    """One Example per row. A row's bytes don't depend on the rows around it.

    exact: columns or features whose float64 and uint64 values are stored as 8 bytes each.
    An error about one row has that row's index as `row`.
    """
    parts, schema = [], None
    rows_at_once = max(_CELLS_AT_ONCE // max(batch.num_columns, 64), _MIN_ROWS_AT_ONCE)
    slices = max(round(batch.num_rows / rows_at_once), 1)
    step = max(-(-batch.num_rows // slices), 1)
    for start in range(0, max(batch.num_rows, 1), step):
        try:
            records, features = _encode(
                batch.slice(start, min(step, batch.num_rows - start)), exact
            )
        except RowError as error:
            error.row += start
            raise
        parts += records.chunks
        schema = features if schema is None else merge_schemas(schema, features)
    assert schema is not None
    narrowed = tuple(name for name, f in schema.items() if (f.kind, f.dtype) == ("float", "double"))
    return Encoded(parts[0] if len(parts) == 1 else pa.concat_arrays(parts), schema, narrowed)


def schema_of(arrow_schema: pa.Schema, *, exact: Collection[str] = ()) -> Schema:
    """The features that such batches become, apart from the masks that only some need."""
    columns = [pa.nulls(0, field.type) for field in arrow_schema]
    schema = encode_batch(
        pa.RecordBatch.from_arrays(columns, arrow_schema.names), exact=exact
    ).schema
    return {
        name: replace(f, nullable=bool(f.path) or arrow_schema.field(name).nullable)
        for name, f in schema.items()
    }


def _encode(
    batch: pa.RecordBatch | pa.Table, exact: Collection[str]
) -> tuple[pa.ChunkedArray, Schema]:
    schema: Schema = {}
    pieces = []
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        if isinstance(column, pa.ChunkedArray):
            column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
        for leaf in flatten(name, column):
            if leaf.name in schema:
                raise _collision(leaf, schema[leaf.name])
            values = to_stored(leaf, name in exact or leaf.name in exact)
            path = () if leaf.path[1:] in ((), (LIST,)) else leaf.path
            nullable = leaf.present is not None
            schema[leaf.name] = Feature(values.kind, values.dtype, leaf.shape, nullable, path)
            pieces += wire.feature_pieces(leaf.name, values, leaf.offsets, leaf.present)
    return wire.examples(pieces, batch.num_rows), schema


def _collision(leaf: Leaf, earlier: Feature) -> DataprepError:
    first = earlier.path[0] if earlier.path else leaf.name
    return DataprepError(
        f"The columns {first!r} and {leaf.path[0]!r} would both be stored as the feature "
        f"{leaf.name!r}. Rename one in a hook, or leave one out with --columns."
    )
