"""A model's state as arrays: building it, reading it, setting it, and storing it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from readers.errors import DataprepError
from trainer.data.batches import Tensors
from trainer.migrations import upgrade_optimizer_state
from trainer.model.modelfile import overrides
from trainer.private.keras import compute_loss
from trainer.usercode import blame

MODEL_FILE = "model.npz"
OPTIMIZER_FILE = "optimizer.npz"


def build(model: keras.Model, sample: Tensors) -> None:
    """Make every variable of a compiled model, including those of its metrics and optimizer."""
    features, labels, weights = keras.utils.unpack_x_y_sample_weight(sample)
    if overrides(model, "train_step"):
        # Such a model may have no `call`, or no use for labels: its own step shows what it needs.
        if not model.built and overrides(model, "call"):
            build_weights(model, features)
    else:
        predictions = build_weights(model, features)
        with blame("The loss or a metric failed on the first batch"):
            compute_loss(model, features, labels, predictions, weights, training=False)
            model.compute_metrics(features, labels, predictions, weights)
        model.reset_metrics()
    build_optimizer(model)


def build_optimizer(model: keras.Model) -> bool:
    """Make the variables of the model's optimizer. Return False if the model has none."""
    optimizer = getattr(model, "optimizer", None)
    if optimizer is not None and not optimizer.built:
        optimizer.build(model.trainable_variables)
    return optimizer is not None


def build_weights(model: keras.Model, features: Tensors) -> Tensors:
    shapes = tf.nest.map_structure(lambda one: f"{one.dtype.name}{list(one.shape)}", features)
    with blame(f"The model failed on a batch of {shapes}"):
        return model(features, training=False)


def build_if_lazy(model: keras.Model, features: Tensors) -> None:
    """Call the model on a batch, unless it is sure to have all its weights already."""
    if not model.built or overrides(model, "call"):
        build_weights(model, features)


def seed_states(model: keras.Model) -> list[keras.Variable]:
    """Return the (seed, counter) variable of each layer that draws random numbers."""
    weights = {id(weight) for weight in model.weights}
    return [variable for variable in model.variables if id(variable) not in weights]


def optimizer_variables(model: keras.Model) -> list[keras.Variable]:
    optimizer = getattr(model, "optimizer", None)
    return [] if optimizer is None else list(optimizer.variables)


def get_state(model: keras.Model) -> list[np.ndarray]:
    """Read the weights, the layers' random state and the optimizer's variables as arrays."""
    return read([*model.variables, *optimizer_variables(model)])


def set_state(model: keras.Model, arrays: Sequence[np.ndarray]) -> None:
    assign([*model.variables, *optimizer_variables(model)], arrays)


def save_state(model: keras.Model, folder: Path) -> None:
    save_arrays(folder / MODEL_FILE, read(model.variables))
    save_arrays(folder / OPTIMIZER_FILE, read(optimizer_variables(model)))


def restore_state(model: keras.Model, folder: Path) -> None:
    assign(model.variables, load_arrays(folder / MODEL_FILE))
    restore_optimizer(model, folder)


def restore_optimizer(model: keras.Model, folder: Path) -> None:
    arrays = upgrade_optimizer_state(load_arrays(folder / OPTIMIZER_FILE), model.optimizer)
    assign(optimizer_variables(model), arrays)


def read(variables: Sequence[keras.Variable]) -> list[np.ndarray]:
    return [np.asarray(variable.numpy()) for variable in variables]


def assign(variables: Sequence[keras.Variable], arrays: Sequence[np.ndarray]) -> None:
    """Set each variable to its array, or change none if their number or a shape differs."""
    if len(variables) != len(arrays):
        raise DataprepError(
            f"The model has {len(variables)} variables, and the stored state has {len(arrays)}. "
            "Use the model and the options that it was trained with."
        )
    for variable, array in zip(variables, arrays, strict=True):
        if tuple(variable.shape) != array.shape:
            raise DataprepError(
                f"{variable.path} has the shape {tuple(variable.shape)}, and the stored one "
                f"{array.shape}. Use the model and the options that it was trained with."
            )
    for variable, array in zip(variables, arrays, strict=True):
        # NumPy's files keep bfloat16 as plain bytes.
        untyped = array.dtype.kind == "V"
        variable.assign(
            array.view(tf.as_dtype(variable.dtype).as_numpy_dtype) if untyped else array
        )


def save_arrays(path: str | os.PathLike[str], arrays: Sequence[np.ndarray]) -> None:
    # Before NumPy 2.2, savez takes `allow_pickle=False` for one more array to store.
    if any(array.dtype.hasobject for array in arrays):
        raise DataprepError("A variable of strings can't go into a checkpoint. Use a constant.")
    np.savez(path, *arrays)


def load_arrays(path: str | os.PathLike[str]) -> list[np.ndarray]:
    with np.load(path, allow_pickle=False) as stored:
        count = sum(name.startswith("arr_") for name in stored.files)
        return [stored[f"arr_{number}"] for number in range(count)]
