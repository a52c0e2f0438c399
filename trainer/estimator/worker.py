"""A worker's part in `fit` and `evaluate`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import keras

from readers.errors import DataprepError
from trainer.data.feeds import Feed
from trainer.distribute.allreduce import AllReduceLearner
from trainer.estimator.feeds import in_epochs_of, one_pass, open_feed
from trainer.estimator.models import build, new_model, restored_model, state_of
from trainer.estimator.plan import Outcome, Plan
from trainer.group import Group
from trainer.mode import Mode
from trainer.training import loop
from trainer.training.listeners import Listeners
from trainer.training.scoring import Evaluator, Scores
from trainer.usercode import blame


def carry_out(plan: Plan, group: Group) -> Outcome:
    return _fit(plan, group) if Mode.TRAINING in plan.data else _evaluate(plan, group)


def _fit(plan: Plan, group: Group) -> Outcome:
    model = new_model(plan)
    feed = _open(plan, Mode.TRAINING, model, group)
    if steps := plan.steps[Mode.TRAINING]:
        feed = in_epochs_of(steps, feed, group)
    learner = AllReduceLearner(model, group, feed)
    if plan.state:
        with plan.state.folder() as folder:
            learner.restore(folder)
    if Mode.EVALUATION in plan.data:
        held_out = _open(plan, Mode.EVALUATION, model, group)
        evaluator = Evaluator(model, group, held_out.spec, held_out.sample)

    def validate() -> Scores:
        return evaluator.run(one_pass(held_out, plan.steps[Mode.EVALUATION]))

    progress = loop.fit(
        learner,
        group,
        initial_epoch=plan.epochs_done,
        epochs=plan.epochs_done + plan.epochs,
        callbacks=plan.callbacks,
        evaluate=validate if Mode.EVALUATION in plan.data else None,
        epoch_steps=steps,
    )
    state = state_of(learner, progress.epoch, _features(feed)) if group.is_chief else None
    return Outcome(progress.history[-1]["metrics"], state)


def _evaluate(plan: Plan, group: Group) -> Outcome:
    model = restored_model(plan)
    feed = _open(plan, Mode.EVALUATION, model, group)
    evaluator = Evaluator(model, group, feed.spec, feed.sample)
    steps = plan.steps[Mode.EVALUATION]
    callbacks = Listeners(plan.callbacks, model, group, epochs=1, steps=steps).each

    def announced(batches: Iterable[Any]) -> Iterator[Any]:
        for number, batch in enumerate(batches):
            _call(callbacks, "on_test_batch_begin", number)
            yield batch
            _call(callbacks, "on_test_batch_end", number)

    _call(callbacks, "on_test_begin")
    metrics = evaluator.run(announced(one_pass(feed, steps))).metrics
    _call(callbacks, "on_test_end", dict(metrics))
    return Outcome(metrics)


def _call(callbacks: keras.callbacks.CallbackList, hook: str, *arguments: Any) -> None:
    with blame(f"A callback failed in {hook}"):
        getattr(callbacks, hook)(*arguments)


def _open(plan: Plan, mode: Mode, model: keras.Model, group: Group) -> Feed:
    if not model.compiled:
        raise DataprepError(
            "The model has no loss or optimizer. Compile it in model_creator, or give the "
            "Estimator a compile_args_creator."
        )
    feed = open_feed(plan, mode, model, group)
    build(model, _features(feed), plan)
    return feed


def _features(feed: Feed) -> Any:
    return keras.utils.unpack_x_y_sample_weight(feed.sample)[0]
