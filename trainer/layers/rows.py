"""Trains and checkpoints the rows of a model's Embedding layers, beside its Keras variables.

For a model with no such layer every method here does nothing, so a loop needs no second path.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from readers.errors import DataprepError
from trainer.layers import rowfile
from trainer.layers.embedding import Embedding, Lookups, current_lookups
from trainer.layers.rules import rule_for
from trainer.layers.table import Table, placed_on
from trainer.private.keras import layers_of, uses_weight_decay


class RowGradient(NamedTuple):
    """The gradient of some distinct rows, all in one shard of one layer."""

    ids: tf.Tensor
    values: tf.Tensor


def add_up(parts: Sequence[tuple[tf.Tensor, tf.Tensor]]) -> RowGradient:
    """Sum gradients, given as pairs of IDs and values, whose IDs may overlap."""
    if len(parts) == 1:
        return RowGradient(*parts[0])
    return _sum_by_id(*(tf.concat(column, 0) for column in zip(*parts, strict=True)))


def _sum_by_id(ids: tf.Tensor, values: tf.Tensor) -> RowGradient:
    distinct, places = tf.unique(ids)
    return RowGradient(distinct, tf.math.unsorted_segment_sum(values, places, tf.size(distinct)))


class RowTrainer:
    """Computes, applies and stores the gradients and rows of a model's Embedding layers.

    Row gradients travel as a list with one `RowGradient` for each entry of `shards`. With
    `all_reduce`, each worker holds all the rows and applies every worker's gradients.
    """

    def __init__(
        self,
        model: keras.Model,
        optimizer: keras.Optimizer | None = None,
        *,
        all_reduce: Callable[[list], list] | None = None,
    ) -> None:
        self._all_reduce = all_reduce
        self.layers = [layer for layer in layers_of(model) if isinstance(layer, Embedding)]
        self._optimizer: Any = optimizer
        trained = [layer for layer in self.layers if layer.trainable and optimizer is not None]
        self.shards = [(layer, i) for layer in trained for i in range(len(layer.table.shards))]
        self._state: dict[Embedding, Table] = {}
        if trained:
            self._rule = rule_for(optimizer)
            first = list(self._rule.slots.values())
            self._state = {
                layer: Table(np.repeat(first, layer.output_dim).tolist(), layer.table.devices)
                for layer in trained
                if first
            }

    def check_callbacks(self, callbacks: Sequence[keras.callbacks.Callback]) -> None:
        if self.shards and any(getattr(one, "restore_best_weights", False) for one in callbacks):
            raise DataprepError(
                "EarlyStopping(restore_best_weights=True) would restore every weight except the "
                "rows of trainer.layers.Embedding. Remove that argument, and keep the best model "
                "with ModelCheckpoint(save_best_only=True)."
            )
        has_momentum = self.shards and "momentum" in self._rule.slots
        if has_momentum and any(getattr(one, "momentum_correction", False) for one in callbacks):
            raise DataprepError(
                "A callback would correct the momentum of every weight except the rows of "
                "trainer.layers.Embedding. Give it momentum_correction=False."
            )

    @contextlib.contextmanager
    def recording(self, tape: tf.GradientTape) -> Iterator[Lookups]:
        """Make `tape` watch the rows that the model reads within the block."""
        lookups = Lookups(tape, tf.compat.v1.get_default_graph())
        token = current_lookups.set(lookups)
        try:
            yield lookups
        finally:
            current_lookups.reset(token)

    def gradients(
        self, tape: tf.GradientTape, loss: tf.Tensor, variables: Sequence, lookups: Lookups
    ) -> tuple[list, list[RowGradient]]:
        """Return the gradients of `variables`, and the gradients of the rows."""
        reads = lookups.reads
        dense, of_reads = tape.gradient(loss, (list(variables), [rows for _, _, rows in reads]))
        anchors = {id(layer.anchor) for layer in self.layers}
        dense = [
            tf.zeros((), variable.dtype) if id(variable) in anchors else gradient
            for variable, gradient in zip(variables, dense, strict=True)
        ]
        sparse: list[RowGradient] = []
        for layer in dict(self.shards):
            parts = [
                (ids, _densify(gradient, tf.size(ids)))
                for (reader, ids, _), gradient in zip(reads, of_reads, strict=True)
                if reader is layer and gradient is not None
            ]
            total = add_up(parts or [(tf.zeros([0], tf.int64), tf.zeros([0, layer.output_dim]))])
            sparse += [RowGradient(*part) for part in layer.table.split(*total)]
        return dense, sparse

    def apply(
        self, dense: list, sparse: list[RowGradient], rate_factor: float | tf.Tensor = 1.0
    ) -> list:
        """Update the rows, and return the gradients for the `optimizer.apply` that must follow.

        Under all-reduce `dense` is already summed over the workers, and `sparse` is not.
        """
        if not self.shards:
            return dense
        if self._all_reduce:
            slices = [tf.IndexedSlices(values, ids) for ids, values in sparse]
            sparse = [_sum_by_id(one.indices, one.values) for one in self._all_reduce(slices)]
        dense, sparse = self._clip(dense, sparse)
        self._update(sparse, rate_factor)
        return dense

    def _clip(self, dense: list, sparse: list[RowGradient]) -> tuple[list, list[RowGradient]]:
        """Unscale and clip as the optimizer would if each table were one of its variables."""
        optimizer = self._optimizer
        scale = optimizer.loss_scale_factor or 1.0
        limit = optimizer.clipnorm or optimizer.global_clipnorm
        factors: dict[Embedding, Any] = dict.fromkeys(self.layers, 1 / scale)
        if limit:
            squares: dict[Embedding, Any] = dict.fromkeys(self.layers, 0.0)
            for (layer, index), part in zip(self.shards, sparse, strict=True):
                with placed_on(layer.table.devices[index]):
                    squares[layer] += tf.reduce_sum(tf.square(part.values))

            def shrink(square: tf.Tensor) -> tf.Tensor:
                return limit / tf.maximum(tf.sqrt(square) / scale, limit)

            if optimizer.clipnorm:
                factors = {layer: shrink(square) / scale for layer, square in squares.items()}
            else:
                norm = tf.linalg.global_norm([one for one in dense if one is not None])
                factor = shrink(tf.square(norm) + sum(squares.values()))
                factors = dict.fromkeys(self.layers, factor / scale)
                dense = [None if one is None else tf.scalar_mul(factor, one) for one in dense]
        clipped = []
        for (layer, index), (ids, values) in zip(self.shards, sparse, strict=True):
            with placed_on(layer.table.devices[index]):
                if limit or scale != 1:
                    values *= factors[layer]
                if optimizer.clipvalue:
                    values = tf.clip_by_value(values, -optimizer.clipvalue, optimizer.clipvalue)
            clipped.append(RowGradient(ids, values))
        return dense, clipped

    def _update(self, sparse: list[RowGradient], rate_factor: float | tf.Tensor) -> None:
        optimizer = self._optimizer
        rate = tf.cast(tf.convert_to_tensor(optimizer.learning_rate), tf.float32)
        step = tf.cast(tf.convert_to_tensor(optimizer.iterations) + 1, tf.float32)
        for (layer, index), (ids, gradient) in zip(self.shards, sparse, strict=True):
            seed = tf.convert_to_tensor(layer.row_seed)
            slots = self._state.get(layer)
            with placed_on(layer.table.devices[index]):
                rows = layer.fill_unwritten(ids, layer.table.read_shard(index, ids), seed)
                if optimizer.weight_decay and uses_weight_decay(optimizer, layer.anchor):
                    rows -= rows * optimizer.weight_decay * rate
                state = []
                if slots:
                    state = tf.split(slots.read_shard(index, ids), len(self._rule.slots), axis=1)
                rows, state = self._rule.update(rows, state, gradient, rate * rate_factor, step)
                layer.table.write_shard(index, ids, rows)
                if slots:
                    slots.write_shard(index, ids, tf.concat(state, 1))

    def save(self, folder: str | os.PathLike) -> None:
        """Write the rows and their optimizer state into `folder`."""
        for name, table, _ in self._files(with_optimizer=True):
            rowfile.write(Path(folder, name), table)

    def restore(self, folder: str | os.PathLike, *, with_optimizer: bool = True) -> None:
        """Replace the rows with those that `save` wrote, from any number of servers."""
        for table in self._state.values():
            table.clear()
        for name, table, layer in self._files(with_optimizer):
            rowfile.read(Path(folder, name), table, layer.name)

    def _files(self, with_optimizer: bool) -> Iterator[tuple[str, Table, Embedding]]:
        for number, layer in enumerate(self.layers):
            yield row_file(number), layer.table, layer
            if with_optimizer and layer in self._state:
                yield row_file(number, "optimizer"), self._state[layer], layer


def row_file(number: int | None, part: str = "rows") -> str:
    """Return the name of the checkpoint's file for the model's Embedding with this number."""
    # By number, because Keras's automatic names depend on what else the process has built.
    return f"embedding-{number}-{part}.arrow"


def _densify(gradient: tf.Tensor | tf.IndexedSlices, rows: tf.Tensor) -> tf.Tensor:
    if isinstance(gradient, tf.IndexedSlices):
        return tf.math.unsorted_segment_sum(gradient.values, gradient.indices, rows)
    return gradient
