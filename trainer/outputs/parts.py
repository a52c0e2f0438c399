"""Numbered parts of the predictions, which wait as Arrow streams until they are committed."""

from __future__ import annotations

import itertools
from collections.abc import Generator, Iterable

import pyarrow as pa

from dataprep.exporting.writer import (
    ARROW_STREAM,
    TableCounts,
    TableFormat,
    read_stream,
    write_table,
)
from readers.errors import DataprepError
from readers.io import storage
from readers.io.drafts import Draft
from trainer.outputs.columns import PREDICTION


class PartFolder:
    """The parts in a draft. `remedy` says what to do when a worker's machine lacks the draft."""

    def __init__(self, draft: Draft, remedy: str) -> None:
        self._draft, self._remedy = draft, remedy

    def write(self, number: int, batches: Iterable[pa.RecordBatch]) -> int:
        """Store a part in place of any earlier one of that number, and return its row count."""
        self._draft.check_visible(self._remedy)
        # Attempts at one part may overlap, so each has its own file until it is whole.
        attempt = self._draft.new_path()
        try:
            rows = write_predictions(attempt, batches).rows
            self._draft.publish_file(attempt, self._path_of(number), durable=False)
        finally:
            self._draft.remove_file(attempt)
        return rows

    def read(self, numbers: Iterable[int]) -> Generator[pa.RecordBatch, None, None]:
        """Yield the batches of these parts, in the order of their numbers."""
        for number in sorted(set(numbers)):
            if not storage.is_file(self._path_of(number)):
                raise DataprepError(
                    f"Part {number} of the predictions is missing from {self._draft.path}. "
                    "Predict again."
                )
            yield from read_stream(self._path_of(number))

    def _path_of(self, number: int) -> str:
        return storage.join(self._draft.path, f"part-{number}.arrows")


def write_predictions(
    path: str, batches: Iterable[pa.RecordBatch], format: TableFormat = ARROW_STREAM
) -> TableCounts:
    """Write batches to a table file. The first row settles the columns, which must not change."""
    filled = (batch for batch in batches if batch.num_rows)
    first = list(itertools.islice(filled, 1))
    schema = first[0].schema if first else pa.schema({PREDICTION: pa.float32()})
    checked = (check_columns(schema, batch) for batch in itertools.chain(first, filled))
    return write_table(path, format, schema, checked)


def check_columns(schema: pa.Schema, batch: pa.RecordBatch) -> pa.RecordBatch:
    """Return `batch`, unless its columns differ from those of the earlier predictions."""
    if batch.schema != schema:
        earlier, later = (
            ", ".join(f"{field.name}: {field.type}" for field in one)
            for one in (schema, batch.schema)
        )
        raise DataprepError(
            f"The predictions' columns change from ({earlier}) to ({later}). "
            "Pad the model's outputs to one shape."
        )
    return batch
