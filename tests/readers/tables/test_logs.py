"""Hudi tables, streaming sinks and Databricks's commit markers."""

import json

import pytest

from readers import open_reader
from tests.readers.tables.rows import refusal, rows

LEFT_OUT = "files that were replaced or never committed"


def batch(*names):
    entries = [{"path": f"hdfs://moved/out/ds=1/{name}", "action": "add"} for name in names]
    return "\n".join(["v1", *map(json.dumps, entries)])


def test_hudi_is_refused(write, tmp_path):
    write("", "t/.hoodie/hoodie.properties")
    file = write('{"x": 1}\n{"x": 2}\n', "t/ds=1/a.jsonl")
    for source in (tmp_path, tmp_path / "t", tmp_path / "t/ds=1", file):
        assert "a Hudi table" in refusal(source)


def test_a_sink_is_read_through_its_log(write, tmp_path):
    for x, name in enumerate("abcd"):
        write(f'{{"x": {x}}}\n', f"out/ds=1/{name}.jsonl")
    write(batch("b.jsonl"), "out/_spark_metadata/8")
    write(batch("a.jsonl"), "out/_spark_metadata/9.compact")
    write(batch("d.jsonl"), "out/_spark_metadata/10")
    out = tmp_path / "out"
    assert [row["x"] for row in rows(out, reader="jsonl", partition="ds>0")] == [0, 3]
    assert open_reader(out, reader="jsonl").skipped[LEFT_OUT] == 2
    assert "output of a Spark stream" in refusal(out / "ds=1", reader="jsonl")
    assert "b.jsonl was replaced or never committed" in refusal(out, reader="folder")
    write(batch(), "out/_spark_metadata/12")
    assert "lacks batch 11" in refusal(out, reader="jsonl")


def test_databricks_markers_are_applied(write, tmp_path):
    names = [f"part-00000-tid-{tid}-0-c000.jsonl" for tid in (11, 22, 33, 44)]
    files = [write(f'{{"x": {x}}}\n', f"t/{name}") for x, name in enumerate(names)]
    for tid in (11, 22, 33):
        write("", f"t/_started_{tid}")
    write(json.dumps({"added": names[:1], "removed": []}), "t/_committed_11")
    write(json.dumps({"added": names[1:2], "removed": names[:1]}), "t/_committed_22")
    # The markers of the last one are old enough to have been cleaned up.
    assert rows(tmp_path / "t", reader="jsonl") == [{"x": 1}, {"x": 3}]
    assert rows(files[1]) == [{"x": 1}]
    for source in (files[0], files[2], f"{tmp_path}/t/*.jsonl"):
        assert "was replaced or never committed" in refusal(source, reader="jsonl")


@pytest.mark.slow
def test_a_real_sink(spark, tmp_path):
    spark.range(5).write.parquet(str(tmp_path / "in"))
    stream = spark.readStream.schema("id long").parquet(str(tmp_path / "in")).writeStream
    stream = stream.option("checkpointLocation", str(tmp_path / "state")).trigger(availableNow=True)
    stream.start(str(out := tmp_path / "out")).awaitTermination(120)
    written = max(out.glob("*.parquet"), key=lambda file: file.stat().st_size)
    (out / "part-00000-retried.parquet").write_bytes(written.read_bytes())
    expected = sorted(row.id for row in spark.read.parquet(str(out)).collect())
    assert sorted(row["id"] for row in rows(out)) == expected == list(range(5))
