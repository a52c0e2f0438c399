"""Divides epochs among ranks and their workers, and says how far one has come.

A rank's *share* is a range of the epoch's positions. What it has left is a few ranges within the
share, which is nearly all the saved state, and which any number of workers can divide.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from readers.errors import DataprepError, UsageError
from readers.loading.order import Order, Tasks, quotas_by_weight
from readers.loading.records import Records

Ranges = list[list[int]]


@dataclass
class Progress:
    """How far a pass over a share has come.

    left: the positions that are still to be served.
    divided: whether `left` is one worker's part already.
    by_blocks: false for a state of the first release, which never made tasks of whole blocks.
    cuts: positions at which windows start anew, so that no two workers fetch the same window.
    """

    epoch: int
    left: Ranges
    divided: bool = False
    by_blocks: bool = True
    cuts: list[int] = field(default_factory=list)

    def advance(self, count: int) -> None:
        self.left = cut(self.left, count, size_of(self.left))


class Epochs:
    """The epochs of some sources, as one rank sees them. The options are `TaskDataset`'s."""

    def __init__(
        self,
        sources: Sequence[Records],
        weights: Sequence[float] | None,
        *,
        shuffle: bool,
        seed: int,
        records_per_task: int,
        shuffle_window: int,
        uneven: str,
        rank: int,
        world_size: int,
    ) -> None:
        if uneven not in ("pad", "drop", "keep"):
            raise UsageError(f"uneven must be 'pad', 'drop' or 'keep', got {uneven!r}.")
        counts = [source.count for source in sources]
        self._quotas = counts if weights is None else quotas_by_weight(counts, list(weights))
        is_mix = len(sources) > 1
        if is_mix:
            _check_classes(sources)
        self._shuffle, self._seed = shuffle, seed
        is_random = shuffle or is_mix
        self._tasks = [s.tasks(is_random, records_per_task, shuffle_window) for s in sources]
        self._first_release_tasks = [Tasks(counts[0], records_per_task, shuffle_window)]
        self.by_blocks = is_mix or (shuffle and self._tasks[0].of_blocks)
        self.is_remote = any(source.is_remote for source in sources)
        self.records = count = sum(counts)
        spare = {"pad": -count % world_size, "drop": -(count % world_size), "keep": 0}[uneven]
        self.positions = count + spare
        self._first = self.positions * rank // world_size
        self.share = self.positions * (rank + 1) // world_size - self._first
        fingerprints = [source.reader.fingerprint() for source in sources]
        self.settings: dict[str, Any] = {
            "data fingerprint": " ".join(fingerprints),
            "shuffle (seed, records_per_task, shuffle_window)": (
                [seed, records_per_task, shuffle_window] if is_random else None
            ),
            "world_size": world_size,
            "uneven": uneven,
            # Ranks with equal shares are at equal positions, so one's state serves them all.
            "rank": rank if uneven == "keep" else None,
        }
        if is_mix:
            self.settings["mix (shuffle, records from each source)"] = [shuffle, self._quotas]

    def start(self, epoch: int) -> Progress:
        return Progress(epoch, [[0, self.share]], by_blocks=self.by_blocks)

    def order(self, progress: Progress) -> Order:
        is_older = self.by_blocks and not progress.by_blocks and len(self._tasks) == 1
        tasks = self._first_release_tasks if is_older else self._tasks
        return Order(tasks, self._quotas, self._shuffle, self._seed, progress.epoch)

    def windows(self, progress: Progress) -> Iterator[np.ndarray]:
        """The numbers of the records that are left now, one window at a time."""
        order, cuts = self.order(progress), [0, *progress.cuts, self.share]

        def numbers(left: Ranges) -> Iterator[np.ndarray]:
            for at, stop in left:
                while at < stop:
                    after = bisect.bisect_right(cuts, at)
                    start = at - (at - cuts[after - 1]) % order.window
                    end = min(start + order.window, cuts[after])
                    yield order.mixed(self._first + start, self._first + end)[
                        at - start : stop - start
                    ]
                    at = end

        return numbers([list(span) for span in progress.left])


def _check_classes(sources: Sequence[Records]) -> None:
    known = {tuple(names) for source in sources if (names := source.reader.metadata.class_names)}
    if len(known) > 1:
        raise DataprepError(
            "These sources number their classes differently, so one label would mean several "
            "things. Convert each with the same --classes."
        )


def size_of(ranges: Ranges) -> int:
    return sum(end - start for start, end in ranges)


def cut(ranges: Ranges, skip: int, stop: int) -> Ranges:
    """The positions number `skip` up to `stop` among those in `ranges`."""
    kept, passed = [], 0
    for start, end in ranges:
        span = [start + max(skip - passed, 0), min(end, start + stop - passed)]
        kept += [span] if span[0] < span[1] else []
        passed += end - start
    return kept


def divide(ranges: Ranges, workers: int, batch_size: int) -> list[Ranges]:
    """Each worker's part. Only the last batch of all can be short."""
    batches = -(-size_of(ranges) // batch_size)
    bounds = [batches * worker // workers * batch_size for worker in range(workers + 1)]
    return [cut(ranges, start, end) for start, end in itertools.pairwise(bounds)]
