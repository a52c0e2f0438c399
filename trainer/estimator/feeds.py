"""Each kind of data as a feed of one worker's batches."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, cast

import keras
import numpy as np
import pyarrow as pa
import tensorflow as tf

from readers.base import Metadata, Reader, Task
from readers.errors import DataprepError
from readers.examples import decode_batch, infer_schema
from trainer.data.feeds import Feed, PlainFeed, WindowFeed
from trainer.data.pipeline import Batches, Chunks, Pipeline, UserPipeline
from trainer.data.windows import share_of_batch
from trainer.distribute.group import Group
from trainer.estimator import chunks
from trainer.estimator.chunks import Chunk
from trainer.estimator.columns import Columns
from trainer.estimator.creators import creator_feed
from trainer.estimator.models import arrange, spec_of, tensors
from trainer.estimator.plan import CreatorData, Plan, ReaderData, SparkData
from trainer.mode import Mode
from trainer.model.modelfile import blame
from trainer.model.objective import required_parameters

_PROBED_RECORDS = 256


@dataclass(frozen=True)
class _Order:
    """The options that `WindowFeed` reads."""

    batch_size: int
    seed: int
    shuffle: bool
    window_mb: float = chunks.WINDOW_BYTES / 2**20
    records_per_task: int | None = None


def open_feed(plan: Plan, mode: Mode, model: keras.Model, group: Group) -> Feed:
    data = plan.data[mode]
    order = _Order(plan.batch_size, plan.seed, plan.shuffle and mode == Mode.TRAINING)
    if isinstance(data, CreatorData):
        return creator_feed(plan, data, mode, model, group)
    if isinstance(data, ReaderData):
        return WindowFeed(reader_pipeline(data, mode, model), group, cast(Any, order))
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
    data: SparkData, mode: Mode, order: _Order, model: keras.Model, group: Group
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
        ready = (arrange(chunks.conform(one, spool.sample), data.columns, model) for one in parts)
        return map(tensors, chunks.batches(ready, size, rng))

    return PlainFeed(spec_of(sample), tensors(sample), make_batches)


def reader_pipeline(data: ReaderData, mode: Mode, model: keras.Model) -> Pipeline:
    if data.dataset_fn is None:
        return _ColumnPipeline(data.reader, mode, data.columns, model)
    inputs = len(getattr(model, "inputs", None) or [None])
    file = cast(Any, _DatasetFunction(data.dataset_fn))
    return UserPipeline(data.reader, mode, file, fill_nulls=False, inputs=inputs)


@dataclass(frozen=True)
class _DatasetFunction:
    """Stands where `UserPipeline` takes a model file."""

    function: Callable[..., Any]

    def prepare(self, records: tf.data.Dataset, mode: Mode, metadata: Metadata) -> tf.data.Dataset:
        wants_metadata = (
            "metadata" in inspect.signature(self.function).parameters
            or len(required_parameters(self.function)) > 2
        )
        with blame(f"dataset_fn failed in {mode} mode"):
            examples = self.function(records, mode, *([metadata] if wants_metadata else []))
        if not isinstance(examples, tf.data.Dataset):
            raise DataprepError(f"dataset_fn must give a Dataset; it gave {examples!r:.80}.")
        return examples


class _ColumnPipeline(Pipeline):
    """Named columns of a table, or features of a dataset's Examples."""

    def __init__(self, reader: Reader, mode: Mode, columns: Columns, model: keras.Model) -> None:
        super().__init__(reader, reader, mode)
        self._columns, self._model = columns, model
        name, (at, count) = next(one for one in reader.create_shards().items() if one[1][1])
        first = next(iter(reader.read_batches(Task(name, at, at + min(count, _PROBED_RECORDS)))))
        if isinstance(first, pa.RecordBatch):
            columns.check(first.schema.names)
        else:
            schema = reader.metadata.schema or infer_schema(first)
            tops = {name: (*feature.path, name)[0] for name, feature in schema.items()}
            columns.check(dict.fromkeys(tops.values()))
            self._schema = {name: schema[name] for name in schema if tops[name] in columns.names}
        self._first = self._chunk(first[:1])

    def batches(self, chunks: Chunks, size: int, *, skip: int = 0, seed: int = 0) -> Batches:
        def ready() -> Iterator[Chunk]:
            return (self._ready(self._chunk(batch)) for batch in chunks() if len(batch))

        return super().batches(ready, size, skip=skip, seed=seed)

    def _chunk(self, batch: pa.Array | pa.RecordBatch) -> Chunk:
        is_table = isinstance(batch, pa.RecordBatch)
        return self._columns.of_batch(batch if is_table else decode_batch(batch, self._schema))

    def _ready(self, chunk: Chunk) -> Chunk:
        arranged = arrange(chunks.conform(chunk, self._first), self._columns, self._model)
        return arranged[0] if self._columns.predicting else arranged

    def _dataset(self, chunks: Chunks, size: int, skip: int) -> tf.data.Dataset:
        spec = spec_of(self._ready(self._first))
        return tf.data.Dataset.from_generator(chunks, output_signature=spec).rebatch(size)

    def _explain(self, problem: str) -> str:
        return f"The columns of the {self.mode} data can't be read: {problem}"
