import os

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import dataprep
from readers import DataprepError, Feature, Reader, open_reader
from tests.archives import sorted_files, write_tar
from tests.stored import (
    examples_of,
    file_records,
    manifest_of,
    read_all,
    records_of,
    shard_records,
    tree,
)


def content(file, name):
    return file.read()


def test_with_no_hook_folders_become_labels(tmp_path, out):
    files = [("x/dog/1", b"a"), ("x/cat/._2", b"fork"), ("x/cat/2", b"b"), ("loose", b"c")]
    tar = write_tar(tmp_path / "in.tar", files)
    with pytest.raises(DataprepError, match=r"loose lies in no class folder.*allow_missing=true"):
        dataprep.convert(tar, out)
    result = dataprep.convert(tar, out, reader_options={"allow_missing": True})
    assert examples_of(out) == [
        {"data": [b"a"], "filename": [b"x/dog/1"], "label": [1]},
        {"data": [b"b"], "filename": [b"x/cat/2"], "label": [0]},
        {"data": [b"c"], "filename": [b"loose"]},
    ]
    assert manifest_of(out)["class_names"] == ["cat", "dog"]
    assert open_reader(out).metadata.schema["label"] == Feature("int64", "int64", (), nullable=True)
    assert (result.inputs, result.converted, result.skipped_reasons) == (4, 3, {"dot files": 1})
    assert list(tree(out))[1:] == ["data/data-00000.recordio", "manifest.json"]
    assert next(iter(tree(out))) == manifest_of(out)["conversions"][0]["ledger"]


@pytest.mark.slow
def test_every_form_that_a_hook_may_give(tmp_path, out, hook_file):
    hook = hook_file("""
        import tensorflow as tf

        def prepare_data_for_a_single_file(file, name):
            example = tf.train.Example(features={"feature": {"n": {"int64_list": {"value": [2]}}}})
            return {
                "dict": {"n": tf.constant(int(file.read()))},
                "example": example,
                "bytes": example.SerializeToString(),
                "sequence": tf.train.SequenceExample(context=example.features),
                "none": None,
                "empty": [],
                "list": [{"n": 3}, None, example],
                "generator": ({"n": n} for n in (4, 5)),
            }[name]
    """)
    names = ["dict", "example", "none", "empty", "list", "generator", "bytes", "sequence"]
    tar = write_tar(tmp_path / "in.tar", [(name, b"1") for name in names])
    result = dataprep.convert(tar, out, hook=hook, workers=1)
    assert [example["n"] for example in examples_of(out)] == [
        [1],
        [2],
        [3],
        [2],
        [4],
        [5],
        [2],
        [2],
    ]
    assert (result.records, result.converted, result.dropped) == (8, 6, 2)
    assert manifest_of(out)["schema"] is None
    dataprep.convert(tar, out, hook=hook, limit=6, workers=1, overwrite=True)
    assert manifest_of(out)["schema"]["n"]["kind"] == "int64"


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            "def prepare_data(f, name): return 1 / ('0-77' not in name) and b''",
            r"(?s)0-77\.png.*hook\.py\", line 3.*ZeroDiv",
        ),
        (
            "def prepare_data(f, name): yield b''; raise KeyError(7)",
            "(?s)failed on set/.*KeyError: 7",
        ),
        ("def prepare_data(f, name): raise SystemExit(0)", "failed on set/"),
        ("def prepare_data(f, name): return 'text'", r"\.png: The hook gave a str"),
        ("def prepare_data(f, name): return {'x': 1 if '/0/' in name else 1.5}", "Feature 'x' is"),
        ("def prepare_data(row): return row", r"must be prepare_data\(file_object, filename\)"),
        ("def prepare(f, name): pass", "has no hook for files"),
        ("import absent_module", "(?s)can't be loaded.*absent_module"),
        ("def broken(:", "(?s)can't be loaded.*SyntaxError"),
        ("os._exit(3)", "died 4 times.*status 3"),
    ],
    ids=range(10),
)
def test_a_failing_hook_stops_the_job_and_is_explained(tar, out, hook_file, body, message):
    with pytest.raises(DataprepError, match=message) as caught:
        dataprep.convert(tar, out, hook=hook_file(body), workers=1)
    assert "task.py" not in str(caught.value)
    with pytest.raises(DataprepError, match=r"unfinished conversion|no such file"):
        open_reader(out)


