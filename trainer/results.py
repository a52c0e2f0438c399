"""What `train`, `evaluate` and `predict` return."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class TrainResult:
    """records: the examples trained on, over all epochs and any earlier runs that were resumed.
    metrics: those of the last epoch, with `val_` before those of the evaluation data.
    history: the `epoch`, `step`, `records` and `metrics` of each epoch.
    model, saved_model: the paths of the exports; None for one that was not made.

    A process that only served the chief of a parameter-server job has an empty result."""

    records: int = 0
    metrics: dict[str, Any] = field(default_factory=dict)
    epochs: int = 0
    steps: int = 0
    history: list[dict[str, Any]] = field(default_factory=list)
    resumed_from_step: int | None = None
    stopped_early: bool = False
    model: str | None = None
    saved_model: str | None = None


@dataclass(frozen=True, kw_only=True)
class EvaluateResult:
    records: int
    metrics: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class PredictResult:
    """escaped: for each CSV column, how many cells got an apostrophe to keep them text."""

    records: int
    escaped: dict[str, int]
