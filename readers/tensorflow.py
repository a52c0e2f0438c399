"""Any reader as a `tf.data.Dataset`.

Each call from TensorFlow into Python is costly, so Python hands over a few megabytes at a time, as
flat buffers that graph ops cut into records.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from readers.arrow.buffers import data_of, offsets_of
from readers.base import Reader, Task
from readers.errors import DataprepError, require
from readers.inventory.split_folders import check_one_split
from readers.io.allocator import keep_freed_memory
from readers.loading.tensorflow_private import without_deprecation_warnings
from readers.options import check_integer
from readers.tables.base import to_vectors

if TYPE_CHECKING:
    import tensorflow as tf
else:
    tf = require("tensorflow", "train")

__all__ = ["as_dataset"]

Batch: TypeAlias = pa.Array | pa.RecordBatch


def as_dataset(
    reader: Reader,
    batch_size: int | None = None,
    *,
    tasks: Iterable[Task] | None = None,
    fill_nulls: bool = False,
) -> tf.data.Dataset:
    """Make a `tf.data.Dataset` of a reader's records, in order.

    Args:
        reader: The reader, as `open_reader` returns it.
        batch_size: Give batches of this many records, instead of single records.
        tasks: The tasks to read. By default, all of the reader's.
        fill_nulls: Give 0 or "" for a null. A null in a float column is always NaN.

    Returns:
        A dataset of `tf.string` for records that are bytes. For rows, it has a dict of typed
        columns, with lists as ragged tensors.

    Raises:
        DataprepError: If a column's type has no tensor, or the reader has several splits and was
            opened without `split`. A null that can't be given fails the iteration.

    Example:
        >>> from pathlib import Path
        >>> _ = Path("points.csv").write_text("id,x\\n1,0.5\\n2,1.5\\n3,2.5\\n")
        >>> from readers import open_reader
        >>> [batch["id"].numpy().tolist() for batch in as_dataset(open_reader("points.csv"), 2)]
        [[1, 2], [3]]
    """
    if tasks is None:
        check_one_split(reader, "as_dataset")
    chosen = reader.tasks() if tasks is None else list(tasks)

    def batches() -> Iterator[Batch]:
        return itertools.chain.from_iterable(map(reader.read_batches, chosen))

    return from_batches(batches, reader, batch_size, fill_nulls=fill_nulls)


def from_batches(
    make_batches: Callable[[], Iterable[Batch]],
    reader: Reader,
    batch_size: int | None = None,
    *,
    fill_nulls: bool = False,
) -> tf.data.Dataset:
    """Make a dataset as `as_dataset` does, from batches that the caller has put in order."""
    if batch_size is not None:
        check_integer("batch_size", batch_size, least=1)

    def flatten(batch: Batch) -> dict[str, Any]:
        if isinstance(batch, pa.Array):
            return _flatten("record", batch, fill_nulls)
        if getattr(reader, "as_vector", False):
            return {"values": to_vectors(batch)}
        return {name: _flatten(name, column, fill_nulls) for name, column in _columns(batch)}

    def chunks() -> Iterator[dict[str, Any]]:
        keep_freed_memory()
        return map(flatten, filter(len, make_batches()))

    empty = flatten(_empty_batch(reader))
    is_table = not any(isinstance(leaf, np.ndarray | bytes) for leaf in empty.values())
    leaves = tf.nest.flatten(empty)
    # The older output_types form passes numpy arrays straight through, with no eager ops.
    with without_deprecation_warnings():
        dataset = tf.data.Dataset.from_generator(
            lambda: (tuple(tf.nest.flatten(chunk)) for chunk in chunks()),
            output_types=tuple(
                tf.string if isinstance(x, bytes) else tf.as_dtype(x.dtype) for x in leaves
            ),
            output_shapes=tuple(
                () if isinstance(x, bytes) else (None, *x.shape[1:]) for x in leaves
            ),
        )

    def assemble(*tensors: tf.Tensor) -> Any:
        chunk = tf.nest.pack_sequence_as(empty, tensors)
        return {name: _assemble(c) for name, c in chunk.items()} if is_table else _assemble(chunk)

    dataset = dataset.prefetch(2).map(assemble)
    if batch_size is None:
        return dataset.unbatch()
    if any(isinstance(spec, tf.RaggedTensorSpec) for spec in tf.nest.flatten(dataset.element_spec)):
        return dataset.unbatch().ragged_batch(batch_size)
    return dataset.rebatch(batch_size)


def _empty_batch(reader: Reader) -> Batch:
    """Return a batch of no records that has the type of the reader's batches."""
    if (schema := reader.metadata.arrow_schema) is not None:
        return pa.RecordBatch.from_pylist([], schema)
    if reader.metadata.schema is None:
        for task in reader.tasks()[:1]:
            first = Task(task.shard_name, task.start, min(task.start + 256, task.end))
            return next(iter(reader.read_batches(first)))[:0]
    return pa.array([], pa.large_binary())


