"""The real driver and commit over a huge job, with an engine whose tasks only leave empty files."""

import sys
from pathlib import Path

from dataprep.conversion.job import Part, TaskResult
from dataprep.conversion.pipeline import run_conversion
from dataprep.conversion.request import Request
from dataprep.conversion.sources.opening import open_source
from dataprep.history.recipe import Recipe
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
    def check_paths(self, sources, folder=None):
        pass

    def run(self, function, shared, tasks, after_crash):
        for number, task in enumerate(tasks):
            names = [f"{task.name}.0123456789ab.0{suffix}" for suffix in ("", ".index")]
            for name in names:
                Path(shared.job.folder, name).touch()
            part = Part(Shard(names[0], task.inputs, 120_000_000, number, None, names[1]), 0)
            schema = {f"column_{i}": Feature("int64", "int64") for i in range(40)}
            yield number, TaskResult(task.name, [part], converted=task.inputs, schema=schema)


options = ConvertOptions.parse(sync=False)
request = Request(["synthetic"], out, options, None, Recipe(options, None, {}, out), lambda _: None)
result = run_conversion(request, lambda: open_source(Synthetic(), {}, request), PretendingEngine())
assert result.records == shards * RECORDS_PER_SHARD
