"""What each worker of `evaluate` runs, and the pass over held-out data that `train` shares."""

from __future__ import annotations

import logging
from collections.abc import Iterator

from dataprep.progress import OnProgress
from readers.wording import counted
from trainer.data.batches import Tensors, features_of
from trainer.data.pipeline import Pipeline
from trainer.data.windows import count_records, share_in_order
from trainer.group import Group
from trainer.mode import Mode
from trainer.options import EvaluateOptions
from trainer.results import EvaluateResult
from trainer.training import exports
from trainer.training.assembly import Assembly
from trainer.training.job import ModelJob
from trainer.training.scoring import Evaluator, check_finite, with_progress, worker_batch_size

log = logging.getLogger("dataprep")


def run_evaluation(
    job: ModelJob[EvaluateOptions], group: Group, progress: OnProgress | None
) -> EvaluateResult:
    """Score this worker's share of the records, and return the result of all the workers."""
    assembly, batch_size = Assembly(job), job.options.batch_size
    assembly.file.compile(assembly.model, training=False)
    pipeline = assembly.pipeline(job.data, Mode.EVALUATION)
    spec, sample = pipeline.sample(worker_batch_size(batch_size, group))
    assembly.load(str(job.options.checkpoint), features_of(sample))
    exports.check_padding(assembly.model, pipeline)
    evaluator = Evaluator(assembly.model, group, spec, sample)
    records, metrics = evaluator.run(
        own_batches(pipeline, group, batch_size, "Evaluating", progress)
    )
    check_finite("The loss", metrics["loss"])
    total = count_records(job.data.create_shards())
    if group.is_chief and records != total:
        log.info("%s gave %s.", counted(total, "record"), counted(records, "example"))
    return EvaluateResult(records=records, metrics=metrics)


def own_batches(
    pipeline: Pipeline, group: Group, batch_size: int, stage: str, progress: OnProgress | None
) -> Iterator[Tensors]:
    """Yield this worker's share of all the batches in order, and report progress as `stage`."""
    tasks = share_in_order(pipeline.reader.create_shards(), group.rank, group.size)
    batches = pipeline.in_order(tasks, worker_batch_size(batch_size, group))
    return with_progress(batches, stage, tasks, group, progress)
