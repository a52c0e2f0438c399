"""Computes a model's loss and metrics over the examples of all the workers."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import keras
import numpy as np
import tensorflow as tf

from dataprep.progress import OnProgress, Progress
from readers.base import Task
from readers.errors import DataprepError
from trainer.data.batches import Spec, Tensors, count_examples
from trainer.data.windows import share_of_batch
from trainer.group import Group
from trainer.model import variables
from trainer.model.modelfile import overrides
from trainer.model.predictor import compiled
from trainer.private.keras import compute_loss, loss_tracker
from trainer.results import Metrics
from trainer.usercode import blame


class Scores(NamedTuple):
    records: int
    metrics: Metrics


def plain(logs: Mapping[str, Any]) -> Metrics:
    """Convert each tensor in `logs` to a Python number, or to a list of them."""
    return {name: np.asarray(value).tolist() for name, value in logs.items()}


def check_finite(name: str, loss: float) -> None:
    """Refuse a loss on held-out data that is NaN or infinite, since no metric beside it holds."""
    if not np.isfinite(loss).all():
        raise DataprepError(
            f"{name} is {loss}. Look for NaN, infinity or impossible labels in the evaluation "
            "data. With --label, an input named COLUMN_missing lets the model take a NaN."
        )


def score(model: keras.Model, batch: Tensors) -> Metrics:
    """Add a batch to the metrics in inference mode, and return the logs of a custom step."""
    if overrides(model, "test_step"):
        return model.test_step(batch)
    features, labels, weights = keras.utils.unpack_x_y_sample_weight(batch)
    predictions = model(features, training=False)
    loss = compute_loss(model, features, labels, predictions, weights, training=False)
    update_metrics(model, batch, predictions, loss)
    return {}


def update_metrics(
    model: keras.Model, batch: Tensors, predictions: Tensors, loss: tf.Tensor
) -> None:
    features, labels, weights = keras.utils.unpack_x_y_sample_weight(batch)
    count = tf.shape(tf.nest.flatten(features)[0])[0]
    loss_tracker(model).update_state(loss, sample_weight=count)
    model.compute_metrics(features, labels, predictions, weights)


class MetricTally:
    """The metrics of a built model. Each worker counts its own examples; results are sums."""

    def __init__(self, model: keras.Model, group: Group) -> None:
        self._model, self._group = model, group
        self.loss = loss_tracker(model)
        metrics = {id(metric): metric for metric in (self.loss, *model.metrics)}
        self._metrics = list(metrics.values())
        found = {id(one): one for metric in self._metrics for one in metric.variables}
        self.variables = list(found.values())

    @functools.cached_property
    def _totals(self) -> Callable[[], list[tf.Tensor]]:
        return tf.function(self._sum_variables, autograph=False).get_concrete_function()

    @functools.cached_property
    def _results(self) -> Callable[[], dict[str, tf.Tensor]]:
        return tf.function(self._results_of_totals).get_concrete_function()

    def reset(self) -> None:
        for metric in self._metrics:
            metric.reset_state()

    def results(self) -> Metrics:
        results = plain(self._results())
        return {"loss": results.pop("loss"), **results}

    def to_json(self) -> list[Any]:
        return [total.numpy().tolist() for total in self._totals()]

    def restore(self, stored: list[Any]) -> None:
        """Go on from a result of `to_json`, on any number of workers. Changed metrics restart."""
        self.reset()
        arrays = [np.array(total) for total in stored]
        shapes = [tuple(variable.shape) for variable in self.variables]
        if self._group.is_chief and shapes == [array.shape for array in arrays]:
            variables.assign(self.variables, arrays)

    @contextlib.contextmanager
    def apart(self) -> Iterator[None]:
        """Count from zero within the block, and then go on with the earlier counts."""
        earlier = variables.read(self.variables)
        self.reset()
        yield
        variables.assign(self.variables, earlier)

    def _sum_variables(self) -> list[tf.Tensor]:
        values = [tf.convert_to_tensor(variable) for variable in self.variables]
        # Collectives have no kernels for most integer types.
        totals = self._group.all_reduce([tf.cast(value, tf.float64) for value in values])
        return [tf.cast(total, value.dtype) for total, value in zip(totals, values, strict=True)]

    def _results_of_totals(self) -> Metrics:
        if self._group.size == 1:
            return {"loss": self.loss.result(), **self._model.get_metrics_result()}
        own = [tf.identity(variable.value) for variable in self.variables]
        for variable, total in zip(self.variables, self._sum_variables(), strict=True):
            variable.assign(total)
        results = {"loss": self.loss.result(), **self._model.get_metrics_result()}
        results = {name: tf.identity(value) for name, value in results.items()}
        for variable, value in zip(self.variables, own, strict=True):
            variable.assign(value)
        return results


class Scorer(Protocol):
    """Evaluates a model, in this process or in others."""

    def run(self, batches: Iterable[Tensors]) -> Scores:
        """Return the scores of all the workers' batches together."""


class Evaluator:
    """Scores a compiled model. `spec` describes the batches, and `sample` is any one of them."""

    def __init__(self, model: keras.Model, group: Group, spec: Spec, sample: Tensors) -> None:
        variables.build(model, sample)
        self._group = group
        self._own_step = overrides(model, "test_step")
        self._step = compiled(model, lambda batch: score(model, batch), spec)
        self._tally = MetricTally(model, group)

    def run(self, batches: Iterable[Tensors]) -> Scores:
        """Return the scores of all the workers' batches together. A worker may have no batch."""
        records, logs = 0, {}
        with self._tally.apart():
            for batch in batches:
                with blame("Evaluation failed"):
                    logs = self._step(batch)
                records += count_examples(batch)
            metrics = self._tally.results()
        if self._own_step:
            metrics = self._group.gather(plain(logs))[0] | metrics
        return Scores(self._group.sum([records])[0], metrics)


def with_progress(
    batches: Iterable[Tensors],
    stage: str,
    tasks: list[Task],
    group: Group,
    progress: OnProgress | None,
) -> Iterator[Tensors]:
    """Yield the batches, and report the chief's progress for all, since the shares are equal."""
    (total,) = group.sum([sum(task.end - task.start for task in tasks)])
    done, due = 0, 0.0
    for batch in batches:
        yield batch
        done += count_examples(batch)
        if progress and group.is_chief and time.monotonic() >= due:
            due = time.monotonic() + 0.2
            progress(Progress(stage, min(done * group.size, total), total))
    if progress and group.is_chief:
        progress(Progress(stage, total, total))


def worker_batch_size(batch_size: int, group: Group) -> int:
    """Return this worker's share of a batch to evaluate or predict."""
    return max(share_of_batch(batch_size, group.rank, group.size), 1)
