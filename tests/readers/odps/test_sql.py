"""Filters, queries, views and Delta tables, which go through SQL and the instance tunnel."""

import pickle
import re

import pyarrow as pa
import pytest

import dataprep
from readers import DataprepError, open_reader
from readers.errors import UsageError
from readers.loading.arrow import to_arrow
from tests.odps.server import PROJECT
from tests.readers.odps.test_private import service_of
from tests.readers.odps.test_reader import COLUMNS, partitioned, people, read  # noqa: F401

pytestmark = pytest.mark.slow


def ids(reader):
    return sorted(read(reader)["id"].to_pylist())


def test_a_filter_holds_within_the_chosen_partitions(partitioned):  # noqa: F811
    where = "id % 2 = 0 OR name = 'a;b)' -- even"
    assert ids(open_reader(partitioned, where=where)) == list(range(0, 40, 2))
    reader = open_reader(f"{partitioned}?partition=ds=1*", where=where, columns="zone,ds,id")
    rows = sorted(map(tuple, read(reader).to_pandas().to_numpy()))
    assert rows == [("a", 10, 30), ("a", 10, 32), ("a", 10, 34), ("c", 11, 36), ("c", 11, 38)]
    assert ids(open_reader(f"{partitioned}?partition=ds=2&where=id %3E 27")) == [28, 29]
    assert read(open_reader(partitioned, where="id < 0")).num_rows == 0


def test_a_filter_takes_thousands_of_partitions(server):
    rows = people(0, 1500)
    parts = {f"ds={n // 2},zone={'ab'[n % 2]}": rows[n : n + 1] for n in range(1500)}
    url = server.create(COLUMNS, parts, keys={"ds": "bigint", "zone": "string"})
    server.partitions_per_page = 1000
    reader = open_reader(url, partition=["ds=???", "ds=7,zone=b"], where="id != 1499")
    assert ids(reader) == [15, *range(200, 1499)]


def test_a_query_is_run_once_and_read_whole_by_every_copy(server, tmp_path):
    server.create(COLUMNS, people(0, 3000), name="people")
    query = "set odps.sql.x = 1;\nSELECT id, id * 2.0 AS twice FROM people WHERE id >= 100;"
    server.inject("sql", "lost")
    server.inject("poll", 500)
    reader = open_reader(f"odps://{PROJECT}", query=query)
    server.inject("data", "cut", "short", "expire", 429)
    expected = pa.table({"id": range(100, 3000), "twice": [2.0 * i for i in range(100, 3000)]})
    assert read(pickle.loads(pickle.dumps(reader)), 700) == expected
    dataprep.convert(reader, tmp_path / "out", workers=1)
    assert to_arrow(tmp_path / "out").read_all() == expected
    (instance,) = server.instances.values()
    assert instance.hints["odps.sql.x"] == "1"


def test_only_the_same_instance_has_the_same_fingerprint(server, caplog):
    caplog.set_level("INFO", "dataprep")
    url = server.create(COLUMNS, people(0, 30))
    first = open_reader(url, where="id > 4").fingerprint()
    instance = re.search(r"instance=(\w+)", caplog.text)[1]
    server.table(url).put("", people(0, 1))
    again = open_reader(url, where="id > 4", instance=instance)
    assert (again.fingerprint(), ids(again)) == (first, list(range(5, 30)))
    with pytest.raises(UsageError, match=r"ran other SQL.*id > 4"):
        open_reader(url, where="id > 5", instance=instance).tasks()
    assert [unit.stamp for unit in again.source_units()] == [""]
    server.table(url).put("", people(0, 30))
    assert open_reader(url, where="id > 4").fingerprint() != first


@pytest.mark.parametrize(
    "kind", [{"is_view": True}, {"is_external": True}, {"primary_key": ["id"]}]
)
def test_views_and_external_and_delta_tables_are_read_by_a_select(server, kind):
    url = server.create(COLUMNS, people(0, 30), name="hr.people")
    vars(server.table(url)).update(kind)
    assert read(open_reader(url)) == people(0, 30)
    reader = open_reader(url)
    reader.expect_at_most(3)
    assert read(reader) == people(0, 3)


