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
from readers.registry import Source, open_reader
from readers.schema import Schema, merge_schemas
from readers.tables.base import check_columns

_RECORDS = pa.schema({"record": pa.large_binary()})


def to_arrow(data: Source, **reader_options: Any) -> pa.RecordBatchReader:
    """Stream a source's records in order as Arrow batches, with their declared types and nesting.

    Shards without a manifest are read twice, the first time to find their schema.

    Args:
        data: A path, a URL, a list of those, or an open reader.
        **reader_options: Options of `open_reader`, such as `split` and `columns`.

    Returns:
        A stream that pandas, Polars and DuckDB all take.

    Raises:
        DataprepError: If the source can't be opened, or a record doesn't fit its schema.

    Example:
        >>> from pathlib import Path
        >>> _ = Path("points.csv").write_text("id,x\\n1,0.5\\n2,1.5\\n3,2.5\\n")
        >>> to_arrow("points.csv").read_all()["id"].to_pylist()
        [1, 2, 3]
    """
    reader = with_folder_keys(open_reader(data, **reader_options))
    tasks = reader.tasks()
    rows = ArrowRows(reader, declared_layout(reader) or find_layout(reader, tasks))
    batches = (batch for task in tasks for batch in rows.batches(task))
    return pa.RecordBatchReader.from_batches(rows.schema, batches)


@dataclass
class RecordLayout:
    """What a reader's records are made of.

    Attributes:
        columns: The schema of a table.
        features: The schema of Examples.
        opaque: Whether some records are bytes that aren't Examples.
        binary: The inferred features that hold a value which is not UTF-8.
    """

    columns: pa.Schema | None = None
    features: Schema | None = None
    opaque: bool = False
    binary: set[str] = field(default_factory=set)

    def add(self, other: RecordLayout) -> None:
        """Widen this layout to describe the records of `other` too."""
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

    def with_text(self) -> RecordLayout:
        """Return the layout with inferred bytes declared as text, where all values are UTF-8."""
        features = self.features and {
            name: replace(f, dtype="string") if f.kind == "bytes" and name not in self.binary else f
            for name, f in self.features.items()
        }
        return replace(self, features=features)


def declared_layout(reader: Reader) -> RecordLayout | None:
    """Return the layout that a reader's metadata declares, or None if it has no schema."""
    metadata = reader.metadata
    if metadata.arrow_schema is None and metadata.schema is None:
        return None
    return RecordLayout(metadata.arrow_schema, metadata.schema)


def find_layout(reader: Reader, tasks: Iterable[Task]) -> RecordLayout:
    """Read the tasks to see what their records are made of."""
    layout = RecordLayout()
    for task in tasks:
        position = task.start
        for batch in reader.read_batches(task):
            try:
                layout.add(_layout_of(batch))
            except MalformedExample:
                return RecordLayout(opaque=True)
            except RowError as error:
                raise at_record(task, position, error) from None
            position += len(batch)
    return layout


def _layout_of(batch: pa.Array | pa.RecordBatch) -> RecordLayout:
    if isinstance(batch, pa.RecordBatch):
        return RecordLayout(columns=batch.schema)
    features = infer_schema(batch)
    stored = read_features(batch, {n: f for n, f in features.items() if f.kind == "bytes"}).items()
    return RecordLayout(
        features=features, binary={name for name, s in stored if not _is_text(s.values)}
    )


def _is_text(values: pa.Array) -> bool:
    try:
        values.cast(pa.large_string())
    except pa.ArrowInvalid:
        return False
    return True


def at_record(task: Task, position: int, error: RowError) -> DataprepError:
    """Restate an error about a row of the batch at `position` with its place in the shard."""
    return DataprepError(f"{task.shard_name}, record {position + error.row}: {error}")


def chosen_features(reader: Reader, features: Schema) -> Schema:
    """Keep the inferred features that the reader's `columns` option names, or all without it."""
    columns = getattr(reader, "columns", None) or ()
    return {
        name: feature
        for name, feature in features.items()
        if not columns or name in columns or (feature.path and feature.path[0] in columns)
    }


class ArrowRows:
    """Reads tasks as batches that all have `schema`."""

    def __init__(self, reader: Reader, layout: RecordLayout) -> None:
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
        """Yield a task's records as batches of `schema`."""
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
