import math

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from readers.arrow.casts import cast_exactly

POINT = pa.struct({"x": pa.float32()})


@given(st.floats() | st.floats(width=32) | st.integers(-(2**40), 2**40).map(float))
def test_a_double_is_cast_just_when_the_target_holds_it(value):
    column = pa.array([[value, None], None])
    single = pa.scalar(value, pa.float64()).cast(pa.float32()).as_py()
    for target, fits in [
        (pa.float32(), math.isnan(value) or single == value),
        (pa.int32(), value.is_integer() and -(2**31) <= value < 2**31),
    ]:
        cast = cast_exactly(column, pa.list_(target))
        assert (cast is not None) == fits
        if fits and not math.isnan(value):
            assert cast.to_pylist() == [[value, None], None]


@pytest.mark.parametrize(
    ("column", "target"),
    [
        (pa.array(["007"]), pa.int64()),
        (pa.array([2]), pa.bool_()),
        (pa.array([b"\xff"]), pa.string()),
        (pa.array([1.25]), pa.decimal128(5, 1)),
        (pa.array([1], pa.timestamp("s")), pa.date32()),
        (pa.array([{"x": 0.1}]), POINT),
        (pa.array([{"x": 0.5, "y": 1}]), POINT),
        (
            pa.array([[(1, 0.1)]], pa.map_(pa.int8(), pa.float64())),
            pa.map_(pa.int8(), pa.float32()),
        ),
    ],
)
def test_casts_that_arrow_calls_safe_and_that_change_values_are_refused(column, target):
    assert cast_exactly(column, target) is None