@pytest.mark.parametrize(
    "options",
    [
        {"records_per_file": 25},
        {"shard_size": "2kB", "compression": "none"},
        {"shard_size": 1500, "records_per_file": 30, "format": "tfrecord", "compression": "gzip"},
    ],
    ids=str,
)
def test_shards_keep_their_limits_and_their_bytes_on_any_workers(tmp_path, tar, files, options):
    def uneven(file, name):
        return [data := file.read()] * (len(data) % 3)

    for workers in (1, 3):
        dataprep.convert(tar, tmp_path / str(workers), hook=uneven, workers=workers, **options)
    out = tmp_path / "1"
    assert tree(out) == tree(tmp_path / "3")
    assert records_of(out) == [data for _, data in files for _ in range(len(data) % 3)]
    if "shard_size" in options:
        assert all(path.stat().st_size <= 2000 for path in (out / "data").iterdir())
    else:
        assert {len(shard) for shard in shard_records(out)[:-1]} == {25}


def test_several_archives_of_any_compression(tmp_path, out):
    groups = [sorted_files(30, seed=seed) for seed in range(4)]
    for number, (mode, files) in enumerate(zip(("", "gz", "bz2", "xz"), groups, strict=True)):
        write_tar(tmp_path / f"{number}.tar", files, f"w:{mode}")
    dataprep.convert(f"{tmp_path}/*.tar", out, hook=content)
    assert records_of(out) == [data for files in groups for _, data in files]


def test_a_compressed_tar_keeps_all_workers_busy(tmp_path, out, files, hook_file):
    hook = hook_file("""
        def prepare_data(file, name):
            os.makedirs(f"{HERE}/workers/{os.getpid()}", exist_ok=True)
            while len(os.listdir(f"{HERE}/workers")) < 3:
                time.sleep(0.01)
            return file.read()
    """)
    dataprep.convert(write_tar(tmp_path / "in.tgz", files, "w:gz"), out, hook=hook, workers=3)
    assert records_of(out) == [data for _, data in files]


def test_a_cut_archive_commits_nothing_but_a_limit_never_reaches_the_cut(tar, out, files):
    tar.write_bytes(tar.read_bytes()[:60_000])
    with pytest.raises(DataprepError, match="archive is cut"):
        dataprep.convert(tar, out, hook=content, on_error="skip")
    assert not (out / "manifest.json").exists()
    dataprep.convert(tar, out, hook=content, limit=5, overwrite=True)
    assert records_of(out) == [data for _, data in files[:5]]


def test_grouped_files(shared_data, out):
    def label(sample):
        return {"key": sample["__key__"], "label": int(sample["cls"]), "size": len(sample["png"])}

    tar = shared_data / "tars" / "sample.tgz"
    assert dataprep.convert(tar, out, hook=label, group_by_key=True).records == 90
    assert len({example["key"][0] for example in examples_of(out)}) == 90
    dataprep.convert(tar, out, group_by_key=True, limit=4, overwrite=True)
    assert [set(example) for example in examples_of(out)] == [{"__key__", "png", "cls"}] * 4


def test_resharding_and_changing_format_in_place(tar, out):
    dataprep.convert(tar, out, records_per_file=7)
    records, before = records_of(out), manifest_of(out)
    dataprep.convert(out, out, format="tfrecord", records_per_file=100, overwrite=True)
    assert shard_records(out) == [records[:100], records[100:]]
    assert [manifest_of(out)[k] for k in ("schema", "class_names")] == [
        before["schema"],
        before["class_names"],
    ]
    assert sorted(os.listdir(out / "data")) == ["data-00000.tfrecord", "data-00001.tfrecord"]
    dataprep.convert(out, out, hook=lambda record: record[::-1], overwrite=True)
    assert records_of(out) == [record[::-1] for record in records]


