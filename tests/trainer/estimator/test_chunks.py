import decimal
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from readers.errors import DataprepError
from trainer.estimator import chunks
from trainer.estimator.columns import Columns


@given(st.lists(st.integers(0, 40)), st.integers(1, 30), st.integers(1, 500), st.booleans())
def test_batches_hold_each_row_once_with_its_label(sizes, batch_size, window, shuffle):
    total = sum(sizes)
    parts = np.split(np.arange(total), np.cumsum(sizes, dtype=int))
    rng = np.random.default_rng(0) if shuffle else None
    with mock.patch.object(chunks, "WINDOW_BYTES", window):
        batches = list(chunks.batches([({"a": ids}, -ids) for ids in parts], batch_size, rng))
    lengths = [min(batch_size, total - at) for at in range(0, total, batch_size)]
    assert [len(labels) for _, labels in batches] == lengths
    assert all((features["a"] == -labels).all() for features, labels in batches)
    seen = [one for features, _ in batches for one in features["a"]]
    assert (sorted(seen) if shuffle else seen) == list(range(total))


def test_shuffling_mixes_the_chunks_of_a_window():
    parts = [np.full(50, label) for label in range(4)]
    first = next(chunks.batches(parts, 40, np.random.default_rng(0)))
    assert set(first) == {0, 1, 2, 3}


@given(st.integers(0, 100), st.integers(1, 1000))
def test_cut_keeps_the_rows_in_order(rows, chunk_bytes):
    parts = list(chunks.cut(np.arange(rows), chunk_bytes))
    assert [one for part in parts for one in part] == list(range(rows))
    assert all(0 < part.nbytes <= max(chunk_bytes, 8) for part in parts)


@pytest.mark.parametrize(
    "later", [np.ones((2, 3)), np.ones((2, 2)), np.array([["a", "b"]], object), (np.ones(2),)]
)
def test_a_chunk_that_would_have_to_be_changed_is_refused(later):
    with pytest.raises(DataprepError, match="Give all"):
        chunks.conform(later, np.ones((1, 2), "int64"))


def test_arrow_columns_keep_their_values_and_shapes():
    images = np.arange(18).reshape(3, 2, 3)
    columns = {
        "nested": pa.array(images.tolist()),
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(images),
        "word": pa.array(["a", "é", "a"]).dictionary_encode(),
        "price": pa.array([decimal.Decimal("1.25")] * 3),
        "id": pa.array([0, 2**62 + 1, 2]),
    }
    features, labels = Columns.of(list(columns)[:-1], "id").of_batch(pa.record_batch(columns)[1:])
    expected = [images[1:].tolist(), images[1:].tolist(), ["é", "a"], [1.25, 1.25]]
    assert [one.tolist() for one in features] == expected
    assert labels.tolist() == [2**62 + 1, 2]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([1.0, None], "'a' has nulls"),
        ([[1, None], [1, 2]], "'a' has nulls"),
        ([[1], [1, 2, 3]], "'a' has lists of 1 and of 3"),
        ([{"b": 1}], "'a' is struct"),
    ],
)
def test_a_column_that_has_no_array_is_named(values, message):
    with pytest.raises(DataprepError, match=message):
        Columns.of("a", "a").of_batch(pa.record_batch({"a": values}))


@pytest.mark.parametrize(
    ("shard", "message"),
    [
        (np.ones(3), "must be a dict"),
        ({"x": np.ones(3)}, "Name the columns to use in feature_cols. The data has: x"),
        ({"x": np.ones(3), "y": np.ones(2)}, r"\[3, 2\] rows"),
        ({"x": [1, 2], "y": np.ones(2)}, "it holds a int"),
        ({"x": np.array([1, None]), "y": np.ones(2)}, "not all numbers or all text"),
    ],
)
def test_a_malformed_shard_is_explained(shard, message):
    with pytest.raises(DataprepError, match=message):
        Columns.of(None, None).of_shard(shard)
