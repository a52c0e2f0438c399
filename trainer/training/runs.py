"""What each worker of `train` and `evaluate` runs."""

from __future__ import annotations

import contextlib
import logging
import textwrap
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from dataprep.progress import OnProgress
from readers.errors import DataprepError
from readers.io import storage
from readers.wording import counted
from trainer import requirements
from trainer.data import classweights
from trainer.data.feeds import WindowFeed
from trainer.data.pipeline import Pipeline
from trainer.data.windows import count_records, share_in_order
from trainer.group import Group
from trainer.mode import Mode
from trainer.model import variables
from trainer.model.modelfile import overrides
from trainer.model.weights import load_fitting_weights
from trainer.options import Options, TrainOptions
from trainer.requirements import parse_requirements
from trainer.results import TrainResult
from trainer.store.checkpoints import MODEL, Checkpoint, CheckpointStore, find_weights
from trainer.training import exports
from trainer.training.assembly import Assembly
from trainer.training.history import History
from trainer.training.identity import check_same, identify
from trainer.training.job import Assignment
from trainer.training.loop import Learner, Schedule, fit
from trainer.training.scoring import (
    Evaluator,
    Scores,
    with_progress,
    worker_batch_size,
)
from trainer.training.strategy import Strategy

Identity = dict[str, Any]
log = logging.getLogger("dataprep")


