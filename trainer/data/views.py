"""Gives a model new data in the types that it was trained on: exactly, or not at all.

A view changes a reader's batches as they pass. Nothing here imports TensorFlow.
"""

from __future__ import annotations

import contextlib
import functools
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

import pyarrow as pa

from dataprep.encoding.columns import encode_batch, schema_of
from readers.base import Metadata, Reader, Task
from readers.errors import DataprepError
from readers.examples import decode_batch
from readers.examples.values import value_type
from readers.schema import Feature, Schema
from trainer.data.sources import columns_of

Batch: TypeAlias = pa.Array | pa.RecordBatch

_TIME = re.compile(r"(date|timestamp|time|duration)\d*\[\w+(, tz=)?")


class ReaderView(Reader):
    """Serves the batches of `source` as `change` makes them, which `metadata` describes.

    `origin` is the reader that lies under all the views.
    """

    def __init__(self, source: Reader, metadata: Metadata, change: Callable[[Batch], Batch]):
        self._source, self._metadata, self._change = source, metadata, change
        self.origin: Reader = source.origin if isinstance(source, ReaderView) else source
        self.as_vector = getattr(source, "as_vector", False)

    @property
    def metadata(self) -> Metadata:
        return self._metadata

    def create_shards(self) -> dict[str, tuple[int, int]]:
        return self._source.create_shards()

    def convert(self, batch: Batch) -> Batch:
        """Convert a batch of `origin`."""
        source = self._source
        return self._change(source.convert(batch) if isinstance(source, ReaderView) else batch)

    def read_batches(self, task: Task) -> Iterator[Batch]:
        return map(self._change, self._source.read_batches(task))

    def read_records(self, task: Task) -> Iterator[Any]:
        for batch in self.read_batches(task):
            yield from batch.to_pylist()


def declared_schema(reader: Reader) -> Schema | None:
    """Return the features of a dataset or a table, or None if the reader doesn't declare them."""
    metadata = reader.metadata
    if metadata.schema is None and metadata.arrow_schema is not None:
        with contextlib.suppress(DataprepError):  # dataset_fn may take what no Example can hold.
            return schema_of(metadata.arrow_schema)
    return metadata.schema


def is_table(reader: Reader) -> bool:
    return reader.metadata.schema is None and reader.metadata.arrow_schema is not None


def time_kind(feature: Feature) -> tuple[str | None, ...] | None:
    """Return what a time measures and whether it has a zone, or None for another feature."""
    match = _TIME.match(feature.dtype or "")
    return match.groups() if match else None


def in_trained_types(
    reader: Reader,
    trained: Schema | None,
    *,
    names: Collection[str] | None = None,
    as_table: bool | None = None,
    is_strict: bool = True,
) -> Reader:
    """Return the reader, or a view that gives its times in the units of the `trained` features.

    `names` is for `--label`: only those features are compared, and floats become integers where the
    training had integers. `as_table` is for a `dataset_fn`, which parses the records itself: they
    also come as rows or as Examples, and are stored, as in the training. Without `is_strict`,
    nothing is refused: a feature that can't be compared stays as it is, and a column is null in the
    batches where it doesn't convert.
    """
    found = declared_schema(reader) or {}
    trained = {n: f for n, f in (trained or {}).items() if n in found and f.kind and found[n].kind}
    if names is not None:
        wanted = columns_of({name: found[name] for name in names if name in found})
        found = {name: f for name, f in found.items() if (*f.path, name)[0] in wanted}
        trained = {name: feature for name, feature in trained.items() if name in names}
    changed = {}
    for name, then in trained.items():
        if remedy := _remedy_if_incomparable(now := found[name], then):
            if not is_strict:
                continue
            raise DataprepError(
                f"The column {name!r} was {then.type_text} in the training data and is "
                f"{now.type_text} here, so its numbers would mean something else. {remedy}"
                + (", or leave it out with --columns." if names is None else ".")
            )
        is_stored_otherwise = as_table is False and _as_bytes(now) != _as_bytes(then)
        if is_stored_otherwise or (now.dtype != then.dtype and time_kind(now) and time_kind(then)):
            changed[name] = replace(now, kind=then.kind, dtype=then.dtype, raw=then.raw)
        elif names is not None and (now.kind, then.kind) == ("float", "int64"):
            changed[name] = replace(now, kind="int64", dtype="int64")  # As pandas stores them.
    was_table = is_table(reader)
    as_rows = was_table if as_table is None or not trained else as_table
    # A dataset_fn may take a row as a vector.
    columns = columns_of(found)
    order = list(dict.fromkeys([*columns_of(trained), *columns])) if as_table else columns
    if not changed and as_rows == was_table and (order == columns or not trained):
        return reader

    types = {name: value_type(feature.kind, feature.dtype) for name, feature in changed.items()}
    to_rows = functools.partial(_to_rows, found, order, types, is_strict)
    classes, arrow_schema = reader.metadata.class_names, reader.metadata.arrow_schema
    if as_rows:
        blanks = {field.name: pa.nulls(0, field.type) for field in arrow_schema or ()}
        empty = pa.record_batch(blanks) if was_table else pa.array([], pa.large_binary())
        return ReaderView(reader, Metadata.of_table(to_rows(empty).schema, classes), to_rows)
    metadata = Metadata(schema=found | changed, class_names=classes)
    return ReaderView(reader, metadata, functools.partial(_to_examples, to_rows, found | changed))


