"""Turns `--class-weights` into a weight for each example."""

from __future__ import annotations

import collections
import re
from collections.abc import Callable, Iterable, Mapping, Sequence

import keras
import numpy as np
import tensorflow as tf

from readers.errors import DataprepError
from trainer.data.batches import Tensors


def by_number(weights: Mapping[str, float], class_names: Sequence[str] | None) -> dict[int, float]:
    """Key the weights by class number. A key is taken as a class's name before a number."""
    names = list(class_names or ())
    numbered = {}
    for key, weight in weights.items():
        if key in names:
            numbered[names.index(key)] = weight
        elif re.fullmatch("-?[0-9]+", key) and (not names or 0 <= int(key) < len(names)):
            numbered[int(key)] = weight
        else:
            known = f"Its classes are {', '.join(names)}." if names else "Give the label's number."
            raise DataprepError(f"--class-weights names {key!r}, no class of the data. {known}")
    return numbered


def count_classes(batches: Iterable[Tensors]) -> collections.Counter[int]:
    counts: collections.Counter[int] = collections.Counter()
    for batch in batches:
        check_labels(batch)
        counts.update(_classes(batch[1]).numpy().tolist())
    return counts


def balance(counts: Mapping[int, int]) -> dict[int, float]:
    """Return weights that give each class the same total, and a mean of 1 over the examples."""
    total = sum(counts.values())
    return {number: total / (len(counts) * count) for number, count in sorted(counts.items())}


def check_labels(batch: Tensors) -> None:
    """Refuse a batch whose labels aren't one class for each example."""
    labels = batch[1] if isinstance(batch, tuple) and len(batch) > 1 else None
    values = np.asarray(labels if hasattr(labels, "__array__") else None)
    if values.ndim in (1, 2) and values.dtype.kind in "biuf":
        if values.ndim == 2 and values.shape[1] > 1:
            if np.allclose(values.sum(axis=1), 1, atol=1e-2):
                return
        elif (values % 1 == 0).all():
            return
    raise DataprepError(
        "Class weights need one label for each example: a whole number, or a one-hot row. "
        "For other labels, have the dataset give (features, labels, weights)."
    )


def weigher(weights: Mapping[int, float]) -> Callable[..., Tensors]:
    """Return a function for `Dataset.map` that weighs each example by its class.

    It multiplies any weights that a batch has. A class that isn't listed weighs 1, as in Keras.
    """
    numbers = sorted(weights)

    def weigh(
        features: Tensors, labels: Tensors, own: Tensors = None
    ) -> tuple[Tensors, tf.Tensor, tf.Tensor]:
        classes, listed = _classes(labels), tf.constant(numbers, tf.int64)
        values = tf.constant([weights[number] for number in numbers], keras.config.floatx())
        places = tf.minimum(tf.searchsorted(listed, classes), len(numbers) - 1)
        found = tf.where(tf.gather(listed, places) == classes, tf.gather(values, places), 1)
        if own is not None:
            found *= tf.cast(tf.reshape(own, [-1]), found.dtype)
        return features, labels, found

    return tf.autograph.experimental.do_not_convert(weigh)


def _classes(labels: tf.Tensor) -> tf.Tensor:
    rows = tf.reshape(labels, [tf.shape(labels)[0], -1])
    return tf.cond(
        tf.shape(rows)[1] > 1, lambda: tf.argmax(rows, 1), lambda: tf.cast(rows[:, 0], tf.int64)
    )
