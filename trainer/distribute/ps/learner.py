"""The chief's steps and evaluations, for `trainer.training.loop`."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeAlias

import keras
import numpy as np
import tensorflow as tf

from readers.errors import DataprepError
from trainer.data.batches import Spec, Tensors, count_examples
from trainer.data.feeds import Feed
from trainer.distribute import xla
from trainer.distribute.allreduce import check_distributable
from trainer.distribute.ps.dispatch import Dispatcher
from trainer.distribute.ps.gradients import Gradients, Scoring
from trainer.distribute.ps.pacing import Pacer, microbatches_per_batch
from trainer.distribute.ps.updates import Parking, Updates
from trainer.group import Group
from trainer.layers.rows import RowTrainer
from trainer.layers.table import count_tasks
from trainer.model import variables
from trainer.model.modelfile import overrides
from trainer.options import TrainOptions
from trainer.private.keras import applied_gradients
from trainer.training.scoring import Evaluator, MetricTally, Scorer, Scores
from trainer.usercode import blame

Coordinator: TypeAlias = tf.distribute.coordinator.ClusterCoordinator
log = logging.getLogger("dataprep")


class ServerLearner:
    """Trains a compiled model whose variables are on the servers."""

    def __init__(
        self,
        coordinator: Coordinator,
        options: TrainOptions,
        model: keras.Model,
        group: Group,
        feed: Feed,
    ) -> None:
        _check(model, feed.spec, options)
        self.model, self.feed, self._options = model, feed, options
        variables.build(model, feed.sample)
        self._rows = RowTrainer(model, model.optimizer)
        self._tally = MetricTally(model, group)
        self._counts = _no_counts(self._tally)
        self._parking = Parking(model, self._rows)
        self._updates = Updates(model, self._rows, self._parking)
        work = Gradients(
            model, self._rows, self._tally.variables, self._parking, options.get_model_steps
        )
        workers = count_tasks("worker")
        microbatches = microbatches_per_batch(options, workers)
        with blame("The model can't be traced by tf.function"):
            dispatcher = Dispatcher(
                coordinator,
                work,
                feed.spec,
                microbatches=microbatches,
                timeout=options.worker_timeout,
            )
        self._pacer = Pacer(dispatcher, feed, options, workers, self._updates.drop)
        self._count_at_step_zero = int(applied_gradients(model.optimizer))
        self._ages: list[int] = [0, 0]  # The sum of the gradients' ages, and their number.

    def begin_epoch(self, epoch: int, position: dict[str, Any] | None) -> None:
        self._tally.restore(position["metrics"] if position else [])
        self._counts = np.concatenate([np.ravel(one) for one in self._tally.to_json()], dtype=float)
        self.feed.begin(epoch, position["data"] if position else None)
        self._parking.clear()

    def has_step(self) -> bool:
        return not self._pacer.idle or self.feed.peek() is not None

    def step(self) -> int:
        version = self._pacer.version
        with blame("A training step failed"):
            reports = self._pacer.gather()
            ages = [version - report.version for report in reports]
            staleness = max(*ages, 1) if self._options.lr_staleness_modulation else 1
            self._updates.apply(reports, 1 / staleness)
        for report in reports:
            self._counts += report.counts
        self._ages = [self._ages[0] + sum(ages), self._ages[1] + len(ages)]
        if not self.has_step():
            self._report_staleness()
        return sum(report.microbatch.examples for report in reports)

    def results(self) -> dict[str, Any]:
        _set_counts(self._tally, self._counts)
        return self._tally.results()

    def position(self) -> dict[str, Any]:
        if not self._pacer.idle:
            raise RuntimeError("A checkpoint was asked for while batches were with the workers.")
        _set_counts(self._tally, self._counts)
        return {"data": self.feed.position(), "metrics": self._tally.to_json()}

    def save(self, folder: Path) -> None:
        variables.save_state(self.model, folder)
        self._rows.save(folder)

    def restore(self, folder: Path) -> None:
        variables.restore_state(self.model, folder)
        self._rows.restore(folder)
        self._pacer.version = (
            int(applied_gradients(self.model.optimizer)) - self._count_at_step_zero
        )

    def _report_staleness(self) -> None:
        total, count = self._ages
        if total or self._pacer.recomputed:
            log.info(
                "Gradients were %.2f updates old on average, and %d were recomputed.",
                total / count,
                self._pacer.recomputed,
            )
        self._ages, self._pacer.recomputed = [0, 0], 0


class _WorkerEvaluator:
    def __init__(
        self, coordinator: Coordinator, timeout: float, model: keras.Model, group: Group, spec: Spec
    ) -> None:
        self._tally = MetricTally(model, group)
        work = Scoring(model, self._tally.variables)
        with blame("The model can't be traced by tf.function"):
            self._dispatcher = Dispatcher(coordinator, work, spec, microbatches=1, timeout=timeout)
        self._ahead = 2 * count_tasks("worker")

    def run(self, batches: Iterable[Tensors]) -> Scores:
        dispatcher, records, counts = self._dispatcher, 0, _no_counts(self._tally)

        def collect(leaving: int) -> None:
            with blame("Evaluation failed"):
                while len(dispatcher) > leaving:
                    np.add(counts, dispatcher.receive().counts, out=counts)

        for number, batch in enumerate(batches):
            collect(self._ahead - 1)
            dispatcher.send(dispatcher.cut(batch, number)[0], 0)
            records += count_examples(batch)
        collect(0)
        with self._tally.apart():
            _set_counts(self._tally, counts)
            return Scores(records, self._tally.results())


def make_evaluator(
    coordinator: Coordinator,
    options: TrainOptions,
    model: keras.Model,
    group: Group,
    spec: Spec,
    sample: Tensors,
) -> Scorer:
    if overrides(model, "test_step"):
        # Its logs may be anything at all, so it runs on the chief.
        return Evaluator(model, group, spec, sample)
    return _WorkerEvaluator(coordinator, options.worker_timeout, model, group, spec)


def _check(model: keras.Model, spec: Spec, options: TrainOptions) -> None:
    check_distributable(model, spec)
    if options.jit_compile:
        raise xla.refusal("its variables are on the parameter servers")
    if isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer):
        raise DataprepError(
            "Parameter servers can't follow the changing loss scale of mixed_float16. "
            "Use mixed_bfloat16, or a fixed loss_scale_factor with auto_scale_loss=False."
        )
    if model.run_eagerly:
        raise DataprepError(
            "Workers of --strategy ps run the model as a graph. Leave out run_eagerly=True."
        )


def _no_counts(tally: MetricTally) -> np.ndarray:
    return np.zeros(sum(math.prod(variable.shape) for variable in tally.variables))


def _set_counts(tally: MetricTally, counts: np.ndarray) -> None:
    start = 0
    for variable in tally.variables:
        stop = start + math.prod(variable.shape)
        variable.assign(counts[start:stop].reshape(variable.shape))
        start = stop
