"""Runs one parallel pass over all of a reader's records, for `stats`, `compare` and `export`.

The grouping of the tasks and the order of their results depend only on the data, so neither the
engine nor the number of workers can change a result.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from dataprep.runtime.engines import ENGINES, Engine, start_engine
from readers.base import Reader, Task
from readers.datasets.dataset import DatasetReader
from readers.errors import UsageError
from readers.formats.table import FORMATS
from readers.options import check_integer

S = TypeVar("S")
T = TypeVar("T")
R = TypeVar("R")

GROUP_BYTES = 32 << 20
# The driver handles each group's result alone, so larger data gets larger groups.
_MOST_GROUPS = 1024
# Results wait in memory for their turn, so only this many groups for each worker run at a time.
_GROUPS_PER_WORKER = 8
_FEWEST_GROUPS_AT_A_TIME = 64


class TaskGroup(NamedTuple):
    """Consecutive tasks of one split, which one worker reads."""

    split: str | None
    tasks: list[Task]

    @property
    def records(self) -> int:
        return sum(task.end - task.start for task in self.tasks)


def group_tasks(reader: Reader, splits: Mapping[str, str] | None = None) -> list[TaskGroup]:
    """Divide a reader's records into groups of similar size, by cutting or combining shards.

    `splits` gives the splits of shards for which the reader doesn't.
    """
    given = splits or {}
    tasks = [(t, given.get(t.shard_name, split), size) for t, split, size in _sized_tasks(reader)]
    most = max(GROUP_BYTES, sum(size for *_, size in tasks) / _MOST_GROUPS)
    groups: list[TaskGroup] = []
    room = 0.0
    for task, split, size in tasks:
        if size > room or split != groups[-1].split:
            groups.append(TaskGroup(split, []))
            room = most
        groups[-1].tasks.append(task)
        room -= size
    return groups


def _sized_tasks(reader: Reader) -> Iterator[tuple[Task, str | None, float]]:
    """Yield each task with the name of its split and its estimated size in bytes."""
    if not isinstance(reader, DatasetReader):
        yield from ((task, None, GROUP_BYTES) for task in reader.tasks())
        return
    indexed = reader.manifest is not None
    for shard in reader.shards:
        # Another tool's file may be one compressed stream, which can only be read from its start.
        splittable = indexed or not FORMATS[shard.format].stream_suffixes
        cuts = -(-shard.size // GROUP_BYTES) if splittable else 1
        bounds = sorted({shard.records * cut // cuts for cut in range(cuts + 1)} if cuts else ())
        for start, end in itertools.pairwise(bounds):
            yield Task(shard.path, start, end), shard.split, shard.size / cuts


class Runner(contextlib.ExitStack):
    """A context manager that runs passes on an engine.

    The engine starts when a pass first needs it, and stops at the end of the `with` block.
    """

    def __init__(self, engine: str, workers: int | None, master: str | None) -> None:
        super().__init__()
        if engine not in ENGINES:
            raise UsageError(f"engine must be {' or '.join(ENGINES)}; got {engine!r}.")
        if master and engine == "local":
            raise UsageError("A Spark master was given. Add --engine spark, or leave it out.")
        if workers is not None:
            check_integer("workers", workers, least=1)
        self._name, self._workers, self._master = engine, workers, master
        self._engine: Engine | None = None

    def check_paths(self, reader: Reader) -> None:
        """Raise if the workers couldn't read the files of `reader`."""
        if ENGINES[self._name].is_remote:
            self._started().check_paths(reader.create_shards())

    def _started(self) -> Engine:
        if self._engine is None:
            self._engine = self.enter_context(start_engine(self._name, self._workers, self._master))
        return self._engine

    def in_order(self, function: Callable[[S, T], R], shared: S, items: Sequence[T]) -> Iterator[R]:
        """Yield `function(shared, item)` for each item, in order, while workers compute them."""
        if self._name == "local" and (len(items) <= 1 or self._workers == 1):
            yield from (function(shared, item) for item in items)
            return
        step = max(_FEWEST_GROUPS_AT_A_TIME, _GROUPS_PER_WORKER * (self._workers or 0))
        for first in range(0, len(items), step):
            early: dict[int, R] = {}
            turn = 0
            results: Any = self._started().run(function, shared, items[first : first + step])
            self.callback(results.close)  # If the caller fails, the workers stop before the engine.
            for index, result in results:
                early[index] = result
                while turn in early:
                    yield early.pop(turn)
                    turn += 1
