"""What `train`, `evaluate` and `predict` return."""

from dataclasses import dataclass, field
from typing import Any

# A metric's value is a float, or a list of floats such as one score for each class.
Metrics = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class TrainResult:
    """The outcome of `train`.

    A process that only served the chief of a parameter-server job gets an empty result.

    Attributes:
        records: The examples trained on, over all epochs and any earlier runs that were resumed.
        metrics: The last epoch's metrics, with `val_` before those of the evaluation data.
        epochs: The number of finished epochs.
        steps: The number of updates made, with those of the runs that this one continues.
        history: The `epoch`, `step`, `records` and `metrics` of each epoch.
        resumed_from_step: The step of the checkpoint that the run began from, if there was one.
        stopped_early: Whether a callback ended the training.
        model: The path of `model.keras`.
        saved_model: The path of the SavedModel, or None if none was written.
    """

    records: int = 0
    metrics: Metrics = field(default_factory=dict)
    epochs: int = 0
    steps: int = 0
    history: list[dict[str, Any]] = field(default_factory=list)
    resumed_from_step: int | None = None
    stopped_early: bool = False
    model: str | None = None
    saved_model: str | None = None


@dataclass(frozen=True, kw_only=True)
class EvaluateResult:
    """The outcome of `evaluate`.

    Attributes:
        records: The number of examples that were evaluated.
        metrics: The loss and each metric, by name.
        dropped: With `hook`, the inputs for which it gave no record, and which the metrics lack.
    """

    records: int
    metrics: Metrics
    dropped: int = 0


@dataclass(frozen=True, kw_only=True)
class PredictResult:
    """The outcome of `predict`.

    Attributes:
        records: The number of predictions.
        escaped: For each CSV column, how many cells got an apostrophe to keep them text.
    """

    records: int
    escaped: dict[str, int]
