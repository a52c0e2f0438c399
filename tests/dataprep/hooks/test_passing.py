"""What a hook passes on stays as it was, and what would be lost is refused."""

import datetime as dt
import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from hypothesis import given, settings

import dataprep
from dataprep.encoding.columns import encode_batch
from dataprep.encoding.declared import DeclaredTypes
from dataprep.encoding.features import SchemaBuilder
from dataprep.encoding.rows import RowEncoder
from readers import DataprepError, open_reader
from readers.examples import decode_record
from tests.archives import write_tar
from tests.dataprep.encoding import arrow_tables
from tests.stored import examples_of, manifest_of, records_of

EAST = dt.timezone(dt.timedelta(hours=5))
TYPED = {
    "id": pa.array([0, 1, 2], pa.int16()),
    "tags": pa.array([[("k", "v"), ("l", "w")], [], None], pa.map_(pa.string(), pa.string())),
    "when": pa.array([1, None, 10**18 + 1], pa.timestamp("ns", "Asia/Kolkata")),
    "half": pa.array([0.5, None, 2], pa.float32()),
    "exact": pa.array([0.1, 0.2, None]),
    "nested": pa.array([{"x": 1, "y": [[1], []]}, None, {"x": None, "y": None}]),
    "nothing": pa.nulls(3, pa.int32()),
    "block": pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((3, 2, 2), np.uint8)),
}


def schema_of(dataset):
    return open_reader(dataset).metadata.schema


@given(arrow_tables.tables())
@settings(max_examples=120)
def test_a_row_that_comes_back_is_stored_as_its_table_would_be(drawn):
    table, _ = drawn
    declared = DeclaredTypes(RowEncoder())
    records = [declared.encode(row)[0] for b in table.to_batches() for row in declared.rows(b)]
    assert records == encode_batch(table).records.to_pylist()


@pytest.mark.parametrize("form", ["prepare_data", "prepare_batch", "prepare_stream"])
def test_a_hook_that_returns_its_input_changes_nothing(parquet, tmp_path, hook_file, form):
    hook, table = hook_file(f"def {form}(given): return given"), parquet(TYPED)
    plain = dataprep.convert(table, tmp_path / "plain", exact="exact").output
    dataprep.convert(table, tmp_path / "rows", hook=hook, exact="exact")
    assert dataprep.convert(plain, tmp_path / "records", hook=hook).narrowed == []
    for name in ("rows", "records"):
        assert records_of(tmp_path / name) == records_of(tmp_path / "plain")
        assert schema_of(tmp_path / name) == schema_of(plain)


def test_a_changed_value_is_not_forced_into_its_columns_type(parquet, out):
    def prepare_data(row):
        row["tags"] = (row["tags"] or []) + [("new", "one")]
        return {"id": row["id"] + 70_000, "tags": row["tags"]}

    dataprep.convert(parquet(TYPED), out, hook=prepare_data)
    assert examples_of(out)[1] == {"id": [70_001], "tags.keys": [b"new"], "tags.values": [b"one"]}
    assert schema_of(out)["id"].dtype == "int64"


def filter_records(record):
    return record if decode_record(record)["label"] != [1] else None


def prepare_batch(batch):
    return batch.filter(pc.not_equal(batch["label"], 1))


@pytest.mark.parametrize("hook", [filter_records, prepare_batch])
def test_a_filtered_dataset_keeps_its_schema_and_class_names(tar, tmp_path, out, hook):
    dataprep.convert(tar, whole := tmp_path / "whole")
    result = dataprep.convert(whole, out, hook=hook)
    assert records_of(out) == [r for r in records_of(whole) if filter_records(r)]
    assert (result.converted, result.dropped) == (90, 30)
    assert schema_of(out) == schema_of(whole)
    assert manifest_of(out)["class_names"] == ["0", "1", "2", "3"]


def test_class_names_go_once_a_hook_changes_the_labels(tar, tmp_path, out):
    def prepare_batch(batch):
        return {"filename": batch["filename"], "label": pc.min_element_wise(batch["label"], 1)}

    dataprep.convert(dataprep.convert(tar, tmp_path / "whole").output, out, hook=prepare_batch)
    assert open_reader(out).metadata.class_names is None