def _remedy_if_incomparable(now: Feature, then: Feature) -> str | None:
    shapes = [[size or 0 for size in one.shape if size != 1] for one in (now, then)]
    if now.dtype and then.dtype and time_kind(now) != time_kind(then):
        return "Give it the training's type, in a hook or in the source"
    if min(map(len, shapes)) > 1 and shapes[0] != shapes[1] and _same_size(*shapes):
        return "Transpose or reshape it in a hook"
    return None


def _same_size(one: list[int], other: list[int]) -> bool:
    return math.prod(one) == math.prod(other) > 0


def _as_bytes(feature: Feature) -> tuple[bool, str | None] | None:
    """Return how a feature's numbers are stored as bytes, or None if they aren't."""
    is_exact = feature.kind == "bytes" and feature.dtype in ("double", "uint64")
    return (feature.raw, feature.dtype) if feature.raw or is_exact else None


def _to_rows(
    schema: Schema,
    columns: list[str],
    types: Mapping[str, pa.DataType],
    is_strict: bool,
    batch: Batch,
) -> pa.RecordBatch:
    rows = batch if isinstance(batch, pa.RecordBatch) else decode_batch(batch, schema)
    return pa.record_batch({name: _cast(name, rows[name], types, is_strict) for name in columns})


def _to_examples(to_rows: Callable[[Batch], Batch], schema: Schema, batch: Batch) -> pa.Array:
    raw = [name for name, feature in schema.items() if feature.raw]
    exact = [name for name, feature in schema.items() if _as_bytes(feature) and not feature.raw]
    shaped = [name for name, feature in schema.items() if feature.shaped]
    return encode_batch(to_rows(batch), exact=exact, raw=raw, shaped=shaped).records


def _cast(
    name: str, column: pa.Array, types: Mapping[str, pa.DataType], is_strict: bool
) -> pa.Array:
    """Give the features in a column their `types`, and refuse if a value would change."""
    if (target := _retyped(name, column.type, types)) == column.type:
        return column
    with contextlib.suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
        cast = column.cast(target)
        # Arrow checks casts of times and integers, and rounds floats. The way back also fails for
        # integers so large that a float has lost their last digits.
        if cast.cast(column.type).equals(column) or "float" not in str(target):
            return cast
    if not is_strict:
        return pa.nulls(len(column), target)
    raise DataprepError(
        f"The column {name!r} was {target} in the training data and is {column.type} here, with "
        f"values that don't convert exactly. Store it as {target}, in a hook or in the source."
    )


def _retyped(name: str, kind: pa.DataType, types: Mapping[str, pa.DataType]) -> pa.DataType:
    if pa.types.is_struct(kind):
        return pa.struct([f.with_type(_retyped(f"{name}.{f.name}", f.type, types)) for f in kind])
    if pa.types.is_map(kind):
        keys, values = (f"{name}.keys", kind.key_type), (f"{name}.values", kind.item_type)
        return pa.map_(_retyped(*keys, types), _retyped(*values, types))
    if not hasattr(kind, "value_type") or pa.types.is_dictionary(kind):
        return types.get(name, kind)
    if (items := _retyped(name, kind.value_type, types)) == kind.value_type:
        return kind
    if isinstance(kind, pa.FixedShapeTensorType):
        return pa.fixed_shape_tensor(items, kind.shape, kind.dim_names, kind.permutation)
    return pa.list_(items, getattr(kind, "list_size", -1))
