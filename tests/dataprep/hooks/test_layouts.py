"""`--raw-arrays` and `--random-access`."""

import numpy as np
import pyarrow as pa
import pytest

import dataprep
from readers import DataprepError, Feature, RandomAccess, open_reader
from readers.examples import decode_numpy
from tests.stored import examples_of, manifest_of, records_of, tree

DTYPES = ["bool", "uint8", "int16", "uint64", "float16", "float32", "float64", ">i4"]


def array(number, dtype):
    """Not contiguous, so that the order of its bytes is put to the test."""
    return (np.arange(6).reshape(3, 2).T * number % 5).astype(dtype)


def prepare_data(row):
    return {"id": row["id"], "list": [1, 2], **{d: array(row["id"], d) for d in DTYPES}}


def prepare_batch(batch):
    ids = batch["id"].to_pylist()
    arrays = {d: np.stack([array(i, d) for i in ids]).astype(d) for d in DTYPES}
    return {"id": ids, "list": [[1, 2]] * len(ids), **arrays}


@pytest.mark.parametrize("hook", [prepare_data, prepare_batch])
def test_raw_arrays_are_their_little_endian_bytes(parquet, out, hook):
    result = dataprep.convert(parquet({"id": range(4)}), out, hook=hook, raw_arrays=True)
    assert examples_of(out) == [
        {
            "id": [i],
            "list": [1, 2],
            **{d: [array(i, d.replace(">", "<")).tobytes()] for d in DTYPES},
            **{f"{d}#shape": [2, 3] for d in DTYPES},
        }
        for i in range(4)
    ]
    schema = open_reader(out).metadata.schema
    assert schema["int16"] == Feature("bytes", "int16", (2, 3), raw=True, shaped=True)
    assert result.narrowed == []
    for dtype, decoded in decode_numpy(records_of(out), {d: schema[d] for d in DTYPES}).items():
        assert decoded.dtype == np.dtype(dtype.strip(">"))
        np.testing.assert_array_equal(decoded, [array(i, dtype) for i in range(4)])


@pytest.mark.parametrize("tail", [(), (4,)])
def test_raw_arrays_of_varying_length_come_back(parquet, out, tail):
    def boxes(number):
        return np.full((number % 3, *tail), number, np.float32)

    table = parquet({"id": range(5)})
    dataprep.convert(table, out, hook=lambda row: {"a": boxes(row["id"])}, raw_arrays=True)
    decoded = decode_numpy(records_of(out), open_reader(out).metadata.schema)["a"]
    assert [(a.shape, a.tolist()) for a in decoded] == [
        (boxes(i).shape, boxes(i).tolist()) for i in range(5)
    ]


@pytest.mark.parametrize("seed", range(12))
def test_a_batch_of_vectors_is_stored_as_its_rows_are(parquet, tmp_path, seed):
    random = np.random.default_rng(seed)
    lengths = random.integers(*[(0, 900), (3, 4), (0, 2), (0, 1)][seed % 4], 6)
    others = [
        *(list("abcdef"), [0.1] * 6, np.arange(6, dtype=np.int8), pa.array([b"x"] * 6)),
        *(pa.array([1] * 6, pa.int32()), [1, None] * 3, [np.ones(n, "f4") for n in range(6)]),
    ]
    columns = {
        "other": others[seed % len(others)],
        "a": [random.integers(9, size=2 * n).astype(DTYPES[seed % 8])[::2] for n in lengths],
    }
    values = (v.to_pylist() if isinstance(v, pa.Array) else v for v in columns.values())
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*values, strict=True)]
    table, outputs = parquet({"id": range(6)}), {"columns": columns, "rows": rows}
    for name, result in outputs.items():

        def prepare_batch(batch, result=result):
            return result

        dataprep.convert(table, tmp_path / name, hook=prepare_batch, raw_arrays=True)
    assert records_of(tmp_path / "columns") == records_of(tmp_path / "rows")
    assert manifest_of(tmp_path / "columns")["schema"] == manifest_of(tmp_path / "rows")["schema"]


def test_a_finished_dataset_can_be_given_raw_arrays(parquet, tmp_path, caplog):
    def hook(row):
        return {"image": np.full((32, 32), row["id"], np.uint8), "name": "x", "pair": [1, 2]}

    table = parquet({"id": range(3)})
    dataprep.convert(table, tmp_path / "default", hook=hook)
    assert "'image' would read much faster with --raw-arrays" in caplog.text
    caplog.clear()
    dataprep.convert(tmp_path / "default", tmp_path / "again", raw_arrays=True)
    assert not caplog.text
    images = [example["image"] for example in examples_of(tmp_path / "again")]
    assert images == [[bytes([i]) * 1024] for i in range(3)]
    assert open_reader(tmp_path / "again").metadata.schema["image"].shape == (32, 32)
    with pytest.raises(DataprepError, match="all of a dataset with --raw-arrays or all of it"):
        dataprep.convert(
            parquet({"id": range(3, 6)}).rename(tmp_path / "more.parquet"),
            tmp_path / "default",
            hook=hook,
            raw_arrays=True,
            append=True,
            limit=2,
        )


def test_a_tables_arrays_are_raw_and_its_lists_are_not(parquet, out):
    fixed = pa.array([[1, 2], [3, 4]], pa.list_(pa.int32(), 2))
    dataprep.convert(parquet({"fixed": fixed, "list": [[1], [2, 3]]}), out, raw_arrays=True)
    assert examples_of(out)[1] == {"fixed": [b"\3\0\0\0\4\0\0\0"], "list": [2, 3]}


def test_one_feature_has_one_raw_type(parquet, out):
    def hook(row):
        return {"a": np.zeros(2, np.uint8 if row["id"] else np.int8)}

    with pytest.raises(DataprepError, match=r"'a' is a raw array of u?int8 in earlier"):
        dataprep.convert(parquet({"id": range(2)}), out, hook=hook, raw_arrays=True)


@pytest.mark.parametrize("format", ["recordio", "tfrecord"])
@pytest.mark.parametrize(
    "options",
    [{}, {"records_per_file": 50}, {"shuffle": True, "shuffle_memory": 4000}, {"dedup": "label"}],
    ids=str,
)
def test_random_access_shards_are_plain_and_every_lookup_is_right(tar, tmp_path, format, options):
    indexed, plain = tmp_path / "indexed", tmp_path / "plain"
    dataprep.convert(tar, indexed, format=format, random_access=True, **options)
    dataprep.convert(tar, plain, format=format, compression="none", **options)
    assert tree(indexed / "data") == tree(plain / "data")
    assert all(shard["random_access"] for shard in manifest_of(indexed)["shards"])
    records = RandomAccess(indexed)
    assert [records[i] for i in range(len(records))] == records_of(plain)
    assert dataprep.verify(indexed).ok
