"""A worker's part in `fit`, `evaluate` and `predict`, on the trainer's loop and predictor."""

from __future__ import annotations

import contextlib
import itertools
import logging
from collections.abc import Iterator

import keras

from dataprep.progress import OnProgress
from readers.errors import DataprepError
from trainer.data.batches import Tensors, features_of
from trainer.data.feeds import Feed
from trainer.distribute.allreduce import AllReduceLearner
from trainer.estimator.call import CallOutcome, EstimatorCall, ReaderData
from trainer.estimator.chunks import Chunk, concatenate
from trainer.estimator.feeds import (
    expected_steps,
    in_epochs_of,
    one_pass,
    open_feed,
    reader_pipeline,
)
from trainer.estimator.models import build, new_model, restored_model, state_of
from trainer.group import Group
from trainer.mode import Mode
from trainer.model.predictor import Predictor
from trainer.training.listeners import Listeners
from trainer.training.loop import TrainingLoop
from trainer.training.scoring import Evaluator, Scores, plain


def carry_out(call: EstimatorCall, group: Group, progress: OnProgress | None) -> CallOutcome:
    """Run this worker's part of a call of `fit` or `evaluate`."""
    with _logging(call.verbose):
        return _fit(call, group) if Mode.TRAINING in call.data else _evaluate(call, group)


def predict(call: EstimatorCall) -> Chunk:
    """Return the model's outputs for a reader or a `data_creator`, in the order of the data."""
    mode, model = Mode.PREDICTION, restored_model(call.maker)
    data, steps = call.data[mode], call.steps[mode]
    batches: Iterator[Tensors]
    if isinstance(data, ReaderData):
        pipeline = reader_pipeline(data, mode, model)
        spec, sample = pipeline.sample(call.batch_size)
        batches = itertools.islice(pipeline.in_order(data.reader.tasks(), call.batch_size), steps)
    else:
        # As in Keras, a tuple from a data_creator is (features, labels) even when predicting.
        feed = open_feed(call, mode, model, Group())
        spec, sample = features_of(feed.spec), features_of(feed.sample)
        batches = map(features_of, one_pass(feed, steps))
    build(model, sample, call.maker)
    return concatenate(list(Predictor(model).run(spec, batches)))


def _fit(call: EstimatorCall, group: Group) -> CallOutcome:
    model, maker = new_model(call.maker), call.maker
    feed = _open(call, Mode.TRAINING, model, group)
    epoch_steps = expected_steps(call, feed, group)
    if steps := call.steps[Mode.TRAINING]:
        feed = in_epochs_of(steps, feed, group)
    learner = AllReduceLearner(model, group, feed)
    if maker.state:
        with maker.state.folder() as folder:
            learner.restore(folder)
    if Mode.EVALUATION in call.data:
        held_out = _open(call, Mode.EVALUATION, model, group)
        evaluator = Evaluator(model, group, held_out.spec, held_out.sample)

    def validate() -> Scores:
        return evaluator.run(one_pass(held_out, call.steps[Mode.EVALUATION]))

    history = keras.callbacks.History()  # It also sees what other callbacks add to the logs.
    trained = TrainingLoop(
        learner=learner,
        group=group,
        epochs=maker.epochs_done + call.epochs,
        callbacks=[*call.callbacks, history],
        evaluate=validate if Mode.EVALUATION in call.data else None,
        evaluated_epochs=call.validated_epochs,
        epoch_steps=epoch_steps,
    ).run(initial_epoch=maker.epochs_done)
    state = state_of(learner, trained.epoch, features_of(feed.sample)) if group.is_chief else None
    latest = plain({name: each[-1] for name, each in history.history.items()})
    return CallOutcome(trained.history[-1]["metrics"] | latest, state)  # History sorts the names.


def _evaluate(call: EstimatorCall, group: Group) -> CallOutcome:
    model, steps = restored_model(call.maker), call.steps[Mode.EVALUATION]
    feed = _open(call, Mode.EVALUATION, model, group)
    evaluator = Evaluator(model, group, feed.spec, feed.sample)
    listeners = Listeners(call.callbacks, model, group, epochs=1, steps=steps)

    def batches() -> Iterator[Tensors]:
        for number, batch in enumerate(one_pass(feed, steps)):
            listeners.call("on_test_batch_begin", number)
            yield batch
            listeners.call("on_test_batch_end", number)

    listeners.call("on_test_begin")
    metrics = evaluator.run(batches()).metrics
    listeners.call("on_test_end", dict(metrics))
    return CallOutcome(metrics)


def _open(call: EstimatorCall, mode: Mode, model: keras.Model, group: Group) -> Feed:
    if not model.compiled:
        raise DataprepError(
            "The model has no loss or optimizer. Compile it in model_creator, or give the "
            "Estimator a compile_args_creator."
        )
    feed = open_feed(call, mode, model, group)
    build(model, features_of(feed.sample), call.maker)
    return feed


@contextlib.contextmanager
def _logging(verbose: bool) -> Iterator[None]:
    """Show the line of each epoch if `verbose`, whatever logging the caller has set up."""
    log = logging.getLogger("dataprep")
    level, handler = log.level, logging.StreamHandler()
    log.setLevel(logging.INFO if verbose else logging.WARNING)
    if not log.hasHandlers():
        log.addHandler(handler)
    try:
        yield
    finally:
        log.setLevel(level)
        log.removeHandler(handler)
