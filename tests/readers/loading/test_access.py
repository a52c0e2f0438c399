import pickle
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dataprep
from readers import recordio
from readers.errors import CorruptDataError
from readers.loading.access import RandomAccess
from readers.recordio import Writer
from tests.readers.numbered import Numbered


@given(st.lists(st.integers(0, 30), min_size=1, max_size=5).filter(sum), st.data())
def test_records_come_by_number(sizes, data):
    records = pickle.loads(pickle.dumps(RandomAccess(Numbered(*sizes))))
    expected = [b"%d" % number for number in range(sum(sizes))]
    indices = data.draw(st.lists(st.integers(-len(expected), len(expected) - 1)))
    assert len(records) == len(expected) and list(records) == expected
    assert records.__getitems__(indices) == [expected[index] for index in indices]
    assert records[np.int64(-1)] == expected[-1]
    for outside in (len(expected), -len(expected) - 1):
        with pytest.raises(IndexError):
            records[outside]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("access")
    table = {
        "id": pa.array([2**60 + 1, None, 3]),
        "x": pa.array([0.5, None, 1.5], pa.float32()),
        "word": ["é", None, ""],
        "items": pa.array([[1, 2], None, []], pa.list_(pa.int32())),
    }
    pq.write_table(pa.table(table), folder / "table.parquet")
    dataprep.convert(folder / "table.parquet", folder / "dataset", workers=1, records_per_file=2)
    return folder


@pytest.mark.parametrize("name", ["table.parquet", "dataset"])
def test_decoded_values_do_not_depend_on_their_neighbours(sources, name):
    records = RandomAccess(sources / name, decode=True)
    for first, second, third in (records, [records[n] for n in range(3)]):
        assert (first["id"], first["x"], first["word"]) == (2**60 + 1, 0.5, "é")
        assert (type(first["id"]), type(first["x"])) == (np.int64, np.float32)
        assert first["items"].tolist() == [1, 2] and first["items"].dtype == np.int32
        assert first["items"].flags.writeable
        assert second == dict.fromkeys(first)
        assert (third["word"], third["items"].tolist()) == ("", [])


def test_files_without_a_manifest_decode_to_lists(sources, tmp_path):
    dataprep.convert(sources / "dataset", tmp_path / "bare", workers=1, flat=True)
    first, second, _ = RandomAccess(tmp_path / "bare", decode=True)
    assert {name: values.tolist() for name, values in first.items()} == {
        "id": [2**60 + 1],
        "x": [0.5],
        "word": ["é".encode()],
        "items": [1, 2],
    }
    assert second == {}


def test_a_record_asked_for_twice_is_two_objects(sources):
    one, other = RandomAccess(sources / "table.parquet").__getitems__([0, 0])
    one["items"].clear()
    assert other["items"] == [1, 2]


@pytest.mark.parametrize("format", ["recordio", "tfrecord"])
def test_a_block_that_is_read_again_is_checked_again(tmp_path, format):
    numbers = np.random.default_rng(0)
    written = [numbers.bytes(size) for size in numbers.integers(0, 20_000, 2000)]  # Over 16 MiB.
    with recordio.Writer(tmp_path / "source") as writer:
        for record in written:
            writer.write(record)
    dataprep.convert(tmp_path / "source", tmp_path / "out", workers=1, format=format, sync=False)
    records, order = RandomAccess(tmp_path / "out"), numbers.permutation(len(written))
    assert [records[n] for n in order] == [written[n] for n in order]

    records[-1]
    with min((tmp_path / "out" / "data").iterdir()).open("r+b") as shard:
        shard.seek(100)
        shard.write(b"damage")
    with pytest.raises(CorruptDataError):
        records[0]


@pytest.mark.slow
def test_as_a_grain_source(sources):
    import grain

    shuffled = grain.MapDataset.source(RandomAccess(Numbered(7, 0, 13))).shuffle(seed=1).map(int)
    order = [number for batch in shuffled.batch(6).to_iter_dataset() for number in batch]
    assert sorted(order) == list(range(20)) != order

    def loader():
        source = RandomAccess(sources / "dataset", decode=True)
        sampler = grain.samplers.IndexSampler(3, grain.sharding.NoSharding(), num_epochs=1)
        return iter(grain.DataLoader(data_source=source, sampler=sampler))

    earlier, later = loader(), loader()
    assert next(earlier)["word"] == "é"
    later.set_state(earlier.get_state())
    assert [record["id"] for record in later] == [None, 3]


def test_an_unfinished_iterator_is_quiet_at_exit(tmp_path):
    with Writer(str(tmp_path / "0.recordio")) as writer:
        writer.write(b"a")
        writer.write(b"b")
    # `os` is among the last modules to go, so the iterator outlives those that it uses.
    code = "import os, readers; os.kept = iter(readers.RandomAccess('.')); print(next(os.kept))"
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True)
    assert (done.stdout, done.stderr) == (b"b'a'\n", b"")
