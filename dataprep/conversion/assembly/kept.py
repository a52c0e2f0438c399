"""What an update keeps of a dataset: its counts, and its shards less the records that go."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from xxhash import xxh3_64_hexdigest

from dataprep.conversion.decisions.decision import Decision
from dataprep.conversion.job import Job, Tally, TaskResult
from dataprep.conversion.parts import PartWriter
from dataprep.conversion.runner import TaskRunner
from readers.base import digest
from readers.datasets.manifest import Shard
from readers.schema import schema_from_json

if TYPE_CHECKING:
    import numpy as np


def count_kept(decision: Decision) -> Tally:
    """Return the tally of the inputs that an update keeps. It is empty for any other job."""
    if (kept := decision.kept) is None:
        return Tally()
    old = kept.manifest
    names = decision.listed.class_names if old.class_names == kept.classes else old.class_names
    tally = Tally(duplicates=sum(entry.get("duplicates", 0) for entry in old.conversions))
    for page in kept.pages:
        own = Tally(converted=page.converted, dropped=page.dropped, class_names=names)
        if any(page.records.values()):
            own.has_records, own.schema = True, schema_from_json(page.schema)
            own.opaque, own.narrowed = page.opaque, page.narrowed
        tally.add(own)
    return tally


def rewrite_shards(
    shards: list[Shard], removals: dict[str, np.ndarray], runner: TaskRunner
) -> list[Shard]:
    """Return the dataset's shards, with those that lose records written again in staging."""
    staging = runner.staging
    touched = [shard for shard in shards if shard.path in removals]
    tasks = [_Removal(staging.output, shard, removals[shard.path]) for shard in touched]
    tasks = [task for task in tasks if len(task.records) < task.inputs]
    results = runner.run_stage("Removing", tasks, sum(task.inputs for task in tasks))
    new: dict[str, list[Shard]] = {shard.path: [] for shard in touched}
    for task, result in zip(tasks, results, strict=True):
        new[task.shard.path] = [part.shard.under(staging.inside) for part in result.parts]
    return [one for shard in shards for one in new.get(shard.path, [shard])]


class _Removal(NamedTuple):
    """A task that writes a shard of the dataset in `root` without the `records` of some numbers."""

    root: str
    shard: Shard
    records: np.ndarray

    @property
    def name(self) -> str:
        gone = xxh3_64_hexdigest(self.records.tobytes())
        return f"removal-{digest([self.shard.path, self.shard.size, self.shard.crc32, gone])}"

    @property
    def inputs(self) -> int:
        return self.shard.records

    def run(self, job: Job) -> TaskResult:
        import numpy as np

        file = self.shard.open(self.root, job.options.format, job.options.compression)
        stays, first = np.ones(self.shard.records, bool), 0
        stays[self.records] = False
        with PartWriter(job, self.name, self.shard.split, limited=False) as writer:
            for records in file.read(0, self.shard.records):
                mine = stays[first : (first := first + len(records))]
                edges = np.flatnonzero(np.diff(mine, prepend=False, append=False))
                for start, end in edges.reshape(-1, 2).tolist():
                    writer.write_batch(records[start:end])
            return TaskResult(self.name, writer.finish())
