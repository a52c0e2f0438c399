"""The options of training, evaluation and prediction: checked once, then trusted."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from dataprep.runtime.engines import ENGINES
from readers.errors import UsageError
from readers.io import storage
from readers.options import check_integer, parse_list, parse_params
from trainer.requirements import parse_requirements

Location = str | os.PathLike[str]

BALANCED = "balanced"
_AT_LEAST = {
    "batch_size": 1,
    "workers": 1,
    "records_per_task": 1,
    "max_restarts": 0,
    "epochs": 1,
    "seed": 0,
    "checkpoint_steps": 0,
    "keep_checkpoint_max": 0,
    "evaluation_steps": 0,
    "ps": 1,
    "grads_to_wait": 1,
    "sync_version_tolerance": 0,
    "get_model_steps": 1,
}
_ONLY_WITH_SERVERS = (
    "ps",
    "grads_to_wait",
    "sync_version_tolerance",
    "use_async",
    "lr_staleness_modulation",
    "get_model_steps",
)


def flag(option: str) -> str:
    return "--" + option.replace("_", "-")


@dataclass(frozen=True, kw_only=True)
class Options:
    """What all three jobs take. docs/training.md describes each."""

    model: Location
    model_zoo: Location | None = None
    model_params: Mapping[str, Any] | str | None = None
    custom_model: str | None = None
    dataset_fn: str | None = None
    loss: str | None = None
    eval_metrics_fn: str | None = None
    label: str | None = None
    fill_nulls: bool = False
    batch_size: int = 32
    workers: int | None = None
    engine: str = "local"
    master: str | None = None
    max_restarts: int = 3
    worker_timeout: float = 600
    reader_options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    storage_options: Mapping[str, Any] | None = field(default=None, repr=False)
    cache_dir: Location | None = None
    cache_size: int | str | None = None

    def __post_init__(self) -> None:
        for name, least in _AT_LEAST.items():
            if (value := getattr(self, name, None)) is not None:
                object.__setattr__(self, name, check_integer(flag(name), value, least=least))
        self._check_choice("engine", *ENGINES)
        self._check_positive("worker_timeout")
        if self.master and self.engine != "spark":
            raise UsageError("--master names a Spark cluster. Add --engine spark.")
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

    def _set(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)

    def _check_choice(self, name: str, *choices: str) -> None:
        if (value := getattr(self, name)) not in choices:
            raise UsageError(f"{flag(name)} must be {' or '.join(choices)}; got {value!r}.")

    def _check_positive(self, name: str) -> None:
        if not (value := getattr(self, name)) > 0:
            raise UsageError(f"{flag(name)} must be above 0; got {value!r}.")

    def _normalize(self, name: str) -> None:
        if (value := getattr(self, name)) is not None:
            self._set(name, storage.normalize(value))


@dataclass(frozen=True, kw_only=True)
class Order:
    """The options that fix the order of an epoch's records."""

    batch_size: int = 32
    seed: int = 0
    shuffle: bool = True
    window_mb: float = 128
    records_per_task: int | None = None


@dataclass(frozen=True, kw_only=True)
class TrainOptions(Options, Order):
    output: Location
    optimizer: str | None = None
    callbacks: str | None = None
    epochs: int = 1
    checkpoint_steps: int = 0
    keep_checkpoint_max: int = 3
    init_from: Location | None = None
    evaluation_steps: int = 0
    evaluation_start_delay_secs: float = 0
    evaluation_throttle_secs: float = 0
    tensorboard_log_dir: Location | None = None
    saved_model: bool = True
    class_weights: Mapping[int | str, float] | str | None = None
    jit_compile: bool | None = None
    require: Sequence[str] | str = ()
    strategy: str = "allreduce"
    ps: int | None = None
    grads_to_wait: int | None = None
    sync_version_tolerance: int = 0
    use_async: bool = False
    lr_staleness_modulation: bool = False
    get_model_steps: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_choice("strategy", "allreduce", "ps")
        self._check_positive("window_mb")
        for name in ("output", "init_from", "tensorboard_log_dir"):
            self._normalize(name)
        if self.class_weights is not None:
            parse_class_weights(self.class_weights)
        parse_requirements(self.require)
        if self.seed >= 2**32:
            raise UsageError(f"--seed must be below 2**32; got {self.seed}.")
        for name in ("evaluation_start_delay_secs", "evaluation_throttle_secs"):
            if getattr(self, name):
                self._check_positive(name)
        if self.strategy != "ps":
            for one in fields(self):
                if one.name in _ONLY_WITH_SERVERS and getattr(self, one.name) != one.default:
                    raise UsageError(f"{flag(one.name)} needs --strategy ps.")


@dataclass(frozen=True, kw_only=True)
class EvaluateOptions(Options):
    checkpoint: Location
    hook: Location | Callable[..., Any] | None = None
    hook_params: Mapping[str, Any] | str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.hook_params and self.hook is None:
            raise UsageError("--hook-params are a hook's arguments. Add --hook.")
        self._normalize("checkpoint")


@dataclass(frozen=True, kw_only=True)
class PredictOptions(EvaluateOptions):
    output: Location | None = None
    key_columns: Sequence[str] | str = ()
    class_names: Sequence[str] | str | bool = False
    overwrite: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set("key_columns", parse_list(self.key_columns))
        if not isinstance(self.class_names, bool):
            self._set("class_names", parse_list(self.class_names))
        if self.output is None and self.class_names:
            raise UsageError("--class-names adds a column to the output. Give --output.")


def parse_class_weights(given: Mapping[Any, float] | str) -> dict[str, float] | str:
    """`BALANCED`, or the weights by the number or the name of each class, as text."""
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
