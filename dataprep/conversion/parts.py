"""Writes a task's records into part files. Every attempt has names of its own, so a retried or
speculative task can't touch another's records."""

from __future__ import annotations

import base64
import contextlib
import itertools
import os
import zlib
from array import array
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from dataprep.conversion.job import Job, Part, Slice
from readers.arrow.buffers import binary_array, data_of, fixed_width, number_array, offsets_of
from readers.datasets.manifest import Shard
from readers.formats.blocks import BlockWriter
from readers.formats.shard import ShardFile
from readers.formats.table import FORMATS
from readers.io import owned, storage

if TYPE_CHECKING:
    import pyarrow as pa

_BLOCKS_INLINE = 8
# An upper bound on what a record takes beside its bytes, framed in a file or indexed in memory.
_RECORD_OVERHEAD = 24
_BYTES_PER_GATHER = 2 << 20
# How many splits share the memory when their number isn't known beforehand.
_USUAL_SPLITS = 3
# A part whose split begins with this holds the ranks of that split's records, not records.
RANKS = "ranks/"


class PartWriter:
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
        self._with_room_for(size := len(record) + _RECORD_OVERHEAD).write(record)
        self._raw_size += size

    def write_batch(self, records: pa.Array) -> None:
        bounds = _bounds(records)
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
        file, writer = open_part(self._job, part), self._with_room_for(0)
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
        """Give the space back after a failure, which may well be a full disk."""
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


class ShufflingWriter:
    """Gathers runs of up to `memory` bytes, and writes each as one part in random order."""

    def __init__(
        self, job: Job, task: str, split: str | None, seed: Sequence[int], memory: float
    ) -> None:
        import numpy as np

        self._parts = PartWriter(job, task, split, limited=False)
        self._random = np.random.default_rng([job.options.seed, *seed])
        self._memory = memory
        self._data, self._offsets = bytearray(), array("q", [0])

    def write(self, record: bytes) -> None:
        self._data += record
        self._offsets.append(len(self._data))
        if self._room() <= 0:
            self._write_run()

    def write_batch(self, records: pa.Array) -> None:
        while len(records):
            count = min(int(_bounds(records).searchsorted(self._room())), len(records))
            offsets = offsets_of(records[:count])
            self._offsets.frombytes((offsets[1:] - offsets[0] + len(self._data)).tobytes())
            self._data += data_of(records)[offsets[0] : offsets[-1]]
            records = records[count:]
            if self._room() <= 0:
                self._write_run()

    def finish(self) -> list[Part]:
        self._write_run()
        return self._parts.finish()

    def discard(self) -> None:
        self._parts.discard()

    def _room(self) -> float:
        return self._memory - len(self._data) - _RECORD_OVERHEAD * (len(self._offsets) - 1)

    def _write_run(self) -> None:
        records = binary_array(self._data, self._offsets)
        step = max(len(records) * _BYTES_PER_GATHER // (len(self._data) + 1), 1)
        order = self._random.permutation(len(records))
        for start in range(0, len(order), step):
            self._parts.write_batch(records.take(number_array(order[start : start + step])))
        self._parts.end_part()
        self._data, self._offsets = bytearray(), array("q", [0])


Writer = PartWriter | ShufflingWriter


def task_writer(job: Job, name: str, number: int, split: str | None) -> Writer:
    """The writer of one split's records for the task `number`, which may begin the shuffle."""
    options, splits = job.options, job.splits
    if options.dedup or not options.shuffle:  # Duplicates are removed first, and in order.
        return PartWriter(job, name, split)
    is_known = split in splits
    place = splits.index(split) if is_known else zlib.crc32(str(split).encode())
    memory = options.shuffle_memory / (len(splits) if is_known else _USUAL_SPLITS)
    return ShufflingWriter(job, name, split, (0, place, number), memory)


def scratch_job(job: Job) -> Job:
    """The job as it writes and reads parts that never become shards."""
    return replace(job, options=replace(job.options, compression="none", random_access=False))


def write_ranks(job: Job, task: str, split: str | None, ranks: array[int]) -> list[Part]:
    """A part with a number for each record of a split, which orders it among all the task's."""
    import numpy as np

    writer = PartWriter(scratch_job(job), task, f"{RANKS}{split}", limited=False)
    writer.write_batch(fixed_width(np.frombuffer(ranks, np.int64).astype(">i8")))
    return writer.finish()


def _bounds(records: pa.Array) -> Any:
    """The room that the records take up to each one, starting at 0."""
    import numpy as np

    offsets = offsets_of(records)
    return offsets - offsets[0] + _RECORD_OVERHEAD * np.arange(len(offsets))


def open_part(job: Job, part: Part) -> ShardFile:
    return part.shard.open(job.folder, job.options.format, job.options.compression)


def write_slice(job: Job, cut: Slice, writer: Writer) -> None:
    for records in open_part(job, cut.part).read(cut.start, cut.end):
        writer.write_batch(records)
