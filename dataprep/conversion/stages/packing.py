"""Makes shards of the parts that aren't one already: too small, too large, or with duplicates."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dataprep.conversion.job import Job, Part, Slice, TaskResult
from dataprep.conversion.parts import PartWriter, name_by_slices
from dataprep.conversion.planning import cut_ranges
from dataprep.conversion.stages.base import Stage, StageContext, group_by_split
from readers.base import Task
from readers.formats.table import FORMATS


@dataclass(frozen=True)
class Pack(Stage):
    """Joins and cuts parts, so that each has `records_per_file` records or `shard_size` bytes."""

    records_per_file: int | None
    shard_size: int | None
    hindrance = None

    def apply(self, parts: list[Part], context: StageContext) -> list[Part]:
        plans = [one for mine in group_by_split(context.job, parts) for one in self.plan(mine)]
        tasks = [_Concatenate(slices) for slices in plans if not self._is_shard(slices)]
        packed = iter(context.runner.run_stage("Packing", tasks, sum(t.inputs for t in tasks)))
        return [
            part
            for slices in plans
            for part in ([slices[0].part] if self._is_shard(slices) else next(packed).parts)
        ]

    def plan(self, parts: Sequence[Part]) -> Iterator[list[Slice]]:
        """Yield the slices that make up each shard of one split, in order."""
        if self.records_per_file:
            ranges = (Task(str(i), 0, part.records) for i, part in enumerate(parts))
            for group in cut_ranges(ranges, self.records_per_file):
                yield [Slice(parts[int(task.shard_name)], task.start, task.end) for task in group]
            return
        slices: list[Slice] = []
        size = 0
        for part in parts:
            # This is an estimate if records were dropped. The writer keeps to the limit anyway.
            mine = part.shard.size * part.records // part.shard.records
            if slices and not _fits(size + mine, self.shard_size):
                yield slices
                slices, size = [], 0
            slices.append(Slice.whole(part))
            size += mine
        if slices:
            yield slices

    def _is_shard(self, slices: list[Slice]) -> bool:
        part = slices[0].part
        fits = _fits(part.shard.size, self.shard_size) or part.shard.records == 1
        return fits and not part.dropped and slices == [Slice.whole(part)]


def _fits(size: int, limit: int | None) -> bool:
    return limit is None or size <= limit


class _Concatenate(NamedTuple):
    """A task that writes slices end to end."""

    slices: list[Slice]

    @property
    def name(self) -> str:
        return name_by_slices("pack", self.slices)

    @property
    def inputs(self) -> int:
        return sum(cut.end - cut.start for cut in self.slices)

    def run(self, job: Job) -> TaskResult:
        can_copy = self._can_copy_blocks(job)
        continued = [cut.part.continues for cut in self.slices[1:]] + [False]
        with PartWriter(job, name := self.name, self.slices[0].part.shard.split) as writer:
            for cut, is_continued in zip(self.slices, continued, strict=True):
                # A range that was cut for a hook's sake gets the blocks that one task would give.
                if can_copy and not (cut.part.dropped or cut.part.continues or is_continued):
                    writer.copy(cut.part)
                    continue
                writer.write_slice(job, cut)
                if can_copy and not is_continued:
                    writer.end_block()
            return TaskResult(name, writer.finish())

    def _can_copy_blocks(self, job: Job) -> bool:
        options = job.options
        return (
            all(cut == Slice.whole(cut.part) for cut in self.slices)
            and _fits(sum(cut.part.shard.size for cut in self.slices), options.shard_size)
            # A gzip or zlib file ends in a checksum of all its inflated bytes.
            and options.compression not in FORMATS[options.format].stream_suffixes
        )
