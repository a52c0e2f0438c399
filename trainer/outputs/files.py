"""Predictions as one Parquet or CSV file, which appears whole or not at all."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable

import pyarrow as pa

from dataprep.exporting.csv import fit_to_csv
from dataprep.exporting.destination import OutputFile
from dataprep.exporting.writer import TableFormat
from readers.errors import DataprepError
from readers.io import storage
from trainer.outputs.columns import Predicted
from trainer.outputs.destination import Destination, Written
from trainer.outputs.parts import PartFolder, write_predictions


class FileDestination(Destination):
    """Keeps the workers' parts in a draft beside the file, and joins them at the commit."""

    def __init__(self, path: str | os.PathLike[str], overwrite: bool) -> None:
        path = storage.normalize(path)
        self._format = TableFormat(os.path.splitext(path)[1][1:].lower())
        if self._format.name not in ("parquet", "csv", "tsv"):
            raise DataprepError(
                f"{path}: the name doesn't tell the format of the predictions. "
                "End it in .parquet, .csv or .tsv, or give odps://project/table."
            )
        self._file = OutputFile(path, overwrite)
        self._draft = self._file.new_draft()
        self._parts = PartFolder(
            self._draft, "Write the predictions to storage that all workers share, such as s3://."
        )

    def write_part(self, number: int, chunks: Iterable[Predicted], *, worker_id: int = 0) -> int:
        batches: Iterable[pa.RecordBatch] = (chunk.to_batch() for chunk in chunks)
        if self._format.name != "parquet":  # Refuses now what would fail after the whole job.
            batches = map(fit_to_csv, batches)
        return self._parts.write(number, batches)

    def commit(self, numbers: Iterable[int]) -> Written:
        whole = self._draft.new_path()
        rows, escaped = write_predictions(whole, self._parts.read(numbers), self._format)
        self._file.publish(self._draft, whole)
        self.discard()
        if self._format.name == "jsonl":  # It counts NaNs, which it writes as they are.
            escaped.clear()
        for name, count in escaped.items():
            logging.getLogger("dataprep").warning(
                "%s: %d cells of column %r would run as formulas in a spreadsheet, so each got a "
                "leading apostrophe. Write a .parquet file to keep them as they are.",
                *(self._file.path, count, name),
            )
        return Written(rows, dict(escaped))

    def discard(self) -> None:
        self._draft.discard()
