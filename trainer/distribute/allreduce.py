"""Synchronous training steps, on one worker or on many that sum their gradients."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from dataprep.progress import OnProgress
from readers.errors import DataprepError
from trainer.data.batches import Spec, Tensors, count_examples
from trainer.data.feeds import Feed
from trainer.distribute import xla
from trainer.distribute.replicas import has_shared_state, shared_state, spread_seeds
from trainer.group import Group
from trainer.layers.rows import RowGradient, RowTrainer
from trainer.model import variables
from trainer.model.modelfile import overrides
from trainer.model.predictor import compiled
from trainer.options import TrainOptions
from trainer.private.keras import compiled_loss, compute_loss
from trainer.results import TrainResult
from trainer.training.job import ModelJob
from trainer.training.runs import run_training
from trainer.training.scoring import Evaluator, MetricTally, plain, update_metrics
from trainer.usercode import blame


def train(job: ModelJob[TrainOptions], group: Group, progress: OnProgress | None) -> TrainResult:
    """Run one worker's part of a training job."""
    return run_training(job, AllReduce(group, job.options.jit_compile), progress)


class AllReduce:
    """The strategy in which every worker holds the whole model."""

    has_remote_variables = False

    def __init__(self, group: Group, jit_compile: bool | None = None) -> None:
        self.group, self._jit_compile = group, jit_compile

    def scope(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()  # Variables go to this worker's default device.

    def learner(self, model: keras.Model, feed: Feed) -> AllReduceLearner:
        return AllReduceLearner(model, self.group, feed, self._jit_compile)

    def evaluator(self, model: keras.Model, spec: Spec, sample: Tensors) -> Evaluator:
        return Evaluator(model, self.group, spec, sample)


class AllReduceLearner:
    """Trains a compiled model. Every worker takes every step: one that is out of data steps on
    the feed's sample with a weight of zero, so no model ever meets an empty batch."""

    def __init__(
        self, model: keras.Model, group: Group, feed: Feed, jit_compile: bool | None = None
    ) -> None:
        """Build the model and its step. By default, a lone worker uses XLA where Keras would."""
        self.model, self._group, self.feed = model, group, feed
        self._own_step = overrides(model, "train_step")
        if group.size > 1:
            check_distributable(model, feed.spec)
        variables.build(model, feed.sample)
        self._rows = RowTrainer(
            model, model.optimizer, all_reduce=group.all_reduce if group.size > 1 else None
        )
        if self._own_step and self._rows.shards:
            raise DataprepError(
                "A model's own train_step can't update trainer.layers.Embedding. "
                "Override compute_loss instead."
            )
        self._adopt_chiefs_state()
        self._upcoming = 0  # The size of the next global batch.
        self._logs: dict[str, Any] = {}
        self._must_use_xla = bool(jit_compile)
        self._step = self._compile(jit_compile)
        self._tally = MetricTally(model, group)

    def begin_epoch(self, epoch: int, position: dict[str, Any] | None) -> None:
        self._tally.restore(position["metrics"] if position else [])
        self.feed.begin(epoch, position["data"] if position else None)
        (self._upcoming,) = self._group.sum([self._next_count()])

    def has_step(self) -> bool:
        return self._upcoming > 0

    def step(self) -> int:
        records, mine = self._upcoming, self._next_count()
        batch = self.feed.take() if mine else self.feed.sample
        with blame("A training step failed"):
            try:
                if self._group.size == 1:
                    self._logs = self._step(batch)
                    self._upcoming = self._next_count()
                else:
                    share = tf.constant(mine / records, tf.float32)
                    following = tf.constant(self._next_count(), tf.float32)
                    self._upcoming = int(self._step(batch, share, following))
            except tf.errors.InvalidArgumentError as error:
                if self._must_use_xla and "XLA" in error.message:
                    raise xla.refusal(xla.gist(error)) from error
                raise
        return records

    def results(self) -> dict[str, Any]:
        return plain(self._logs) if self._own_step else self._tally.results()

    def position(self) -> dict[str, Any]:
        return {"data": self.feed.position(), "metrics": self._tally.to_json()}

    def save(self, folder: Path) -> None:
        variables.save_state(self.model, folder)
        self._rows.save(folder)

    def restore(self, folder: Path) -> None:
        if self._group.is_chief:
            variables.restore_state(self.model, folder)
        self._rows.restore(folder)
        self._adopt_chiefs_state()

    def _adopt_chiefs_state(self) -> None:
        if self._group.size > 1:
            variables.set_state(self.model, self._group.broadcast(variables.get_state(self.model)))
            spread_seeds(self.model, self._group.rank)

    def _next_count(self) -> int:
        batch = self.feed.peek()
        return 0 if batch is None else count_examples(batch)

    def _compile(self, jit_compile: bool | None) -> Callable[..., Tensors]:
        model, spec, alone = self.model, self.feed.spec, self._group.size == 1
        if jit_compile and model.run_eagerly:
            raise xla.refusal("the model has run_eagerly=True")
        if jit_compile and self._rows.layers:
            raise xla.refusal("trainer.layers.Embedding keeps its rows in hash tables")
        if jit_compile and not alone and has_shared_state(model):
            raise xla.refusal("the workers exchange state, as of BatchNormalization, inside it")
        if not alone:
            number = tf.TensorSpec((), tf.float32)
            return compiled(model, self._step_together, spec, number, number)
        step = model.train_step if self._own_step else self._step_alone
        if jit_compile is None and model.jit_compile and not self._rows.layers and xla.suits(spec):
            return xla.with_fallback(model, step, spec)
        return compiled(model, step, spec, xla=bool(jit_compile))

    def _step_alone(self, batch: Tensors) -> dict[str, Any]:
        predictions, loss, gradients = self._backward(batch, None)
        self._apply(*gradients)
        update_metrics(self.model, batch, predictions, loss)
        return {}

    def _step_together(self, batch: Tensors, share: tf.Tensor, following: tf.Tensor) -> tf.Tensor:
        """Take one step with the other workers, and return the size of the next global batch.

        `share` is this worker's fraction of this global batch, and `following` is the size of its
        own next batch. That size is summed with the gradients, so that a step is one exchange.
        """

        def own_gradients(batch: Tensors, share: tf.Tensor) -> tuple[list, list[RowGradient]]:
            predictions, loss, gradients = self._backward(batch, share)
            tf.cond(
                share > 0,
                lambda: update_metrics(self.model, batch, predictions, loss),
                lambda: None,
            )
            return gradients

        local = (
            tf.function(own_gradients, jit_compile=True) if self._must_use_xla else own_gradients
        )
        dense, sparse = local(batch, share)
        keep = tf.cast(share > 0, tf.int32)  # Adam would move the sample's rows on a zero gradient.
        sparse = [RowGradient(*(x[: keep * tf.shape(x)[0]] for x in one)) for one in sparse]
        *dense, upcoming = self._group.all_reduce([*dense, following])
        self._apply(dense, sparse)
        return upcoming

    def _backward(
        self, batch: Tensors, share: tf.Tensor | None
    ) -> tuple[Tensors, tf.Tensor, tuple[list, list[RowGradient]]]:
        """Compute the predictions, the loss, and the gradients of variables and Embedding rows."""
        model, rows = self.model, self._rows
        features, labels, weights = keras.utils.unpack_x_y_sample_weight(batch)
        alone = share is None
        sharing = contextlib.nullcontext() if alone else shared_state(model, self._group, share)
        with tf.GradientTape() as tape, rows.recording(tape) as lookups, sharing:
            predictions = model(features, training=True)
            loss = compute_loss(model, features, labels, predictions, weights, training=True)
            mine = loss if alone else loss * tf.cast(share, loss.dtype)
            scaled = model.optimizer.scale_loss(mine)
        return predictions, loss, rows.gradients(tape, scaled, model.trainable_variables, lookups)

    def _apply(self, dense: list, sparse: list[RowGradient]) -> None:
        # Clipping happens inside the optimizer, so it sees the global gradient.
        self.model.optimizer.apply(self._rows.apply(dense, sparse), self.model.trainable_variables)


def check_distributable(model: keras.Model, spec: Spec) -> None:
    """Refuse a model that would learn something else on several workers than on one."""
    if overrides(model, "train_step"):
        raise DataprepError(
            f"{type(model).__name__} has its own train_step, which can't be run on several "
            "workers: its gradients would not be summed. Use one worker, or move what is special "
            "into compute_loss."
        )
    losses = [getattr(model, "loss", None), compiled_loss(model)]
    reductions = {getattr(loss, "reduction", None) for loss in tf.nest.flatten(losses)}
    has_weights = keras.utils.unpack_x_y_sample_weight(spec)[2] is not None
    if refused := reductions & ({"sum", "mean_with_sample_weight"} if has_weights else {"sum"}):
        raise DataprepError(
            f'A loss with reduction="{refused.pop()}" would train differently on several workers. '
            "Use the default reduction, and scale the learning rate."
        )
