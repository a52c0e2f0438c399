"""Turns each of the Estimator's kinds of data into one of the trainer's feeds."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

import keras
import numpy as np
import pyarrow as pa
import tensorflow as tf

from readers.base import Reader
from trainer.data import classweights
from trainer.data.batches import Spec, Tensors
from trainer.data.feeds import Feed, PlainFeed, WindowFeed
from trainer.data.pipeline import Chunks, Pipeline, UserPipeline
from trainer.data.sources import Selection, first_batch
from trainer.data.windows import count_records, share_of_batch
from trainer.estimator import spool
from trainer.estimator.call import CreatorData, EstimatorCall, ReaderData
from trainer.estimator.chunks import Chunk, conform, rows_within
from trainer.estimator.columns import ColumnChoice
from trainer.estimator.creators import CreatorFeed, creator_feed
from trainer.estimator.models import arrange, spec_of, tensors
from trainer.group import Group
from trainer.mode import Mode
from trainer.options import EpochOptions


def open_feed(call: EstimatorCall, mode: Mode, model: keras.Model, group: Group) -> Feed:
    """Return the feed of this worker's batches of the call's data for `mode`."""
    data, shuffle = call.data[mode], call.shuffle and mode == Mode.TRAINING
    if isinstance(data, CreatorData):
        return creator_feed(call, data, mode, model, group)
    if isinstance(data, ReaderData):
        order = EpochOptions(batch_size=call.batch_size, seed=call.maker.seed, shuffle=shuffle)
        return WindowFeed(_weighted(reader_pipeline(data, mode, model), call), group, order)
    reader, first = spool.open_spool(mode)
    to_chunk = functools.partial(spool.to_chunk, first)
    pipeline = _weighted(_ChunkPipeline(reader, mode, to_chunk, first, data.columns, model), call)
    order = EpochOptions(
        batch_size=share_of_batch(call.batch_size, group.rank, group.size),
        seed=call.maker.seed + group.rank,
        shuffle=shuffle,
        records_per_task=rows_within(first, spool.PIECE_BYTES),
    )
    if not count_records(reader.create_shards()):
        return PlainFeed(*pipeline.sample(order.batch_size), lambda epoch: ())
    return WindowFeed(pipeline, Group(), order)  # No other worker has any of these rows.


def _weighted(pipeline: Pipeline, call: EstimatorCall) -> Pipeline:
    if call.class_weight and pipeline.mode == Mode.TRAINING:
        classweights.check_labels(pipeline.sample(call.batch_size)[1])
        pipeline.map_batches = classweights.weigher(call.class_weight)
    return pipeline


def expected_steps(call: EstimatorCall, feed: Feed, group: Group) -> int | None:
    """Return the steps in an epoch of the feed from `open_feed`, or None if they can't be told."""
    if isinstance(feed, CreatorFeed):
        in_a_pass = feed.steps
    else:
        records = feed.records if isinstance(feed, WindowFeed) else 0
        if not isinstance(call.data[Mode.TRAINING], ReaderData):  # Each worker has its own rows.
            (records,) = group.sum([records])
        in_a_pass = -(-records // call.batch_size)
    return min(filter(None, (in_a_pass, call.steps[Mode.TRAINING])), default=None)


def take_batches(feed: Feed, steps: int | None) -> Iterator[Tensors]:
    """Yield the next `steps` batches of a feed's epoch, or with None all that are left."""
    taken = 0
    while taken != steps and feed.peek() is not None:
        taken += 1
        yield feed.take()


def one_pass(feed: Feed, steps: int | None) -> Iterator[Tensors]:
    feed.begin(0, None)
    return take_batches(feed, steps)


def in_epochs_of(steps: int, feed: Feed, group: Group) -> Feed:
    """Cut a feed into epochs of `steps` batches. An epoch ends early if the data does."""

    def make_batches(epoch: int) -> Iterator[Tensors]:
        # A worker that began again alone would train on its records more often than the others.
        if group.sum([int(feed.peek() is not None)]) == [0]:
            feed.begin(epoch, None)
        return take_batches(feed, steps)

    return PlainFeed(feed.spec, feed.sample, make_batches)


def reader_pipeline(data: ReaderData, mode: Mode, model: keras.Model) -> Pipeline:
    """Return the pipeline that applies the call's `dataset_fn`, or else picks its columns."""
    if data.dataset_fn is not None:
        inputs = len(getattr(model, "inputs", None) or [None])
        return UserPipeline(data.reader, mode, data.dataset_fn, model, inputs)
    selection = Selection(data.reader, data.columns.names)

    def to_chunk(batch: pa.Array | pa.RecordBatch) -> Chunk:
        return data.columns.of_batch(selection.of(batch))

    first = to_chunk(first_batch(data.reader, 1))
    return _ChunkPipeline(data.reader, mode, to_chunk, first, data.columns, model)


class _ChunkPipeline(Pipeline):
    """Batches from NumPy arrays: `to_chunk` converts a reader's batch, and `first` is one row."""

    def __init__(
        self,
        reader: Reader,
        mode: Mode,
        to_chunk: Callable[[pa.RecordBatch], Chunk],
        first: Chunk,
        columns: ColumnChoice,
        model: keras.Model,
    ) -> None:
        super().__init__(reader, mode)
        self._to_chunk, self._first, self._columns, self._model = to_chunk, first, columns, model

    def sample(self, size: int) -> tuple[Spec, Tensors]:
        first = self._arranged(self._first)
        if self.map_batches:
            first = tf.nest.map_structure(np.asarray, self.map_batches(*tensors(first)))
        return spec_of(first), tensors(first)

    def _arranged(self, chunk: Chunk) -> Chunk:
        arranged = arrange(conform(chunk, self._first), self._columns, self._model)
        return arranged[0] if self._columns.predicting else arranged

    def _prepared(self, batches: Iterator[pa.RecordBatch]) -> Iterator[Chunk]:
        return (self._arranged(self._to_chunk(batch)) for batch in batches if len(batch))

    def _dataset(self, chunks: Chunks, size: int, skip: int) -> tf.data.Dataset:
        spec = spec_of(self._arranged(self._first))
        return tf.data.Dataset.from_generator(chunks, output_signature=spec).rebatch(size)

    def _explain(self, problem: str, chunks: Chunks) -> str:
        return f"The columns of the {self.mode} data can't be read: {problem}"
