"""Learning-rate callbacks. Each is a function of the step or the epoch, so it resumes exactly."""

from __future__ import annotations

from collections.abc import Mapping

from readers.errors import DataprepError, require
from readers.options import check_integer

require("tensorflow", "train")

import keras  # noqa: E402

__all__ = ["LearningRateWarmup", "StagedLearningRate"]


class LearningRateWarmup(keras.callbacks.Callback):
    """Raises the learning rate in a straight line over the first steps, and then leaves it alone.

    Args:
        rate: The rate at the last step of the warm-up.
        steps: The length of the warm-up, counted from the start of the whole training.
        start: The rate that the line starts from.

    Raises:
        DataprepError: `steps` is not a whole number above 0.

    Example:
        >>> import keras, numpy as np
        >>> from trainer.callbacks import LearningRateWarmup
        >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        >>> model.compile(keras.optimizers.SGD(0.5), "mse")
        >>> x = np.ones((1, 1))
        >>> _ = model.fit(x, x, epochs=2, verbose=0, callbacks=[LearningRateWarmup(0.5, steps=8)])
        >>> float(model.optimizer.learning_rate)
        0.125
    """

    def __init__(self, rate: float, *, steps: int, start: float = 0.0) -> None:
        super().__init__()
        check_integer("LearningRateWarmup's steps", steps, least=1)
        self._rate, self._steps, self._start = rate, steps, start

    def on_train_batch_begin(self, batch: int, logs: dict[str, float] | None = None) -> None:
        done = (int(self.model.optimizer.iterations) + 1) / self._steps
        if done <= 1:
            self.model.optimizer.learning_rate = self._start + (self._rate - self._start) * done


class StagedLearningRate(keras.callbacks.Callback):
    """Sets the learning rate by stages of epochs. Before the first stage it leaves the rate alone.

    Args:
        stages: The rate for each number of finished epochs. `{10: 0.01, 20: 0.001}` trains at 0.01
            after 10 epochs, and at 0.001 after 20.

    Raises:
        DataprepError: `stages` is empty, or a key is not a whole number of 0 or more.

    Example:
        >>> import keras, numpy as np
        >>> from trainer.callbacks import StagedLearningRate
        >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        >>> model.compile(keras.optimizers.SGD(0.5), "mse")
        >>> x = np.ones((1, 1))
        >>> _ = model.fit(x, x, epochs=2, verbose=0, callbacks=[StagedLearningRate({1: 0.25})])
        >>> float(model.optimizer.learning_rate)
        0.25
    """

    def __init__(self, stages: Mapping[int, float]) -> None:
        super().__init__()
        if not stages or not all(isinstance(epoch, int) and epoch >= 0 for epoch in stages):
            raise DataprepError(
                f"StagedLearningRate takes {{epochs finished: rate}}; got {stages!r}."
            )
        self._stages = dict(stages)

    def on_epoch_begin(self, epoch: int, logs: dict[str, float] | None = None) -> None:
        if begun := [first for first in self._stages if first <= epoch]:
            self.model.optimizer.learning_rate = self._stages[max(begun)]
