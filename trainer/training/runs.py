"""What each worker of `train` runs."""

from __future__ import annotations

import contextlib
import logging
import textwrap
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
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
from trainer.data.batches import features_of
from trainer.data.feeds import WindowFeed
from trainer.data.pipeline import Pipeline
from trainer.group import Group
from trainer.migrations import upgrade_identity
from trainer.mode import Mode
from trainer.model import preprocessing, variables
from trainer.model.modelfile import overrides
from trainer.model.weights.growth import build_grown
from trainer.options import TrainOptions, parse_class_weights
from trainer.requirements import parse_requirements
from trainer.results import Metrics, TrainResult
from trainer.store.card import UNCHECKED, Card
from trainer.store.checkpoints import MODEL, Checkpoint, CheckpointStore, read_checkpoint
from trainer.store.run_folder import claim_run_folder
from trainer.store.versions import describe_versions
from trainer.training import exports, warmstart
from trainer.training.assembly import Assembly
from trainer.training.evaluation import own_batches
from trainer.training.history import History
from trainer.training.identity import check_same, identify
from trainer.training.job import ModelJob
from trainer.training.loop import Learner, TrainingLoop
from trainer.training.scoring import Scores, worker_batch_size
from trainer.training.strategy import Strategy

Identity = dict[str, Any]
log = logging.getLogger("dataprep")


