"""The training loop: epochs, callbacks, evaluation and checkpoints, for any way of stepping."""

from __future__ import annotations

import functools
import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import keras
import numpy as np

from dataprep.progress import OnProgress, Progress
from readers.errors import DataprepError
from readers.wording import counted
from trainer.group import Group
from trainer.layers.rows import RowTrainer
from trainer.store.checkpoints import Checkpoint, CheckpointStore
from trainer.store.transfer import local_copy
from trainer.training.history import TrainState, describe
from trainer.training.listeners import Listeners
from trainer.training.scoring import Scores, plain
from trainer.usercode import blame

_SECONDS_BETWEEN_UPDATES = 0.2
_STEPS_BETWEEN_LOSS_CHECKS = 100
log = logging.getLogger("dataprep")


class Learner(Protocol):
    """Takes the steps. Every worker calls each method, except `save`, which the chief calls."""

    model: keras.Model

    def begin_epoch(self, epoch: int, position: Any) -> None:
        """Starts an epoch, or goes on from a value of `position()`."""

    def has_step(self) -> bool:
        """Whether any worker has data left in this epoch."""

    def step(self) -> int:
        """Makes one update, and gives the number of examples in it."""

    def batch_logs(self) -> dict[str, Any]:
        """What callbacks see after a step."""

    def results(self) -> dict[str, Any]:
        """The metrics of the epoch so far."""

    def position(self) -> Any:
        """The position in the epoch and the running metrics, as JSON."""

    def save(self, folder: Path) -> None: ...

    def restore(self, folder: Path) -> None: ...


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """When to save and evaluate inside an epoch; 0 is never. Each epoch's end does both anyway."""

    checkpoint_steps: int = 0
    evaluation_steps: int = 0
    evaluation_start_delay_secs: float = 0
    evaluation_throttle_secs: float = 0


def fit(
    learner: Learner,
    group: Group,
    *,
    epochs: int,
    initial_epoch: int = 0,
    callbacks: Sequence[keras.callbacks.Callback] = (),
    evaluate: Callable[[], Scores] | None = None,
    schedule: Schedule | None = None,
    store: CheckpointStore | None = None,
    resume: Checkpoint | None = None,
    identity: Any = None,
    on_scores: Callable[[TrainState], None] | None = None,
    progress: OnProgress | None = None,
    epoch_records: int | None = None,
    epoch_steps: int | None = None,
) -> TrainState:
    """Trains until `epochs` epochs are finished, or a callback stops it.

    A loss or a weight that stops being finite raises, and never reaches a checkpoint.

    identity: stored in each checkpoint, to say what is being trained.
    on_scores: called on the chief after each new entry in the history or the evaluations.
    epoch_records, epoch_steps: the expected size of an epoch, for progress and callbacks.
    """
    RowTrainer(learner.model, learner.model.optimizer).check_callbacks(callbacks)
    with blame("A callback failed"):
        listeners = Listeners(callbacks, learner.model, group, epochs=epochs, steps=epoch_steps)
    run = _Run(
        learner,
        group,
        listeners,
        evaluate,
        schedule or Schedule(),
        store,
        identity,
        on_scores if group.is_chief else None,
        progress if group.is_chief else None,
        epochs,
        epoch_records,
        TrainState(epoch=initial_epoch),
    )
    run.train(resume)
    return run.state