@pytest.fixture
def table(tmp_path):
    columns = {
        "id": np.arange(200),
        "x": np.arange(200) / 10,
        "user": [f"u{i % 40}" for i in range(200)],
    }
    pq.write_table(pa.table(columns), tmp_path / "t.parquet", row_group_size=64)
    return tmp_path / "t.parquet"


def test_the_hooks_of_a_table(table, out, caplog):
    def prepare_batch(batch):
        return batch.filter(pc.less(batch["id"], 150)).select(["id"])

    result = dataprep.convert(table, out, hook=prepare_batch)
    assert examples_of(out) == [{"id": [i]} for i in range(150)]
    assert (result.converted, result.dropped) == (150, 50)
    dataprep.convert(table, out, hook=lambda row: row, overwrite=True)
    by_row = examples_of(out)
    assert dataprep.convert(table, out, overwrite=True).narrowed == []
    assert examples_of(out) == by_row
    dataprep.convert(table, out, overwrite=True, exact="x", columns=["x"], limit=2)
    assert examples_of(out) == [{"x": [np.float64(x).tobytes()]} for x in (0, 0.1)]
    with pytest.raises(DataprepError, match="--exact names 'y'"):
        dataprep.convert(table, out, overwrite=True, exact="y")


def test_only_the_bad_rows_of_a_table_are_rejected(tmp_path, out):
    pq.write_table(
        pa.table({"x": [1e300 if i in (3, 70) else float(i) for i in range(99)]}),
        tmp_path / "t.parquet",
    )
    with pytest.raises(DataprepError, match=r"t\.parquet row 3: Column 'x'"):
        dataprep.convert(tmp_path / "t.parquet", out, float32="x")
    dataprep.convert(tmp_path / "t.parquet", out, on_error="skip", float32="x")
    assert examples_of(out) == [{"x": [i]} for i in range(99) if i not in (3, 70)]
    assert [entry["name"].split()[-1] for entry in open_reader(out).rejected()] == ["3", "70"]


def test_a_reader_that_comes_up_short_is_an_error(out):
    class Short(Reader):
        def create_shards(self):
            return {"s": (0, 500)}

        def read_records(self, task):
            return [b"x" for i in range(task.start, task.end) if i != 250]

    with pytest.raises(DataprepError, match="were asked for"):
        dataprep.convert(Short(), out)


@pytest.mark.parametrize("flat", [False, True])
def test_an_overwrite_is_asked_for_and_spares_what_is_not_ours(tar, out, files, flat):
    dataprep.convert(tar, out, hook=content, records_per_file=10, flat=flat)
    shards = out if flat else out / "data"
    with pytest.raises(DataprepError, match=r"already exists.*--overwrite"):
        dataprep.convert(tar, out, flat=flat)
    (notes := shards / "notes.txt").write_text("mine")
    if flat:  # With no manifest, nothing shows that the shards beside a stranger are ours.
        with pytest.raises(DataprepError, match=r"notes\.txt, which no --flat conversion wrote"):
            dataprep.convert(tar, out, flat=True, overwrite=True)
        notes = notes.rename(shards / ".notes")
    dataprep.convert(tar, out, hook=content, limit=3, flat=flat, overwrite=True)
    assert set(os.listdir(shards)) == {"data-00000.recordio", notes.name}
    assert file_records(shards / "data-00000.recordio") == [data for _, data in files[:3]]


