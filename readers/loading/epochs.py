"""Divides an epoch's positions among ranks and their workers, and says how far each has come.

The positions that are divided are the *pool*: the whole epoch, or what was left of it when the
number of ranks changed. Each rank's *share* is an equal stretch of the pool, and each worker's
*lane* is a stretch of the share. Lanes count from the start of the share, so ranks that are in
step have the same lanes, and one rank's state tells what every rank has left.
"""

from __future__ import annotations

import copy
import itertools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NotRequired, TypedDict

import numpy as np

from readers.errors import DataprepError, UsageError
from readers.loading.buckets import SavedBuckets, bucket_bounds, read_buckets
from readers.loading.order import EpochOrder, TaskCut, equal_windows, laps, quotas_by_weight
from readers.loading.records import LoadedWindow, ReaderRecords
from readers.loading.stream import windows_of
from readers.wording import counted

Ranges = list[list[int]]

_WINDOW_UNITS = (256, 128, 64, 32, 16, 8, 1)


class SavedOrder(TypedDict):
    """How the sources are cut, as JSON. A resumed epoch keeps this, whatever the options are.

    Attributes:
        tasks: For each source, `TaskCut.tasks`, or None for a task in each block.
        window: For each source, `TaskCut.window`.
        bounds: The bounds of the windows, or None for equal windows.
        buckets: How records are grouped by length, if they are.
    """

    tasks: list[int | list[int] | None]
    window: list[int]
    bounds: list[int] | None
    buckets: NotRequired[SavedBuckets]


@dataclass
class EpochProgress:
    """How far an epoch has come.

    Attributes:
        left: What is left of each worker's lane, starting with the worker whose turn is next.
        divided: Whether `left` holds just the lane of the worker that this process is.
        finished: Whether the pass was also asked for more, and so has ended.
    """

    epoch: int
    order: SavedOrder
    pool: Ranges
    world_size: int
    left: list[Ranges]
    divided: bool = False
    finished: bool = False


