"""`--require "val_auc>=0.7"`: bounds on the final metrics that a run must meet."""

from __future__ import annotations

import operator
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from readers.errors import DataprepError, UsageError

_COMPARISONS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
_FORM = re.compile(
    r"\s*([^<>=]*[^<>=\s])\s*([<>]=?)\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*", re.I
)


class RequirementError(DataprepError):
    """A trained model fell short of `--require`."""

    kind = "gate"


class Requirement(NamedTuple):
    metric: str
    comparison: str
    bound: float

    def __str__(self) -> str:
        return f"{self.metric}{self.comparison}{self.bound}"


def parse_requirements(given: str | Iterable[str | Requirement] | None) -> tuple[Requirement, ...]:
    """Parse the values of `--require`. A value may hold several, between commas or semicolons."""
    requirements = []
    for text in [given] if isinstance(given, str) else map(str, given or ()):
        for one in re.split("[,;]", text):
            if not (match := _FORM.fullmatch(one)):
                raise UsageError(
                    f"--require takes a metric, one of >=, <=, > and <, and a number; got {one!r}. "
                    'In a shell, quote it: --require "val_auc>=0.7".'
                )
            requirements.append(Requirement(match[1], match[2], float(match[3])))
    return tuple(requirements)


def check_names(requirements: Iterable[Requirement], names: Collection[str]) -> None:
    """Refuse a requirement on a metric that is not among `names`."""
    for one in requirements:
        if one.metric not in names:
            lacks_data = one.metric.startswith("val_") and "val_loss" not in names
            raise DataprepError(
                f"--require {one} names no metric of this run, which has {', '.join(names)}. "
                + ("Give --eval-data." if lacks_data else "Name one of those.")
            )


def find_shortfall(requirements: Collection[Requirement], metrics: Mapping[str, Any]) -> str | None:
    """Describe each requirement that `metrics` fall short of, or return None if all are met."""
    check_names(requirements, metrics)
    shortfalls = []
    for one in requirements:
        value = metrics[one.metric]
        if not isinstance(value, int | float):
            raise DataprepError(f"--require {one} needs a single number; the metric is {value}.")
        if not _COMPARISONS[one.comparison](value, one.bound):
            shortfalls.append(f"{one.metric} is {value:.7g}, and --require asks for {one}")
    return "; ".join(shortfalls) or None
