"""Streams of datasets that are cut by blocks: batches, mixes, stores and the cache."""

import collections
import itertools
import json
import random
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dataprep
from benchmarks.slow_s3 import serving
from readers import DataprepError, RandomAccess
from tests.readers.numbered import Numbered

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:This DataLoader will create")]

FIXTURES = Path(__file__).parents[2] / "fixtures"
COUNT = 3000


def payload(number, seed=0):
    return random.Random(number + seed * COUNT).randbytes(1000)


def convert(out, seed=0, **options):
    rows = {"id": range(COUNT), "data": [payload(number, seed) for number in range(COUNT)]}
    pq.write_table(pa.table(rows), table := out.with_suffix(".parquet"))
    dataprep.convert(table, out, records_per_file=1100, workers=1, overwrite=True, **options)
    return out


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return convert(tmp_path_factory.mktemp("streams") / "data")


def stream(source, **options):
    from readers.torch import TaskDataset

    return TaskDataset(source, **{"decode": True, "shuffle": True} | options)


def ids(records, seed=0):
    """Return the records' ids, once their data is known to go with them."""
    pairs = [(int(record["id"]), record["data"]) for record in records]
    assert all(data == payload(number, seed) for number, data in pairs)
    return [number for number, _ in pairs]


def rows(batches):
    return ({"id": n, "data": d} for b in batches for n, d in zip(b["id"], b["data"], strict=True))


