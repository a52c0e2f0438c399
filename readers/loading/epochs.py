"""Divides an epoch's positions among ranks and their workers, and says how far each has come.

The positions that are divided are the *pool*: the whole epoch, or what was left of it when the
number of ranks changed. Each rank's *share* is an equal stretch of the pool, and each worker's
*lane* is a stretch of the share. Lanes count from the start of the share, so ranks that are in
step have the same lanes, and one rank's state tells what every rank has left.
"""

from __future__ import annotations

import itertools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypedDict

import numpy as np

from readers.errors import DataprepError, UsageError
from readers.loading.order import EpochOrder, TaskCut, equal_windows, laps, quotas_by_weight
from readers.loading.records import ReaderRecords
from readers.wording import counted

Ranges = list[list[int]]

_WINDOW_UNITS = (256, 128, 64, 32, 16, 8, 1)


class SavedOrder(TypedDict):
    """How the sources are cut, as JSON. A resumed epoch keeps this, whatever the options are.

    Attributes:
        tasks: For each source, `TaskCut.tasks`, or None for a task in each block.
        window: For each source, `TaskCut.window`.
        bounds: The bounds of the windows, or None for equal windows.
    """

    tasks: list[int | list[int] | None]
    window: list[int]
    bounds: list[int] | None


@dataclass
class EpochProgress:
    """How far an epoch has come.

    Attributes:
        left: What is left of each worker's lane, starting with the worker whose turn is next.
        divided: Whether `left` holds just the lane of the worker that this process is.
    """

    epoch: int
    order: SavedOrder
    pool: Ranges
    world_size: int
    left: list[Ranges]
    divided: bool = False


class Epochs:
    """The epochs of some sources, as one rank sees them. The options are `TaskDataset`'s."""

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
        rank: int,
        world_size: int,
    ) -> None:
        if uneven not in ("pad", "drop", "keep"):
            raise UsageError(f"uneven must be 'pad', 'drop' or 'keep', got {uneven!r}.")
        counts = [source.count for source in sources]
        self._quotas = counts if weights is None else quotas_by_weight(counts, list(weights))
        if is_mix := len(sources) > 1:
            _check_classes(sources)
        self._sources, self._shuffle, self._seed = sources, shuffle, seed
        self._uneven, self.rank, self.world_size = uneven, rank, world_size
        cuts = [one.cut(shuffle or is_mix, records_per_task, shuffle_window) for one in sources]
        self._order = SavedOrder(
            tasks=[cut.tasks if isinstance(cut.tasks, int) else None for cut in cuts],
            window=[cut.window for cut in cuts],
            bounds=None,
        )
        self._records = sum(counts)
        self.share = len(self._share(self._records, rank, world_size))
        self.settings = {
            "data fingerprint": " ".join(source.reader.fingerprint() for source in sources),
            "shuffle": shuffle,
            "seed": seed if shuffle or is_mix else None,
            "uneven": uneven,
            "records from each source": self._quotas if is_mix else None,
        }
        self._announce_spare(self._records)

    def start(self, epoch: int) -> EpochProgress:
        """Return the progress of an epoch that has not begun."""
        return self._whole(epoch, self._order, [[0, self._records]])

    def adopt(self, saved: EpochProgress) -> EpochProgress:
        """Return saved progress for this number of ranks, dividing anew what all ranks had left."""
        if not any(saved.left):
            return EpochProgress(saved.epoch, self._order, [], self.world_size, [[]], saved.divided)
        saved.order = saved.order or self._order
        if saved.world_size == self.world_size:
            return saved
        left, size = sorted(itertools.chain(*saved.left)), size_of(saved.pool)
        shares = (self._share(size, rank, saved.world_size) for rank in range(saved.world_size))
        # Padding lies past the pool's end, so `cut` leaves it out.
        spans = (span for share in shares for span in _within(share, left))
        pool = [part for span in spans for part in cut(saved.pool, *span)]
        self._announce_spare(size_of(pool))
        return self._whole(saved.epoch, saved.order, pool, saved.divided)

    def windows(self, progress: EpochProgress, lane: Ranges) -> Iterator[np.ndarray]:
        """Return the numbers of the records in a lane of this rank, a window at a time."""
        return self._numbers(progress, self._in_pool(progress, lane))

    def count(self, progress: EpochProgress, lane: Ranges) -> int:
        """Count the records in a lane of this rank. A short share has one position to spare."""
        return size_of(self._in_pool(progress, lane))

    def spare(self, progress: EpochProgress, uneven: str) -> list[int]:
        """List the records that all ranks repeat ("pad") or leave out ("drop") in this epoch."""
        size = size_of(progress.pool)
        span = sorted([size, self._evened(size, self.world_size)])
        windows = self._numbers(progress, [span] if uneven == self._uneven else [])
        return [number for window in windows for number in window.tolist()]

    def _whole(
        self, epoch: int, order: SavedOrder, pool: Ranges, divided: bool = False
    ) -> EpochProgress:
        longest = -(-self._evened(size_of(pool), self.world_size) // self.world_size)
        return EpochProgress(epoch, order, pool, self.world_size, [[[0, longest]]], divided)

    def _evened(self, size: int, ranks: int) -> int:
        """Return the number of positions in a pool of `size` after padding or dropping."""
        return size + {"pad": -size % ranks, "drop": -(size % ranks), "keep": 0}[self._uneven]

    def _share(self, size: int, rank: int, ranks: int) -> range:
        size = self._evened(size, ranks)
        return range(size * rank // ranks, size * (rank + 1) // ranks)

    def _in_pool(self, progress: EpochProgress, lane: Ranges) -> Ranges:
        return _within(self._share(size_of(progress.pool), self.rank, self.world_size), lane)

    def _numbers(self, progress: EpochProgress, spans: Ranges) -> Iterator[np.ndarray]:
        """Return the records at ranges of the pool. Past its end, the pool starts again."""
        pool = progress.pool
        wrapped = (part for span in spans for _, *part in laps(span[0], span[1], size_of(pool)))
        return self._open(progress).at(span for part in wrapped for span in cut(pool, *part))

    def _open(self, progress: EpochProgress) -> EpochOrder:
        saved, cuts = progress.order, []
        for one, tasks, window in zip(self._sources, saved["tasks"], saved["window"], strict=True):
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

    def _announce_spare(self, size: int) -> None:
        if spare := abs(self._evened(size, self.world_size) - size):
            logging.getLogger("dataprep").warning(
                "%s can't be divided evenly among %d ranks, so an epoch %s %d. "
                "uneven='keep' gives each record exactly once, in shares that differ by one.",
                *(counted(size, "record"), self.world_size),
                *("repeats" if self._uneven == "pad" else "leaves out", spare),
            )


def _check_classes(sources: Sequence[ReaderRecords]) -> None:
    known = {tuple(names) for source in sources if (names := source.reader.metadata.class_names)}
    if len(known) > 1:
        raise DataprepError(
            "These sources number their classes differently, so one label would mean several "
            "things. Convert each with the same --classes."
        )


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
