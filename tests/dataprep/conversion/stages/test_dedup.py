"""`--dedup`, beside a plain answer in memory."""

import random

import pytest

import dataprep
from dataprep.conversion.stages import dedup
from readers import DataprepError
from tests import commands, faults
from tests.stored import examples_of, manifest_of, tree

# The least there is: room for 64 keys.
TINY = {"shuffle_memory": 1}


def keys_of(count, distinct, seed=0):
    numbers = random.Random(seed)
    return [f"k{numbers.randrange(distinct)}" for _ in range(count)]


def firsts(keys):
    """Return the places of the first of each value, and of every null."""
    seen = {}
    return [i for i, key in enumerate(keys) if key is None or seen.setdefault(key, i) == i]


def ids_of(dataset, split=None):
    return [example["id"][0] for example in examples_of(dataset, split)]


@pytest.mark.parametrize(
    "keys",
    [keys_of(1500, 900), keys_of(800, 3), ["same"] * 700, list(range(700)), [None, "a", ""] * 9],
    ids=["many", "few", "one", "distinct", "nulls"],
)
def test_the_first_of_each_value_stays_with_far_more_keys_than_memory(
    parquet, out, keys, monkeypatch
):
    sizes, sort = [], dedup._separate
    monkeypatch.setattr(dedup, "_separate", lambda e: sizes.append(len(e)) or sort(e))
    table = parquet({"id": range(len(keys)), "key": keys})
    result = dataprep.convert(table, out, dedup="key", hook=lambda row: row, **TINY)
    assert ids_of(out) == firsts(keys)
    assert (result.converted, result.records + result.duplicates) == (len(keys), len(keys))
    assert max(sizes) <= 2 * 64


@pytest.mark.parametrize(
    "options",
    [
        {"split": "train=0.6,val=0.4", "split_key": "id"},
        {"split": "train=0.6,val=0.4", "split_key": "id", "hook": lambda row: row},
        {"split_by": "side"},
        {"split_by": "side", "hook": lambda row: row},
        {"split_by": "side", "shuffle": True},
        {"shuffle": True, "format": "tfrecord", "compression": "gzip"},
    ],
    ids=range(6),
)
def test_it_comes_before_the_split_and_the_shuffle(parquet, out, options):
    keys = keys_of(600, 200)
    table = parquet({"id": range(600), "key": keys, "side": ["val", "train", "train"] * 200})
    dataprep.convert(table, out, dedup="key", **options)
    assert sorted(ids_of(out)) == firsts(keys)
    if "shuffle" in options:
        assert ids_of(out, "train" if "split_by" in options else None) != sorted(
            ids_of(out, "train" if "split_by" in options else None)
        )
    if "split_by" in options:
        assert sorted(ids_of(out, "val")) == [i for i in firsts(keys) if i % 3 == 0]


@pytest.mark.parametrize("limit", [{"records_per_file": 70}, {"shard_size": 3000}], ids=str)
def test_shards_are_filled_with_the_records_that_stay(parquet, out, limit):
    keys = [*keys_of(500, 400), *["k0"] * 300, *keys_of(500, 900, seed=1)]
    table = parquet({"id": range(len(keys)), "key": keys})
    dataprep.convert(table, out, dedup="key", compression="none", **limit, **TINY)
    assert ids_of(out) == firsts(keys)
    *full, _ = shards = manifest_of(out)["shards"]
    if "shard_size" in limit:
        assert max(shard["size"] for shard in shards) <= 3000
        assert sum(shard["size"] for shard in shards) > 3000 / 2 * len(full)
    else:
        assert {shard["records"] for shard in full} == {70}


@pytest.mark.parametrize(
    "hook",
    [
        "def prepare_stream(rows): return rows",
        "def prepare_batch(batch): return batch",
        "def prepare_batch(batch): return batch.to_pylist()",
    ],
    ids=["stream", "table", "rows"],
)
def test_hooks_that_get_one_split_at_a_time_keep_the_first_too(parquet, out, hook_file, hook):
    keys = keys_of(200, 60)
    options = {"split": "train=0.5,val=0.5", "split_key": "id", "hook": hook_file(hook)}
    dataprep.convert(parquet({"id": range(200), "key": keys}), out, dedup="key", **options)
    assert sorted(ids_of(out)) == firsts(keys)


def test_it_holds_against_the_records_that_an_append_finds(parquet, out):
    keys = keys_of(900, 500)
    old = parquet({"id": range(400), "key": keys[:400]}, "old.parquet")
    dataprep.convert(old, out, records_per_file=150)
    new = parquet({"id": range(400, 900), "key": keys[400:]}, "new.parquet")
    result = dataprep.convert(new, out, dedup="key", append=True, **TINY)
    assert ids_of(out) == [*range(400), *(i for i in firsts(keys) if i >= 400)]
    assert result.records + result.duplicates == 500
    known = parquet({"id": [1000], "key": keys[:1]}, "known.parquet")
    assert dataprep.convert(known, out, dedup="key", append=True).duplicates == 1
    assert 1000 not in ids_of(out)


def test_values_are_compared_whole(parquet, out):
    keys = [
        [["a", "b"]],
        [["a"], ["b"]],
        [["ab"]],
        [["a", None]],
        [["a", ""]],
        [],
        [["a", "b"]],
        [],
    ]
    dataprep.convert(parquet({"id": range(8), "key": keys}), out, dedup="key")
    assert ids_of(out) == [0, 1, 2, 3, 4, 5]


def test_records_that_came_as_bytes(parquet, tmp_path, out):
    keys = keys_of(50, 20)
    dataprep.convert(parquet({"id": range(50), "key": keys}), flat := tmp_path / "flat", flat=True)
    dataprep.convert(flat, out, dedup="key")
    assert ids_of(out) == firsts(keys)
    with pytest.raises(DataprepError, match="--dedup names 'keys'"):
        dataprep.convert(flat, out, dedup="keys", overwrite=True)


def test_a_key_that_is_missing_or_rounded_is_refused(parquet, out):
    table = parquet({"id": [0, 1], "x": [0.1, 0.1 + 1e-12]})
    with pytest.raises(DataprepError, match=r"--dedup names 'y'.*id, x"):
        dataprep.convert(table, out, dedup="y")
    with pytest.raises(DataprepError, match="without --float32"):
        dataprep.convert(table, out, dedup="x", float32="x", overwrite=True)
    assert dataprep.convert(table, out, dedup="x", overwrite=True).records == 2


@pytest.mark.slow
def test_kills_in_the_midst_of_it_change_nothing(parquet, tmp_path, out):
    keys = keys_of(12_000, 7000)
    table = parquet({"id": range(len(keys)), "key": keys})
    options = ("--dedup", "key", "--shuffle-memory", 156 * 500, "--workers", 1, "--no-sync")
    commands.succeed("convert", table, tmp_path / "undisturbed", *options)
    assert ids_of(tmp_path / "undisturbed") == firsts(keys)

    def kill_after(stage):
        """Kill the job once a task of that stage has finished."""
        with faults.start("convert", table, out, *options) as job:
            notes = f"_staging/*/{stage}-*.json"
            faults.wait_for(lambda: job.poll() is not None or any(out.glob(notes)))
        assert any(out.glob(notes)) and not (out / "manifest.json").exists()

    kill_after("keys")
    kill_after("compare")
    commands.succeed("convert", table, out, *options)
    assert tree(out / "data") == tree(tmp_path / "undisturbed" / "data")
