"""`stats`, `compare` and `export` give on Spark what they give locally."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dataprep
from dataprep import passes
from readers import open_reader
from tests.dataprep.statistics.test_stats import converted

pytestmark = pytest.mark.system


def test_spark_gives_the_local_results(spark, tmp_path, monkeypatch):
    ids = np.arange(6000)
    rows = pa.table({"id": ids, "x": np.sin(ids, dtype=np.float32), "label": ids % 3})
    data = converted(tmp_path, rows)
    monkeypatch.setattr(passes, "GROUP_BYTES", 30_000)
    assert len(passes.group_tasks(open_reader(data))) > 1
    assert dataprep.stats(data, engine="spark") == dataprep.stats(data, workers=1)
    compared = dataprep.compare(tmp_path / "in.parquet", data, key="id", engine="spark")
    assert (compared.failed, compared.shared.records) == (["id"], 6000)
    dataprep.export(data, tmp_path / "back", engine="spark")
    assert pq.read_table(tmp_path / "back") == rows
