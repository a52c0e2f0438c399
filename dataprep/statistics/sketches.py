"""Summaries of values that take bounded memory, and that can be merged with one another.

Each class summarizes one batch of values, and its `add` method merges another summary into it.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from readers.arrow.buffers import number_array, numbers_of

MAX_BINS = 48
MAX_POINTS = 2048
_WIDEST_COUNTED_RANGE = 1 << 16

Points = tuple[np.ndarray, np.ndarray]


@dataclass
class Quantiles:
    """Weighted points that stand for a set of numbers, from which quantiles can be read.

    The points are exact for up to `MAX_POINTS` distinct numbers. More are thinned to that many, at
    even steps in rank, which moves a rank by at most half a step. Only points of the same level are
    merged, into the next level, so a number is thinned once for each doubling of the data.

    Attributes:
        levels: For each level, its ascending values and their weights.
        error: The most by which the thinning may have moved a rank, as a number of values.
    """

    levels: dict[int, Points] = field(default_factory=dict)
    error: float = 0.0

    @classmethod
    def of(cls, values: np.ndarray, low: float, high: float) -> Quantiles:
        """Summarize finite `values`, of which `low` is the smallest and `high` the largest."""
        if low == high:
            points, counts = values[:1].copy(), np.array([len(values)])
        elif values.dtype == np.int64 and high - low < _WIDEST_COUNTED_RANGE:
            counts = np.bincount(values - low)
            points, counts = np.flatnonzero(counts) + low, counts[counts > 0]
        else:
            points, counts = np.unique(values, return_counts=True)
        quantiles = cls()
        quantiles._insert(0, (points, counts.astype(np.float64)))
        return quantiles

    def add(self, other: Quantiles) -> None:
        self.error += other.error
        for level, points in sorted(other.levels.items()):
            self._insert(level, points)

    def points(self) -> Points:
        """Return the ascending values of all the levels, and their weights."""
        return _merge_points(list(self.levels.values()))

    def _insert(self, level: int, points: Points) -> None:
        """Store `points` at `level`, merging them upwards for as long as the level is taken."""
        while level in self.levels:
            points = self._thin(_merge_points([self.levels.pop(level), points]))
            level += 1
        self.levels[level] = self._thin(points)

    def _thin(self, points: Points) -> Points:
        """Reduce `points` to at most `MAX_POINTS`, and add the loss of precision to `error`."""
        values, weights = points
        if len(values) <= MAX_POINTS:
            return points
        step = float(weights.sum()) / MAX_POINTS
        self.error += step / 2
        picked = values_at(values, weights, (np.arange(MAX_POINTS) + 0.5) / MAX_POINTS)
        values, counts = np.unique(picked, return_counts=True)
        return values, counts * step


def values_at(values: np.ndarray, weights: np.ndarray, shares: ArrayLike) -> np.ndarray:
    """Return the weighted quantile of the ascending `values` for each of `shares`.

    That is the smallest value with at least that share of the total weight at or below it.
    """
    ranks = weights.cumsum()
    # The slack keeps 0.07 * 100, which is a little over 7, from meaning the eighth value.
    return values[ranks.searchsorted(np.asarray(shares) * ranks[-1] * (1 - 1e-14))]


def _merge_points(parts: list[Points]) -> Points:
    values, weights = map(np.concatenate, zip(*parts, strict=True))
    values, places = np.unique(values, return_inverse=True)
    return values, np.bincount(places, weights)


@dataclass
class Numbers:
    """The range, mean, variance, quantiles and histogram of a set of numbers.

    Attributes:
        count: The number of finite values, which are all that the figures describe.
        low: The smallest value.
        high: The largest value.
        origin: What `mean` is counted from. It is 0 except for integers so large that rounding
            them, or their mean, would blur their spread.
        mean: The mean less `origin`, with its rounding error. `bounded_mean` is the one to show.
        squares: The sum of the squared distances from the mean.
        nan: The number of values that are NaN.
        infinite: The number of infinite values.
        scale: Bins are `2**scale` wide and start at multiples of that width. So a narrow bin always
            fits wholly into a wider one, and the counts stay exact as the range grows.
        bins: The count in each bin, beginning with the bin of `low`.
        quantiles: The points that quantiles are read from.
    """

    count: int = 0
    low: Any = None
    high: Any = None
    origin: int = 0
    mean: float = 0.0
    squares: float = 0.0
    nan: int = 0
    infinite: int = 0
    scale: int = 0
    bins: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    quantiles: Quantiles = field(default_factory=Quantiles)

    @classmethod
    def of(cls, values: np.ndarray) -> Numbers:
        numbers = cls()
        if values.dtype.kind == "f" and not (finite := np.isfinite(values)).all():
            numbers.nan = int(np.isnan(values).sum())
            numbers.infinite = int((~finite).sum()) - numbers.nan
            values = values[finite]
        if len(values):
            numbers.count = len(values)
            numbers._reset_bins(values.min().item(), values.max().item())
            numbers.quantiles = Quantiles.of(values, numbers.low, numbers.high)
            floats = values.astype(np.float64)
            numbers.bins = np.bincount(numbers._bin_indexes(floats), minlength=len(numbers.bins))
            if values.dtype.kind in "iu" and max(-numbers.low, numbers.high) > 2**40:
                numbers.origin = numbers.low
                above = values.astype(np.uint64) - np.uint64(numbers.low % 2**64)
                floats = above.astype(np.float64)
            # Dividing first keeps the sum of very large values finite.
            numbers.mean = float((floats / len(floats)).sum())
            with np.errstate(over="ignore"):
                numbers.squares = float(np.square(floats - numbers.mean).sum())
        return numbers

    def add(self, other: Numbers) -> None:
        self.nan += other.nan
        self.infinite += other.infinite
        if not other.count:
            return
        parts = [replace(part) for part in (self, other) if part.count]
        self._reset_bins(min(part.low for part in parts), max(part.high for part in parts))
        self.bins = sum((self.binned(part) for part in parts), self.bins)
        self.quantiles.add(other.quantiles)
        share = other.count / (self.count + other.count)
        self.origin = self.origin if self.count else other.origin
        mean = other.mean + (other.origin - self.origin)
        gap = mean - self.mean if self.count else 0.0
        self.squares += other.squares + gap * gap * self.count * share
        self.mean = self.mean * (1 - share) + mean * share
        self.count += other.count

    @property
    def bounded_mean(self) -> float:
        """The mean, clipped to the range in case rounding took it outside."""
        return float(min(max(self.origin + self.mean, self.low), self.high))

    @property
    def variance(self) -> float:
        return 0.0 if self.low == self.high else self.squares / self.count

    def binned(self, part: Numbers) -> np.ndarray:
        """Return the histogram of `part`, a subset of these numbers, in this summary's bins."""
        bins = np.zeros_like(self.bins)
        np.add.at(bins, self._bin_indexes(np.clip(part.edges()[:-1], part.low, None)), part.bins)
        return bins

    def edges(self) -> np.ndarray:
        """Return the boundaries of the bins, of which there is one more than there are bins."""
        with np.errstate(over="ignore"):
            return np.ldexp(
                self._bin_number(self.low) + np.arange(len(self.bins) + 1.0), self.scale
            )

    def _reset_bins(self, low: float, high: float) -> None:
        """Set the range, and cover it with at most `MAX_BINS` empty bins, as narrow as can be."""
        self.low, self.high = low, high
        # No finer than float64 can tell apart there, or than 1 for integers.
        finest = math.frexp(math.ulp(max(abs(low), abs(high))))[1] - 1
        self.scale = max(finest, 0) if isinstance(low, int) else finest
        if half := high / 2 - low / 2:
            self.scale = max(self.scale, math.frexp(half)[1] - MAX_BINS.bit_length())
        while self._bin_number(high) - self._bin_number(low) >= MAX_BINS:
            self.scale += 1
        self.bins = np.zeros(self._bin_number(high) - self._bin_number(low) + 1, np.int64)

    def _bin_number(self, value: float) -> int:
        """Return the number of the bin that holds `value`, where bin 0 starts at zero."""
        # A tiny negative value may scale to zero, yet belongs below it.
        return math.floor(math.ldexp(value, -self.scale)) or -(value < 0)

    def _bin_indexes(self, floats: np.ndarray) -> np.ndarray:
        """Return the index in `bins` for each of `floats`."""
        bins = np.floor(np.ldexp(floats, -self.scale))
        if self.low < 0:
            bins -= (bins == 0) & (floats < 0)
        bins -= self._bin_number(self.low)
        return bins.astype(np.int64).clip(0, len(self.bins) - 1)


