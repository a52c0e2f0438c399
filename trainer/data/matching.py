"""Matches named columns with a model's inputs or outputs, for `--label` and for the Estimator."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import keras
import tensorflow as tf

from readers.errors import DataprepError

# Stands for the input of a Sequential model that has no `keras.Input`, and for any one's output.
MATRIX = keras.KerasTensor((None, None), name="the model's matrix")


def inputs_of(model: keras.Model) -> Any:
    """Return the nest of the model's inputs, or None for a subclass, which declares none."""
    inputs = getattr(model, "inputs", None)
    if isinstance(model, keras.Sequential):
        return inputs[0] if inputs else MATRIX
    return model.input if inputs else None


def outputs_of(model: keras.Model) -> Any:
    return MATRIX if isinstance(model, keras.Sequential) else getattr(model, "output", None)


def names_of(targets: Any, known: Collection[str]) -> Any:
    """Replace each input or output in the nest `targets` with the column name that it asks for."""
    if isinstance(targets, dict):
        # A key may hold what a layer's name can't, such as a slash.
        return {key: key if key in known else names_of(one, ()) for key, one in targets.items()}
    return keras.tree.map_structure(lambda one: one.name, targets)


def match(
    columns: Mapping[str, Any], targets: Any, fit: Callable[[Any, Any], Any] | None = None
) -> Any:
    """Arrange the columns as `targets` takes them: by name, else side by side, else in order.

    `fit(values, target)` gives each target's values their final type and shape.
    """
    values = tuple(columns.values())
    if targets is not None:
        names, leaves = keras.tree.flatten(names_of(targets, columns)), keras.tree.flatten(targets)
        if set(names) == set(columns):
            values = tuple(columns[name] for name in names)
        elif len(leaves) == 1 and (len(values) > 1 or (fit and targets is MATRIX)):
            values = (_side_by_side(columns, leaves[0].dtype),)
        elif len(leaves) > 1 and isinstance(targets, dict):
            raise DataprepError(
                f"The model has {sorted(targets)} where the columns are {sorted(columns)}. "
                "Give them the same names."
            )
        if len(values) == len(leaves):
            values = tuple(map(fit, values, leaves)) if fit else values
            if len(values) == 1 or set(names) == set(columns):
                # tf.data would take a list for one tensor.
                return keras.tree.lists_to_tuples(keras.tree.pack_sequence_as(targets, values))
    return values if len(values) > 1 else values[0]


def _side_by_side(columns: Mapping[str, Any], dtype_if_mixed: str) -> tf.Tensor:
    parts = [tf.convert_to_tensor(one) for one in columns.values()]
    if len(dtypes := {part.dtype for part in parts}) > 1:
        if tf.string in dtypes:
            raise DataprepError(
                f"The columns {', '.join(columns)} mix text and numbers, and the model has one "
                "tensor for them. Give it an input for each."
            )
        parts = [tf.cast(part, dtype_if_mixed) for part in parts]
    return tf.concat([tf.reshape(part, [-1, math.prod(part.shape[1:])]) for part in parts], 1)
