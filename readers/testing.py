"""The conformance kit, which checks that a reader keeps the contract that jobs rely on."""

from __future__ import annotations

import contextlib
import itertools
import operator
import pickle
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any

import cloudpickle

from readers.base import Reader, Task
from readers.registry import open_reader

__all__ = ["check_reader"]

_SHARDS_CHECKED = 16
_RECORDS_PER_SHARD = 2000


def check_reader(reader: Any, *, expected: Iterable[Any] | None = None) -> None:
    """Check that a reader keeps the contract in docs/plugins.md.

    The checks cover shards, tasks, ranges, repeated and concurrent reads, pickling, batches and
    metadata. They read the first 2,000 records of up to 16 shards.

    Args:
        reader: A reader, or anything else that `open_reader` takes. Give it a small source whose
            records differ from one another.
        expected: All the records that the reader should give, in order.

    Raises:
        AssertionError: If the reader breaks a rule, which the message names, or has no records.

    Example:
        >>> import pathlib, readers
        >>> from readers.testing import check_reader
        >>> _ = pathlib.Path("ids.csv").write_text("id\\n1\\n2\\n")
        >>> check_reader(readers.open_reader("ids.csv"), expected=[{"id": 1}, {"id": 2}])
    """
    reader = open_reader(reader)
    with _rule("A new reader pickles"):
        unused = _pickled_copy(reader)
    with _rule("create_shards() gives each name its (start, count), the same every time"):
        shards = reader.create_shards()
        _check_shards(shards)
        _require_equal(list(reader.create_shards().items()), list(shards.items()), "a second call")
        _require_equal(list(unused.create_shards().items()), list(shards.items()), "a pickled copy")
    with _rule("tasks() covers each record once, in order"):
        for size in (None, max(sum(count for _, count in shards.values()) // 7, 1)):
            _check_cover(reader.tasks(size), shards, size)
    heads = [
        Task(name, first, first + min(count, _RECORDS_PER_SHARD))
        for name, (first, count) in shards.items()
        if count
    ][:_SHARDS_CHECKED]
    if not heads:
        raise AssertionError("The reader has no records, so there is nothing to check.")
    with _rule("A task gives exactly its records, the same every time"):
        known = {task: _read(reader, task) for task in heads}
        for task in heads:
            _require_equal(_read(reader, task), known[task], f"{task}, read again")
        parts = {part: at for task in heads for part, at in _sample_ranges(task, known[task])}
        _check_parts(reader, parts)
    with _rule("Any object with shard_name, start and end is a task"):
        _require_equal(
            _read(reader, SimpleNamespace(**vars(heads[0]))), known[heads[0]], "such a task"
        )
    with _rule("Two tasks can be read at once"):
        _check_interleaving(reader, heads[0], heads[-1], known)
    with _rule("Tasks can be read on several threads"), ThreadPoolExecutor(4) as pool:
        for part, records in zip(parts, pool.map(lambda t: _read(reader, t), parts), strict=True):
            _require_equal(records, parts[part], str(part))
    with _rule("A reader that has been used pickles, and copies give the same records"):
        for copy in (unused, _pickled_copy(reader)):
            _check_parts(copy, parts)
            _require_equal([copy.fingerprint()], [reader.fingerprint()], "a copy's fingerprint")
    with _rule("read_batches() and metadata agree with read_records()"):
        for task in heads:
            _check_batches(reader, task)
    if expected is not None:
        with _rule("The records are the expected ones"):
            records = [record for task in reader.tasks() for record in _read(reader, task)]
            _require_equal(records, [_comparable(record) for record in expected], "all tasks")


@contextlib.contextmanager
def _rule(rule: str) -> Iterator[None]:
    """Turn any failure inside the block into an `AssertionError` that names `rule`."""
    try:
        yield
    except Exception as error:
        cause = error if isinstance(error, AssertionError) else repr(error)
        raise AssertionError(f"The reader breaks a rule. {rule}: {cause}") from error


def _require(condition: object, problem: str) -> None:
    # Not an assert statement, which `python -O` would drop.
    if not condition:
        raise AssertionError(problem)


def _require_equal(got: list[Any], wanted: list[Any], what: str) -> None:
    _require(len(got) == len(wanted), f"{what} gave {len(got)} items instead of {len(wanted)}")
    for number, (one, other) in enumerate(zip(got, wanted, strict=True)):
        if one != other:
            raise AssertionError(f"item {number} of {what} is {one!r:.200}, not {other!r:.200}")


def _pickled_copy(reader: Reader) -> Reader:
    return pickle.loads(cloudpickle.dumps(reader))


def _comparable(value: object) -> Any:
    """Return a copy of a record that `==` can compare: arrays as lists, and NaN equal to itself."""
    if hasattr(value, "tolist") and not isinstance(value, memoryview):
        value = value.tolist()
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    if isinstance(value, Mapping):
        return {key: _comparable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_comparable(item) for item in value]
    return ("NaN",) if value != value else value


def _read(reader: Reader, task: Any) -> list[Any]:
    """Return a task's records in comparable form, and check their count."""
    count = task.end - task.start
    # All are taken before any is copied, to catch a reader that fills one object again and again.
    records = list(itertools.islice(reader.read_records(task), count + 1))
    came = "more" if len(records) > count else len(records)
    _require(len(records) == count, f"{task} is {count} records, and {came} came")
    return [_comparable(record) for record in records]


def _check_shards(shards: dict[str, tuple[int, int]]) -> None:
    _require(isinstance(shards, Mapping), f"it gave a {type(shards).__name__}, not a dict")
    for name, (first, count) in shards.items():
        _require(isinstance(name, str), f"the name {name!r} isn't a string")
        _require(min(map(operator.index, (first, count))) >= 0, f"{name} has {(first, count)}")


def _check_cover(tasks: list[Task], shards: dict[str, tuple[int, int]], size: int | None) -> None:
    """Check that the tasks cover each record once, in order, with at most `size` in each."""
    covered: list[tuple[str, int, int]] = []
    for task in tasks:
        _require(0 < task.end - task.start <= (size or task.end), f"{task} is empty or too long")
        follows = covered and covered[-1][::2] == (task.shard_name, task.start)
        covered.append((task.shard_name, covered.pop()[1] if follows else task.start, task.end))
    whole = [(name, first, first + count) for name, (first, count) in shards.items() if count]
    _require_equal(covered, whole, f"tasks({size}), joined,")


def _sample_ranges(task: Task, records: list[Any]) -> Iterator[tuple[Task, list[Any]]]:
    """Yield ranges at a task's edges and middle, from last to first, each with its records."""
    count = len(records)
    ranges = [(count - 1, count), (count // 2, count), (count // 2, count // 2)]
    for start, end in [*ranges, (count // 3, count // 3 + 1), (1, count - count // 3), (0, 1)]:
        yield Task(task.shard_name, task.start + start, task.start + end), records[start:end]


def _check_parts(reader: Reader, parts: dict[Task, list[Any]]) -> None:
    for part, records in parts.items():
        _require_equal(_read(reader, part), records, str(part))


def _check_interleaving(
    reader: Reader, one: Task, other: Task, known: dict[Task, list[Any]]
) -> None:
    paused = iter(reader.read_records(one))
    records = [_comparable(next(paused))]
    _require_equal(_read(reader, other), known[other], f"{other}, read while another task was open")
    _require_equal(
        records + [_comparable(r) for r in paused], known[one], f"{one}, paused for another"
    )


def _check_batches(reader: Reader, task: Task) -> None:
    records, batches = list(reader.read_records(task)), list(reader.read_batches(task))
    metadata = reader.metadata
    rows = [_comparable(row) for batch in batches for row in batch.to_pylist()]
    _require(len(rows) == len(records), f"{len(rows)} records came in batches for {task}")
    for batch in batches:
        if metadata.arrow_schema is not None:
            _require(batch.schema.equals(metadata.arrow_schema), f"a batch has {batch.schema}")
    if isinstance(records[0], Mapping) and metadata.column_names is not None:
        for record in records:
            unknown = set(record) - set(metadata.column_names)
            _require(not unknown, f"the columns {sorted(unknown)} aren't in the metadata")
    if isinstance(records[0], Mapping):
        # A batch has every column, where a row may leave out a null.
        filled = [dict.fromkeys(row) | _comparable(r) for row, r in zip(rows, records, strict=True)]
        _require_equal(rows, filled, f"the batches of {task}")
    elif isinstance(records[0], bytes | bytearray | memoryview):
        _require_equal(rows, [bytes(record) for record in records], f"the batches of {task}")
