"""Whether a training step is compiled by XLA, and what happens when that fails."""

from __future__ import annotations

import logging
from collections.abc import Callable

import keras
import tensorflow as tf

from readers.errors import DataprepError
from trainer.data.batches import Spec, Tensors
from trainer.model.predictor import compiled


def suits(spec: Spec) -> bool:
    """Return whether batches are dense, numeric and of one shape, as XLA needs them."""
    return all(
        isinstance(one, tf.TensorSpec)
        and one.dtype != tf.string
        and one.shape[1:].is_fully_defined()
        for one in tf.nest.flatten(spec)
    )


def with_fallback(
    model: keras.Model, step: Callable[[Tensors], Tensors], spec: Spec
) -> Callable[[Tensors], Tensors]:
    """Compile the step with XLA, and go without XLA from the first batch that it fails on.

    XLA compiles before it runs anything, so the step that failed has changed no variable.
    """
    graph, plain = compiled(model, step, spec, xla=True), None

    def run(batch: Tensors) -> Tensors:
        nonlocal plain
        if plain is None:
            try:
                return graph(batch)
            except tf.errors.OpError:
                logging.getLogger("dataprep").info("XLA can't compile this model. Going without.")
                plain = compiled(model, step, spec)
        return plain(batch)

    return run


def gist(error: tf.errors.OpError) -> str:
    """Pick the line of TensorFlow's long message that says what XLA lacks."""
    lines = [line.strip() for line in error.message.splitlines() if "XLA" in line]
    return lines[0][:300].rstrip(".")


def refusal(reason: str) -> DataprepError:
    return DataprepError(
        f"XLA can't compile this training step: {reason}. Leave out --jit-compile."
    )
