"""ORC, Arrow, and what Parquet's footer doesn't tell."""

import json
from datetime import datetime
from pathlib import Path

import pyarrow as pa
import pyarrow.feather
import pyarrow.orc
import pyarrow.parquet as pq
import pytest

from readers import open_reader
from readers.tables import arrow, orc
from tests.readers.tables.rows import refusal, rows, table

TABLE = pa.table(
    {
        "n": range(5000),
        "a.b": [None if n % 7 == 0 else f"text {n}" for n in range(5000)],
        "list": [[n] * (n % 3) for n in range(5000)],
    }
)
END_OF_TIME = datetime(9999, 12, 31, 23, 59, 59, 999_999)


def write_stream(path, data=TABLE):
    with pa.ipc.new_stream(path, data.schema) as writer:
        writer.write_table(data, 300)


WRITERS = {
    "000000_0": lambda path: pyarrow.orc.write_table(TABLE, path, stripe_size=1, batch_size=1024),
    "t.orc": lambda path: pyarrow.orc.write_table(TABLE, path, compression="zlib"),
    "t.feather": lambda path: pyarrow.feather.write_feather(TABLE, path, chunksize=300),
    "t.arrow": write_stream,
    "stream": write_stream,
}


@pytest.mark.parametrize("name", WRITERS)
def test_any_range_gives_what_pyarrow_wrote(tmp_path, monkeypatch, name):
    monkeypatch.setattr(arrow, "_PART_BYTES", 20_000)
    WRITERS[name](tmp_path / name)
    (tmp_path / "_SUCCESS").touch()
    assert table(tmp_path) == TABLE
    reader = open_reader(tmp_path / name, columns="list,n")
    for task in reversed(reader.tasks(777)):
        wanted = TABLE.select(["list", "n"])[task.start : task.end]
        assert list(reader.read_records(task)) == wanted.to_pylist()


@pytest.mark.parametrize("cut", [8, 100])
@pytest.mark.parametrize("name", ["t.orc", "t.feather", "t.arrow"])
def test_a_cut_file_is_refused(tmp_path, name, cut):
    WRITERS[name](path := tmp_path / name)
    path.write_bytes(path.read_bytes()[:-cut])
    assert f"{name} can't be read" in refusal(path)


def test_a_stream_whose_dictionary_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(arrow, "_PART_BYTES", 1)
    batches = [pa.record_batch({"w": pa.array(list(w)).dictionary_encode()}) for w in ("ab", "cd")]
    write_stream(tmp_path / "t.arrow", pa.Table.from_batches(batches))
    assert [row["w"] for row in rows(tmp_path / "t.arrow", 1)] == list("abcd")


def test_a_folder_that_hugging_face_saved(tmp_path):
    features = {"label": {"names": ["neg", "pos"], "_type": "ClassLabel"}}
    data = pa.table(
        {"label": [1, 0]}, metadata={"huggingface": json.dumps({"info": {"features": features}})}
    )
    for name in ("data-00000-of-00001.arrow", "cache-0a1b.arrow"):
        write_stream(tmp_path / name, data)
    state = {"_data_files": [{"filename": "data-00000-of-00001.arrow"}]}
    (tmp_path / "state.json").write_text(json.dumps(state))
    (tmp_path / "dataset_info.json").write_text("{}")
    assert rows(tmp_path) == data.to_pylist()
    assert open_reader(tmp_path).metadata.class_names == ["neg", "pos"]
    (tmp_path / "data-00000-of-00001.arrow").unlink()
    assert "is missing" in refusal(tmp_path)


def test_orc_that_would_be_misread_is_refused(tmp_path):
    pyarrow.orc.write_table(pa.table({"n": [1], "until": [END_OF_TIME]}), tmp_path / "t.orc")
    assert "after 2262" in refusal(tmp_path / "t.orc")
    assert rows(tmp_path / "t.orc", columns="n") == [{"n": 1}]
    names = ["operation", "originalTransaction", "bucket", "rowId", "row"]
    pyarrow.orc.write_table(pa.table(dict.fromkeys(names, (1,))), tmp_path / "t.orc")
    assert "transactional" in refusal(tmp_path / "t.orc")