def test_columns_of_a_dataset(parquet, tmp_path, out):
    table = parquet(TYPED)
    dataprep.convert(table, whole := tmp_path / "whole")
    dataprep.convert(table, some := tmp_path / "some", columns=["id", "tags", "nested"])
    dataprep.convert(whole, out, columns=["id", "tags", "nested"])
    assert (examples_of(out), schema_of(out)) == (examples_of(some), schema_of(some))
    with pytest.raises(DataprepError, match="idd"):
        dataprep.convert(whole, out, columns=["idd"], overwrite=True)


def test_a_named_index_is_kept(parquet, out):
    def prepare_batch(batch):
        frame = batch.to_pandas()
        return frame[frame.x > 5].set_index(["user", "day"])

    table = parquet({"user": ["a", "b"], "day": [1, 2], "x": [5, 6]})
    dataprep.convert(table, out, hook=prepare_batch)
    assert examples_of(out) == [{"user": [b"b"], "day": [2], "x": [6]}]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ([dt.date(2020, 1, 1), dt.datetime(2020, 1, 1, 12)], "mixes dates and datetimes"),
        ([dt.datetime(2020, 1, 1), dt.datetime(2020, 1, 1, tzinfo=EAST)], "with a zone"),
        (dt.time(12, tzinfo=EAST), "whose zone would be lost"),
        ([{"at": dt.time(12, tzinfo=EAST)}], "whose zone would be lost"),
        (pd.Timestamp(1), "nanoseconds would be lost"),
        ("cut \ud83d", "lone surrogate"),
        (["cut \udc80"], "lone surrogate"),
        ({"cut \ud83d": 1}, "lone surrogate"),
        ([["cut \ud83d"]], "surrogate"),
    ],
    ids=range(9),
)
@pytest.mark.parametrize("form", ["prepare_data", "prepare_batch"])
def test_a_value_that_would_change_rejects_its_input(parquet, out, value, message, form):
    def prepare_data(row):
        return {"id": row["id"], "value": value if row["id"] == 1 else None}

    def prepare_batch(batch):
        return {"id": batch["id"], "value": [prepare_data(r)["value"] for r in batch.to_pylist()]}

    dataprep.convert(parquet({"id": range(3)}), out, hook=locals()[form], on_error="skip")
    assert examples_of(out) == [{"id": [0]}, {"id": [2]}]
    (entry,) = open_reader(out).rejected()
    assert entry["name"].endswith("row 1") and message in entry["error"]


def test_a_surrogate_is_told_from_a_file_names_stray_byte(tmp_path, out):
    files = [("caf\udce9.json", b'"fine"'), ("2.json", rb'"cut \ud83d"')]
    dataprep.convert(
        write_tar(tmp_path / "in.tar", files),
        out,
        hook=lambda file, name: {"name": name, "caption": json.load(file)},
        on_error="skip",
    )
    assert examples_of(out) == [{"name": [b"caf\xe9.json"], "caption": [b"fine"]}]


def test_the_schema_of_sparse_records_merges_each_feature_once(monkeypatch):
    hashed = []
    monkeypatch.setattr("dataprep.encoding.features.merge_schemas", hashed.append)
    builder, encoder = SchemaBuilder(), RowEncoder()
    for number in range(500):
        builder.add_record(encoder.encode({"id": number, f"w{number}": 1})[1])
    schema = builder.schema()
    assert (len(schema), hashed) == (501, [])
    assert schema["w7"] == replace(schema["id"], nullable=True) != schema["id"]


def test_a_wide_sparse_table_is_stored_as_a_dense_one_would_be():
    columns = {
        f"c{n}": pa.array(
            [[n, f"t{n}", n / 4][n % 3] if row == n % 40 else None for row in range(40)]
        )
        for n in range(200)
    }
    table = pa.table({"first": range(40), **columns, "last": [[1]] * 40})
    expected = [{} for _ in range(40)]
    for name in table.schema.names:
        for row, record in enumerate(encode_batch(table.select([name])).records.to_pylist()):
            expected[row] |= decode_record(record)
    assert list(map(decode_record, encode_batch(table).records.to_pylist())) == expected
