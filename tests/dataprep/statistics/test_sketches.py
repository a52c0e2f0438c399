import math
from collections import Counter
from fractions import Fraction

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dataprep.statistics.sketches import MAX_BINS, Frequencies, Numbers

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
        assert total.mean == pytest.approx(np.mean(finite), abs=largest * 1e-12 + 1e-300)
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
