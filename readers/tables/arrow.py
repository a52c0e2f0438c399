"""The reader of Arrow IPC files and streams, which include Feather and Hugging Face's datasets."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa

from readers.inventory.stored import StoredFile
from readers.tables.binary import BinaryTableReader, in_batches, open_for_arrow
from readers.tables.files import ParallelMap, TableFile, map_on_threads

_FILE_MAGIC = b"ARROW1"
_PART_BYTES = 4 << 20


@dataclass
class _ArrowFile(TableFile):
    """A surveyed Arrow file, in which a part is a run of batches.

    A stream with dictionaries is a single part, because its dictionaries may change along the way.

    Attributes:
        places: The start of each part: a batch number in a file, or a byte offset in a stream.
    """

    places: Sequence[int] = ()


class ArrowReader(BinaryTableReader[_ArrowFile]):
    """Serves the rows of Arrow IPC files and streams. docs/tables.md describes the options."""

    title = "Arrow"
    suffixes = (".arrow", ".arrows", ".feather", ".ipc")

    def _survey(
        self, files: list[StoredFile], run: ParallelMap | None, limit: int | None
    ) -> list[_ArrowFile]:
        if limit is None:
            found = dict((run or map_on_threads)(_survey_file, None, files))
            return [found[number] for number in range(len(files))]
        surveyed = []
        for info in files:
            surveyed.append(_survey_file(limit, info))
            if (limit := limit - surveyed[-1].first_rows[-1]) <= 0:
                break
        return surveyed

    def _decode(self, file: _ArrowFile, part: int, names: list[str]) -> Iterator[pa.RecordBatch]:
        left = file.first_rows[part + 1] - file.first_rows[part]
        with open_for_arrow(file.info, "Arrow") as source:
            for _, batch in _open_batches(source, file.places[part])[1]:
                batch = batch.select(names)
                batch.validate(
                    full=True
                )  # The format has no checksum, and Arrow trusts its offsets.
                yield from in_batches(batch)
                if (left := left - batch.num_rows) <= 0:
                    return


def _is_ipc_file(source: pa.NativeFile) -> bool:
    """Return True for Arrow's file format, and False for its stream format."""
    head = source.read(len(_FILE_MAGIC))
    source.seek(0)
    return head == _FILE_MAGIC


def _open_batches(
    source: pa.NativeFile, place: int
) -> tuple[pa.Schema, Iterator[tuple[int, pa.RecordBatch]]]:
    """Return the schema, and the batches from `place` on, each with its place. 0 is the start."""
    options = pa.ipc.IpcReadOptions(use_threads=False)
    if _is_ipc_file(source):
        file = pa.ipc.open_file(source, options=options)
        return file.schema, ((n, file.get_batch(n)) for n in range(place, file.num_record_batches))
    stream = pa.ipc.open_stream(source, options=options)
    source.seek(place or source.tell())

    def batches() -> Iterator[tuple[int, pa.RecordBatch]]:
        at = source.tell()
        for batch in stream:
            yield at, batch
            at = source.tell()
        if source.tell() == at:
            raise pa.ArrowInvalid("it has no end marker, so its writer may have stopped early")
        if source.read(1):
            raise pa.ArrowInvalid("more follows its end marker, as when files were joined")

    return stream.schema, batches()


def _survey_file(limit: int | None, info: StoredFile) -> _ArrowFile:
    """Read a file's batches to find its parts, stopping after `limit` rows."""
    first_rows, places = [0], []
    sizes: list[int] = []
    with open_for_arrow(info, "Arrow") as source:
        is_file = _is_ipc_file(source)
        schema, batches = _open_batches(source, 0)
        is_stream = not is_file and "dictionary<" in str(schema.types)
        for place, batch in batches:
            if not sizes or (sizes[-1] >= _PART_BYTES and not is_stream):
                places.append(place)
                first_rows.append(first_rows[-1])
                sizes.append(0)
            first_rows[-1] += batch.num_rows
            sizes[-1] += batch.get_total_buffer_size()
            if limit is not None and first_rows[-1] >= limit:
                break
    return _ArrowFile(info, schema, first_rows, sizes, is_stream=is_stream, places=places)
