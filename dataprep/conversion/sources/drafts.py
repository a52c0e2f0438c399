"""Converts a text table during its survey, so that its text is inflated and parsed once.

A *draft* is a task that was converted with the types that fit all values up to its end. Once the
survey is over, the job's tasks are planned as ever. A draft stands in for the task that has the
same rows and the same types, and the other tasks are converted. So drafts change no byte.

A job with a hook makes none, since a hook must not see rows with types that may turn out wrong.
"""

from __future__ import annotations

import contextlib
import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from dataprep.conversion import planning
from dataprep.conversion.job import ConvertTask, Job, TaskResult
from dataprep.conversion.runner import TaskRunner
from dataprep.conversion.tasks.conversion import Conversion
from dataprep.conversion.tasks.inputs import RowBatch, numbered
from dataprep.conversion.tasks.rows import RangeFeed, add_rows, stamp_ranges
from dataprep.conversion.tasks.task import TaskSetup, run_task
from dataprep.history.rows import RowHasher
from dataprep.progress import Progress
from readers.base import Task, Unit, digest
from readers.errors import DataprepError
from readers.inventory.stored import StoredFile
from readers.io import storage
from readers.tables.files import FileTableReader, ParallelMap
from readers.tables.text import early
from readers.tables.text.early import EarlyBatch
from readers.tables.text.survey import group_small_files

_PREFIX = "draft-"


def can_share_out(reader: FileTableReader[Any], workers: int) -> bool:
    """Return True if the table's files keep the workers busy, since one worker drafts each."""
    sizes = [sum(file.size for file in group) for group in group_small_files(reader.input_files())]
    return len(sizes) > 1 and max(sizes) * workers <= 2 * sum(sizes)


