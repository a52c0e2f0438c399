"""Tables in memory give what the same table gives from a Parquet file."""

import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dataprep
from readers import DataprepError
from tests.stored import examples_of, records_of

ROWS = {
    "id": [1, 2, 3],
    "name": ["a long name, which no view holds inline", None, "c"],
    "kind": ["x", "y", "x"],
    "words": [["a"], ["b", "c"], ["d"]],
}


def in_pandas():
    pandas = pytest.importorskip("pandas", "2.2")  # The first with __arrow_c_stream__.
    return pandas.DataFrame(ROWS).astype({"kind": "category"})


def in_polars():
    polars = pytest.importorskip("polars")
    return polars.DataFrame(ROWS, schema_overrides={"kind": polars.Categorical})


def read_once():
    return pa.table(ROWS).to_reader(max_chunksize=2)


@pytest.mark.parametrize("make", [read_once, in_pandas, in_polars])
def test_a_table_gives_the_records_of_its_parquet_file(make, tmp_path):
    pq.write_table(pa.table(ROWS), tmp_path / "t.parquet")
    dataprep.convert(tmp_path / "t.parquet", tmp_path / "expected", workers=1)
    dataprep.convert(make(), tmp_path / "out", workers=1)
    assert records_of(tmp_path / "out") == records_of(tmp_path / "expected")
    assert not list((tmp_path / "out").rglob("*.arrows"))


def test_a_table_of_several_batches_keeps_its_order_up_to_a_limit(tmp_path):
    table = pa.table({"id": range(1000), "data": [bytes(10_000)] * 1000})
    dataprep.convert(table, tmp_path / "out", limit=900, columns=["id"], workers=1)
    assert examples_of(tmp_path / "out") == [{"id": [number]} for number in range(900)]


def test_tables_are_appended_through_a_hook_and_a_repeat_is_noticed(tmp_path):
    for ids in ([1, 2], [3], [3]):
        job = {"hook": lambda row: {"twice": 2 * row["id"]}, "append": True, "workers": 1}
        dataprep.convert(pa.table({"id": ids}), tmp_path / "out", **job)
    assert examples_of(tmp_path / "out") == [{"twice": [2]}, {"twice": [4]}, {"twice": [6]}]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: [{"id": 1}], "got a list of dict. Make a table"),
        (lambda: np.zeros((2, 2)), "got ndarray"),
        (lambda: [pa.table(ROWS)] * 2, "Join the tables"),
        (lambda: in_polars().lazy(), "collect"),
        (lambda: pa.chunked_array([[1]]), "single column"),
    ],
)
def test_other_objects_are_refused_with_the_remedy(make, message, tmp_path):
    with pytest.raises(DataprepError, match=message):
        dataprep.convert(make(), tmp_path / "out", workers=1)


KILLED_BEFORE_ITS_COMMIT = """
import os, sys, pyarrow, dataprep
from dataprep.conversion import pipeline

pipeline.commit_dataset = lambda *_: os.kill(os.getpid(), 9)
dataprep.convert(pyarrow.table({"id": [1, 2]}), sys.argv[1], workers=1)
"""


def test_a_killed_conversion_of_a_table_in_memory_starts_over(out):
    killed = subprocess.run([sys.executable, "-c", KILLED_BEFORE_ITS_COMMIT, out], timeout=120)
    assert killed.returncode == -9
    dataprep.convert(pa.table({"id": [3]}), out, workers=1)
    assert examples_of(out) == [{"id": [3]}]
