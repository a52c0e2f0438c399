"""Time and peak memory at ten times the size, and a job of a billion records."""

from __future__ import annotations

import json
import sys
from pathlib import Path

from benchmarks.archives import CONTESTANTS, DICT_HOOK, random_tar
from benchmarks.harness import Bench, Row, Run, dataprep, timed


def _convert(bench: Bench, files: int, size: int, *options: object) -> Run:
    tar, files = bench.scratch / "in.tar", bench.scaled(files)
    random_tar(tar, files, size)
    arguments = ["--hook", DICT_HOOK, "--workers", 2, "--json", *options]
    run = timed(dataprep("convert", tar, bench.fresh("out"), *arguments))
    if json.loads(run.stdout)["records"] != files:
        raise RuntimeError("records are missing")
    return run


def _tenfold(work: str, small: Run, large: Run) -> list[Row]:
    return [
        Row(f"{work}: time", "ten times a tenth of it", large.seconds, 10 * small.seconds),
        Row(f"{work}: largest process", "a tenth of it", large.peak_mb, small.peak_mb, "MB"),
    ]


def _billion(bench: Bench) -> list[Row]:
    def plan(shards: int) -> tuple[Run, Run]:
        out: Path = bench.fresh("planned")
        driver = timed(
            [sys.executable, CONTESTANTS / "synthetic_job.py", out, bench.scaled(shards)]
        )
        print(f"  manifest: {(out / 'manifest.json').stat().st_size:,} bytes", file=sys.stderr)
        return driver, timed(dataprep("inspect", out))

    (small, small_open), (large, large_open) = plan(10_000), plan(100_000)
    return [
        *_tenfold("the driver of 1 billion records in 100,000 shards", small, large),
        *_tenfold("`inspect` on that dataset", small_open, large_open),
    ]


def run(bench: Bench) -> list[Row]:
    large = _convert(bench, 200_000, 100_000)
    rows = _tenfold("20 GB tar of 200,000 files", _convert(bench, 20_000, 100_000), large)
    many, work = _convert(bench, 10**7, 100), "10 million tiny files"
    rows += _tenfold(work, _convert(bench, 10**6, 100), many)
    shuffle = ("--shuffle", "--no-sync")
    shuffled = (_convert(bench, files, 10_000, *shuffle) for files in (20_000, 200_000))
    return [*rows, *_tenfold("a 2 GB shuffle in 128 MB", *shuffled), *_billion(bench)]
