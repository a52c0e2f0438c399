"""Fixtures. `project` is the loopback server's, and a real one too where its variables are set.

The real one is named only by DATAPREP_TEST_ODPS_{ENDPOINT,PROJECT,ACCESS_ID,ACCESS_KEY}. The
variables that users have set for their own work are removed before each test.
"""

import os
import uuid

import pyarrow as pa
import pytest

from tests.odps.server import PROJECT, Server, Table

_REAL = {
    name: os.environ.get(f"DATAPREP_TEST_ODPS_{name}")
    for name in ("ENDPOINT", "PROJECT", "ACCESS_ID", "ACCESS_KEY")
}
_NEW_TYPES = {"odps.sql.type.system.odps2": "true", "odps.sql.decimal.odps2": "true"}


def _log_in(monkeypatch, **variables):
    for name in list(os.environ):
        if name.startswith(("ODPS_", "MAXCOMPUTE_", "DATAPREP_SEND_")):
            monkeypatch.delenv(name)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


class LoopbackProject(Server):
    def create(self, columns, rows=None, *, keys=None, name=None):
        """Return a table's URL. `rows` is an Arrow table, or a dict of them by partition; None
        is none.
        """
        name = name or f"t{len(self.tables)}"
        table = self.tables[name] = Table(columns, keys or {})
        for spec, part in (rows or {} if keys else {"": rows}).items():
            table.put(spec, table.empty() if part is None else part)
        return f"odps://{PROJECT}/{name.replace('.', '/')}"

    def unused_url(self):
        return f"odps://{PROJECT}/new_{uuid.uuid4().hex}"

    def table(self, url):
        return self.tables[url.removeprefix(f"odps://{PROJECT}/").replace("/", ".")]

    def rows(self, url, spec=""):
        return self.table(url).parts[spec].to_pylist()


class RealProject:
    """Fills and reads tables with pyodps's row protocol, not the Arrow one that we use."""

    def __init__(self):
        from odps import ODPS

        login = (_REAL[name] for name in ("ACCESS_ID", "ACCESS_KEY", "PROJECT", "ENDPOINT"))
        self.client, self.names = ODPS(*login, overwrite_global=False), []

    def create(self, columns, rows=None, *, keys=None):
        url = self.unused_url()
        definitions = tuple(
            ", ".join(f"`{name}` {sql}" for name, sql in group.items())
            for group in (columns, keys or {})
        )
        table = self.client.create_table(
            self.names[-1], definitions, lifecycle=1, hints=dict(_NEW_TYPES)
        )
        for spec, part in (rows or {} if keys else {None: rows}).items():
            with table.open_writer(partition=spec, create_partition=bool(spec)) as writer:
                for row in (part or pa.table({})).to_pylist():
                    writer.write(list(row.values()))
        return url

    def unused_url(self):
        self.names.append(f"dataprep_test_{uuid.uuid4().hex}")
        return f"odps://{_REAL['PROJECT']}/{self.names[-1]}"

    def rows(self, url, spec=""):
        table = self.client.get_table(url.rpartition("/")[2])
        names = [column.name for column in table.table_schema.simple_columns]
        with table.open_reader(partition=spec or None, reopen=True) as reader:
            return [{name: record[name] for name in names} for record in reader]

    def close(self):
        for name in self.names:
            self.client.delete_table(name, if_exists=True)


@pytest.fixture
def server(monkeypatch):
    from readers.odps import service

    server = LoopbackProject()
    monkeypatch.setattr(service, "FIRST_WAIT_SECONDS", 0.001)
    _log_in(monkeypatch, **server.environment)
    yield server
    server.close()
    assert not any(server.faults.values()), "Some injected faults were never met."


@pytest.fixture(params=["loopback", "real"] if all(_REAL.values()) else ["loopback"])
def project(request, monkeypatch):
    if request.param == "loopback":
        yield request.getfixturevalue("server")
        return
    _log_in(monkeypatch, **{f"ODPS_{n}": _REAL[n] for n in ("ENDPOINT", "ACCESS_ID", "ACCESS_KEY")})
    real = RealProject()
    yield real
    real.close()
