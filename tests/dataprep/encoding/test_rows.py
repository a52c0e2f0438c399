import datetime
import decimal
import enum
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from dataprep.encoding.features import SchemaBuilder
from dataprep.encoding.objects import as_table
from dataprep.encoding.rows import RowEncoder
from readers import DataprepError, Feature
from tests.stored import parse

integers = st.integers(-(2**63), 2**63 - 1)
floats = st.floats(width=32, allow_nan=False)
scalars = [integers, floats, st.booleans(), st.text(), st.binary(max_size=300)]
dtypes = st.sampled_from(["bool", "uint8", "int8", ">i2", "uint32", "int64", "float16", "float32"])
values = st.one_of(
    st.none(),
    *scalars,
    *(st.lists(scalar, max_size=5) for scalar in scalars),
    arrays.arrays(dtypes, arrays.array_shapes(min_dims=0, min_side=0, max_side=6)).map(
        np.transpose
    ),
)


def stored(row, **options):
    encoder = RowEncoder(**options)
    encoder.name_letters.update("caf\udce9")
    record, features = encoder.encode(row)
    builder = SchemaBuilder()
    builder.add_record(features)
    return parse(record), builder.schema()


@given(st.dictionaries(st.text(max_size=200), values, max_size=5))
def test_protobuf_reads_what_was_given(row):
    def flat(value):
        items = value.ravel().tolist() if hasattr(value, "ravel") else value
        items = items if isinstance(items, list) else [items]
        return [item.encode() if isinstance(item, str) else item for item in items]

    found = {name: one for name, one in stored(row)[0].items() if not name.endswith("#rest")}
    shapes = {f"{k}#shape": np.array(v.shape) for k, v in row.items() if np.ndim(v) > 1}
    np.testing.assert_equal(found, {k: flat(v) for k, v in (row | shapes).items() if v is not None})


def test_rarer_values():
    row = {
        "day": datetime.date(1970, 1, 3),
        "price": decimal.Decimal("1.10"),
        "box": {"w": 2, "unset": None},
        "ragged": [[1], [], [2, 3]],
        "holes": [1, None],
        "kind": enum.IntEnum("Kind", "A B").B,
        "words": np.array(["a", "é"]),
        "mixed": [1, 2.5],
        "scalars": [np.int32(1), np.int32(2)],
        "masked": np.ma.masked_array([5, 6], [False, True]),
        "name": "caf\udce9",
    }
    assert stored(row)[0] == {
        "day": [2],
        "price": [b"1.10"],
        "box.w": [2],
        "ragged": [1, 2, 3],
        "ragged.row_lengths": [1, 0, 2],
        "holes": [1, 0],
        "holes.mask": [1, 0],
        "kind": [2],
        "words": [b"a", "é".encode()],
        "mixed": [1.0, 2.5],
        "scalars": [1, 2],
        "masked": [5, 0],
        "masked.mask": [1, 0],
        "name": [b"caf\xe9"],
    }


def test_a_masked_array_keeps_its_mask_inside_lists_dicts_and_batches():
    masked = np.ma.masked_array([1, -999], [False, True])
    assert stored({"a": [masked, masked]})[0] == stored({"a": [[1, None], [1, None]]})[0]
    columns = {"a": [masked, np.array([2])], "b": [{"c": [masked]}, None]}
    assert as_table(columns).to_pydict() == {"a": [[1, None], [2]], "b": [{"c": [[1, None]]}, None]}


def test_an_array_keeps_its_shape_and_dtype_in_the_schema():
    assert stored({"a": np.zeros((2, 3), np.uint8)})[1] == {
        "a": Feature("int64", "uint8", (2, 3), shaped=True)
    }


def test_exact_keeps_every_bit():
    assert stored({"x": 0.1}, exact=["x"])[0] == {"x": [np.float64(0.1).tobytes()]}


@pytest.mark.parametrize(
    "value",
    [
        2**63,
        [-(2**63) - 1],
        np.uint64(2**63),
        [1, "a"],
        object(),
        1j,
        np.array([1j]),
    ],
    ids=range(7),
)
def test_a_value_that_would_change_is_refused_by_name(value):
    with pytest.raises(DataprepError, match="'wrong'"):
        stored({"wrong": value})


def test_two_values_cannot_share_a_name():
    with pytest.raises(DataprepError, match=r"both be the feature 'a\.b'"):
        stored({"a.b": 1, "a": {"b": 2}})


def test_a_worker_that_encodes_dicts_imports_nothing_heavy():
    script = (
        "import sys, dataprep.conversion.tasks.files, dataprep.conversion.stages.packing;"
        "import dataprep.encoding.rows as t;"
        "t.RowEncoder().encode({'a': b'1', 'b': [1.5], 'c': 300});"
        "print(*{'numpy', 'pyarrow', 'tensorflow', 'fsspec'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], timeout=60).strip() == b""
