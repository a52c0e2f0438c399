"""Any reader's records as Arrow batches of one schema, for `readers.to_arrow` and `export`."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa

from readers.base import Reader, Task
from readers.datasets.folder_keys import with_folder_keys
from readers.errors import DataprepError
from readers.examples.batches import MAX_FREE_CELLS, decode_batch, read_features
from readers.examples.errors import MalformedExample, RowError
from readers.examples.sequences import infer_schema
from readers.registry import open_reader
from readers.schema import Schema, merge_schemas
from readers.tables.base import check_columns

_RECORDS = pa.schema({"record": pa.large_binary()})


def to_arrow(data: Any, **reader_options: Any) -> pa.RecordBatchReader:
    """A stream of `data`'s records, in order, with their declared types and nesting.

    pandas, Polars and DuckDB all take it. The options are `open_reader`'s, such as `split` and
    `columns`. Shards without a manifest are read twice: first for their schema.
    """
    reader = with_folder_keys(open_reader(data, **reader_options))
    tasks = reader.tasks()
    rows = Rows(reader, declared_layout(reader) or find_layout(reader, tasks))
    batches = (batch for task in tasks for batch in rows.batches(task))
    return pa.RecordBatchReader.from_batches(rows.schema, batches)


@dataclass
class Layout:
    """What records are made of: a table's `columns`, Examples' `features`, or `opaque` bytes.

    binary: of features that were inferred, those with a value that is not UTF-8.
    """

    columns: pa.Schema | None = None
    features: Schema | None = None
    opaque: bool = False
    binary: set[str] = field(default_factory=set)

    def add(self, other: Layout) -> None:
        self.opaque |= other.opaque
        self.binary |= other.binary
        if other.columns is not None:
            both = [one for one in (self.columns, other.columns) if one is not None]
            self.columns = pa.unify_schemas(both, promote_options="permissive")
        if other.features is not None:
            known = self.features
            self.features = (
                other.features if known is None else merge_schemas(known, other.features)
            )

    def with_text(self) -> Layout:
        """The layout with inferred bytes declared to be text, where all of them are."""
        features = self.features and {
            name: replace(f, dtype="string") if f.kind == "bytes" and name not in self.binary else f
            for name, f in self.features.items()
        }
        return replace(self, features=features)


def declared_layout(reader: Reader) -> Layout | None:
    metadata = reader.metadata
    if metadata.arrow_schema is None and metadata.schema is None:
        return None
    return Layout(metadata.arrow_schema, metadata.schema)


def find_layout(reader: Reader, tasks: Iterable[Task]) -> Layout:
    """Read the tasks to see what their records are made of."""
    layout = Layout()
    for task in tasks:
        position = task.start
        for batch in reader.read_batches(task):
            try:
                layout.add(_layout_of(batch))
            except MalformedExample:
                return Layout(opaque=True)
            except RowError as error:
                raise at_record(task, position, error) from None
            position += len(batch)
    return layout


def _layout_of(batch: pa.Array | pa.RecordBatch) -> Layout:
    if isinstance(batch, pa.RecordBatch):
        return Layout(columns=batch.schema)
    features = infer_schema(batch)
    stored = read_features(batch, {n: f for n, f in features.items() if f.kind == "bytes"}).items()
    return Layout(features=features, binary={name for name, s in stored if not _is_text(s.values)})


def _is_text(values: pa.Array) -> bool:
    try:
        values.cast(pa.large_string())
    except pa.ArrowInvalid:
        return False
    return True


def at_record(task: Task, position: int, error: RowError) -> DataprepError:
    """An error about a row of the batch that starts at `position`, with its place in the shard."""
    return DataprepError(f"{task.shard_name}, record {position + error.row}: {error}")


def chosen_features(reader: Reader, features: Schema) -> Schema:
    """Those of some inferred features that the reader's `columns` name; all, if it has none."""
    columns = getattr(reader, "columns", None) or ()
    return {
        name: feature
        for name, feature in features.items()
        if not columns or name in columns or (feature.path and feature.path[0] in columns)
    }


class Rows:
    """Reads tasks as batches that all have `schema`."""

    def __init__(self, reader: Reader, layout: Layout) -> None:
        self._reader, self._features = reader, None
        if layout.columns is not None:
            self.schema = layout.columns
        elif layout.features and not layout.opaque:
            self._features = layout.features
            if reader.metadata.schema is None:
                check_columns(getattr(reader, "columns", None) or (), list(layout.features))
                self._features = chosen_features(reader, layout.features)
            self.schema = decode_batch([], self._features).schema
        else:
            self.schema = _RECORDS
            if layout.opaque:
                logging.getLogger("dataprep").warning(
                    "Not all records are tf.train.Examples, so they come as one column of bytes."
                )

    def batches(self, task: Task) -> Iterator[pa.RecordBatch]:
        position = task.start
        step = max(MAX_FREE_CELLS // 8 // max(len(self._features or ()), 1), 1)
        for batch in self._reader.read_batches(task):
            for start in range(0, len(batch), step):
                try:
                    yield self._fitted(batch.slice(start, step))
                except RowError as error:
                    raise at_record(task, position + start, error) from None
            position += len(batch)

    def _fitted(self, batch: pa.Array | pa.RecordBatch) -> pa.RecordBatch:
        if self._features is not None:
            batch = decode_batch(batch, self._features)
        elif isinstance(batch, pa.Array):
            batch = pa.RecordBatch.from_arrays([batch], _RECORDS.names)
        if batch.schema == self.schema:
            return batch
        columns = [
            batch[column.name].cast(column.type)
            if column.name in batch.schema.names
            else pa.nulls(len(batch), column.type)
            for column in self.schema
        ]
        return pa.RecordBatch.from_arrays(columns, schema=self.schema)