@dataclass
class _Run:
    learner: Learner
    group: Group
    listeners: Listeners
    evaluate: Callable[[], Scores] | None
    schedule: Schedule
    store: CheckpointStore | None
    identity: Any
    on_scores: Callable[[TrainState], None] | None
    progress: OnProgress | None
    epochs: int
    epoch_records: int | None
    state: TrainState
    evaluation_time: float = math.inf
    progress_time: float = 0
    last_checkpoint: str | None = None
    finite_weights: list[keras.Variable] = field(default_factory=list)

    def train(self, resume: Checkpoint | None) -> None:
        model = self.learner.model
        model.stop_training = False
        # A weight that starts out infinite, such as a mask or a running minimum, may stay so.
        self.finite_weights = list(filter(_is_finite, model.weights))
        position = None
        if resume is None:
            self._call("on_train_begin")
        else:
            position = self._resume(resume)
        if self.evaluate and self.schedule.evaluation_throttle_secs:
            self.evaluation_time = time.monotonic() + self.schedule.evaluation_start_delay_secs
        while self.state.epoch < self.epochs and not self.state.stopped:
            self._begin_epoch(position)
            while self.learner.has_step() and not self.state.stopped:
                self._step()
            self._end_epoch()
            position = None
        model.optimizer.finalize_variable_values(model.trainable_weights)  # Puts in the EMA.
        history = self.state.history
        self._call("on_train_end", dict(history[-1]["metrics"]) if history else {})

    def _resume(self, checkpoint: Checkpoint) -> Any:
        """Gives the position in the epoch that was under way, if one was."""
        self.state = TrainState(**checkpoint.state["progress"])
        with local_copy(checkpoint.path) as folder:
            self.learner.restore(folder)
            self._check_weights()
            self.listeners.prepare_to_resume()
            self._call("on_train_begin")
            self.listeners.restore(checkpoint.state["callbacks"], folder)
        self.last_checkpoint = checkpoint.path
        return checkpoint.state["position"]

    def _begin_epoch(self, position: Any) -> None:
        optimizer = self.learner.model.optimizer
        rate = float(optimizer.learning_rate)
        self._call("on_epoch_begin", self.state.epoch)
        # A scheduler has already changed the rate for an epoch that is resumed.
        if position is not None and float(optimizer.learning_rate) != rate:
            optimizer.learning_rate = rate
        self.learner.begin_epoch(self.state.epoch, position)
        if position is None and not self.learner.has_step():
            raise DataprepError(f"Epoch {self.state.epoch + 1} has no examples. Check the data.")

    def _step(self) -> None:
        state, schedule, watched = self.state, self.schedule, self.listeners.watch_batches
        if watched:
            self._call("on_train_batch_begin", state.epoch_step)
        records = self.learner.step()
        if watched:
            self._call("on_train_batch_end", state.epoch_step, self.learner.batch_logs())
        state.step += 1
        state.epoch_step += 1
        state.records += records
        state.epoch_records += records
        now = time.monotonic()
        if self.progress and now >= self.progress_time:
            self.progress_time = now + _SECONDS_BETWEEN_UPDATES
            self._report(self.epoch_records)
        timed = False
        if watched or self.evaluation_time < math.inf:
            # Clocks and callbacks may differ between workers, and all must act alike.
            wishes = [int(self.learner.model.stop_training), int(now >= self.evaluation_time)]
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
        if self.evaluate:
            metrics |= self._evaluate()
        logs = dict(metrics)
        self._call("on_epoch_end", state.epoch, logs)
        state.stopped |= self.group.sum([int(self.learner.model.stop_training)])[0] > 0
        state.epoch += 1
        counts = {"epoch": state.epoch, "step": state.step, "records": state.epoch_records}
        state.history.append({**counts, "metrics": plain(logs)})
        state.epoch_step = state.epoch_records = 0
        self._checkpoint(None)
        trained = counted(counts["records"], "example")
        if self.epoch_records not in (None, counts["records"]):
            trained += f" from {counted(self.epoch_records or 0, 'record')}"
        self._announce(f"Epoch {state.epoch} of {self.epochs}, {trained}", metrics)
        if self.group.is_chief and not np.isfinite(metrics.get("val_loss", 0)).all():
            log.warning("val_loss is %s. Check the evaluation data.", metrics["val_loss"])

    def _report(self, total: int | None) -> None:
        if self.progress:
            stage = f"Epoch {self.state.epoch + 1} of {self.epochs}"
            self.progress(Progress(stage, self.state.epoch_records, total))

    def _check_loss(self, metrics: dict[str, Any]) -> None:
        """The loss is the mean over the epoch so far, so one bad batch shows until its end."""
        if not np.isfinite(metrics.get("loss", 0)).all():
            raise self._diverged(f"the loss is {metrics['loss']}")

    def _check_weights(self) -> None:
        broken = next((one.path for one in self.finite_weights if not _is_finite(one)), None)
        if broken := next(filter(None, self.group.gather(broken)), None):
            raise self._diverged(f"{broken} holds NaN or infinity")

    def _diverged(self, sign: str) -> DataprepError:
        advice = "Look for NaN or infinity in the data, lower the learning rate, or set clipnorm."
        if last := self.last_checkpoint:
            advice += (
                f" The last good checkpoint is {last}. Resuming keeps its learning rate; for "
                "another, give it as --init-from with a new --output."
            )
        return DataprepError(f"Training diverged by step {self.state.step:,}: {sign}. {advice}")

    def _evaluate(self) -> dict[str, Any]:
        assert self.evaluate is not None
        self._call("on_test_begin")
        metrics = self.evaluate().metrics
        self._call("on_test_end", dict(metrics))
        if self.evaluation_time < math.inf:
            later = time.monotonic() + self.schedule.evaluation_throttle_secs
            self.evaluation_time = max(self.evaluation_time, later)
        return {f"val_{name}": value for name, value in metrics.items()}

    def _announce(self, moment: str, metrics: dict[str, Any]) -> None:
        if self.group.is_chief:
            log.info("%s: %s", moment, describe(metrics))
        if self.on_scores:
            self.on_scores(self.state)

    def _checkpoint(self, position: Any) -> None:
        if (store := self.store) is None:
            return

        def write(folder: Path) -> None:
            self.learner.save(folder)
            self.listeners.save(folder)

        state = {
            "identity": self.identity,
            "progress": vars(self.state),
            "position": position,
            "callbacks": self.listeners.to_json(),
        }
        save = functools.partial(store.save, self.state.step, state, write)
        self.last_checkpoint = self.group.from_chief(save)

    def _call(self, hook: str, *arguments: Any) -> None:
        with blame(f"A callback failed in {hook}"):
            getattr(self.listeners.each, hook)(*arguments)


def _is_finite(weight: keras.Variable) -> bool:
    return "float" not in weight.dtype or bool(np.isfinite(weight.numpy()).all())


def _is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
