"""How far a run has come, and its record: `history.json`, a plot, and TensorBoard's events."""

from __future__ import annotations

import contextlib
import io
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tensorflow as tf

from readers.errors import require
from readers.io import storage
from trainer.store.checkpoints import CheckpointStore
from trainer.store.run_folder import HISTORY, HISTORY_PLOT
from trainer.store.transfer import scratch_folder

VERSION = 1
_MAX_PLOTS = 12


@dataclass
class TrainState:
    """The run's counters and scores, as a checkpoint stores them.

    Attributes:
        epoch: The number of finished epochs.
        step, records: The updates made and the examples trained on, in all.
        epoch_step, epoch_records: The same counts within the current epoch.
        stopped: Whether a callback has ended the training.
        history: One entry for each epoch.
        evaluations: One entry for each evaluation inside an epoch.
        timing: For each epoch, the seconds that its steps took and the share of them spent waiting
            for data. It is kept apart from `history`, which is the same in every repeat of a run.
    """

    epoch: int = 0
    step: int = 0
    records: int = 0
    epoch_step: int = 0
    epoch_records: int = 0
    stopped: bool = False
    history: list[dict[str, Any]] = field(default_factory=list)
    evaluations: list[dict[str, Any]] = field(default_factory=list)
    timing: list[dict[str, Any]] = field(default_factory=list)


def describe(metrics: Mapping[str, Any]) -> str:
    return ", ".join(
        f"{name} {value:.4g}" if isinstance(value, float) else f"{name} {value}"
        for name, value in metrics.items()
    )


class History:
    """Writes a run's metrics. TensorBoard already has those up to `step`, where the run resumed."""

    def __init__(self, store: CheckpointStore, tensorboard_dir: str | None, step: int) -> None:
        self._store, self._tensorboard_dir, self._logged_step = store, tensorboard_dir, step
        self._resources = contextlib.ExitStack()
        self._writers: dict[str, tf.summary.SummaryWriter] = {}
        if tensorboard_dir is not None:
            require("tensorboard", "train")
            # TensorFlow can't write to most stores, so there the event files are copied after it.
            self._events = Path(tensorboard_dir)
            if storage.is_remote(tensorboard_dir):
                self._events = self._resources.enter_context(scratch_folder())
            for run in ("train", "validation"):
                self._writers[run] = tf.summary.create_file_writer(str(self._events / run))
                self._resources.callback(self._writers[run].close)

    def close(self) -> None:
        self._resources.close()

    def record(self, state: TrainState) -> None:
        content = {
            "version": VERSION,
            "epochs": state.history,
            "evaluations": state.evaluations,
            "timing": state.timing,
        }
        # JSON has no NaN or infinity, so they become text.
        content = json.loads(json.dumps(content), parse_constant=lambda name: str(float(name)))
        self._store.check_lock()
        _write(self._store.output, HISTORY, json.dumps(content, indent=1).encode())
        if self._tensorboard_dir is not None:
            self._to_tensorboard(state, self._tensorboard_dir)

    def _to_tensorboard(self, state: TrainState, folder: str) -> None:
        for name, runs in _curves(state).items():
            for run, points in runs.items():
                with self._writers[run].as_default():
                    for step, value in points:
                        if step > self._logged_step:
                            tf.summary.scalar(name, value, step)
        self._logged_step = state.step
        for run, writer in self._writers.items():
            writer.flush()
            for file in (self._events / run).iterdir() if storage.is_remote(folder) else ():
                _write(storage.join(folder, run), file.name, file.read_bytes())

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
        figure.savefig(image := io.BytesIO(), format="png")
        _write(self._store.output, HISTORY_PLOT, image.getvalue())


def _write(folder: str, name: str, content: bytes) -> None:
    storage.make_folder(folder)
    storage.write_atomically(storage.join(folder, name), content, durable=False)


def _curves(state: TrainState) -> dict[str, dict[str, list[tuple[int, float]]]]:
    """Return the (step, value) points of each metric, for "train" and for "validation"."""
    curves: dict[str, dict[str, list[tuple[int, float]]]] = {}
    for entry in sorted([*state.history, *state.evaluations], key=lambda entry: entry["step"]):
        for name, value in entry["metrics"].items():
            if isinstance(value, int | float):
                run = "validation" if name.startswith("val_") else "train"
                runs = curves.setdefault(name.removeprefix("val_"), {})
                runs.setdefault(run, []).append((entry["step"], value))
    return curves
