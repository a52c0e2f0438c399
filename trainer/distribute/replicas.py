"""Keeps the state that layers change in a forward pass the same on every worker."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator

import keras
import tensorflow as tf

from trainer.group import Group
from trainer.model.variables import seed_states
from trainer.private.keras import layers_of, replacing_moments

SEED_STRIDE = 1_000_003


def spread_seeds(model: keras.Model, rank: int) -> None:
    """Offset this worker's copy of the chief's seeds, so that Dropout differs between workers."""
    for variable in seed_states(model) if rank else ():
        seed, counter = variable.numpy().tolist()
        variable.assign([(seed + rank * SEED_STRIDE) % 2**31, counter])


@contextlib.contextmanager
def shared_state(model: keras.Model, group: Group, share: tf.Tensor) -> Iterator[None]:
    """Wrap the tracing of a forward pass. `share` is this worker's fraction of the global batch.

    BatchNormalization takes its moments from the global batch. Keras's `synchronized=True` can't
    serve: it ignores masks, and would count the stand-in batch of a worker that has no data.
    Changes to a non-trainable weight with `aggregation="sum"` or `"mean"` are combined.
    """
    active = tf.sign(share)
    combined = _aggregated_weights(model)
    before = [tf.identity(variable.value) for variable in combined]
    with contextlib.ExitStack() as stack:
        for layer in _batch_normalizations(model):
            moments = functools.partial(_moments, layer.axis, group, active)
            stack.enter_context(replacing_moments(layer, moments))
        yield
    changes = [
        tf.cast(variable.value - old, tf.float64)
        * tf.cast(active if variable.aggregation == "sum" else share, tf.float64)
        for variable, old in zip(combined, before, strict=True)
    ]
    for variable, old, change in zip(combined, before, group.all_reduce(changes), strict=True):
        variable.assign(old + tf.cast(change, old.dtype))


def has_shared_state(model: keras.Model) -> bool:
    return bool(_batch_normalizations(model) or _aggregated_weights(model))


def _batch_normalizations(model: keras.Model) -> list[keras.Layer]:
    return [one for one in layers_of(model) if isinstance(one, keras.layers.BatchNormalization)]


def _aggregated_weights(model: keras.Model) -> list[keras.Variable]:
    return [one for one in model.non_trainable_weights if one.aggregation in ("sum", "mean")]


def _moments(
    axis: int, group: Group, active: tf.Tensor, inputs: tf.Tensor, mask: tf.Tensor | None
) -> tuple[tf.Tensor, tf.Tensor]:
    @tf.custom_gradient
    def total(values: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        return group.all_reduce([values])[0], lambda gradient: group.all_reduce([gradient])[0]

    rank = inputs.shape.rank
    axes = [one for one in range(rank) if one != axis % rank]
    if mask is None:
        mine = tf.reduce_prod(tf.gather(tf.shape(inputs, tf.int64), axes))
        mean, variance = tf.nn.moments(inputs, axes)
    else:
        weights = tf.cast(mask, inputs.dtype)[..., None] * tf.ones_like(inputs)
        mine = tf.reduce_sum(weights, axes)
        mean, variance = tf.nn.weighted_moments(inputs, axes, weights)
    # In float64, the mean of squares less the squared mean loses nothing that float32 has.
    mine, mean, variance = (tf.cast(one, tf.float64) for one in (mine, mean, variance))
    powers = tf.stack([tf.ones_like(mean), mean, variance + tf.square(mean)])
    count, first, second = tf.unstack(total(powers * mine * tf.cast(active, tf.float64)), 3)
    mean = tf.math.divide_no_nan(first, count)
    variance = tf.maximum(tf.math.divide_no_nan(second, count) - tf.square(mean), 0)
    return tf.cast(mean, inputs.dtype), tf.cast(variance, inputs.dtype)
