"""A worker's side of provenance: run a task and note what it read and used, or check an old one."""

from __future__ import annotations

import contextlib
import itertools
import pickle
from array import array
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, cast

import xxhash
from zlib_ng import zlib_ng

from dataprep.conversion.job import ConvertTask, Job, TaskResult
from dataprep.conversion.tasks.task import convert_task
from dataprep.history.ledger import REJECTED, Columns, Page, Run
from dataprep.history.log import InputLog, content_digest
from dataprep.history.units import unit_name
from dataprep.hooks import usage
from dataprep.hooks.loading import HookFile
from readers.base import Reader, Task
from readers.errors import UnreadableFileError
from readers.inventory.loader import Loader
from readers.inventory.samples import Item, Sample
from readers.io import storage
from readers.schema import schema_to_json

# A hook may open a file for each input, so only this many are repeated in every task's result.
_USAGE_REPEATED = 256

_recorders: dict[str, usage.Recorder] = {}


class Watched(NamedTuple):
    """A job on its way to workers, with its `Recipe.named`.

    Recording starts before the hook is unpickled, since that may import the hook's module, and the
    module may read files.
    """

    job: Job
    named: Mapping[str, str]

    def __reduce__(self) -> tuple[Any, ...]:
        import cloudpickle

        if (hook := self.job.hook) is None:
            return Watched, tuple(self)
        home = storage.parent(hook.bundle.path) if isinstance(hook, HookFile) else None
        return _arrive, (self.job.folder, home, cloudpickle.dumps(tuple(self)))


def _arrive(job_folder: str, home: str | None, pickled: bytes) -> Watched:
    if job_folder not in _recorders:
        while _recorders:
            _recorders.popitem()[1].stop()
        _recorders[job_folder] = usage.start(home, all_modules=True)
    return Watched(*pickle.loads(pickled))


def run_task(shared: Watched, task: ConvertTask) -> TaskResult:
    """Convert a task's inputs, and write its page of the ledger and then its note."""
    job, log = shared.job, InputLog(hashed=shared.job.options.moves_records)
    reader = job.reader and _Hashing(job.reader)
    result = convert_task(replace(job, reader=cast("Reader | None", reader)), task, log)
    page = _page(task, log, result, reader.digests if reader else None).to_bytes()
    result.page = f"{task.name}.{zlib_ng.crc32(page):08x}.page"
    storage.write_atomically(storage.join(job.folder, result.page), page, durable=False)
    result.stamp, result.context = task.stamp, task.context
    if job.hook is not None:
        result.usage = {**shared.named, **_recorders[job.folder].collect(_USAGE_REPEATED)}
    result.save(job.folder)
    return result


