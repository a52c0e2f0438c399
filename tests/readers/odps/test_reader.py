import datetime
import pickle
import time
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from readers import DataprepError, Task, open_reader

pytestmark = pytest.mark.slow

COLUMNS = {"id": "bigint", "score": "double", "name": "string"}


def people(start, end):
    ids = range(start, end)
    names = [f" näme {i}" if i % 7 else None for i in ids]
    return pa.table(
        {"id": ids, "score": [i / 4 for i in ids], "name": names},
        pa.schema({"id": pa.int64(), "score": pa.float64(), "name": pa.string()}),
    )


def read(reader, records_per_task=None):
    batches = [b for task in reader.tasks(records_per_task) for b in reader.read_batches(task)]
    return pa.Table.from_batches(batches, reader.metadata.arrow_schema)


@pytest.fixture
def partitioned(project):
    parts = {
        "ds=2,zone=a": people(0, 10),
        "ds=2,zone=b": people(10, 30),
        "ds=9,zone=a": people(30, 30),
        "ds=10,zone=a": people(30, 35),
        "ds=11,zone=c": people(35, 40),
    }
    return project.create(COLUMNS, parts, keys={"ds": "bigint", "zone": "string"})


@pytest.mark.parametrize("compress", ["false", "true"])
def test_every_row_comes_once_and_in_order(project, compress):
    reader = open_reader(project.create(COLUMNS, people(0, 3000)), compress=compress)
    assert read(reader, 700) == people(0, 3000)
    assert reader.metadata.column_dtypes == {"id": "int64", "score": "double", "name": "string"}


def test_compression_is_asked_for(server):
    read(open_reader(server.create(COLUMNS, people(0, 5)), compress=True))
    assert server.encodings == {"deflate"}


def test_columns_out_of_table_order_keep_their_values(project):
    reader = open_reader(project.create(COLUMNS, people(0, 50)), columns=["score", "id"])
    assert read(reader) == people(0, 50).select(["score", "id"])


def test_they_do_so_too_if_the_service_answers_in_table_order(server):
    server.sorts_columns = True
    reader = open_reader(server.create(COLUMNS, people(0, 50)), columns=["score", "id"])
    assert read(reader) == people(0, 50).select(["score", "id"])


def test_rows_are_dicts_or_vectors(project):
    url = project.create(COLUMNS, people(1, 3))
    task = Task(url, 1, 2)
    assert list(open_reader(url).read_records(task)) == [{"id": 2, "score": 0.5, "name": " näme 2"}]
    (vector,) = open_reader(url, columns="id,score", as_vector="true").read_records(task)
    assert vector.dtype == np.float32
    assert vector.tolist() == [2, 0.5]


def test_a_decimal_without_fraction_keeps_its_value(project):
    whole = pa.decimal128(10, 0)
    rows = pa.table(
        {
            "whole": pa.array([Decimal(42), None], whole),
            "price": pa.array([Decimal("1.25"), Decimal("-3.00")], pa.decimal128(9, 2)),
            "many": pa.array([[Decimal(7)], []], pa.list_(whole)),
            "named": pa.array([[("a", Decimal(8))], None], pa.map_(pa.string(), whole)),
            "inner": pa.array([{"n": Decimal(9)}, None], pa.struct({"n": whole})),
        }
    )
    columns = {
        "whole": "decimal(10,0)",
        "price": "decimal(9,2)",
        "many": "array<decimal(10,0)>",
        "named": "map<string,decimal(10,0)>",
        "inner": "struct<n:decimal(10,0)>",
    }
    assert read(open_reader(project.create(columns, rows)), 1) == rows


def test_times_ignore_the_machines_zone_and_the_users_pyodps_options(project, monkeypatch):
    from odps import options

    moment = datetime.datetime(2024, 3, 1, 12, 30, tzinfo=datetime.UTC)
    rows = pa.table(
        {
            "at": pa.array([moment, None], pa.timestamp("ms", "UTC")),
            "exact": pa.array([moment, moment], pa.timestamp("ns", "UTC")),
            "wall": pa.array([moment.replace(tzinfo=None), None], pa.timestamp("ns")),
            "day": [moment.date(), None],
        }
    )
    columns = {"at": "datetime", "exact": "timestamp", "wall": "timestamp_ntz", "day": "date"}
    url = project.create(columns, rows)
    fingerprint = open_reader(url).fingerprint()
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "Asia/Shanghai")
        time.tzset()
        try:
            assert read(open_reader(url)) == rows
            assert open_reader(url).fingerprint() == fingerprint
        finally:
            patch.undo()
            time.tzset()
    assert options.local_timezone is None
    assert options.account is None
    assert options.endpoint is None


def test_a_column_without_an_arrow_type_matters_only_when_chosen(server):
    url = server.create({"doc": "json", "id": "bigint"}, pa.table({"doc": ["{}"], "id": [5]}))
    assert read(open_reader(url, columns=["id"])).to_pylist() == [{"id": 5}]
    for columns in (None, ["doc"]):
        with pytest.raises(DataprepError, match=r"'doc' is JSON.*--columns"):
            open_reader(url, columns=columns)


