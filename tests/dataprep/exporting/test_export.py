import base64
import datetime
import decimal
import gzip
import json
import math
import os
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings

import dataprep
import readers
from dataprep import passes
from dataprep.encoding.columns import encode_batch
from dataprep.exporting.api import export
from dataprep.exporting.jsonl import json_lines
from dataprep.exporting.writer import TableFormat, write_table
from readers import DataprepError
from readers.examples import decode_batch
from readers.io.drafts import Draft
from readers.loading.arrow import to_arrow
from tests.dataprep.encoding import arrow_tables
from tests.dataprep.encoding.test_columns import same
from tests.dataprep.statistics.test_stats import converted, foreign
from tests.readers.examples.protos import serialize
from tests.readers.examples.test_sequences import sequence

ROWS = pa.table({"id": np.arange(3000), "word": [f"é{i % 7}" for i in range(3000)]})


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return converted(tmp_path_factory.mktemp("export"), ROWS, records_per_file=700)


@pytest.fixture
def several_parts(monkeypatch):
    monkeypatch.setattr(passes, "GROUP_BYTES", 4000)


def parsed(text):
    return [json.loads(line) for line in text.splitlines()]


def listing(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


def test_the_outside_parquet_files_survive_convert_and_export(shared_data, tmp_path):
    files = sorted((shared_data / "parquet").glob("*.parquet"))
    assert len(files) == 9
    for file in files:
        table, out = pq.read_table(file), tmp_path / file.stem
        dataprep.convert(file, out, workers=1)
        back = pq.read_table(export(out, tmp_path / file.name).path)
        assert same(back.to_pylist(), table.to_pylist()), file.name
        assert list(map(shape_of, back.schema.types)) == list(map(shape_of, table.schema.types))
        lines = export(out, tmp_path / f"{file.stem}.jsonl").path
        with open(lines, encoding="utf-8") as text:
            assert [list(row) for row in parsed(text.read())] == [table.column_names] * len(table)


def shape_of(kind):
    """Return a type without the names and the nullability of its lists' and maps' inner fields."""
    if pa.types.is_map(kind):
        return "map", shape_of(kind.key_type), shape_of(kind.item_type)
    if pa.types.is_list(kind):
        return "list", shape_of(kind.value_type)
    return [(f.name, shape_of(f.type)) for f in kind] if pa.types.is_struct(kind) else kind


@pytest.mark.skipif(pa.__version__ < "20", reason="its Parquet has no null lists of a fixed size")
@settings(max_examples=120)
@given(arrow_tables.tables())
def test_every_type_and_nesting_is_written(tmp_path_factory, drawn):
    table, _ = drawn
    encoded = encode_batch(table)
    batch = decode_batch(encoded.records, encoded.schema)
    file = str(tmp_path_factory.getbasetemp() / "drawn.parquet")
    write_table(file, TableFormat("parquet"), batch.schema, [batch])
    assert same(pq.read_table(file).to_pylist(), table.to_pylist())
    for part in (batch, batch[1:]):
        rows = parsed(json_lines(part, Counter()).tobytes().decode())
        assert len(rows) == len(part)
        for row, expected in zip(rows, part.to_pylist(), strict=True):
            check_json(row, expected, pa.struct(part.schema))


def check_json(found, value, kind):
    if value is None:
        assert found is None
    elif pa.types.is_struct(kind):
        assert list(found) == kind.names
        for field in kind:
            check_json(found[field.name], value[field.name], field.type)
    elif pa.types.is_map(kind) and isinstance(found, dict):
        assert list(found) == list(dict(value))
        for key, item in dict(value).items():
            check_json(found[key], item, kind.item_type)
    elif pa.types.is_map(kind):
        pairs = [{"key": key, "value": item} for key, item in value]
        check_json(found, pairs, pa.list_(kind.field(0).type))
    elif isinstance(value, list):
        for _ in getattr(kind, "shape", [0])[1:]:
            found = [item for inner in found for item in inner]
        for one, item in zip(found, value, strict=True):
            check_json(one, item, kind.value_type)
    elif isinstance(value, float | np.floating):
        assert isinstance(found, float)
        assert repr(kind.to_pandas_dtype()(float(found))) == repr(kind.to_pandas_dtype()(value))
    elif isinstance(value, bytes):
        assert base64.b64decode(found) == value
    elif isinstance(value, decimal.Decimal):
        assert float(found) == float(value)
    elif isinstance(value, datetime.timedelta):
        assert pa.scalar(found, kind).as_py() == value
    elif isinstance(value, datetime.time):
        assert datetime.time.fromisoformat(found) == value
    elif isinstance(value, datetime.date):
        assert pa.array([found]).cast(kind)[0].as_py() == value
    else:
        assert (found, type(found)) == (value, type(value))


def test_json_keeps_text_digits_and_shapes_and_counts_what_is_not_finite(tmp_path):
    text = "".join(map(chr, range(0xA0))) + "\u2028é\\n"
    columns = {
        'a "name"\n': [text],
        "price": [decimal.Decimal("12345678901234567890.10")],
        "x": [[1.0, math.nan, -math.inf]],
        "image": pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(6).reshape(1, 3, 2)),
    }
    done = export(converted(tmp_path, columns), tmp_path / "a.jsonl")
    (line,) = (tmp_path / "a.jsonl").read_text().splitlines()
    assert json.loads(line)['a "name"\n'] == text
    assert line.endswith(
        '"price":12345678901234567890.10,"x":[1.0,NaN,-Infinity],"image":[[0,1],[2,3],[4,5]]}'
    )
    assert done.not_finite == {"x": 2}
    back = readers.to_arrow(tmp_path / "a.jsonl").read_all()
    assert str(back["x"].to_pylist()) == "[[1.0, nan, -inf]]"


