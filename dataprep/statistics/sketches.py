"""Summaries of values that take bounded memory, and add up to the summary of all the values."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from readers.arrow.buffers import number_array, numbers_of

MAX_BINS = 48
MAX_POINTS = 2048
_WIDEST_COUNTED_RANGE = 1 << 16

Points = tuple[np.ndarray, np.ndarray]


@dataclass
class Quantiles:
    """Ascending points whose weights stand for the numbers: exact for up to `MAX_POINTS` distinct.

    More are thinned to that many, at even steps in rank, which moves a rank by at most half a step.
    Only summaries of one level are merged, into the next level, so a number is thinned once for
    each doubling of the data. `error` bounds the sum of those moves.
    """

    levels: dict[int, Points] = field(default_factory=dict)
    error: float = 0.0

    @classmethod
    def of(cls, values: np.ndarray, low: Any, high: Any) -> Quantiles:
        if low == high:
            points, counts = values[:1].copy(), np.array([len(values)])
        elif values.dtype == np.int64 and high - low < _WIDEST_COUNTED_RANGE:
            counts = np.bincount(values - low)
            points, counts = np.flatnonzero(counts) + low, counts[counts > 0]
        else:
            points, counts = np.unique(values, return_counts=True)
        quantiles = cls()
        quantiles._put(0, (points, counts.astype(np.float64)))
        return quantiles

    def add(self, other: Quantiles) -> None:
        self.error += other.error
        for level, points in sorted(other.levels.items()):
            self._put(level, points)

    def points(self) -> Points:
        return _merged(list(self.levels.values()))

    def _put(self, level: int, points: Points) -> None:
        while level in self.levels:
            points = self._thinned(_merged([self.levels.pop(level), points]))
            level += 1
        self.levels[level] = self._thinned(points)

    def _thinned(self, points: Points) -> Points:
        values, weights = points
        if len(values) <= MAX_POINTS:
            return points
        step = float(weights.sum()) / MAX_POINTS
        self.error += step / 2
        picked = values_at(values, weights, (np.arange(MAX_POINTS) + 0.5) / MAX_POINTS)
        values, counts = np.unique(picked, return_counts=True)
        return values, counts * step


def values_at(values: np.ndarray, weights: np.ndarray, shares: Any) -> np.ndarray:
    """For each share, the least of the ascending values that has so much weight at or below it."""
    ranks = weights.cumsum()
    # The slack keeps 0.07 * 100, which is a little over 7, from meaning the eighth value.
    return values[ranks.searchsorted(np.asarray(shares) * ranks[-1] * (1 - 1e-14))]


def _merged(parts: list[Points]) -> Points:
    values, weights = map(np.concatenate, zip(*parts, strict=True))
    values, places = np.unique(values, return_inverse=True)
    return values, np.bincount(places, weights)


@dataclass
class Numbers:
    """Range, mean, spread, quantiles and histogram of the finite values, and counts of the others.

    Bins are 2**`scale` wide and start at multiples of that, so narrow bins always fit wholly into
    wider ones, and the counts stay exact as the range grows.
    """

    count: int = 0
    low: Any = None
    high: Any = None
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
            numbers._span(values.min().item(), values.max().item())
            numbers.quantiles = Quantiles.of(values, numbers.low, numbers.high)
            floats = values.astype(np.float64)
            numbers.bins = np.bincount(numbers._bins_of(floats), minlength=len(numbers.bins))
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
        self._span(min(part.low for part in parts), max(part.high for part in parts))
        self.bins = sum((self.binned(part) for part in parts), self.bins)
        self.quantiles.add(other.quantiles)
        share = other.count / (self.count + other.count)
        gap = other.mean - self.mean if self.count else 0.0
        self.squares += other.squares + gap * gap * self.count * share
        self.mean = self.mean * (1 - share) + other.mean * share
        self.count += other.count

    @property
    def bounded_mean(self) -> float:
        """The mean, which rounding can't take outside the range."""
        return float(min(max(self.mean, self.low), self.high))

    @property
    def variance(self) -> float:
        return 0.0 if self.low == self.high else self.squares / self.count

    def binned(self, part: Numbers) -> np.ndarray:
        """The histogram of some of these numbers, in the bins of all of them."""
        bins = np.zeros_like(self.bins)
        np.add.at(bins, self._bins_of(np.clip(part.edges()[:-1], part.low, None)), part.bins)
        return bins

    def edges(self) -> np.ndarray:
        with np.errstate(over="ignore"):
            return np.ldexp(self._bin(self.low) + np.arange(len(self.bins) + 1.0), self.scale)

    def _span(self, low: Any, high: Any) -> None:
        self.low, self.high = low, high
        # No finer than float64 can tell apart there, or than 1 for integers.
        finest = math.frexp(math.ulp(max(abs(low), abs(high))))[1] - 1
        self.scale = max(finest, 0) if isinstance(low, int) else finest
        if half := high / 2 - low / 2:
            self.scale = max(self.scale, math.frexp(half)[1] - MAX_BINS.bit_length())
        while self._bin(high) - self._bin(low) >= MAX_BINS:
            self.scale += 1
        self.bins = np.zeros(self._bin(high) - self._bin(low) + 1, np.int64)

    def _bin(self, value: float) -> int:
        # A tiny negative value may scale to zero, yet belongs below it.
        return math.floor(math.ldexp(value, -self.scale)) or -(value < 0)

    def _bins_of(self, floats: np.ndarray) -> np.ndarray:
        bins = np.floor(np.ldexp(floats, -self.scale))
        if self.low < 0:
            bins -= (bins == 0) & (floats < 0)
        bins -= self._bin(self.low)
        return bins.astype(np.int64).clip(0, len(self.bins) - 1)


class Frequencies:
    """How often each value occurs, for the `capacity` commonest.

    While there are no more distinct values than that, `error` is 0 and the counts are exact. Beyond
    it the rarest are dropped as values come in, and any count may be short by up to `error`.
    """

    def __init__(self, values: pa.Array, capacity: int) -> None:
        self.capacity, self.error = capacity, 0
        self.values, counts = values.value_counts().flatten()
        self.counts = numbers_of(counts, np.int64)
        self._trim()

    def add(self, other: Frequencies) -> None:
        coded = pa.concat_arrays([self.values, other.values]).dictionary_encode()
        counts = np.zeros(len(coded.dictionary), np.int64)
        np.add.at(counts, numbers_of(coded.indices, np.int32), np.append(self.counts, other.counts))
        self.values, self.counts = coded.dictionary, counts
        self.error += other.error
        self._trim()

    def commonest(self, count: int) -> tuple[pa.Array, list[int]]:
        order = np.argsort(-self.counts, kind="stable")[:count]
        return self.values.take(number_array(order)), self.counts[order].tolist()

    def _trim(self) -> None:
        if len(self.counts) > self.capacity:
            order = np.argsort(-self.counts, kind="stable")
            self.error += int(self.counts[order[self.capacity]])
            kept = np.sort(order[: self.capacity])
            self.values, self.counts = self.values.take(number_array(kept)), self.counts[kept]
