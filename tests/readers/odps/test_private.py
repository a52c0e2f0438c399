"""What we expect of the parts of pyodps that it doesn't document."""

import logging
import sys
import threading
from types import SimpleNamespace

import pyarrow as pa
import pytest

from readers import DataprepError, open_reader
from tests.odps.server import PROJECT
from tests.readers.odps.test_reader import COLUMNS, people, read

pytestmark = pytest.mark.slow


@pytest.fixture
def private():
    from readers.odps import private

    return private


def service_of(url):
    from readers.odps.address import parse_url
    from readers.odps.login import Login
    from readers.odps.service import Service

    return Service(parse_url(url)[0], Login())


@pytest.mark.parametrize("name", ["odps.rest:RestClient.renamed", "odps.renamed:RestClient"])
def test_a_name_that_is_gone_is_named(private, name):
    with pytest.raises(DataprepError, match=r"pyodps \d.* has no odps\..*renamed.*constraints"):
        private.internal(name)


def test_our_options_hold_in_one_thread_and_block(private):
    from odps import options

    elsewhere = []
    with private.own_options():
        assert (options.local_timezone, options.retry_times) == (False, 0)
        thread = threading.Thread(target=lambda: elsewhere.append(options.local_timezone))
        thread.start()
        thread.join()
    assert [*elsewhere, options.local_timezone] == [None, None]


@pytest.mark.parametrize("status", [308, 429, 500])
def test_the_tunnel_makes_each_request_once(private, server, status):
    service = service_of(server.create(COLUMNS, people(0, 1)))
    server.inject("session", status)
    with private.own_options(), pytest.raises(private.NotRetried) as caught:
        service.tunnel.create_download_session(service.table())
    assert (caught.value.original.status_code, server.counts["session"]) == (status, 1)


def test_a_session_can_forget_a_column_that_has_no_arrow_type(private, server):
    url = server.create({"doc": "json", "id": "bigint"}, pa.table({"doc": ["{}"], "id": [5]}))
    service = service_of(url)
    session = service.tunnel.create_download_session(service.table())
    with pytest.raises(TypeError):
        private.arrow_type_of(session.schema["doc"].type)
    private.keep_columns(session, ["id"])
    assert session.open_arrow_reader(0, 1, columns=["id"]).read().to_pydict() == {"id": [5]}


def test_a_running_spark_is_seen(private, monkeypatch):
    pyspark = pytest.importorskip("pyspark")
    assert hasattr(pyspark.SparkContext, "_active_spark_context")
    monkeypatch.setattr(pyspark.SparkContext, "_active_spark_context", SimpleNamespace())
    assert private.spark_is_running()
    monkeypatch.delitem(sys.modules, "pyspark")
    assert not private.spark_is_running()


def test_no_log_filter_stays(server):
    server.create(COLUMNS, people(0, 1), name="t")
    read(open_reader(f"odps://{PROJECT}/t"))
    assert logging.getLogger("odps.accounts").filters == []