def write_int96(path, **columns):
    pq.write_table(
        pa.table(columns), path, use_deprecated_int96_timestamps=True, store_schema=False
    )


@pytest.mark.parametrize("nest", [lambda t: t, lambda t: [{"at": t}]], ids=["plain", "nested"])
@pytest.mark.parametrize("far", [END_OF_TIME, datetime(1, 1, 1)], ids=["9999", "0001"])
def test_int96_timestamps_keep_their_years(tmp_path, nest, far):
    times = [nest(datetime(2020, 1, 2, 3, 4, 5, 6)), None, nest(far)]
    write_int96(tmp_path / "1.parquet", t=times[:2])
    assert "timestamp[ns]" in str(open_reader(tmp_path).schema)
    write_int96(tmp_path / "2.parquet", t=times[2:])
    assert [row["t"] for row in rows(tmp_path)] == times


def test_int96_that_no_unit_holds_is_refused(tmp_path):
    write_int96(tmp_path / "t.parquet", far=[END_OF_TIME], fine=pa.array([1], pa.timestamp("ns")))
    assert "No unit holds both" in refusal(tmp_path)
    assert rows(tmp_path, columns="far") == [{"far": END_OF_TIME}]


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_long_value_that_repeats_comes_in_small_batches(tmp_path, is_nested):
    texts = pa.DictionaryArray.from_arrays([0] * 3000 + [1] * 2000, ["short", "x" * 50_000])
    column = pa.ListArray.from_arrays(range(5001), texts) if is_nested else texts
    pq.write_table(pa.table({"doc": column}), tmp_path / "t.parquet", store_schema=False)
    reader = open_reader(tmp_path)
    sizes = [(len(b), b.nbytes) for task in reader.tasks() for b in reader.read_batches(task)]
    assert sum(count for count, _ in sizes) == 5000
    assert max(size for _, size in sizes) < 55_000_000 < sum(size for _, size in sizes)


# Spark 4 wrote these on a JVM in Asia/Shanghai. Every time in them is 1,700,000,000 s after 1970.
SHANGHAI = Path(__file__).parents[2] / "fixtures" / "orc-shanghai"
INSTANT, WALL_TIME = datetime(2023, 11, 14, 22, 13, 20), datetime(2023, 11, 15, 6, 13, 20)
reads_orc_times = pytest.mark.skipif(not orc._notices_overflow(), reason="its times are refused")


def orc_row(time):
    return {"t": time, "a": [time, None], "s": {"x": time}, "m": [("k", time)]}


@reads_orc_times
@pytest.mark.parametrize("codec", ["none", "zlib", "snappy", "zstd", "lz4"])
def test_sparks_orc_timestamps_are_instants_whatever_its_zone(codec):
    assert rows(SHANGHAI / f"{codec}.orc") == [orc_row(INSTANT)]
    assert rows(SHANGHAI / f"{codec}.orc", timestamps="local") == [orc_row(WALL_TIME)]


@reads_orc_times
def test_orc_timestamps_with_two_readings_are_refused(tmp_path):
    data = (SHANGHAI / "none.orc").read_bytes().replace(b"apache.spark", b"apache.other")
    (tmp_path / "a.orc").write_bytes(data)
    assert "written in Asia/Shanghai" in refusal(tmp_path / "a.orc")
    assert rows(tmp_path / "a.orc", timestamps="utc") == [orc_row(INSTANT)]
    assert "timestamps=local" in refusal(SHANGHAI / "lzo.orc")
    assert rows(SHANGHAI / "lzo.orc", timestamps="local") == [orc_row(WALL_TIME)]
