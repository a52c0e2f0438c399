"""A source's own splits stay apart, in conversions and in loaders."""

import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dataprep
import readers
from readers import DataprepError
from tests.inline import inline  # noqa: F401
from tests.stored import examples_of, manifest_of


def make_files(root, *folders, count=2):
    for folder in folders:
        (root / folder).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            (root / folder / f"{number}.png").write_bytes(f"{folder}{number}".encode())
    return root


def name_only(file, filename):
    return {"filename": filename}


def sides(out):
    return {
        split: {
            example["filename"][0].decode().split("/")[0] for example in examples_of(out, split)
        }
        for split in manifest_of(out)["splits"]
    }


@pytest.mark.parametrize("hook", [None, name_only])
@pytest.mark.parametrize("packed", [False, True])
def test_split_folders_are_kept_unless_merged(tmp_path, hook, packed):
    source = make_files(tmp_path / "src", "train/cat", "train/dog", "val/cat", "val/dog")
    if packed:
        source = shutil.make_archive(str(tmp_path / "all"), "zip", source)
    dataprep.convert(source, tmp_path / "kept", hook=hook)
    assert sides(tmp_path / "kept") == {"train": {"train"}, "val": {"val"}}
    for name, options in {"none": {"split": "none"}, "flat": {"flat": True}}.items():
        result = dataprep.convert(source, tmp_path / name, hook=hook, **options)
        assert (result.records, result.splits) == (8, {})


@pytest.mark.parametrize("count", [2, 300])
def test_a_file_in_no_split_is_refused_however_late_the_splits_show(tmp_path, count):
    source = make_files(make_files(tmp_path / "src", "train", "val"), "extra", count=count)
    with pytest.raises(DataprepError, match=r"extra/0\.png.*--split none"):
        dataprep.convert(source, tmp_path / "out", hook=name_only)


def test_a_second_side_splits_an_updated_dataset_and_an_append_keeps_a_lone_one(tmp_path):
    source, out = make_files(tmp_path / "src", "train"), tmp_path / "out"
    assert dataprep.convert(source, out, hook=name_only, update=True).splits == {}
    dataprep.convert(make_files(source, "val"), out, hook=name_only, update=True)
    assert sides(out) == {"train": {"train"}, "val": {"val"}}
    more = make_files(tmp_path / "more", "val/new")
    assert dataprep.convert(more, out, hook=name_only, append=True).splits == {"val": 2}


def test_tables_and_tfx_folders_keep_their_sides_and_loaders_name_split(tmp_path):
    (tmp_path / "tables").mkdir()
    for number, name in enumerate(("train", "eval")):
        table = tmp_path / "tables" / f"{name}.parquet"
        pq.write_table(pa.table({"id": [number]}), table)
        dataprep.convert(table, tmp_path / "tfx" / f"Split-{name}", flat=True, format="tfrecord")
    for name in ("tables", "tfx"):
        dataprep.convert(tmp_path / name, out := tmp_path / f"{name}-out")
        assert [examples_of(out, side) for side in ("train", "eval")] == [
            [{"id": [n]}] for n in (0, 1)
        ]
    for name in ("tables", "tfx", "tfx-out"):
        with pytest.raises(DataprepError, match=r"splits .*train.*split='all'"):
            readers.RandomAccess(tmp_path / name)
        with pytest.raises(DataprepError, match="TaskQueue would mix"):
            readers.TaskQueue(tmp_path / name)
        assert readers.TaskQueue(tmp_path / name, split="all").get("worker")
        assert len(readers.RandomAccess(tmp_path / name, split="all")) == 2
        assert len(readers.RandomAccess(readers.open_reader(tmp_path / name, split="all"))) == 2
    assert readers.RandomAccess(tmp_path / "tfx", split="eval", decode=True)[0]["id"] == [1]
    dataprep.export(tmp_path / "tables", tmp_path / "one.parquet", workers=1)
    rows = pq.read_table(tmp_path / "one.parquet").to_pylist()
    assert rows == [{"id": 1, "split": "eval"}, {"id": 0, "split": "train"}]


def test_splits_of_any_name_survive_an_export_and_back(tmp_path):
    pq.write_table(pa.table({"id": range(20)}), tmp_path / "t.parquet")
    dataprep.convert(tmp_path / "t.parquet", tmp_path / "a", split="x=0.5,y=0.5", split_key="id")
    dataprep.export(tmp_path / "a", tmp_path / "table", workers=1)
    dataprep.convert(tmp_path / "table", tmp_path / "b")
    for side in "xy":
        assert examples_of(tmp_path / "b", side) == examples_of(tmp_path / "a", side) != []


def test_folder_keys_that_plain_bytes_cannot_hold_are_not_dropped_unasked(tmp_path):
    source = make_files(tmp_path / "src", "a")
    dataprep.convert(source, tmp_path / "raw" / "day=1", hook=lambda f, name: b"\xff", flat=True)
    with pytest.raises(DataprepError, match="name the shard files"):
        dataprep.convert(tmp_path / "raw", tmp_path / "out")
    assert (
        dataprep.convert([*(tmp_path / "raw").glob("*/*.recordio")], tmp_path / "out").records == 2
    )


def test_an_append_that_nothing_can_check_is_refused(tmp_path):
    source = make_files(tmp_path / "src", "train", "val")
    more, out = make_files(tmp_path / "more", "new"), tmp_path / "out"
    dataprep.convert(source, out, hook=name_only)
    with pytest.raises(DataprepError, match="doesn't record its split's shares"):
        dataprep.convert(more, out, hook=name_only, append=True, split="train=0.5,val=0.5")
    dataprep.convert(source, out := tmp_path / "merged", hook=name_only, split="none")
    with pytest.raises(DataprepError, match="only the new ones are plain bytes"):
        dataprep.convert(more, out, hook=lambda file, name: file.read(), append=True)


def test_a_partition_with_a_dot_is_not_taken_for_an_archive_of_one_side(tmp_path):
    for host in ("dev", "test", "www"):
        (folder := tmp_path / f"logs/host={host}.example.com").mkdir(parents=True)
        (folder / "rows.csv").write_text("a,b\n1,2\n")
    result = dataprep.convert(tmp_path / "logs", tmp_path / "out", workers=1)
    assert (result.records, result.splits) == (3, {})


def test_an_append_cannot_put_its_folders_in_place_of_the_datasets_rule(tmp_path):
    source, out = make_files(tmp_path / "src", "train", "val"), tmp_path / "out"
    more, rule = make_files(tmp_path / "more", "train/new", "val/new"), "train=0.5,val=0.5"
    dataprep.convert(source, out, hook=name_only, split=rule)
    with pytest.raises(DataprepError, match="Give the same"):
        dataprep.convert(more, out, hook=name_only, append=True)
    assert dataprep.convert(more, out, hook=name_only, append=True, split=rule).total_records == 8
