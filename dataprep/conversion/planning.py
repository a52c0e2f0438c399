"""Cuts inputs into tasks.

All of it is a pure function of the data and the options, never of the workers or the engine. That
is why they can't change a shard's bytes, and why a job can resume on other machines.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeVar

from dataprep.hooks.loading import HookSource
from dataprep.options import DEFAULT_SHARD_SIZE, ConvertOptions
from readers.base import Task

if TYPE_CHECKING:
    import numpy as np


class _TaskSizes(NamedTuple):
    """A task takes one file for every `share` files before it, within these bounds."""

    share: int
    fewest: int
    most: int


# So a small job has tasks for all workers, and a large one few enough that packing is cheap.
_EARLY = _TaskSizes(share=12, fewest=2, most=1536)
_LATER = _TaskSizes(share=64, fewest=1536, most=16384)
_LAST_TASKS, _CUTS_OF_LAST_TASKS, _FEWEST_IN_A_CUT = 2, 6, 64
# What framing and feature names add to a file.
_OVERHEAD_BYTES = 100
_TASKS_WANTED = 64
_MOST_RECORDS = 1 << 18
_FILES_PER_BATCH, _BYTES_PER_BATCH = 64, 64 << 20
_FEWEST_ROWS_PER_BATCH = 1024
# Each call of prepare_stream sets up anew and ends in a partial batch or pack.
_FEWEST_PER_STREAM = 256
_FEWEST_STREAMS_TO_JOIN, _MOST_TASKS_JOINED = 8, 4


class _Sized(Protocol):
    @property
    def size(self) -> int: ...


S = TypeVar("S", bound=_Sized)


def granule(hook: HookSource | None, inputs: str, options: ConvertOptions) -> int:
    """Return the number of inputs that a task should hold a multiple of, for its hook's sake."""
    form = hook and hook.form(inputs, options)
    if form == "batch":
        are_files = inputs in ("files", "samples")
        return options.batch_size or (_FILES_PER_BATCH if are_files else 1)
    return (options.batch_size or _FEWEST_PER_STREAM) if form == "stream" else 1