def run_training(job: Assignment, strategy: Strategy, progress: OnProgress | None) -> TrainResult:
    options, output, group = job.options, job.options.output, strategy.group
    store = CheckpointStore(output, options.keep_checkpoint_max)
    with contextlib.ExitStack() as stack:
        found = group.from_chief(partial(_take_output, job, store, stack))
        resume = Checkpoint(*found) if found else None
        earlier = resume.state["identity"] if resume else None
        keras.utils.set_random_seed(options.seed)
        with strategy.scope():
            assembly = Assembly(job)
            model = assembly.model
            assembly.file.compile(model, training=True)
        _keep_loss_unscaled(model, earlier)
        pipeline = assembly.pipeline(job.data, Mode.TRAINING)
        class_weights = _weigh_classes(pipeline, group, options, earlier, progress)
        feed = WindowFeed(pipeline, group, options)
        spec, features = _features(feed.spec), _features(feed.sample)
        # Layers that are built by the first batch must not start from the pipeline's seed.
        keras.utils.set_random_seed(options.seed)
        with strategy.scope():
            if options.init_from and resume is None:
                if not model.built or overrides(model, "call"):
                    variables.build_weights(model, features)
                load_fitting_weights(model, find_weights(options.init_from))
            learner = strategy.learner(model, feed)
        identity = identify(model, assembly.path, job.data, options)
        identity["class_weights"] = class_weights
        _check_same_job(identity, group)
        evaluate = None
        if job.eval_data is not None:
            held_out = assembly.pipeline(job.eval_data, Mode.EVALUATION)
            evaluate = _evaluation(held_out, model, group, options, None, strategy.evaluator)
        callbacks = assembly.file.callbacks()
        _check_required_names(options, learner, callbacks, evaluated=evaluate is not None)
        first_step = resume.state["progress"]["step"] if resume else 0
        history = None
        if group.is_chief:
            exports.check_saveable(model)
            device = "GPU" if tf.config.get_visible_devices("GPU") else "CPU"
            log.info("Training on %s, on the %s.", counted(feed.records, "record"), device)
            if earlier is not None:
                check_same(earlier, identity, options, output)
                log.info("Resuming from step %d.", first_step)
            assembly.card(job.data, spec).write(output)
            history = History(store, options.tensorboard_log_dir, first_step)
            stack.callback(history.close)
        state = fit(
            learner,
            group,
            epochs=options.epochs,
            callbacks=callbacks,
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
        if history is not None:
            history.record(state)
            history.plot(state)
        metrics = state.history[-1]["metrics"]
        _check_required_values(options, group, metrics, evaluate)
        rebuild = strategy.has_remote_variables
        write = partial(
            exports.write_saved_model, assembly, job.data, spec, features, rebuild=rebuild
        )
        served = group.from_chief(
            partial(exports.export, model, store, write if options.saved_model else None)
        )
    return TrainResult(
        records=state.records,
        metrics=metrics,
        epochs=state.epoch,
        steps=state.step,
        history=state.history,
        resumed_from_step=first_step if resume else None,
        stopped_early=state.stopped,
        model=storage.join(output, MODEL),
        saved_model=storage.join(output, exports.SAVED_MODEL) if served else None,
    )


def run_evaluation(job: Assignment, group: Group, progress: OnProgress | None) -> tuple[Any, ...]:
    """Gives `Scores` as a plain tuple, which a launcher unpickles without TensorFlow."""
    assembly = Assembly(job)
    assembly.file.compile(assembly.model, training=False)
    pipeline = assembly.pipeline(job.data, Mode.EVALUATION)

    def make_evaluator(model: keras.Model, spec: Any, sample: Any) -> Evaluator:
        assembly.load(job.options.checkpoint, _features(sample))
        return Evaluator(model, group, spec, sample)

    scores = _evaluation(pipeline, assembly.model, group, job.options, progress, make_evaluator)()
    total = count_records(job.data.create_shards())
    if group.is_chief and scores.records != total:
        log.info("%s gave %s.", counted(total, "record"), counted(scores.records, "example"))
    return tuple(scores)


def _evaluation(
    pipeline: Pipeline,
    model: keras.Model,
    group: Group,
    options: Options,
    progress: OnProgress | None,
    make_evaluator: Callable[..., Any],
) -> Callable[[], Scores]:
    sample = pipeline.sample(worker_batch_size(options.batch_size, group))
    evaluator = make_evaluator(model, *sample)
    return lambda: evaluator.run(_one_pass(pipeline, group, options, "Evaluating", progress))


def _one_pass(
    pipeline: Pipeline, group: Group, options: Options, stage: str, progress: OnProgress | None
) -> Iterator[Any]:
    """This worker's share of all the batches, in order."""
    tasks = share_in_order(pipeline.reader.create_shards(), group.rank, group.size)
    batches = pipeline.in_order(tasks, worker_batch_size(options.batch_size, group))
    return with_progress(batches, stage, tasks, group, progress)


def _weigh_classes(
    pipeline: Pipeline,
    group: Group,
    options: TrainOptions,
    earlier: Identity | None,
    progress: OnProgress | None,
) -> dict[str, Any] | None:
    """Has the pipeline give weights. Gives what a checkpoint keeps, so that the classes needn't be
    counted again."""
    given, stored = options.class_weights, (earlier or {}).get("class_weights")
    asked = None if given is None else classweights.parse_class_weights(given)
    unchanged = asked == (stored and stored["asked"])
    if earlier is not None and not unchanged and group.is_chief:
        log.warning("--class-weights differs from the checkpoint's. The new ones apply from here.")
    if asked is None:
        return None
    classweights.check_labels(pipeline.sample(options.batch_size)[1])
    if isinstance(asked, Mapping):
        weights = classweights.by_number(asked, pipeline.source.metadata.class_names)
    elif stored and unchanged:
        weights = dict(stored["weights"])
    else:
        batches = _one_pass(pipeline, group, options, "Counting the classes", progress)
        shares = group.gather(list(classweights.count_classes(batches).items()))
        weights = classweights.balance(sum((Counter(dict(one)) for one in shares), Counter()))
    if group.is_chief:
        listed = (f"{number}={weight:.4g}" for number, weight in weights.items())
        log.info("Class weights: %s", textwrap.shorten(", ".join(listed), 200))
    pipeline.map_batches = classweights.weigher(weights)
    return {"asked": asked, "weights": list(map(list, weights.items()))}


def _keep_loss_unscaled(model: keras.Model, earlier: Identity | None) -> None:
    """Lets a run that began without loss scaling go on so: its checkpoints hold no scale."""
    inner = getattr(model.optimizer, "inner_optimizer", None)
    if earlier is not None and earlier["optimizer"] == type(inner).__name__:
        log.warning("This run began without loss scaling, and goes on without it.")
        model.optimizer = inner


def _check_required_names(
    options: TrainOptions, learner: Learner, callbacks: list[Any], *, evaluated: bool
) -> None:
    """Finds a misspelled metric before the training, unless the user's code may log its own."""
    own_logs = any(overrides(learner.model, step) for step in ("train_step", "test_step")) or any(
        not type(one).__module__.startswith(("keras.", "trainer.")) for one in callbacks
    )
    if options.require and not own_logs:
        names = list(learner.results())
        names += [f"val_{name}" for name in names if evaluated]
        requirements.check_names(parse_requirements(options.require), names)


def _check_required_values(
    options: TrainOptions,
    group: Group,
    metrics: dict[str, Any],
    evaluate: Callable[[], Scores] | None,
) -> None:
    if not options.require:
        return
    if evaluate is not None:
        # EMA and EarlyStopping may have changed the weights since the last epoch's evaluation.
        metrics = metrics | {f"val_{name}": value for name, value in evaluate().metrics.items()}
    requirements.check_met(parse_requirements(options.require), group.gather(metrics)[0])


def _features(batch: Any) -> Any:
    return keras.utils.unpack_x_y_sample_weight(batch)[0]


def _take_output(
    job: Assignment, store: CheckpointStore, stack: contextlib.ExitStack
) -> Checkpoint | None:
    """Locks the output until `stack` closes, and gives the checkpoint to resume from."""
    job.check_output_is_shared()
    stack.enter_context(store.locked())
    found = store.latest()
    if found is None and storage.is_file(storage.join(store.output, MODEL)):
        raise DataprepError(
            f"{store.output} holds a {MODEL} and no checkpoint to resume from. "
            "Choose another --output, or remove the file."
        )
    return found


def _check_same_job(identity: Identity, group: Group) -> None:
    for rank, theirs in enumerate(group.gather(identity)):
        if different := [key for key in identity if theirs[key] != identity[key]]:
            raise DataprepError(
                f"Workers {group.rank} and {rank} differ in their {' and '.join(different)}. "
                "Give every worker the same command, model file and data."
            )
