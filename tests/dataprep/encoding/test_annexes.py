"""Float64s keep every bit and arrays their shapes, through every way in and out."""

import json
import shutil
import struct
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dataprep
import readers
from dataprep.encoding.columns import encode_batch
from dataprep.encoding.rows import RowEncoder
from readers.examples import decode_batch, decode_numpy, decode_record, infer_schema
from readers.examples.single import SingleDecoder
from readers.schema import schema_from_json, schema_to_json
from tests.inline import inline  # noqa: F401

FIXTURES = Path(__file__).parents[2] / "fixtures"
R_NA = struct.unpack("<d", struct.pack("<Q", 0x7FF00000000007A2))[0]
HARD = [1700000000.0, 1700000030.0, 16777217.0, 0.1, 0.5, -0.0, 1e300, -1e-300, 5e-324, 1e-40]
HARD += [2.0**-140, 3.4028235677973366e38, float("inf"), -float("inf"), float("nan"), R_NA]
SHAPES = [(4, 6, 3), (6, 4, 3), (5, 5, 3), (4, 6), (0, 2, 3)]
doubles = st.one_of(
    st.sampled_from(HARD),
    st.floats(width=32),
    st.binary(min_size=8, max_size=8).map(lambda data: struct.unpack("<d", data)[0]),
    st.floats(-1e6, 1e6),
)


def bits(values):
    return np.array(values, np.float64).view(np.uint64).tolist()


def column(dataset, name="x"):
    return readers.to_arrow(dataset).read_all()[name].to_pylist()


def write(path, **columns):
    pq.write_table(pa.table(columns), path)
    return path


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.tuples(doubles, st.lists(doubles, min_size=1, max_size=4)), min_size=1))
def test_all_encoders_write_the_same_bytes_and_all_decoders_give_every_bit(pairs):
    rows = [{"x": x, "many": many} for x, many in pairs]
    records, schema = encode_batch(pa.RecordBatch.from_pylist(rows))
    records = records.to_pylist()
    assert [RowEncoder().encode(row)[0] for row in rows] == records
    assert [RowEncoder().encode({k: np.array(v) for k, v in r.items()})[0] for r in rows] == records
    single = SingleDecoder(schema)
    for name in ("x", "many"):
        for decoded in (
            decode_batch(records, schema)[name].to_pylist(),
            decode_numpy(records, schema)[name],
            [single.decode(record, 0, len(record))[name] for record in records],
            [decode_record(record)[name] for record in records],
        ):
            assert [bits(np.ravel(v)) for v in decoded] == [bits(np.ravel(r[name])) for r in rows]


def test_only_a_record_that_rounding_changes_has_a_rest():
    values = [0.5, float("nan"), -0.0, float("inf"), 0.1]
    wide = encode_batch(pa.record_batch({"x": values})).records.to_pylist()
    narrow = encode_batch(pa.record_batch({"x": pa.array(values, pa.float32())})).records
    assert wide[:-1] == narrow.to_pylist()[:-1]
    assert wide[-1].endswith(struct.pack("<d", 0.1)[:4])


def test_a_value_that_another_tool_rewrote_wins_over_its_stale_rest():
    (record,), schema = encode_batch(pa.record_batch({"x": [1e300]}))
    edited = record.as_py().replace(struct.pack("<f", float("inf")), struct.pack("<f", 2.5))
    assert decode_record(edited) == {"x": [2.5]}
    assert decode_batch([edited], schema).to_pylist() == [{"x": 2.5}]


@pytest.mark.parametrize("flat", [False, True])
def test_a_dataset_gives_exact_values_to_every_reader(tmp_path, flat):
    values = HARD * 40  # Enough for the decoders' shortcuts.
    out = tmp_path / "out"
    dataprep.convert(write(tmp_path / "t.parquet", x=values), out, flat=flat)
    assert bits(column(out)) == bits(values)
    access = readers.RandomAccess(out, decode=True)
    assert bits([np.ravel(access[n]["x"])[0] for n in range(len(HARD))]) == bits(HARD)
    dataprep.export(out, tmp_path / "out.parquet", workers=1)
    assert bits(pq.read_table(tmp_path / "out.parquet")["x"].to_pylist()) == bits(values)


def prepare_rows(row):
    return row


@pytest.mark.parametrize("hook", [None, prepare_rows])
def test_converting_again_keeps_the_values_and_float32_rounds_them(tmp_path, hook):
    values = [16777217.0, 0.1]
    source = write(tmp_path / "t.parquet", x=values, y=values)
    for step in ("one", "two"):
        options = {"hook": hook, "float32": "y"}
        assert dataprep.convert(source, tmp_path / f"{step}32", **options).narrowed == ["y"]
        table = readers.to_arrow(tmp_path / f"{step}32").read_all()
        assert table == pa.table({"x": values, "y": pa.array(values, pa.float32())})
        assert b"y#rest" not in next((tmp_path / f"{step}32" / "data").iterdir()).read_bytes()
        dataprep.convert(source, source := tmp_path / step, hook=hook)
        assert column(source, "y") == values


