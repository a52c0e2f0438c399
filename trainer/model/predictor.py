"""Runs a model on batches of features, for `predict` and for the Estimator."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from readers.errors import DataprepError
from trainer.data.batches import Spec, Tensors, count_examples
from trainer.model.modelfile import overrides
from trainer.usercode import blame


class Predictor:
    """Gives the outputs of a built model as NumPy arrays."""

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._graphs: dict[str, Callable[[Tensors], Tensors]] = {}

    def run(self, spec: Spec, batches: Iterable[Tensors]) -> Iterator[Any]:
        """Yield the outputs for each batch of features. The model is traced once for each spec."""
        model, key = self._model, repr(spec)
        if key not in self._graphs:
            self._graphs[key] = compiled(model, lambda batch: infer(model, batch), spec)
        for features in batches:
            with blame("Prediction failed"):
                outputs = tf.nest.map_structure(_numpy, self._graphs[key](features))
            rows, shapes = count_examples(features), [one.shape for one in tf.nest.flatten(outputs)]
            if any(shape[:1] != (rows,) for shape in shapes):
                raise DataprepError(
                    f"The model's outputs have the shapes {shapes} for a batch of {rows}. "
                    "Each output needs one row for each example."
                )
            yield outputs


def _numpy(tensor: tf.Tensor) -> np.ndarray:
    # Few tools read the 16-bit floats, and float32 holds both.
    is_half = tensor.dtype in (tf.float16, tf.bfloat16)
    return (tf.cast(tensor, tf.float32) if is_half else tensor).numpy()


def compiled(
    model: keras.Model, function: Callable[..., Any], *specs: Spec, xla: bool = False
) -> Callable[..., Any]:
    """Trace `function` into a graph for arguments of `specs`, unless the model runs eagerly."""
    if model.run_eagerly:
        return function
    graph = tf.function(function, autograph=True, jit_compile=xla)
    with blame("The model can't be traced by tf.function"):
        return graph.get_concrete_function(*specs)


def infer(model: keras.Model, features: Tensors) -> Tensors:
    """Compute the model's outputs in inference mode.

    Keras's own steps don't pass `training` to a `call` that lacks the parameter, and the
    augmentation layers inside such a `call` then stay on.
    """
    if overrides(model, "predict_step"):
        return model.predict_step((features,))
    return model(features, training=False)
