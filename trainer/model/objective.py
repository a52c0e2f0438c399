"""A model file's `loss` and `eval_metrics_fn`, in the shape of a compiled Keras model's."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import keras
import tensorflow as tf

from readers.errors import DataprepError
from trainer.data.batches import Tensors, count_rows, slice_rows
from trainer.private.keras import set_compiled_loss, set_compiled_metrics
from trainer.usercode import required_parameters

_LABEL_WORDS = {"label", "true", "truth", "target", "gt", "actual", "expected"}
_PREDICTION_WORDS = {
    *("prediction", "predicted", "predict", "pred", "output", "out", "logit", "score"),
    *("prob", "probability", "probabilitie", "hat", "yhat", "ypred"),
}


def compile_model(
    model: keras.Model,
    optimizer: keras.Optimizer | None,
    loss: Callable[..., Any] | None,
    eval_metrics_fn: Callable[..., Any] | None,
) -> None:
    """Set the model's optimizer, loss and metrics. For one that is None, it keeps its own."""
    if not model.compiled:
        model.compile(optimizer=optimizer)
    elif optimizer is not None:
        model.optimizer = _scaling_like(model, optimizer)
    # Keras's own compile would apply a loss to each output apart, and would name these
    # functions in every saved model, which then loads only where the model file is.
    if loss is not None:
        set_compiled_loss(model, FileLoss(loss))
    if eval_metrics_fn is not None:
        set_compiled_metrics(model, FileMetrics(eval_metrics_fn))


def _scaling_like(model: keras.Model, optimizer: keras.Optimizer) -> keras.Optimizer:
    """Wrap the optimizer for loss scaling where the model's own `compile` did so, or would."""
    scaling, own = keras.optimizers.LossScaleOptimizer, model.optimizer
    if isinstance(optimizer, scaling):
        return optimizer
    if isinstance(own, scaling):
        return scaling(optimizer, own.initial_scale, own.dynamic_growth_steps)
    is_half = own is None and model.dtype_policy.name == "mixed_float16"
    return scaling(optimizer) if is_half else optimizer


def _meaning(name: str) -> int:
    """Return 1 for a parameter's name that means labels, -1 for predictions, and else 0."""
    words = {word.removesuffix("s") for word in name.lower().split("_")}
    if words & _PREDICTION_WORDS:
        # "predicted_labels" are predictions, but "output_labels" may be either.
        return 0 if words & _LABEL_WORDS and words & {"output", "out", "score", "prob"} else -1
    return 1 if words & _LABEL_WORDS else 0


def labels_first(function: Callable[..., Any]) -> bool | None:
    """Return whether `function` takes labels before predictions; None if its names don't tell."""
    names = list(inspect.signature(function).parameters)[:2]
    if len(names) < 2:
        return None
    first, second = map(_meaning, names)
    return None if first == second else first > second


def _in_order(
    role: str, function: Callable[..., Any], default: bool | None = None
) -> Callable[..., Any]:
    """Wrap `function`, if need be, so that it takes (labels, predictions) in that order."""
    first = labels_first(function)
    first = default if first is None else first
    if first is None:
        raise DataprepError(
            f"The names in {role}{inspect.signature(function)} don't tell the labels from the "
            "predictions, and a swap would train wrongly without an error. "
            "Name the two parameters `labels` and `predictions`, in either order."
        )
    return function if first else lambda labels, out, **rest: function(out, labels, **rest)


class FileLoss:
    """A model file's `loss`, as a function that gives the weighted mean loss of a batch."""

    metrics = ()

    def __init__(self, loss: Callable[..., Any]) -> None:
        self.reduction = getattr(loss, "reduction", None)
        self._loss = _in_order("loss", loss)
        self._weighs = "sample_weight" in inspect.signature(loss).parameters
        self._is_keras_function = inspect.isfunction(loss) and loss.__module__.startswith("keras.")

    def __call__(self, labels: Tensors, predictions: Tensors, weights: Tensors = None) -> tf.Tensor:
        if not isinstance(self._loss, keras.Loss):
            predictions = tf.nest.map_structure(_in_full_precision, predictions)
        if self._is_keras_function and getattr(predictions, "shape", ())[-1:] == [1]:
            labels = _aligned(labels, predictions)  # `compile` wraps these functions to do so.
        if self._weighs:
            return _mean(self._loss(labels, predictions, sample_weight=weights))
        values = _numbers("loss", self._loss(labels, predictions))
        if weights is None:
            return _mean(values)
        if values.shape.rank == 0 or tf.nest.is_nested(weights):
            raise DataprepError(
                "Weights for examples or classes can't be applied to this loss. "
                "Have `loss` return a value per example, or give it a third parameter named "
                "`sample_weight`."
            )
        return _mean(values * _aligned(weights, values))