def test_float32_refuses_overflow_and_unknown_names(tmp_path):
    source = write(tmp_path / "t.parquet", x=[1e300])
    for hook in (None, prepare_rows):
        with pytest.raises(readers.DataprepError, match="would make infinite"):
            dataprep.convert(source, tmp_path / f"a{bool(hook)}", float32="all", hook=hook)
    with pytest.raises(readers.DataprepError, match="--float32 names 'y'"):
        dataprep.convert(source, tmp_path / "b", float32="y")


def test_dedup_splits_and_stats_tell_close_values_apart(tmp_path):
    values = [1700000000.0 + n for n in range(60)]
    out = tmp_path / "out"
    dataprep.convert(write(tmp_path / "t.parquet", x=values * 2), out, dedup="x")
    assert column(out) == values
    sides = dataprep.convert(out, tmp_path / "split", split="a=0.5,b=0.5", split_key="x").splits
    assert min(sides.values()) > 15
    numbers = dataprep.stats(out, workers=1).features["x"].values
    assert (numbers.min, numbers.max) == (values[0], values[-1])


def test_an_append_to_rounded_records_is_right_or_refused(tmp_path):
    out = tmp_path / "out"
    shutil.copytree(FIXTURES / "rounded-v2", out)
    more = write(tmp_path / "t.parquet", x=[16777219.0])
    with pytest.raises(readers.DataprepError, match="rounded to float32, so --dedup"):
        dataprep.convert(more, out, append=True, dedup="x")
    shutil.rmtree(out)
    shutil.copytree(FIXTURES / "rounded-v2", out)
    dataprep.convert(more, out, append=True)
    assert column(out) == [16777216.0, 16777219.0]


def pictures(row):
    shape = SHAPES[row["n"] % len(SHAPES)]
    return {"image": np.ones(shape, np.uint8)}


def prepare_batch(batch):
    return batch


@pytest.mark.parametrize("raw", [False, True])
def test_pictures_keep_their_shapes(tmp_path, raw):
    source, out = write(tmp_path / "t.parquet", n=range(10)), tmp_path / "out"
    dataprep.convert(source, out, hook=pictures, raw_arrays=raw, dedup="image")
    dataprep.convert(out, tmp_path / "batches", hook=prepare_batch)
    dataprep.export(out, tmp_path / "out.parquet", workers=1)
    dataprep.convert(tmp_path / "out.parquet", tmp_path / "back")
    for name in ("out", "batches", "back"):
        assert [
            r["image"].shape for r in readers.RandomAccess(tmp_path / name, decode=True)
        ] == SHAPES
        reader = readers.open_reader(tmp_path / name)
        records = [record for task in reader.tasks() for record in reader.read_records(task)]
        assert [a.shape for a in decode_numpy(records, reader.metadata.schema)["image"]] == SHAPES
    assert column(out, "image#shape") == list(map(list, SHAPES))


def test_shapes_are_inferred_without_a_manifest():
    records = [RowEncoder().encode({"a": np.ones(shape)})[0] for shape in SHAPES[:2]]
    assert infer_schema(records)["a"].shape == (None, None, 3)


def test_a_column_with_an_annexs_name_is_refused(tmp_path):
    source = write(tmp_path / "t.parquet", **{"x": [1], "x#shape": [[2, 2]]})
    with pytest.raises(readers.DataprepError, match="'x#shape' is reserved"):
        dataprep.convert(source, tmp_path / "out")


def stored_values():
    table = pa.table({"x": HARD, "many": [HARD[:n] for n in range(len(HARD))]})
    records, schema = encode_batch(table)
    picture = RowEncoder().encode({"image": np.arange(6).reshape(2, 3) / 10})[0]
    records = [record.hex() for record in records.to_pylist()]
    return {"records": records, "schema": schema_to_json(schema), "picture": picture.hex()}


def test_the_stored_form_never_changes():
    stored = json.loads((FIXTURES / "values-v3.json").read_text())
    batch = decode_batch(map(bytes.fromhex, stored["records"]), schema_from_json(stored["schema"]))
    assert bits(batch["x"].to_pylist()) == bits(batch["many"][-1].as_py() + HARD[-1:]) == bits(HARD)
    picture = [bytes.fromhex(stored["picture"])]
    assert decode_numpy(picture, infer_schema(picture))["image"].tolist() == [
        [[0.0, 0.1, 0.2], [0.3, 0.4, 0.5]]
    ]
    assert stored_values() == stored
