"""Chooses where each variable lives."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from trainer.layers.table import shard_devices

# How Keras marks metrics, and an optimizer's step count and rate. Only the chief needs those.
_BOOKKEEPING = (tf.VariableAggregation.SUM, tf.VariableAggregation.ONLY_FIRST_REPLICA)


class Placement:
    """Gives each variable to the server that holds least.

    TensorFlow deals them out in turn, which with two servers puts every kernel on the first.
    """

    def __init__(self, strategy: tf.distribute.ParameterServerStrategy) -> None:
        self._strategy = strategy
        with strategy.scope():
            devices = shard_devices()
        # The strategy takes a place only in the form of a variable that is there already.
        self._servers = [_marker(device) for device in devices]
        self._chief = _marker("/job:chief/replica:0/task:0/device:CPU:0")
        self._loads = [0] * len(devices)

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        with self._strategy.scope(), tf.variable_creator_scope(self._create):
            yield

    def _create(self, create: Callable[..., tf.Variable], **settings: Any) -> tf.Variable:
        if "colocate_with" in settings:
            return create(**settings)
        if settings.get("aggregation") in _BOOKKEEPING and not settings.get("trainable"):
            return create(**settings, colocate_with=self._chief)
        lightest = self._loads.index(min(self._loads))
        variable = create(**settings, colocate_with=self._servers[lightest])
        self._loads[lightest] += math.prod(variable.shape) * variable.dtype.size
        return variable


def _marker(device: str | None) -> tf.Variable:
    with tf.device(device):
        return tf.Variable(0)