class Epochs:
    """The epochs of some sources, as one rank sees them. The options are `TaskDataset`'s.

    A new instance is the only rank. `for_rank` gives the view of another.
    """

    def __init__(
        self,
        sources: Sequence[ReaderRecords],
        weights: Sequence[float] | None,
        *,
        shuffle: bool,
        seed: int,
        records_per_task: int | None,
        shuffle_window: int | None,
        uneven: str,
        bucket_by: str | None,
        batch_size: int,
    ) -> None:
        if uneven not in ("pad", "drop", "keep"):
            raise UsageError(f"uneven must be 'pad', 'drop' or 'keep', got {uneven!r}.")
        counts = [source.count for source in sources]
        self._quotas = counts if weights is None else quotas_by_weight(counts, list(weights))
        if is_mix := len(sources) > 1:
            _check_classes(sources)
        self.sources, self._shuffle, self._seed = sources, shuffle, seed
        self.uneven, self.rank, self.world_size = uneven, 0, 1
        self._bucket_by, self._batch_size = bucket_by, batch_size
        self._announced: set[tuple[int, int]] = set()
        cuts = [one.cut(shuffle or is_mix, records_per_task, shuffle_window) for one in sources]
        self._order = SavedOrder(
            tasks=[cut.tasks if isinstance(cut.tasks, int) else None for cut in cuts],
            window=[cut.window for cut in cuts],
            bounds=None,
        )
        self._records = sum(counts)
        self.settings = {
            "data fingerprint": " ".join(source.reader.fingerprint() for source in sources),
            "shuffle": shuffle,
            "seed": seed if shuffle or is_mix else None,
            "uneven": uneven,
            "records from each source": self._quotas if is_mix else None,
            "bucket_by": bucket_by,
        }

    def for_rank(self, rank: int, world_size: int) -> Epochs:
        """Return the same epochs as one of several ranks sees them."""
        view = copy.copy(self)
        view.rank, view.world_size = rank, world_size
        return view

    @property
    def share(self) -> int:
        """The number of records that this rank has in a whole epoch."""
        return len(self._share(self._records, self.rank, self.world_size))

    def start(self, epoch: int) -> EpochProgress:
        """Return the progress of an epoch that has not begun."""
        order = self._order.copy()
        if self._bucket_by is not None:
            order["buckets"] = SavedBuckets(
                feature=self._bucket_by, batch_size=self._batch_size, ranks=self.world_size
            )
        return self._whole(epoch, order, [[0, self._records]])

    def adopt(self, saved: EpochProgress) -> EpochProgress:
        """Return saved progress for this number of ranks, dividing anew what all ranks had left."""
        if not any(saved.left):
            return EpochProgress(saved.epoch, self._order, [], self.world_size, [[]], saved.divided)
        saved = copy.deepcopy(saved)
        saved.order = saved.order or self._order
        if saved.world_size == self.world_size:
            return saved
        left, size = sorted(itertools.chain(*saved.left)), size_of(saved.pool)
        shares = (self._share(size, rank, saved.world_size) for rank in range(saved.world_size))
        # Padding lies past the pool's end, so `cut` leaves it out.
        spans = (span for share in shares for span in _within(share, left))
        pool = [part for span in spans for part in cut(saved.pool, *span)]
        return self._whole(saved.epoch, saved.order, pool, saved.divided)

    def windows(self, progress: EpochProgress, lane: Ranges) -> Iterator[LoadedWindow]:
        """Load the records in a lane of this rank, a window at a time."""
        ranges = _positions(progress, self._in_pool(progress, lane))
        if "buckets" in progress.order:
            return (window for _, window in self._buckets(progress, ranges))
        return windows_of(self.sources, self._open(progress).at(ranges))

    def count(self, progress: EpochProgress, lane: Ranges) -> int:
        """Count the records in a lane of this rank. A short share has one position to spare."""
        return size_of(self._in_pool(progress, lane))

    def spare(self, progress: EpochProgress, uneven: str) -> list[int]:
        """List the records that all ranks repeat ("pad") or leave out ("drop") in this epoch."""
        size = size_of(progress.pool)
        span = sorted([size, self._evened(size, self.world_size)])
        ranges = _positions(progress, [span] if uneven == self.uneven else [])
        windows = self._open(progress).at(ranges)
        if "buckets" in progress.order:
            windows = (numbers for numbers, _ in self._buckets(progress, ranges))
        return [number for window in windows for number in window.tolist()]

    def _whole(
        self, epoch: int, order: SavedOrder, pool: Ranges, divided: bool = False
    ) -> EpochProgress:
        longest = -(-self._evened(size_of(pool), self.world_size) // self.world_size)
        return EpochProgress(epoch, order, pool, self.world_size, [[[0, longest]]], divided)

    def _evened(self, size: int, ranks: int) -> int:
        """Return the number of positions in a pool of `size` after padding or dropping."""
        return size + {"pad": -size % ranks, "drop": -(size % ranks), "keep": 0}[self.uneven]

    def _share(self, size: int, rank: int, ranks: int) -> range:
        size = self._evened(size, ranks)
        return range(size * rank // ranks, size * (rank + 1) // ranks)

    def _in_pool(self, progress: EpochProgress, lane: Ranges) -> Ranges:
        return _within(self._share(size_of(progress.pool), self.rank, self.world_size), lane)

    def _buckets(
        self, progress: EpochProgress, ranges: Ranges
    ) -> Iterator[tuple[np.ndarray, LoadedWindow]]:
        saved, records = progress.order["buckets"], self._records
        ends = (self._share(records, rank, saved["ranks"]).stop for rank in range(saved["ranks"]))
        shares = [0, *(min(end, records) for end in ends), records]
        bounds = bucket_bounds(shares, saved["batch_size"], min(progress.order["window"]))
        seeds = (self._seed, progress.epoch, len(bounds)) if self._shuffle else None
        return read_buckets(self.sources, self._open(progress), bounds, ranges, saved, seeds)

    def _open(self, progress: EpochProgress) -> EpochOrder:
        saved, cuts = progress.order, []
        for one, tasks, window in zip(self.sources, saved["tasks"], saved["window"], strict=True):
            listed = np.array(tasks) if isinstance(tasks, list) else tasks
            cuts.append(TaskCut(one.count, one.block_firsts if listed is None else listed, window))
        return EpochOrder(
            cuts,
            np.array(saved["bounds"]) if saved["bounds"] else self._bounds(saved["window"]),
            seed=self._seed,
            epoch=progress.epoch,
            shuffle=self._shuffle,
            quotas=self._quotas,
        )

    def _bounds(self, most: list[int]) -> np.ndarray:
        """Cut an epoch into windows that hold about `most` records of each source, or fewer."""
        count = max(1, *(-(-n // size) for n, size in zip(self._quotas, most, strict=True)))
        # A batch that spans two windows is copied twice, and most batch sizes are powers of two.
        unit = next(n for n in _WINDOW_UNITS if 3 * n <= self._records // count or n == 1)
        return equal_windows(self._records, count, unit)

    def announce_spare(self, progress: EpochProgress) -> None:
        """Log, once for each size of a pool, that records are repeated or left out."""
        size = size_of(progress.pool)
        spare = abs(self._evened(size, self.world_size) - size)
        if spare and (size, self.world_size) not in self._announced:
            self._announced.add((size, self.world_size))
            logging.getLogger("dataprep").warning(
                "%s can't be divided evenly among %d ranks, so an epoch %s %d. "
                "uneven='keep' gives each record exactly once, in shares that differ by one.",
                *(counted(size, "record"), self.world_size),
                *("repeats" if self.uneven == "pad" else "leaves out", spare),
            )


def _check_classes(sources: Sequence[ReaderRecords]) -> None:
    known = {tuple(names) for source in sources if (names := source.reader.metadata.class_names)}
    if len(known) > 1:
        raise DataprepError(
            "These sources number their classes differently, so one label would mean several "
            "things. Convert each with the same --classes."
        )


def _positions(progress: EpochProgress, spans: Ranges) -> Ranges:
    """Turn ranges of the pool into positions of the epoch. Past its end, the pool starts again."""
    pool = progress.pool
    wrapped = (part for span in spans for _, *part in laps(span[0], span[1], size_of(pool)))
    return [span for part in wrapped for span in cut(pool, *part)]


def _within(share: range, lane: Ranges) -> Ranges:
    """Turn ranges that count from the start of a share into ranges of the pool."""
    return [part for span in lane for part in cut([[share.start, share.stop]], *span)]


def size_of(ranges: Ranges) -> int:
    """Count the positions in `ranges`."""
    return sum(end - start for start, end in ranges)


def cut(ranges: Ranges, skip: int, stop: int) -> Ranges:
    """Return the positions number `skip` up to `stop` among those in `ranges`."""
    kept, passed = [], 0
    for start, end in ranges:
        span = [start + max(skip - passed, 0), min(end, start + stop - passed)]
        kept += [span] if span[0] < span[1] else []
        passed += end - start
    return kept


def divide(lanes: list[Ranges], workers: int, batch_size: int) -> list[Ranges]:
    """Divide what is left into a lane for each worker, with at most one short batch among them.

    Lanes that are already like that stay as they are, so a resumed pass has the same batches.
    """
    if len(lanes) == workers and sum(size_of(lane) % batch_size > 0 for lane in lanes) < 2:
        return lanes
    left = sorted(itertools.chain(*lanes))
    batches = -(-size_of(left) // batch_size)
    bounds = [batches * worker // workers * batch_size for worker in range(workers + 1)]
    return [cut(left, start, end) for start, end in itertools.pairwise(bounds)]
