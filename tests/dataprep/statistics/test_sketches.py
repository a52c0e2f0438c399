import math
from collections import Counter
from fractions import Fraction

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dataprep.statistics.sketches import MAX_BINS, MAX_POINTS, Frequencies, Numbers, values_at

values = [st.floats(), st.floats(-1e3, 1e3), st.integers(-99, 99), st.integers(-(2**53), 2**53)]


@settings(max_examples=200)
@given(st.one_of(st.lists(st.lists(v, min_size=1), min_size=1, max_size=4) for v in values))
def test_numbers_add_up_to_those_of_the_whole(parts):
    total = Numbers()
    for part in parts:
        total.add(Numbers.of(np.array(part)))
    everything = [value for part in parts for value in part]
    finite = [value for value in everything if math.isfinite(value)]
    assert total.nan == sum(map(math.isnan, everything))
    assert total.infinite == sum(map(math.isinf, everything))
    assert total.count == len(finite)
    if not finite:
        return
    assert (total.low, total.high) == (min(finite), max(finite))
    width = Fraction(2) ** total.scale
    first = math.floor(Fraction(total.low) / width)
    expected = Counter(math.floor(Fraction(value) / width) - first for value in finite)
    assert {i: n for i, n in enumerate(total.bins.tolist()) if n} == expected
    assert len(total.bins) <= MAX_BINS
    largest = max(map(abs, finite))
    if largest < 1e100:
        assert total.origin + total.mean == pytest.approx(
            np.mean(finite), abs=largest * 1e-12 + 1e-300
        )
        deviation = math.sqrt(total.squares / total.count)
        assert deviation == pytest.approx(np.std(finite), abs=largest * 1e-9 + 1e-100)


@given(st.lists(st.lists(st.integers(0, 15), min_size=1), min_size=1), st.integers(1, 16))
def test_counts_are_exact_or_within_the_error_that_they_state(parts, capacity):
    total, *rest = (Frequencies(pa.array(part), capacity) for part in parts)
    for part in rest:
        total.add(part)
    truth = Counter(value for part in parts for value in part)
    values, counts = total.commonest(100)
    found = dict(zip(values.to_pylist(), counts, strict=True))
    assert len(found) <= capacity
    assert (total.error == 0) == (len(truth) <= capacity)
    assert all(0 <= count - found.get(value, 0) <= total.error for value, count in truth.items())


@pytest.mark.parametrize("order", [np.array, np.sort], ids=["shuffled", "sorted"])
def test_quantiles_are_within_the_error_that_they_state_in_bounded_memory(order):
    random = np.random.default_rng(0)
    values = order(random.lognormal(size=600_000) * (random.random(600_000) > 0.3))
    total = Numbers()
    for part in np.split(values, np.sort(random.integers(0, len(values), 150))):
        total.add(Numbers.of(part))
    points, weights = total.quantiles.points()
    assert len(points) <= 8 * MAX_POINTS
    assert 0 < total.quantiles.error <= 0.002 * len(values)
    shares = np.linspace(0.01, 0.99, 99)
    found, ordered = values_at(points, weights, shares), np.sort(values)
    assert (ordered.searchsorted(found) <= shares * len(values) + total.quantiles.error).all()
    assert (
        ordered.searchsorted(found, "right") >= shares * len(values) - total.quantiles.error
    ).all()


@given(st.lists(st.lists(st.integers(-(2**63), 2**63 - 1), min_size=1), min_size=1, max_size=5))
def test_quantiles_of_few_values_are_exact(parts):
    total = Numbers()
    for part in parts:
        total.add(Numbers.of(np.array(part)))
    ordered = sorted(value for part in parts for value in part)
    expected = [ordered[-(-percent * len(ordered) // 100) - 1] for percent in range(1, 101)]
    assert values_at(*total.quantiles.points(), np.arange(1, 101) / 100).tolist() == expected
    assert total.quantiles.error == 0


@pytest.mark.parametrize("first", [2**53 - 2, 2**62, -(2**63), 2**64 - 5])
def test_neighbouring_large_integers_have_their_spread(first):
    values = np.array([first + step for step in range(5)], "i8" if first < 2**63 else "u8")
    whole = Numbers()
    for part in (values[:2], values[2:]):
        whole.add(Numbers.of(part))
    assert [whole.variance, Numbers.of(values).variance] == pytest.approx([2, 2])
    assert whole.bounded_mean == pytest.approx(first + 2, rel=1e-15)
