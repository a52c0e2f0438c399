"""Writes a shard again without the records that an update removes."""

from __future__ import annotations

from typing import Any, NamedTuple

from xxhash import xxh3_64_hexdigest

from dataprep.conversion.job import Job, TaskResult
from dataprep.conversion.parts import PartWriter
from readers.base import digest
from readers.datasets.manifest import Shard


class Removal(NamedTuple):
    """A task. `records` is a numpy array of the rising numbers of the records that go."""

    root: str
    shard: Shard
    records: Any

    @property
    def name(self) -> str:
        gone = xxh3_64_hexdigest(self.records.tobytes())
        return f"removal-{digest([self.shard.path, self.shard.size, self.shard.crc32, gone])}"

    @property
    def inputs(self) -> int:
        return self.shard.records


def remove(job: Job, task: Removal) -> TaskResult:
    import numpy as np

    file = task.shard.open(task.root, job.options.format, job.options.compression)
    stays = np.ones(task.shard.records, bool)
    stays[task.records] = False
    writer, first = PartWriter(job, task.name, task.shard.split, limited=False), 0
    try:
        for records in file.read(0, task.shard.records):
            mine = stays[first : (first := first + len(records))]
            edges = np.flatnonzero(np.diff(mine, prepend=False, append=False))
            for start, end in edges.reshape(-1, 2).tolist():
                writer.write_batch(records[start:end])
        result = TaskResult(task.name, writer.finish(), converted=task.inputs)
    except BaseException:
        writer.discard()
        raise
    result.save(job.folder)
    return result
