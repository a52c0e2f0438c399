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
from dataprep.encoding.features import is_rounded, round_schema
from dataprep.encoding.flatten import Leaf, flatten
from dataprep.encoding.sparse import SparseRun, sparse_columns
from dataprep.encoding.values import Values, to_raw, to_stored
from readers.arrow.buffers import bytes_of, numbers_of, offsets_from
from readers.errors import DataprepError
from readers.examples.annexes import absorb_annexes, with_annexes
from readers.examples.batches import read_features
from readers.examples.errors import RowError
from readers.examples.features import as_array
from readers.examples.framing import field
from readers.examples.record import FIRST, SECOND
from readers.examples.sequences import feature_list_entries, is_feature_list
from readers.schema import LIST, REST, SHAPE, Feature, Schema, merge_schemas

# Enough rows to hide numpy's cost per call, and few enough to bound the memory of wide tables.
_CELLS_AT_ONCE = 1 << 20
_MIN_ROWS_AT_ONCE = 1024


class Encoded(NamedTuple):
    """A batch's serialized Examples, one for each row, and the schema of their features."""

    records: pa.Array
    schema: Schema


class _Choices(NamedTuple):
    """The keyword arguments of `encode_batch`."""

    exact: Collection[str]
    float32: Collection[str]
    raw_arrays: bool
    raw: Collection[str]
    shaped: Collection[str]


def encode_batch(
    batch: pa.RecordBatch | pa.Table,
    *,
    exact: Collection[str] = (),
    float32: Collection[str] = (),
    raw_arrays: bool = False,
    raw: Collection[str] = (),
    shaped: Collection[str] = (),
) -> Encoded:
    """Encode each row of `batch` as an Example whose bytes don't depend on the other rows.

    Args:
        batch: The rows to encode.
        exact: The columns or features whose float64 and uint64 values are stored as 8 bytes each.
        float32: Those whose float64 values are only rounded. The schema still calls them double.
        raw_arrays: Whether to store every array of numbers as its little-endian bytes.
        raw: The features to store in that way even if `raw_arrays` is False.
        shaped: The columns of arrays whose shape each record holds, since other batches may differ.

    Raises:
        RowError: A value can't be stored. The error's `row` is the row's index in `batch`.
        DataprepError: A column's type can't be stored, or two columns would be the same feature.
    """
    parts, schema = [], None
    choices = _Choices(exact, float32, raw_arrays, raw, shaped)
    sparse = sparse_columns(batch, lambda name: name in exact or is_rounded(name, float32))
    width = max(batch.num_columns - len(sparse), 64)
    rows_at_once = max(_CELLS_AT_ONCE // width, _MIN_ROWS_AT_ONCE)
    slices = max(round(batch.num_rows / rows_at_once), 1)
    step = max(-(-batch.num_rows // slices), 1)
    for start in range(0, max(batch.num_rows, 1), step):
        try:
            rows = batch if slices == 1 else batch.slice(start, min(step, batch.num_rows - start))
            records, features = _encode_slice(rows, sparse, choices)
        except RowError as error:
            error.row += start
            raise
        parts += records.chunks
        schema = features if schema is None else merge_schemas(schema, features)
    assert schema is not None
    joined = _joined(parts)
    # A table that was decoded from records may have the shapes of its arrays as a column.
    return Encoded(joined, absorb_annexes(schema, lambda some: read_features(joined, some)))


def schema_of(
    arrow_schema: pa.Schema,
    *,
    exact: Collection[str] = (),
    float32: Collection[str] = (),
    raw_arrays: bool = False,
) -> Schema:
    """Return the features that `encode_batch` makes of batches that have this Arrow schema.

    Masks are left out, because only the records with a null inside a list have them.
    """
    columns = [pa.nulls(0, arrow_type) for arrow_type in arrow_schema.types]
    batch = pa.RecordBatch.from_arrays(columns, arrow_schema.names)
    schema = encode_batch(batch, exact=exact, raw_arrays=raw_arrays).schema
    return {
        name: replace(f, nullable=bool(f.path) or arrow_schema.field(name).nullable)
        for name, f in round_schema(schema, float32).items()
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
    # Each annex is copied as a feature of its own, and each raw array as its bytes.
    held = {
        name: Feature("bytes") if f.raw else replace(f, dtype=None, shaped=False)
        for name, f in with_annexes(schema).items()
        if name in schema or name.endswith(REST) or schema[name.removesuffix(SHAPE)].shaped
    }
    for name, stored in read_features(records, held).items():
        kind = held[name].kind
        if kind == "bytes":
            values = Values(kind, None, *bytes_of(stored.values))
        else:
            numbers = numbers_of(stored.values, np.float32 if kind == "float" else np.int64)
            values = Values(kind, None, numbers)
        segments += wire.feature_segments(name, values, offsets_from(stored.counts), stored.present)
    return _joined(wire.examples(segments, len(records)).chunks)


def _joined(parts: list[pa.Array]) -> pa.Array:
    """Concatenate arrays, without the copy that Arrow makes even of a single one."""
    return parts[0] if len(parts) == 1 else pa.concat_arrays(parts)


def _encode_slice(
    batch: pa.RecordBatch | pa.Table, sparse: Collection[int], choices: _Choices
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
            schema[leaf.name], own = _encode_leaf(leaf, choices)
            segments += own
    return wire.examples(segments + run.finish(), batch.num_rows), schema


def _encode_leaf(leaf: Leaf, choices: _Choices) -> tuple[Feature, list[wire.Segment]]:
    """Return the feature that a leaf becomes, and the segments of its entry and its annexes."""
    name, column = leaf.name, leaf.path[0]
    raw = to_raw(leaf) if (choices.raw_arrays and leaf.is_array) or name in choices.raw else None
    is_exact = column in choices.exact or name in choices.exact
    values = raw or to_stored(leaf, is_exact, is_rounded(name, choices.float32))
    segments = wire.feature_segments(name, values, None if raw else leaf.offsets, leaf.present)
    if (rests := values.rests) is not None and rests.offsets is not None:
        segments += wire.feature_segments(name + REST, rests, None, np.diff(rests.offsets) > 0)
    is_shaped = name in choices.shaped and len(leaf.shape) > 1 and None not in leaf.shape
    if is_shaped and leaf.offsets is not None:
        present = np.diff(leaf.offsets) > 0
        sizes = Values("int64", None, np.tile(np.array(leaf.shape, np.int64), present.sum()))
        offsets = offsets_from(present * len(leaf.shape))
        segments += wire.feature_segments(name + SHAPE, sizes, offsets, present)
    path = () if leaf.path[1:] in ((), (LIST,)) else leaf.path
    nullable = leaf.present is not None
    feature = Feature(values.kind, values.dtype, leaf.shape, nullable, path, bool(raw), is_shaped)
    return feature, segments


def _name_collision_error(leaf: Leaf, earlier: Feature) -> DataprepError:
    first = earlier.path[0] if earlier.path else leaf.name
    return DataprepError(
        f"The columns {first!r} and {leaf.path[0]!r} would both be stored as the feature "
        f"{leaf.name!r}. Rename one in a hook, or leave one out with --columns."
    )
