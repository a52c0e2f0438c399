"""Measures how far one feature has moved from its baseline, by each check that applies to it.

In this module `old` is the baseline, `new` is the data that is checked, and `sizes` holds the
number of records that have the feature in each.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dataprep.statistics.plain import PlainValue, plain_values, time_text
from dataprep.statistics.scan import FeatureTotals
from dataprep.statistics.sketches import Frequencies, Numbers, values_at
from readers.arrow.buffers import number_array, numbers_of
from readers.wording import figure, first_few, share

# Integers with at most this many values in the baseline are taken for categories.
MOST_INTEGER_CATEGORIES = 100
_BINS = 20
_STANDARD_DEVIATIONS = 4
_RARELY = 1e-3
# However few the records, a change of this size isn't put down to chance.
_MOST_CHANCE = 0.45
_VALUES_NAMED = 5


class Measure(NamedTuple):
    """The size of one change in one feature, before any threshold is applied.

    Attributes:
        check: The check's name.
        value: The size of the change, from 0 to 1.
        chance: A value that two random samples of these sizes from one population would rarely
            exceed. Default thresholds are raised to it, so that small datasets don't fail on noise.
        text: What was found, in words.
    """

    check: str
    value: float
    chance: float
    text: str


class Categories(NamedTuple):
    """Every value that either dataset has, with its count in the baseline and in the data."""

    values: pa.Array
    baseline: np.ndarray
    data: np.ndarray

    @classmethod
    def of(cls, baseline: Frequencies, data: Frequencies) -> Categories:
        """Align the counts of both datasets. Values of different types are compared as text."""
        halves = [baseline.values, data.values]
        if halves[0].type != halves[1].type:
            halves = [half.cast(pa.large_string()).cast(pa.large_binary()) for half in halves]
        coded = pa.concat_arrays(halves).dictionary_encode()
        places = np.split(numbers_of(coded.indices, np.int32), [len(baseline.values)])
        counts = np.zeros((2, len(coded.dictionary)), np.int64)
        counts[0, places[0]], counts[1, places[1]] = baseline.counts, data.counts
        return cls(coded.dictionary, *counts)

    def plain_at(self, places: np.ndarray) -> list[PlainValue]:
        """Return the values at the indexes `places`, as Python objects that JSON can hold."""
        return plain_values(self.values.take(number_array(places)))


def presence(old: int, old_records: int, new: int, new_records: int) -> Iterator[Measure]:
    """Yield the change in the share of records with a feature. `old` and `new` count those."""
    text = f"in {share(new, new_records)} of records, and {share(old, old_records)} in the baseline"
    change = abs(new / new_records - old / old_records)
    if old == 0 < new or new == 0 < old:
        sizes = (old_records, new_records) if new else (new_records, old_records)
        yield Measure("schema", change, _unseen_by_chance(*sizes), text)
    elif old == old_records and new < new_records:
        yield Measure("missing", change, _unseen_by_chance(old_records, new_records), text)
    else:
        yield Measure("presence", change, _share_by_chance(old_records, new_records), text)


def measures(
    old: FeatureTotals, new: FeatureTotals, kind: pa.DataType, is_label: bool
) -> Iterator[Measure]:
    """Yield the measures of a feature that both datasets have. `kind` is the type of one value."""
    sizes = (old.lengths.count, new.lengths.count)
    if len({old.lengths.low, old.lengths.high, new.lengths.low, new.lengths.high}) > 1:
        yield _measure_divergence("length", old.lengths, new.lengths, sizes, "the mean length")
    if old.sizes.count and new.sizes.count and 2 * old.long_values > old.sizes.count:
        yield _measure_divergence("size", old.sizes, new.sizes, sizes, "the mean size in bytes")
    if not (old.values and new.values):
        return
    yield from _measure_unusable_values(old, new, sizes)
    categorical = _is_categorical(old, kind, is_label)
    if categorical and old.frequencies and new.frequencies:
        yield from _measure_categories(old, new, old.frequencies, new.frequencies, sizes)
    if old.numbers.count and new.numbers.count:
        yield _measure_divergence(
            "jensen_shannon", old.numbers, new.numbers, sizes, "the mean", kind
        )
        if not categorical:
            yield from _measure_range(old.numbers, new.numbers, sizes, kind)


def _is_categorical(feature: FeatureTotals, kind: pa.DataType, is_label: bool) -> bool:
    """Return True for text, bytes, booleans, integer labels, and integers with few values."""
    if feature.frequencies is None or feature.sizes.count:
        return feature.frequencies is not None
    few = len(feature.frequencies.counts) <= MOST_INTEGER_CATEGORIES
    return (pa.types.is_integer(kind) or pa.types.is_boolean(kind)) and (few or is_label)


def _measure_unusable_values(
    old: FeatureTotals, new: FeatureTotals, sizes: tuple[int, int]
) -> Iterator[Measure]:
    """Yield the change in the share of values that are NaN, infinite or null, if any are."""
    before, now = (f.null_items + f.numbers.nan + f.numbers.infinite for f in (old, new))
    if before or now:
        yield Measure(
            "presence" if before else "missing",
            abs(now / new.values - before / old.values),
            (_share_by_chance if before else _unseen_by_chance)(*sizes),
            f"{share(now, new.values)} of values are NaN, infinite or null items, "
            f"and {share(before, old.values)} in the baseline",
        )


def _measure_categories(
    old: FeatureTotals,
    new: FeatureTotals,
    before: Frequencies,
    now: Frequencies,
    sizes: tuple[int, int],
) -> Iterator[Measure]:
    """Yield the largest change in one value's share, and the share of values that are new."""
    both = Categories.of(before, now)
    if not len(both.values):
        return
    gaps = np.abs(both.data / new.values - both.baseline / old.values)
    at = int(gaps.argmax())
    (value,) = both.plain_at(np.array([at]))
    # An estimated count may be too low by its error, so a gap of that size shows no change.
    doubt = max(before.error / old.values, now.error / new.values)
    yield Measure(
        "l_infinity",
        max(float(gaps[at]) - doubt, 0.0),
        _share_by_chance(*sizes),
        f"{value!r} is {share(int(both.data[at]), new.values)} of values, "
        f"and {share(int(both.baseline[at]), old.values)} in the baseline",
    )
    unseen = np.flatnonzero(both.baseline == 0)
    if before.error or not len(unseen):
        return
    count = int(both.data[unseen].sum())
    commonest = unseen[np.argsort(-both.data[unseen], kind="stable")[:_VALUES_NAMED]]
    names = first_few(
        [repr(value) for value in both.plain_at(commonest)], len(unseen), _VALUES_NAMED
    )
    # Good and Turing: values are new about as often as the baseline's occur only once.
    once = int((before.counts == 1).sum()) / old.values
    spread = _STANDARD_DEVIATIONS * math.sqrt(2 * once * _variance_factor(*sizes))
    yield Measure(
        "new_values",
        count / new.values,
        1.5 * once + spread + _unseen_by_chance(*sizes),
        f"{share(count, new.values)} of values are not in the baseline: {names}",
    )


