"""Tables in the caller's memory as sources: anything that exports an Arrow stream.

A stream may be readable only once, and only in this process. It is therefore copied to an Arrow
file, of which the workers read ranges as they do of any table.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from dataprep.conversion.request import Request
from dataprep.conversion.sources.base import (
    IN_MEMORY,
    ChooseUnread,
    ListedSource,
    UnrepeatableSource,
    Workspace,
)
from dataprep.conversion.sources.ranges import RangeSource
from dataprep.runtime.engines import ENGINES
from readers.arrow.casts import without_views
from readers.base import Metadata, Task
from readers.errors import DataprepError, UsageError
from readers.io import owned, storage
from readers.io.scratch import Scratch
from readers.tables.arrow import ArrowReader
from readers.tables.base import TableReader

_BATCH_BYTES = 4 << 20


class StreamSource(UnrepeatableSource):
    """An object with `__arrow_c_stream__` as a `Source`, such as a pandas or Polars DataFrame."""

    def __init__(self, table: object, reader_options: Mapping[str, Any], request: Request) -> None:
        super().__init__(IN_MEMORY, request.scope)
        if unknown := sorted(reader_options.keys() - {"columns"}):
            raise UsageError(f"{unknown[0]} doesn't apply to {IN_MEMORY}. Only columns does.")
        try:
            self._batches = pa.RecordBatchReader.from_stream(table)
        except (pa.ArrowException, ValueError, TypeError) as error:
            raise DataprepError(
                f"This {type(table).__name__} gives no Arrow table: {error}. Pass a table whose "
                "columns each have one type, or call to_frame() on a single column."
            ) from None
        self._options, self._request, self._scratch = reader_options, request, Scratch()

    def list_inputs(
        self,
        workspace: Workspace,
        known_classes: Sequence[str] = (),
        choose_unread: ChooseUnread | None = None,
    ) -> ListedSource:
        folder = storage.join(workspace.folder, "table")
        if storage.is_remote(folder) and not ENGINES[self._request.options.engine].is_remote:
            folder = self._scratch()
        owned.make_work_folder(folder)
        workspace.cleanup.callback(owned.remove_tree, folder)
        self._copy_to(path := storage.join(folder, "rows.arrows"))
        reader = _CopiedTable(ArrowReader(path, **self._options))
        source = RangeSource(reader, self._request, {}, is_callers=False)
        return source.list_inputs(workspace, known_classes)

    def _copy_to(self, path: str) -> None:
        """Write the stream in small batches, which are what the workers share out."""
        given, limit, rows = self._batches.schema, self._request.options.limit, 0
        fields = [field.with_type(_plain(pa.nulls(0, field.type)).type) for field in given]
        schema = pa.schema(fields, given.metadata)
        with storage.open_write(path) as file, pa.ipc.new_stream(file, schema) as writer:
            for batch in self._batches:
                step = max(len(batch) * _BATCH_BYTES // (batch.get_total_buffer_size() + 1), 1)
                batch = pa.record_batch(list(map(without_views, batch.columns)), schema.names)
                for start in range(0, len(batch), step):
                    part = batch.slice(start, step)
                    writer.write_batch(
                        pa.record_batch(list(map(_plain, part.columns)), schema=schema)
                    )
                    if (rows := rows + len(part)) >= (limit or math.inf):
                        return


def _plain(column: pa.Array) -> pa.Array:
    """Replace views, whose slices are written whole, and dictionaries, which make one task."""
    column = without_views(column)
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column


class _CopiedTable(TableReader):
    """Serves the copy under a fixed name, so that messages don't name a temporary file."""

    def __init__(self, file: ArrowReader) -> None:
        super().__init__()
        self._file = file
        ((self._path, self._span),) = file.create_shards().items() or [("", (0, 0))]

    def source_schema(self) -> pa.Schema:
        return self._file.schema

    @property
    def metadata(self) -> Metadata:
        return self._file.metadata

    def create_shards(self) -> dict[str, tuple[int, int]]:
        return {IN_MEMORY: self._span}

    def tasks(self, records_per_task: int | None = None) -> list[Task]:
        return [
            Task(IN_MEMORY, task.start, task.end) for task in self._file.tasks(records_per_task)
        ]

    def read_batches(self, task: Task) -> Iterator[pa.RecordBatch]:
        return self._file.read_batches(Task(self._path, task.start, task.end))