def _columns(batch: pa.RecordBatch) -> Iterator[tuple[str, pa.Array]]:
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        yield from _fields(name, column)


def _fields(name: str, column: pa.Array) -> Iterator[tuple[str, pa.Array]]:
    """Yield a column's leaves under their names in an Example: `a.b`, `m.keys`, `m.values`."""
    kind = column.type
    if pa.types.is_struct(kind):
        for field, values in zip(kind, column.flatten(), strict=True):
            yield from _fields(f"{name}.{field.name}", values)
    elif pa.types.is_map(kind):
        pair = pa.struct([("keys", kind.key_type), ("values", kind.item_type)])
        entries = pa.StructArray.from_arrays([column.keys, column.items], fields=list(pair))
        yield from _fields(name, pa.ListArray.from_arrays(column.offsets, entries))
    elif _is_list(kind) and (kind.value_type.num_fields and not _is_list(kind.value_type)):
        offsets = np.concatenate([[0], _lengths(column).cumsum()])
        for inner, values in _fields(name, column.flatten()):
            yield inner, pa.LargeListArray.from_arrays(offsets, values)
    else:
        yield name, column


def _is_list(kind: pa.DataType) -> bool:
    lists = pa.ListType | pa.LargeListType | pa.FixedSizeListType
    return isinstance(kind, lists | pa.ListViewType | pa.LargeListViewType)


def _lengths(column: pa.Array) -> np.ndarray:
    return pc.list_value_length(column).fill_null(0).to_numpy().astype(np.int64)


def _flatten(name: str, column: pa.Array, fill_nulls: bool) -> dict[str, Any]:
    """Convert a column to numpy arrays and bytes, from which `_assemble` makes its tensor."""
    kind = column.type
    if pa.types.is_dictionary(kind):
        return _flatten(name, column.dictionary_decode(), fill_nulls)
    if isinstance(kind, pa.FixedShapeTensorType) and not column.null_count:
        values = _flatten(name, column.storage.flatten(), fill_nulls)["values"]
        return {"values": values.reshape(len(column), *kind.shape)}
    if pa.types.is_floating(kind) or pa.types.is_null(kind):
        floats = column.cast(pa.float32()) if pa.types.is_null(kind) else column
        return {"values": floats.to_numpy(zero_copy_only=False)}
    if column.null_count and not fill_nulls:
        raise DataprepError(
            f"Column {name!r} ({kind}) has nulls, which its tensor can't hold. Leave the column "
            "out, convert the table to a dataset first, or pass fill_nulls=True to get 0 or ''."
        )
    if _is_list(kind):
        return {"lengths": _lengths(column), "items": _flatten(name, column.flatten(), fill_nulls)}
    if pa.types.is_temporal(kind):
        if pa.types.is_date(kind):
            column = column.cast(pa.date32())
        column = column.view(pa.int32() if column.type.bit_width == 32 else pa.int64())
        column = column.cast(pa.int64())
    if pa.types.is_integer(column.type) or pa.types.is_boolean(kind):
        if column.null_count:
            column = column.fill_null(False if pa.types.is_boolean(kind) else 0)
        return {"values": column.to_numpy(zero_copy_only=False)}
    try:
        text = column.cast(pa.string()) if pa.types.is_decimal(kind) else column
        text = text.cast(pa.large_binary())
    except pa.ArrowNotImplementedError:
        raise DataprepError(
            f"Column {name!r} is {kind}, which has no tensor. Leave it out."
        ) from None
    text = text.fill_null(b"") if text.null_count else text
    offsets = offsets_of(text) if len(text) else np.zeros(1, np.int64)
    return {"data": bytes(data_of(text)[offsets[0] : offsets[-1]]), "bounds": offsets - offsets[0]}


def _assemble(parts: dict[str, Any]) -> tf.Tensor | tf.RaggedTensor:
    if "values" in parts:
        return parts["values"]
    if "lengths" in parts:
        items = _assemble(parts["items"])
        return tf.RaggedTensor.from_row_lengths(items, parts["lengths"], validate=False)
    bounds = parts["bounds"]
    return tf.strings.substr(parts["data"], bounds[:-1], bounds[1:] - bounds[:-1])
