"""Raw data as people have it, converted with no hook."""

import gzip
import io
import json
import zipfile

import cramjam
import pyarrow as pa
import pyarrow.orc
import pyarrow.parquet as pq
import pytest

import dataprep
from readers import DataprepError
from tests import commands
from tests.archives import write_tar
from tests.inline import inline  # noqa: F401
from tests.stored import examples_of, manifest_of, records_of

LINES = b'{"n": 1}\n{"n": 2}\n'


def tar_of(files):
    with io.BytesIO() as buffer:
        write_tar(None, files.items(), fileobj=buffer)
        return buffer.getvalue()


def zip_of(files, **options):
    with io.BytesIO() as buffer:
        with zipfile.ZipFile(buffer, "w", **options) as archive:
            for name, data in files.items():
                archive.writestr(name, data)
        return buffer.getvalue()


def zip_with_raw_names(*names):
    """As macOS and Windows write them, with no flag for UTF-8."""
    blanks = [letter * len(name) for letter, name in zip("QW", names, strict=True)]
    data = zip_of(dict.fromkeys(blanks, b"x"))
    for blank, name in zip(blanks, names, strict=True):
        data = data.replace(blank.encode(), name)
    return data


def stored(write):
    sink = pa.BufferOutputStream()
    write(pa.table({"n": [1, 2]}), sink)
    return sink.getvalue().to_pybytes()


def zstd(data):
    return bytes(cramjam.zstd.compress(data))


@pytest.fixture
def save(tmp_path):
    """Write files, and return the first file or folder on their paths."""

    def write(files):
        for name, data in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(data)
        return tmp_path / next(iter(files)).partition("/")[0]

    return write


def labelled(out, split=None):
    names = manifest_of(out)["class_names"]
    return {
        one["filename"][0].decode(): [names[label] for label in one.get("label", ())]
        for one in examples_of(out, split)
    }


TABLES = {
    "jsonl.zst": {"t.jsonl.zst": zstd(LINES[:5]) + zstd(LINES[5:])},
    "json.gz folder": {f"t/{n}.json.gz": gzip.compress(b'{"n": %d}\n' % n) for n in (1, 2)},
    "csv.zip": {"t.csv.zip": zip_of({"t.csv": "n\n1\n2\n"}, compression=zipfile.ZIP_DEFLATED)},
    "parquet in a tar": {"t.tar.zst": zstd(tar_of({"d/t.parquet": stored(pq.write_table)}))},
    "orc": {"t/000000_0": stored(pyarrow.orc.write_table), "t/_SUCCESS": b""},
}


