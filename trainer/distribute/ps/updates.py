"""The graphs that servers run: holding gradients, and applying those that the chief accepts.

A gradient goes from its worker straight to the servers of its variables. The chief sees only the
key that it is parked under.
"""

from __future__ import annotations

import contextlib
import uuid
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from trainer.data.batches import Tensors
from trainer.distribute.ps.dispatch import Report
from trainer.layers.rows import RowGradient, RowTrainer, add_up
from trainer.private.keras import (
    applied_gradients,
    assuming_applied_gradients,
    replacing_method,
)


class Change(NamedTuple):
    """What one microbatch asks for. An entry is None where it leaves a variable alone."""

    dense: list
    """The gradient of each trainable variable."""
    sparse: list
    """The gradient of each shard of an Embedding."""
    state: list
    """The new value of each non-trainable weight."""


class Parking:
    """One `MapStage` on each device. `park` is traced first, and shows what a change is made of."""

    def __init__(self, model: keras.Model, rows: RowTrainer) -> None:
        self.homes = Change(
            [one.value.device for one in model.trainable_variables],
            [layer.table.devices[index] for layer, index in rows.shards],
            [one.value.device for one in model.non_trainable_weights],
        )
        self._name = uuid.uuid4().hex
        self._template = Change([], [], [])
        self._held: dict[str, list[tuple[int, tf.TensorSpec]]] = {}

    def park(self, key: tf.Tensor, change: Change) -> None:
        self._template, self._held = change, {}
        tensors: list[tf.Tensor | None] = []
        for entries, devices in zip(change, self.homes, strict=True):
            for entry, device in zip(entries, devices, strict=True):
                for tensor in tf.nest.flatten(entry, expand_composites=True):
                    if tensor is not None:
                        spec = tf.TensorSpec(tensor.shape, tensor.dtype)
                        self._held.setdefault(device, []).append((len(tensors), spec))
                    tensors.append(tensor)
        for device, held in self._held.items():
            with tf.device(device):
                values = [tensors[place] for place, _ in held]
                indices = list(range(len(held)))
                tf.raw_ops.MapStage(key=key, indices=indices, values=values, **self._map(device))

    def take(self, keys: tf.Tensor) -> list[Change]:
        """Remove and return the changes under these keys. Each tensor stays on its device."""
        size = len(tf.nest.flatten(self._template, expand_composites=True))
        changes: list[list[tf.Tensor | None]] = [[None] * size for _ in range(keys.shape[0])]
        for device, held in self._held.items():
            with tf.device(device):
                indices = list(range(len(held)))
                for tensors, key in zip(changes, tf.unstack(keys), strict=True):
                    values = tf.raw_ops.MapUnstage(key=key, indices=indices, **self._map(device))
                    for (place, spec), value in zip(held, values, strict=True):
                        value.set_shape(spec.shape)
                        tensors[place] = value
        return [tf.nest.pack_sequence_as(self._template, one, True) for one in changes]

    def clear(self) -> None:
        """Free the gradients that dead and frozen workers left behind."""
        for device in self._held:
            with tf.device(device):
                tf.raw_ops.MapClear(**self._map(device))

    def _map(self, device: str) -> dict[str, Any]:
        return {"dtypes": [spec.dtype for _, spec in self._held[device]], "shared_name": self._name}


class Updates:
    """Applies or drops parked gradients, on the servers."""

    def __init__(self, model: keras.Model, rows: RowTrainer, parking: Parking) -> None:
        self._model, self._rows, self._parking = model, rows, parking
        self._apply = tf.function(self._apply_parked, autograph=False)
        self._drop = tf.function(lambda keys: parking.take(keys) and None, autograph=False)

    def apply(self, reports: Sequence[Report], rate_factor: float) -> None:
        """Make one update from the mean gradient of all these microbatches' examples."""
        examples = np.array([report.microbatch.examples for report in reports])
        self._apply(
            np.array([report.key for report in reports], np.int64),
            np.array(examples / examples.sum(), np.float32),
            np.array(rate_factor, np.float32),
        )

    def drop(self, report: Report) -> None:
        self._drop(np.array([report.key], np.int64))

    def _apply_parked(self, keys: tf.Tensor, shares: tf.Tensor, rate_factor: tf.Tensor) -> None:
        model, homes = self._model, self._parking.homes
        changes = self._parking.take(keys)
        dense, sparse = [], []
        for index, device in enumerate(homes.dense):
            with tf.device(device):
                dense.append(_mean([change.dense[index] for change in changes], shares))
        for index, device in enumerate(homes.sparse):
            with tf.device(device):
                sparse.append(_mean([change.sparse[index] for change in changes], shares))
        for index, variable in enumerate(model.non_trainable_weights):
            with tf.device(homes.state[index]):
                _adopt(variable, [change.state[index] for change in changes], shares)
        dense = self._rows.apply(dense, sparse, rate_factor)
        with _scaling_rate(model.optimizer, rate_factor):
            model.optimizer.apply(dense, model.trainable_variables)


def _mean(gradients: list, shares: tf.Tensor) -> Tensors:
    first = gradients[0]
    if first is None or len(gradients) == 1:
        return first

    def weigh(values: list[tf.Tensor]) -> list[tf.Tensor]:
        return [one * tf.cast(shares[i], one.dtype) for i, one in enumerate(values)]

    if isinstance(first, RowGradient):
        values = weigh([each.values for each in gradients])
        return add_up([(each.ids, one) for each, one in zip(gradients, values, strict=True)])
    if isinstance(first, tf.IndexedSlices):
        values = tf.concat(weigh([each.values for each in gradients]), 0)
        indices = tf.concat([each.indices for each in gradients], 0)
        return tf.IndexedSlices(values, indices, first.dense_shape)
    return tf.add_n(weigh(gradients))


def _adopt(variable: keras.Variable, values: list, shares: tf.Tensor) -> None:
    if values[0] is None:
        return
    if variable.aggregation == "sum":
        variable.assign_add(tf.add_n(values))
    else:
        variable.assign(_mean(values, shares) if values[0].dtype.is_floating else values[0])


def _scaling_rate(
    optimizer: keras.Optimizer, rate_factor: tf.Tensor
) -> contextlib.AbstractContextManager[None]:
    """Scale the learning rate of the update that is traced inside.

    The rate and the step count are read just once, where Keras would fetch both from the chief for
    every variable.
    """
    update_step = optimizer.update_step
    count = tf.convert_to_tensor(applied_gradients(optimizer))
    rate = tf.convert_to_tensor(optimizer.learning_rate)
    rate *= tf.cast(rate_factor, rate.dtype)

    def step(gradient: Tensors, variable: tf.Variable, _: tf.Tensor) -> None:
        with assuming_applied_gradients(optimizer, count):
            update_step(gradient, variable, rate)

    return replacing_method(optimizer, "update_step", step)
