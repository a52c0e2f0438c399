"""Arrow IPC files and streams, which is also how Feather and Hugging Face's datasets are saved."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa

from readers.base import Metadata
from readers.errors import DataprepError
from readers.inventory.stored import StoredFile
from readers.tables.binary import BinaryTableReader, in_batches, open_for_arrow
from readers.tables.files import ParallelMap, TableFile, run_here

_FILE_MAGIC = b"ARROW1"
_PART_BYTES = 4 << 20


@dataclass
class _ArrowFile(TableFile):
    """A part is a run of batches. A stream with dictionaries is one part, as they may change in it.

    places: where each part starts: its first batch's number, or in a stream its offset.
    """

    places: Sequence[int] = ()


class ArrowReader(BinaryTableReader[_ArrowFile]):
    """Rows of Arrow IPC files and streams. See docs/tables.md."""

    title = "Arrow"
    suffixes = (".arrow", ".arrows", ".feather", ".ipc")

    @functools.cached_property
    def metadata(self) -> Metadata:
        if "label" not in self.schema.names:
            return Metadata.of_table(self.schema)
        names = {_class_names(file.schema): file.info.path for file in self._plan.files.values()}
        if len(names) > 1:
            first, second, *_ = names.values()
            raise DataprepError(
                f"{first} and {second} number the classes of 'label' differently. Convert each "
                "alone, and merge the datasets with --classes."
            )
        return Metadata.of_table(self.schema, list(next(iter(names))) or None)

    def _survey(
        self, files: list[StoredFile], run: ParallelMap | None, limit: int | None
    ) -> list[_ArrowFile]:
        if limit is None:
            found = dict((run or run_here)(_survey_file, None, files))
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
            for _, batch in _batches(source, file.places[part])[1]:
                batch = batch.select(names)
                batch.validate(
                    full=True
                )  # The format has no checksum, and Arrow trusts its offsets.
                yield from in_batches(batch)
                if (left := left - batch.num_rows) <= 0:
                    return


def _class_names(schema: pa.Schema) -> tuple[str, ...]:
    """Those of Hugging Face's `ClassLabel`."""
    stored = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    label = stored.get("info", {}).get("features", {}).get("label", {})
    is_named = isinstance(label, dict) and label.get("_type") == "ClassLabel"
    return tuple(label.get("names", ())) if is_named else ()


def _is_file(source: pa.NativeFile) -> bool:
    head = source.read(len(_FILE_MAGIC))
    source.seek(0)
    return head == _FILE_MAGIC


def _batches(
    source: pa.NativeFile, place: int
) -> tuple[pa.Schema, Iterator[tuple[int, pa.RecordBatch]]]:
    """The schema, and the batches from a place on, each with its own place. 0 is the start."""
    options = pa.ipc.IpcReadOptions(use_threads=False)
    if _is_file(source):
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
    first_rows, places = [0], []
    sizes: list[int] = []
    with open_for_arrow(info, "Arrow") as source:
        is_file = _is_file(source)
        schema, batches = _batches(source, 0)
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
