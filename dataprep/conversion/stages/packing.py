"""Makes shards of the parts that aren't one already: too small, too large or cut elsewhere."""

from __future__ import annotations

from typing import NamedTuple

from dataprep.conversion.job import Job, Slice, TaskResult
from dataprep.conversion.parts import PartWriter, ShufflingWriter, Writer, write_slice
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
        return sum(cut.end - cut.start for cut in self.slices)


def gather(job: Job, task: Gather) -> TaskResult:
    name, split = task.name, task.slices[0].part.shard.split
    writer: Writer = PartWriter(job, name, split)
    if task.seed is not None:
        writer = ShufflingWriter(job, name, split, task.seed, memory=float("inf"))
    try:
        if isinstance(writer, PartWriter) and _blocks_can_be_copied(job, task.slices):
            _copy_parts(job, task.slices, writer)
        else:
            for cut in task.slices:
                write_slice(job, cut, writer)
        result = TaskResult(name, writer.finish(), converted=task.inputs)
    except BaseException:
        writer.discard()
        raise
    result.save(job.folder)
    return result


def _copy_parts(job: Job, slices: list[Slice], writer: PartWriter) -> None:
    """Parts of a range that was cut for a hook's sake get the blocks that one task would give."""
    continued = [cut.part.continues for cut in slices[1:]] + [False]
    for cut, is_continued in zip(slices, continued, strict=True):
        if cut.part.continues or is_continued:
            write_slice(job, cut, writer)
            if not is_continued:
                writer.end_block()
        else:
            writer.copy(cut.part)


def _blocks_can_be_copied(job: Job, slices: list[Slice]) -> bool:
    options = job.options
    size = sum(cut.part.shard.size for cut in slices)
    return (
        all(end - start == part.shard.records for part, start, end in slices)
        and size <= (options.shard_size or size)
        # A gzip or zlib file ends in a checksum of all its inflated bytes.
        and options.compression not in FORMATS[options.format].stream_suffixes
    )
