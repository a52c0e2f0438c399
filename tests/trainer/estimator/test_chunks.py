import decimal
import itertools
import os
import tempfile
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from readers.errors import DataprepError
from trainer.estimator import chunks, spool
from trainer.estimator.columns import ColumnChoice


@settings(max_examples=25, deadline=None)
@given(
    st.lists(st.lists(st.integers(0, 40), max_size=3), min_size=1, max_size=4), st.integers(1, 3)
)
def test_spools_hold_each_row_once_with_its_label(partitions, workers):
    ids, pieces = itertools.count(), []

    def shard(size):
        numbers = np.fromiter(ids, "int64", size)
        grids = np.broadcast_to(numbers[:, None, None], (size, 2, 3)).astype("float16")
        return {"text": numbers.astype(str).astype(object), "grid": grids}, -numbers

    with mock.patch.object(spool, "PIECE_BYTES", 100):
        for number, sizes in enumerate(partitions):
            pieces += spool.cut_into_pieces(map(shard, sizes), "training", number, workers)
    seen, sizes = [], []
    for _, share in itertools.groupby(sorted(pieces), lambda piece: piece[0].worker):
        with (
            tempfile.TemporaryDirectory() as folder,
            mock.patch.dict(os.environ, DATAPREP_SPOOL=folder),
        ):
            spool.write_spools(share, folder)
            reader, sample = spool.open_spool("training")
            before = len(seen)
            for batch in (one for task in reader.tasks() for one in reader.read_batches(task)):
                features, labels = spool.to_chunk(sample, batch)
                assert features["text"].tolist() == [b"%d" % -one for one in labels]
                assert features["grid"].tolist() == [[[-one] * 3] * 2 for one in labels]
                seen += (-labels).tolist()
            sizes.append(len(seen) - before)
    assert sorted(seen) == list(range(next(ids)))
    assert max(sizes, default=0) - min(sizes, default=0) <= len(partitions)


@given(st.integers(0, 100), st.integers(1, 1000))
def test_cut_keeps_the_rows_in_order(rows, chunk_bytes):
    parts = list(chunks.cut(ids := np.arange(rows), chunks.rows_within(ids, chunk_bytes)))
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
    features, labels = ColumnChoice.of(list(columns)[:-1], "id").of_batch(
        pa.record_batch(columns)[1:]
    )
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
        ColumnChoice.of("a", "a").of_batch(pa.record_batch({"a": values}))


@pytest.mark.parametrize(
    ("shard", "message"),
    [
        (np.ones(3), "or a dict of numpy arrays"),
        ({"x": np.ones(3)}, "Name the columns to use in feature_cols. The data has: x"),
        ({"x": np.ones(3), "y": np.ones(2)}, r"\[3, 2\] rows"),
        ({"x": [1, 2], "y": np.ones(2)}, "it holds a int"),
        ({"x": np.array([1, None]), "y": np.ones(2)}, "not all numbers or all text"),
    ],
)
def test_a_malformed_shard_is_explained(shard, message):
    with pytest.raises(DataprepError, match=message):
        ColumnChoice.of(None, None).of_shard(shard)
