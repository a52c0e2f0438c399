"""Deals the windows of `readers.loading.order` to the workers, and says how far they have come.

A *stripe* is one worker's share of a window: all of it, unless all the data is one window and the
workers share that. `dataset_fn` runs on each stripe afresh and may drop or add examples, so a
position is a count of examples in each open stripe.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from readers.base import Task
from readers.loading.order import EpochOrder, TaskCut, equal_windows
from readers.loading.records import ShardMap
from trainer.migrations import released_order

Shards = Mapping[str, tuple[int, int]]
Cursor = tuple[int, int]  # A stripe, and how many of its examples are trained on.
# All that fixes an epoch's order, as JSON. A resumed epoch keeps it, whatever the new options are.
EpochLayout = Mapping[str, int]

MAX_WINDOW_RECORDS = 1 << 20


def choose_layout(
    records: int,
    *,
    capacity: int,
    task_records: int,
    workers: int,
    batch_size: int,
    seed: int,
    shuffle: bool,
) -> EpochLayout:
    """Choose equal windows of about `capacity` records in whole batches, as many per worker."""
    fits = records <= capacity
    return {
        "seed": seed,
        "shuffle": shuffle,
        "task_records": task_records,
        "windows": 1 if fits else -(-records // (capacity * workers)) * workers,
        "unit": max(batch_size // workers, 1),
        "stripes": workers if fits else 1,
        "batch_size": batch_size,
    }


class EpochPlan:
    """What to read for each stripe of an epoch, and in which order to serve it."""

    def __init__(self, shards: Shards, layout: EpochLayout, epoch: int) -> None:
        self._layout, self._epoch, self._map = layout, epoch, ShardMap(shards)
        records = count_records(shards)
        self._order = released_order(shards, layout, epoch) or EpochOrder(
            [TaskCut(records, layout["task_records"], -(-records // layout["windows"]))],
            equal_windows(records, layout["windows"], layout["unit"]),
            seed=layout["seed"],
            epoch=epoch,
            shuffle=bool(layout["shuffle"]),
        )
        self.stripe_count = self._order.windows * layout["stripes"]

    def stripe(self, stripe: int) -> tuple[list[Task], np.ndarray]:
        """Return the tasks of a stripe's window, and the stripe's places among their records."""
        stripes = self._layout["stripes"]
        window, within = divmod(stripe, stripes)
        numbers, places = np.unique(self._order.window(window), return_inverse=True)
        # Each stripe has its share of every global batch, so the batches are one process's.
        is_mine = np.arange(len(places)) % self._layout["batch_size"] % stripes == within
        return [task for task, _ in self._map.tasks(numbers)], places[is_mine]

    def seed(self, stripe: int) -> int:
        """Return the seed of whatever is random in `dataset_fn`, for one stripe."""
        seeds = np.random.SeedSequence(self._layout["seed"], spawn_key=(self._epoch, 2, stripe))
        return int(np.random.PCG64(seeds).random_raw() >> 33)


@dataclass(frozen=True)
class Position:
    """How far an epoch has come.

    Stripes from `frontier` on are untouched. Those before it are finished, unless `open` gives the
    number of their examples that are trained on.
    """

    layout: EpochLayout
    frontier: int = 0
    open: dict[int, int] = field(default_factory=dict)

    def lane(self, stripe_count: int, rank: int, workers: int) -> Iterator[Cursor]:
        """Yield the stripes that are left for one worker, in order."""
        for stripe in (*sorted(self.open), *range(self.frontier, stripe_count)):
            if stripe % workers == rank:
                yield stripe, self.open.get(stripe, 0)

    def advanced(self, stripe_count: int, cursors: Sequence[Cursor | None]) -> Position:
        """Return the position when each worker is at its cursor, or with None at its lane's end."""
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
        return {"layout": dict(self.layout), "frontier": self.frontier, "open": pairs}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Position:
        return cls(stored["layout"], stored["frontier"], dict(stored["open"]))


def count_records(shards: Shards) -> int:
    return sum(count for _, count in shards.values())


def share_of_batch(batch_size: int, rank: int, workers: int) -> int:
    """Return how many of a global batch's examples one worker takes."""
    return len(range(rank, batch_size, workers))


def share_in_order(shards: Shards, rank: int, workers: int) -> list[Task]:
    """Return the tasks of one worker's equal, unbroken stretch of the records."""
    total = count_records(shards)
    low, high = total * rank // workers, total * (rank + 1) // workers
    tasks, before = [], 0
    for name, (first, count) in shards.items():
        begin, end = max(low - before, 0), min(high - before, count)
        if begin < end:
            tasks.append(Task(name, first + begin, first + end))
        before += count
    return tasks
