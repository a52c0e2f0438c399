"""How far one feature has moved from its baseline, by each check that applies to it.

Each measure lies between 0 and 1. With it goes `chance`: a value that two random samples of these
sizes, from one population, would rarely exceed. That keeps small datasets from failing on noise.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dataprep.statistics.plain import plain_values, time_text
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
    check: str
    value: float
    chance: float
    text: str


class Categories(NamedTuple):
    """Every value that either dataset has, and its count in each."""

    values: pa.Array
    baseline: np.ndarray
    data: np.ndarray

    @classmethod
    def of(cls, baseline: Frequencies, data: Frequencies) -> Categories:
        halves = [baseline.values, data.values]
        if halves[0].type != halves[1].type:
            halves = [half.cast(pa.large_string()).cast(pa.large_binary()) for half in halves]
        coded = pa.concat_arrays(halves).dictionary_encode()
        places = np.split(numbers_of(coded.indices, np.int32), [len(baseline.values)])
        counts = np.zeros((2, len(coded.dictionary)), np.int64)
        counts[0, places[0]], counts[1, places[1]] = baseline.counts, data.counts
        return cls(coded.dictionary, *counts)

    def named(self, places: np.ndarray) -> list[object]:
        return plain_values(self.values.take(number_array(places)))


def presence(old: int, old_records: int, new: int, new_records: int) -> Iterator[Measure]:
    """Compare the numbers of records that have a feature."""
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
    """Compare the values of a feature that both datasets have. `kind` is one value's type."""
    sizes = (old.lengths.count, new.lengths.count)
    if len({old.lengths.low, old.lengths.high, new.lengths.low, new.lengths.high}) > 1:
        yield _divergence("length", old.lengths, new.lengths, sizes, "the mean length")
    if old.sizes.count and new.sizes.count and 2 * old.long_values > old.sizes.count:
        yield _divergence("size", old.sizes, new.sizes, sizes, "the mean size in bytes")
    if not (old.values and new.values):
        return
    yield from _unusable_values(old, new, sizes)
    categorical = is_categorical(old, kind, is_label)
    if categorical and old.frequencies and new.frequencies:
        yield from _categories(old, new, old.frequencies, new.frequencies, sizes)
    if old.numbers.count and new.numbers.count:
        yield _divergence("jensen_shannon", old.numbers, new.numbers, sizes, "the mean", kind)
        if not categorical:
            yield from _range(old.numbers, new.numbers, sizes, kind)


def is_categorical(feature: FeatureTotals, kind: pa.DataType, is_label: bool) -> bool:
    if feature.frequencies is None or feature.sizes.count:
        return feature.frequencies is not None
    few = len(feature.frequencies.counts) <= MOST_INTEGER_CATEGORIES
    return (pa.types.is_integer(kind) or pa.types.is_boolean(kind)) and (few or is_label)


def _unusable_values(
    old: FeatureTotals, new: FeatureTotals, sizes: tuple[int, int]
) -> Iterator[Measure]:
    before, now = (f.null_items + f.numbers.nan + f.numbers.infinite for f in (old, new))
    if before or now:
        yield Measure(
            "presence" if before else "missing",
            abs(now / new.values - before / old.values),
            (_share_by_chance if before else _unseen_by_chance)(*sizes),
            f"{share(now, new.values)} of values are NaN, infinite or null items, "
            f"and {share(before, old.values)} in the baseline",
        )


def _categories(
    old: FeatureTotals,
    new: FeatureTotals,
    before: Frequencies,
    now: Frequencies,
    sizes: tuple[int, int],
) -> Iterator[Measure]:
    both = Categories.of(before, now)
    if not len(both.values):
        return
    gaps = np.abs(both.data / new.values - both.baseline / old.values)
    at = int(gaps.argmax())
    # Counts that are estimates may each be short, which is no change.
    doubt = max(before.error / old.values, now.error / new.values)
    yield Measure(
        "l_infinity",
        max(float(gaps[at]) - doubt, 0.0),
        _share_by_chance(*sizes),
        f"{both.named(np.array([at]))[0]!r} is {share(int(both.data[at]), new.values)} of values, "
        f"and {share(int(both.baseline[at]), old.values)} in the baseline",
    )
    unseen = np.flatnonzero(both.baseline == 0)
    if before.error or not len(unseen):
        return
    count = int(both.data[unseen].sum())
    commonest = unseen[np.argsort(-both.data[unseen], kind="stable")[:_VALUES_NAMED]]
    named = first_few([repr(value) for value in both.named(commonest)], len(unseen), _VALUES_NAMED)
    # Good and Turing: values are new about as often as the baseline's occur only once.
    once = int((before.counts == 1).sum()) / old.values
    spread = _STANDARD_DEVIATIONS * math.sqrt(2 * once * _variance_factor(*sizes))
    yield Measure(
        "new_values",
        count / new.values,
        1.5 * once + spread + _unseen_by_chance(*sizes),
        f"{share(count, new.values)} of values are not in the baseline: {named}",
    )


def _range(
    old: Numbers, new: Numbers, sizes: tuple[int, int], kind: pa.DataType
) -> Iterator[Measure]:
    if old.low <= new.low and new.high <= old.high:
        return
    points, weights = new.quantiles.points()
    outside = float(weights[(points < old.low) | (points > old.high)].sum())
    # The share is an estimate, so take its lower bound. The range itself is exact.
    least = max(outside - 2 * new.quantiles.error, 1)
    ends = [_text(end, kind) for end in (new.low, new.high, old.low, old.high)]
    yield Measure(
        "range",
        least / new.count,
        2 * _unseen_by_chance(*sizes),
        f"{share(round(max(outside, 1)), new.count)} of values lie outside the baseline's range: "
        "{} to {}, where it has {} to {}".format(*ends),
    )


def _divergence(
    check: str,
    old: Numbers,
    new: Numbers,
    sizes: tuple[int, int],
    figure_name: str,
    kind: pa.DataType | None = None,
) -> Measure:
    """The Jensen-Shannon divergence, in bits, over bins that both datasets fill about evenly.

    Bins of equal width would put nearly all of a long-tailed feature in the first.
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
    now, before = (_text(numbers.bounded_mean, kind) for numbers in (new, old))
    text = f"{figure_name} is {now}, and {before} in the baseline"
    return Measure(check, min(max(bits / 2, 0.0), 1.0), min(chance, _MOST_CHANCE), text)


def _text(number: float, kind: pa.DataType | None) -> str:
    is_time = kind is not None and pa.types.is_temporal(kind)
    return time_text(round(number), kind) if is_time else figure(number)


def _variance_factor(old: int, new: int) -> float:
    return 1 / old + 1 / new


def _share_by_chance(old: int, new: int) -> float:
    return min(_STANDARD_DEVIATIONS * math.sqrt(_variance_factor(old, new) / 4), _MOST_CHANCE)


def _unseen_by_chance(without: int, within: int) -> float:
    """The share of `within` records that may have something that `without` others all lack."""
    count = math.log(_RARELY) / math.log(within / (without + within))
    return min(count / within, _MOST_CHANCE)
