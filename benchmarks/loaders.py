"""Shuffled streams and lookups from disk, in records per CPU second, with checksums on."""

from __future__ import annotations

import itertools
import json
import statistics
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import dataprep
from benchmarks import content
from benchmarks.contestants.loader_samples import POOLS
from benchmarks.harness import ROOT, Bench, Row, timed

CONTESTANTS = ROOT / "benchmarks" / "contestants"
LITDATA = ("litdata", "litdata==0.2.78", "torch==2.13.0")
_HOOK = CONTESTANTS / "loader_samples.py"
_CONTENT = {
    "1kB": lambda: [
        text.encode() for text in itertools.islice(content.documents(1000, 1000), 3001)
    ],
    "100kB": lambda: content.jpegs(61),
    "images": lambda: [image.tobytes() for image in itertools.islice(content.pixels(224), 61)],
}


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
    table, kind = folder / f"{name}.csv", name.partition("-")[0]
    _write_pool(kind)
    table.write_text("kind,number\n" + "".join(f"{kind},{n}\n" for n in range(count)))
    dataprep.convert(table, folder / name, hook=_HOOK, workers=2, sync=False, **options)
    table.unlink()


def _write_pool(kind: str) -> None:
    """Store the content of a kind of sample for the contestants. It is made once and then kept."""
    if not (path := POOLS / f"{kind}.npz").exists():
        POOLS.mkdir(parents=True, exist_ok=True)
        pieces, draft = _CONTENT[kind](), POOLS / f"{kind}.draft.npz"
        ends = np.cumsum(list(map(len, pieces)))
        np.savez(draft, data=np.frombuffer(b"".join(pieces), np.uint8), ends=ends)
        draft.rename(path)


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
    def row(work: str, ours: tuple[str, str], peer: str, name: str) -> Row:
        label = "our single records" if peer == "stream" else peer
        return Row(work, label, rates[ours], rates[peer, name], "records/CPU s", "higher")

    works = {
        "1kB": "1 kB texts",
        "100kB": "100 kB JPEGs",
        "images": "224x224x3 arrays, `--raw-arrays`",
    }
    rows = []
    for name, work in works.items():
        work = f"shuffled stream of {work}"
        rows += [row(work, ("stream", name), peer, name) for peer in ("LitData", "WebDataset")]
        rows.append(row(f"{work}, batches of 64", ("batches", name), "stream", name))
    work = "shuffled stream of 224x224x3 arrays, default layout"
    rows.append(row(work, ("stream", "images-varints"), "LitData", "images"))
    for name in ("1kB", "100kB"):
        work, indexed = f"lookups of {works[name]}, `--random-access`", f"{name}-indexed"
        rows.append(row(work, ("lookups", indexed), "ArrayRecord", indexed))
        rows.append(row(f"{work}, decoded", ("decoded", indexed), "ArrayRecord", indexed))
    work = "lookups of 1 kB texts, default layout"
    return [*rows, row(work, ("lookups", "1kB"), "ArrayRecord", "1kB-indexed")]
