"""Runs Keras callbacks on a group of workers, and keeps what they remember across a resume."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from readers.errors import DataprepError
from trainer.group import Group
from trainer.model import variables
from trainer.private.keras import ema_swap_state
from trainer.usercode import blame

_WRITERS = (
    keras.callbacks.ModelCheckpoint,
    keras.callbacks.TensorBoard,
    keras.callbacks.CSVLogger,
    keras.callbacks.ProgbarLogger,
    keras.callbacks.RemoteMonitor,
)
_BATCH_HOOKS = ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end")
# What EarlyStopping, ReduceLROnPlateau and ModelCheckpoint carry from one epoch to the next.
_REMEMBERED = ("best", "best_epoch", "wait", "cooldown_counter", "stopped_epoch")


class Listeners:
    """The callbacks that one worker runs.

    Every worker runs the callbacks, so that all make the same changes to their models. Callbacks
    that write files, and any with `chief_only = True`, run on the chief alone.
    """

    def __init__(
        self,
        callbacks: Sequence[keras.callbacks.Callback],
        model: keras.Model,
        group: Group,
        *,
        epochs: int,
        steps: int | None,
    ) -> None:
        if any(isinstance(one, keras.callbacks.BackupAndRestore) for one in callbacks):
            raise DataprepError(
                "BackupAndRestore would undo the trainer's own checkpoints. Remove it: "
                "the same command resumes by itself."
            )
        self.watch_batches = any(map(_watches_batches, callbacks))
        self._mine = {
            f"{place}-{type(one).__name__}": one
            for place, one in enumerate(callbacks)
            if group.is_chief or not getattr(one, "chief_only", isinstance(one, _WRITERS))
        }
        # Horovod's warm-up reads the last two from `Callback.params`.
        params = {"epochs": epochs, "steps": steps, "workers": group.size, "rank": group.rank}
        with blame("A callback failed"):
            self._all = keras.callbacks.CallbackList(
                list(self._mine.values()), model=model, verbose=0, **params
            )

    def call(self, hook: str, *arguments: object) -> None:
        """Call the method named `hook`, such as "on_epoch_end", on each callback."""
        with blame(f"A callback failed in {hook}"):
            getattr(self._all, hook)(*arguments)

    def to_json(self) -> dict[str, dict[str, Any]]:
        return {key: _memory(one) for key, one in self._mine.items()}

    def save(self, folder: Path) -> None:
        for key, one in self._mine.items():
            if getattr(one, "best_weights", None) is not None:
                variables.save_arrays(folder / f"best-{key}.npz", one.best_weights)

    def prepare_to_resume(self) -> None:
        for one in self._mine.values():
            if isinstance(one, keras.callbacks.CSVLogger):
                one.append = True

    def restore(self, stored: dict[str, dict[str, Any]], folder: Path) -> None:
        for key, one in self._mine.items():
            for name, value in stored.get(key, {}).items():
                setattr(one, name, value)
            if (best := folder / f"best-{key}.npz").exists():
                one.best_weights = variables.load_arrays(best)


def _memory(callback: keras.callbacks.Callback) -> dict[str, Any]:
    """Return the attributes that a callback carries from one epoch to the next, as JSON."""
    if isinstance(callback, keras.callbacks.SwapEMAWeights):
        return ema_swap_state(callback)
    return {
        name: np.asarray(value).item()
        for name in _REMEMBERED
        if isinstance(value := getattr(callback, name, None), int | float | np.number)
    }


def _watches_batches(callback: keras.callbacks.Callback) -> bool:
    if isinstance(callback, keras.callbacks.ModelCheckpoint):
        return callback.save_freq != "epoch"
    plain = keras.callbacks.Callback
    return any(
        name in vars(callback) or getattr(type(callback), name) is not getattr(plain, name)
        for name in _BATCH_HOOKS
    )
