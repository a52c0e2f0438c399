"""A tar and a DataFrame through spark-submit, start-up included.

The sizes make each plain job last over ten times as long as Spark's start, so there is only one
round.
"""

from __future__ import annotations

import itertools
import os
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import clicklog, content
from benchmarks.archives import CONTESTANTS, DICT_HOOK, checksum_of, write_tar
from benchmarks.harness import ROOT, Bench, Row, timed
from dataprep.encoding.columns import schema_of
from readers import open_reader
from readers.examples import decode_batch

FILES = 1_200_000
ROWS = 2_800_000


def run(bench: Bench) -> list[Row]:
    bench = replace(bench, repeats=1)
    empty = _submit(CONTESTANTS / "spark_empty.py")
    tar = _tar(bench)
    return [tar, Row(tar.work, "an empty Spark job", tar.ours, empty), *_dataframe(bench)]


def _tar(bench: Bench) -> Row:
    files, tar = bench.scaled(FILES), bench.scratch / "documents.tar"
    checksum = write_tar(
        tar, map(str.encode, itertools.islice(content.documents(200, 1800), files))
    )
    times = _race(
        bench,
        tar,
        lambda out: checksum_of(out) == checksum,
        ours=[ROOT / "jobs" / "convert.py", "--hook", DICT_HOOK],
        plain=[CONTESTANTS / "spark_plain_tar.py"],
    )
    tar.unlink()
    work = f"A tar of {files:,} text files on Spark"
    return Row(work, "a plain Spark job: `tarfile` and protobuf", times["ours"], times["plain"])


def _dataframe(bench: Bench) -> list[Row]:
    rows, parquet = bench.scaled(ROWS), bench.scratch / "clicks.parquet"
    table = pa.Table.from_batches(clicklog.batches(rows)).combine_chunks()
    table = table.append_column("id", pa.array(np.arange(rows)))
    pq.write_table(table, parquet, row_group_size=min(clicklog.BATCH_ROWS, -(-rows // 2)))
    times = _race(
        bench,
        parquet,
        lambda out: _has_rows(out, table),
        ours=[CONTESTANTS / "spark_dataframe.py"],
        plain=[CONTESTANTS / "spark_plain_rows.py"],
    )
    work = f"A DataFrame of {rows:,} rows and {table.num_columns} columns"
    floor = _submit(CONTESTANTS / "spark_arrow_floor.py", parquet)
    return [
        Row(work, "a plain Spark job: rows and protobuf", times["ours"], times["plain"]),
        Row(work, "only handing its Arrow batches to Python", times["ours"], floor),
    ]


def _race(
    bench: Bench, source: Path, is_right: Callable[[Path], bool], **jobs: list[object]
) -> dict[str, float]:
    """Time each job, which is a script and its options, and check its records."""

    def measure(job: list[object]) -> float:
        seconds = _submit(*job, source, out := bench.fresh("out"))
        if not is_right(out):
            raise RuntimeError(f"{job[0]}'s records differ from those of {source.name}")
        return seconds

    return bench.medians({name: lambda job=job: measure(job) for name, job in jobs.items()})


def _submit(*job: object) -> float:
    programs = Path(sys.executable).parent
    submit = [programs / "spark-submit", "--master", "local[2]", "--conf", "spark.ui.enabled=false"]
    environment = {"PYSPARK_PYTHON": sys.executable, "PATH": f"{programs}:{os.environ['PATH']}"}
    return timed([*submit, *job], environment).seconds


def _has_rows(shards: Path, table: pa.Table) -> bool:
    """Return True if the shards hold each row of `table` once, with every value, in any order."""
    reader, features, ids = open_reader(shards), schema_of(table.schema), []
    for task in reader.tasks():
        for records in reader.read_batches(task):
            found = pa.table(decode_batch(records, features)).cast(table.schema)
            if not found.equals(table.take(found["id"])):
                return False
            ids.append(found["id"].to_numpy())
    return np.array_equal(np.sort(np.concatenate(ids)), table["id"])
