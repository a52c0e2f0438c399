"""Learning-rate callbacks. Each is a function of the step or the epoch, so it resumes exactly."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from readers.errors import DataprepError, require
from readers.options import check_integer

require("tensorflow", "train")

import keras  # noqa: E402

__all__ = ["LearningRateWarmup", "StagedLearningRate"]


class LearningRateWarmup(keras.callbacks.Callback):
    """Raises the rate in a straight line from `start` to `rate` over the first `steps` steps."""

    def __init__(self, rate: float, *, steps: int, start: float = 0.0) -> None:
        super().__init__()
        check_integer("LearningRateWarmup's steps", steps, least=1)
        self._rate, self._steps, self._start = rate, steps, start

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        done = (int(self.model.optimizer.iterations) + 1) / self._steps
        if done <= 1:
            self.model.optimizer.learning_rate = self._start + (self._rate - self._start) * done


class StagedLearningRate(keras.callbacks.Callback):
    """Sets the rate by stages: `{10: 0.01, 20: 0.001}` trains at 0.01 after 10 epochs, and at
    0.001 after 20. Before the first stage it leaves the rate alone."""

    def __init__(self, stages: Mapping[int, float]) -> None:
        super().__init__()
        if not stages or not all(isinstance(epoch, int) and epoch >= 0 for epoch in stages):
            raise DataprepError(
                f"StagedLearningRate takes {{epochs finished: rate}}; got {stages!r}."
            )
        self._stages = dict(stages)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if begun := [first for first in self._stages if first <= epoch]:
            self.model.optimizer.learning_rate = self._stages[max(begun)]
