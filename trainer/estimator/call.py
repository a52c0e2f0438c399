"""One call of an Estimator, as its workers get it."""

from __future__ import annotations

import pickle
import sys
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import cloudpickle

from readers.base import Reader
from readers.errors import DataprepError
from trainer.estimator.columns import ColumnChoice
from trainer.estimator.state import EstimatorState
from trainer.mode import Mode
from trainer.results import Metrics

if TYPE_CHECKING:
    import keras
    import tensorflow as tf

Config = dict[str, Any]


@dataclass(frozen=True)
class ModelMaker:
    """All that a process needs to make an Estimator's model in its current state."""

    model_creator: Callable[[Config], keras.Model]
    compile_args_creator: Callable[[Config], dict[str, Any]] | None
    config: Config
    seed: int
    state: EstimatorState | None = None

    @property
    def epochs_done(self) -> int:
        return self.state.epochs if self.state else 0


class ReaderData(NamedTuple):
    reader: Reader
    columns: ColumnChoice
    dataset_fn: Callable[..., tf.data.Dataset] | None


class CreatorData(NamedTuple):
    creator: Callable[..., tf.data.Dataset]
    config: Config


class SparkData(NamedTuple):
    """A DataFrame or `XShards`. The rows reach each worker apart from the call, through `spool`."""

    columns: ColumnChoice


Data = ReaderData | CreatorData | SparkData


@dataclass(frozen=True, kw_only=True)
class EstimatorCall:
    """The checked arguments of `fit`, `evaluate` or `predict`.

    Attributes:
        data: The data for each mode that the call has.
        steps: The most batches to take in each mode, or None for all of them.
        validated_epochs: The epochs, counted from 1, that end with an evaluation. None is all.
    """

    maker: ModelMaker
    batch_size: int
    data: Mapping[Mode, Data]
    steps: Mapping[Mode, int | None]
    verbose: bool = False
    epochs: int = 1
    shuffle: bool = False
    callbacks: Sequence[keras.callbacks.Callback] = ()
    class_weight: Mapping[int, float] = field(default_factory=dict)
    validated_epochs: Container[int] | None = None

    def __reduce__(self) -> tuple[Callable[..., EstimatorCall], tuple[list[str], bytes]]:
        # The creators' module may lie beside the caller's script, so the import path goes along.
        try:
            return _unpack, (sys.path, cloudpickle.dumps(vars(self)))
        except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
            raise DataprepError(
                f"The creators, config and callbacks can't be sent to the workers: {error}. "
                "Make models, datasets and open files inside the creators, not outside them."
            ) from error


def _unpack(import_path: list[str], content: bytes) -> EstimatorCall:
    sys.path += [folder for folder in import_path if folder not in sys.path]
    return EstimatorCall(**pickle.loads(content))


class CallOutcome(NamedTuple):
    """A worker's result. Only the chief of a `fit` has a `state`."""

    metrics: Metrics
    state: EstimatorState | None = None


class OrcaMetrics(dict[str, Any]):
    """What `fit` and `evaluate` return. Orca's keys for the validation metrics find them too."""

    def __missing__(self, key: str) -> Any:
        is_loss = key == "results"
        ours = "validation_loss" if is_loss else str(key).replace("train_val_", "validation_")
        if ours not in self:
            raise KeyError(key)
        return self[ours]
