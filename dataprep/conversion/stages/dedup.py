"""`--dedup`: keeps the first record of each value, across all tasks and splits, in bounded memory.

1. Each record that has the feature gives a *key*: its value's SHA-256, its rank among all records,
   and its position in the parts. The records that an append finds have the lowest rank.
2. The keys are sorted. Of those with one digest, all but the first are duplicates.
3. The duplicates' positions are sorted, and the parts that hold any are written again without them.

Every step is a task with a note, so a job that is killed resumes in the midst of any of them.
"""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from dataprep.conversion.job import Job, Part, Slice, TaskResult
from dataprep.conversion.parts import RANKS, Writer, open_part, task_writer
from dataprep.conversion.stages import sorting
from dataprep.conversion.stages.sorting import (
    Merge,
    Run,
    read_entries,
    runs_of,
    sort_entries,
    write_run,
)
from dataprep.encoding.columns import select_features
from dataprep.encoding.features import SchemaConflictError
from readers.arrow.buffers import number_array
from readers.base import digest
from readers.datasets.manifest import Manifest
from readers.examples import infer_schema
from readers.schema import Schema

_KEYS, _DUPLICATES = "keys", "duplicates"
_KEY = np.dtype([("digest", "V32"), ("task", ">u4"), ("rank", ">i8"), ("position", ">i8")])
_DIGESTS, _POSITIONS = (0, 2**64), 8
_STORED = -1  # The position of a record that the dataset has already.
_NO_FEATURES = b"\x0a\x00"
# A key takes 76 bytes as parts count them, and sorting and filtering copy it once.
_BYTES_PER_KEY, _COPIES = 76, 2
_FEWEST_KEYS = 64

# Takes a stage's name, its unit, a function, its tasks and their inputs in all, and gives results.
RunTasks = Callable[
    [str, str, Callable[[Job, Any], TaskResult], Iterable[Any], int], list[TaskResult]
]


class _Index(NamedTuple):
    """A task that writes the keys of some parts in `folder`, the first record's at `position`.

    features: those that hold the value, or None if the records came without a schema.
    ranks: where the parts are of several splits, the parts with each record's rank.
    """

    folder: str
    parts: list[Part]
    ranks: list[Part]
    number: int
    position: int
    total: int
    features: Schema | None

    @property
    def name(self) -> str:
        files = [(part.shard.path, part.shard.crc32) for part in self.parts]
        return f"keys-{digest([files, self.number, self.position, self.total, self.features])}"

    @property
    def inputs(self) -> int:
        return _records(self.parts)


class _Filter(NamedTuple):
    """A task that writes the parts of the task `number` again, less their duplicates."""

    parts: list[Part]
    number: int
    position: int
    duplicates: list[Slice]

    @property
    def name(self) -> str:
        files = [part.shard.path for part in self.parts]
        places = [(cut.part.shard.path, cut.start, cut.end) for cut in self.duplicates]
        return f"filter-{digest([files, self.number, self.position, places])}"

    @property
    def inputs(self) -> int:
        return _records(self.parts)


def deduplicate(
    job: Job,
    results: list[TaskResult],
    schema: Schema | None,
    base: tuple[str, Manifest] | None,
    run: RunTasks,
) -> list[TaskResult]:
    """The same results with no duplicate in their parts. `base` is the dataset appended to."""
    parts = [[p for p in r.parts if not (p.shard.split or "").startswith(RANKS)] for r in results]
    *positions, total = itertools.accumulate(map(_records, parts), initial=0)
    if not total:
        return results
    features = _features(job, results, schema, base and base[1])
    indexes = [
        _Index(job.folder, mine, [p for p in r.parts if p not in mine], number, at, total, features)
        for number, (r, mine, at) in enumerate(zip(results, parts, positions, strict=True), 1)
        if mine
    ]
    if base is not None:
        indexes += (
            _Index(base[0], [Part(shard, 0)], [], 0, _STORED, total, features)
            for shard in base[1].shards
        )
    duplicates = _find_duplicates(job, indexes, total, run)
    filters = []
    for number, (mine, at) in enumerate(zip(parts, positions, strict=True)):
        end = at + _records(mine)
        slices = [r.covering(at, end) for r in duplicates if r.low < end and at < r.high]
        slices = [cut for cut in slices if cut.start < cut.end]
        if mine and (slices or job.options.shuffle):
            filters.append(_Filter(mine, number, at, slices))
    results = [replace(result, parts=mine) for result, mine in zip(results, parts, strict=True)]
    if filters:
        records = sum(task.inputs for task in filters)
        done = run("Removing duplicates", "records", _filter, filters, records)
        for task, result in zip(filters, done, strict=True):
            results[task.number].parts = result.parts
            results[task.number].duplicates = result.duplicates
    return results


