"""The workers' side of `train`, `evaluate` and `predict`."""

from __future__ import annotations

import collections
import contextlib
import logging
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import keras
import pyarrow as pa
import tensorflow as tf

from dataprep.progress import OnProgress, Progress
from readers.base import Reader, Task
from readers.errors import DataprepError
from readers.io import storage
from readers.schema import Schema
from trainer.api import TrainResult
from trainer.data.columns import LabelPipeline, feature_columns
from trainer.data.feeds import WindowFeed
from trainer.data.pipeline import Pipeline, UserPipeline, read_tasks
from trainer.data.windows import count_records, share_in_order, share_of_batch
from trainer.distribute.allreduce import AllReduceLearner
from trainer.distribute.group import Group
from trainer.mode import Mode
from trainer.model import exports, variables
from trainer.model.card import MODEL, Card, find_weights
from trainer.model.modelfile import ModelFile, overrides
from trainer.options import Options
from trainer.outputs import Destination, KeyColumns, Predicted
from trainer.training.checkpoints import Checkpoint, CheckpointStore
from trainer.training.history import History
from trainer.training.identity import check_same, identify
from trainer.training.job import Job
from trainer.training.loop import Schedule, fit
from trainer.training.scoring import Evaluator, Scores, count_examples, predictions

log = logging.getLogger("dataprep")


