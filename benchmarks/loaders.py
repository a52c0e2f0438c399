"""Shuffled streams and lookups from disk, in records per CPU second, with checksums on."""

from __future__ import annotations

import json
import statistics
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import dataprep
from benchmarks.harness import ROOT, Bench, Row, timed

CONTESTANTS = ROOT / "benchmarks" / "contestants"
LITDATA = ("litdata", "litdata==0.2.78", "torch==2.13.0")
_HOOK = CONTESTANTS / "loader_samples.py"
_FIRST_RELEASE = "3a6aedd"
_BEFORE = "the first release"


class Contestant(NamedTuple):
    """A script in `contestants`, the Python that runs it, and the folder or URL of its data."""

    script: str
    python: str
    folder: Path | str
    environment: Mapping[str, str] = {}

    def command(self, action: str, counts: Mapping[str, int]) -> list[object]:
        kinds = [f"{name}={count}" for name, count in counts.items()]
        script = CONTESTANTS / f"loader_{self.script}.py"
        return [self.python, script, action, self.folder, *kinds]

    def run(self, action: str, counts: Mapping[str, int]) -> dict[str, float]:
        """Return the action's figure for each dataset."""
        printed = timed(self.command(action, counts), self.environment).stdout
        return json.loads(printed.splitlines()[-1])


def convert(folder: Path, name: str, count: int, **options: Any) -> None:
    """Make the dataset `name`, such as `images-raw`, of samples of the kind before the dash."""
    folder.mkdir(parents=True, exist_ok=True)
    table = _write_table(folder, name, count)
    dataprep.convert(table, folder / name, hook=_HOOK, workers=2, sync=False, **options)
    table.unlink()


def _write_table(folder: Path, name: str, count: int) -> Path:
    table, kind = folder / f"{name}.csv", name.partition("-")[0]
    table.write_text("kind,number\n" + "".join(f"{kind},{n}\n" for n in range(count)))
    return table


def _first_release(bench: Bench, counts: Mapping[str, int]) -> Contestant:
    """Return our contestant on the first release's code, which comes from the git history.

    That release converts its own datasets, since it refuses today's manifest.
    """
    packages = ("readers", "dataprep", "trainer", "jobs")
    archive = ["git", "-C", ROOT, "archive", _FIRST_RELEASE, *packages]
    code = subprocess.run(archive, check=True, capture_output=True).stdout
    (folder := bench.scratch / "first-release").mkdir()
    subprocess.run(["tar", "-x", "-C", folder], input=code, check=True)
    first = Contestant("dataprep", sys.executable, folder / "data", {"PYTHONPATH": str(folder)})
    for name, count in counts.items():
        paths = _write_table(folder, name, count), f"{first.folder}/{name}"
        command = [first.python, "-P", "-m", "jobs", "convert", *paths, "--hook", _HOOK]
        timed(command, first.environment)
    return first


def run(bench: Bench) -> list[Row]:
    sizes = {"1kB": 100_000, "100kB": 2_500, "images": 1_500, "images-varints": 200}
    counts = {name: bench.scaled(count) for name, count in sizes.items()}
    counts |= {f"{kind}-indexed": counts[kind] for kind in ("1kB", "100kB")}

    def some(*names: str) -> dict[str, int]:
        return {name: counts[name] for name in names}

    def peer(script: str, *environment: str) -> Contestant:
        return Contestant(script, bench.peer_python(*environment), bench.scratch / script)

    ours = Contestant("dataprep", sys.executable, folder := bench.scratch / "dataprep")
    for name, count in counts.items():
        flags = {"raw_arrays": name == "images", "random_access": name.endswith("-indexed")}
        convert(folder, name, count, **flags)
    ours.run("check", counts)
    streams, indexed = some("1kB", "100kB", "images"), some("1kB-indexed", "100kB-indexed")
    # WebDataset's rate doesn't depend on the count, and all the small records would take minutes.
    fewer = streams | {"1kB": max(counts["1kB"] // 5, 1)}
    first = _first_release(bench, some("images-varints", "1kB"))
    jobs = {
        "stream": (ours, "stream", streams | some("images-varints")),
        "LitData": (peer("litdata", *LITDATA), "stream", streams),
        "WebDataset": (peer("webdataset", "webdataset", "webdataset", "numpy"), "stream", fewer),
        "batches": (ours, "batches", streams),
        "lookups": (ours, "lookups", indexed | some("1kB")),
        "decoded": (ours, "decoded", indexed),
        "ArrayRecord": (
            peer("array_record", "array-record", "array-record", "numpy"),
            "lookups",
            indexed,
        ),
        "first stream": (first, "stream", some("images-varints")),
        "first lookups": (first, "lookups", some("1kB")),
    }
    for contestant, _, kinds in jobs.values():
        if contestant.script != ours.script:
            contestant.run("write", kinds)  # It checks what it reads back.
    figures: dict[tuple[str, str], list[float]] = {}
    for _ in range(bench.repeats):
        for job, (contestant, action, kinds) in jobs.items():
            for name, figure in contestant.run(action, kinds).items():
                figures.setdefault((job, name), []).append(figure)
                print(f"  {job}, {name}: {figure:,.0f}", file=sys.stderr, flush=True)
    return _rows({key: statistics.median(values) for key, values in figures.items()})


def _rows(rates: Mapping[tuple[str, str], float]) -> list[Row]:
    def row(work: str, job: str, name: str, peer: str) -> Row:
        theirs = rates[f"first {job}" if peer == _BEFORE else peer, name]
        return Row(work, peer, rates[job, name], theirs, "records/CPU s", "higher")

    works = {
        "1kB": "1 kB records",
        "100kB": "100 kB records",
        "images": "224x224x3 arrays, `--raw-arrays`",
    }
    rows = []
    for name, work in works.items():
        for peer in ("LitData", "WebDataset"):
            rows.append(row(f"shuffled stream of {work}", "stream", name, peer))
        rows.append(row(f"shuffled stream of {work}, batches of 64", "batches", name, "LitData"))
    work = "shuffled stream of 224x224x3 arrays, default layout"
    rows.append(row(work, "stream", "images-varints", _BEFORE))
    for name in ("1kB", "100kB"):
        work, indexed = f"lookups of {works[name]}, `--random-access`", f"{name}-indexed"
        rows.append(row(work, "lookups", indexed, "ArrayRecord"))
        rows.append(row(f"{work}, decoded", "decoded", indexed, "ArrayRecord"))
    return [*rows, row("lookups of 1 kB records, default layout", "lookups", "1kB", _BEFORE)]
