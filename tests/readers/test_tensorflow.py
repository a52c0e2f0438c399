import datetime
import decimal
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dataprep
import readers
from readers import DataprepError, open_reader, recordio, tfrecord
from tests.archives import sorted_files, write_tar
from tests.stored import read_all

pytestmark = pytest.mark.slow

RECORDS = [random.Random(i).randbytes(i * 37 % 5000) for i in range(2000)]


@pytest.fixture(scope="module")
def tf():
    import tensorflow

    return tensorflow


@pytest.mark.parametrize("compression", ["none", "gzip", "zlib"])
@pytest.mark.parametrize("records", [RECORDS, []], ids=["many", "none"])
def test_tensorflow_and_we_read_each_other(tf, tmp_path, compression, records):
    theirs = compression.upper().replace("NONE", "")
    with tfrecord.Writer(tmp_path / "ours", compression=compression) as writer:
        for record in records:
            writer.write(record)
    read = tf.data.TFRecordDataset(str(tmp_path / "ours"), theirs).batch(5000)
    assert [record for batch in read.as_numpy_iterator() for record in batch] == records
    with tf.io.TFRecordWriter(str(tmp_path / "theirs"), theirs) as writer:
        for record in records:
            writer.write(record)
    assert read_all(open_reader(tmp_path / "theirs"), 300) == records


def test_tensorflow_parses_a_converted_tar(tf, tmp_path):
    files = sorted_files(100)
    options = {"format": "tfrecord", "compression": "gzip"}
    dataprep.convert(write_tar(tmp_path / "x.tar", files), tmp_path / "out", **options)
    shards = sorted(map(str, (tmp_path / "out" / "data").iterdir()))
    spec = {
        "data": tf.io.FixedLenFeature([], tf.string),
        "label": tf.io.FixedLenFeature([], tf.int64),
    }
    parsed = tf.io.parse_example(
        next(iter(tf.data.TFRecordDataset(shards, "GZIP").batch(999))), spec
    )
    assert list(parsed["data"].numpy()) == [data for _, data in files]
    assert list(parsed["label"].numpy()) == [i // 25 for i in range(100)]


@pytest.mark.parametrize("batch_size", [None, 1, 64, 5000])
def test_as_dataset_gives_each_record_in_order(tmp_path, batch_size):
    for number in range(3):
        with recordio.Writer(tmp_path / f"part-{number}") as writer:
            for record in RECORDS[number * 700 :][:700]:
                writer.write(record)
    dataset = readers.tensorflow.as_dataset(open_reader(tmp_path), batch_size)
    for _ in range(2):
        found = list(dataset.as_numpy_iterator())
        if batch_size:
            assert {len(batch) for batch in found[:-1]} <= {batch_size}
            found = [record for batch in found for record in batch]
        assert found == RECORDS


def test_damage_stops_a_dataset(tf, tmp_path):
    with recordio.Writer(tmp_path / "x") as writer:
        writer.write(b"record")
    (tmp_path / "x").write_bytes((tmp_path / "x").read_bytes()[:-1] + b"?")
    with pytest.raises((tf.errors.OpError, DataprepError), match="x: at offset 0"):
        list(readers.tensorflow.as_dataset(open_reader(tmp_path / "x")))


def test_rows_become_typed_columns(tf, tmp_path):
    columns = {
        "small": pa.array([1, -2, 3], pa.int8()),
        "real": [0.1, None, 3.0],
        "text": pa.array(["é", "", "c"]).dictionary_encode(),
        "flag": [True, False, True],
        "day": [datetime.date(1970, 1, n) for n in (1, 2, 3)],
        "price": [decimal.Decimal("1.50")] * 3,
        "tags": [["a"], [], ["b", "c"]],
        "point": [{"x": 1}, {"x": 2}, {"x": 3}],
        "map": pa.array([[("k", 1)], [], [("l", 2)]], pa.map_(pa.string(), pa.int64())),
        "holes": [1, None, 3],
    }
    pq.write_table(pa.table(columns), tmp_path / "t.parquet", row_group_size=2)
    reader = open_reader(tmp_path / "t.parquet")
    (batch,) = readers.tensorflow.as_dataset(reader, 8, fill_nulls=True)
    assert (batch["small"].dtype, batch["real"].dtype) == (tf.int8, tf.float64)
    np.testing.assert_equal(batch.pop("real").numpy(), [0.1, np.nan, 3.0])
    assert {
        n: t.to_list() if hasattr(t, "to_list") else t.numpy().tolist() for n, t in batch.items()
    } == {
        "small": [1, -2, 3],
        "text": ["é".encode(), b"", b"c"],
        "flag": [True, False, True],
        "day": [0, 1, 2],
        "price": [b"1.50"] * 3,
        "tags": [[b"a"], [], [b"b", b"c"]],
        "point.x": [1, 2, 3],
        "map.keys": [[b"k"], [], [b"l"]],
        "map.values": [[1], [], [2]],
        "holes": [1, 0, 3],
    }
    with pytest.raises((tf.errors.OpError, DataprepError), match=r"'holes' .* has nulls"):
        list(readers.tensorflow.as_dataset(reader))
    vectors = open_reader(tmp_path / "t.parquet", columns=["small", "holes"], as_vector=True)
    found = list(readers.tensorflow.as_dataset(vectors).as_numpy_iterator())
    np.testing.assert_equal(found, np.float32([[1, 1], [-2, np.nan], [3, 3]]))


def test_the_private_api_still_silences_deprecations(caplog, monkeypatch):
    from tensorflow.python.util import deprecation

    from readers.loading.tensorflow_private import without_deprecation_warnings

    old = deprecation.deprecated(None, "Use another.", warn_once=False)(lambda: None)
    with without_deprecation_warnings():
        old()
    assert "Use another" not in caplog.text
    old()
    assert "Use another" in caplog.text
    monkeypatch.delattr(deprecation, "silence")
    with pytest.raises(DataprepError, match="constraints"):
        without_deprecation_warnings()
