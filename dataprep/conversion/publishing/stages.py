"""Runs a job's tasks stage by stage, leaving out those that an earlier run finished."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from dataprep.conversion import planning
from dataprep.conversion.job import Job, Part, Slice, TaskResult
from dataprep.conversion.publishing.removal import Removal, remove
from dataprep.conversion.stages.packing import Gather, gather
from dataprep.progress import OnProgress, Progress
from dataprep.runtime.engines import Engine
from dataprep.runtime.supervisor import AfterCrash, retry_twice
from readers.datasets.manifest import Shard
from readers.io import storage


class Stages:
    """`finished` has the results that stand, by their tasks' names."""

    def __init__(
        self, job: Job, engine: Engine, progress: OnProgress, finished: Mapping[str, TaskResult]
    ) -> None:
        self.finished = dict(finished)
        self._job, self._engine, self._progress = job, engine, progress
        self._syncing = ThreadPoolExecutor(1)
        self._syncs: list[Future[None]] = []

    def run(
        self,
        stage: str,
        unit: str,
        function: Callable[[Any, Any], TaskResult],
        tasks: Iterable[Any],
        total: int | Callable[[], int | None],
        *,
        shared: Any = None,
        check: Callable[[TaskResult], None] = lambda _: None,
        after_crash: AfterCrash = retry_twice,
    ) -> list[TaskResult]:
        """Each task's result, in the tasks' order. `function` gets `shared`, or else the job."""
        names: list[str] = []
        results: dict[str, TaskResult] = {}
        known: dict[Any, Any] = {}
        done_before = done_now = 0

        def unfinished() -> Iterator[Any]:
            nonlocal done_before
            for task in tasks:
                names.append(name := task.name)
                if name in self.finished:
                    done_before += task.inputs
                else:
                    yield task

        for _, result in self._engine.run(function, shared or self._job, unfinished(), after_crash):
            results[result.name] = result
            check(result.share_schema(known))
            self._sync_early(result.parts)
            done_now += result.inputs
            expected = total() if callable(total) else total
            self._progress(Progress(stage, done_before + done_now, expected, unit))
        for name in names:
            if name not in results:
                results[name] = self.finished[name]
                check(results[name])
        return [results[name] for name in names]

    def _sync_early(self, parts: list[Part]) -> None:
        """Flush likely shards while the rest is converted, so that the commit waits less."""
        options = self._job.options
        if options.sync and not options.shuffle:
            for shard, *_ in parts:
                if shard.records == options.records_per_file or (
                    not options.records_per_file and 2 * shard.size > (options.shard_size or 0)
                ):
                    path = storage.join(self._job.folder, shard.path)
                    self._syncs.append(self._syncing.submit(storage.sync, path))

    def wait_for_syncs(self) -> None:
        for sync in self._syncs:
            sync.result()  # The system reports a failed write only once.

    def close(self) -> None:
        self._syncing.shutdown(cancel_futures=True)

    def _gather(self, stage: str, tasks: Iterable[Gather], records: int) -> list[list[Part]]:
        return [result.parts for result in self.run(stage, "records", gather, tasks, records)]

    def shards(self, parts: list[Part], splits: list[str | None]) -> list[Shard]:
        """Shuffle the parts if that is asked for, and pack them into shards."""
        options = self._job.options
        by_split: dict[str | None, list[Part]] = {split: [] for split in splits}
        for part in parts:
            by_split[part.shard.split].append(part)
        plans: list[list[Slice]] = []
        for side, mine in enumerate(by_split.values()):
            if options.shuffle:
                from dataprep.conversion.stages.shuffling import shuffle

                mine = shuffle(
                    *(mine, options.seed, side, options.shuffle_memory),
                    lambda tasks, records: self._gather("Shuffling", tasks, records),
                )
            plans += planning.plan_shards(mine, options)
        ready = [planning.is_shard_already(slices, options) for slices in plans]
        tasks = [
            Gather(slices) for slices, is_ready in zip(plans, ready, strict=True) if not is_ready
        ]
        packed = iter(
            self._gather("Packing", tasks, sum(task.inputs for task in tasks)) if tasks else ()
        )
        return [
            part.shard
            for slices, is_ready in zip(plans, ready, strict=True)
            for part in ([slices[0].part] if is_ready else next(packed))
        ]

    def without(
        self, root: str, shards: list[Shard], removals: Mapping[str, Any], inside: str
    ) -> list[Shard]:
        """A dataset's shards less some records. Those written again lie in the folder `inside`."""
        touched = [shard for shard in shards if shard.path in removals]
        tasks = [Removal(root, shard, removals[shard.path]) for shard in touched]
        tasks = [task for task in tasks if len(task.records) < task.inputs]
        total = sum(task.inputs for task in tasks)
        results = self.run("Removing", "records", remove, tasks, total) if tasks else []
        new: dict[str, list[Shard]] = {shard.path: [] for shard in touched}
        for task, result in zip(tasks, results, strict=True):
            new[task.shard.path] = [part.shard.under(inside) for part in result.parts]
        return [one for shard in shards for one in new.get(shard.path, [shard])]
