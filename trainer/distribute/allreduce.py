"""Synchronous training steps, on one worker or on many that sum their gradients."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from readers.errors import DataprepError
from trainer.data.feeds import Feed
from trainer.distribute.group import Group
from trainer.distribute.replicas import shared_state, spread_seeds
from trainer.layers.rows import RowGradient, RowTrainer
from trainer.model import variables
from trainer.model.modelfile import blame, overrides
from trainer.private.keras import compiled_loss, compute_loss
from trainer.training.scoring import Tally, compiled, count_examples, plain, update_metrics


class AllReduceLearner:
    """Trains a compiled model. Every worker takes every step: one that is out of data steps on
    the feed's sample with a weight of zero, so no model ever meets an empty batch."""

    def __init__(self, model: keras.Model, group: Group, feed: Feed) -> None:
        self.model, self._group, self._feed = model, group, feed
        self._own_step = overrides(model, "train_step")
        if group.size > 1:
            check_distributable(model)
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
        if group.size > 1:
            number = tf.TensorSpec((), tf.float32)
            self._step = compiled(model, self._step_together, feed.spec, number, number, xla=False)
        else:
            step = model.train_step if self._own_step else self._step_alone
            self._step = compiled(model, step, feed.spec, xla=not self._rows.layers)
        self._tally = Tally(model, group)

    def begin_epoch(self, epoch: int, position: dict[str, Any] | None) -> None:
        self._tally.restore(position["metrics"] if position else [])
        self._feed.begin(epoch, position["data"] if position else None)
        (self._upcoming,) = self._group.sum([self._next_count()])

    def has_step(self) -> bool:
        return self._upcoming > 0

    def step(self) -> int:
        records, mine = self._upcoming, self._next_count()
        batch = self._feed.take() if mine else self._feed.sample
        with blame("A training step failed"):
            if self._group.size == 1:
                self._logs = self._step(batch)
                self._upcoming = self._next_count()
            else:
                share = tf.constant(mine / records, tf.float32)
                following = tf.constant(self._next_count(), tf.float32)
                self._upcoming = int(self._step(batch, share, following))
        return records

    def results(self) -> dict[str, Any]:
        return plain(self._logs) if self._own_step else self._tally.results()

    batch_logs = results

    def position(self) -> dict[str, Any]:
        return {"data": self._feed.position(), "metrics": self._tally.to_json()}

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
        batch = self._feed.peek()
        return 0 if batch is None else count_examples(batch)

    def _step_alone(self, batch: Any) -> dict[str, Any]:
        self._learn(batch, None, [])
        return {}

    def _step_together(self, batch: Any, share: tf.Tensor, following: tf.Tensor) -> tf.Tensor:
        # The next batch's size rides along with the gradients, so a step is one exchange.
        return self._learn(batch, share, [following])[0]

    def _learn(self, batch: Any, share: tf.Tensor | None, riders: list[tf.Tensor]) -> list[Any]:
        model, rows = self.model, self._rows
        features, labels, weights = keras.utils.unpack_x_y_sample_weight(batch)
        alone = share is None
        sharing = contextlib.nullcontext() if alone else shared_state(model, self._group, share)
        with tf.GradientTape() as tape, rows.recording(tape) as lookups, sharing:
            predictions = model(features, training=True)
            loss = compute_loss(model, features, labels, predictions, weights, training=True)
            mine = loss if alone else loss * tf.cast(share, loss.dtype)
            scaled = model.optimizer.scale_loss(mine)
        trainable = model.trainable_variables
        dense, sparse = rows.gradients(tape, scaled, trainable, lookups)
        if share is not None:  # Adam would move the stand-in's rows even on a zero gradient.
            keep = tf.cast(share > 0, tf.int32)
            sparse = [RowGradient(*(x[: keep * tf.shape(x)[0]] for x in one)) for one in sparse]
        sums = self._group.all_reduce([*dense, *riders])
        # Clipping happens inside the optimizer, so it sees the global gradient.
        model.optimizer.apply(rows.apply(sums[: len(dense)], sparse), trainable)

        def score() -> None:
            update_metrics(model, batch, predictions, loss)

        if share is None:
            score()
        else:
            tf.cond(share > 0, score, lambda: None)
        return sums[len(dense) :]


def check_distributable(model: keras.Model) -> None:
    if overrides(model, "train_step"):
        raise DataprepError(
            f"{type(model).__name__} has its own train_step, which can't be run on several "
            "workers: its gradients would not be summed. Use one worker, or move what is special "
            "into compute_loss."
        )
    losses = [getattr(model, "loss", None), compiled_loss(model)]
    if any(getattr(loss, "reduction", None) == "sum" for loss in tf.nest.flatten(losses)):
        raise DataprepError(
            'A loss with reduction="sum" would train differently on several workers. '
            "Use the default reduction, and scale the learning rate."
        )
