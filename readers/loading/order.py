"""Which record stands at each position of an epoch. It depends only on the seed and the epoch.

One source's tasks come in random order, end to end. A mix draws from several such streams. Shares
for ranks and workers are ranges of positions, and the last step shuffles within windows of those.
"""

from __future__ import annotations

import itertools
import math
import numbers
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from readers.arrow.buffers import offsets_from
from readers.errors import UsageError
from readers.loading.positions import permutation

RECORDS_PER_TASK = 64
WINDOW_RECORDS = 2048


class Tasks(NamedTuple):
    """How a source's records are cut into tasks, and how many of them a window holds.

    cuts: the number of records in a task or, for tasks of whole blocks, each one's first record.
    """

    records: int
    cuts: int | np.ndarray
    window: int

    @property
    def of_blocks(self) -> bool:
        return isinstance(self.cuts, np.ndarray)


class _Pass:
    """All of one source's records, task after task. Without `seeds` they are in order."""

    def __init__(self, tasks: Tasks, seeds: tuple[int, ...] | None) -> None:
        if seeds is None:
            self._firsts, self._positions = np.zeros(1, np.int64), np.array([0, tasks.records])
            return
        cuts = tasks.cuts
        firsts = cuts if isinstance(cuts, np.ndarray) else np.arange(0, tasks.records, cuts)
        order = permutation(len(firsts), *seeds)
        self._firsts = firsts[order]
        self._positions = offsets_from(np.diff(firsts, append=tasks.records)[order])

    def numbers(self, start: int, end: int) -> np.ndarray:
        first = int(self._positions.searchsorted(start, "right")) - 1
        last = int(self._positions.searchsorted(end))
        bounds = self._positions[first : last + 1]
        shifts = self._firsts[first:last] - bounds[:-1]
        return np.arange(start, end) + shifts.repeat(np.diff(bounds.clip(start, end)))


class Order:
    """An epoch of one source, or of a weighted mix. It has as many positions as they have records.

    A mix numbers records through its sources end to end. Each source is an endless series of
    passes, which an epoch takes up where the one before stopped. So no record comes again before
    all the others of its source have come.
    """

    def __init__(
        self, sources: Sequence[Tasks], quotas: Sequence[int], shuffle: bool, seed: int, epoch: int
    ) -> None:
        self._sources, self._quotas = sources, quotas
        self._shuffle, self._seed, self._epoch = shuffle, seed, epoch
        self._count = sum(quotas)
        self._bases = [0, *itertools.accumulate(tasks.records for tasks in sources)]
        self._passes: dict[int, tuple[int, _Pass]] = {}
        # No source then has more than its own window in memory.
        self.window = min(
            (t.window * self._count // n for t, n in zip(sources, quotas, strict=True) if n),
            default=1,
        )

    def numbers(self, start: int, end: int) -> np.ndarray:
        """The records at some positions. Those past the epoch's end start again from the first."""
        parts = [np.empty(0, np.int64)]
        for _, first, last in _laps(start, end, self._count):
            draws = zip(self._drawn(first), self._drawn(last), strict=True)
            parts += [self._draw(source, *span) for source, span in enumerate(draws)]
        return np.concatenate(parts)

    def mixed(self, start: int, end: int) -> np.ndarray:
        """The same, in the order in which a window of just these positions serves them."""
        numbers = self.numbers(start, end)
        if not self._shuffle and len(self._sources) == 1:
            return numbers
        order = permutation(len(numbers), self._seed, self._epoch, start)
        if self._shuffle:
            return numbers[order]
        # Chance picks only the source. Each one's records keep their order.
        sources = self.source_of(numbers)
        mixed = np.empty_like(numbers)
        mixed[sources[order].argsort(kind="stable")] = numbers[sources.argsort(kind="stable")]
        return mixed

    def source_of(self, numbers: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._bases, numbers, "right") - 1

    def _drawn(self, positions: int) -> list[int]:
        """How many of the epoch's first `positions` each source fills."""
        drawn, total = [], self._count
        for quota in self._quotas:
            drawn.append(positions * quota // total if quota else 0)
            positions, total = positions - drawn[-1], total - quota
        return drawn

    def _draw(self, source: int, start: int, end: int) -> np.ndarray:
        tasks, before = self._sources[source], self._epoch * self._quotas[source]
        parts = [np.empty(0, np.int64)]
        for lap, first, last in _laps(before + start, before + end, tasks.records):
            if self._passes.get(source, (None,))[0] != lap:
                seeds = (self._seed, lap, *([source] if len(self._sources) > 1 else []))
                self._passes[source] = lap, _Pass(tasks, seeds if self._shuffle else None)
            parts.append(self._passes[source][1].numbers(first, last))
        return np.concatenate(parts) + self._bases[source]


def _laps(start: int, end: int, size: int) -> list[tuple[int, int, int]]:
    """A range of an endless repetition of `size` positions: each lap's number, and its part."""
    laps = range(start // size, -(-end // size)) if size and start < end else ()
    return [(lap, max(start - lap * size, 0), min(end - lap * size, size)) for lap in laps]


def quotas_by_weight(counts: Sequence[int], weights: Sequence[float]) -> list[int]:
    """How many of an epoch's records each source gives. They add up to all the sources' records."""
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