@pytest.mark.parametrize("name", ["manifest.json", "data/data-00000.recordio"])
def test_a_strangers_file_under_our_name_is_not_replaced(tar, out, name):
    (out / name).parent.mkdir(parents=True)
    (out / name).write_text("{}")
    with pytest.raises(DataprepError, match="is in the way"):
        dataprep.convert(tar, out, overwrite=True)
    assert (out / name).read_text() == "{}"


def test_append(tmp_path, out):
    first = write_tar(tmp_path / "1.tar", [("dog/1", b"a")])
    second = write_tar(tmp_path / "2.tar", [("cat/2", b"b"), ("dog/3", b"c")])
    dataprep.convert(first, out, format="tfrecord", append=True)
    for _ in range(2):
        assert dataprep.convert(second, out, append=True).records == 2
    assert [(e["data"], e["label"]) for e in examples_of(out)] == [
        ([b"a"], [0]),
        ([b"b"], [1]),
        ([b"c"], [0]),
    ]
    assert manifest_of(out)["class_names"] == ["dog", "cat"]
    before, third = read_all(open_reader(out)), write_tar(tmp_path / "3.tar", [("cat/4", b"d")])
    for hook, message in (
        (lambda f, n: {"data": b"", "filename": n, "label": 0.5}, "'label' is int64"),
        (
            lambda f, n: {"data": b"", "filename": n, "lable": 0},
            "'label' is missing, 'lable' is new",
        ),
    ):
        with pytest.raises(DataprepError, match=message):
            dataprep.convert(third, out, append=True, hook=hook)
        assert read_all(open_reader(out)) == before
    with pytest.raises(DataprepError, match="has the format 'tfrecord'"):
        dataprep.convert(second, out, append=True, format="recordio")


def test_a_shuffle_of_ten_times_its_memory(tmp_path, out):
    files = sorted_files(6000, classes=4, size=100)
    tar = write_tar(tmp_path / "in.tar", files)
    options = {"shuffle": True, "shuffle_memory": "60kB", "records_per_file": 1000}
    dataprep.convert(tar, out, seed=1, **options)
    examples = examples_of(out)
    assert sorted((e["filename"][0].decode(), e["data"][0]) for e in examples) == sorted(files)
    labels = np.array([example["label"][0] for example in examples]).reshape(6, 1000)
    assert all(abs(np.bincount(shard) - 250).max() < 55 for shard in labels)
    assert abs((labels[:, 1:] == labels[:, :-1]).mean() - 0.25) < 0.03
    dataprep.convert(tar, tmp_path / "same", seed=1, workers=1, **options)
    dataprep.convert(tar, tmp_path / "other", seed=2, **options)
    assert tree(tmp_path / "same") == tree(out)
    assert records_of(tmp_path / "other") != records_of(out)


def test_a_file_keeps_its_side_when_data_is_added(tmp_path, files):
    sides = []
    for name, chosen in (("few", files[::2]), ("all", files)):
        tar = write_tar(tmp_path / f"{name}.tar", chosen)
        dataprep.convert(
            tar, tmp_path / name, hook=content, split="train=0.7,val=0.3", shuffle=name == "all"
        )
        sides.append([set(read_all(open_reader(tmp_path / name / s))) for s in ("train", "val")])
    (train, val), (all_train, all_val) = sides
    assert train < all_train and val < all_val
    assert sorted([*all_train, *all_val]) == sorted(data for _, data in files)
    assert 20 < len(all_val) < 55


def test_rows_are_split_by_their_key(table, out, tmp_path):
    split = {"train": 0.5, "val": 0.5}
    with pytest.raises(DataprepError, match=r"--split-key.*id, x, user"):
        dataprep.convert(table, out, split=split)
    dataprep.convert(table, out, split=split, split_key="user")
    train, val = ({e["user"][0] for e in examples_of(out, side)} for side in split)
    assert train and val and not train & val
    assert sorted(e["id"][0] for e in examples_of(out)) == list(range(200))
    dataprep.convert(out, tmp_path / "again", split=split, split_key="user")
    assert records_of(tmp_path / "again", "val") == records_of(out, "val")
