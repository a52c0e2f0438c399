"""`--update` on 100 tars of PNGs, beside converting them all, and what old versions cost."""

from __future__ import annotations

import itertools
import json
import shutil
import timeit
from pathlib import Path

import numpy as np

from benchmarks.archives import PNG_HOOK, random_png, write_tar
from benchmarks.harness import Bench, Row, dataprep, timed
from dataprep import restore, versions
from readers import open_reader
from readers.datasets.versions import read_version

TARS, FILES_PER_TAR = 100, 1500
VERSIONS, OPENINGS = 1000, 200


def run(bench: Bench) -> list[Row]:
    folder, out, count = bench.scratch / "tars", bench.scratch / "out", bench.scaled(FILES_PER_TAR)
    numbers, edits = np.random.default_rng(0), itertools.count(TARS)
    distinct = [random_png(numbers) for _ in range(1000)]

    def write(number: int, first: int) -> None:
        write_tar(folder / f"{number}.tar", (distinct[(first + i) % 1000] for i in range(count)))

    def update(**changes: int) -> float:
        options = ("--hook", PNG_HOOK, "--workers", 2, "--update", "--json")
        done = timed(dataprep("convert", folder, out, *options))
        result = json.loads(done.stdout)
        if {kind: n for kind, n in result["changes"].items() if n} != changes:
            raise RuntimeError(f"the update did {result}")
        return done.seconds

    def everything() -> float:
        bench.fresh("out")
        return update()

    def one_tar() -> float:
        write(TARS // 2, next(edits))
        return update(changed=count, unchanged=(TARS - 1) * count)

    folder.mkdir()
    for number in range(TARS):
        write(number, number)
    times = bench.medians(
        {"all": everything, "one": one_tar, "none": lambda: update(unchanged=TARS * count)}
    )
    work, peer = "`--update` of 100 tars of PNGs", "converting them all"
    return [
        Row(f"{work}, one changed", peer, times["one"], times["all"]),
        Row(f"{work}, none changed", peer, times["none"], times["all"]),
        _space_row(out),
        _opening_row(bench, out),
    ]


def _space_row(out: Path) -> Row:
    """Weigh all that the folder holds beyond version 2, against the shards that 2 replaced."""
    old, new = (read_version(str(out), number) for number in (1, 2))
    replaced = sum(shard.size for shard in set(old.shards) - set(new.shards))
    newest = {out / name for name in ("manifest.json", *new.files())}
    held = sum(p.stat().st_size for p in out.rglob("*") if p.is_file() and p not in newest)
    work = "the old version after that update"
    return Row(work, "the shards that it replaced", held / 1e6, replaced / 1e6, "MB")


def _opening_row(bench: Bench, out: Path) -> Row:
    count = max(bench.scaled(VERSIONS), 2)
    for number in range(2, count):
        restore(out, number % 2 + 1)
    if (kept := len(versions(out).versions)) != count:
        raise RuntimeError(f"{kept} versions were kept")
    # Opening reads no shard, so the copy with one version needs only the manifest.
    (single := bench.scratch / "single").mkdir()
    shutil.copy(out / "_versions" / "00001.json", single / "manifest.json")

    def opening(folder: Path) -> float:
        seconds = timeit.timeit(lambda: open_reader(folder).tasks(), number=OPENINGS)
        return 1000 * seconds / OPENINGS

    times = bench.longer().medians({"many": lambda: opening(out), "one": lambda: opening(single)})
    work = f"opening a dataset with {count:,} versions"
    return Row(work, "with one", times["many"], times["one"], "ms")
