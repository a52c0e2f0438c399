"""Predictions as the rows of an ODPS table or partition, committed once."""

from __future__ import annotations

import contextlib
import functools
import os
import tempfile
from collections.abc import Iterable, Iterator

import pyarrow as pa

from dataprep.exporting.csv import spread
from dataprep.exporting.writer import read_stream
from readers.errors import DataprepError
from readers.io.drafts import Draft
from readers.odps.address import Partition, parse_partition, parse_url
from readers.odps.login import Login
from readers.odps.service import Service
from readers.odps.upload import TableUpload, column_definitions, create_table, find_table
from trainer.outputs.columns import Predicted, batch_of
from trainer.outputs.destination import Destination, Written
from trainer.outputs.parts import PartFolder, check_columns, write_predictions


def open_table(url: str, overwrite: bool) -> Destination:
    """Open the table or partition that an odps:// URL names, which need not exist yet."""
    address, query = parse_url(url, "mode")
    if len(query["partition"]) > 1:
        raise DataprepError(f"{address}: predictions go to one partition. Name just one.")
    if query["mode"] not in ([], ["append"]) or (query["mode"] and overwrite):
        raise DataprepError(f"{address}: give mode=append in the URL, or --overwrite, or neither.")
    mode = "overwrite" if overwrite else "append" if query["mode"] else "error"
    partition = parse_partition(query["partition"][0]) if query["partition"] else {}
    service = Service(address, Login())
    table = find_table(service)
    if table is None:
        return _NewTable(service, partition, mode)
    return _ExistingTable(TableUpload(service, table, partition, mode))


class _ExistingTable(Destination):
    """Each worker uploads its own parts, as the blocks of one session."""

    def __init__(self, upload: TableUpload) -> None:
        self._upload = upload

    def write_part(self, number: int, chunks: Iterable[Predicted], *, worker_id: int = 0) -> int:
        batches = (_fitted(chunk.to_batch(), self._upload) for chunk in chunks)
        # The part waits on disk: a retry needs it again, and a slow model would let the
        # connection time out.
        with tempfile.TemporaryDirectory(prefix="dataprep-") as folder:
            path = os.path.join(folder, "part")
            rows = write_predictions(path, batches).rows
            self._upload.write_block(number, lambda: read_stream(path))
        return rows

    def commit(self, numbers: Iterable[int]) -> Written:
        self._upload.commit(sorted(set(numbers)))
        return Written(None)


class _NewTable(Destination):
    """Only the predictions tell the columns, so the driver makes the table when it has them."""

    def __init__(self, service: Service, partition: Partition, mode: str) -> None:
        self._service, self._partition, self._mode = service, partition, mode
        self._draft = Draft(tempfile.gettempdir(), "dataprep-predictions")
        os.chmod(self._draft.path, 0o700)  # Other users share the temporary folder.
        self._parts = PartFolder(
            self._draft,
            f"Create {service.address} first, so that each worker can write to it.",
        )

    def write_part(self, number: int, chunks: Iterable[Predicted], *, worker_id: int = 0) -> int:
        def batches() -> Iterator[pa.RecordBatch]:
            for chunk in chunks:
                batch = chunk.to_batch()
                column_definitions(batch.schema)  # Refuses now what the commit would.
                yield batch

        return self._parts.write(number, batches())

    def commit(self, numbers: Iterable[int]) -> Written:
        numbers = sorted(set(numbers))
        with contextlib.closing(self._parts.read(numbers)) as batches:
            first = next(batches, None)
        if first is None:
            raise DataprepError(
                f"There are no predictions, so {self._service.address} can't be given columns. "
                "Check the data."
            )
        create_table(self._service, first.schema, self._partition)
        upload = TableUpload(self._service, self._service.describe(), self._partition, self._mode)
        for block, number in enumerate(numbers):
            upload.write_block(block, functools.partial(self._read, number, first.schema, upload))
        upload.commit(range(len(numbers)))
        self.discard()
        return Written(None)

    def discard(self) -> None:
        self._draft.discard()

    def _read(
        self, number: int, schema: pa.Schema, upload: TableUpload
    ) -> Iterator[pa.RecordBatch]:
        for batch in self._parts.read([number]):
            yield _fitted(check_columns(schema, batch), upload)


def _fitted(batch: pa.RecordBatch, upload: TableUpload) -> pa.RecordBatch:
    """Convert a batch to the table's columns. A list fills an ARRAY, or `name_0`, `name_1`..."""
    columns: list[tuple[str, pa.Array]] = []
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        columns += spread(name, column) if f"{name}_0".lower() in upload.names else [(name, column)]
    return upload.conform(batch_of(columns))
