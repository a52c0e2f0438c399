"""The order of an epoch, as pure functions of the seed, the epoch and the shards.

The shards are cut into short tasks, which are shuffled and laid end to end. That sequence is cut
into windows that fit in memory, and a window's records are shuffled again. A *stripe* is one
worker's share of a window: all of it, unless all the data is one window and the workers share that.
`dataset_fn` runs on each stripe afresh, so a position is a count of examples in each open one.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from readers.base import Task

Shards = Mapping[str, tuple[int, int]]
Cursor = tuple[int, int]  # A stripe, and how many of its examples are trained on.

MAX_WINDOW_RECORDS = 1 << 20
_MAX_TASKS = 1 << 22


@dataclass(frozen=True)
class Layout:
    """All that fixes an epoch's order. A resumed epoch keeps it, whatever the new options are.

    stripes: how many stripes each window has."""

    seed: int
    shuffle: bool
    task_records: int
    window_records: int
    stripes: int
    batch_size: int

    @classmethod
    def choose(
        cls,
        records: int,
        *,
        capacity: int,
        task_records: int,
        workers: int,
        batch_size: int,
        seed: int,
        shuffle: bool,
    ) -> Layout:
        """`capacity` is the number of records that a window has room for."""
        task_records = max(task_records, _divide_up(records, _MAX_TASKS))
        if records <= capacity:
            return cls(seed, shuffle, task_records, records, workers, batch_size)
        # Equal windows, as many for each worker, made of whole batches.
        windows = _round_up(_divide_up(records, capacity), workers)
        size = _round_up(_divide_up(records, windows), max(batch_size // workers, 1))
        return cls(seed, shuffle, task_records, size, 1, batch_size)


class EpochPlan:
    def __init__(self, shards: Shards, layout: Layout, epoch: int) -> None:
        self._layout, self._epoch = layout, epoch
        self._names = list(shards)
        self._firsts, self._counts = np.array(list(shards.values()), np.int64).reshape(-1, 2).T
        per_shard = _divide_up(self._counts, layout.task_records)
        self._first_task = np.cumsum(per_shard) - per_shard
        self._order = np.arange(per_shard.sum())
        if layout.shuffle:
            self._order = self._permutation(len(self._order), 0)
        shard, start = self._locate(self._order)
        self._ends = np.cumsum(np.minimum(self._counts[shard] - start, layout.task_records))
        self.records = int(self._counts.sum())
        self.stripe_count = _divide_up(self.records, layout.window_records) * layout.stripes
        self.pieces = self.stripe_count

    def tasks(self, stripe: int) -> list[Task]:
        """What to read for a stripe, in the shards' own order, with neighbours joined."""
        size = self._layout.window_records
        low = stripe // self._layout.stripes * size
        high = min(low + size, self.records)
        first, last = np.searchsorted(self._ends, [low, high - 1], side="right")
        ends = self._ends[first : last + 1]
        begins = np.concatenate([[self._ends[first - 1] if first else 0], ends[:-1]])
        shard, start = self._locate(self._order[first : last + 1])
        shift = self._firsts[shard] + start - begins
        spans = np.stack([shard, shift + begins.clip(low), shift + ends.clip(max=high)], 1)
        tasks: list[Task] = []
        for index, begin, end in sorted(spans.tolist()):
            name = self._names[index]
            if tasks and (tasks[-1].shard_name, tasks[-1].end) == (name, begin):
                begin = tasks.pop().start
            tasks.append(Task(name, begin, end))
        return tasks

    def order(self, stripe: int) -> np.ndarray:
        """The stripe's records, as places among those that its tasks give."""
        layout = self._layout
        window, within = divmod(stripe, layout.stripes)
        count = min(layout.window_records, self.records - window * layout.window_records)
        places = np.arange(count)
        order = self._permutation(count, 1, window) if layout.shuffle else places
        # Each stripe has its share of every global batch, so the batches are one process's.
        return order[places % layout.batch_size % layout.stripes == within]

    def seed(self, stripe: int) -> int:
        """The seed of whatever is random in `dataset_fn`."""
        return int(self._bits(2, stripe).random_raw() >> 33)

    def _locate(self, tasks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        shard = np.searchsorted(self._first_task, tasks, side="right") - 1
        return shard, (tasks - self._first_task[shard]) * self._layout.task_records

    def _bits(self, *purpose: int) -> np.random.PCG64:
        key = (self._epoch, *purpose)
        return np.random.PCG64(np.random.SeedSequence(self._layout.seed, spawn_key=key))

    def _permutation(self, count: int, *purpose: int) -> np.ndarray:
        # NumPy keeps a bit generator's stream the same in every release, but not `permutation`,
        # and a checkpoint's position must mean the same records after an upgrade.
        return np.argsort(self._bits(*purpose).random_raw(count), kind="stable")


@dataclass(frozen=True)
class Position:
    """How far an epoch is. Stripes from `frontier` on are untouched, and those before it are
    finished unless `open` gives the number of their examples that are trained on."""

    layout: Layout
    frontier: int = 0
    open: dict[int, int] = field(default_factory=dict)

    def lane(self, stripe_count: int, rank: int, workers: int) -> Iterator[Cursor]:
        """The stripes that are left for one worker, in order."""
        for stripe in (*sorted(self.open), *range(self.frontier, stripe_count)):
            if stripe % workers == rank:
                yield stripe, self.open.get(stripe, 0)

    def advanced(self, stripe_count: int, cursors: Sequence[Cursor | None]) -> Position:
        """The position when each worker has come to its cursor; None is the end of its lane."""
        reached = [stripe_count if cursor is None else cursor[0] + 1 for cursor in cursors]
        frontier = max(self.frontier, *reached)
        left: dict[int, int] = {}
        for rank, cursor in enumerate(cursors):
            if cursor is not None:
                left |= {p: n for p, n in self.lane(frontier, rank, len(cursors)) if p > cursor[0]}
                left[cursor[0]] = cursor[1]
        return Position(self.layout, frontier, left)

    def to_json(self) -> dict[str, Any]:
        pairs = sorted(self.open.items())
        return {"layout": vars(self.layout), "frontier": self.frontier, "open": pairs}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Position:
        return cls(Layout(**stored["layout"]), stored["frontier"], dict(stored["open"]))


def count_records(shards: Shards) -> int:
    return sum(count for _, count in shards.values())


def share_of_batch(batch_size: int, rank: int, workers: int) -> int:
    return len(range(rank, batch_size, workers))


def share_in_order(shards: Shards, rank: int, workers: int) -> list[Task]:
    """One worker's equal, unbroken stretch of the records."""
    total = count_records(shards)
    low, high = total * rank // workers, total * (rank + 1) // workers
    tasks, before = [], 0
    for name, (first, count) in shards.items():
        begin, end = max(low - before, 0), min(high - before, count)
        if begin < end:
            tasks.append(Task(name, first + begin, first + end))
        before += count
    return tasks


def _divide_up(number: Any, divisor: int) -> Any:
    return -(-number // divisor)


def _round_up(number: int, multiple: int) -> int:
    return _divide_up(number, multiple) * multiple
