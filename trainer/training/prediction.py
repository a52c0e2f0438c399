"""What each worker of `predict` runs."""

from __future__ import annotations

import collections
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from dataprep.progress import OnProgress
from readers.errors import DataprepError
from trainer.data.pipeline import read_tasks
from trainer.data.windows import share_in_order
from trainer.distribute.group import Group
from trainer.mode import Mode
from trainer.model.assembly import Assembly
from trainer.model.card import Card
from trainer.outputs import Destination, KeyColumns, Predicted
from trainer.training.job import Job
from trainer.training.scoring import (
    count_examples,
    predictions,
    with_progress,
    worker_batch_size,
)

log = logging.getLogger("dataprep")


def run_prediction(
    order: tuple[Job, Card, KeyColumns, Destination], group: Group, progress: OnProgress | None
) -> int:
    """Writes this worker's stretch of the records as the part with its rank's number."""
    job, card, keys, destination = order
    with job.model_path() as path:
        assembly = Assembly(path, job.options, job.data, card)
        pipeline = assembly.pipeline(job.data, Mode.PREDICTION)
        size = worker_batch_size(job.options.batch_size, group)
        spec, sample = pipeline.sample(size)
        assembly.load(Path(job.options.checkpoint), sample)
        tasks = share_in_order(job.data.create_shards(), group.rank, group.size)
        waiting = _KeyQueue()

        def chunks() -> Iterator[Any]:
            for batch in read_tasks(job.data, tasks):
                waiting.add(keys.of(batch))
                yield pipeline.parsable(batch)

        batches = with_progress(
            pipeline.batches(chunks, size), "Predicting", tasks, group, progress
        )

        def predicted() -> Iterator[Predicted]:
            for values in predictions(assembly.model, spec, batches):
                yield Predicted(values, waiting.take(count_examples(values)))
            waiting.check_empty()

        rows = destination.write_part(group.rank, predicted(), worker_id=group.rank)
    if rows != (records := sum(task.end - task.start for task in tasks)):
        log.warning("dataset_fn turned %d records into %d examples.", records, rows)
    return rows


class _KeyQueue:
    """The keys of the records that are on their way through `tf.data` and the model."""

    def __init__(self) -> None:
        self._batches: collections.deque[pa.RecordBatch] = collections.deque()
        self._used = False

    def add(self, keys: pa.RecordBatch | None) -> None:
        if keys is not None and len(keys):
            self._used = True
            self._batches.append(keys)

    def take(self, count: int) -> pa.RecordBatch | None:
        if not self._used:
            return None
        parts = []
        while count:
            if not self._batches:
                raise _unaligned()
            first = self._batches.popleft()
            parts.append(first.slice(0, count))
            if len(first) > count:
                self._batches.appendleft(first.slice(count))
            count -= len(parts[-1])
        return pa.concat_batches(parts)

    def check_empty(self) -> None:
        if self._batches:
            raise _unaligned()


def _unaligned() -> DataprepError:
    return DataprepError(
        "The predictions can't be matched with their keys: when predicting, dataset_fn must give "
        'one example for each record. Filter only `if mode != "prediction"`.'
    )