@pytest.mark.parametrize("name", TABLES)
def test_a_table_is_read_as_rows(save, out, name):
    dataprep.convert(save(TABLES[name]), out)
    assert examples_of(out) == [{"n": [1]}, {"n": [2]}]


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.7z", b"7z\xbc\xaf\x27\x1c"),
        ("a.rar", b"Rar!\x1a\x07\0"),
        ("a.jsonl.lz4", b"\x04\x22\x4d\x18"),
        ("part-0", b"Obj\x01" + bytes(40)),
        ("a.xlsx", zip_of({"xl/workbook.xml": ""})),
        ("a.h5", b"\x89HDF\r\n\x1a\n"),
        ("a.rec", b"\x0a\x23\xd7\xce" + bytes(40)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_container_is_never_one_record_unless_asked(save, out, name, data):
    with pytest.raises(DataprepError, match=rf"{name}.*--reader folder"):
        dataprep.convert(source := save({name: data}), out)
    dataprep.convert(source, out, reader="folder")
    assert examples_of(out)[0]["data"] == [data]


@pytest.mark.parametrize(
    "files",
    [{"t/a.json.gz": gzip.compress(LINES)}, {"t/a.json": LINES}],
    ids=lambda files: next(iter(files)),
)
def test_a_hook_for_files_still_gets_whole_files(save, out, files):
    dataprep.convert(save(files), out, hook=lambda file, filename: file.read())
    assert records_of(out) == list(files.values())


def test_imagenets_tar_of_tars(save, out):
    inner = {f"{c}.tar": tar_of({f"{c}_{i}.JPEG": b"x" for i in range(2)}) for c in ("n1", "n2")}
    with pytest.raises(DataprepError, match="--nested"):
        dataprep.convert(source := save({"train.tar": tar_of(inner)}), out)
    dataprep.convert(source, out, nested=True)
    assert labelled(out) == {f"{c}/{c}_{i}.JPEG": [c] for c in ("n1", "n2") for i in range(2)}


def test_archives_nest_to_a_stated_depth(save, out):
    data = tar_of({"1.png": b"x"})
    for _ in range(4):
        data = zip_of({"inner.zip" if data.startswith(b"PK") else "inner.tar": data})
    with pytest.raises(DataprepError, match="4"):
        dataprep.convert(save({"deep.zip": data}), out, nested=True)


def test_sides_come_from_folders_and_are_no_classes(save, out):
    pictures = {f"set/{s}/{c}/1.png": b"x" for s in ("train", "test") for c in ("ant", "cow")}
    others = {"set/README.md": b"x", "set/train/ant/Thumbs.db": b"x"}
    result = dataprep.convert(save({"a.tar": tar_of(pictures | others)}), out)
    assert (result.records, result.skipped) == (4, 2)
    for side in ("train", "test"):
        assert labelled(out, side) == {f"set/{side}/{c}/1.png": [c] for c in ("ant", "cow")}


def test_sides_come_from_a_column_that_the_hook_made(save, out):
    def by_time(row):
        return {"month": row["month"], "side": "train" if row["month"] < 11 else "val"}

    dataprep.convert(save({"t.csv": b"month\n1\n11\n2\n"}), out, hook=by_time, split_by="side")
    months = [[one["month"] for one in examples_of(out, side)] for side in ("train", "val")]
    assert months == [[[1], [2]], [[11]]]


KAGGLE = {"train/a1.jpg": b"1", "train/b2.jpg": b"2", "train/c3.jpg": b"3"}


@pytest.mark.parametrize(
    "sheet",
    [
        "id,label,age\na1,pug,3\nb2,husky,5\nlost,pug,1\n",
        "\ufeffMy dogs\r\n\r\nImage;Label;age\r\na1.jpg;pug;3\r\n;;\r\n"
        "b2.jpg;husky;5\r\nlost.jpg;pug;1\r\n",
    ],
    ids=["clean", "as saved"],
)
def test_a_kaggle_zip_with_its_labels_inside(save, out, sheet):
    source = save({"dogs.zip": zip_of(KAGGLE | {"labels.csv": sheet})})
    options = {"allow_missing": True}
    result = dataprep.convert(source, out, annotations="labels.csv", reader_options=options)
    assert labelled(out) == {"train/a1.jpg": ["pug"], "train/b2.jpg": ["husky"], "train/c3.jpg": []}
    assert [one.get("age") for one in examples_of(out)] == [[3], [5], None]
    assert result.unmatched == {"files with no row": 1, "rows with no file": 1}


def test_edited_annotations_update_only_their_files(save, out):
    def hook(file, filename, annotations):
        return {"name": filename, "ages": [row["age"] for row in annotations]}

    source, sheet = save(KAGGLE), save({"ages.csv": b"id,age\na1,3\na1,4\nb2,5\nc3,6\n"})
    dataprep.convert(source, out, hook=hook, annotations=sheet)
    sheet.write_text("id,age\na1,3\na1,4\nb2,9\nc3,6\n")
    result = dataprep.convert(source, out, hook=hook, annotations=sheet, update=True)
    assert (result.changes["changed"], result.changes["unchanged"]) == (1, 2)
    assert sorted(one["ages"] for one in examples_of(out)) == [[3, 4], [6], [9]]


def test_coco(save, out):
    coco = {
        "images": [{"id": n, "file_name": f"{n}.jpg", "width": 8, "height": 6} for n in (1, 2)],
        "categories": [{"id": 18, "name": "dog"}, {"id": 1, "name": "person"}],
        "annotations": [
            {"image_id": 1, "category_id": 18, "bbox": [0, 1, 2, 3]},
            {"image_id": 1, "category_id": 1, "bbox": [4, 4.5, 1, 1]},
        ],
    }
    source = save({"val2017.zip": zip_of({"val2017/1.jpg": b"1", "val2017/2.jpg": b"2"})})
    dataprep.convert(source, out, annotations=save({"instances.json": json.dumps(coco).encode()}))
    assert labelled(out) == {"val2017/1.jpg": ["dog", "person"], "val2017/2.jpg": []}
    assert examples_of(out)[0]["bbox"] == [0, 1, 2, 3, 4, 4.5, 1, 1]


@pytest.mark.slow
def test_tensorflow_parses_the_three_layouts(save, tmp_path):
    import tensorflow as tf

    inner = {f"{c}.tar": tar_of({f"{c}_0.JPEG": c.encode()}) for c in ("n1", "n2")}
    dogs = zip_of({"train/a.jpg": b"n1", "train/b.jpg": b"n2", "labels.csv": "id,label\na,x\nb,y"})
    coco = {
        "images": [{"id": n, "file_name": f"{n}.jpg", "width": 8, "height": 6} for n in (0, 1)],
        "categories": [{"id": 1, "name": "person"}, {"id": 18, "name": "dog"}],
        "annotations": [
            {"image_id": n, "category_id": kind, "bbox": [0, 1, 2, 3]}
            for n, kind in enumerate((1, 18))
        ],
    }
    boxes = save({"instances.json": json.dumps(coco).encode()})
    jobs = [
        (save({"train.tar": tar_of(inner)}), "--nested"),
        (save({"dogs.zip": dogs}), "--annotations=labels.csv"),
        (save({"val.zip": zip_of({"0.jpg": b"n1", "1.jpg": b"n2"})}), f"--annotations={boxes}"),
    ]
    features = {"data": tf.io.FixedLenFeature([], "string"), "label": tf.io.RaggedFeature("int64")}
    for source, flag in jobs:
        out = tmp_path / source.stem
        commands.succeed("convert", source, out, flag, "--format", "tfrecord")
        (records,) = tf.data.TFRecordDataset(list(out.glob("data/*.tfrecord"))).batch(9)
        parsed = tf.io.parse_example(records, features)
        assert parsed["data"].numpy().tolist() == [b"n1", b"n2"]
        assert parsed["label"].to_list() == [[0], [1]]


def test_classes_fix_the_numbers_and_merge_datasets(save, tmp_path, out):
    train, test = tmp_path / "train-data", tmp_path / "test-data"
    dataprep.convert(save({f"a/{name}/1": b"" for name in ("ant", "bee", "cow")}), train)
    dataprep.convert(source := save({"b/cow/2": b"", "b/bee/2": b""}), out, classes=train)
    assert [one["label"] for one in examples_of(out)] == [[1], [2]]
    with pytest.raises(DataprepError, match="cow"):
        dataprep.convert(source, test, classes="ant,bee")
    dataprep.convert(source, test)
    dataprep.convert([train, test], out, overwrite=True)
    assert all(name.startswith(label) for name, (label,) in labelled(out).items())


def test_zip_names_as_other_systems_write_them(save, out):
    def classes(*names, **options):
        dataprep.convert(
            save({"a.zip": zip_with_raw_names(*names)}), out, overwrite=True, **options
        )
        return manifest_of(out)["class_names"]

    assert classes("flöte/1.png".encode(), b"geige/2.png") == ["flöte", "geige"]
    assert classes(b"cats\\01.png", b"dogs\\02.png") == ["cats", "dogs"]
    chinese = ["猫咪/01.png".encode("gbk"), "小狗/02.png".encode("gbk")]
    with pytest.raises(DataprepError, match="name_encoding"):
        classes(*chinese)
    assert sorted(classes(*chinese, reader_options={"name_encoding": "gbk"})) == ["小狗", "猫咪"]


def test_a_zip_member_that_lies_about_its_size_is_refused(save, out):
    data = bytearray(zip_of({"a/1": bytes(20_000_000)}, compression=zipfile.ZIP_BZIP2))
    size = (20_000_000).to_bytes(4, "little")
    assert data.count(size) == 2
    with pytest.raises(DataprepError, match="a/1"):
        dataprep.convert(save({"a.zip": data.replace(size, b"\x10\0\0\0")}), out)
