"""The functions that both engines run: convert a task, or check one that an earlier run left."""

from __future__ import annotations

import pickle
from array import array
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from dataprep.conversion.job import Content, ConvertTask, Job, TaskResult
from dataprep.conversion.parts import write_side_file
from dataprep.conversion.stages import stages_for
from dataprep.conversion.tasks.conversion import Conversion
from dataprep.history.ledger import REJECTED, InputRun, Page, PageColumns
from dataprep.history.log import InputLog
from dataprep.hooks import usage
from dataprep.hooks.loading import HookFile
from dataprep.hooks.watching import calls_hook
from readers.io import storage
from readers.schema import schema_to_json

# A hook may open a file for each input, so only this many are repeated in every task's result.
_USAGE_REPEATED = 256

_recorders: dict[str, usage.Recorder] = {}


class InputIdentities(NamedTuple):
    """How a page knows its inputs. The fields are those of `Page` and `PageColumns`."""

    runs: list[InputRun]
    names: list[str]
    digests: array[int]
    stamps: array[int]
    contexts: array[int]
    batches: Sequence[int] = ()


class InputFeed(Protocol[Content]):
    """The workers' side of a source. It must pickle."""

    def convert(self, conversion: Conversion, content: Content) -> TaskResult:
        """Give a task's inputs to `conversion`, and finish it."""

    def identify(self, content: Content, log: InputLog) -> InputIdentities:
        """Describe the inputs that were just converted, for the ledger."""

    def find_change(self, content: Content, page: Page) -> str | None:
        """Return the name of the first input that is not as `page` recorded it, if any."""

    def select(self, content: Content, numbers: list[int]) -> Content:
        """Return only the inputs with these rising numbers."""


class TaskSetup(NamedTuple):
    """What the converting tasks share. `named` is the job's `Recipe.named`.

    In a worker, what the hook uses is recorded from before the hook is unpickled, since that may
    import the hook's module, and the module may read files.
    """

    job: Job
    feed: InputFeed
    named: Mapping[str, str]

    def __reduce__(self) -> tuple[object, ...]:
        import cloudpickle

        if (hook := self.job.hook) is None:
            return TaskSetup, tuple(self)
        home = storage.parent(hook.bundle.path) if isinstance(hook, HookFile) else None
        return _arrive, (self.job.folder, home, cloudpickle.dumps(self.job), *self[1:])


@calls_hook
def _arrive(
    job_folder: str, home: str | None, job: bytes, feed: InputFeed, named: Mapping[str, str]
) -> TaskSetup:
    if job_folder not in _recorders:
        while _recorders:
            _recorders.popitem()[1].stop()
        _recorders[job_folder] = usage.start(home, for_hook=True)
    return TaskSetup(pickle.loads(job), feed, named)


def run_task(setup: TaskSetup, task: ConvertTask) -> TaskResult:
    """Convert a task's inputs, and write its page of the ledger and then its note."""
    job, feed, named = setup
    # Where a stage moves the records, the ledger finds them by their hashes.
    are_moved = any(stage.hindrance for stage in stages_for(job.options))
    with Conversion(job, task, hashes_records=are_moved) as conversion:
        result = feed.convert(conversion, task.content)
    page = _make_page(feed.identify(task.content, conversion.log), conversion.log, result)
    result.side_files.append(file := write_side_file(job, task.name, [page.to_bytes()]))
    result.page, result.stamp, result.context = file.name, task.stamp, task.context
    if job.hook is not None:
        result.usage = {**named, **_recorders[job.folder].collect(_USAGE_REPEATED)}
    result.save(job.folder)
    return result


def _make_page(inputs: InputIdentities, log: InputLog, result: TaskResult) -> Page:
    states = array("B", bytes(sum(run.inputs for run in inputs.runs)))
    for number in log.rejections:
        states[number] = REJECTED
    columns = PageColumns(
        *(states, inputs.names, inputs.digests, inputs.stamps, inputs.contexts),
        {split or "": first for split, first in log.first.items()},
        {split or "": hashes for split, hashes in log.hashes.items()},
        {split or "": groups for split, groups in log.groups.items()},
        list(inputs.batches),
    )
    return Page(
        runs=inputs.runs,
        records={split: len(first) for split, first in columns.first.items()},
        converted=result.converted,
        dropped=result.dropped,
        rejected=len(result.rejected),
        grouped=any(columns.groups.values()),
        schema=schema_to_json(result.schema),
        opaque=result.opaque,
        narrowed=result.narrowed,
        packed=columns.pack(),
    )


class Recheck(NamedTuple):
    """Whether an earlier run's result still holds, and the first of its inputs that changed."""

    holds: bool
    changed: str | None = None


def check_task(setup: TaskSetup, task: ConvertTask) -> Recheck:
    """Check that the task's inputs are as they were, and that those which failed still fail."""
    (job, feed, _), earlier = setup, task.earlier
    assert earlier is not None and earlier.page is not None
    if task.context != earlier.context:
        return Recheck(False, "the source's classes or types")
    page = Page.from_bytes(storage.read_bytes(storage.join(job.folder, earlier.page)))
    is_stamped = task.stamp and task.stamp == earlier.stamp
    if not is_stamped and (changed := feed.find_change(task.content, page)):
        return Recheck(False, changed)
    if not earlier.rejected:
        return Recheck(True)
    failed = [number for number, state in enumerate(page.columns().states) if state == REJECTED]
    with Conversion(job, task) as conversion:
        result = feed.convert(conversion, feed.select(task.content, failed))
    return Recheck(len(result.rejected) == len(failed))