def run_training(
    job: ModelJob[TrainOptions], strategy: Strategy, progress: OnProgress | None
) -> TrainResult:
    """Lock the output, build the model, train it or resume its training, and export it."""
    options, output, group = job.options, str(job.options.output), strategy.group
    store = CheckpointStore(output, options.keep_checkpoint_max)
    with contextlib.ExitStack() as stack:
        found = group.from_chief(partial(_take_output, job, store, stack))
        resume = Checkpoint(*found) if found else None
        start = None if resume else job.start
        continued = read_checkpoint(start.checkpoint) if start and start.checkpoint else None
        first_step = last.state["progress"]["step"] if (last := resume or continued) else 0

        keras.utils.set_random_seed(options.seed)
        with strategy.scope():
            assembly = Assembly(job)
            model = assembly.model
            assembly.file.compile(model, training=True)
        earlier = None
        if resume:
            earlier = upgrade_identity(resume.state["identity"], model.optimizer, job.data)
        pipeline = assembly.pipeline(job.data, Mode.TRAINING)
        class_weights = _weigh_classes(pipeline, group, options, earlier, progress)
        feed = WindowFeed(pipeline, group, options)
        spec, features = features_of(feed.spec), features_of(feed.sample)
        # Layers that are built by the first batch must not start from the pipeline's seed.
        keras.utils.set_random_seed(options.seed)
        with strategy.scope():
            if start:
                has_grown = job.card.stats is not None and job.card.stats.earlier is not None
                (build_grown if has_grown else variables.build_if_lazy)(model, features)
        growth = warmstart.load_start(assembly, start, continued, features) if start else None
        with strategy.scope():
            learner = strategy.learner(model, feed)
        if last is None:
            preprocessing.check_adapted(model)
        exports.check_padding(model, pipeline)
        evaluate = _evaluation(job, assembly, strategy)
        callbacks = assembly.file.callbacks()

        identity = identify(model, assembly.path, job.data, options)
        identity["class_weights"] = class_weights
        identity |= describe_versions(job.data, job.eval_data, options.epochs)
        _check_same_job(identity, group)
        _check_required_names(options, learner, callbacks, evaluated=evaluate is not None)
        if continued and growth:
            warmstart.carry_optimizer(learner, continued, growth, identity, job.data)
        card, history = assembly.card(job.data, spec), None
        if options.require and resume is None:
            card = replace(card, rejection=UNCHECKED)
        if group.is_chief:
            exports.check_saveable(model)
            device = "GPU" if tf.config.get_visible_devices("GPU") else "CPU"
            log.info("Training on %s, on the %s.", counted(feed.records, "record"), device)
            if resume and earlier:
                check_same(
                    earlier,
                    identity,
                    model,
                    options,
                    is_inside_epoch=resume.state["position"] is not None,
                    is_accepted=card.rejection is None,
                )
            if last:
                log.info("%s from step %d.", "Resuming" if resume else "Continuing", first_step)
            card.write(output)
            logs = options.tensorboard_log_dir
            history = History(store, str(logs) if logs else None, first_step)
            stack.callback(history.close)

        state = TrainingLoop(
            learner=learner,
            group=group,
            epochs=options.epochs,
            callbacks=callbacks,
            evaluate=evaluate,
            schedule=options,
            store=store,
            identity=identity,
            on_scores=history.record if history else None,
            progress=progress,
            epoch_records=feed.records,
            epoch_steps=-(-feed.records // options.batch_size),
        ).run(resume, initial_step=first_step)
        if history is not None:
            history.record(state)
            history.plot(state)

        metrics = state.history[-1]["metrics"]
        exports.check_padding(model, pipeline)
        card = _pass_gate(options, group, card, _final_metrics(options, metrics, evaluate))
        rebuild = strategy.has_remote_variables
        write = partial(
            exports.write_saved_model, assembly, job.data, spec, features, rebuild=rebuild
        )
        group.from_chief(
            partial(exports.export, model, store, write if options.saved_model else None)
        )
        group.from_chief(partial(replace(card, is_finished=True).write, output))
    return TrainResult(
        records=state.records,
        metrics=metrics,
        epochs=state.epoch,
        steps=state.step,
        history=state.history,
        resumed_from_step=first_step if resume else None,
        stopped_early=state.stopped,
        model=storage.join(output, MODEL),
        saved_model=storage.join(output, exports.SAVED_MODEL) if options.saved_model else None,
    )


def _evaluation(
    job: ModelJob[TrainOptions], assembly: Assembly, strategy: Strategy
) -> Callable[[], Scores] | None:
    """Return a function that scores the model on the job's evaluation data, if it has any."""
    if job.eval_data is None:
        return None
    group, batch_size = strategy.group, job.options.batch_size
    pipeline = assembly.pipeline(job.eval_data, Mode.EVALUATION)
    spec, sample = pipeline.sample(worker_batch_size(batch_size, group))
    evaluator = strategy.evaluator(assembly.model, spec, sample)
    return lambda: evaluator.run(own_batches(pipeline, group, batch_size, "Evaluating", None))


def _weigh_classes(
    pipeline: Pipeline,
    group: Group,
    options: TrainOptions,
    earlier: Identity | None,
    progress: OnProgress | None,
) -> dict[str, Any] | None:
    """Make the pipeline apply `--class-weights`, and return the weights for a checkpoint to keep.

    A resumed run takes balanced weights from the checkpoint, and doesn't count the classes again.
    """
    given, stored = options.class_weights, earlier and earlier["class_weights"]
    asked = None if given is None else parse_class_weights(given)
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
        batches = own_batches(pipeline, group, options.batch_size, "Counting the classes", progress)
        shares = group.gather(list(classweights.count_classes(batches).items()))
        weights = classweights.balance(sum((Counter(dict(one)) for one in shares), Counter()))
    if group.is_chief:
        listed = (f"{number}={weight:.4g}" for number, weight in weights.items())
        log.info("Class weights: %s", textwrap.shorten(", ".join(listed), 200))
    pipeline.map_batches = classweights.weigher(weights)
    return {"asked": asked, "weights": list(map(list, weights.items()))}


def _check_required_names(
    options: TrainOptions,
    learner: Learner,
    callbacks: list[keras.callbacks.Callback],
    *,
    evaluated: bool,
) -> None:
    """Refuse a misspelled `--require` before training, unless the user's code logs metrics."""
    own_logs = any(overrides(learner.model, step) for step in ("train_step", "test_step")) or any(
        not type(one).__module__.startswith(("keras.", "trainer.")) for one in callbacks
    )
    if options.require and not own_logs:
        names = list(learner.results())
        names += [f"val_{name}" for name in names if evaluated]
        requirements.check_names(parse_requirements(options.require), names)


def _final_metrics(
    options: TrainOptions, metrics: Metrics, evaluate: Callable[[], Scores] | None
) -> Metrics:
    if not options.require or evaluate is None:
        return metrics
    # EMA and EarlyStopping may have changed the weights since the last epoch's evaluation.
    return metrics | {f"val_{name}": value for name, value in evaluate().metrics.items()}


def _pass_gate(options: TrainOptions, group: Group, card: Card, metrics: Metrics) -> Card:
    """Record whether the model meets `--require`, for later jobs, and refuse it if not."""
    required = parse_requirements(options.require)
    shortfall = (
        requirements.find_shortfall(required, group.gather(metrics)[0]) if required else None
    )
    if shortfall != card.rejection:
        card = replace(card, rejection=shortfall)
        group.from_chief(partial(card.write, str(options.output)))
    if shortfall:
        raise requirements.RequirementError(
            f"The trained model falls short: {shortfall}. It was not exported. Its checkpoints "
            "are kept, so the same command with more --epochs goes on."
        )
    return card


def _take_output(
    job: ModelJob[TrainOptions], store: CheckpointStore, stack: contextlib.ExitStack
) -> Checkpoint | None:
    """Lock the output until `stack` closes, and return the checkpoint to resume from."""
    job.check_output_is_shared()
    stack.enter_context(store.locked())
    found = store.latest()
    if found is None and storage.is_file(storage.join(store.output, MODEL)):
        raise DataprepError(
            f"{store.output} holds a {MODEL} and no checkpoint to resume from. "
            "Choose another --output, or remove the file."
        )
    claim_run_folder(store.output)
    return found


def _check_same_job(identity: Identity, group: Group) -> None:
    """Refuse workers that were started with different commands, model files or data."""
    for rank, theirs in enumerate(group.gather(identity)):
        if different := [key for key in identity if theirs[key] != identity[key]]:
            raise DataprepError(
                f"Workers {group.rank} and {rank} differ in their {' and '.join(different)}. "
                "Give every worker the same command, model file and data."
            )
