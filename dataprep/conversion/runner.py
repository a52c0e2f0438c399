"""Runs a job's tasks on its engine, leaving out those that an interrupted run finished."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol, TypeVar

from dataprep.conversion.job import Job, Part, TaskResult
from dataprep.conversion.publishing.staging import Staging
from dataprep.progress import OnProgress, Progress
from dataprep.runtime.engines import Engine
from dataprep.runtime.supervisor import AfterCrash, retry_twice
from readers.io import storage


class NamedTask(Protocol):
    @property
    def name(self) -> str:
        """The name of the task's files. Tasks of one job that share a name must do the same."""

    @property
    def inputs(self) -> int:
        """The task's share of the progress."""


class StageTask(NamedTask, Protocol):
    """A picklable piece of work on parts."""

    def run(self, job: Job) -> TaskResult:
        """Do the work in a worker, writing new files to `job.folder`."""


S = TypeVar("S")
T = TypeVar("T", bound=NamedTask)


class TaskRunner:
    """Runs the tasks of one job. `finished` has the results that can be reused, by their names."""

    def __init__(self, job: Job, staging: Staging, engine: Engine, progress: OnProgress) -> None:
        self.job, self.staging, self.engine, self.progress = job, staging, engine, progress
        self.finished = dict(staging.finished)
        self._syncing = ThreadPoolExecutor(1)
        self._syncs: deque[Future[None]] = deque()

    def run_stage(
        self, label: str, tasks: Iterable[StageTask], total: int, unit: str = "records"
    ) -> list[TaskResult]:
        """Run tasks with `total` inputs in all, and return their results in the tasks' order."""
        if not total:
            return []

        def report(done: int) -> None:
            self.progress(Progress(label, done, total, unit))

        return list(self.run(_run_stage_task, self.job, tasks, report))

    def run(
        self,
        function: Callable[[S, T], TaskResult],
        shared: S,
        tasks: Iterable[T],
        report: Callable[[int], None],
        check: Callable[[TaskResult], None] = lambda _: None,
        after_crash: AfterCrash = retry_twice,
    ) -> Iterator[TaskResult]:
        """Yield `function(shared, task)` for each task, in the tasks' order.

        As soon as a new result arrives, `check` is called with it, and `report` with the number of
        inputs that are done.
        """
        order: deque[str] = deque()
        running: dict[str, int] = {}
        arrived: dict[str, TaskResult] = {}
        done_before = done_now = 0

        def unfinished() -> Iterator[T]:  # An engine may call this on another thread.
            nonlocal done_before
            for task in tasks:
                order.append(name := task.name)
                if name in self.finished:
                    done_before += task.inputs
                else:
                    running[name] = task.inputs
                    yield task

        def in_turn() -> Iterator[TaskResult]:
            while order and (order[0] in arrived or order[0] in self.finished):
                name = order.popleft()
                yield arrived.pop(name) if name in arrived else self.finished[name]

        for _, result in self.engine.run(function, shared, unfinished(), after_crash):
            check(result)
            self.sync_early(result.parts)
            arrived[result.name] = result
            done_now += running.pop(result.name)
            report(done_before + done_now)
            yield from in_turn()
        yield from in_turn()

    def sync_early(self, parts: list[Part]) -> None:
        """Flush likely shards while the rest is converted, so that the commit waits less."""
        options = self.job.options
        for part in parts if options.sync else ():
            is_full = part.shard.records == options.records_per_file or (
                not options.records_per_file and 2 * part.shard.size > (options.shard_size or 0)
            )
            if is_full and not part.is_shuffled:
                path = storage.join(self.job.folder, part.shard.path)
                self._syncs.append(self._syncing.submit(storage.sync, path))
        while self._syncs and self._syncs[0].done():
            self._syncs.popleft().result()

    def discard(self, results: list[TaskResult]) -> None:
        """Remove the files of results that turned out to be of no use."""
        if results:
            self.wait_for_syncs()
            self.staging.remove(results)

    def wait_for_syncs(self) -> None:
        """Raise the error of any early flush, since the system reports a failed write only once."""
        for sync in self._syncs:
            sync.result()

    def close(self) -> None:
        self._syncing.shutdown(cancel_futures=True)


def _run_stage_task(job: Job, task: StageTask) -> TaskResult:
    result = task.run(job)
    result.save(job.folder)
    return result
