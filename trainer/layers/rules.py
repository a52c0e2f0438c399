"""Keras's optimizers, restated for just the rows that a step touched.

A rule takes rows, their optimizer state (one array per slot) and their gradient, and gives the new
rows and state. Its settings and step count are those of the model's own optimizer.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import keras
import tensorflow as tf

from readers.errors import DataprepError

Update = tuple[tf.Tensor, list[tf.Tensor]]


@dataclasses.dataclass(frozen=True)
class Rule:
    slots: dict[str, float]
    """Each slot's name and first value."""

    update: Callable[[tf.Tensor, list[tf.Tensor], tf.Tensor, tf.Tensor, tf.Tensor], Update]
    """Takes rows, state, gradient, learning rate and the step's number, counted from 1."""


def rule_for(optimizer: keras.Optimizer) -> Rule:
    kinds = keras.optimizers
    makers = {kinds.SGD: _sgd, kinds.Adagrad: _adagrad, kinds.Adam: _adam, kinds.AdamW: _adam}
    # The exact type, since a subclass may well update in some other way.
    if type(optimizer) not in makers:
        raise DataprepError(
            f"trainer.layers.Embedding can't be trained with {type(optimizer).__name__}. "
            "Use SGD (with or without momentum), Adagrad, Adam or AdamW."
        )
    for setting in ("use_ema", "gradient_accumulation_steps"):
        if getattr(optimizer, setting):
            raise DataprepError(
                f"trainer.layers.Embedding can't be trained with the optimizer's {setting}. "
                "Remove that argument."
            )
    return makers[type(optimizer)](optimizer)


def _sgd(optimizer: keras.optimizers.SGD) -> Rule:
    def update(
        rows: tf.Tensor, state: list, gradient: tf.Tensor, rate: tf.Tensor, step: tf.Tensor
    ) -> Update:
        descent = rate * gradient
        if not state:
            return rows - descent, []
        velocity = optimizer.momentum * state[0] - descent
        move = optimizer.momentum * velocity - descent if optimizer.nesterov else velocity
        return rows + move, [velocity]

    return Rule({"momentum": 0.0} if optimizer.momentum else {}, update)


def _adagrad(optimizer: keras.optimizers.Adagrad) -> Rule:
    def update(
        rows: tf.Tensor, state: list, gradient: tf.Tensor, rate: tf.Tensor, step: tf.Tensor
    ) -> Update:
        total = state[0] + tf.square(gradient)
        return rows - rate * gradient / tf.sqrt(total + optimizer.epsilon), [total]

    return Rule({"accumulator": optimizer.initial_accumulator_value}, update)


def _adam(optimizer: keras.optimizers.Adam) -> Rule:
    def update(
        rows: tf.Tensor, state: list, gradient: tf.Tensor, rate: tf.Tensor, step: tf.Tensor
    ) -> Update:
        beta_1, beta_2 = optimizer.beta_1, optimizer.beta_2
        mean = state[0] + (gradient - state[0]) * (1 - beta_1)
        square = state[1] + (tf.square(gradient) - state[1]) * (1 - beta_2)
        state = [mean, square, *(tf.maximum(peak, square) for peak in state[2:])]
        rate *= tf.sqrt(1 - tf.pow(beta_2, step)) / (1 - tf.pow(beta_1, step))
        return rows - rate * mean / (tf.sqrt(state[-1]) + optimizer.epsilon), state

    names = ["mean", "square", *(["peak_square"] if optimizer.amsgrad else [])]
    return Rule(dict.fromkeys(names, 0.0), update)
