"""`dataprep train`, `evaluate` and `predict`. Each also takes ElasticDL's names for its options."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable
from typing import Any

import click

from dataprep.runtime.engines import ENGINES
from jobs.cli.command import Result, reported, with_reader_options
from jobs.display import show_progress
from readers.options import parse_params
from readers.wording import counted

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


class _Command(click.Command):
    """Reads `--num_epochs` as `--num-epochs`."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.context_settings["token_normalize_func"] = lambda name: name.replace("_", "-")


def _option(names: str, kind: Any, help: str, **more: Any) -> Decorator:
    """An option whose default is the Python function's. `kind` is a type, or a metavar for text."""
    spellings = names.split()
    name = spellings[0].partition("/")[0].removeprefix("--").replace("-", "_")
    if kind is bool:
        more["is_flag"] = True
    else:
        more["metavar" if isinstance(kind, str) else "type"] = kind
    return click.option(*spellings, name, default=None, help=help, **more)


def _all(*decorators: Decorator) -> Decorator:
    def apply(command: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


def _data(*aliases: str) -> Decorator:
    text = "A dataset, a split of one, a table or a URL. Repeatable."
    return click.option(
        "--data", *aliases, "data", metavar="DATA", multiple=True, required=True, help=text
    )


def _renames(*roles: str) -> Decorator:
    return _all(
        *(
            _option(f"--{role.replace('_', '-')}", "NAME", f"The file's name for `{role}`.")
            for role in roles
        )
    )


_model = _all(
    _option("--model", "FILE", "The Python file with the model."),
    _option("--model-zoo", "DIR", "The folder that the file imports as `model_zoo`."),
    _option("--model-def", "MODULE.NAME", "The model inside --model-zoo, in place of --model."),
    _option("--model-params", "'A=1;B=x'", "Arguments for `custom_model`."),
    _option("--data-reader-params", "'A=1;B=x'", "Options for the reader, all in one."),
    _option("--cache-dir", "DIR", "Keep remote data here, for later epochs and runs."),
    _option("--cache-size", "SIZE", "The most that --cache-dir may hold, such as 50GB."),
    _option("--label", "COLUMN", "The column to learn, for a file with no `dataset_fn`."),
    _option("--fill-nulls", bool, "Read a null feature as 0 or '' instead of failing."),
    _option("--batch-size", int, "Examples in a step, over all workers.  [default: 32]"),
    _option("--minibatch-size", int, "Examples in a step on each worker."),
)
_workers = _all(
    _option("--workers --num-workers", int, "Processes.  [default: 1; on Spark, all that fit]"),
    _option("--engine", click.Choice(list(ENGINES)), "Where they run.  [default: local]"),
    _option("--master", "URL", "The Spark master."),
    _option("--max-restarts", int, "Restarts after a lost worker.  [default: 3]"),
    _option("--worker-timeout", float, "Seconds until a silent worker is lost.  [default: 600]"),
)
_hook = _all(
    _option("--hook", "FILE", "Put the data through this hook first, as `convert` would."),
    _option("--hook-params", "'A=1;B=x'", "Arguments for the hook."),
)
_checkpoint = _option(
    "--checkpoint --checkpoint-dir-for-init",
    "DIR",
    "The output of `train`, one of its checkpoints, or a Keras file.",
    required=True,
)


@click.command(cls=_Command)
@_data("--training-data", "--training-data-dir")
@click.option(
    "--output", metavar="DIR", required=True, help="The folder for the model and its checkpoints."
)
@click.option(
    "--eval-data",
    "--validation-data",
    "--evaluation-data-dir",
    "eval_data",
    metavar="DATA",
    multiple=True,
    help="Data to evaluate on after each epoch.",
)
@_model
@_option("--epochs --num-epochs", int, "Passes over the data.  [default: 1]")
@_option("--seed", int, "Fixes the first weights and the order of records.  [default: 0]")
@_option("--shuffle/--no-shuffle", bool, "Mix the records of the whole dataset.  [default: on]")
@_option("--window-mb", float, "The records that are mixed at once.  [default: 128]")
@_option("--records-per-task", int, "Neighbouring records that go into one window together.")
@_option("--checkpoint-steps", int, "Steps between checkpoints, beside one for each epoch.")
@_option("--keep-checkpoint-max", int, "Checkpoints to keep; 0 keeps all.  [default: 3]")
@_option("--init-from --checkpoint-dir-for-init", "PATH", "Start from these weights.")
@_option("--evaluation-steps", int, "Steps between evaluations, beside one for each epoch.")
@_option("--evaluation-throttle-secs", float, "Also evaluate by the clock, this far apart.")
@_option("--evaluation-start-delay-secs", float, "Seconds before the first of those.")
@_option(
    "--class-weights", "balanced|'CLASS=WEIGHT,...'", "Weigh each example's loss by its class."
)
@_option(
    "--jit-compile/--no-jit-compile", bool, "Compile the step with XLA.  [default: if it can be]"
)
@click.option(
    "--require",
    metavar="'val_auc>=0.7'",
    multiple=True,
    help="Fail, and export nothing, unless the final metric meets this. Repeatable.",
)
@_option("--tensorboard-log-dir", "DIR", "Write the metrics for TensorBoard here.")
@_option("--saved-model/--no-saved-model", bool, "Also export a SavedModel.  [default: on]")
@_workers
@_option(
    "--strategy", click.Choice(["allreduce", "ps"]), "How workers share.  [default: allreduce]"
)
@_option("--ps --num-ps-pods", int, "Parameter servers.  [default: 1]")
@_option("--grads-to-wait", int, "Gradients in one update.  [default: the workers]")
@_option("--sync-version-tolerance", int, "Updates that a gradient may lag.  [default: 0]")
@_option("--use-async", bool, "Apply each gradient at once.")
@_option("--lr-staleness-modulation", bool, "Divide the rate by a gradient's staleness.")
@_option("--get-model-steps", int, "Steps between a worker's reads of the model.  [default: 1]")
@_renames("custom_model", "dataset_fn", "loss", "optimizer", "eval_metrics_fn", "callbacks")
@with_reader_options
@reported
def train(**options: Any) -> Result:
    """Train a Keras model. The same command resumes a run that was cut short."""
    result = _call("train", options)
    if result.model is None:
        return Result(dataclasses.asdict(result), "The chief has finished.")
    lines = [
        f"Trained on {counted(result.records, 'example')} in {counted(result.steps, 'step')}, "
        f"to the end of epoch {result.epochs}"
        + (" (stopped early)." if result.stopped_early else "."),
        *_metric_lines(result.metrics),
        f"Model: {result.model}",
        *([f"SavedModel: {result.saved_model}"] if result.saved_model else []),
    ]
    return Result(dataclasses.asdict(result), "\n".join(lines))


@click.command(cls=_Command)
@_data("--validation-data", "--evaluation-data-dir")
@_hook
@_checkpoint
@_model
@_workers
@_renames("custom_model", "dataset_fn", "loss", "eval_metrics_fn")
@with_reader_options
@reported
def evaluate(**options: Any) -> Result:
    """Score a trained model on every record of the data."""
    result = _call("evaluate", options)
    lines = [f"Evaluated {counted(result.records, 'example')}.", *_metric_lines(result.metrics)]
    return Result(dataclasses.asdict(result), "\n".join(lines))


@click.command(cls=_Command)
@_data("--prediction-data", "--prediction-data-dir")
@_hook
@_checkpoint
@_option("--output", "DEST", "A .parquet, .csv or .tsv file, or odps://project/table.")
@_option("--key-columns --keys", "A,B", "Columns of the data to write beside the predictions.")
@_option(
    "--class-names",
    "[A,B]",
    "Add a column with the likeliest class's name: the training data's, or one of these.",
    is_flag=False,
    flag_value="",
)
@_option("--overwrite", bool, "Replace what the output holds.")
@_model
@_workers
@_renames("custom_model", "dataset_fn")
@with_reader_options
@reported
def predict(**options: Any) -> Result:
    """Write a trained model's outputs, in the order of the data."""
    result = _call("predict", options)
    return Result(dataclasses.asdict(result), f"Predicted {counted(result.records, 'record')}.")


def _call(name: str, options: dict[str, Any]) -> Any:
    # TensorFlow's own log calls a missing GPU an error. Its real errors arrive as exceptions.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    from trainer import api

    given = {key: value for key, value in options.items() if value is not None and value != ()}
    for key in given.keys() & {"data", "eval_data"}:
        given[key] = given[key][0] if len(given[key]) == 1 else list(given[key])
    if given.get("class_names") == "":
        given["class_names"] = True
    given["reader_options"] |= parse_params(
        "--data-reader-params", given.pop("data_reader_params", "")
    )
    _resolve_model(given)
    _resolve_minibatch(given)
    with show_progress() as progress:
        return getattr(api, name)(**given, progress=progress)


def _resolve_model(options: dict[str, Any]) -> None:
    zoo, definition = options.get("model_zoo"), options.pop("model_def", None)
    if "model" in options and not definition:
        return
    if "model" in options or not zoo or "." not in (definition or ""):
        raise click.UsageError(
            "Give either --model FILE, or --model-zoo DIR with --model-def MODULE.NAME."
        )
    *module, options["custom_model"] = definition.split(".")
    options["model"] = os.path.join(zoo, *module) + ".py"


def _resolve_minibatch(options: dict[str, Any]) -> None:
    from trainer.distribute.cluster import Cluster

    if (size := options.pop("minibatch_size", None)) is None:
        return
    if "batch_size" in options:
        raise click.UsageError("Give --batch-size or --minibatch-size, not both.")
    with_servers = options.get("strategy") == "ps"
    workers = options.get("workers")
    if (cluster := Cluster.from_environment()) is not None:
        workers = len(cluster.addresses.get("worker", ()) if with_servers else cluster.members)
    if workers is None and ENGINES[options.get("engine", "local")].is_remote:
        raise click.UsageError("On Spark, --minibatch-size needs --workers.")
    if with_servers:
        workers = 1 if options.get("use_async") else options.get("grads_to_wait", workers)
    options["batch_size"] = size * (workers or 1)


def _metric_lines(metrics: dict[str, Any]) -> list[str]:
    width = max(map(len, metrics), default=0)
    return [
        f"  {name:<{width}}  {value:.6g}"
        if isinstance(value, float)
        else f"  {name:<{width}}  {value}"
        for name, value in metrics.items()
    ]
