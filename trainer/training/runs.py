"""What each worker of `train` and `evaluate` runs."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from dataprep.progress import OnProgress
from readers.errors import DataprepError
from readers.io import storage
from trainer.data.feeds import WindowFeed
from trainer.data.pipeline import Pipeline
from trainer.data.windows import count_records, share_in_order
from trainer.distribute.allreduce import AllReduceLearner
from trainer.distribute.group import Group
from trainer.mode import Mode
from trainer.model import exports
from trainer.model.assembly import Assembly
from trainer.model.card import MODEL, Card, find_weights
from trainer.options import Options
from trainer.results import TrainResult
from trainer.training.checkpoints import Checkpoint, CheckpointStore
from trainer.training.history import History
from trainer.training.identity import check_same, identify
from trainer.training.job import Job
from trainer.training.loop import Schedule, fit
from trainer.training.prediction import run_prediction  # noqa: F401
from trainer.training.scoring import (
    Evaluator,
    Scores,
    with_progress,
    worker_batch_size,
)

log = logging.getLogger("dataprep")


def run_training(
    job: Job,
    group: Group,
    progress: OnProgress | None,
    *,
    make_learner: Callable[..., Any] = AllReduceLearner,
    make_evaluator: Callable[..., Any] = Evaluator,
    scope: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext,
) -> TrainResult:
    """`make_learner` and `make_evaluator` take what their defaults do. Variables are made inside
    `scope()`."""
    options, output = job.options, Path(job.options.output)
    store = CheckpointStore(output, options.keep_checkpoint_max)
    with contextlib.ExitStack() as stack:
        path = stack.enter_context(job.model_path())
        if group.is_chief:
            job.check_output_is_shared()
            stack.enter_context(store.locked())
        resume = _last_checkpoint(store, group)
        keras.utils.set_random_seed(options.seed)
        with scope():
            assembly = Assembly(path, options, job.data, Card())
            model = assembly.model
            assembly.file.compile(model, training=True)
        feed = WindowFeed(assembly.pipeline(job.data, Mode.TRAINING), group, options)
        # Layers that are built by the first batch must not start from the pipeline's seed.
        keras.utils.set_random_seed(options.seed)
        with scope():
            if options.init_from and resume is None:
                assembly.load(find_weights(Path(options.init_from)), _features(feed.sample))
            learner = make_learner(model, group, feed)
        identity = identify(model, path, job.data, options)
        _check_same_job(identity, group)
        evaluate = None
        if job.eval_data is not None:
            pipeline = assembly.pipeline(job.eval_data, Mode.EVALUATION)
            evaluate = _evaluation(pipeline, model, group, options, None, make_evaluator)
        first_step = resume.state["progress"]["step"] if resume else 0
        history = None
        if group.is_chief:
            exports.check_saveable(model)
            device = "GPU" if tf.config.get_visible_devices("GPU") else "CPU"
            log.info("Training on %s records, on the %s.", f"{feed.records:,}", device)
            if resume is not None:
                check_same(resume.state["identity"], identity, output)
                log.info("Resuming from step %d.", first_step)
            assembly.card(job.data, _features(feed.spec)).write(output)
            history = History(output, options.tensorboard_log_dir, first_step)
        state = fit(
            learner,
            group,
            epochs=options.epochs,
            callbacks=assembly.file.callbacks(),
            evaluate=evaluate,
            schedule=Schedule(**{name: getattr(options, name) for name in vars(Schedule())}),
            store=store,
            resume=resume,
            identity=identity,
            on_scores=history.record if history else None,
            progress=progress,
            epoch_records=feed.records,
            epoch_steps=-(-feed.records // options.batch_size),
        )
        served = False
        if history is not None:
            storage.remove_tree(str(output / exports.SAVED_MODEL))
            exports.save_keras(model, output)
            if options.saved_model:
                if scope is not contextlib.nullcontext:  # Its graph must name no other machine.
                    assembly.model = assembly.file.model(assembly.columns)
                    assembly.load(output / MODEL, _features(feed.sample))
                served = exports.save_for_serving(assembly.model, _features(feed.spec), output)
            history.record(state)
            history.plot(state)
        served = group.gather(served)[0]  # No worker ends before the model is safe.
    return TrainResult(
        records=state.records,
        metrics=state.history[-1]["metrics"],
        epochs=state.epoch,
        steps=state.step,
        history=state.history,
        resumed_from_step=first_step if resume else None,
        stopped_early=state.stopped,
        model=str(output / MODEL),
        saved_model=str(output / exports.SAVED_MODEL) if served else None,
    )


def run_evaluation(order: tuple[Job, Card], group: Group, progress: OnProgress | None) -> Any:
    job, card = order
    with job.model_path() as path:
        assembly = Assembly(path, job.options, job.data, card)
        assembly.file.compile(assembly.model, training=False)
        pipeline = assembly.pipeline(job.data, Mode.EVALUATION)

        def make_evaluator(model: keras.Model, group: Group, spec: Any, sample: Any) -> Evaluator:
            assembly.load(Path(job.options.checkpoint), _features(sample))
            return Evaluator(model, group, spec, sample)

        scores = _evaluation(
            pipeline, assembly.model, group, job.options, progress, make_evaluator
        )()
    total = count_records(job.data.create_shards())
    if group.is_chief and scores.records != total:
        log.info("%s records gave %s examples.", f"{total:,}", f"{scores.records:,}")
    return tuple(scores)


def _evaluation(
    pipeline: Pipeline,
    model: keras.Model,
    group: Group,
    options: Options,
    progress: OnProgress | None,
    make_evaluator: Callable[..., Any],
) -> Callable[[], Scores]:
    size = worker_batch_size(options.batch_size, group)
    evaluator = make_evaluator(model, group, *pipeline.sample(size))
    tasks = share_in_order(pipeline.reader.create_shards(), group.rank, group.size)
    return lambda: evaluator.run(
        with_progress(pipeline.in_order(tasks, size), "Evaluating", tasks, group, progress)
    )


def _features(batch: Any) -> Any:
    return keras.utils.unpack_x_y_sample_weight(batch)[0]


def _last_checkpoint(store: CheckpointStore, group: Group) -> Checkpoint | None:
    """The chief finds it, so the others need no sight of the output folder."""
    found = store.latest() if group.is_chief else None
    if group.is_chief and found is None and (store.folder.parent / MODEL).exists():
        raise DataprepError(
            f"{store.folder.parent} holds a {MODEL} and no checkpoint to resume from. "
            "Choose another --output, or remove the file."
        )
    shared = group.gather(found and (str(found.folder), found.state))[0]
    return shared and Checkpoint(Path(shared[0]), shared[1])


def _check_same_job(identity: dict[str, Any], group: Group) -> None:
    for rank, theirs in enumerate(group.gather(identity)):
        if different := [key for key in identity if theirs[key] != identity[key]]:
            raise DataprepError(
                f"Workers {group.rank} and {rank} differ in their {' and '.join(different)}. "
                "Give every worker the same command, model file and data."
            )
