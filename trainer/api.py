"""`train`, `evaluate` and `predict`, which check a job, open its data and launch its workers."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import os
from typing import Any, TypeVar

from dataprep.display import show_if_watched
from dataprep.hooked import HookedReader
from dataprep.progress import OnProgress
from dataprep.runtime.engines import ENGINES
from dataprep.runtime.userfile import Bundle
from readers.base import Reader
from readers.errors import DataprepError, UsageError
from readers.io import storage
from readers.registry import Source
from readers.tables.base import check_columns
from trainer.data.opening import job_opener, reaching, scored_source
from trainer.data.sources import (
    Selection,
    column_names,
    open_data,
    open_for_scoring,
    open_for_training,
)
from trainer.distribute import ps
from trainer.distribute.cluster import Cluster
from trainer.distribute.launch import EntryPoint, follow_cluster, launch
from trainer.model.starting import find_start, resumed_card, starting_card
from trainer.options import (
    EvaluateOptions,
    InferenceOptions,
    Location,
    ModelOptions,
    PredictOptions,
    TrainOptions,
)
from trainer.outputs import open_destination
from trainer.randomness import preserving_random_state
from trainer.results import EvaluateResult, PredictResult, TrainResult
from trainer.store.card import Card, check_classes
from trainer.store.checkpoints import find_weights
from trainer.store.versions import resumed_data
from trainer.training.job import ModelJob, token_in

Scoring = TypeVar("Scoring", bound=InferenceOptions)
Options = TypeVar("Options", bound=ModelOptions)
log = logging.getLogger("dataprep")


@preserving_random_state()
def train(
    model: Location,
    data: Source,
    output: Location,
    *,
    eval_data: Source | None = None,
    progress: OnProgress | None = None,
    **options: Any,
) -> TrainResult:
    r"""Train a Keras model into the folder `output`, or resume the training that is there.

    Args:
        model: The Python file that defines `custom_model`, and usually `optimizer`, `loss` and
            `dataset_fn`.
        data: A dataset, one of its splits, a table, a URL, a list of those, or a reader.
        output: The folder or URL for the checkpoints, the history and the exported model.
        eval_data: Data to evaluate on after each epoch. For a split dataset, the default is its
            validation split.
        progress: A function that is called with the progress of each stage. Without one, a terminal
            or a notebook shows the progress and each epoch's metrics.
        **options: Any option of `dataprep train`, with underscores, such as `epochs`, `batch_size`,
            `label`, `continue_from` and `workers`. `reader_options` and `storage_options` take
            dicts of settings for the reader and for the stores.

    Returns:
        The counts of examples and steps, the metrics of each epoch, and the paths of the exports.

    Raises:
        DataprepError: An option or the data is invalid, the model file's code failed, `output`
            holds another run, the training diverged, or a metric fell short of `require`.

    Example:
        >>> import pathlib
        >>> import pyarrow as pa, pyarrow.parquet as pq
        >>> import trainer
        >>> pq.write_table(pa.table({"x": [0.0, 1.0], "y": [1.0, 3.0]}), "line.parquet")
        >>> _ = pathlib.Path("line.py").write_text(
        ...     "import keras\n"
        ...     "optimizer, loss = 'sgd', 'mse'\n"
        ...     "def custom_model(): return keras.Sequential([keras.layers.Dense(1)])\n"
        ... )
        >>> result = trainer.train(
        ...     "line.py", "line.parquet", "run", label="y", epochs=3, saved_model=False
        ... )
        >>> result.epochs, result.records, list(result.metrics)
        (3, 6, ['loss'])
    """
    checked = TrainOptions(model=model, output=output, **options)
    if checked.strategy == "ps" and ps.serve_if_asked(checked):
        return TrainResult()
    with contextlib.ExitStack() as stack:
        places = (checked.init_from, checked.continue_from, checked.tensorboard_log_dir)
        stack.enter_context(reaching(checked, data, checked.output, *places))
        progress = stack.enter_context(show_if_watched(progress))
        resumed = resumed_card(checked)
        start = None if resumed else find_start(checked)
        if start and start.checkpoint:
            checked = _as_in(start.card, checked)
        elif resumed and resumed.continued_from:
            checked = _as_in(resumed, checked)
        code = _code(checked)
        reader, eval_reader = _training_data(checked, code, data, eval_data)
        reader, eval_reader = resumed_data(str(checked.output), reader, eval_reader)
        card = starting_card(checked, code, reader, resumed, start, progress)
        is_remote = ENGINES[checked.engine].is_remote
        token = stack.enter_context(token_in(str(checked.output))) if is_remote else None
        job = ModelJob(checked, reader, eval_reader, card, _shipped(checked, code), token, start)
        if checked.strategy == "ps":
            return ps.train(job, progress)
        return _run("trainer.distribute.allreduce:train", job, checked, progress)


def _training_data(
    options: TrainOptions, code: Bundle, data: Source, eval_data: Source | None
) -> tuple[Reader, Reader | None]:
    opener = job_opener(options, code)
    reader, own_split = open_for_training(data, opener)
    if eval_data is None and (eval_data := own_split):
        log.info("Evaluating on its split %r.", storage.basename(eval_data))
    if eval_data is None:
        if options.evaluation_steps or options.evaluation_throttle_secs:
            raise DataprepError("Evaluation during training needs data. Give --eval-data.")
        return reader, None
    eval_reader = open_for_scoring(eval_data, opener)
    check_classes(reader.metadata.class_names, eval_reader)
    return reader, eval_reader


@preserving_random_state()
def evaluate(
    model: Location,
    checkpoint: Location,
    data: Source,
    *,
    progress: OnProgress | None = None,
    **options: Any,
) -> EvaluateResult:
    r"""Compute a trained model's loss and metrics over every record of `data`.

    Args:
        model: The Python file that the model was trained with.
        checkpoint: The output folder of `train`, one of its checkpoints, or a Keras file.
        data: A dataset or one of its splits, a table, a URL, a list of those, or a reader.
        progress: A function that is called with the progress of each stage.
        **options: Any option of `dataprep evaluate`, with underscores, such as `batch_size`, `hook`
            and `workers`. `label` and `model_params` default to those of the training.

    Returns:
        The number of examples, and the loss and each metric by name.

    Raises:
        DataprepError: An option or the data is invalid, the model file's code failed, or the
            weights or the preprocessing differ from the training's.

    Example:
        >>> import pathlib
        >>> import pyarrow as pa, pyarrow.parquet as pq
        >>> import trainer
        >>> pq.write_table(pa.table({"x": [0.0, 1.0], "y": [1.0, 3.0]}), "line.parquet")
        >>> _ = pathlib.Path("line.py").write_text(
        ...     "import keras\n"
        ...     "optimizer, loss = 'sgd', 'mse'\n"
        ...     "def custom_model(): return keras.Sequential([keras.layers.Dense(1)])\n"
        ... )
        >>> _ = trainer.train("line.py", "line.parquet", "run", label="y", saved_model=False)
        >>> result = trainer.evaluate("line.py", "run", "line.parquet")
        >>> result.records, list(result.metrics)
        (2, ['loss'])
    """
    checked = EvaluateOptions(model=model, checkpoint=checkpoint, **options)
    with reaching(checked, data, checked.checkpoint):
        weight = checked.weight
        checked, card = _as_trained(checked)
        code = _code(checked)
        with scored_source(data, checked, card, progress) as source:
            reader = open_for_scoring(source, job_opener(checked, code))
            check_classes(card.class_names, reader)
            if weight:  # The training's column of weights may be absent, but not one that is named.
                check_columns([weight], column_names(reader))
            job = _scoring_job(checked, reader, card, code)
            result = _run("trainer.training.evaluation:run_evaluation", job, checked, progress)
    dropped = source.conversion.dropped if isinstance(source, HookedReader) else 0
    return dataclasses.replace(result, dropped=dropped)


@preserving_random_state()
def predict(
    model: Location,
    checkpoint: Location,
    data: Source,
    output: Location | None = None,
    *,
    progress: OnProgress | None = None,
    **options: Any,
) -> PredictResult:
    r"""Write a trained model's outputs for every record of `data`, in the order of the data.

    Args:
        model: The Python file that the model was trained with.
        checkpoint: The output folder of `train`, one of its checkpoints, or a Keras file.
        data: A dataset or one of its splits, a table, a URL, a list of those, or a reader.
        output: A Parquet, CSV or TSV file, or an `odps://` table. Without it, the outputs go to the
            model file's `PredictionOutputsProcessor`.
        progress: A function that is called with the progress of each stage.
        **options: Any option of `dataprep predict`, with underscores, such as `key_columns`,
            `class_names`, `overwrite` and `workers`.

    Returns:
        The number of predictions, and of CSV cells that were escaped to keep them text.

    Raises:
        DataprepError: An option or the data is invalid, the model file's code failed, the weights
            or the preprocessing differ from the training's, or `output` exists already.

    Example:
        >>> import pathlib
        >>> import pyarrow as pa, pyarrow.parquet as pq
        >>> import trainer
        >>> pq.write_table(pa.table({"x": [0.0, 1.0], "y": [1.0, 3.0]}), "line.parquet")
        >>> _ = pathlib.Path("line.py").write_text(
        ...     "import keras\n"
        ...     "optimizer, loss = 'sgd', 'mse'\n"
        ...     "def custom_model(): return keras.Sequential([keras.layers.Dense(1)])\n"
        ... )
        >>> _ = trainer.train("line.py", "line.parquet", "run", label="y", saved_model=False)
        >>> trainer.predict("line.py", "run", "line.parquet", "y.parquet", key_columns="x").records
        2
        >>> pq.read_table("y.parquet").column_names
        ['x', 'prediction']
    """
    checked = PredictOptions(model=model, checkpoint=checkpoint, output=output, **options)
    if Cluster.from_environment() is not None:
        raise DataprepError(
            "predict needs one process that commits the output, and TF_CONFIG has none. "
            "Unset it, and use --workers or --engine spark."
        )
    with contextlib.ExitStack() as stack:
        stack.enter_context(reaching(checked, data, checked.checkpoint, output))
        named = str(checked.checkpoint)
        checked, card = _as_trained(checked)
        card.check_accepted(named)
        if checked.class_names is True:
            checked = dataclasses.replace(checked, class_names=_trained_classes(card))
        code = _code(checked)
        processor = None
        if output is None:
            processor = getattr(code.load(), "PredictionOutputsProcessor", None)
            # What a processor has done can't be undone, so a restart would repeat it.
            checked = dataclasses.replace(checked, max_restarts=0)
        destination = stack.enter_context(
            open_destination(output, processor=processor, overwrite=checked.overwrite)
        )
        source = stack.enter_context(scored_source(data, checked, card, progress))
        reader = open_data(source, job_opener(checked, code))
        keys = Selection(reader, checked.key_columns) if checked.key_columns else None
        job = _scoring_job(checked, reader, card, code)
        entry = EntryPoint("trainer.training.prediction:run_prediction")
        counts = launch(entry, (job, keys, destination), checked, progress, reads=job.data_paths())
        written = destination.commit(range(len(counts)))
    return PredictResult(records=sum(counts), escaped=written.escaped)


def _trained_classes(card: Card) -> list[str]:
    if not card.class_names:
        raise UsageError(
            "The training data had no class names. List them in the order of their labels: "
            "--class-names cat,dog."
        )
    return card.class_names


def _scoring_job(options: Scoring, data: Reader, card: Card, code: Bundle) -> ModelJob[Scoring]:
    # The hook has run, and a function might not pickle.
    options = dataclasses.replace(options, hook=None, hook_params=None)
    return ModelJob(options, data, card=card, bundle=_shipped(options, code))


def _as_trained(options: Scoring) -> tuple[Scoring, Card]:
    """Find the trained model, and return the options as its card completes them, and the card."""
    weights = find_weights(str(options.checkpoint))
    card = Card.beside(weights)
    return _as_in(card, dataclasses.replace(options, checkpoint=weights)), card


def _as_in(card: Card, options: Options) -> Options:
    """Fill in the options that weren't given from the `card` of an earlier training."""
    if missing := [name for name in card.withheld_params if name not in options.params]:
        raise UsageError(
            f"The model was trained with --model-params {', '.join(missing)}. Such values may be "
            "secrets, so they were not stored. Give them again."
        )
    completed = dataclasses.replace(
        options,
        custom_model=options.custom_model or card.custom_model,
        model_params=(card.model_params or {}) | options.params,
        label=options.label or (None if options.dataset_fn else card.label),
        fill_nulls=options.fill_nulls or card.fill_nulls,
    )
    if completed.label and getattr(options, "weight", "") is None:
        return dataclasses.replace(completed, weight=card.weight)  # type: ignore[call-arg]
    return completed


def _code(options: ModelOptions) -> Bundle:
    return Bundle.of(options.model, os.fspath(options.model_zoo) if options.model_zoo else None)


def _shipped(options: ModelOptions, code: Bundle) -> Bundle | None:
    """Return the code to send to workers on other machines, or None if all are local."""
    if not ENGINES[options.engine].is_remote:
        return None
    code.announce("the executors")
    return code


def _run(
    name: str, payload: ModelJob[Any], options: ModelOptions, progress: OnProgress | None
) -> Any:
    """Run the function `name` in the workers, and return the first one's result, or this one's."""
    if (cluster := Cluster.from_environment()) is not None:
        return follow_cluster(cluster, EntryPoint(name), payload, options, progress)
    return launch(EntryPoint(name), payload, options, progress, reads=payload.data_paths())[0]
