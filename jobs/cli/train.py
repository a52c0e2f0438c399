"""`dataprep train`, `evaluate` and `predict`. Each also takes ElasticDL's names for its options."""

from __future__ import annotations

import dataclasses
import os
from typing import Any

import click

from dataprep.display import show_progress
from dataprep.runtime.engines import ENGINES
from jobs.cli.command import (
    Decorator,
    Result,
    reported,
    stacked,
    with_declared_options,
    with_reader_options,
)
from readers.options import parse_params
from readers.wording import counted
from trainer.options import EvaluateOptions, PredictOptions, TrainOptions
from trainer.results import Metrics


class _Command(click.Command):
    """Reads `--num_epochs` as `--num-epochs`."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.context_settings["token_normalize_func"] = lambda name: name.replace("_", "-")


def _data(*aliases: str) -> Decorator:
    text = "A dataset, a split of one, a table or a URL. Repeatable."
    return click.option(
        "--data", *aliases, "data", metavar="DATA", multiple=True, required=True, help=text
    )


# `--model`, and ElasticDL's flags that `_call` translates into other options.
_with_spellings = stacked(
    click.option("--model", metavar="FILE", help="The Python file with the model."),
    click.option(
        "--model-def",
        metavar="MODULE.NAME",
        help="The model inside --model-zoo, in place of --model.",
    ),
    click.option("--data-reader-params", metavar="'A=1;B=x'", help="Options for the reader."),
    click.option("--minibatch-size", type=int, help="Examples in a step on each worker."),
)


@click.command(cls=_Command)
@_data("--training-data", "--training-data-dir")
@click.option(
    "--eval-data",
    "--validation-data",
    "--evaluation-data-dir",
    "eval_data",
    metavar="DATA",
    multiple=True,
    help="Data to evaluate on after each epoch.",
)
@_with_spellings
@with_declared_options(TrainOptions)
@with_reader_options
@reported
def train(**options: Any) -> Result:
    """Train a Keras model. The same command resumes a run that was cut short."""
    result = _call("train", options)
    if result.model is None:
        return Result(dataclasses.asdict(result), "The chief has finished.")
    lines = [
        f"Trained on {counted(result.records, 'example')} to the end of epoch {result.epochs}, "
        f"at step {result.steps:,}" + (" (stopped early)." if result.stopped_early else "."),
        *_metric_lines(result.metrics),
        f"Model: {result.model}",
        *([f"SavedModel: {result.saved_model}"] if result.saved_model else []),
    ]
    return Result(dataclasses.asdict(result), "\n".join(lines))


@click.command(cls=_Command)
@_data("--validation-data", "--evaluation-data-dir")
@_with_spellings
@with_declared_options(EvaluateOptions)
@with_reader_options
@reported
def evaluate(**options: Any) -> Result:
    """Score a trained model on every record of the data."""
    result = _call("evaluate", options)
    lines = [f"Evaluated {counted(result.records, 'example')}.", *_metric_lines(result.metrics)]
    if result.dropped:
        lines.append(f"The hook left out {counted(result.dropped, 'input')}.")
    return Result(dataclasses.asdict(result), "\n".join(lines))


@click.command(cls=_Command)
@_data("--prediction-data", "--prediction-data-dir")
@_with_spellings
@with_declared_options(PredictOptions)
@click.option(
    "--class-names",
    metavar="[A,B]",
    is_flag=False,
    flag_value="",
    callback=lambda context, option, names: True if names == "" else names,
    help="Add a column with the likeliest class's name: the training data's, or one of these.",
)
@with_reader_options
@reported
def predict(**options: Any) -> Result:
    """Write a trained model's outputs, in the order of the data."""
    result = _call("predict", options)
    return Result(dataclasses.asdict(result), f"Predicted {counted(result.records, 'record')}.")


def _call(name: str, options: dict[str, Any]) -> Any:
    """Call the trainer's function `name` with the options that the command line gave."""
    # TensorFlow's own log calls a missing GPU an error. Its real errors arrive as exceptions.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    from trainer import api

    given = {key: value for key, value in options.items() if value is not None and value != ()}
    for key in given.keys() & {"data", "eval_data"}:
        given[key] = given[key][0] if len(given[key]) == 1 else list(given[key])
    given["reader_options"] |= parse_params(
        "--data-reader-params", given.pop("data_reader_params", "")
    )
    _resolve_model(given)
    _resolve_minibatch(given)
    with show_progress() as progress:
        return getattr(api, name)(**given, progress=progress)


def _resolve_model(options: dict[str, Any]) -> None:
    """Translate `--model-def` into `model` and `custom_model`."""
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
    """Translate `--minibatch-size`, which is for each worker, into `batch_size`."""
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


def _metric_lines(metrics: Metrics) -> list[str]:
    width = max(map(len, metrics), default=0)
    return [
        f"  {name:<{width}}  {value:.6g}"
        if isinstance(value, float)
        else f"  {name:<{width}}  {value}"
        for name, value in metrics.items()
    ]