def _features(
    job: Job, results: list[TaskResult], schema: Schema | None, base: Manifest | None
) -> Schema | None:
    name = job.options.dedup
    if schema is None or (base is not None and base.shards and base.schema is None):
        return None
    if not (features := _named(schema, name)):
        raise SchemaConflictError(
            f"--dedup names {name!r}, which no record has. It applies to what the hook gives, "
            f"whose features are: {', '.join(schema):.500}."
        )
    for narrowed in features.keys() & {n for result in results for n in result.narrowed}:
        raise SchemaConflictError(
            f"{narrowed!r} is rounded to float32, so --dedup would take different values for "
            f"equal. Keep every bit with --exact {narrowed}."
        )
    # A mask is only in the records that need one, which may all be the dataset's.
    stored = _named(base.schema or {}, name) if base is not None else {}
    return dict(
        sorted((stored | {n: f for n, f in features.items() if f.kind or n not in stored}).items())
    )


def _named(schema: Schema, name: str | None) -> Schema:
    """A nested column is all the features that it became."""
    return {n: f for n, f in sorted(schema.items()) if n == name or n.startswith(f"{name}.")}


def _find_duplicates(job: Job, indexes: list[_Index], total: int, run: RunTasks) -> list[Run]:
    """Sorted runs of the duplicates' positions."""
    memory = _most_keys(job) * _BYTES_PER_KEY
    records = sum(task.inputs for task in indexes)
    results = run("Hashing", "records", _index, indexes, records)
    if not runs_of(results, _KEYS):
        raise SchemaConflictError(f"--dedup names {job.options.dedup!r}, which no record has.")
    duplicates = runs_of(results, _DUPLICATES)

    def merge_keys(tasks: Iterator[Merge], count: int) -> list[list[Run]]:
        merges = (_KeyMerge(task, total) for task in tasks)
        merged = run("Finding duplicates", "keys", _merge_keys, merges, count)
        duplicates.extend(runs_of(merged, _DUPLICATES))
        return [runs_of([result], _KEYS) for result in merged]

    def merge_positions(tasks: Iterator[Merge], count: int) -> list[list[Run]]:
        merged = run("Sorting duplicates", "records", _merge_positions, tasks, count)
        return [runs_of([result], _DUPLICATES) for result in merged]

    sorting.sort(runs_of(results, _KEYS), memory, merge_keys)
    return sorting.sort(duplicates, memory, merge_positions)


class _KeyMerge(NamedTuple):
    merge: Merge
    total: int

    @property
    def name(self) -> str:
        return self.merge.name

    @property
    def inputs(self) -> int:
        return self.merge.inputs


def _index(job: Job, task: _Index) -> TaskResult:
    result = TaskResult(task.name, converted=task.inputs)
    keys, count = np.empty(min(_most_keys(job), task.inputs), _KEY), 0
    for batch in _keys(job, task):
        while len(batch):
            taken, batch = batch[: len(keys) - count], batch[len(keys) - count :]
            keys[count : (count := count + len(taken))] = taken
            if count == len(keys):
                _write_keys(job, result, _as_entries(keys), _DIGESTS, task.total)
                count = 0
    _write_keys(job, result, _as_entries(keys[:count]), _DIGESTS, task.total)
    result.save(job.folder)
    return result