def _page(
    task: ConvertTask, log: InputLog, result: TaskResult, digests: dict[Task, str] | None
) -> Page:
    """`digests` are those of the task's ranges, or None if it has files."""
    states = array("B", bytes(task.inputs))
    for number in log.rejections:
        states[number] = REJECTED
    items = cast("list[Item]", task.content) if digests is None else []
    columns = Columns(
        states,
        [item.name for item in items],
        array("Q", map(log.digests.get, range(len(items)), itertools.repeat(0))),
        _stamps(task),
        contexts_of(items),
        {split or "": first for split, first in log.first.items()},
        {split or "": hashes for split, hashes in log.hashes.items()},
        {split or "": groups for split, groups in log.groups.items()},
    )
    runs = [Run(share.unit, share.inputs) for share in task.units]
    if digests is not None:
        runs = [_run(one, digests.get(one)) for one in cast("list[Task]", task.content)]
    return Page(
        runs=runs,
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


def _run(rows: Task, digest: str | None) -> Run:
    return Run(unit_name(rows.shard_name), rows.end - rows.start, rows.start, digest)


def _stamps(task: ConvertTask) -> array[int]:
    stamps, items = array("Q"), cast("list[Item]", task.content)
    for share in task.units:
        stamps += stamps_of(items[len(stamps) : len(stamps) + share.inputs], share.archive)
    return stamps


def stamps_of(items: list[Item], archive: int) -> array[int]:
    """A stamp for each file or sample of a unit. The offset tells members of one name apart."""
    if items and isinstance(items[0], Sample):
        each = (stamps_of([*cast("Sample", one).members.values()], archive) for one in items)
        return array("Q", map(xxhash.xxh3_64_intdigest, each))
    members: list[Any] = items
    if archive:
        return array("Q", [archive + member.offset for member in members])
    return array("Q", [Loader.stamp(member) + member.offset for member in members])


def contexts_of(items: list[Item]) -> array[int]:
    """A hash of what the driver joined to each file, or none if it joined nothing."""
    if not items or (items[0].split is None and items[0].rows is None):
        return array("Q")
    joined = (ascii((item.split, item.rows, item.features)).encode() for item in items)
    return array("Q", map(xxhash.xxh3_64_intdigest, joined))


def file_digests(stores: Any, items: Iterable[Item]) -> array[int]:
    """The digest of each file's content, or 0 if it can't be read. `stores` is the job's."""
    digests = array("Q")
    with contextlib.closing(Loader()) as loader:
        for item in items:
            try:
                data = loader.load_sample(item) if isinstance(item, Sample) else loader.load(item)
                digests.append(content_digest(data))
            except UnreadableFileError:
                digests.append(0)
    return digests


def rows_digest(reader: Reader, rows: Task) -> str:
    hashing = _Hashing(reader)
    for _ in hashing.read_batches(rows):
        pass
    return hashing.digests[rows]


class _Hashing:
    """A reader that notes a digest of each range that it serves."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self.digests: dict[Task, str] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._reader, name)

    def read_batches(self, task: Task) -> Iterator[Any]:
        from dataprep.history.rows import RowHasher

        hasher = RowHasher()
        for batch in self._reader.read_batches(task):
            hasher.add(batch)
            yield batch
        self.digests[task] = hasher.digest()


class Verdict(NamedTuple):
    """Whether an earlier run's result still holds, and the first of its inputs that changed."""

    holds: bool
    changed: str | None = None


def check_task(shared: Watched, task: ConvertTask) -> Verdict:
    """A result holds if the inputs are as they were, and those that failed then still fail."""
    job, earlier = shared.job, task.earlier
    assert earlier is not None and earlier.page is not None
    data = storage.read_bytes(storage.join(job.folder, earlier.page))
    if not earlier.page.endswith(f".{zlib_ng.crc32(data):08x}.page"):
        return Verdict(False)
    page = Page.from_bytes(data)
    if task.context != earlier.context:
        return Verdict(False, "the source's classes or types")
    if changed := (
        _changed_rows(job.reader, task, page) if job.reader else _changed_file(task, page)
    ):
        return Verdict(False, changed)
    if not earlier.rejected:
        return Verdict(True)
    failed = _only(task, [n for n, state in enumerate(page.columns().states) if state == REJECTED])
    return Verdict(len(convert_task(job, failed, InputLog()).rejected) == failed.inputs)


def _changed_file(task: ConvertTask, page: Page) -> str | None:
    items, old = cast("list[Item]", task.content), page.columns()
    if [run[:2] for run in page.runs] != [share[:2] for share in task.units]:
        return task.units[0].unit
    contexts = contexts_of(items)
    for number, (item, stamp) in enumerate(zip(items, _stamps(task), strict=True)):
        if item.name != old.names[number]:
            return old.names[number]
        if contexts[number : number + 1] != old.contexts[number : number + 1] or (
            stamp != old.stamps[number] and file_digests(None, [item])[0] != old.digests[number]
        ):
            return item.name
    return None


def _changed_rows(reader: Reader, task: ConvertTask, page: Page) -> str | None:
    if task.stamp and task.earlier and task.stamp == task.earlier.stamp:
        return None
    ranges = cast("list[Task]", task.content)
    for run, rows in zip(page.runs, ranges, strict=False):
        if run != _run(rows, run.digest) or run.digest != rows_digest(reader, rows):
            return run.unit
    return None


def _only(task: ConvertTask, numbers: list[int]) -> ConvertTask:
    """The task with just the inputs of these rising numbers."""
    if task.units:
        items = cast("list[Item]", task.content)
        return task._replace(inputs=len(numbers), content=[items[n] for n in numbers])
    rows, first = [], 0
    for one in cast("list[Task]", task.content):
        offset, first = one.start - first, first + one.end - one.start
        places = (number + offset for number in numbers)
        rows += [Task(one.shard_name, at, at + 1) for at in places if one.start <= at < one.end]
    return task._replace(inputs=len(rows), content=rows)