class _Assembly:
    """A model and its input pipelines, from the user's file."""

    def __init__(self, path: str, options: Options, data: Reader, card: Card) -> None:
        if keras.backend.backend() != "tensorflow":
            raise DataprepError("Keras must run on TensorFlow. Set KERAS_BACKEND=tensorflow.")
        self.file = ModelFile(path, options)
        self._options, self._inputs = options, card.inputs
        if self.file.dataset_fn is None and not options.label:
            raise DataprepError(
                f"{options.model} has no dataset_fn. Define one, or name the column to learn "
                "with --label."
            )
        if self.file.dataset_fn is not None and options.label:
            raise DataprepError(
                f"{options.model} has a dataset_fn, which chooses the labels. Leave out --label."
            )
        self.columns: Schema | None = card.columns
        if options.label and self.columns is None:
            self.columns = feature_columns(data, options.label)
        self.model = self.file.model(self.columns)

    def pipeline(self, reader: Reader, mode: Mode) -> Pipeline:
        label, fill_nulls = self._options.label, self._options.fill_nulls
        if label and self.columns is not None:
            return LabelPipeline(
                reader, mode, self.model, self.columns, label=label, fill_nulls=fill_nulls
            )
        return UserPipeline(reader, mode, self.file, fill_nulls=fill_nulls, inputs=self._inputs)

    def load(self, weights: Path, features: Any) -> None:
        if not self.model.built or overrides(self.model, "call"):
            variables.build_weights(self.model, features)
        exports.load_weights(self.model, weights)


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
            parts = _Assembly(path, options, job.data, Card())
            model = parts.model
            parts.file.compile(model, training=True)
        feed = WindowFeed(parts.pipeline(job.data, Mode.TRAINING), group, options)
        # Layers that are built by the first batch must not start from the pipeline's seed.
        keras.utils.set_random_seed(options.seed)
        with scope():
            if options.init_from and resume is None:
                parts.load(find_weights(Path(options.init_from)), _features(feed.sample))
            learner = make_learner(model, group, feed)
        identity = identify(model, path, job.data, options)
        _check_same_job(identity, group)
        evaluate = None
        if job.eval_data is not None:
            pipeline = parts.pipeline(job.eval_data, Mode.EVALUATION)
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
            _card(job, parts, feed.spec).write(output)
            history = History(output, options.tensorboard_log_dir, first_step)
        state = fit(
            learner,
            group,
            epochs=options.epochs,
            callbacks=parts.file.callbacks(),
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
                    parts.model = parts.file.model(parts.columns)
                    parts.load(output / MODEL, _features(feed.sample))
                served = exports.save_for_serving(parts.model, _features(feed.spec), output)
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
        parts = _Assembly(path, job.options, job.data, card)
        parts.file.compile(parts.model, training=False)
        pipeline = parts.pipeline(job.data, Mode.EVALUATION)

        def make_evaluator(model: keras.Model, group: Group, spec: Any, sample: Any) -> Evaluator:
            parts.load(Path(job.options.checkpoint), _features(sample))
            return Evaluator(model, group, spec, sample)

        scores = _evaluation(pipeline, parts.model, group, job.options, progress, make_evaluator)()
    total = count_records(job.data.create_shards())
    if group.is_chief and scores.records != total:
        log.info("%s records gave %s examples.", f"{total:,}", f"{scores.records:,}")
    return tuple(scores)


def run_prediction(
    order: tuple[Job, Card, KeyColumns, Destination], group: Group, progress: OnProgress | None
) -> int:
    """Writes this worker's stretch of the records as the part with its rank's number."""
    job, card, keys, destination = order
    with job.model_path() as path:
        parts = _Assembly(path, job.options, job.data, card)
        pipeline = parts.pipeline(job.data, Mode.PREDICTION)
        size = _batch_size(job.options, group)
        spec, sample = pipeline.sample(size)
        parts.load(Path(job.options.checkpoint), sample)
        tasks = share_in_order(job.data.create_shards(), group.rank, group.size)
        waiting = _KeyQueue()

        def chunks() -> Iterator[Any]:
            for batch in read_tasks(job.data, tasks):
                waiting.add(keys.of(batch))
                yield pipeline.parsable(batch)

        batches = _shown(pipeline.batches(chunks, size), "Predicting", tasks, group, progress)

        def predicted() -> Iterator[Predicted]:
            for values in predictions(parts.model, spec, batches):
                yield Predicted(values, waiting.take(count_examples(values)))
            waiting.check_empty()

        rows = destination.write_part(group.rank, predicted(), worker_id=group.rank)
    if rows != (records := sum(task.end - task.start for task in tasks)):
        log.warning("dataset_fn turned %d records into %d examples.", records, rows)
    return rows


class _KeyQueue:
    """The keys of the records that are on their way through `tf.data` and the model."""

    def __init__(self) -> None:
        self._batches: collections.deque[pa.RecordBatch] = collections.deque()
        self._used = False

    def add(self, keys: pa.RecordBatch | None) -> None:
        if keys is not None and len(keys):
            self._used = True
            self._batches.append(keys)

    def take(self, count: int) -> pa.RecordBatch | None:
        if not self._used:
            return None
        parts = []
        while count:
            if not self._batches:
                raise _unaligned()
            first = self._batches.popleft()
            parts.append(first.slice(0, count))
            if len(first) > count:
                self._batches.appendleft(first.slice(count))
            count -= len(parts[-1])
        return pa.concat_batches(parts)

    def check_empty(self) -> None:
        if self._batches:
            raise _unaligned()


def _unaligned() -> DataprepError:
    return DataprepError(
        "The predictions can't be matched with their keys: when predicting, dataset_fn must give "
        'one example for each record. Filter only `if mode != "prediction"`.'
    )


def _evaluation(
    pipeline: Pipeline,
    model: keras.Model,
    group: Group,
    options: Options,
    progress: OnProgress | None,
    make_evaluator: Callable[..., Any],
) -> Callable[[], Scores]:
    size = _batch_size(options, group)
    evaluator = make_evaluator(model, group, *pipeline.sample(size))
    tasks = share_in_order(pipeline.reader.create_shards(), group.rank, group.size)
    return lambda: evaluator.run(
        _shown(pipeline.in_order(tasks, size), "Evaluating", tasks, group, progress)
    )


def _shown(
    batches: Iterable[Any], stage: str, tasks: list[Task], group: Group, progress: OnProgress | None
) -> Iterator[Any]:
    """Reports the chief's progress, which stands for the others' too, as the shares are equal."""
    total, done, due = sum(task.end - task.start for task in tasks), 0, 0.0
    for batch in batches:
        yield batch
        done += count_examples(batch)
        if progress and group.is_chief and time.monotonic() >= due:
            due = time.monotonic() + 0.2
            progress(Progress(stage, done * group.size, total * group.size))


def _batch_size(options: Options, group: Group) -> int:
    return max(share_of_batch(options.batch_size, group.rank, group.size), 1)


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


def _card(job: Job, parts: _Assembly, spec: Any) -> Card:
    return Card(
        custom_model=job.options.custom_model,
        model_params=job.options.model_params,
        label=job.options.label,
        fill_nulls=job.options.fill_nulls,
        columns=parts.columns,
        class_names=job.data.metadata.class_names,
        inputs=len(tf.nest.flatten(_features(spec))),
    )
