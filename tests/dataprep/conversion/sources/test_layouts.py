"""Sources as they are published: each gives the right records, or a remedy that does."""

import gzip
import json
import re
import shlex
import unicodedata
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest

import readers
from dataprep import convert
from readers import DataprepError
from readers.files.annotations import join
from tests.archives import write_tar
from tests.inline import inline  # noqa: F401
from tests.stored import examples_of, manifest_of

OUT = Path("out")
NFC, NFD = (unicodedata.normalize(form, "café") for form in ("NFC", "NFD"))


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def put(names, content=None):
    """Write files that hold their own names, unless `content` is given."""
    for name in names.split() if isinstance(names, str) else names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(
            content if isinstance(content, bytes) else (content or name).encode()
        )


def records(source, **options):
    convert(source, OUT, sync=False, **{"overwrite": "append" not in options, **options})
    return examples_of(OUT)


def labels(source, **options):
    """Convert, and return the class name of each file by its base name."""
    found = records(source, **options)
    names = readers.open_reader(OUT).metadata.class_names
    return {
        one["filename"][0].decode().rpartition("/")[2]: (
            names[one["label"][0]] if one.get("label") else None
        )
        for one in found
    }


def samples(source, **options):
    """Convert with --group-by-key, and return each sample's files by feature."""
    return {
        one.pop("__key__")[0].decode(): {k: v[0].decode() for k, v in one.items() if v}
        for one in records(source, group_by_key=True, **options)
    }


def refusal(source, **options):
    with pytest.raises(DataprepError) as caught:
        records(source, **options)
    return str(caught.value)


def named_annotations(message):
    return shlex.split(re.search(r"--annotations (\S+),", message)[1])[0]


@pytest.mark.parametrize("classes", [None, "n01,n02"])
def test_a_level_that_all_files_share_is_no_class(classes):
    put("t/n01/images/a.JPEG t/n01/images/b.JPEG t/n02/images/c.JPEG")
    assert labels("t", classes=classes) == {"a.JPEG": "n01", "b.JPEG": "n01", "c.JPEG": "n02"}
    assert labels("t/n01") == {"a.JPEG": None, "b.JPEG": None}


def test_tiny_imagenet():
    ids = [f"n{number:02}" for number in range(20)]
    for id in ids:
        put(f"tiny/train/{id}/images/{id}_0.JPEG tiny/train/{id}/{id}_boxes.txt")
    put("tiny/wnids.txt tiny/words.txt tiny/test/images/test_0.JPEG")
    put("tiny/val/images/val_0.JPEG tiny/val/images/val_1.JPEG")
    put(
        "tiny/val/val_annotations.txt", "val_0.JPEG\tn07\t0\t3\t4\t6\nval_1.JPEG\tn02\t5\t5\t7\t9\n"
    )
    train, val = {f"{id}_0.JPEG": id for id in ids}, {"val_0.JPEG": "n07", "val_1.JPEG": "n02"}
    assert labels("tiny/train") == train
    tar = write_tar("tiny.tar", [(str(p), p.read_bytes()) for p in Path("tiny").rglob("*.*")])
    for source in ("tiny", tar):
        table = named_annotations(refusal(source))
        assert labels(source, annotations=table) == train | val | {"test_0.JPEG": None}
    options = {"annotation_label": "column1"}
    assert labels("tiny/val", annotations="val_annotations.txt", reader_options=options) == val


def test_one_class_alone_fits_the_known_classes():
    put("a/cat/1.jpg a/dog/2.jpg b/dog/3.jpg c/fox/images/4.jpg")
    assert labels("b", classes="cat,dog") == {"3.jpg": "dog"}
    assert labels("a", limit=1) == {"1.jpg": "cat"}
    records("a")
    assert labels("c", append=True) == {"1.jpg": "cat", "2.jpg": "dog", "4.jpg": "fox"}


def test_classes_of_another_level_are_not_appended():
    put("old/images/0.jpg t/n01/images/a.jpg t/n02/images/b.jpg")
    records("old", classes=["images"])
    assert "--overwrite" in refusal("t", append=True)


def test_a_file_outside_the_class_folders_needs_the_option():
    put("t/train/pos/1.txt t/train/neg/2.txt t/train/urls_pos.txt t/test/3.txt")
    assert "train/urls_pos.txt lies in no class folder" in refusal("t")
    found = labels("t", reader_options={"allow_missing": True})
    assert found == {"1.txt": "pos", "2.txt": "neg", "urls_pos.txt": None, "3.txt": None}