def test_text_that_is_not_utf8_is_named_and_can_be_read_as_bytes(server):
    values = pa.array([b"fine", b"\xff\xfe", None])
    url = server.create({"raw": "string"}, pa.table({"raw": values}))
    with pytest.raises(DataprepError, match=r"'raw' holds bytes.*binary_columns=raw"):
        read(open_reader(url))
    assert read(open_reader(url, binary_columns="raw"))["raw"].chunk(0) == values


def test_all_partitions_come_in_natural_order_with_typed_keys(partitioned):
    reader = open_reader(partitioned)
    rows = read(reader, 8)
    assert rows.select(list(COLUMNS)) == people(0, 40)
    assert rows["ds"].to_pylist() == [2] * 30 + [10] * 5 + [11] * 5
    assert reader.create_shards()[f"{partitioned}?partition=ds=9,zone=a"] == (0, 0)
    zones = read(open_reader(partitioned, columns=["zone"]))["zone"]
    assert "".join(zones.to_pylist()) == "a" * 10 + "b" * 20 + "a" * 5 + "c" * 5


@pytest.mark.parametrize(
    ("query", "ids"),
    [
        ("partition=ds=2,zone=b", range(10, 30)),
        ("partition=ds='2'/zone='b'", range(10, 30)),
        ("partition=ds%3D2", range(30)),
        ("partition=ds=1*", range(30, 40)),
        ("partition=ds=11&partition=zone=c&partition=ds=10", range(30, 40)),
    ],
)
def test_partitions_are_chosen_in_the_url(partitioned, query, ids):
    assert read(open_reader(f"{partitioned}?{query}"))["id"].to_pylist() == list(ids)


def test_partitions_are_chosen_by_option_or_by_several_urls(partitioned):
    by_option = open_reader(partitioned, partition=["ds=10", "ds=11"])
    by_urls = open_reader([f"{partitioned}?partition=ds={ds}" for ds in (10, 11)])
    assert read(by_option)["id"].to_pylist() == read(by_urls)["id"].to_pylist() == [*range(30, 40)]


def test_a_range_of_partitions(partitioned):
    everything = open_reader(partitioned).create_shards()
    expected = [name for name in everything if "ds=10," in name or "ds=11," in name]
    assert 0 < len(expected) < len(everything)
    assert list(open_reader(partitioned, partition="ds>9").create_shards()) == expected
    assert list(open_reader(f"{partitioned}?partition=ds>=10,ds<12").create_shards()) == expected


@pytest.mark.parametrize(
    ("suffix", "options", "message"),
    [
        ("?partition=ds=3", {}, r"no partition ds=3\. Its last ones are: .*ds=11,zone=c"),
        ("?partition=day=3", {}, "no partition key 'day'. Its partition keys are: ds, zone"),
        ("?partition=ds", {}, "is not a partition"),
        ("?partition=ds=2,10", {}, "Join alternatives with `or`"),
        ("?ds=2", {}, "'ds' has no meaning"),
        ("?partition=ds=2", {"partition": "ds=2"}, "not both"),
        ("", {"columns": ["nme"]}, "Did you mean 'name'"),
        ("_missing", {}, "Check the names"),
        ("/a/b", {}, "is not of the form"),
    ],
)
def test_a_wrong_address_is_explained(partitioned, suffix, options, message):
    with pytest.raises(DataprepError, match=message):
        open_reader(partitioned + suffix, **options).tasks()


def test_a_table_in_a_schema(server):
    server.create(COLUMNS, people(0, 3), name="people")
    assert read(open_reader(server.create(COLUMNS, people(5, 9), name="hr.people"))) == people(5, 9)


def test_empty_tables_and_tasks(project):
    url = project.create(COLUMNS)
    assert open_reader(url).tasks() == []
    assert list(open_reader(url).read_batches(Task(url, 0, 0))) == []
    with pytest.raises(DataprepError, match="has records 0 to 0"):
        list(open_reader(url).read_batches(Task(url, 0, 1)))


def test_copies_share_one_session_per_partition(server):
    url = server.create(COLUMNS, {"p=a": people(0, 9), "p=b": people(9, 20)}, keys={"p": "string"})
    pickled = pickle.dumps(open_reader(url))
    for _ in range(3):
        assert read(pickle.loads(pickled), 2)["id"].to_pylist() == list(range(20))
    assert server.counts["session"] == 2
    assert server.counts["attach"] == 3 * 2


def test_wide_rows_make_smaller_tasks(server):
    url = server.create({"image": "binary"}, pa.table({"image": [bytes(1 << 20)] * 100}))
    assert [task.end - task.start for task in open_reader(url).tasks()] == [64, 36]


def test_the_fingerprint_follows_the_rows_and_not_the_session(server):
    url = server.create(COLUMNS, {"p=a": people(0, 9), "p=b": people(9, 20)}, keys={"p": "string"})

    def fingerprints():
        return [open_reader(f"{url}?partition=p={p}").fingerprint() for p in "ab"]

    before = fingerprints()
    assert fingerprints() == before
    server.table(url).put("p=b", people(100, 111))
    after = fingerprints()
    assert after[0] == before[0]
    assert after[1] != before[1]


def test_conformance(partitioned):
    from readers.testing import check_reader

    check_reader(
        open_reader(partitioned, columns=list(COLUMNS)), expected=people(0, 40).to_pylist()
    )