def test_batches_are_the_same_records_in_the_same_order(data):
    order = ids(stream(data))
    assert sorted(order) == list(range(COUNT)) != order
    batches = list(dataset := stream(data, batch_size=64))
    assert ids(rows(batches)) == order and len(dataset) == len(batches)
    assert batches[0]["id"].dtype == np.int64
    assert ids(rows(stream(data, batch_size=64, drop_last=True))) == order[: COUNT // 64 * 64]


def test_a_state_of_the_first_release_goes_on_with_its_own_order(data):
    stored = json.loads((FIXTURES / "torch-state-v1-blocks.json").read_text())
    dataset = stream(data, seed=3)
    dataset.load_state_dict(stored["state"])
    assert ids(dataset) == stored["rest"]


def test_the_length_of_a_loader_is_the_batches_that_come():
    from torch.utils.data import DataLoader

    for count, workers in [(100, 2), (101, 3)]:
        dataset = stream(Numbered(count), decode=False, transform=int)
        loader = DataLoader(dataset, batch_size=4, num_workers=workers)
        batches = list(loader)
        assert len(loader) == len(batches) == -(-count // 4)
        assert sorted(np.concatenate(batches)) == list(range(count))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stateful_loader_resumes_exactly(data, workers):
    from torchdata.stateful_dataloader import StatefulDataLoader

    def loader():
        return StatefulDataLoader(stream(data), batch_size=50, num_workers=workers)

    first, second = loader(), loader()
    batches = iter(first)
    head = ids(rows(itertools.islice(batches, 7)))
    second.load_state_dict(first.state_dict())
    rest = ids(rows(second))
    assert rest == ids(rows(batches)) and sorted(head + rest) == list(range(COUNT))


@given(st.integers(1, 3), st.integers(0, 60), st.integers(0, 2), st.booleans())
def test_a_mix_draws_by_weight_and_resumes_exactly(ranks, stop, epoch, shuffle):
    class Other(Numbered):
        def read_records(self, task):
            return [b"-" + record for record in super().read_records(task)]

    drawn = []
    for rank in range(ranks):
        options = {"weights": [3, 1], "rank": rank, "world_size": ranks, "shuffle": shuffle}
        whole, cut, resumed = (
            stream([Numbered(20), Other(15, 25)], decode=False, **options) for _ in range(3)
        )
        for dataset in (whole, cut):
            dataset.set_epoch(epoch)
        head = list(itertools.islice(cut, stop))
        resumed.load_state_dict(json.loads(json.dumps(cut.state_dict())))
        drawn += (share := list(whole))
        assert head + list(resumed) == share
    counts = collections.Counter(drawn)
    assert sum(record[:1] == b"-" for record in drawn) == 15 and len(drawn) == 60
    if shuffle and epoch:  # The epoch then holds parts of two passes, which may overlap.
        return
    assert sorted(n for record, n in counts.items() if record[:1] != b"-") == [2] * 15 + [3] * 5
    assert [n for record, n in counts.items() if record[:1] == b"-"] == [1] * 15


@pytest.fixture
def store(data, tmp_path):
    """Start a server with the dataset, and the options that reach it."""
    shutil.copytree(data, tmp_path / "bucket" / "data")
    with serving(tmp_path) as server:
        server.options = {"storage_options": {"endpoint_url": server.endpoint}}
        yield server


def epoch(store, seed=0, **options):
    """Return the share of the shards' bytes that a whole, right epoch fetched."""
    found = ids(stream("s3://bucket/data", **store.options, **options), seed)
    assert sorted(found) == list(range(COUNT))
    size = sum(path.stat().st_size for path in (store.root / "bucket/data/data").iterdir())
    return sum(one.size for one in store.take_requests() if one.path.endswith(".recordio")) / size


def test_an_epoch_fetches_each_byte_once_and_a_cached_one_none(store, tmp_path):
    assert epoch(store) == 1
    cache = {"cache_dir": tmp_path / "cache"}
    assert [epoch(store, **cache), epoch(store, **cache)] == [1, 0]
    damaged = max(cache["cache_dir"].glob("*/*/*/*"), key=lambda path: path.stat().st_size)
    damaged.write_bytes(bytes(damaged.stat().st_size))
    assert 0 < epoch(store, **cache) < 0.2
    convert(tmp_path / "bucket" / "data", seed=1)
    assert epoch(store, seed=1, **cache) == 1


def test_one_request_brings_the_blocks_of_several_windows(tmp_path):
    rows = {"id": range(1200), "data": [random.Random(n).randbytes(90_000) for n in range(1200)]}
    pq.write_table(pa.table(rows), tmp_path / "t.parquet")
    dataprep.convert(tmp_path / "t.parquet", out := tmp_path / "bucket" / "data", workers=1)
    with serving(tmp_path) as server:
        options = {"storage_options": {"endpoint_url": server.endpoint}}
        remote = [record["id"] for record in stream("s3://bucket/data", **options)]
        sizes = [one.size for one in server.requests if one.path.endswith(".recordio")]
    assert remote == [record["id"] for record in stream(out)]
    assert sum(sizes) == sum(path.stat().st_size for path in (out / "data").iterdir())
    assert len(sizes) < 400 / 2  # There are 400 blocks.


def test_a_cache_that_is_too_small_still_serves_its_share(store, tmp_path):
    cache = {"cache_dir": tmp_path / "cache", "cache_size": "1.6MB"}
    first, *later = (epoch(store, **cache) for _ in range(3))
    assert first == 1 and max(later) < 0.6
    assert sum(path.stat().st_size for path in cache["cache_dir"].glob("*/*/*/*")) <= 1_600_000


def test_loader_workers_share_a_cache(store, tmp_path):
    from torch.utils.data import DataLoader

    dataset = stream("s3://bucket/data", cache_dir=tmp_path / "cache", **store.options)
    assert sorted(ids(rows(DataLoader(dataset, 100, num_workers=2)))) == list(range(COUNT))
    store.take_requests()
    assert epoch(store, cache_dir=tmp_path / "cache") == 0


@pytest.mark.parametrize("file", ["data/data-00001.recordio", "index/data-00001"])
def test_a_lookup_notices_damage(tmp_path, file):
    out = convert(tmp_path / "indexed", random_access=True)
    assert ids(RandomAccess(out, decode=True).__getitems__([2999, 0, 1100])) == [2999, 0, 1100]
    stored = bytearray((out / file).read_bytes())
    stored[28 if "index" in file else 500] ^= 1
    (out / file).write_bytes(stored)
    with pytest.raises(DataprepError, match="data-00001"):
        RandomAccess(out)[1100]


def test_a_dataset_of_version_2_opens():
    records = RandomAccess(FIXTURES / "dataset-v2", decode=True, transform=lambda r: r["image"])
    for number, image in enumerate(records):
        assert image.dtype == np.uint8 and np.array_equal(image, records[number])
        assert image.tolist() == (np.arange(6).reshape(2, 3) + number).tolist()
    assert len(records) == 3 and dataprep.verify(FIXTURES / "dataset-v2").ok