def make_drafts(
    reader: FileTableReader[Any],
    feed: RangeFeed,
    units: Mapping[str, Unit],
    runner: TaskRunner,
    run: ParallelMap,
) -> list[TaskResult]:
    """Survey the table through `run`, and return the drafts that were made on the way."""
    drafts: list[TaskResult] = []
    rows, size, whole = 0, 0, sum(file.size for file in reader.input_files())

    def add(files: list[StoredFile], made: list[TaskResult]) -> None:
        nonlocal rows, size
        drafts.extend(made)
        runner.sync_early([part for draft in made for part in draft.parts])
        rows += sum(draft.inputs for draft in made)
        size += sum(file.size for file in files)
        runner.progress(
            Progress("Converting", rows, rows * whole // max(size, 1) or None, "inputs")
        )

    # An interrupted run has its drafts of some files already, or has finished its survey.
    begun = {name.rpartition("-")[0] for name in runner.finished}
    is_surveyed = not all(name.startswith(_PREFIX) for name in begun)
    ignored = [path for path in units if is_surveyed or _name_file(path) in begun]
    drafter = _Drafter(runner.job, feed, units)
    try:
        early.prepare_reading(reader, run, drafter.draft, add, ignored)
    except DataprepError:
        # The table must be mended, and the next run would take drafts for another job's work.
        notes = (name for name in storage.names_in(runner.job.folder) if name.endswith(".json"))
        runner.staging.forget({name.removesuffix(".json") for name in notes} - {*runner.finished})
        raise
    return drafts


def adopt_drafts(
    drafts: list[TaskResult],
    tasks: Iterable[ConvertTask[list[Task]]],
    reader: FileTableReader[Any],
    runner: TaskRunner,
) -> dict[str, TaskResult]:
    """Let drafts stand in for the tasks that they equal, and remove the others.

    Returns:
        The results that this run's `drafts` give, by the tasks' names. Those that the drafts of an
        interrupted run give are put in `runner.finished`, to be checked as its tasks are.
    """
    names = [name for name in runner.finished if name.startswith(_PREFIX)]
    earlier = {one.context: one for one in map(runner.finished.pop, names)}
    new = {draft.context: draft for draft in drafts}
    adopted: dict[str, TaskResult] = {}
    for task in tasks if new or earlier else ():
        context = digest([task.content, early.types_of(reader, task.content[0].shard_name)])
        for found, results in ((new, adopted), (earlier, runner.finished)):
            if task.name not in runner.finished and (draft := found.pop(context, None)):
                parts = [part._replace(task=task.number) for part in draft.parts]
                results[task.name] = replace(
                    draft, name=task.name, parts=parts, context=task.context
                )
    runner.discard([*new.values(), *earlier.values()])
    return adopted


def _name_file(path: str) -> str:
    return _PREFIX + digest(path)


class _DraftTask(ConvertTask[list[Task]]):
    """A task whose number and ranges aren't known when it begins. `context` is its name."""

    @property
    def name(self) -> str:
        return self.context


class _Drafter(NamedTuple):
    """The workers' side of drafting."""

    job: Job
    feed: RangeFeed
    units: Mapping[str, Unit]

    def draft(self, batches: Iterator[EarlyBatch]) -> list[TaskResult]:
        """Take all the batches, and convert each task whose types stay the same to its end."""
        drafts = []
        for (path, start), numbered_batches in itertools.groupby(
            self._with_tasks(batches), operator.itemgetter(0)
        ):
            feed = _DraftFeed(self.feed, (batch for _, batch in numbered_batches))
            task = _DraftTask(0, 0, [], context=f"{_name_file(path)}-{start}")
            # If the types hold, the real task meets the same fault and reports it.
            with contextlib.suppress(DataprepError):
                draft = run_task(TaskSetup(self.job, feed, {}), task)
                draft.context = digest([task.content, feed.types])
                draft.stamp = stamp_ranges(task.content, self.units)
                draft.save(self.job.folder)
                drafts.append(draft)
        return drafts

    def _with_tasks(
        self, batches: Iterator[EarlyBatch]
    ) -> Iterator[tuple[tuple[str, int], EarlyBatch]]:
        """Yield each batch after the file and first row of its task, as `join_streams` cuts."""
        most = planning.most_tasks_joined(len(self.units))
        task, count = ("", 0), 0
        for place, mine in itertools.groupby(batches, operator.attrgetter("path", "start")):
            first = next(mine)
            if count == most or place[0] != task[0] or not first.is_stream:
                task, count = place, 0
            count += 1
            yield from ((task, batch) for batch in itertools.chain([first], mine))


class _DraftFeed:
    """The `InputFeed` of one draft, which fills in the task's ranges as it goes."""

    def __init__(self, feed: RangeFeed, batches: Iterator[EarlyBatch]) -> None:
        self._splits, self._batches, self.types = feed.shard_splits, batches, ""
        self.identify, self.find_change, self.select = feed.identify, feed.find_change, feed.select

    def convert(self, conversion: Conversion, content: list[Task]) -> TaskResult:
        add_rows(conversion, self._read(content, conversion))
        if conversion.policy.rejected:  # The driver counts rejections only as tasks arrive.
            raise DataprepError("A draft has rejected rows.")
        return conversion.finish()

    def _read(self, ranges: list[Task], conversion: Conversion) -> Iterator[RowBatch]:
        first = 0
        for (path, start), mine in itertools.groupby(self._batches, lambda batch: batch[:2]):
            count, hasher = 0, RowHasher()
            for batch in numbered(map(self._rows_of, mine), path, first, start - first):
                hasher.add(batch.values)
                count += len(batch)
                yield replace(batch, split=self._splits.get(path))
            ranges.append(Task(path, start, start + count))
            conversion.log.range_digests.append(hasher.digest())
            first += count

    def _rows_of(self, batch: EarlyBatch) -> Any:
        self.types = self.types or batch.types
        if batch.rows is None or batch.types != self.types:
            raise DataprepError("A draft's types have changed.")
        return batch.rows
