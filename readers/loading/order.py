"""The one order of an epoch, for the loaders, the trainer and the Estimator.

The record at each position depends only on the seed, the epoch and how the source is cut. Ranks
and workers only choose which positions they serve.

1. A source is cut into *tasks*: runs of records that are cheap to read together.
2. The tasks are divided into equal *strata*, each a stretch of the source, and the strata take
   turns to give one of their tasks at random. Any series of tasks is therefore spread over the
   whole source, which mixes sorted data better than tasks that are drawn independently.
3. That sequence is cut into equal *windows* that fit in memory, and each window is shuffled.

Saved states and checkpoints hold positions, so changing this order takes a migration.
"""

from __future__ import annotations

import itertools
import math
import numbers
import threading
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from readers.arrow.buffers import offsets_from
from readers.errors import UsageError

_FEWEST_STRATA = 128
# A stratum gives this many adjacent tasks before it jumps, so that one request to an object store
# brings its part of several windows.
ADJACENT_TASKS = 4

_this_thread = threading.local()


class TaskCut(NamedTuple):
    """How a source is cut for shuffling.

    Attributes:
        records: The number of records in the source.
        tasks: The number of records in each task, or an array of each task's first record.
        window: The most records that may be in memory together.
    """

    records: int
    tasks: int | np.ndarray
    window: int


