"""Gives a learner one worker's batches, and knows how far the epoch has come."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from readers.base import Task
from readers.errors import DataprepError
from readers.loading.records import record_bytes, task_length
from readers.tensorflow import Batch
from trainer.data.batches import count_examples
from trainer.data.pipeline import Batches, Pipeline, read_tasks
from trainer.data.windows import (
    MAX_WINDOW_RECORDS,
    Cursor,
    EpochPlan,
    Position,
    choose_layout,
    count_records,
    share_of_batch,
)
from trainer.group import Group
from trainer.options import EpochOptions

_CHUNK_BYTES = 1 << 20


class Feed(ABC):
    """Batches that `spec` describes, one step ahead. `sample` is any batch of that kind.

    `waited` adds up the seconds for which the next batch was not ready.
    """

    waited = 0.0

    def __init__(self, spec: Any, sample: Any) -> None:
        self.spec, self.sample = spec, sample
        self._batches: Iterator[Any] = iter(())
        self._next: Any = None

    def begin(self, epoch: int, position: Any) -> None:
        """Start an epoch, or go on from a value of `position()`."""
        self._batches = iter(self._epoch(epoch, position))
        self._next = self._fetch()

    def peek(self) -> Any:
        """Return the batch that `take` will give, or None at the end of this worker's data."""
        return self._next

    def take(self) -> Any:
        """Return the next batch, and count it as trained on."""
        batch, self._next = self._next, self._fetch()
        return batch

    def position(self) -> Any:
        """Return, as JSON, how far all the workers have come. None if the feed can't resume."""
        return None

    def _fetch(self) -> Any:
        start = time.perf_counter()
        batch = next(self._batches, None)
        self.waited += time.perf_counter() - start
        return batch

    @abstractmethod
    def _epoch(self, epoch: int, position: Any) -> Iterable[Any]: ...


class PlainFeed(Feed):
    """Batches from a function of the epoch. It can't resume inside an epoch."""

    def __init__(self, spec: Any, sample: Any, make_batches: Callable[[int], Iterable[Any]]):
        super().__init__(spec, sample)
        self._make_batches = make_batches

    def _epoch(self, epoch: int, position: Any) -> Iterable[Any]:
        return (batch for batch in self._make_batches(epoch) if count_examples(batch))


class WindowFeed(Feed):
    """A reader's records in the epoch's order, passed through a pipeline stripe by stripe."""

    def __init__(self, pipeline: Pipeline, group: Group, options: EpochOptions) -> None:
        if options.batch_size < group.size:
            raise DataprepError(
                f"--batch-size is the global batch, and {options.batch_size} examples can't be "
                f"shared by {group.size} workers. Raise it."
            )
        self._batch_size = share_of_batch(options.batch_size, group.rank, group.size)
        super().__init__(*pipeline.sample(self._batch_size))
        self._pipeline, self._group = pipeline, group
        self._shards = pipeline.reader.create_shards()
        self.records = count_records(self._shards)
        capacity = int(options.window_mb * 2**20 / record_bytes(pipeline.reader))
        capacity = group.gather(min(max(capacity, options.batch_size), MAX_WINDOW_RECORDS))[0]
        self._layout = choose_layout(
            self.records,
            capacity=capacity,
            task_records=task_length(
                pipeline.source, self.records, capacity, options.records_per_task
            ),
            workers=group.size,
            batch_size=options.batch_size,
            seed=options.seed,
            shuffle=options.shuffle,
        )
        self._start = Position(self._layout)
        self._stripe_count = 0
        self._cursor: Cursor | None = None
        self._all_records: _ArrowWindow | None = None

    def position(self) -> dict[str, Any]:
        return self._start.advanced(self._stripe_count, self._group.gather(self._cursor)).to_json()

    def _epoch(self, epoch: int, position: Any) -> Iterator[Any]:
        self._start = Position.from_json(position) if position else Position(self._layout)
        plan = EpochPlan(self._shards, self._start.layout, epoch)
        self._stripe_count = plan.stripe_count
        lane = self._start.lane(plan.stripe_count, self._group.rank, self._group.size)
        opened = ((cursor, self._open(plan, *cursor)) for cursor in lane)
        current = next(opened, None)
        while current is not None:
            (stripe, taken), batches = current
            current = next(opened, None)  # It starts reading now, in TensorFlow's threads.
            for batch in batches:
                self._cursor = stripe, taken
                yield batch
                taken += count_examples(batch)
        self._cursor = None

    def _open(self, plan: EpochPlan, stripe: int, taken: int) -> Batches:
        def chunks() -> Iterator[Batch]:
            tasks, places = plan.stripe(stripe)
            yield from self._read(tasks).chunks(places)

        return self._pipeline.batches(chunks, self._batch_size, skip=taken, seed=plan.seed(stripe))

    def _read(self, tasks: list[Task]) -> _ArrowWindow:
        if sum(task.end - task.start for task in tasks) < self.records:
            return _ArrowWindow(read_tasks(self._pipeline.reader, tasks))
        if self._all_records is None:
            self._all_records = _ArrowWindow(read_tasks(self._pipeline.reader, tasks))
        return self._all_records


class _ArrowWindow:
    """Records in memory, as one Arrow array of bytes or one batch of rows."""

    def __init__(self, batches: Iterable[Batch]) -> None:
        parts = list(batches)
        if isinstance(parts[0], pa.RecordBatch):
            self._records = pa.concat_batches(parts)
        else:
            self._records = pa.concat_arrays(parts)

    def chunks(self, order: np.ndarray) -> Iterator[Batch]:
        """Yield the records at the places in `order`, about a megabyte at a time."""
        size = max(_CHUNK_BYTES * len(self._records) // max(self._records.nbytes, 1), 1)
        for start in range(0, len(order), size):
            yield self._records.take(order[start : start + size])
