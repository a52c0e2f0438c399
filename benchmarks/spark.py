"""The 2 GB tar through spark-submit, start-up included."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from benchmarks.archives import CONTESTANTS, DICT_HOOK, checksum_of, random_tar
from benchmarks.harness import ROOT, Bench, Row, timed


def run(bench: Bench) -> list[Row]:
    tar = bench.scratch / "large.tar"
    checksum = random_tar(tar, bench.scaled(20_000), 100_000)
    programs = Path(sys.executable).parent
    submit = [programs / "spark-submit", "--master", "local[2]", "--conf", "spark.ui.enabled=false"]
    environment = {"PYSPARK_PYTHON": sys.executable, "PATH": f"{programs}:{os.environ['PATH']}"}

    def measure(script: Path, *options: object) -> float:
        out = bench.fresh("out")
        seconds = timed([*submit, script, tar, out, *options], environment).seconds
        if checksum_of(out) != checksum:
            raise RuntimeError(f"{script}'s records differ from the tar's")
        return seconds

    ours = (ROOT / "jobs" / "convert.py", "--hook", DICT_HOOK)
    times = bench.longer().medians(
        {
            "ours": lambda: measure(*ours, "--no-sync"),
            "ours, synced": lambda: measure(*ours),
            "plain": lambda: measure(CONTESTANTS / "plain_spark.py"),
            "empty": lambda: timed([*submit, CONTESTANTS / "empty_spark.py"], environment).seconds,
        }
    )
    peer, plain = "a plain Spark job, not synced", times["plain"]
    return [
        Row("2 GB tar on Spark, `--no-sync`", peer, times["ours"], plain),
        Row("2 GB tar on Spark, synced", peer, times["ours, synced"], plain),
        Row("2 GB tar on Spark, `--no-sync`", "an empty Spark job", times["ours"], times["empty"]),
    ]
