"""Summaries of values that take bounded memory, and add up to the summary of all the values."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from readers.arrow.buffers import number_array, numbers_of

MAX_BINS = 48


@dataclass
class Numbers:
    """Range, mean, spread and histogram of the finite values, and counts of the others.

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
        parts = [part for part in (self, other) if part.count]
        histograms = [(np.clip(p.edges()[:-1], p.low, None), p.bins) for p in parts]
        self._span(min(part.low for part in parts), max(part.high for part in parts))
        for starts, counts in histograms:
            np.add.at(self.bins, self._bins_of(starts), counts)
        share = other.count / (self.count + other.count)
        gap = other.mean - self.mean if self.count else 0.0
        self.squares += other.squares + gap * gap * self.count * share
        self.mean = self.mean * (1 - share) + other.mean * share
        self.count += other.count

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
