"""Shard folders as other tools leave them: TFDS's, Spark's `key=value` ones, and numbered files."""

import json
import shutil

import pyarrow.parquet as pq
import pytest

import dataprep
import readers
from readers import DataprepError, open_reader, tfrecord
from readers.datasets.folder_keys import with_folder_keys
from readers.io.numbering import check_numbering
from tests import commands
from tests.readers.examples import protos
from tests.stored import read_all


def write(path, *numbers, **features):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tfrecord.Writer(path) as writer:
        for number in numbers:
            writer.write(protos.serialize(id=[number], **features))


def ids(reader):
    return sorted(protos.parse(record)["id"][1][0] for record in read_all(reader))


@pytest.fixture
def tfds(tmp_path):
    """Write shards with the names and side files of TensorFlow Datasets 4.9."""
    folder = tmp_path / "digits" / "1.0.0"
    splits = {"train": [[0, 1], [2, 3]], "test-hard": [[4]]}
    for split, shards in splits.items():
        for at, numbers in enumerate(shards):
            name = f"digits-{split}.tfrecord-{at:05}-of-{len(shards):05}"
            write(folder / name, *numbers, label=[1])
    listed = [{"name": n, "shardLengths": [str(len(s)) for s in splits[n]]} for n in splits]
    (folder / "dataset_info.json").write_text(json.dumps({"name": "digits", "splits": listed}))
    (folder / "features.json").write_text("{}")
    (folder / "label.labels.txt").write_text("zero\none\n")
    return folder


def test_tfds_keeps_its_splits_and_classes(tfds, tmp_path):
    assert ids(open_reader(tfds, split="train")) == [0, 1, 2, 3]
    assert open_reader(tfds.parent).skipped == {"side files": 3}
    with pytest.raises(DataprepError, match=r"no split .val.*test-hard"):
        open_reader(tfds, split="val")
    result = dataprep.convert(tfds, tmp_path / "out", workers=1)
    assert (result.splits, result.skipped) == ({"train": 4, "test-hard": 1}, 3)
    converted = open_reader(tmp_path / "out", split="test-hard")
    assert (ids(converted), converted.metadata.class_names) == ([4], ["zero", "one"])


def test_tfds_that_lost_records_is_refused(tfds):
    write(tfds / "digits-train.tfrecord-00001-of-00002", 2)
    with pytest.raises(DataprepError, match=r"00001-of-00002 holds 1 record, .* lists 2"):
        open_reader(tfds).create_shards()
    (tfds / "digits-test-hard.tfrecord-00000-of-00001").unlink()
    with pytest.raises(DataprepError, match=r"test-hard\S* is missing"):
        open_reader(tfds)


def test_without_listed_splits_the_names_tell_them(tfds):
    splits = open_reader(tfds).splits
    next(tfds.rglob("dataset_info.json")).write_text("{}")
    assert sorted(open_reader(tfds).splits) == sorted(splits) != []


def test_two_versions_are_not_mixed(tfds):
    shutil.copytree(tfds, tfds.with_name("2.0.0"))
    with pytest.raises(DataprepError, match="several datasets or versions"):
        open_reader(tfds.parent)


def test_a_gap_is_refused_unless_the_files_were_chosen(tmp_path):
    for number in (0, 1, 3):
        write(tmp_path / f"train-{number:05}-of-00004", number)
    for source in (tmp_path, f"{tmp_path}/train-*", sorted(tmp_path.iterdir())):
        with pytest.raises(DataprepError, match="train-00002-of-00004 is missing"):
            open_reader(source)
    assert ids(open_reader(f"{tmp_path}/train-0000[01]-*")) == [0, 1]
    assert ids(open_reader(tmp_path / "train-00003-of-00004")) == [3]
    assert ids(open_reader(sorted(tmp_path.iterdir()), reader="dataset")) == [0, 1, 3]


def test_a_gap_among_table_files_is_refused(tmp_path):
    (tmp_path / "train-00000-of-00002.jsonl").write_text('{"a": 1}\n')
    with pytest.raises(DataprepError, match=r"train-00001-of-00002\.jsonl is missing"):
        open_reader(tmp_path)


def test_numbers_may_start_at_one():
    check_numbering(["a-00001-of-00002.x", "a-00002-of-00002.x", "b-00000-of-00001.x"])
    with pytest.raises(DataprepError, match="a-00001-of-00003"):
        check_numbering(["a-00002-of-00003", "a-00003-of-00003"])


def test_folder_keys_become_features_when_decoded_or_converted(tmp_path):
    source = tmp_path / "in"
    write(source / "origin=A%2FB" / "day=-1" / "part-0", 0)
    write(source / "origin=__HIVE_DEFAULT_PARTITION__" / "day=300" / "part-0", 1)
    expected = [
        {"id": ("int64", [0]), "origin": ("bytes", [b"A/B"]), "day": ("int64", [-1])},
        {"id": ("int64", [1]), "day": ("int64", [300])},
    ]
    assert read_all(open_reader(source)) == [protos.serialize(id=[n]) for n in (0, 1)]
    assert list(map(protos.parse, read_all(with_folder_keys(open_reader(source))))) == expected
    assert "A/B" in commands.run("head", source).stdout
    assert {"origin", "day"} <= set(dataprep.stats(source, workers=1).features)
    rows = [{"id": 0, "origin": b"A/B", "day": -1}, {"id": 1, "origin": None, "day": 300}]
    assert readers.to_arrow(source).read_all().to_pylist() == rows
    dataprep.export(source, tmp_path / "rows.parquet", workers=1)
    assert pq.read_table(tmp_path / "rows.parquet").to_pylist() == rows
    dataprep.convert(source, tmp_path / "out", workers=1)
    assert list(map(protos.parse, read_all(open_reader(tmp_path / "out")))) == expected
