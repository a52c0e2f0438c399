"""ElasticDL's callbacks."""

from collections.abc import Callable

import keras


class LearningRateScheduler(keras.callbacks.Callback):
    """Sets the rate to `schedule(steps so far)`. Keras's class of this name counts epochs."""

    def __init__(self, schedule: Callable[[int], float]) -> None:
        super().__init__()
        self._schedule = schedule

    def on_train_batch_begin(self, batch: int, logs: dict[str, float] | None = None) -> None:
        optimizer = self.model.optimizer
        optimizer.learning_rate = float(self._schedule(int(optimizer.iterations)))
