"""The options of training, evaluation and prediction, each declared once.

The Python functions pass their keywords to these classes, which check them, and the commands'
flags are built from the same declarations. The classes are small, so that each part of the trainer
takes only the options that concern it.
"""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import MISSING, dataclass, field
from typing import Any

from dataprep.runtime.engines import ENGINES
from readers.errors import UsageError
from readers.io import storage
from readers.options import (
    check_integer,
    declarations,
    integer,
    option,
    parse_list,
    parse_params,
    switch,
)
from trainer.requirements import parse_requirements

Location = str | os.PathLike[str]

BALANCED = "balanced"


def flag(name: str) -> str:
    """Return the command line's spelling of an option."""
    return "--" + name.replace("_", "-")


def _rename(role: str) -> Any:
    return option(None, f"The model file's name for `{role}`.", "NAME")


@dataclass(frozen=True, kw_only=True)
class _Checked:
    """Checks each option against its declaration."""

    def __post_init__(self) -> None:
        for name, declared in declarations(type(self)).items():
            value = getattr(self, name)
            if declared.choices and value not in declared.choices:
                choices = " or ".join(declared.choices)
                raise UsageError(f"{flag(name)} must be {choices}; got {value!r}.")
            if declared.least is not None and value is not None:
                self._set(name, check_integer(flag(name), value, least=declared.least))
            if declared.type is float and value != declared.default and not value > 0:
                raise UsageError(f"{flag(name)} must be above 0; got {value!r}.")

    def _set(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)


