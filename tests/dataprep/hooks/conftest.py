import contextlib

import pyarrow as pa
import pyarrow.parquet as pq
import pytest


class InlineEngine:
    """Runs tasks in the test's process, last first. Starting a worker takes longer than most."""

    def run(self, function, shared, items, after_crash=None):
        return ((n, function(shared, item)) for n, item in reversed(list(enumerate(items))))


@pytest.fixture(autouse=True)
def inline(request, monkeypatch):
    """Tests that are marked slow or system get real workers."""
    if not {"slow", "system"} & {mark.name for mark in request.node.iter_markers()}:
        engine = contextlib.nullcontext(InlineEngine())
        monkeypatch.setattr("dataprep.api.start_engine", lambda *_, **__: engine)


@pytest.fixture
def parquet(tmp_path):
    """Writes a Parquet file from a table or a dict of columns."""

    def write(columns, name="in.parquet", **options):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table(columns), tmp_path / name, **options)
        return tmp_path / name

    return write