@pytest.mark.parametrize("name", ["a.parquet", "folder", "a.jsonl", "a.jsonl.gz", "a.JSONL.zst"])
def test_parts_are_joined_in_order(dataset, tmp_path, several_parts, name):
    done = export(dataset, tmp_path / name, workers=1)
    assert (done.records, os.listdir(tmp_path)) == (3000, [name])
    assert (len(done.files) > 1) == (name == "folder")
    if done.format == "parquet":
        assert pq.read_table(done.path) == ROWS
    else:
        assert parsed(pa.input_stream(done.path).read().decode()) == ROWS.to_pylist()


def test_workers_write_the_bytes_that_one_process_does(dataset, tmp_path, several_parts):
    for workers in (1, 2):
        export(dataset, tmp_path / f"{workers}.jsonl.gz", workers=workers)
    assert (tmp_path / "1.jsonl.gz").read_bytes() == (tmp_path / "2.jsonl.gz").read_bytes()
    assert gzip.decompress((tmp_path / "2.jsonl.gz").read_bytes()).count(b"\n") == 3000


def test_splits_stay_apart_in_a_folder(tmp_path, caplog):
    data = converted(tmp_path, ROWS, split="train=0.8,val=0.2", split_key="id")
    export(data, tmp_path / "folder", workers=1)
    for split in ("train", "val"):
        expected = to_arrow(data, split=split).read_all()
        assert pq.read_table(tmp_path / "folder" / split) == expected
        assert 0 < len(expected) < len(ROWS)
    assert not caplog.text
    export(data, tmp_path / "all.parquet", workers=1)
    whole = pq.read_table(tmp_path / "all.parquet")
    assert whole.filter(pa.compute.field("split") == "val").drop_columns("split") == expected
    assert whole.drop_columns("split") == to_arrow(data).read_all()


@pytest.mark.parametrize("name", ["a.parquet", "folder"])
def test_a_failed_export_leaves_the_earlier_one(dataset, tmp_path, several_parts, name):
    export(dataset, tmp_path / name, workers=1, reader_options={"columns": "id"})
    before = listing(tmp_path)
    with pytest.raises(DataprepError, match="pass --overwrite"):
        export(dataset, tmp_path / name)

    def stop(progress):
        if progress.done > 2000:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        export(dataset, tmp_path / name, workers=1, overwrite=True, progress=stop)
    assert (listing(tmp_path), pq.read_table(tmp_path / name)) == (before, ROWS.select(["id"]))
    Draft(str(tmp_path), name)  # What a kill leaves.
    export(dataset / "data/data-00004.recordio", tmp_path / name, overwrite=True)
    assert (os.listdir(tmp_path), pq.read_table(tmp_path / name)) == ([name], ROWS[2800:])


