"""The graphs that workers run. They read the servers' variables and never write them.

Keras's `assign_add` reads and then writes, so workers that shared a metric or a moving average
would lose each other's updates. Inside a `StatelessScope` such writes become values instead, which
go to the chief or are parked with the gradient.
"""

from __future__ import annotations

import uuid
from collections.abc import Sequence

import keras
import tensorflow as tf

from trainer.distribute.ps.dispatch import WorkOrder
from trainer.distribute.ps.updates import Change, Parking
from trainer.distribute.replicas import SEED_STRIDE
from trainer.layers.rows import RowTrainer
from trainer.model.variables import seed_states
from trainer.private.keras import compute_loss, global_seed_generator
from trainer.training.scoring import score, update_metrics


class Gradients:
    """Computes a microbatch's gradient and parks it. `counters` are the metrics' variables."""

    def __init__(
        self,
        model: keras.Model,
        rows: RowTrainer,
        counters: Sequence[keras.Variable],
        parking: Parking,
        get_model_steps: int,
    ) -> None:
        self._model, self._rows, self._counters, self._parking = model, rows, counters, parking
        self._get_model_steps = get_model_steps
        self._seeds = _first_seeds(model)

    def __call__(self, order: WorkOrder) -> tuple[tf.Tensor, tf.Tensor]:
        model, rows = self._model, self._rows
        features, labels, weights = keras.utils.unpack_x_y_sample_weight(order.batch)
        version = order.version
        if self._get_model_steps > 1:
            anchors = {id(layer.anchor) for layer in rows.layers}
            copied = [one for one in model.trainable_variables if id(one) not in anchors]
            version, values = _local_copies(copied, version, self._get_model_steps)
            copies = list(zip(copied, values, strict=True))
        else:
            copies = _regularized(model)
        stand_ins = {id(variable): value for variable, value in copies}
        sources = [stand_ins.get(id(one), one) for one in model.trainable_variables]
        sums = _sums(model)
        scope = _scope(self._counters, self._seeds, order, [*copies, *sums])
        starts = {id(variable): scope.get_current_value(variable) for variable, _ in sums}
        with tf.GradientTape() as tape, rows.recording(tape) as lookups, scope:
            tape.watch(list(stand_ins.values()))
            predictions = model(features, training=True)
            loss = compute_loss(model, features, labels, predictions, weights, training=True)
            scaled = model.optimizer.scale_loss(loss)
            with tape.stop_recording():
                update_metrics(model, order.batch, predictions, loss)
        dense, sparse = rows.gradients(tape, scaled, sources, lookups)
        state = [_new_state(scope, one, starts.get(id(one))) for one in model.non_trainable_weights]
        self._parking.park(order.key, Change(dense, sparse, state))
        return version, _counts(scope, self._counters)


class Scoring:
    """Evaluates a microbatch."""

    def __init__(self, model: keras.Model, counters: Sequence[keras.Variable]) -> None:
        self._model, self._counters, self._seeds = model, counters, _first_seeds(model)

    def __call__(self, order: WorkOrder) -> tuple[tf.Tensor, tf.Tensor]:
        with _scope(self._counters, self._seeds, order, _regularized(self._model)) as scope:
            score(self._model, order.batch)
        return order.version, _counts(scope, self._counters)


def _regularized(model: keras.Model) -> list[tuple[keras.Variable, tf.Tensor]]:
    """Pair regularized weights with their values, without which a stateless scope skips them."""
    weights = model.trainable_weights
    return [(one, tf.convert_to_tensor(one)) for one in weights if one.regularizer is not None]


def _sums(model: keras.Model) -> list[tuple[keras.Variable, tf.Tensor]]:
    """Pair each weight that has `aggregation="sum"` with its value.

    The value is read just once, since another worker's update between two reads would be taken for
    a change made here.
    """
    weights = model.non_trainable_weights
    return [(one, tf.convert_to_tensor(one)) for one in weights if one.aggregation == "sum"]


def _first_seeds(model: keras.Model) -> list[tuple[keras.Variable, int]]:
    states = [*seed_states(model), global_seed_generator().state]
    return [(one, int(one.numpy()[0])) for one in states]


def _scope(
    counters: Sequence[keras.Variable], seeds: list, order: WorkOrder, copies: list
) -> keras.StatelessScope:
    """Make a microbatch's scope, with metrics at zero and seeds that follow from its number."""
    zeros = [(one, tf.zeros(one.shape, one.dtype)) for one in counters]
    states = [
        (one, tf.cast([(seed + order.number * SEED_STRIDE) % 2**31, 0], one.dtype))
        for one, seed in seeds
    ]
    return keras.StatelessScope([*zeros, *states, *copies], collect_losses=True)


def _counts(scope: keras.StatelessScope, counters: Sequence[keras.Variable]) -> tf.Tensor:
    values = [tf.cast(scope.get_current_value(one), tf.float64) for one in counters]
    return tf.concat([tf.reshape(value, [-1]) for value in values], 0)


def _new_state(
    scope: keras.StatelessScope, variable: keras.Variable, start: tf.Tensor | None
) -> tf.Tensor | None:
    """Return a non-trainable weight's new value or, for a sum, what was added to `start`."""
    value = scope.get_current_value(variable)
    if value is start:
        return None
    return value if start is None else value - start


def _local_copies(
    variables: Sequence[keras.Variable], version: tf.Tensor, steps: int
) -> tuple[tf.Tensor, list[tf.Tensor]]:
    """Return the version and values of this worker's copies, fetched anew every `steps` calls.

    The copies are found by name on the worker that runs the graph, so a new worker just fetches.
    """

    owner = uuid.uuid4().hex

    def handle(name: str, dtype: tf.DType | str, shape: Sequence[int]) -> tf.Tensor:
        return tf.raw_ops.VarHandleOp(dtype=dtype, shape=shape, shared_name=f"{owner}-{name}")

    def read(resource: tf.Tensor, dtype: tf.DType | str) -> tf.Tensor:
        return tf.raw_ops.ReadVariableOp(resource=resource, dtype=dtype)

    uses, held = handle("uses", tf.int64, ()), handle("version", tf.int64, ())
    copies = [handle(f"copy-{i}", one.dtype, one.shape) for i, one in enumerate(variables)]
    started = tf.raw_ops.VarIsInitializedOp(resource=uses)
    used = tf.cond(started, lambda: read(uses, tf.int64), lambda: tf.constant(0, tf.int64))

    def fetch() -> None:
        for copy, value in zip([held, *copies], [version, *variables], strict=True):
            tf.raw_ops.AssignVariableOp(resource=copy, value=tf.convert_to_tensor(value))

    tf.cond(tf.equal(used % steps, 0), fetch, lambda: None)
    tf.raw_ops.AssignVariableOp(resource=uses, value=used + 1)
    return read(held, tf.int64), [
        tf.ensure_shape(read(copy, one.dtype), one.shape)
        for copy, one in zip(copies, variables, strict=True)
    ]