def _keys(job: Job, task: _Index) -> Iterator[np.ndarray]:
    whole = [Slice(part, 0, part.shard.records) for part in task.ranks]
    ranks = read_entries(job, whole, 8).view(">i8").ravel()
    done, where = 0, replace(job, folder=task.folder)
    for part in task.parts:
        for records in open_part(where, part).read(0, part.shard.records):
            features = task.features or _named(infer_schema(records), job.options.dedup)
            values = select_features(records, features).to_pylist()
            rows = done + np.flatnonzero([value != _NO_FEATURES for value in values])
            digests = [hashlib.sha256(v).digest() for v in values if v != _NO_FEATURES]
            keys = np.zeros(len(rows), _KEY)
            keys["digest"], keys["task"] = np.frombuffer(b"".join(digests), "V32"), task.number
            keys["rank"] = ranks[rows] if task.ranks else 0
            keys["position"] = _STORED if task.position == _STORED else task.position + rows
            done += len(records)
            yield keys


def _merge_keys(job: Job, task: _KeyMerge) -> TaskResult:
    result, merge = TaskResult(task.name, converted=task.inputs), task.merge
    entries = read_entries(job, merge.slices, _KEY.itemsize)
    span = None if merge.is_last else (merge.low, merge.high)
    _write_keys(job, result, entries, span, task.total)
    result.save(job.folder)
    return result


def _write_keys(
    job: Job, result: TaskResult, entries: np.ndarray, span: tuple[int, int] | None, total: int
) -> None:
    """Write the later keys of each digest as duplicates, and the first as a run of `span`."""
    sort_entries(entries)
    keys = entries.view(_KEY).ravel()
    is_first = np.ones(len(keys), bool)
    is_first[1:] = keys["digest"][1:] != keys["digest"][:-1]
    positions = np.sort(keys["position"][~is_first].astype(np.int64))
    duplicates = positions[positions != _STORED].astype(">i8")
    write_run(job, result, _DUPLICATES, _as_entries(duplicates), 0, total)
    if span is not None:
        write_run(job, result, _KEYS, entries[is_first], *span)


def _merge_positions(job: Job, task: Merge) -> TaskResult:
    result = TaskResult(task.name, converted=task.inputs)
    entries = read_entries(job, task.slices, _POSITIONS)
    sort_entries(entries)
    write_run(job, result, _DUPLICATES, entries, task.low, task.high)
    result.save(job.folder)
    return result


def _filter(job: Job, task: _Filter) -> TaskResult:
    is_kept = np.ones(task.inputs, bool)
    for cut in task.duplicates:
        rows = read_entries(job, [cut], _POSITIONS).view(">i8").ravel() - task.position
        is_kept[rows[(rows >= 0) & (rows < len(is_kept))]] = False
    result = TaskResult(task.name, converted=task.inputs, duplicates=int((~is_kept).sum()))
    if not result.duplicates and not job.options.shuffle:
        result.parts = task.parts
    else:
        result.parts = _write_kept(
            replace(job, options=replace(job.options, dedup=None)), task, is_kept
        )
    result.save(job.folder)
    return result


def _write_kept(job: Job, task: _Filter, is_kept: np.ndarray) -> list[Part]:
    writers: dict[str | None, Writer] = {}
    try:
        for part in task.parts:
            if (split := part.shard.split) not in writers:
                writers[split] = task_writer(job, task.name, task.number, split)
            for records in open_part(job, part).read(0, part.shard.records):
                mine, is_kept = is_kept[: len(records)], is_kept[len(records) :]
                writers[split].write_batch(records.take(number_array(np.flatnonzero(mine))))
        return [part for writer in writers.values() for part in writer.finish()]
    except BaseException:
        for writer in writers.values():
            writer.discard()
        raise


def _most_keys(job: Job) -> int:
    return max(job.options.shuffle_memory // (_COPIES * _BYTES_PER_KEY), _FEWEST_KEYS)


def _as_entries(values: np.ndarray) -> np.ndarray:
    return values.view(np.uint8).reshape(len(values), values.itemsize)


def _records(parts: Sequence[Part]) -> int:
    return sum(part.shard.records for part in parts)
