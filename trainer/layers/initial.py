"""A row's first value, as a pure function of the layer's seed and the ID.

A lookup therefore never writes: workers can't race to create a row, evaluation adds none, and the
value is the same on any number of servers. Saved models depend on these exact numbers for the IDs
they never trained on, so the arithmetic must not change.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

from readers.errors import DataprepError

# The constants of the SplitMix64 generator (Steele, Lea and Flood).
_STRIDE = 0x9E3779B97F4A7C15
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
_FRACTION_BITS = 23
_MASS_WITHIN_TWO_SIGMA = math.erf(math.sqrt(2))


def _unsigned(number: int) -> tf.Tensor:
    return tf.constant(np.uint64(number))


def _scramble(bits: tf.Tensor) -> tf.Tensor:
    def fold(bits: tf.Tensor, shift: int) -> tf.Tensor:
        return tf.bitwise.bitwise_xor(bits, tf.bitwise.right_shift(bits, _unsigned(shift)))

    for shift, factor in _ROUNDS:
        bits = fold(bits, shift) * _unsigned(factor)
    return fold(bits, 31)


def shard_of(ids: tf.Tensor, shards: int) -> tf.Tensor:
    """Return each ID's shard, by a hash, since real IDs are often all even or all round."""
    spread = tf.bitwise.right_shift(tf.bitcast(ids, tf.uint64) * _unsigned(_STRIDE), _unsigned(33))
    return tf.cast(spread, tf.int32) % shards


def uniform_rows(ids: tf.Tensor, seed: tf.Tensor, width: int) -> tf.Tensor:
    """Draw `width` numbers for each ID, uniform and strictly between 0 and 1."""
    start = _scramble(tf.bitcast(ids, tf.uint64) + _scramble(tf.bitcast(seed, tf.uint64)))
    # From an array, because a graph would round a list of such large integers through float64.
    offsets = tf.constant(np.arange(1, width + 1, dtype=np.uint64) * np.uint64(_STRIDE))
    bits = _scramble(tf.expand_dims(start, 1) + offsets)
    top = tf.bitwise.right_shift(bits, _unsigned(64 - _FRACTION_BITS))
    return (tf.cast(top, tf.float32) + 0.5) / 2**_FRACTION_BITS


def distribution(initializer: keras.Initializer, width: int) -> Callable[[tf.Tensor], tf.Tensor]:
    """Return the function that turns uniform rows into what `initializer` would draw."""
    kinds = keras.initializers
    match initializer:
        case kinds.RandomUniform(minval=low, maxval=high):
            return lambda uniform: low + (high - low) * uniform
        case kinds.RandomNormal(mean=mean, stddev=stddev):
            return lambda uniform: mean + stddev * tf.math.ndtri(uniform)
        case kinds.TruncatedNormal(mean=mean, stddev=stddev):
            return lambda uniform: (
                mean + stddev * tf.math.ndtri(0.5 + (uniform - 0.5) * _MASS_WITHIN_TWO_SIGMA)
            )
        case kinds.Zeros() | kinds.Ones() | kinds.Constant():
            return lambda uniform: tf.broadcast_to(
                initializer((1, width), dtype="float32"), tf.shape(uniform)
            )
    raise DataprepError(
        f"Embedding can't start its rows with {type(initializer).__name__}, as it has no fixed "
        "number of them. Use RandomUniform, RandomNormal, TruncatedNormal, Zeros, Ones or Constant."
    )