class EpochOrder:
    """The order of one epoch of a source, or of a weighted mix of sources.

    A mix numbers the records through its sources end to end. Each source is an endless series of
    passes, which an epoch takes up where the epoch before stopped.

    Args:
        cuts: How each source is cut.
        bounds: The first position of each window, and then the end of the last. Positions past
            the epoch's records start again from its first task.
        seed, epoch: Choose the order.
        shuffle: If False, each source's records keep their order.
        quotas: How many records each source of a mix gives in an epoch.
    """

    def __init__(
        self,
        cuts: Sequence[TaskCut],
        bounds: np.ndarray,
        *,
        seed: int,
        epoch: int,
        shuffle: bool = True,
        quotas: Sequence[int] | None = None,
    ) -> None:
        self._cuts, self._bounds = cuts, bounds
        self._shuffle, self._seed, self._epoch = shuffle, seed, epoch
        self._quotas = quotas or [cut.records for cut in cuts]
        self._bases = [0, *itertools.accumulate(cut.records for cut in cuts)]
        # For each source, the number and the tasks of the pass that it was last in.
        self._passes: dict[int, tuple[int, _SourcePass]] = {}
        self.windows = len(bounds) - 1

    def window(self, index: int) -> np.ndarray:
        """Return the numbers of one window's records, in the order in which they are served."""
        start, end = self._bounds[index : index + 2].tolist()
        numbers = self._unshuffled(start, end)
        if not self._shuffle and len(self._cuts) == 1:
            return numbers
        order = permutation(len(numbers), self._seed, self._epoch, start)
        if self._shuffle:
            return numbers[order]
        # Chance picks only the source. Each source's records keep their order.
        sources = np.searchsorted(self._bases, numbers, "right")
        mixed = np.empty_like(numbers)
        mixed[sources[order].argsort(kind="stable")] = numbers[sources.argsort(kind="stable")]
        return mixed

    def at(self, ranges: Iterable[Sequence[int]]) -> Iterator[np.ndarray]:
        """Yield the numbers of the records at these ranges of positions, a window at a time."""
        for index, parts in parts_by_stretch(self._bounds, ranges):
            window = self.window(index)
            yield np.concatenate([window[part] for part in parts])

    def _unshuffled(self, start: int, end: int) -> np.ndarray:
        """Return the records of the window from `start` to `end`, task after task."""
        parts = [np.empty(0, np.int64)]
        for _, first, last in laps(start, end, sum(self._quotas)):
            draws = zip(self._drawn(first), self._drawn(last), strict=True)
            parts += [self._draw(source, *span) for source, span in enumerate(draws)]
        return np.concatenate(parts)

    def _drawn(self, positions: int) -> list[int]:
        """Count how many of the epoch's first `positions` each source fills."""
        drawn, total = [], sum(self._quotas)
        for quota in self._quotas:
            drawn.append(positions * quota // total if quota else 0)
            positions, total = positions - drawn[-1], total - quota
        return drawn

    def _draw(self, source: int, start: int, end: int) -> np.ndarray:
        """Return a range of the records that one source gives in this epoch."""
        cut, before = self._cuts[source], self._epoch * self._quotas[source]
        parts = [np.empty(0, np.int64)]
        for lap, first, last in laps(before + start, before + end, cut.records):
            if self._passes.get(source, (None,))[0] != lap:
                seeds = (self._seed, lap, *([source] if len(self._cuts) > 1 else []))
                self._passes[source] = lap, _SourcePass(cut, seeds if self._shuffle else None)
            parts.append(self._passes[source][1].numbers(first, last))
        return np.concatenate(parts) + self._bases[source]


class _SourcePass:
    """All of one source's records, task after task. Without `seeds` they are in order."""

    def __init__(self, cut: TaskCut, seeds: tuple[int, ...] | None) -> None:
        records, tasks, window = cut
        if seeds is None:
            self._firsts, self._positions = np.zeros(1, np.int64), np.array([0, records])
            return
        firsts = tasks if isinstance(tasks, np.ndarray) else np.arange(0, records, tasks)
        strata = max(-(-len(firsts) * window // records), _FEWEST_STRATA)
        order = _stratified(len(firsts), strata, seeds)
        self._firsts = firsts[order]
        self._positions = offsets_from(np.diff(firsts, append=records)[order])

    def numbers(self, start: int, end: int) -> np.ndarray:
        first = int(self._positions.searchsorted(start, "right")) - 1
        last = int(self._positions.searchsorted(end))
        bounds = self._positions[first : last + 1]
        shifts = self._firsts[first:last] - bounds[:-1]
        return np.arange(start, end) + shifts.repeat(np.diff(bounds.clip(start, end)))


def _stratified(count: int, strata: int, seeds: tuple[int, ...]) -> np.ndarray:
    """Order `count` tasks at random, so that any `strata` in a row come one from each stratum."""
    if strata >= count:
        return permutation(count, *seeds)
    random = _random_stream(seeds)
    bounds = np.arange(strata + 1) * count // strata
    turns = random.permutation(strata)
    # A row for each stratum. The last cell of a shorter stratum is a filler, and stays last.
    tasks = bounds[turns, None] + np.arange(-(-count // strata))
    is_task = tasks < bounds[turns + 1, None]
    keys = random.permutation(count // ADJACENT_TASKS + 1)[tasks // ADJACENT_TASKS] * (count + 1)
    keys += random.permutation(count + 1)[tasks]
    keys[~is_task] = np.iinfo(np.int64).max
    return np.take_along_axis(tasks, keys.argsort(axis=1), axis=1).T[is_task.T]


def permutation(count: int, *seeds: int) -> np.ndarray:
    """Return a permutation that depends only on the arguments, in every release."""
    return _random_stream(seeds).permutation(count)


def _random_stream(seeds: tuple[int, ...]) -> np.random.RandomState:
    """Seed this thread's generator, which takes a twentieth of the time of making a new one."""
    if not hasattr(_this_thread, "random"):
        # Saved positions rely on the stream, and numpy freezes that of RandomState alone.
        _this_thread.random = np.random.RandomState()
    _this_thread.random.seed([part for seed in seeds for part in divmod(seed % 2**64, 2**32)])
    return _this_thread.random


def equal_windows(records: int, count: int, unit: int = 1) -> np.ndarray:
    """Return the bounds of `count` windows, which are multiples of `unit` but for the last.

    Their sizes differ by about one `unit`, so that no small window is left at the end. There are
    fewer windows if the records don't fill `count` units.
    """
    units = -(-records // unit)
    count = min(count, units)
    return (np.arange(count + 1) * units // max(count, 1) * unit).clip(max=records)


def parts_by_stretch(
    bounds: np.ndarray, ranges: Iterable[Sequence[int]]
) -> Iterator[tuple[int, list[slice]]]:
    """Yield the index of each stretch between `bounds` that `ranges` touch, with its slices."""
    parts = (
        (index, slice(max(start - bounds[index], 0), end - bounds[index]))
        for start, end in ranges
        if start < end
        for index in range(bounds.searchsorted(start, "right") - 1, bounds.searchsorted(end))
    )
    for index, group in itertools.groupby(parts, lambda part: part[0]):
        yield index, [part for _, part in group]


def laps(start: int, end: int, size: int) -> list[tuple[int, int, int]]:
    """Cut a range of an endless repetition of `size` positions into (lap, start, end) triples."""
    touched = range(start // size, -(-end // size)) if size and start < end else ()
    return [(lap, max(start - lap * size, 0), min(end - lap * size, size)) for lap in touched]


def quotas_by_weight(counts: Sequence[int], weights: Sequence[float]) -> list[int]:
    """Divide an epoch, which has as many records as all the sources, among them by weight."""
    if (
        len(weights) != len(counts)
        or not all(isinstance(w, numbers.Real) and 0 <= float(w) < math.inf for w in weights)
        or not any(weights)
    ):
        raise UsageError(
            f"weights must be {len(counts)} numbers, one for each source, with none below 0 and "
            f"some above; got {list(weights)}."
        )
    exact = [Fraction(float(weight)) for weight in weights]
    bounds = [round(sum(counts) * part / sum(exact)) for part in itertools.accumulate(exact)]
    quotas = [end - start for start, end in itertools.pairwise([0, *bounds])]
    for place, (count, weight, quota) in enumerate(zip(counts, weights, quotas, strict=True)):
        if weight and not (count and quota):
            problem = "would give no record in an epoch" if count else "has no records"
            raise UsageError(
                f"Source {place} has the weight {weight}, but {problem}. Change its weight."
            )
    return quotas
