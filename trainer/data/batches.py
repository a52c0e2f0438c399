"""Counts, slices and unpacks batches of tensors."""

from __future__ import annotations

from typing import Any, TypeAlias

import keras
import tensorflow as tf

# Dense, ragged or sparse tensors, alone or nested in dicts and tuples.
Tensors: TypeAlias = Any
# The same nest, with a `tf.TypeSpec` in place of each tensor.
Spec: TypeAlias = Any


def features_of(batch: Tensors) -> Tensors:
    """Return the features of a batch, or of its spec, without the labels and weights."""
    return keras.utils.unpack_x_y_sample_weight(batch)[0]


def count_examples(batch: Tensors) -> int:
    """Return the number of examples in a batch of eager tensors."""
    while isinstance(batch, tuple | list | dict):
        batch = next(iter(batch.values() if isinstance(batch, dict) else batch))
    return batch.shape[0]


def count_rows(batch: Tensors) -> tf.Tensor:
    """Return the number of examples in a batch as an int64 tensor, inside a graph."""
    first = tf.nest.flatten(batch)[0]
    is_ragged = isinstance(first, tf.RaggedTensor)
    return first.nrows(tf.int64) if is_ragged else tf.shape(first, tf.int64)[0]


def slice_rows(batch: Tensors, start: tf.Tensor, stop: tf.Tensor) -> Tensors:
    """Return the examples of a batch from `start` up to `stop`."""

    def rows(values: Tensors) -> Tensors:
        if not isinstance(values, tf.SparseTensor):
            return values[start:stop]
        rest = values.dense_shape[1:]
        corner, size = tf.concat([[start], rest * 0], 0), tf.concat([[stop - start], rest], 0)
        sliced = tf.sparse.slice(values, corner, size)
        sliced.set_shape([None, *values.shape[1:]])
        return sliced

    return tf.nest.map_structure(rows, batch)