def cut_for_hook(
    groups: list[list[Task]], hook: HookSource, inputs: str, options: ConvertOptions
) -> list[tuple[list[Task], bool]]:
    """Cut the groups of ranges that read best further, so that a slow hook has many workers.

    Returns:
        Each task's ranges, and whether the task continues the one before.
    """
    unit = granule(hook, inputs, options)
    if hook.form(inputs, options) == "batch" and not options.batch_size:
        unit = _FEWEST_ROWS_PER_BATCH
    step = round_up(max(-(-sum(map(count_rows, groups)) // _TASKS_WANTED), 1), unit)
    return [
        (cut, place > 0) for group in groups for place, cut in enumerate(cut_ranges(group, step))
    ]


def join_streams(groups: list[list[Task]], streams: Collection[str]) -> list[list[Task]]:
    """Join the neighbouring tasks of compressed files, where the files are enough to share out.

    Workers that took turns in one file would each inflate all of it.
    """
    if (most := most_tasks_joined(len(streams))) == 1:
        return groups
    joined: list[list[Task]] = []
    count = 0
    for group in filter(None, groups):
        name = group[0].shard_name
        if 0 < count < most and name == joined[-1][0].shard_name and name in streams:
            joined[-1], count = joined[-1] + group, count + 1
        else:
            joined.append(group)
            count = 1
    return joined


def most_tasks_joined(streams: int) -> int:
    return _MOST_TASKS_JOINED if streams >= _FEWEST_STREAMS_TO_JOIN else 1


def count_rows(ranges: Iterable[Task]) -> int:
    return sum(task.end - task.start for task in ranges)


def round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


def cut_files(files: Iterable[S], options: ConvertOptions, granule: int = 1) -> Iterator[list[S]]:
    """Cut files into tasks without looking far ahead, so they start while the source is listed.

    The last ones are cut finer, so that workers finish together, unless they are shards already.
    """
    last: deque[list[S]] = deque()
    for task in _growing_tasks(files, options, granule):
        last.append(task)
        if len(last) > _LAST_TASKS:
            yield last.popleft()
    for task in last:
        is_small = 2 * sum(file.size for file in task) < (options.shard_size or 0)
        step = round_up(max(-(-len(task) // _CUTS_OF_LAST_TASKS), _FEWEST_IN_A_CUT), granule)
        if is_small and not options.records_per_file:
            yield from (task[start : start + step] for start in range(0, len(task), step))
        else:
            yield task


def _growing_tasks(files: Iterable[S], options: ConvertOptions, granule: int) -> Iterator[list[S]]:
    """Cut files into ever larger tasks, until each is a shard that needs no packing."""
    most_bytes = (options.shard_size or DEFAULT_SHARD_SIZE) * 15 // 16
    ramp_bytes = min(most_bytes, DEFAULT_SHARD_SIZE)
    per_file = options.records_per_file
    task: list[S] = []
    size = total = 0
    for count, file in enumerate(files, 1):
        task.append(file)
        size += file.size + _OVERHEAD_BYTES
        early = total + size < ramp_bytes
        share, fewest, most = _EARLY if early else _LATER
        wanted = count // share  # min and max would take a tenth of the driver's time.
        wanted = fewest if wanted < fewest else most if wanted > most else wanted
        at_shard_end = per_file is not None and count % per_file == 0
        if early:
            full = at_shard_end or len(task) >= wanted
        elif per_file is not None and per_file <= most:
            full = at_shard_end and (2 * len(task) >= wanted or 2 * size >= most_bytes)
        else:
            full = len(task) >= wanted or size >= most_bytes
        if granule > 1:
            is_enough = full or len(task) >= wanted
            full = size >= most_bytes or (is_enough and len(task) % granule == 0)
        if full:
            yield task
            task, total, size = [], total + size, 0
    if task:
        yield task


def note_batches(files: Iterable[S], options: ConvertOptions, lengths: deque[int]) -> Iterator[S]:
    """Yield one unit's files, and add to `lengths` the length of each batch as it ends.

    A batch depends on nothing before its first file, so any whole batches are cut the same again.
    """
    most = options.batch_size or _FILES_PER_BATCH
    most_bytes = DEFAULT_SHARD_SIZE if options.batch_size else _BYTES_PER_BATCH
    count = size = 0
    for file in files:
        count, size = count + 1, size + file.size
        if count == most or size >= most_bytes:
            lengths.append(count)
            count = size = 0
        yield file
    if count:
        lengths.append(count)


def end_with_batches(
    tasks: Iterable[list[S]], lengths: deque[int]
) -> Iterator[tuple[list[S], list[int]]]:
    """Yield each task with its batches' lengths. An unfinished batch moves to the next task."""
    waiting: list[S] = []
    for task in tasks:
        waiting += task
        count, batches = 0, []
        while lengths and count + lengths[0] <= len(waiting):
            batches.append(lengths.popleft())
            count += batches[-1]
        if batches:
            yield waiting[:count], batches
            waiting = waiting[count:]


def records_per_task(records: int, size: int | None, options: ConvertOptions) -> int:
    """Choose the task size for a source of that many records and, where known, bytes."""
    step = min(-(-records // _TASKS_WANTED), _MOST_RECORDS)
    if size:
        per_shard = records * ((options.shard_size or DEFAULT_SHARD_SIZE) * 15 // 16) // size
        step = per_shard if 4 * per_shard <= records else min(step, per_shard)
    if options.records_per_file and step > options.records_per_file:
        step -= step % options.records_per_file
    return max(step, 1)


def cut_ranges(ranges: Iterable[Task], step: int) -> Iterator[list[Task]]:
    """Regroup the ranges into groups of exactly `step` records, but for the last."""
    group: list[Task] = []
    room = step
    for task in ranges:
        start = task.start
        while start < task.end:
            end = min(start + room, task.end)
            group.append(Task(task.shard_name, start, end))
            room, start = room - (end - start), end
            if not room:
                yield group
                group, room = [], step
    if group:
        yield group


def chosen_ranges(task: Task, chosen: np.ndarray, first: int) -> list[Task]:
    """Return the parts of a range that are true in its shard's mask, which starts at `first`."""
    import numpy as np

    window = chosen[task.start - first : task.end - first]
    if window.all():
        return [task]
    edges = (np.flatnonzero(np.diff(window, prepend=False, append=False)) + task.start).tolist()
    return [Task(task.shard_name, *pair) for pair in zip(edges[::2], edges[1::2], strict=True)]


def first_records(ranges: Iterable[Task], limit: int | None) -> list[Task]:
    return list(ranges) if limit is None else next(cut_ranges(ranges, limit), [])
