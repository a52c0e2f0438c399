"""Class names survive tables, exports and hooks that correct labels, and never name wrong ones."""

import json

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import dataprep
import readers
from readers.examples import decode_record
from tests.inline import inline  # noqa: F401


def write(path, names, labels):
    features = {"label": {"names": names, "_type": "ClassLabel"}}
    texts = [
        f"{names[n] if n is not None and n >= 0 else None} {at}" for at, n in enumerate(labels)
    ]
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(pa.table({"text": texts, "label": labels}, metadata=metadata), path)
    return path


def named(dataset):
    labels = readers.to_arrow(dataset).read_all()["label"].to_pylist()
    return readers.open_reader(dataset).metadata.class_names, labels


def test_files_that_number_their_classes_differently_are_renumbered(tmp_path):
    a = write(tmp_path / "a.parquet", ["cat", "dog"], [0, 1])
    b = write(tmp_path / "b.parquet", ["eel", "dog", "cat"], [0, 1, 2, -1, None])
    expected = ["cat", "dog", "eel"], [0, 1, 2, 1, 0, -1, None]
    dataprep.convert([a, b], tmp_path / "both")
    dataprep.convert(a, tmp_path / "appended")
    dataprep.convert(b, tmp_path / "appended", append=True)
    dataprep.export(tmp_path / "both", tmp_path / "out.parquet", workers=1)
    dataprep.convert(tmp_path / "out.parquet", tmp_path / "back")
    assert [named(tmp_path / name) for name in ("both", "appended", "back")] == [expected] * 3
    dataprep.convert(a, tmp_path / "given", classes="dog,cat")
    assert named(tmp_path / "given") == (["dog", "cat"], [1, 0])
    pq.write_table(pa.table({"text": ["?"], "label": [0]}), tmp_path / "c.parquet")
    with pytest.raises(readers.DataprepError, match=r"c\.parquet has no class names"):
        dataprep.convert([a, tmp_path / "c.parquet"], tmp_path / "mixed")


def write_tagged(path, names):
    label = {"names": names, "_type": "ClassLabel"}
    features = {
        "fine_label": label,
        "ner_tags": {"feature": label, "_type": "Sequence"},
        "objects": [{"category": label}],
    }
    row = {"id": path.stem, "fine_label": 1, "ner_tags": [0, 1], "objects": [{"category": 0}]}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(pa.Table.from_pylist([row], metadata=metadata), path)
    return path


def test_every_feature_keeps_its_class_names(tmp_path):
    def classes(name):
        return readers.open_reader(tmp_path / name).metadata.feature_classes

    a = write_tagged(tmp_path / "a.parquet", ["cat", "dog"])
    b = write_tagged(tmp_path / "b.parquet", names := ["cat", "dog", "eel"])
    dataprep.convert([a, b], tmp_path / "both")
    for one in (a, b):
        dataprep.convert(one, tmp_path / "appended", append=True)
    dataprep.convert(tmp_path / "both", tmp_path / "copy")
    dataprep.export(tmp_path / "both", tmp_path / "out.parquet", workers=1)
    dataprep.convert(tmp_path / "out.parquet", tmp_path / "back")
    expected = dict.fromkeys(["fine_label", "ner_tags", "objects.category"], names)
    assert list(map(classes, ("both", "appended", "copy", "back"))) == [expected] * 4
    dataprep.convert(a, tmp_path / "hooked", hook=lambda row: {"fine_label": 0})
    assert classes("hooked") is None


def test_another_numbering_of_any_feature_is_refused(tmp_path):
    a = write_tagged(tmp_path / "a.parquet", ["cat", "dog"])
    b = write_tagged(tmp_path / "b.parquet", ["dog", "cat"])
    dataprep.convert(a, one := tmp_path / "one")
    dataprep.convert(b, two := tmp_path / "two")
    for source, output, options in (
        ([a, b], tmp_path / "files", {}),
        ([one, two], tmp_path / "datasets", {}),
        (b, one, {"append": True}),
        (b, one, {"update": True}),
    ):
        with pytest.raises(readers.DataprepError, match="Class 0 of 'fine_label' is 'dog' in"):
            dataprep.convert(source, output, **options)
    assert dataprep.convert([a, b], tmp_path / "ids", reader_options={"columns": "id"}).records == 2


def hooks(relabel):
    def prepare_data(row):
        if isinstance(row, bytes):
            row = {name: values[0] for name, values in decode_record(row).items()}
            row["text"] = row["text"].decode()
        return {**row, "label": relabel(row["text"], row["label"])}

    def prepare_batch(batch):
        batch = batch.take(pc.sort_indices(batch["text"]))
        labels = map(relabel, batch["text"].to_pylist(), batch["label"].to_pylist())
        return batch.set_column(1, "label", pa.array(labels))

    return prepare_data, prepare_batch


@pytest.mark.parametrize(
    ("relabel", "names"),
    [
        (lambda text, label: 1 if text == "a 0" else label, ["a", "b", "c"]),
        (lambda text, label: 2 - label, None),
        (lambda text, label: min(label, 1), None),
        (lambda text, label: 3 if text == "a 0" else label, None),
    ],
    ids=["corrects", "reverses", "merges", "adds"],
)
def test_names_stay_only_through_a_hook_that_corrects(tmp_path, relabel, names):
    table = write(tmp_path / "t.parquet", ["a", "b", "c"], [0, 1, 2] * 3)
    dataprep.convert(table, tmp_path / "dataset")
    for source in (table, tmp_path / "dataset"):
        for hook in hooks(relabel):
            dataprep.convert(source, tmp_path / "out", hook=hook, overwrite=True)
            assert named(tmp_path / "out")[0] == names
