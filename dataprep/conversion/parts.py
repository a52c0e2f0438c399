"""Writes and opens the files in a job's folder.

Every attempt at a task has file names of its own, so a retried or speculative task can't touch
another's records.
"""

from __future__ import annotations

import base64
import contextlib
import itertools
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Self

from zlib_ng import zlib_ng

from dataprep.conversion.job import Job, Part, SideFile, Slice
from readers.arrow.buffers import offsets_of
from readers.base import digest
from readers.datasets.manifest import Shard
from readers.formats.blocks import BlockWriter
from readers.formats.shard import ShardFile
from readers.formats.table import FORMATS
from readers.io import owned, storage

if TYPE_CHECKING:
    import numpy as np
    import pyarrow as pa

_BLOCKS_INLINE = 8
# An upper bound on what a record takes beside its bytes, framed in a file or indexed in memory.
RECORD_OVERHEAD = 24


class PartSink(ABC):
    """Takes the records of one split. Leaving its `with` block by an error removes its files."""

    @abstractmethod
    def write(self, record: bytes) -> None: ...

    @abstractmethod
    def write_batch(self, records: pa.Array) -> None: ...

    @abstractmethod
    def finish(self) -> list[Part]:
        """Close the last part, and return all the parts."""

    @abstractmethod
    def discard(self) -> None:
        """Give the space back after a failure, which may well be a full disk."""

    def write_list(self, records: list[bytes]) -> None:
        """Write records as `write` would, one after the other."""
        for record in records:
            self.write(record)

    def write_slice(self, job: Job, cut: Slice) -> None:
        for records in read_slice(job, cut):
            self.write_batch(records)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is not None:
            self.discard()


class PartWriter(PartSink):
    """Writes records in order, starting another part wherever a shard's limits are reached."""

    def __init__(self, job: Job, task: str, split: str | None, *, limited: bool = True) -> None:
        self._job, self._split = job, split
        self._most_records = (limited and job.options.records_per_file) or 1 << 62
        self._most_bytes = (limited and job.options.shard_size) or 1 << 62
        attempt = f"{task}.{os.urandom(6).hex()}"
        self._names = (f"{attempt}.{number}" for number in itertools.count())
        self._made: list[str] = []
        self._parts: list[Part] = []
        self._writer: BlockWriter | None = None
        self._raw_size = 0

    def write(self, record: bytes) -> None:
        self._with_room_for(size := len(record) + RECORD_OVERHEAD).write(record)
        self._raw_size += size

    def write_list(self, records: list[bytes]) -> None:
        size = sum(map(len, records))
        raw_size = size + len(records) * RECORD_OVERHEAD
        if (
            (writer := self._writer) is not None
            and writer.records + len(records) <= self._most_records
            and writer.size + raw_size <= self._most_bytes
            and writer._write_into_block(records, size)
        ):
            self._raw_size += raw_size
        else:
            super().write_list(records)

    def write_batch(self, records: pa.Array) -> None:
        bounds = record_bounds(records)
        first = 0
        while first < len(records):
            writer = self._with_room_for(bounds[first + 1] - bounds[first])
            fitting = (
                bounds.searchsorted(bounds[first] + self._most_bytes - writer.size, "right") - 1
            )
            last = min(max(int(fitting), first + 1), first + self._most_records - writer.records)
            writer.write_batch(records[first:last])
            self._raw_size += int(bounds[last] - bounds[first])
            first = last

    def copy(self, part: Part) -> None:
        """Add a whole part that is known to fit, block by block."""
        file, writer = open_shard(self._job, part.shard), self._with_room_for(0)
        for block, stored in file.stored_blocks(file.blocks):
            writer.copy_block(stored, block)
        self._raw_size += part.raw_size

    def end_block(self) -> None:
        if self._writer is not None:
            self._writer._flush()

    def finish(self) -> list[Part]:
        self.end_part()
        return self._parts

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            if self._writer is not None:
                self._writer.close()
        with contextlib.suppress(OSError):
            owned.remove_files(self._job.folder, self._made)

    def end_part(self) -> None:
        if (writer := self._writer) is None:
            return
        writer.close()
        name, index = self._made[-1], writer.index()
        shard = Shard(name, writer.records, writer.size, writer.crc32, split=self._split)
        if self._job.options.random_access:
            shard = shard._replace(random_access=True)
        if len(writer.blocks) <= _BLOCKS_INLINE and not shard.random_access:
            shard = shard._replace(index=base64.b64encode(index).decode())
        else:
            self._made.append(f"{name}.index")
            with storage.open_write(storage.join(self._job.folder, self._made[-1])) as file:
                file.write(index)
            shard = shard._replace(index_path=self._made[-1])
        self._parts.append(Part(shard, self._raw_size))
        self._writer, self._raw_size = None, 0

    def _with_room_for(self, size: int) -> BlockWriter:
        if (writer := self._writer) is not None:
            if writer.records < self._most_records and writer.size + size <= self._most_bytes:
                return writer
            self.end_part()
        options = self._job.options
        self._made.append(next(self._names))
        path = storage.join(self._job.folder, self._made[-1])
        self._writer = FORMATS[options.format].writer(path, compression=options.compression)
        if options.random_access:
            self._writer.index_records()
        return self._writer


def record_bounds(records: pa.Array) -> np.ndarray:
    """Return the room that the records take up to each one, starting at 0."""
    import numpy as np

    offsets = offsets_of(records)
    return offsets - offsets[0] + RECORD_OVERHEAD * np.arange(len(offsets))


def open_shard(job: Job, shard: Shard) -> ShardFile:
    return shard.open(job.folder, job.options.format, job.options.compression)


def read_slice(job: Job, cut: Slice) -> Iterator[pa.Array]:
    """Read the records of a slice, leaving out those that a stage dropped."""
    part, file = cut.part, open_shard(job, cut.part.shard)
    if not part.dropped:
        return file.read(cut.start, cut.end)
    import numpy as np

    is_kept = np.ones(part.shard.records, bool)
    for section in part.dropped:
        is_kept[np.frombuffer(section.read(job), np.int64)] = False
    first, last = np.flatnonzero(is_kept)[[cut.start, cut.end - 1]].tolist()
    return file.read(first, last + 1, is_kept)


def write_side_file(job: Job, task: str, chunks: Iterable[bytes]) -> SideFile:
    name, crc32 = f"{task}.{os.urandom(6).hex()}.side", 0
    with storage.open_write(storage.join(job.folder, name)) as file:
        for chunk in chunks:
            file.write(chunk)
            crc32 = zlib_ng.crc32(chunk, crc32)
    return SideFile(name, crc32)


def name_by_slices(stage: str, slices: Iterable[Slice]) -> str:
    """Name a task by the very files that it reads, so it never stands for another attempt's."""
    return f"{stage}-{digest([(cut.part.shard.path, cut.start, cut.end) for cut in slices])}"
