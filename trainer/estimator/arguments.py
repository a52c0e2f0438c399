"""Checks the arguments of an Estimator's calls, other than the data."""

from __future__ import annotations

import math
import sys
from collections.abc import Container, Mapping
from numbers import Integral, Real

from readers.errors import DataprepError
from readers.options import check_integer


def limit(name: str, value: int | None) -> int | None:
    return None if value is None else check_integer(name, value, least=1)


def class_weights(given: Mapping[int, float] | None) -> dict[int, float]:
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(
        isinstance(number, Integral) and isinstance(weight, Real) and 0 <= float(weight) < math.inf
        for number, weight in given.items()
    ):
        raise DataprepError(
            "class_weight must map each class's number to a weight of 0 or more, as in "
            f"{{0: 1, 1: 9.5}}; got {given!r:.80}."
        )
    return {int(number): float(weight) for number, weight in given.items()}


def validated_epochs(frequency: int | Container[int]) -> Container[int]:
    """Return the epochs, counted from 1, after which `validation_freq` asks for an evaluation."""
    if isinstance(frequency, Container) and not isinstance(frequency, str):
        return frequency
    return range(0, sys.maxsize, check_integer("validation_freq", frequency, least=1))
