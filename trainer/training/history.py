"""How far a run has come, and its record: `history.json`, a plot, and TensorBoard's events."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from readers.errors import require
from readers.io import storage

VERSION = 1
_MAX_PLOTS = 12


@dataclass
class TrainState:
    """The run's counters and scores, as a checkpoint stores them.

    epoch: the number of finished epochs. records, epoch_records: the examples trained on.
    history: one entry for each epoch. evaluations: one for each evaluation inside an epoch.
    """

    epoch: int = 0
    step: int = 0
    records: int = 0
    epoch_step: int = 0
    epoch_records: int = 0
    stopped: bool = False
    history: list[dict[str, Any]] = field(default_factory=list)
    evaluations: list[dict[str, Any]] = field(default_factory=list)


def describe(metrics: Mapping[str, Any]) -> str:
    return ", ".join(
        f"{name} {value:.4g}" if isinstance(value, float) else f"{name} {value}"
        for name, value in metrics.items()
    )


class History:
    """`step` is the step that the run resumed from, up to which TensorBoard has its events."""

    def __init__(self, output: Path, tensorboard_dir: Any, step: int) -> None:
        self._output, self._logged_step = output, step
        self._writers = {}
        if tensorboard_dir is not None:
            import tensorflow as tf

            require("tensorboard", "train")
            self._writers = {
                run: tf.summary.create_file_writer(str(Path(tensorboard_dir, run)))
                for run in ("train", "validation")
            }

    def record(self, state: TrainState) -> None:
        content = {"version": VERSION, "epochs": state.history, "evaluations": state.evaluations}
        # JSON has no NaN or infinity, so they become text.
        content = json.loads(json.dumps(content), parse_constant=lambda name: str(float(name)))
        text = json.dumps(content, indent=1)
        storage.write_atomically(str(self._output / "history.json"), text.encode(), durable=False)
        if self._writers:
            self._to_tensorboard(state)

    def _to_tensorboard(self, state: TrainState) -> None:
        import tensorflow as tf

        for name, runs in _curves(state).items():
            for run, points in runs.items():
                with self._writers[run].as_default():
                    for step, value in points:
                        if step > self._logged_step:
                            tf.summary.scalar(name, value, step)
        self._logged_step = state.step
        for writer in self._writers.values():
            writer.flush()

    def plot(self, state: TrainState) -> None:
        figures = require("matplotlib.figure", "train")
        curves = list(_curves(state).items())[:_MAX_PLOTS]
        columns = min(len(curves), 3) or 1
        rows = math.ceil(len(curves) / columns) or 1
        figure = figures.Figure(figsize=(4.5 * columns, 3.2 * rows), layout="constrained")
        for place, (name, runs) in enumerate(curves, 1):
            axes = figure.add_subplot(rows, columns, place, xlabel="step")
            axes.set_title(name, parse_math=False)
            for run, points in runs.items():
                axes.plot(*zip(*points, strict=True), marker=".", label=run)
            axes.grid(alpha=0.3)
            axes.legend()
        figure.savefig(self._output / "history.png")


def _curves(state: TrainState) -> dict[str, dict[str, list[tuple[int, float]]]]:
    """Metric -> "train" or "validation" -> its (step, value) points."""
    curves: dict[str, dict[str, list[tuple[int, float]]]] = {}
    for entry in sorted([*state.history, *state.evaluations], key=lambda entry: entry["step"]):
        for name, value in entry["metrics"].items():
            if isinstance(value, int | float):
                run = "validation" if name.startswith("val_") else "train"
                runs = curves.setdefault(name.removeprefix("val_"), {})
                runs.setdefault(run, []).append((entry["step"], value))
    return curves
