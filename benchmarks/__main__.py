"""Runs the benchmarks, and puts their table and chart into docs/performance.md."""

from __future__ import annotations

import compileall
import importlib
import json
import os
import sys
import tempfile
from pathlib import Path

import click

from benchmarks.harness import ROOT, Bench, Row
from benchmarks.publish import publish, table

NAMES = (
    *("archives", "update", "spark", "tables", "text", "corpus", "reading", "loaders"),
    *("mixing", "cloud", "training", "link", "embedding", "startup", "scale"),
)
PACKAGES = ("readers", "dataprep", "trainer", "jobs")
RESULTS = ROOT / "benchmarks" / "results.json"


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(NAMES))
@click.option("--scale", default=1.0, help="Multiplies the sizes. Only 1 is published.")
@click.option("--repeats", default=3, help="Rounds to take the median of.")
@click.option(
    "--scratch", type=Path, help="Where data goes: about 30 GB. Default: the temp folder."
)
def main(names: tuple[str, ...], scale: float, repeats: int, scratch: Path | None) -> None:
    os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    for package in PACKAGES:  # As pip did for the peers.
        compileall.compile_dir(ROOT / package, quiet=1)
    for name in names or NAMES:
        print(name, file=sys.stderr)
        with tempfile.TemporaryDirectory(prefix="dataprep-bench-", dir=scratch) as folder:
            bench = Bench(Path(folder), ROOT / ".tools" / "peers", scale, repeats)
            rows = importlib.import_module(f"benchmarks.{name}").run(bench)
        print(table(rows), flush=True)
        if scale == 1:
            results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
            results[name] = [vars(row) for row in rows]
            RESULTS.write_text(json.dumps(results, indent=1) + "\n")
            publish([Row(**row) for each in NAMES for row in results.get(each, ())])


main()