class Frequencies:
    """The counts of the `capacity` most common values.

    While there are at most that many distinct values, `error` is 0 and the counts are exact. Beyond
    that, the rarest values are dropped, and any count may be too low by up to `error`.
    """

    def __init__(self, values: pa.Array, capacity: int) -> None:
        self.capacity, self.error = capacity, 0
        self.values, counts = values.value_counts().flatten()
        self.counts = numbers_of(counts, np.int64)
        self._drop_rarest()

    def add(self, other: Frequencies) -> None:
        coded = pa.concat_arrays([self.values, other.values]).dictionary_encode()
        counts = np.zeros(len(coded.dictionary), np.int64)
        np.add.at(counts, numbers_of(coded.indices, np.int32), np.append(self.counts, other.counts))
        self.values, self.counts = coded.dictionary, counts
        self.error += other.error
        self._drop_rarest()

    def commonest(self, count: int) -> tuple[pa.Array, list[int]]:
        """Return the `count` most common values, most common first, and their counts."""
        order = np.argsort(-self.counts, kind="stable")[:count]
        return self.values.take(number_array(order)), self.counts[order].tolist()

    def _drop_rarest(self) -> None:
        if len(self.counts) > self.capacity:
            order = np.argsort(-self.counts, kind="stable")
            self.error += int(self.counts[order[self.capacity]])
            kept = np.sort(order[: self.capacity])
            self.values, self.counts = self.values.take(number_array(kept)), self.counts[kept]
