"""The real driver and commit over a huge job, with an engine whose tasks only leave empty files."""

import sys
from pathlib import Path

from dataprep.conversion.job import Job, Part, TaskResult
from dataprep.conversion.publishing.driver import Driver
from dataprep.conversion.publishing.staging import staged
from dataprep.conversion.sources.ranges import RangeSource
from dataprep.history.units import fingerprints
from dataprep.options import ConvertOptions
from readers import Feature, Reader
from readers.datasets.manifest import Shard

RECORDS_PER_SHARD = 10_000
out, shards = sys.argv[1], int(sys.argv[2])


class Synthetic(Reader):
    def create_shards(self):
        return {f"source-{number}": (0, RECORDS_PER_SHARD) for number in range(shards)}

    def read_records(self, task):
        return ()

    def tasks(self, records_per_task=None):
        return super().tasks()


class PretendingEngine:
    def run(self, function, shared, tasks, after_crash):
        for number, task in enumerate(tasks):
            names = [f"{task.name}.0123456789ab.0{suffix}" for suffix in ("", ".index")]
            for name in names:
                Path(job.folder, name).touch()
            part = Part(Shard(names[0], task.inputs, 120_000_000, number, None, names[1]), 0)
            schema = {f"column_{i}": Feature("int64", "int64") for i in range(40)}
            yield number, TaskResult(task.name, [part], task.inputs, schema=schema)


options = ConvertOptions.parse(sync=False)
with staged(out, options, {"inputs": "synthetic", "hook": None}) as staging:
    job = Job(options, staging.folder)
    reader, engine = Synthetic(), PretendingEngine()
    source = RangeSource(reader, fingerprints(reader, ""), job, engine, lambda _: None)
    source.prepare(())
    source.open()
    driver = Driver(job, staging, engine, lambda _: None, {})
    result = driver.commit(driver.convert(source.tasks(), lambda: source.total), {})
    assert result.records == shards * RECORDS_PER_SHARD
