"""`--update` on 100 tars of PNGs, beside converting them all."""

from __future__ import annotations

import itertools
import json

import numpy as np

from benchmarks.archives import PNG_HOOK, random_png, write_tar
from benchmarks.harness import Bench, Row, dataprep, timed

TARS, FILES_PER_TAR = 100, 1500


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
        Row(f"{work}, one changed", peer, times["one"], times["all"], target=10),
        Row(f"{work}, none changed", peer, times["none"], times["all"]),
    ]
