"""The training loop: epochs, callbacks, evaluation and checkpoints, for any way of stepping."""

from __future__ import annotations

import functools
import logging
import time
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import keras
import numpy as np

from dataprep.progress import OnProgress, Progress
from readers.errors import DataprepError
from readers.wording import counted
from trainer.data.feeds import Feed
from trainer.group import Group
from trainer.layers.rows import RowTrainer
from trainer.options import ScheduleOptions
from trainer.results import Metrics
from trainer.store.checkpoints import Checkpoint, CheckpointStore
from trainer.store.transfer import local_copy
from trainer.training.history import TrainState, describe
from trainer.training.identity import adopt_edited_rate
from trainer.training.listeners import Listeners
from trainer.training.scoring import Scores, check_finite, plain

EpochPosition = dict[str, Any]  # JSON: the feed's position under "data", and "metrics".

_SECONDS_BETWEEN_UPDATES = 0.2
_STEPS_BETWEEN_LOSS_CHECKS = 100
log = logging.getLogger("dataprep")


class Learner(Protocol):
    """Takes the steps. Every worker calls each method, except `save`, which the chief calls."""

    model: keras.Model
    feed: Feed

    def begin_epoch(self, epoch: int, position: EpochPosition | None) -> None:
        """Start an epoch, or go on inside it from a result of `position()`."""

    def has_step(self) -> bool:
        """Return True if any worker has data left in this epoch."""

    def step(self) -> int:
        """Make one update, and return the number of examples in it."""

    def results(self) -> Metrics:
        """Return the metrics of the epoch so far."""

    def position(self) -> EpochPosition:
        """Return the position in the epoch and the running metrics, as JSON."""

    def save(self, folder: Path) -> None: ...

    def restore(self, folder: Path) -> None: ...


