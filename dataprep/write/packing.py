"""Makes shards of the parts that aren't one already: too small, too large or cut elsewhere."""

from __future__ import annotations

from typing import NamedTuple

from dataprep.plan.job import Job, Slice, TaskResult
from dataprep.write.parts import PartWriter, ShufflingWriter, Writer, write_slice
from readers.base import digest
from readers.formats.table import FORMATS


class Gather(NamedTuple):
    """A task that reads slices of parts and writes them anew: in order, or shuffled by `seed`."""

    slices: list[Slice]
    seed: tuple[int, ...] | None = None

    @property
    def name(self) -> str:
        # Named by the very files it reads, so it never stands for another attempt's records.
        return f"gather-{digest([(s.part.shard.path, s.start, s.end) for s in self.slices])}"

    @property
    def inputs(self) -> int:
        return sum(piece.end - piece.start for piece in self.slices)


def gather(job: Job, task: Gather) -> TaskResult:
    name, split = task.name, task.slices[0].part.shard.split
    writer: Writer = PartWriter(job, name, split)
    if task.seed is not None:
        writer = ShufflingWriter(job, name, split, task.seed, memory=float("inf"))
    try:
        if isinstance(writer, PartWriter) and _blocks_can_be_copied(job, task.slices):
            for piece in task.slices:
                writer.copy(piece.part)
        else:
            for piece in task.slices:
                write_slice(job, piece, writer)
        result = TaskResult(name, writer.finish(), converted=task.inputs)
    except BaseException:
        writer.discard()
        raise
    result.save(job.folder)
    return result


def _blocks_can_be_copied(job: Job, slices: list[Slice]) -> bool:
    options = job.options
    size = sum(piece.part.shard.size for piece in slices)
    return (
        all(end - start == part.shard.records for part, start, end in slices)
        and size <= (options.shard_size or size)
        # A gzip or zlib file ends in a checksum of all its inflated bytes.
        and options.compression not in FORMATS[options.format].stream_suffixes
    )
