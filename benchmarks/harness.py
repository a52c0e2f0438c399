"""Runs contestants in turn, in the same run, and compares their medians."""

from __future__ import annotations

import os
import shutil
import statistics
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

ROOT = Path(__file__).resolve().parent.parent


@dataclass(frozen=True)
class Row:
    """One comparison. `ours` and `theirs` are in `unit`.

    better: "lower" for times and memory, "higher" for rates.
    """

    work: str
    peer: str
    ours: float
    theirs: float
    unit: str = "s"
    better: Literal["lower", "higher"] = "lower"

    @property
    def advantage(self) -> float:
        """Above 1 where we win."""
        return self.theirs / self.ours if self.better == "lower" else self.ours / self.theirs


class Run(NamedTuple):
    """A command's wall time, the peak memory of its largest process, and what it printed."""

    seconds: float
    peak_mb: float
    stdout: str


@dataclass(frozen=True)
class Bench:
    """scratch: an empty folder for one benchmark. scale: 1 for the published sizes."""

    scratch: Path
    peers: Path
    scale: float = 1
    repeats: int = 3

    def scaled(self, count: int) -> int:
        return max(round(count * self.scale), 1)

    def longer(self) -> Bench:
        """More rounds, for runs of a few seconds, whose first ones are slowed by cold memory."""
        return replace(self, repeats=2 * self.repeats + 1)

    def peer_python(self, name: str, *requirements: str) -> str:
        """Return the Python of a peer's own environment, which is made on first use and then
        kept.
        """
        folder = self.peers / name
        python, stamp = folder / "bin" / "python", folder / "requirements"
        if not stamp.exists() or stamp.read_text().split() != list(requirements):
            subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
            subprocess.run([python, "-m", "pip", "install", "-q", *requirements], check=True)
            stamp.write_text("\n".join(requirements))
        return str(python)

    def medians(self, contestants: Mapping[str, Callable[[], float]]) -> dict[str, float]:
        """Each contestant's median figure, over rounds in which they take turns."""
        figures: dict[str, list[float]] = {name: [] for name in contestants}
        for _ in range(self.repeats):
            for name, measure in contestants.items():
                figures[name].append(measure())
                print(f"  {name}: {figures[name][-1]:,.3f}", file=sys.stderr, flush=True)
        return {name: statistics.median(values) for name, values in figures.items()}

    def fresh(self, name: str) -> Path:
        """Return a path with nothing at it, once the disk has finished all earlier writes."""
        shutil.rmtree(self.scratch / name, ignore_errors=True)
        os.sync()
        return self.scratch / name


# A child's peak starts from that of the process it was forked from, so a small one starts it.
_MEASURE = """
import os, subprocess, sys, time
began = time.perf_counter()
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:]).pid, 0)
print(f"\\n{time.perf_counter() - began} {usage.ru_maxrss}", end="", flush=True)
os._exit(os.waitstatus_to_exitcode(status) != 0)
"""


def timed(command: Sequence[object], env: Mapping[str, str] | None = None) -> Run:
    """Run a command, which must succeed. The peak covers the descendants that it waits for."""
    done = subprocess.run(
        [sys.executable, "-S", "-c", _MEASURE, *map(str, command)],
        capture_output=True,
        text=True,
        env={**os.environ, **(env or {})},
    )
    if done.returncode:
        raise RuntimeError(f"{command} failed:\n{done.stderr[-4000:]}")
    stdout, _, figures = done.stdout.rpartition("\n")
    seconds, kibibytes = map(float, figures.split())
    return Run(seconds, kibibytes * 1024 / 1e6, stdout)


def dataprep(*arguments: object) -> list[object]:
    """Return the command line of the installed `dataprep`."""
    return [Path(sys.executable).with_name("dataprep"), *arguments]