def test_classes_inside_classes_are_ambiguous():
    put("t/cat/1.jpg t/cat/extra/2.jpg t/dog/3.jpg")
    assert "'extra' or 'cat'" in refusal("t")
    assert labels("t", classes="cat,dog") == {"1.jpg": "cat", "2.jpg": "cat", "3.jpg": "dog"}


@pytest.mark.parametrize("form", ["{}.jpg", "img_{}.jpg", "pet.{}.jpg"])
def test_classes_may_number_their_files_alike(form):
    put([f"t/{name}/{form.format(number)}" for name in ("cat", "dog") for number in range(3)])
    assert [one["label"] for one in records("t")] == [[0]] * 3 + [[1]] * 3


def test_names_compare_in_one_form():
    names = [f"a/{NFC}/1.jpg", f"b/{NFD} /2.jpg", "b/tea/3.jpg"]
    tar = write_tar("x.tar", [(name, b"x") for name in names])
    expected = {"1.jpg": NFC, "2.jpg": NFC, "3.jpg": "tea"}
    assert labels(tar) == labels(tar, classes=["tea", NFD]) == expected
    put([f"s/{NFD}.jpg", "s/b.jpg"])
    put("l.csv", f"file,label\n{NFC}.jpg,{NFD} \nb.jpg,{NFC}\n")
    assert labels("s", annotations="l.csv") == {f"{NFD}.jpg": NFC, "b.jpg": NFC}


def test_classes_that_differ_in_case_must_be_listed():
    tar = write_tar("x.tar", [("A/1.jpg", b"1"), ("a/2.jpg", b"2")])
    assert "letter case" in refusal(tar)
    assert labels(tar, classes="a,A") == {"1.jpg": "A", "2.jpg": "a"}
    assert convert(OUT, "again").records == 2
    put("s/1.jpg s/2.jpg")
    put("l.csv", "file,label\n1.jpg,Cat\n2.jpg,cat\n")
    assert "letter case" in refusal("s", annotations="l.csv")


# For each layout: the key, the file of each feature, and the files that belong to no sample.
PAIRED = {
    "masks": ("#", {"images": "images/#.png", "masks": "masks/#.png"}, ""),
    "tails": ("#", {"images": "images/#.jpg", "masks": "masks/#_mask.png"}, ""),
    "voc": (
        "V/#",
        {"JPEGImages": "V/JPEGImages/#.jpg", "Annotations": "V/Annotations/#.xml"},
        "V/ImageSets/Main/train.txt",
    ),
    "yolo": (
        "train/#",
        {"images": "images/train/#.jpg", "labels": "labels/train/#.txt"},
        "data.yaml labels/train.cache labels/train/classes.txt",
    ),
    "roboflow": (
        "train/a.rf.#",
        {"images": "train/images/a.rf.#.jpg", "labels": "train/labels/a.rf.#.txt"},
        "README.dataset.txt",
    ),
    "cityscapes": (
        "train/ulm/ulm_#",
        {
            "leftImg8bit": "leftImg8bit/train/ulm/ulm_#_leftImg8bit.png",
            "gtFine_labelIds": "gtFine/train/ulm/ulm_#_gtFine_labelIds.png",
            "gtFine_polygons": "gtFine/train/ulm/ulm_#_gtFine_polygons.json",
        },
        "README",
    ),
    "pets": (
        "#",
        {"images": "images/#.jpg", "trimaps": "annotations/trimaps/#.png"},
        "annotations/list.txt",
    ),
    "carvana": ("train/#", {"images": "train/#.jpg", "masks": "train_masks/#_mask.gif"}, ""),
    "speech": ("p232_#", {"clean": "clean/p232_#.wav", "noisy": "noisy/p232_#.wav"}, ""),
    "webdataset": ("#", {"jpg": "#.jpg", "txt": "#.txt"}, ""),
    "dotted": ("#", {"in.png": "#.in.png", "out.png": "#.out.png"}, ""),
    "beside": ("#", {"tif": "#.tif", "mask.tif": "#_mask.tif"}, ""),
    "dotted stems": ("a.rf.x#", {"jpg": "a.rf.x#.jpg", "xml": "a.rf.x#.xml"}, ""),
}


