"""Sessions are started when they are needed, and within the service's quota."""

import json
import pickle

import pyarrow as pa
import pytest
from click.testing import CliRunner

import dataprep
from jobs.cli.datasets import head
from readers import DataprepError, open_reader
from readers.loading.arrow import to_arrow
from tests.readers.odps.test_reader import COLUMNS, people, read

pytestmark = pytest.mark.slow


def daily(server, sizes, listed=True):
    """Create a table with partitions of these sizes, whose ids count through all of them."""
    rows, parts, start = people(0, sum(sizes)), {}, 0
    for day, size in enumerate(sizes):
        parts[f"ds={day}"], start = rows[start : start + size], start + size
    url = server.create(COLUMNS, parts, keys={"ds": "bigint"})
    if listed:
        server.table(url).listed = {spec: len(part) for spec, part in parts.items()}
    server.partitions_per_page = 400
    return url


@pytest.mark.system
def test_a_thousand_partitions_convert_within_the_quota(server, tmp_path):
    days = 1000
    url = daily(server, [3] * days)
    server.quota = (200, 5)
    dataprep.convert(url, tmp_path / "out", workers=2)
    rows = to_arrow(tmp_path / "out").read_all()
    assert rows.select(list(COLUMNS)) == people(0, 3 * days)
    assert rows["ds"].to_pylist() == [day for day in range(days) for _ in range(3)]
    assert len(server.started) == days


def test_tasks_wait_for_the_quota(server):
    reader = open_reader(daily(server, [2] * 3), retries=1)
    server.inject("session", None, *[429] * 4)
    assert read(reader)["id"].to_pylist() == list(range(6))
    assert (len(server.started), server.counts["session"]) == (3, 7)


def test_without_statistics_the_plan_waits_for_the_quota(server):
    server.quota = (10, 0.1)
    reader = open_reader(daily(server, [2] * 30, listed=False))
    assert read(reader)["id"].to_pylist() == list(range(60))
    assert len(server.started) == 30


def test_the_wait_for_the_quota_ends(server, monkeypatch):
    monkeypatch.setattr("readers.odps.service._LONGEST_QUOTA_WAIT_SECONDS", 0)
    server.inject("session", *[429] * 11)
    with pytest.raises(DataprepError, match=r"gave up after 11 tries.*quota"):
        read(open_reader(daily(server, [2]), retries=1))


@pytest.mark.parametrize("listed", [True])
def test_head_opens_one_session(server, listed):
    done = CliRunner().invoke(head, [daily(server, [3] * 1000, listed), "--json"])
    assert [row["id"] for row in json.loads(done.stdout)["records"]] == [0, 1, 2]
    assert server.counts["session"] == 1


def test_planning_opens_none_and_a_partition_has_a_stamp_of_its_own(server):
    url = daily(server, [3, 0, 3])
    before = open_reader(url).source_units()
    reader = pickle.loads(pickle.dumps(open_reader(url)))
    assert (len(reader.tasks()), reader.source_units()) == (2, before)
    server.table(url).put("ds=2", people(7, 10))
    after = open_reader(url).source_units()
    assert [old == new for old, new in zip(before, after, strict=True)] == [True, True, False]
    assert server.counts["session"] == 0
    assert reader.fingerprint() != open_reader(url).fingerprint()
    with pytest.raises(DataprepError, match="ds=2 changed during the job"):
        read(reader)


def test_only_the_expected_partitions_are_counted(server):
    reader = open_reader(daily(server, [3] * 9, listed=False))
    reader.expect_only([reader.source_units()[4].name])
    assert (read(reader)["id"].to_pylist(), server.counts["session"]) == ([12, 13, 14], 1)


def test_every_partition_is_read_through_one_session_whichever_copies_read_it(server, monkeypatch):
    from readers.odps import download, reader

    monkeypatch.setattr(reader, "_TASK_BYTES", 500)
    monkeypatch.setattr(reader, "_MOST_SHARED_SESSIONS", 2)
    pickled = pickle.dumps(open_reader(daily(server, [20, 40, 2, 30])))
    assert server.counts["session"] == 2
    found = []
    tasks = pickle.loads(pickled).tasks()
    for task in tasks:
        download._own_sessions.clear()  # As in another process.
        found += [row["id"] for row in pickle.loads(pickled).read_records(task)]
    assert (found, server.counts["session"]) == (list(range(92)), 4)
    assert len(tasks) > 4


def test_tasks_of_a_size_that_was_asked_for_share_their_sessions(server):
    from readers.odps import download

    reader = open_reader(daily(server, [4, 2, 6]))
    tasks, found = reader.tasks(2), []
    for task in tasks:
        download._own_sessions.clear()  # As in another process.
        found += [row["id"] for row in pickle.loads(pickle.dumps(reader)).read_records(task)]
    assert (found, server.counts["session"]) == (list(range(12)), 3)


@pytest.mark.parametrize("count", [2, 4])
def test_wrong_statistics_are_an_error_with_a_way_out(server, count):
    url = daily(server, [3, 3])
    server.table(url).listed["ds=1"] = count
    with pytest.raises(DataprepError, match=r"ds=1 has 3 rows.*listed_counts=false"):
        read(open_reader(url))
    assert read(open_reader(url, listed_counts="false")).num_rows == 6


def test_a_count_of_none_is_not_believed_of_a_partition_with_bytes(server):
    url = daily(server, [3, 3])
    server.table(url).listed["ds=1"] = 0
    assert read(open_reader(url)).num_rows == 6


def test_a_vector_has_the_partitions_value_only_when_asked(server):
    rows = {"ds=20240301": pa.table({"x": [0.5], "label": [1]})}
    url = server.create({"x": "double", "label": "bigint"}, rows, keys={"ds": "string"})
    for columns, vector in ((None, [0.5, 1]), ("ds,x", [20240300, 0.5])):
        reader = open_reader(url, as_vector=True, columns=columns)
        assert [one.tolist() for one in reader.read_records(*reader.tasks())] == [vector]
        assert len(reader.metadata.column_names) == 2