def test_nothing_but_an_export_is_replaced(dataset, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/notes.txt").touch()
    (tmp_path / "link").symlink_to(dataset)
    (tmp_path / "lake/2023").mkdir(parents=True)
    pq.write_table(ROWS, tmp_path / "lake/2023/part-00000.parquet")
    source = dataset.parent / "in.parquet"
    refused = [
        (dataset, tmp_path / "mine", "notes.txt, which no export wrote"),
        (dataset, tmp_path / "lake", "part-00000.parquet, which no export wrote"),
        (dataset, dataset, "holds a dataset"),
        (dataset, tmp_path / "link/data/x.parquet", "overlap"),
        (source, source, "overlap"),
        (dataset, tmp_path / "a.csv", "End it in .parquet"),
    ]
    before = listing(tmp_path), listing(dataset.parent)
    for data, dest, message in refused:
        with pytest.raises(DataprepError, match=message):
            export(data, dest, overwrite=True)
    with pytest.raises(DataprepError, match="doesn't name jsonl"):
        export(dataset, tmp_path / "a.parquet", format="jsonl")
    assert (listing(tmp_path), listing(dataset.parent)) == before


def test_an_export_of_the_last_release_is_replaced(dataset, tmp_path):
    released = Path(__file__).parents[2] / "fixtures/export-unrecorded"
    export(dataset, shutil.copytree(released, tmp_path / "out"), overwrite=True)
    assert listing(tmp_path / "out") == [".dataprep-export", "_SUCCESS", "part-00000.parquet"]


def test_a_mount_point_is_filled_from_inside(dataset, tmp_path, monkeypatch):
    (tmp_path / "volume/lost+found").mkdir(parents=True)
    monkeypatch.setattr(os.path, "ismount", lambda path: path == str(tmp_path / "volume"))
    identity = (tmp_path / "volume").stat().st_ino

    def check(_):
        assert os.listdir(tmp_path) == ["volume"]

    for _ in range(2):
        export(dataset, tmp_path / "volume", overwrite=True, progress=check)
    assert pq.read_table(tmp_path / "volume") == ROWS
    assert (tmp_path / "volume").stat().st_ino == identity


def test_other_tools_shards_get_one_schema_from_all_their_records(tmp_path):
    (shards := tmp_path / "shards").mkdir()
    foreign(shards / "a.tfrecord", [serialize(x=[1], word=[b"cat"], blob=[b"a"])])
    foreign(shards / "b.tfrecord", [sequence({"x": [2, 3], "blob": [b"\xff"]}, steps=[[0.5]])])
    expected = [
        {"x": [1], "word": b"cat", "blob": b"a", "steps": None},
        {"x": [2, 3], "word": None, "blob": b"\xff", "steps": [[0.5]]},
    ]
    assert to_arrow(shards).read_all().to_pylist() == expected
    assert to_arrow(shards, columns="steps").read_all().column_names == ["steps"]
    assert pq.read_table(export(shards, tmp_path / "a.parquet").path).to_pylist() == expected
    export(shards, tmp_path / "a.jsonl")
    rows = parsed((tmp_path / "a.jsonl").read_text())
    assert [(row["word"], row["blob"]) for row in rows] == [("cat", "YQ=="), (None, "/w==")]


def test_records_that_are_not_examples_and_no_records(tmp_path, caplog):
    plain = foreign(tmp_path / "a.tfrecord", [b"plain text"])
    assert to_arrow(plain).read_all().to_pylist() == [{"record": b"plain text"}]
    assert "one column of bytes" in caplog.text
    pq.write_table(ROWS[:0], tmp_path / "none.parquet")
    assert pq.read_table(export(tmp_path / "none.parquet", tmp_path / "out").path) == ROWS[:0]


def test_the_stream_feeds_pandas_in_batches(dataset):
    stream = to_arrow(dataset)
    assert len(stream.read_next_batch()) == 700
    assert stream.read_pandas()["id"].tolist() == list(range(700, 3000))


@pytest.mark.slow
def test_on_an_object_store(dataset, s3, several_parts):
    for write in (export, dataprep.convert):
        with pytest.raises(DataprepError, match=f"The bucket {s3}-mistyped doesn't exist"):
            write(dataset, f"{s3}-mistyped/out", workers=1)
    for name in ("a.parquet", "folder"):
        export(dataset, f"{s3}/x/{name}", workers=1)
        done = export(
            dataset / "data/data-00000.recordio", f"{s3}/x/{name}", overwrite=True, workers=1
        )
        assert to_arrow(done.path).read_all() == ROWS[:700]