def _measure_range(
    old: Numbers, new: Numbers, sizes: tuple[int, int], kind: pa.DataType
) -> Iterator[Measure]:
    """Yield the share of the values that lie outside the baseline's range, if any do."""
    if old.low <= new.low and new.high <= old.high:
        return
    points, weights = new.quantiles.points()
    outside = float(weights[(points < old.low) | (points > old.high)].sum())
    # The share is an estimate, so take its lower bound. The range itself is exact.
    least = max(outside - 2 * new.quantiles.error, 1)
    ends = [_number_text(end, kind) for end in (new.low, new.high, old.low, old.high)]
    yield Measure(
        "range",
        least / new.count,
        2 * _unseen_by_chance(*sizes),
        f"{share(round(max(outside, 1)), new.count)} of values lie outside the baseline's range: "
        "{} to {}, where it has {} to {}".format(*ends),
    )


def _measure_divergence(
    check: str,
    old: Numbers,
    new: Numbers,
    sizes: tuple[int, int],
    figure_name: str,
    kind: pa.DataType | None = None,
) -> Measure:
    """Measure the Jensen-Shannon divergence, in bits, between two sets of numbers.

    The bins are set at the quantiles of both datasets, because bins of equal width would put nearly
    all of a long-tailed feature in the first. `figure_name` is what the measure's text calls the
    mean.
    """
    halves = [old.quantiles.points(), new.quantiles.points()]
    edges = np.unique(np.concatenate([points for points, _ in halves]))
    if len(edges) > _BINS:
        shares = np.arange(1, _BINS // 2 + 1) / (_BINS // 2)
        edges = np.unique(np.concatenate([values_at(*half, shares) for half in halves]))
    p, q = (
        np.bincount(edges.searchsorted(points), weights, len(edges) + 1) / weights.sum()
        for points, weights in halves
    )
    bits = sum(float(one[one > 0] @ np.log2(2 * one[one > 0] / (p + q)[one > 0])) for one in (p, q))
    # Between samples of one population, the divergence is a multiple of a chi-squared variable.
    freedom = len(edges) - 1
    chi_squared = freedom + _STANDARD_DEVIATIONS * (math.sqrt(2 * freedom) + 2)
    chance = chi_squared * _variance_factor(*sizes) / (8 * math.log(2))
    now, before = (_number_text(numbers.bounded_mean, kind) for numbers in (new, old))
    text = f"{figure_name} is {now}, and {before} in the baseline"
    return Measure(check, min(max(bits / 2, 0.0), 1.0), min(chance, _MOST_CHANCE), text)


def _number_text(number: float, kind: pa.DataType | None) -> str:
    is_time = kind is not None and pa.types.is_temporal(kind)
    return time_text(round(number), kind) if is_time else figure(number)


def _variance_factor(old: int, new: int) -> float:
    """Return the variance of the difference of two samples' means, if one value's variance is 1."""
    return 1 / old + 1 / new


def _share_by_chance(old: int, new: int) -> float:
    """Return a difference in a share that samples of `old` and `new` records rarely exceed."""
    return min(_STANDARD_DEVIATIONS * math.sqrt(_variance_factor(old, new) / 4), _MOST_CHANCE)


def _unseen_by_chance(without: int, within: int) -> float:
    """Return the share of one sample that may, by chance, have a trait that the other lacks.

    The sample with the trait has `within` records, and the other has `without`.
    """
    count = math.log(_RARELY) / math.log(within / (without + within))
    return min(count / within, _MOST_CHANCE)