@dataclass(frozen=True, kw_only=True)
class WorkerOptions(_Checked):
    """How many workers there are, where they run, and what happens when one is lost."""

    workers: int | None = integer(
        "Processes.  [default: 1; on Spark, all that fit]", aliases=("--num-workers",)
    )
    engine: str = option("local", "Where the workers run.", choices=tuple(ENGINES))
    master: str | None = option(None, "The Spark master.", "URL")
    max_restarts: int = integer("Restarts after a lost worker.", default=3, least=0)
    worker_timeout: float = option(
        600, "The silence after which a worker is lost.", "SECONDS", type=float
    )
    open_ports: bool = switch("Let anyone reach TensorFlow, on a network that you trust.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.master and self.engine != "spark":
            raise UsageError("--master names a Spark cluster. Add --engine spark.")


@dataclass(frozen=True, kw_only=True)
class _Batched(_Checked):
    batch_size: int = integer("Examples in a step, over all workers.", default=32)


@dataclass(frozen=True, kw_only=True)
class EpochOptions(_Batched):
    """The options that fix the order of an epoch's records."""

    seed: int = integer("Fixes the first weights and the order of records.", default=0, least=0)
    shuffle: bool = switch("Mix the records of the whole dataset.  [default: on]", default=True)
    window_mb: float = option(128, "The records that are mixed at once.", "MB", type=float)
    records_per_task: int | None = integer("Neighbouring records that go into one window together.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.seed >= 2**32:
            raise UsageError(f"--seed must be below 2**32; got {self.seed}.")


@dataclass(frozen=True, kw_only=True)
class ScheduleOptions(_Checked):
    """When to save and evaluate inside an epoch. As in ElasticDL, an interval of 0 means never."""

    checkpoint_steps: int = integer(
        "Steps between checkpoints, beside one for each epoch.", default=0, least=0
    )
    evaluation_steps: int = integer(
        "Steps between evaluations, beside one for each epoch.", default=0, least=0
    )
    evaluation_throttle_secs: float = option(
        0, "Also evaluate by the clock, this far apart.", "SECONDS", type=float
    )
    evaluation_start_delay_secs: float = option(
        0, "The wait before the first evaluation by the clock.", "SECONDS", type=float
    )


@dataclass(frozen=True, kw_only=True)
class ServerOptions(_Checked):
    """The choice of parameter servers, and how they turn gradients into updates."""

    strategy: str = option("allreduce", "How workers share the model.", choices=("allreduce", "ps"))
    ps: int | None = integer("Parameter servers.  [default: 1]", aliases=("--num-ps-pods",))
    grads_to_wait: int | None = integer("Gradients in one update.  [default: the workers]")
    sync_version_tolerance: int = integer("Updates that a gradient may lag.", default=0, least=0)
    use_async: bool = switch("Apply each gradient at once.")
    lr_staleness_modulation: bool = switch("Divide the rate by a gradient's staleness.")
    get_model_steps: int = integer("Steps between a worker's reads of the model.", default=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.strategy != "ps":
            self._refuse("needs --strategy ps", *declarations(ServerOptions))
        elif self.use_async:
            self._refuse("can't go with --use-async", "grads_to_wait", "sync_version_tolerance")
        else:
            self._refuse("needs --use-async", "lr_staleness_modulation", "get_model_steps")

    def _refuse(self, reason: str, *names: str) -> None:
        for name in names:
            if getattr(self, name) != getattr(ServerOptions, name):
                raise UsageError(f"{flag(name)} {reason}.")


@dataclass(frozen=True, kw_only=True)
class ModelOptions(WorkerOptions, _Batched):
    """What `train`, `evaluate` and `predict` all take."""

    model: Location
    model_zoo: Location | None = option(
        None, "The folder that the file imports as `model_zoo`.", "DIR"
    )
    model_params: Mapping[str, Any] | str | None = option(
        None, "Arguments for `custom_model`.", "'A=1;B=x'"
    )
    custom_model: str | None = _rename("custom_model")
    dataset_fn: str | None = _rename("dataset_fn")
    label: str | None = option(
        None, "The column to learn, for a file with no `dataset_fn`.", "COLUMN"
    )
    fill_nulls: bool = switch("Read a null feature as 0 or '' instead of failing.")
    cache_dir: Location | None = option(
        None, "Keep remote data here, for later epochs and runs.", "DIR"
    )
    cache_size: int | str | None = option(
        None, "The most that --cache-dir may hold, such as 50GB.", "SIZE"
    )
    reader_options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    storage_options: Mapping[str, Any] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set("model", os.path.abspath(os.path.expanduser(self.model)))
        if not os.path.isfile(self.model):
            raise UsageError(f"{self.model}: no such Python file. Check --model.")
        if self.model_zoo is not None:
            self._set("model_zoo", os.path.abspath(os.path.expanduser(self.model_zoo)))
            if not os.path.isdir(self.model_zoo):
                raise UsageError(f"{self.model_zoo}: no such folder. Check --model-zoo.")
        if isinstance(self.model_params, str):
            self._set("model_params", parse_params("--model-params", self.model_params))

    @property
    def params(self) -> dict[str, Any]:
        """A copy of `model_params`, parsed."""
        assert not isinstance(self.model_params, str)
        return dict(self.model_params or {})


@dataclass(frozen=True, kw_only=True)
class _Scored(_Checked):
    loss: str | None = _rename("loss")
    eval_metrics_fn: str | None = _rename("eval_metrics_fn")
    weight: str | None = option(None, "With --label, the column of sample weights.", "COLUMN")


@dataclass(frozen=True, kw_only=True)
class TrainOptions(ServerOptions, ScheduleOptions, EpochOptions, _Scored, ModelOptions):
    """The options of `trainer.train` and `dataprep train`."""

    output: Location = option(MISSING, "The folder for the model and its checkpoints.", "DIR")
    epochs: int = integer("Passes over the data.", default=1, aliases=("--num-epochs",))
    optimizer: str | None = _rename("optimizer")
    callbacks: str | None = _rename("callbacks")
    keep_checkpoint_max: int = integer("Checkpoints to keep; 0 keeps all.", default=3, least=0)
    init_from: Location | None = option(
        None, "Start from these weights.", "PATH", aliases=("--checkpoint-dir-for-init",)
    )
    continue_from: Location | None = option(
        None, "Go on from this run's weights, optimizer and step, on new data.", "RUN"
    )
    class_weights: Mapping[int | str, float] | str | None = option(
        None, "Weigh each example's loss by its class.", "balanced|'CLASS=WEIGHT,...'"
    )
    jit_compile: bool | None = switch(
        "Compile the step with XLA.  [default: if it can be]", default=None
    )
    require: Sequence[str] | str = option(
        (),
        "Fail, and export nothing, unless the final metric meets this. Repeatable.",
        "'val_auc>=0.7'",
        is_repeatable=True,
    )
    tensorboard_log_dir: Location | None = option(
        None, "Write the metrics for TensorBoard here.", "DIR"
    )
    saved_model: bool = switch("Also export a SavedModel.  [default: on]", default=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("output", "init_from", "continue_from", "tensorboard_log_dir"):
            if (place := getattr(self, name)) is not None:
                self._set(name, storage.normalize(place))
        if self.init_from and self.continue_from:
            raise UsageError("Give --init-from or --continue-from, not both.")
        if self.continue_from == self.output:
            raise UsageError("--continue-from starts a new run. Give it an --output of its own.")
        if self.class_weights is not None:
            parse_class_weights(self.class_weights)
        parse_requirements(self.require)


@dataclass(frozen=True, kw_only=True)
class InferenceOptions(ModelOptions):
    """What `evaluate` and `predict` both take."""

    checkpoint: Location = option(
        MISSING,
        "The output of `train`, one of its checkpoints, or a Keras file.",
        "DIR",
        aliases=("--checkpoint-dir-for-init",),
    )
    hook: Location | Callable[..., Any] | None = option(
        None, "Put the data through this hook first, as `convert` would.", "FILE"
    )
    hook_params: Mapping[str, Any] | str | None = option(
        None, "Arguments for the hook.", "'A=1;B=x'"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.hook_params and self.hook is None:
            raise UsageError("--hook-params are a hook's arguments. Add --hook.")
        self._set("checkpoint", storage.normalize(self.checkpoint))


@dataclass(frozen=True, kw_only=True)
class EvaluateOptions(_Scored, InferenceOptions):
    """The options of `trainer.evaluate` and `dataprep evaluate`."""


@dataclass(frozen=True, kw_only=True)
class PredictOptions(InferenceOptions):
    """The options of `trainer.predict` and `dataprep predict`."""

    output: Location | None = option(
        None, "A .parquet, .csv or .tsv file, or odps://project/table.", "DEST"
    )
    key_columns: Sequence[str] | str = option(
        (), "Columns of the data to write beside the predictions.", "A,B", aliases=("--keys",)
    )
    class_names: Sequence[str] | str | bool = False  # True takes the training data's.
    overwrite: bool = switch("Replace what the output holds.")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set("key_columns", parse_list(self.key_columns))
        if not isinstance(self.class_names, bool):
            self._set("class_names", parse_list(self.class_names) or False)
        if self.output is None and self.class_names:
            raise UsageError("--class-names adds a column to the output. Give --output.")


def parse_class_weights(given: Mapping[Any, float] | str) -> dict[str, float] | str:
    """Return `BALANCED`, or the weights by each class's number or name, as text."""
    if given == BALANCED:
        return BALANCED
    wrong = UsageError(
        f'--class-weights takes "{BALANCED}", or classes with weights of 0 or more, each once, '
        f'as in "0=1,1=5" or "cat=2"; got {given!r}.'
    )
    try:
        if isinstance(given, str):
            entries = re.split("[,;]", given.strip().strip("{}"))
            pairs = [re.split("[=:](?=[^=:]*$)", entry) for entry in entries]
        else:
            pairs = [[str(name), str(weight)] for name, weight in given.items()]
        weights = {name.strip().strip("'\""): float(weight) for name, weight in pairs}
    except (ValueError, AttributeError):
        raise wrong from None
    if not 0 < len(weights) == len(pairs) or not all(0 <= w < math.inf for w in weights.values()):
        raise wrong
    return weights