def _aligned(weights: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    """Give sample weights, or labels, the type and the number of axes of their `values`."""
    weights = tf.cast(weights, values.dtype)
    while weights.shape.rank > values.shape.rank:
        weights = tf.squeeze(weights, -1)
    while weights.shape.rank < values.shape.rank:
        weights = weights[..., None]
    return weights


def _in_full_precision(output: Tensors) -> Tensors:
    """Cast a 16-bit output up, as Keras's losses do, so that a user's loss doesn't underflow."""
    is_half = getattr(output, "dtype", None) in (tf.float16, tf.bfloat16)
    return tf.cast(output, keras.config.floatx()) if is_half else output


def _numbers(role: str, values: Any) -> tf.Tensor:
    if values is None or isinstance(values, Mapping):
        raise DataprepError(
            f"{role} must return a mean or a value per example; it gave a {type(values).__name__}."
        )
    return tf.cast(values, keras.config.floatx())


def _mean(values: Any) -> tf.Tensor:
    return tf.reduce_mean(_numbers("loss", values))


class FileMetrics:
    """The metrics of either form of `eval_metrics_fn`. Their variables add up over workers."""

    name = "eval_metrics_fn"

    def __init__(self, eval_metrics_fn: Callable[..., Any]) -> None:
        self._metrics: dict[str, keras.Metric] = {}
        self._declared: dict[str, tuple[str | None, Any]] = {}
        self._values_of = None
        if required_parameters(eval_metrics_fn):
            self._values_of = _in_order(self.name, eval_metrics_fn)
            return
        for name, entry in _named(eval_metrics_fn()).items():
            if isinstance(entry, Mapping):  # ElasticDL's form for one of several outputs.
                self._declared |= {f"{name}_{key}": (name, one) for key, one in entry.items()}
            else:
                self._declared[name] = (None, entry)
        for name, (_, metric) in self._declared.items():
            if not callable(metric) or inspect.isclass(metric):
                raise DataprepError(
                    f"The metric {name!r} must be a Keras metric object or a function of "
                    f"(labels, predictions); got {metric!r}."
                )
            if isinstance(metric, keras.Metric):
                self._metrics[name] = metric

    def update_state(self, labels: Tensors, predictions: Tensors, weights: Tensors = None) -> None:
        if self._values_of is not None:
            self._average(self._values_of, labels, predictions, weights)
        for name, (output, metric) in self._declared.items():
            pair, own = (labels, predictions), weights
            if output is not None:
                pair, own = (
                    (_of_output(labels, output), predictions[output]),
                    _of_output(own, output),
                )
            if isinstance(metric, keras.Metric):
                metric.update_state(*pair, **_weighing(name, metric, own))
            else:
                function = _in_order(name, metric, default=True)
                self._average(lambda *both, f=function, name=name: {name: f(*both)}, *pair, own)

    def _average(
        self, values_of: Callable[..., Any], labels: Tensors, predictions: Tensors, weights: Tensors
    ) -> None:
        """Add to the mean of each metric that `values_of(labels, predictions)` gives by name."""
        count = count_rows(predictions)

        def numbers(*both: Tensors) -> dict[str, tf.Tensor]:
            found = _named(values_of(*both)).items()
            return {name: _numbers(f"The metric {name!r}", values) for name, values in found}

        def of_example(name: str, row: tf.Tensor) -> tf.Tensor:
            return numbers(*slice_rows((labels, predictions), row, row + 1))[name]

        for name, values in numbers(labels, predictions).items():
            if name not in self._metrics:
                self._metrics[name] = keras.metrics.Mean()
            if weights is None:
                shares = None if values.shape.rank else count  # A mean counts for the whole batch.
            else:
                _check_one_weight(name, weights)
                if not values.shape.rank:  # A batch's mean can't be weighted afterwards.
                    one = functools.partial(of_example, name)
                    values = tf.map_fn(one, tf.range(count), fn_output_signature=values.dtype)
                shares = tf.reshape(_aligned(weights, values) * tf.ones_like(values), [-1])
            flat = tf.reshape(values, [-1]) if values.shape.rank else values
            self._metrics[name].update_state(flat, sample_weight=shares)

    @property
    def variables(self) -> list[keras.Variable]:
        return [variable for metric in self._metrics.values() for variable in metric.variables]

    def result(self) -> dict[str, Any]:
        results: dict[str, Any] = {}
        for name, metric in self._metrics.items():
            value = metric.result()
            if isinstance(value, Mapping):
                results |= {f"{name}_{key}": one for key, one in value.items()}
            else:
                results[name] = value
        return results

    def reset_state(self) -> None:
        for metric in self._metrics.values():
            metric.reset_state()


def _of_output(values: Tensors, output: str) -> Tensors:
    return values[output] if isinstance(values, Mapping) else values


def _check_one_weight(name: str, weights: Tensors) -> None:
    if tf.nest.is_nested(weights):
        raise DataprepError(
            f"dataset_fn gives weights for each output, and the metric {name!r} names no output. "
            "Have eval_metrics_fn return {output: {name: metric}}."
        )


def _weighing(name: str, metric: keras.Metric, weights: Tensors) -> dict[str, tf.Tensor]:
    """Return the keywords with which a Keras metric applies the sample weights, if any."""
    if weights is None:
        return {}
    _check_one_weight(name, weights)
    return {"sample_weight": weights}


def _named(metrics: object) -> Mapping[str, Any]:
    if not isinstance(metrics, Mapping):
        raise DataprepError(
            f"eval_metrics_fn must return a dict by name; it gave a {type(metrics).__name__}."
        )
    if "loss" in metrics:
        raise DataprepError("A metric can't be named 'loss', which is taken. Rename it.")
    return metrics
