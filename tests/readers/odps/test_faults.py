import pickle
import threading

import pyarrow as pa
import pytest

from readers import DataprepError, open_reader
from tests.readers.odps.test_reader import COLUMNS, people, read

pytestmark = pytest.mark.slow

ROWS = people(0, 20_000)
FAULTS = ["cut", "short", "empty", "corrupt", "drop", "expire", 308, 429, 500, 503]


@pytest.fixture
def url(server):
    return server.create(COLUMNS, ROWS)


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_neither_drops_nor_repeats_a_row(server, url, fault, compress):
    server.inject("data", fault, None, fault)
    assert read(open_reader(url, compress=compress), 7000) == ROWS


def test_batches_are_the_same_with_and_without_faults(server, url):
    reader = open_reader(url)
    (task,) = reader.tasks()
    calm = list(reader.read_batches(task))
    server.inject("data", *FAULTS)
    assert list(reader.read_batches(task)) == calm


def test_rows_past_the_task_are_never_served(server, url):
    server.inject("data", "long")
    assert read(open_reader(url), 7100) == ROWS


def test_planning_outlasts_faults(server):
    url = server.create(COLUMNS, {f"p={i}": people(i, i + 1) for i in range(5)}, keys={"p": "int"})
    server.inject("table", 500, "drop")
    server.inject("partitions", None, 503)
    server.inject("session", 308, 429, 500, "drop")
    server.inject("attach", 429)
    assert read(open_reader(url))["p"].to_pylist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("fault", [429, 308, 500, "empty", "drop"])
def test_retries_end(server, url, fault):
    server.inject("data", *[fault] * 3)
    with pytest.raises(DataprepError, match="gave up after 3 tries"):
        read(open_reader(url, retries="2"))
    assert server.counts["data"] == 3


def test_a_failed_plan_ends_the_other_partitions_retries(server, monkeypatch):
    from readers.odps import service

    monkeypatch.setattr(service, "FIRST_WAIT_SECONDS", 60)
    reader = open_reader(server.create(COLUMNS, {"p=a": ROWS, "p=b": ROWS}, keys={"p": "string"}))
    server.inject("session", 429, 403)
    before = set(threading.enumerate())
    with pytest.raises(DataprepError, match="granted access"):
        reader.tasks()
    for thread in set(threading.enumerate()) - before:
        if not thread.daemon:
            thread.join(30)
            assert not thread.is_alive()


def test_progress_restores_the_retries(server, url):
    server.inject("data", *["short"] * 6)
    assert read(open_reader(url, retries=1)) == ROWS


def test_a_refusal_is_not_retried(server, url):
    server.inject("data", 403)
    with pytest.raises(DataprepError, match="granted access"):
        read(open_reader(url))
    assert server.counts["data"] == 1


def test_an_expired_session_is_renewed_once_in_a_process(server):
    url = server.create(COLUMNS, {"p=a": ROWS}, keys={"p": "string"})
    pickled = pickle.dumps(open_reader(url, columns=list(COLUMNS)))
    server.expire_sessions()
    for _ in range(2):
        assert read(pickle.loads(pickled), 5000) == ROWS
    assert server.counts["session"] == 2


def test_sessions_that_keep_expiring_end_the_job(server, url):
    server.inject("data", "expire", "expire")
    with pytest.raises(DataprepError, match="expired"):
        read(open_reader(url))


@pytest.mark.parametrize("expired", [False, True])
@pytest.mark.parametrize("spec", ["", "p=a"])
def test_a_table_rewritten_with_as_many_rows_is_an_error(server, spec, expired):
    keys = {"p": "string"} if spec else None
    url = server.create(COLUMNS, {spec: ROWS} if spec else ROWS, keys=keys)
    reader = open_reader(url)
    first, second = reader.tasks(10_000)
    list(reader.read_batches(first))
    server.table(url).put(spec, people(1, 20_001))
    if expired:
        server.expire_sessions()
    with pytest.raises(DataprepError, match="changed during the job"):
        list(reader.read_batches(second))


def test_a_column_that_changes_type_before_planning_is_an_error(server):
    url = server.create({"x": "bigint"}, pa.table({"x": [1]}))
    reader = open_reader(url)
    server.create({"x": "double"}, pa.table({"x": [1.0]}), name=url.rpartition("/")[2])
    with pytest.raises(DataprepError, match="changed during the job"):
        reader.tasks()