def test_a_querys_timestamps_keep_their_nulls_and_never_wrap(server):
    rows = pa.table({"at": pa.array([-1, None, 10**18 + 1], pa.timestamp("ns", "UTC"))})
    url = server.create({"at": "timestamp"}, rows)
    reader = open_reader(url, where="1 = 1")
    assert read(reader) == rows
    (instance,) = server.instances.values()
    year_9999 = pa.array([(253_402_214_400, 0)] * 3, instance.result.parts[""]["at"].type)
    instance.result.parts[""] = pa.table({"at": year_9999})
    with pytest.raises(DataprepError, match="'at' has a TIMESTAMP outside"):
        read(reader)


@pytest.mark.parametrize(
    ("suffix", "options", "message"),
    [
        ("", {"query": "DROP TABLE t"}, "one SELECT statement"),
        ("", {"query": "SELECT 1; DROP TABLE t"}, "one SELECT statement"),
        ("", {"query": "WITH a AS (SELECT 1) INSERT INTO t SELECT * FROM a"}, "one SELECT"),
        ("", {}, "names no table"),
        ("/t", {"query": "SELECT 1"}, "a query names its own tables"),
        ("/t", {"where": "1 = 1) OR (id > 0"}, "one condition"),
        ("/t", {"where": "name = 'a"}, "one condition"),
        ("/t", {"where": ""}, "one condition"),
        ("/t?where=id>1", {"where": "id > 2"}, "give where once"),
        ("/t", {"instance": "i1"}, "read without SQL"),
        ("/t", {"where": "id > 2", "instance": "i1"}, "Instance not found"),
    ],
)
def test_mistakes_are_refused_before_any_sql_runs(server, suffix, options, message):
    server.create(COLUMNS, people(0, 3), name="t")
    with pytest.raises(DataprepError, match=message):
        open_reader(f"odps://{PROJECT}{suffix}", **options).tasks()
    assert not server.instances


def test_a_failed_statement_gives_the_services_message(server):
    with pytest.raises(DataprepError, match=r"instance i\w+ failed: .*no such column: nme"):
        open_reader(server.create(COLUMNS, people(0, 3)), where="nme = 1").tasks()
    assert server.counts["sql"] == 1


def test_an_interrupted_statement_is_stopped(server, monkeypatch):
    from readers.odps import sql

    def interrupt(seconds):
        raise KeyboardInterrupt

    server.polls = 100
    monkeypatch.setattr(sql, "time", type("Clock", (), {"sleep": interrupt}))
    with pytest.raises(KeyboardInterrupt):
        open_reader(f"odps://{PROJECT}", query="SELECT 1 AS one")
    assert len(server.stopped) == 1


def test_rows_reach_a_delta_table_by_key_and_only_at_the_commit(server):
    from readers.odps.upload import TableUpload

    url = server.create(COLUMNS, {"p=a": people(0, 5), "p=b": people(0, 1)}, keys={"p": "string"})
    server.table(url).primary_key = ["id"]

    def write(partition, mode, rows):
        service, before = service_of(url), dict(server.table(url).parts)
        upload = pickle.loads(
            pickle.dumps(TableUpload(service, service.describe(), partition, mode))
        )
        upload.write_block(0, lambda: map(upload.conform, rows.to_batches()))
        assert server.table(url).parts == before
        upload.commit([0])

    with pytest.raises(DataprepError, match="already has rows"):
        write({"p": "a"}, "error", people(0, 1))
    write({"p": "a"}, "append", people(3, 8))
    write({"p": "b"}, "overwrite", people(5, 7))
    write({"p": "c"}, "error", people(9, 10))
    assert server.table(url).parts == {
        "p=a": people(0, 8),
        "p=b": people(5, 7),
        "p=c": people(9, 10),
    }
    assert len(server.tables) == 1