@dataclass(kw_only=True)
class TrainingLoop:
    """Trains until `epochs` epochs are finished, or a callback stops the training.

    A loss or a weight that stops being finite raises an error, and never reaches a checkpoint.

    Attributes:
        evaluate: Scores the model on held-out data.
        evaluated_epochs: The epochs, counted from 1, that end with an evaluation. None is all.
        schedule: When to save and evaluate inside an epoch. The end of an epoch does both anyway.
        store: Where checkpoints go. Without one, there are none.
        identity: What is being trained, which each checkpoint records.
        on_scores: Called after each new entry in the history or the evaluations.
        epoch_records, epoch_steps: The expected size of an epoch, for progress and callbacks.
    """

    learner: Learner
    group: Group
    epochs: int
    callbacks: Sequence[keras.callbacks.Callback] = ()
    evaluate: Callable[[], Scores] | None = None
    evaluated_epochs: Container[int] | None = None
    schedule: ScheduleOptions = field(default_factory=ScheduleOptions)
    store: CheckpointStore | None = None
    identity: dict[str, Any] | None = None
    on_scores: Callable[[TrainState], None] | None = None
    progress: OnProgress | None = None
    epoch_records: int | None = None
    epoch_steps: int | None = None

    def __post_init__(self) -> None:
        model = self.learner.model
        RowTrainer(model, model.optimizer).check_callbacks(self.callbacks)
        self._listeners = Listeners(
            self.callbacks, model, self.group, epochs=self.epochs, steps=self.epoch_steps
        )
        # A weight that starts out infinite, such as a mask or a running minimum, may stay so.
        self._finite_weights = list(filter(_is_finite, model.weights))
        self._evaluation_time: float | None = None
        self._progress_time = self._training_seconds = 0.0
        self._last_checkpoint: str | None = None

    def run(
        self, resume: Checkpoint | None = None, *, initial_epoch: int = 0, initial_step: int = 0
    ) -> TrainState:
        """Train from the checkpoint `resume`, or from the given counts, and return the state."""
        model, self.state = self.learner.model, TrainState(epoch=initial_epoch, step=initial_step)
        model.stop_training = False
        position = None
        if resume is None:
            self._listeners.call("on_train_begin")
        else:
            position = self._resume(resume)
        if self.evaluate and self.schedule.evaluation_throttle_secs:
            self._evaluation_time = time.monotonic() + self.schedule.evaluation_start_delay_secs
        while self.state.epoch < self.epochs and not self.state.stopped:
            self._begin_epoch(position)
            while self.learner.has_step() and not self.state.stopped:
                self._step()
            self._end_epoch()
            position = None
        model.optimizer.finalize_variable_values(model.trainable_weights)  # Puts in the EMA.
        history = self.state.history
        self._listeners.call("on_train_end", dict(history[-1]["metrics"]) if history else {})
        return self.state

    def _resume(self, checkpoint: Checkpoint) -> EpochPosition | None:
        """Restore a checkpoint, and return its position inside an epoch, if it has one."""
        self.state = TrainState(**checkpoint.state["progress"])
        with local_copy(checkpoint.path) as folder:
            self.learner.restore(folder)
            adopt_edited_rate(self.learner.model, checkpoint.state["identity"], self.identity)
            self._check_weights()
            self._listeners.prepare_to_resume()
            self._listeners.call("on_train_begin")
            self._listeners.restore(checkpoint.state["callbacks"], folder)
        self._last_checkpoint = checkpoint.path
        return checkpoint.state["position"]

    def _begin_epoch(self, position: EpochPosition | None) -> None:
        optimizer = self.learner.model.optimizer
        rate = float(optimizer.learning_rate)
        self._listeners.call("on_epoch_begin", self.state.epoch)
        # A scheduler has already changed the rate for an epoch that is resumed.
        if position is not None and float(optimizer.learning_rate) != rate:
            optimizer.learning_rate = rate
        start, self.learner.feed.waited = time.perf_counter(), 0.0
        self.learner.begin_epoch(self.state.epoch, position)
        self._training_seconds = time.perf_counter() - start
        if position is None and not self.learner.has_step():
            raise DataprepError(f"Epoch {self.state.epoch + 1} has no examples. Check the data.")

    def _step(self) -> None:
        state, schedule, watched = self.state, self.schedule, self._listeners.watch_batches
        if watched:
            self._listeners.call("on_train_batch_begin", state.epoch_step)
        start = time.perf_counter()
        records = self.learner.step()
        self._training_seconds += time.perf_counter() - start
        if watched:
            self._listeners.call("on_train_batch_end", state.epoch_step, self.learner.results())
        state.step += 1
        state.epoch_step += 1
        state.records += records
        state.epoch_records += records
        now = time.monotonic()
        if self.progress and now >= self._progress_time:
            self._progress_time = now + _SECONDS_BETWEEN_UPDATES
            self._report(self.epoch_records)
        timed = False
        if watched or self._evaluation_time is not None:
            # Clocks and callbacks may differ between workers, and all must act alike.
            is_time = self._evaluation_time is not None and now >= self._evaluation_time
            wishes = [int(self.learner.model.stop_training), int(is_time)]
            state.stopped, timed = (votes > 0 for votes in self.group.sum(wishes))
        if state.stopped or not self.learner.has_step():
            return  # The end of the epoch evaluates and saves.
        saves = _is_due(state.step, schedule.checkpoint_steps)
        if saves or _is_due(state.step, _STEPS_BETWEEN_LOSS_CHECKS):
            self._check_loss(self.learner.results())
        if self.evaluate and (timed or _is_due(state.step, schedule.evaluation_steps)):
            scores = self._evaluate()
            state.evaluations.append({"step": state.step, "metrics": scores})
            self._announce(f"Step {state.step}", scores)
        if saves:
            self._check_weights()
            self._checkpoint(self.learner.position())

    def _end_epoch(self) -> None:
        state = self.state
        self._report(state.epoch_records)
        metrics = self.learner.results()
        self._check_loss(metrics)
        self._check_weights()
        chosen = self.evaluated_epochs
        if self.evaluate and (chosen is None or state.epoch + 1 in chosen):
            metrics |= self._evaluate()
        logs = dict(metrics)
        self._listeners.call("on_epoch_end", state.epoch, logs)
        state.stopped |= self.group.sum([int(self.learner.model.stop_training)])[0] > 0
        state.epoch += 1
        counts = {"epoch": state.epoch, "step": state.step, "records": state.epoch_records}
        state.history.append({**counts, "metrics": plain(logs)})
        # One worker that waits for its data holds up all the others.
        waiting = max(self.group.gather(self.learner.feed.waited / self._training_seconds))
        seconds = round(self._training_seconds, 3)
        state.timing.append(
            {"epoch": state.epoch, "seconds": seconds, "data_wait": round(waiting, 4)}
        )
        state.epoch_step = state.epoch_records = 0
        self._checkpoint(None)
        trained = counted(counts["records"], "example")
        if self.epoch_records not in (None, counts["records"]):
            trained += f" from {counted(self.epoch_records or 0, 'record')}"
        trained += f", {waiting:.0%} of the time waiting for data"
        self._announce(
            f"Epoch {state.epoch} of {self.epochs}, {trained}",
            metrics,
        )

    def _report(self, total: int | None) -> None:
        if self.progress and self.group.is_chief:
            stage = f"Epoch {self.state.epoch + 1} of {self.epochs}"
            self.progress(Progress(stage, self.state.epoch_records, total))

    def _check_loss(self, metrics: Metrics) -> None:
        """Refuse a loss that isn't finite. It is the epoch's mean, so any bad batch shows in it."""
        if not np.isfinite(metrics.get("loss", 0)).all():
            raise self._diverged(f"the loss is {metrics['loss']}")

    def _check_weights(self) -> None:
        broken = next((one.path for one in self._finite_weights if not _is_finite(one)), None)
        if broken := next(filter(None, self.group.gather(broken)), None):
            raise self._diverged(f"{broken} holds NaN or infinity")

    def _diverged(self, sign: str) -> DataprepError:
        advice = "Look for NaN or infinity in the data, lower the learning rate, or set clipnorm."
        if last := self._last_checkpoint:
            advice += f" The same command resumes from the last good checkpoint, {last}."
        return DataprepError(f"Training diverged by step {self.state.step:,}: {sign}. {advice}")

    def _evaluate(self) -> Metrics:
        assert self.evaluate is not None
        self._listeners.call("on_test_begin")
        metrics = self.evaluate().metrics
        check_finite(f"val_loss at step {self.state.step:,}", metrics.get("loss", 0))
        self._listeners.call("on_test_end", dict(metrics))
        if self._evaluation_time is not None:
            later = time.monotonic() + self.schedule.evaluation_throttle_secs
            self._evaluation_time = max(self._evaluation_time, later)
        return {f"val_{name}": value for name, value in metrics.items()}

    def _announce(self, moment: str, metrics: Metrics) -> None:
        if self.group.is_chief:
            log.info("%s: %s", moment, describe(metrics))
        if self.on_scores:
            self.on_scores(self.state)

    def _checkpoint(self, position: EpochPosition | None) -> None:
        if (store := self.store) is None:
            return

        def write(folder: Path) -> None:
            self.learner.save(folder)
            self._listeners.save(folder)

        state = {
            "identity": self.identity,
            "progress": vars(self.state),
            "position": position,
            "callbacks": self._listeners.to_json(),
        }
        save = functools.partial(store.save, self.state.step, state, write)
        self._last_checkpoint = self.group.from_chief(save)


def _is_finite(weight: keras.Variable) -> bool:
    return "float" not in weight.dtype or bool(np.isfinite(weight.numpy()).all())


def _is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