@pytest.mark.parametrize("layout", PAIRED)
def test_files_that_pair_up_are_samples(layout):
    key, files, others = PAIRED[layout]
    expected = {
        key.replace("#", n): {feature: name.replace("#", n) for feature, name in files.items()}
        for n in "012"
    }
    names = [*others.split(), *(name for one in expected.values() for name in one.values())]
    tar = write_tar("x.tar", [(name, name.encode()) for name in sorted(names)])
    assert "--group-by-key" in refusal(tar)
    assert samples(tar) == expected
    assert manifest_of(OUT)["conversions"][0]["skipped"] == len(others.split())


def test_yolo_keeps_its_splits():
    for side in ("train", "val"):
        put(f"y/images/{side}/0.jpg y/labels/{side}/0.txt y/labels/{side}.cache y/{side}.txt")
    assert "--group-by-key" in refusal("y")
    assert samples("y")["val/0"] == {"images": "y/images/val/0.jpg", "labels": "y/labels/val/0.txt"}
    assert [one["__key__"] for one in examples_of(OUT, "train")] == [[b"train/0"]]


def test_folders_named_by_split_and_part_keep_their_splits():
    put("s/train/a.png s/trainannot/a.png s/val/b.png s/valannot/b.png s/test/c.png")
    assert "--group-by-key" in refusal("s")
    assert samples("s")["val/b"] == {"images": "s/val/b.png", "annot": "s/valannot/b.png"}
    for side, key in {"train": b"train/a", "val": b"val/b", "test": b"test/c"}.items():
        assert [one["__key__"] for one in examples_of(OUT, side)] == [[key]]


def test_annotation_files_give_the_splits_that_they_are_named_after():
    def describe(**sides):
        for side, clips in sides.items():
            put(f"v/{side}.tsv", "path\tvotes\n" + "".join(f"{clip}.mp3\t2\n" for clip in clips))

    def clips(side):
        return sorted(one["filename"][0].decode()[6] for one in examples_of(OUT, side))

    put("v/clips/a.mp3 v/clips/b.mp3 v/clips/c.mp3 v/clips/d.mp3")
    describe(train="abc", dev="d")
    options = {"annotations": named_annotations(refusal("v"))}
    records("v", **options)
    assert (clips("train"), clips("dev")) == (["a", "b", "c"], ["d"])
    describe(train="ab", dev="cd")
    convert("v", OUT, update=True, **options)
    assert (clips("train"), clips("dev")) == (["a", "b"], ["c", "d"])
    put("v/clips/e.mp3")
    options["reader_options"] = {"allow_missing": True}
    assert "clips/e.mp3, so the split is unknown" in refusal("v", **options)
    assert len(records("v", split="none", **options)) == 5


def test_the_remedy_for_an_annotation_table_works_as_typed():
    put("s/wavs/a.wav s/wavs/b.wav")
    put("s/metadata.csv", 'a|"Go," he said\nb|No\n')
    remedy = re.search(r"--reader-option (\w+)=(\S+)\.", refusal("s", annotations="metadata.csv"))
    found = records("s", annotations="metadata.csv", reader_options={remedy[1]: remedy[2]})
    assert [one["column1"] for one in found] == [[b'"Go," he said'], [b"No"]]


def test_an_image_with_no_objects_has_an_empty_list_of_boxes():
    put("c/a.jpg c/b.jpg")
    images = [{"id": 1, "file_name": "a.jpg"}, {"id": 2, "file_name": "b.jpg"}]
    objects = [{"image_id": 1, "bbox": [1, 2, 3, 4]}]
    put("coco.json", json.dumps({"images": images, "annotations": objects}))
    records("c", annotations="coco.json")
    assert readers.to_arrow(OUT).read_all()["bbox"].to_pylist() == [[[1, 2, 3, 4]], []]


def test_part_folders_are_never_classes():
    put("t/images/a.png t/masks/b.png u/images/0.png u/masks/0.png")
    put("v/train/a.png v/train_labels/a_L.png")
    assert all("don't look like classes" in refusal(source) for source in "tv")
    assert "--group-by-key" in refusal(["u/images", "u/masks"])
    assert "span sources" in refusal(["u/images", "u/masks"], group_by_key=True)
    with pytest.raises(DataprepError, match="--group-by-key"):
        readers.open_reader("u").tasks()
    assert labels("t", reader="folder") == {"a.png": "images", "b.png": "masks"}


def test_a_sample_that_lacks_a_file_needs_the_option():
    put("t/train/images/0.jpg t/train/masks/0.png t/test/images/0.jpg")
    assert samples("t", split="folders")["test/0"] == {"images": "t/test/images/0.jpg"}
    assert len(examples_of(OUT, "train")) == len(examples_of(OUT, "test")) == 1
    put("t/train/images/1.jpg")
    assert "'train/1' has no 'masks' file" in refusal("t", group_by_key=True)
    found = samples("t", reader_options={"allow_missing": "true"})
    assert found["train/1"] == {"images": "t/train/images/1.jpg"}


