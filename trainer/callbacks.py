"""Learning-rate callbacks. Each is a function of the step or the epoch, so it resumes exactly."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from readers.errors import DataprepError, require
from readers.options import check_integer

require("tensorflow", "train")

import keras  # noqa: E402

__all__ = [
    "LearningRateScheduleCallback",
    "LearningRateWarmup",
    "LearningRateWarmupCallback",
    "StagedLearningRate",
]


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


class LearningRateScheduleCallback(keras.callbacks.Callback):
    """Sets the learning rate to a multiple of `initial_lr` in a range of epochs, as Horovod's does.

    Each epoch's logs get the rate as `lr`.

    Args:
        initial_lr: The rate to multiply.
        multiplier: A number that holds for the whole range, or a function of the epoch.
        start_epoch: The first epoch of the range, counted from 0.
        end_epoch: The first epoch after the range. By default the range has no end.
        staircase: Whether to set the rate once in an epoch. If not, it is set at every step, and
            `multiplier` gets the epoch with the fraction of it that is done.
        momentum_correction: Whether to scale the momentum of SGD or RMSprop along with the rate.
        steps_per_epoch: The steps in an epoch, for data whose length is unknown.

    Raises:
        DataprepError: The number of steps in an epoch is needed and unknown, or not a whole number.

    Example:
        >>> import keras, numpy as np
        >>> from trainer.callbacks import LearningRateScheduleCallback
        >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        >>> model.compile(keras.optimizers.SGD(0.5), "mse")
        >>> x = np.ones((1, 1))
        >>> halve = LearningRateScheduleCallback(0.5, multiplier=0.5, start_epoch=1)
        >>> model.fit(x, x, epochs=3, verbose=0, callbacks=[halve]).history["lr"]
        [0.5, 0.25, 0.25]
    """

    def __init__(
        self,
        initial_lr: float,
        multiplier: float | Callable[[float], float],
        start_epoch: int = 0,
        end_epoch: int | None = None,
        staircase: bool = True,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
    ) -> None:
        super().__init__()
        if steps_per_epoch is not None:
            check_integer("steps_per_epoch", steps_per_epoch, least=1)
        self.initial_lr, self.multiplier = initial_lr, multiplier
        self.start_epoch, self.end_epoch = start_epoch, end_epoch
        self.staircase, self.momentum_correction = staircase, momentum_correction
        self.steps_per_epoch = steps_per_epoch
        self._epoch = 0

    def on_epoch_begin(self, epoch: int, logs: dict[str, float] | None = None) -> None:
        self._epoch = epoch

    def on_train_batch_begin(self, batch: int, logs: dict[str, float] | None = None) -> None:
        has_ended = self.end_epoch is not None and self._epoch >= self.end_epoch
        if self._epoch < self.start_epoch or has_ended or (self.staircase and batch):
            return
        optimizer = getattr(self.model.optimizer, "inner_optimizer", self.model.optimizer)
        before = float(optimizer.learning_rate)
        optimizer.learning_rate = self.initial_lr * self._factor(batch)
        after = float(optimizer.learning_rate)
        if self.momentum_correction and before not in (0, after):
            # Horovod scales `momentum` for one step. In Keras 3 that is a constant of the traced
            # step, so the velocity that it multiplies is scaled instead.
            for velocity in _velocities(optimizer):
                velocity.assign(velocity * (after / before))

    def on_epoch_end(self, epoch: int, logs: dict[str, float] | None = None) -> None:
        if logs is not None:
            logs["lr"] = float(self.model.optimizer.learning_rate)

    def _factor(self, batch: int) -> float:
        if not callable(self.multiplier):
            return self.multiplier
        return self.multiplier(self._epoch if self.staircase else self._progress(batch))

    def _progress(self, steps_done: int) -> float:
        """Return the number of epochs that are done after `steps_done` steps of this one."""
        if not (steps := self.steps_per_epoch or self.params.get("steps")):
            raise DataprepError(
                f"{type(self).__name__} needs the length of an epoch, and the dataset doesn't "
                "tell it. Give the callback steps_per_epoch."
            )
        return self._epoch + min(steps_done / steps, 1)


class LearningRateWarmupCallback(LearningRateScheduleCallback):
    """Raises the learning rate from `initial_lr / workers` to `initial_lr`, as Horovod's does.

    The rate rises in a straight line at every step. On one worker it is `initial_lr` throughout.

    Args:
        initial_lr: The rate at the last step of the warm-up.
        warmup_epochs: The length of the warm-up, counted from the start of the whole training.
        momentum_correction, steps_per_epoch: As in `LearningRateScheduleCallback`.
        verbose: Whether the first worker prints a line when the warm-up ends.

    Raises:
        DataprepError: The number of steps in an epoch is unknown, or not a whole number.

    Example:
        >>> import keras, numpy as np
        >>> from trainer.callbacks import LearningRateWarmupCallback
        >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        >>> model.compile(keras.optimizers.SGD(0.5), "mse")
        >>> x = np.ones((1, 1))
        >>> warmup = LearningRateWarmupCallback(0.25, warmup_epochs=2, verbose=1)
        >>> _ = model.fit(x, x, epochs=3, verbose=0, callbacks=[warmup])
        The warm-up ended with epoch 2, at a learning rate of 0.25.
    """

    def __init__(
        self,
        initial_lr: float,
        warmup_epochs: int = 5,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
        verbose: int = 0,
    ) -> None:
        super().__init__(
            initial_lr, 1, 0, warmup_epochs, False, momentum_correction, steps_per_epoch
        )
        self.warmup_epochs, self.verbose = warmup_epochs, verbose

    def on_epoch_end(self, epoch: int, logs: dict[str, float] | None = None) -> None:
        super().on_epoch_end(epoch, logs)
        if self.verbose and epoch + 1 == self.warmup_epochs and not self.params.get("rank"):
            rate = float(self.model.optimizer.learning_rate)
            print(f"The warm-up ended with epoch {epoch + 1}, at a learning rate of {rate:g}.")

    def _factor(self, batch: int) -> float:
        start = 1 / self.params.get("workers", 1)
        return start + (1 - start) * self._progress(batch + 1) / self.warmup_epochs


def _velocities(optimizer: keras.Optimizer) -> list[keras.Variable]:
    """Return the optimizer's momentum variables if they hold the learning rate as a factor."""
    if not isinstance(optimizer, keras.optimizers.SGD | keras.optimizers.RMSprop):
        return []
    return [one for one in optimizer.variables if one.name.endswith("_momentum")]
