"""A 40-column table to Examples and back, beside tfx-bsl, protobuf and the tfrecord package."""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any

from benchmarks import clicklog, table_contestants
from benchmarks.harness import Bench, Row, Run, dataprep, timed
from readers import open_reader
from readers.examples import decode_record

ROWS = 2_000_000
# The row-by-row peers would take many minutes for all the rows, and their rate is steady.
FEW_ROWS = 100_000
# Its other dependencies, TensorFlow and Beam among them, play no part in its C++ encoder.
TFX_BSL = ("--no-deps", "tfx-bsl==1.21.0", "pyarrow==27.0.0", "numpy==2.4.6")
TFRECORD = ("tfrecord==1.14.6", "protobuf==7.37.1", "pyarrow==27.0.0")


def run(bench: Bench) -> list[Row]:
    rows, few_rows = bench.scaled(ROWS), bench.scaled(FEW_ROWS)
    tfx_bsl = bench.peer_python("tfx-bsl", *TFX_BSL)
    tfrecord = bench.peer_python("tfrecord", *TFRECORD)
    table = clicklog.write_parquet(bench.scratch / "clicks.parquet", rows)
    few = clicklog.write_parquet(bench.scratch / "few.parquet", few_rows)
    samples: dict[str, list[Any]] = {}
    peaks = []

    def contest(python: str, name: str, source: Path) -> float:
        sample = bench.scratch / "sample.json"
        done = timed([python, "-P", table_contestants.__file__, name, source, sample])
        samples[name] = json.loads(sample.read_text())
        return float(done.stdout)

    def convert(source: Path, expected: int, *options: str, workers: int = 1) -> Run:
        output = bench.fresh("out")
        done = timed(dataprep("convert", source, output, "--workers", workers, "--json", *options))
        assert json.loads(done.stdout)["records"] == expected
        return done

    def whole_conversion() -> float:
        done = convert(table, rows)
        peaks.append(done.peak_mb)
        return rows / done.seconds

    rates = bench.medians(
        {
            "encoder": lambda: contest(sys.executable, "our_encoder", table),
            "tfx-bsl": lambda: contest(tfx_bsl, "tfx_bsl", table),
            "uncompressed": lambda: rows / convert(table, rows, "--compression", "none").seconds,
            "2 workers": lambda: rows / convert(table, rows, workers=2).seconds,
            "convert": whole_conversion,
            "protobuf": lambda: contest(tfrecord, "protobuf", few),
        }
    )
    dataset = bench.scratch / "out"
    ours = _features(samples["our_encoder"])
    assert ours == _features(samples["tfx_bsl"])
    assert ours == _features(_first_records(dataset, len(ours)))

    convert(few, few_rows, "--format", "tfrecord", "--compression", "none")
    expected = _features(samples["protobuf"])
    assert expected == _features(_first_records(dataset, len(expected)))
    rates |= bench.medians(
        {
            "decoder": lambda: contest(sys.executable, "our_decoder", dataset),
            "tfrecord": lambda: contest(tfrecord, "tfrecord", dataset),
        }
    )
    assert samples["our_decoder"] == samples["tfrecord"]

    (tenfold := bench.scratch / "tenfold").mkdir()
    for copy in range(10):
        (tenfold / f"{copy}.parquet").hardlink_to(table)
    tenfold_peak = convert(tenfold, 10 * rows).peak_mb

    def rate(work: str, peer: str, ours: str, theirs: str) -> Row:
        return Row(work, peer, rates[ours], rates[theirs], "rows/s", "higher")

    by_row = "protobuf row by row, in 1 process"
    return [
        rate("40-column table to Examples, per core", "tfx-bsl", "encoder", "tfx-bsl"),
        rate("Parquet to shards, with the defaults (2 workers)", by_row, "2 workers", "protobuf"),
        rate("Parquet to shards, 1 worker", by_row, "convert", "protobuf"),
        rate("Parquet to shards, 1 worker, not compressed", by_row, "uncompressed", "protobuf"),
        Row(
            "Parquet to shards, 20 million rows: peak memory",
            "2 million rows",
            tenfold_peak,
            max(peaks),
            "MB",
        ),
        rate("Shards to numpy batches", "the tfrecord package", "decoder", "tfrecord"),
    ]


def _first_records(dataset: Path, count: int) -> list[str]:
    reader = open_reader(dataset)
    return [record.hex() for record in reader.read_records(reader.tasks(count)[0])]


def _features(records: list[str]) -> list[dict[str, Any]]:
    """Writers order features differently, and tfx-bsl writes a null as a feature with no values."""
    decoded = (decode_record(bytes.fromhex(record)) for record in records)
    return [{name: values for name, values in one.items() if values} for one in decoded]