@pytest.mark.parametrize(
    "names",
    [
        "t/ds=1/000000_0 t/ds=2/000000_0",
        "t/train-images-idx3-ubyte.gz t/train-labels-idx1-ubyte.gz",
        "t/data.tar.gz.aa t/data.tar.gz.ab",
        "t/train/x.npy t/train/y.npy",
        "t/a.bin t/b.bin t/logo.png",
    ],
)
def test_files_of_no_known_kind_are_refused(names):
    put(names, gzip.compress(b"1\x01a\n2\x01b\n"))
    assert "--reader folder" in refusal("t")
    assert len(records("t", reader="folder")) == len(names.split())
    assert len(records("t", hook=lambda file, name: {"name": name})) == len(names.split())


def test_hives_text_files_are_read_as_the_refusal_says():
    put("t/ds=1/000000_0", "7\x01a\n8\x01b\n")
    assert "header=false" in refusal("t", reader="csv")
    found = records("t", reader="csv", reader_options={"header": False, "names": "n,x"})
    assert found == [{"n": [7], "x": [b"a"], "ds": [1]}, {"n": [8], "x": [b"b"], "ds": [1]}]


def test_numpy_archives_are_refused():
    np.savez("m.npz", x=np.zeros(5))
    assert "NumPy" in refusal("m.npz")


@pytest.mark.parametrize("name", ["part-0", "t.arrow"])
def test_legacy_arrow_streams_are_tables(name):
    table, options = pa.table({"a": [1, 2]}), pa.ipc.IpcWriteOptions(use_legacy_format=True)
    with pa.ipc.new_stream(name, table.schema, options=options) as stream:
        stream.write_table(table)
    assert records(name) == [{"a": [1]}, {"a": [2]}]


def test_hugging_face_image_folders():
    put("t/train/0.png t/train/1.png t/test/0.png")
    put("t/train/metadata.csv", "file_name,text\n0.png,a\n1.png,b\n")
    put("t/test/metadata.csv", "file_name,text\n0.png,c\n")
    found = records("t", annotations=named_annotations(refusal("t")))
    assert {one["filename"][0]: one["text"][0] for one in found} == {
        b"train/0.png": b"a",
        b"train/1.png": b"b",
        b"test/0.png": b"c",
    }
    assert len(records("t", reader_options={"members": "*.png"})) == 3


def test_librispeech():
    put("L/19/198/19-198-0.flac L/19/198/19-198-1.flac L/26/495/26-495-0.flac L/0_SPEAKERS.TXT")
    put("L/19/198/19-198.trans.txt", "19-198-0 HELLO THERE\n19-198-1 GOOD DAY, YOU\n")
    put("L/26/495/26-495.trans.txt", "26-495-0 BYE\n")
    found = records("L", annotations=named_annotations(refusal("L")))
    assert [(one["data"][0][-13:], one["text"][0]) for one in found] == [
        (b"19-198-0.flac", b"HELLO THERE"),
        (b"19-198-1.flac", b"GOOD DAY, YOU"),
        (b"26-495-0.flac", b"BYE"),
    ]


def test_whole_names_win_over_row_numbers_and_a_tie_is_refused():
    put("s/0.png s/1.png s/2.png")
    expected = {"0.png": "zero", "1.png": "one", "2.png": "two"}
    put("l.csv", "id,file,label\n0,2.png,two\n1,0.png,zero\n2,1.png,one\n")
    assert labels("s", annotations="l.csv") == expected
    assert [one["id"] for one in records("s", annotations="l.csv", group_by_key=True)] == [
        *([1], [2], [0])
    ]
    put("l.csv", "id,file,label\n0,2,two\n1,0,zero\n2,1,one\n")
    assert "annotation_key=file" in refusal("s", annotations="l.csv")
    assert labels("s", annotations="l.csv", reader_options={"annotation_key": "file"}) == expected


def test_a_file_with_no_row_needs_the_option():
    put("s/a.png s/b.png")
    put("l.csv", "file,label\na.png,cat\n")
    assert "no row for b.png" in refusal("s", annotations="l.csv")
    found = labels("s", annotations="l.csv", reader_options={"allow_missing": True})
    assert found == {"a.png": "cat", "b.png": None}


