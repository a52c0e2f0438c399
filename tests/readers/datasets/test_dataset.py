import contextlib
import json
import pickle
import shutil
from pathlib import Path

import pytest

import dataprep
from readers import CorruptDataError, DataprepError, Task, open_reader, recordio, tfrecord
from tests.archives import write_tar
from tests.stored import manifest_of, parse, read_all, records_of

FIXTURES = Path(__file__).parents[2] / "fixtures" / "dataset-v1"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dataset")
    files = [(f"{i:03}", b"%03d" % i * 90_000) for i in range(90)]
    options = {"records_per_file": 30, "compression": "none"}
    dataprep.convert(write_tar(folder / "in.tar", files), folder / "out", reader="tar", **options)
    return folder / "out"


@pytest.fixture
def dataset(original, tmp_path):
    return shutil.copytree(original, tmp_path / "moved")


def test_every_way_to_name_a_dataset(dataset):
    expected = records_of(dataset)
    shards = sorted((dataset / "data").iterdir())
    for uri in (
        dataset,
        f"{dataset}/",
        dataset / "data",
        f"{dataset}/data/*",
        shards,
        f"file://{dataset}",
    ):
        reader = pickle.loads(pickle.dumps(open_reader(uri)))
        assert read_all(reader, 7) == expected
        assert list(reader.metadata.schema) == ["data", "filename"]
    assert read_all(open_reader(shards[1])) == expected[30:60]
    assert str(dataset.parent) not in (dataset / "manifest.json").read_text()
    with pytest.raises(DataprepError, match="named twice"):
        open_reader([dataset, shards[0]])
    with pytest.raises(DataprepError, match="has records 0 to 30"):
        list(open_reader(dataset).read_records(Task(str(shards[0]), 5, 31)))


def test_a_bare_folder_of_another_tool(tmp_path):
    for name, writer in (("part-2", recordio.Writer), ("part-10", tfrecord.Writer)):
        with writer(tmp_path / name) as file:
            file.write(name.encode())
    (tmp_path / "part-3").touch()
    (tmp_path / "_SUCCESS").touch()
    (tmp_path / ".part-2.crc").write_bytes(b"crc\0")
    for uri in (tmp_path, f"{tmp_path}/*"):
        assert read_all(open_reader(uri)) == [b"part-2", b"part-10"]
    assert open_reader(tmp_path).skipped == {"hidden files": 2}
    (tmp_path / "notes").write_text("not a shard, so it must not be passed over in silence")
    with pytest.raises(DataprepError, match="notes: at offset 0"):
        read_all(open_reader(tmp_path))


def flip(shard, other):
    data = bytearray(shard.read_bytes())
    data[len(data) // 2] ^= 4
    shard.write_bytes(data)


DAMAGE = {
    "missing": lambda shard, other: shard.unlink(),
    "cut": lambda shard, other: shard.write_bytes(shard.read_bytes()[:-9]),
    "grown": lambda shard, other: shard.write_bytes(shard.read_bytes() + b"\0"),
    "swapped": lambda shard, other: shutil.copy(other, shard),
    "flipped": flip,
    "unindexed": lambda shard, other: (shard.parent.parent / "index" / "data-00001").unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_reading_and_verify_name_a_damaged_shard(dataset, damage):
    _, shard, other = sorted((dataset / "data").iterdir())
    assert shard.stat().st_size == other.stat().st_size
    DAMAGE[damage](shard, other)
    with pytest.raises(CorruptDataError, match="data-00001"):
        read_all(open_reader(dataset))
    result = dataprep.verify(dataset, workers=1)
    assert (list(result.problems), result.records, result.ok) == ([str(shard)], 60, False)


def test_verify_sees_strays_and_a_compressed_files_trailer(tmp_path):
    out = shutil.copytree(FIXTURES / "tfrecord-gzip", tmp_path / "out")
    assert dataprep.verify(out, workers=1).ok
    shard = out / "data" / "data-00000.tfrecord.gz"
    shutil.copy(shard, out / "data" / "copy")
    shard.write_bytes(shard.read_bytes()[:-1] + b"\x01")
    assert list(dataprep.verify(out, workers=1).problems) == [
        str(out / "data" / "copy"),
        str(shard),
    ]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.update(version=4), "version 4.*Upgrade dataprep"),
        (lambda m: m["shards"].pop(), "hold 60 records instead of 90"),
        (lambda m: m["shards"][0].update(path="../../etc/passwd"), "not inside the dataset"),
        (lambda m: m["shards"][0].update(path="/etc/passwd"), "not inside the dataset"),
        (lambda m: m["shards"][0].update(index_path="data/../../x"), "not inside the dataset"),
        (lambda m: m.update(rejected="s3://bucket/key"), "not inside the dataset"),
        (lambda m: m["shards"][0].update(path=m["shards"][1]["path"]), "lists a file twice"),
        (lambda m: m["shards"][0].update(size="big"), "is not valid"),
        (lambda m: m.pop("format"), "lacks 'format'"),
    ],
)
def test_a_wrong_manifest_is_refused(dataset, change, message):
    manifest = manifest_of(dataset)
    change(manifest)
    (dataset / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(DataprepError, match=message):
        open_reader(dataset)


def test_an_emptied_manifest_is_damage_and_not_a_bare_folder(dataset):
    (dataset / "manifest.json").write_text("")
    with pytest.raises(CorruptDataError, match=r"manifest\.json is damaged"):
        open_reader(dataset)


@pytest.mark.parametrize("name", ["recordio", "tfrecord-gzip"])
def test_version_1_datasets_open(name):
    reader = open_reader(FIXTURES / name)
    examples = sorted(map(parse, read_all(reader, 2)), key=lambda example: example["filename"])
    assert examples == [
        {"data": [b"file %d" % i], "filename": [b"%s/%d.txt" % (animal, i)], "label": [i // 10]}
        for animal, numbers in ((b"cat", range(10)), (b"dog", range(10, 20)))
        for i in numbers
    ]
    assert reader.metadata.class_names == ["cat", "dog"]
    assert reader.metadata.schema["label"].kind == "int64"
    if name == "recordio":
        val = [
            parse(record)["filename"][0]
            for record in read_all(open_reader(FIXTURES / name / "val"))
        ]
        assert 0 < len(val) < 20
        assert reader.splits == ["train", "val"]


def places_in(value):
    """Each container in a JSON value, with each of its keys."""
    keys = value if isinstance(value, dict) else range(len(value)) if type(value) is list else ()
    for key in list(keys):
        yield value, key
        yield from places_in(value[key])


@pytest.mark.parametrize("name", ["recordio", "tfrecord-gzip"])
def test_any_value_anywhere_in_a_manifest_gives_the_records_or_a_refusal(name, tmp_path):
    folder = shutil.copytree(FIXTURES / name, tmp_path / "set")
    manifest, expected = manifest_of(folder), read_all(open_reader(folder))
    shard = manifest["shards"][0]["path"]
    paths = [shard.partition("/")[0], f"{shard}/x"]
    for container, key in places_in(manifest):
        right = container[key]
        for container[key] in [None, True, -1, 2**70, 0.5, "", "é", *paths, [], [[1]], {"a": {}}]:
            (folder / "manifest.json").write_text(json.dumps(manifest))
            with contextlib.suppress(DataprepError):
                reader = open_reader(folder)
                assert read_all(reader) == expected
                assert all(type(label) is str for label in reader.metadata.class_names or ())
                assert all(type(job["id"]) is str for job in reader.manifest.conversions)
                list(reader.rejected())
        container[key] = right
