"""A scratch folder that keeps numbered parts, as Arrow streams, until they are committed."""

from __future__ import annotations

import itertools
import os
import uuid
from collections.abc import Generator, Iterable, Iterator

import pyarrow as pa

from readers.errors import DataprepError
from readers.io import storage

_MARK = "open"


class PartFolder:
    def __init__(self, path: str, remedy: str) -> None:
        """`remedy` is what to do when a worker is on a machine that doesn't have the folder."""
        self.path, self._remedy = path, remedy
        storage.make_folder(path)
        storage.write_atomically(storage.join(path, _MARK), b"", durable=False)

    def write(self, number: int, batches: Iterable[pa.RecordBatch]) -> int:
        if not storage.is_file(storage.join(self.path, _MARK)):
            raise DataprepError(f"This worker can't see the folder {self.path}. {self._remedy}")
        # Attempts at one part may overlap, so each has its own file until it is whole.
        draft = storage.join(self.path, uuid.uuid4().hex)
        try:
            rows = write_stream(draft, batches)
            move(draft, self._file(number))
        finally:
            storage.remove(draft)
        return rows

    def read(self, numbers: Iterable[int]) -> Generator[pa.RecordBatch, None, None]:
        """The parts' batches in order. All have one schema."""
        first = None
        for number in sorted(set(numbers)):
            if not storage.is_file(self._file(number)):
                raise DataprepError(
                    f"Part {number} of the predictions is missing from {self.path}. Predict again."
                )
            for batch in read_stream(self._file(number)):
                first = first or batch.schema
                yield _like(first, batch)

    def remove(self) -> None:
        storage.remove_tree(self.path)

    def _file(self, number: int) -> str:
        return storage.join(self.path, f"part-{number}.arrows")


def move(source: str, target: str) -> None:
    if storage.is_remote(source):
        storage.duplicate(source, target)
        storage.remove(source)
    else:
        os.replace(source, target)


def write_stream(path: str, batches: Iterable[pa.RecordBatch]) -> int:
    batches = (batch for batch in batches if batch.num_rows)
    first = next(batches, None)
    schema = pa.schema([]) if first is None else first.schema
    rows = 0
    with storage.open_write(path) as file, pa.ipc.new_stream(file, schema) as stream:
        for batch in itertools.chain([] if first is None else [first], batches):
            stream.write_batch(_like(schema, batch))
            rows += batch.num_rows
    return rows


def read_stream(path: str) -> Iterator[pa.RecordBatch]:
    with storage.open_read(path) as file:
        yield from pa.ipc.open_stream(file)


def _like(schema: pa.Schema, batch: pa.RecordBatch) -> pa.RecordBatch:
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