def test_coco_panoptic():
    put("c/1.jpg")
    segment = {"id": 5, "category_id": 3, "bbox": [1, 1, 2, 2], "area": 4, "iscrowd": 0}
    document = {
        "images": [{"id": 1, "file_name": "1.jpg", "width": 16, "height": 12}],
        "annotations": [{"image_id": 1, "file_name": "1.png", "segments_info": [segment]}],
        "categories": [{"id": 1, "name": "sea"}, {"id": 3, "name": "sky"}],
    }
    put("pan.json", json.dumps(document))
    assert labels("c", annotations="pan.json") == {"1.jpg": "sky"}
    [found] = examples_of(OUT)
    assert (found["bbox"], found["segment_id"]) == ([1, 1, 2, 2], [5])
    assert found["mask_file_name"] == [b"1.png"]


@pytest.mark.parametrize(("image", "sheet"), [("#.jpg", "lab/#.json"), ("#/a.jpg", "im/#/a.json")])
def test_each_annotation_file_looks_only_at_its_own_images(image, sheet):
    for n in map(str, range(40)):
        put(f"im/{image.replace('#', n)}")
        images = [{"id": int(n), "file_name": image.replace("#", n).rpartition("/")[2]}]
        put(sheet.replace("#", n), json.dumps({"images": images}))
    with mock.patch.object(join, "_name_forms", wraps=join._name_forms) as looks:
        found = records("im", annotations=sheet.replace("#", "*"))
    assert [one["image_id"] for one in found] == [[n] for n in range(40)]
    assert looks.call_count < 5 * 40


@pytest.mark.parametrize("hook", [None, lambda row: row])
def test_a_bad_line_is_rejected_alone(hook):
    lines = [b'{"t":"a"}', b'{"t":"cut \\ud83d"}', b"", b"x", b'{"t":"\xff"}', b'{"t":"b"}', b'{"t']
    put("s.jsonl", b"\n".join(lines))
    assert "line" in refusal("s.jsonl", hook=hook)
    assert records("s.jsonl", hook=hook, on_error="skip") == [{"t": [b"a"]}, {"t": [b"b"]}]
    errors = [
        json.loads(line)["error"] for line in (OUT / "rejected.jsonl").read_text().splitlines()
    ]
    assert [re.search(r"line (\d+)", error)[1] for error in errors] == ["2", "4", "5", "7"]
    assert "More than 3" in refusal("s.jsonl", hook=hook, on_error="skip", max_errors=3)
    put("s.jsonl", b"\n".join([*lines[:-1], b'{"t":"c"}']))
    convert("s.jsonl", OUT, hook=hook, on_error="skip", update=True)
    assert sorted(one["t"][0] for one in examples_of(OUT)) == [b"a", b"b", b"c"]


def test_text_and_json_convert():
    put("a.txt", b"one\n\xff\n\ntwo")
    assert records("a.txt", on_error="skip") == [{"text": [t]} for t in (b"one", b"", b"two")]
    put("a.json", '[{"id": 1, "meta": {}}, {"id": 2, "meta": {}}]')
    assert records("a.json") == [{"id": [n], "meta": [b"{}"]} for n in (1, 2)]


def test_braces_expand():
    for n in range(3):
        write_tar(f"s-{n:03}.tar", [(f"{n}.jpg", b"x")])
        put(f"ds={n}/t.csv", "a\n1\n")
    assert list(labels("s-{000..001}.tar")) == ["0.jpg", "1.jpg"]
    assert "s-003.tar: no such file" in refusal("s-{000..003}.tar")
    assert "at most" in refusal("s-{0..99999999999}.tar")
    assert [one["ds"] for one in records("ds={0,2}")] == [[0], [2]]
    put("{a,b}.csv", "a\n5\n")
    assert records("{a,b}.csv") == [{"a": [5]}]


def test_what_would_be_missed_is_refused():
    names = [f"p-0000{n}-of-00003.csv" for n in (0, 2)]
    put(names, "a\n1\n")
    assert "p-00001-of-00003.csv is missing" in refusal(names)
    assert len(records(names, reader="csv")) == 2
    assert "--classes" in refusal(names[0], classes="a,b")
    Path("t").mkdir()
    for name in ("a", "_b"):
        write_tar(f"t/{name}.tar", [(f"{name}.jpg", b"x")])
    assert "dot_files=true" in refusal("t")
    assert len(records("t", reader_options={"dot_files": True})) == 2
