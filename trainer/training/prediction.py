"""What each worker of `predict` runs."""

from __future__ import annotations

import collections
import logging
from collections.abc import Iterator

import keras
import pyarrow as pa

from dataprep.progress import OnProgress
from readers.errors import DataprepError
from readers.tensorflow import Batch
from readers.wording import counted
from trainer.data.batches import count_examples
from trainer.data.pipeline import read_tasks
from trainer.data.sources import Selection
from trainer.data.windows import share_in_order
from trainer.group import Group
from trainer.mode import Mode
from trainer.model.predictor import Predictor
from trainer.options import PredictOptions
from trainer.outputs import Destination, Predicted
from trainer.outputs.columns import class_names_of
from trainer.training import exports
from trainer.training.assembly import Assembly
from trainer.training.job import ModelJob
from trainer.training.scoring import with_progress, worker_batch_size

log = logging.getLogger("dataprep")


def run_prediction(
    order: tuple[ModelJob[PredictOptions], Selection | None, Destination],
    group: Group,
    progress: OnProgress | None,
) -> int:
    """Write the predictions for this worker's share of the records, and return their number."""
    job, keys, destination = order
    assembly = Assembly(job)
    pipeline = assembly.pipeline(job.data, Mode.PREDICTION)
    size = worker_batch_size(job.options.batch_size, group)
    spec, sample = pipeline.sample(size)
    assembly.load(str(job.options.checkpoint), sample)
    exports.check_padding(assembly.model, pipeline)
    tasks = share_in_order(job.data.create_shards(), group.rank, group.size)
    waiting = _KeyQueue()
    names, is_sigmoid = job.options.class_names, _ends_in_sigmoid(assembly.model)

    def chunks() -> Iterator[Batch]:
        for batch in filter(len, read_tasks(job.data, tasks)):
            if keys:
                waiting.append(keys.of(batch))
            yield pipeline.parsable(batch)

    def predicted() -> Iterator[Predicted]:
        batches = with_progress(
            pipeline.batches(chunks, size), "Predicting", tasks, group, progress
        )
        for outputs in Predictor(assembly.model).run(spec, batches):
            found = waiting.take(count_examples(outputs)) if keys else None
            named = class_names_of(names, is_sigmoid, outputs) if isinstance(names, list) else None
            yield Predicted(outputs, found, named)
        if waiting:
            raise _unaligned()

    rows = destination.write_part(group.rank, predicted(), worker_id=group.rank)
    records = sum(task.end - task.start for task in tasks)
    made = f"dataset_fn made {counted(rows, 'example')} of {counted(records, 'record')}"
    if rows < records:
        raise DataprepError(
            f'{made}, so some would get no prediction. Filter only `if mode != "prediction"`.'
        )
    if rows > records:
        log.info("%s.", made)
    return rows


def _ends_in_sigmoid(model: keras.Model) -> bool:
    return any(
        getattr(last, "activation", None) is keras.activations.sigmoid for last in model.layers[-1:]
    )


class _KeyQueue(collections.deque[pa.RecordBatch]):
    """The keys of the records that are on their way through `tf.data` and the model."""

    def take(self, count: int) -> pa.RecordBatch:
        parts = []
        while count:
            if not self:
                raise _unaligned()
            first = self.popleft()
            parts.append(first.slice(0, count))
            if len(first) > count:
                self.appendleft(first.slice(count))
            count -= len(parts[-1])
        return pa.concat_batches(parts)


def _unaligned() -> DataprepError:
    return DataprepError(
        "The predictions can't be matched with their keys: when predicting, dataset_fn must give "
        'one example for each record. Filter only `if mode != "prediction"`.'
    )
