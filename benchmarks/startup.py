"""How long the command takes to answer."""

from __future__ import annotations

import dataclasses
import sys

from benchmarks.archives import random_tar
from benchmarks.harness import Bench, Row, dataprep, timed


def run(bench: Bench) -> list[Row]:
    random_tar(bench.scratch / "in.tar", 1000, 100)
    timed(dataprep("convert", bench.scratch / "in.tar", bench.scratch / "out"))
    times = dataclasses.replace(bench, repeats=5 * bench.repeats).medians(
        {
            "--help": lambda: timed(dataprep("--help")).seconds,
            "inspect": lambda: timed(dataprep("inspect", bench.scratch / "out")).seconds,
            "pyarrow": lambda: timed([sys.executable, "-c", "import pyarrow"]).seconds,
        }
    )
    return [
        Row(f"`dataprep {name}`", "`import pyarrow`", times[name], times["pyarrow"])
        for name in ("--help", "inspect")
    ]
