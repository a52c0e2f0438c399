"""Each kind of data as a feed of one worker's batches."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from readers.base import Reader
from readers.errors import DataprepError
from trainer.data.feeds import Feed, PlainFeed, WindowFeed
from trainer.data.pipeline import Chunks, Pipeline, UserPipeline
from trainer.data.sources import Selection, first_batch
from trainer.data.windows import share_of_batch
from trainer.estimator import chunks
from trainer.estimator.chunks import Chunk, conform
from trainer.estimator.columns import Columns
from trainer.estimator.creators import creator_feed
from trainer.estimator.models import arrange, spec_of, tensors
from trainer.estimator.plan import CreatorData, Plan, ReaderData, SparkData
from trainer.group import Group
from trainer.mode import Mode
from trainer.options import Order


def open_feed(plan: Plan, mode: Mode, model: keras.Model, group: Group) -> Feed:
    data = plan.data[mode]
    order = Order(
        batch_size=plan.batch_size, seed=plan.seed, shuffle=plan.shuffle and mode == Mode.TRAINING
    )
    if isinstance(data, CreatorData):
        return creator_feed(plan, data, mode, model, group)
    if isinstance(data, ReaderData):
        return WindowFeed(reader_pipeline(data, mode, model), group, order)
    return _spool_feed(data, mode, order, model, group)


def one_pass(feed: Feed, steps: int | None) -> Iterator[Any]:
    feed.begin(0, None)
    return _taken(feed, steps)


def _taken(feed: Feed, steps: int | None) -> Iterator[Any]:
    taken = 0
    while taken != steps and feed.peek() is not None:
        taken += 1
        yield feed.take()


def in_epochs_of(steps: int, feed: Feed, group: Group) -> Feed:
    """Each epoch goes on where the last one stopped, and ends early if the data does."""

    def make_batches(epoch: int) -> Iterator[Any]:
        # A worker that began again alone would train on its records more often than the others.
        if group.sum([int(feed.peek() is not None)]) == [0]:
            feed.begin(epoch, None)
        return _taken(feed, steps)

    return PlainFeed(feed.spec, feed.sample, make_batches)


def _spool_feed(
    data: SparkData, mode: Mode, order: Order, model: keras.Model, group: Group
) -> Feed:
    spool = data.spool
    if spool is None or spool.sample is None:
        raise DataprepError(f"The {mode} data has no rows. Check its filters.")
    sample = arrange(spool.sample, data.columns, model)
    size = share_of_batch(order.batch_size, group.rank, group.size)

    def make_batches(epoch: int) -> Iterator[Any]:
        rng = np.random.default_rng([order.seed, epoch, group.rank]) if order.shuffle else None
        count = len(spool.offsets)
        parts = spool.read(rng.permutation(count).tolist() if rng else range(count))
        ready = (arrange(conform(one, spool.sample), data.columns, model) for one in parts)
        return map(tensors, chunks.batches(ready, size, rng))

    return PlainFeed(spec_of(sample), tensors(sample), make_batches)


def reader_pipeline(data: ReaderData, mode: Mode, model: keras.Model) -> Pipeline:
    if data.dataset_fn is None:
        return _ColumnPipeline(data.reader, mode, data.columns, model)
    inputs = len(getattr(model, "inputs", None) or [None])
    return UserPipeline(data.reader, mode, data.dataset_fn, model, inputs)


class _ColumnPipeline(Pipeline):
    """Named columns of a table, or features of a dataset's Examples."""

    def __init__(self, reader: Reader, mode: Mode, columns: Columns, model: keras.Model) -> None:
        super().__init__(reader, reader, mode)
        self._columns, self._model = columns, model
        self._selection = Selection(reader, columns.names)
        self._first = columns.of_batch(self._selection.of(first_batch(reader, 1)))

    def _arranged(self, chunk: Chunk) -> Chunk:
        arranged = arrange(conform(chunk, self._first), self._columns, self._model)
        return arranged[0] if self._columns.predicting else arranged

    def _prepared(self, batches: Iterator[Any]) -> Iterator[Chunk]:
        for batch in filter(len, batches):
            yield self._arranged(self._columns.of_batch(self._selection.of(batch)))

    def _dataset(self, chunks: Chunks, size: int, skip: int) -> tf.data.Dataset:
        spec = spec_of(self._arranged(self._first))
        return tf.data.Dataset.from_generator(chunks, output_signature=spec).rebatch(size)

    def _explain(self, problem: str, chunks: Chunks) -> str:
        return f"The columns of the {self.mode} data can't be read: {problem}"
