"""How a long job reports its progress to whoever shows it."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple


class Progress(NamedTuple):
    """The state of one stage of a job.

    Attributes:
        stage: The stage's name, such as "Converting".
        done: How many units are finished.
        total: How many units there are, or None while unknown. It may be revised.
        unit: What is counted, in the plural.
    """

    stage: str
    done: int
    total: int | None
    unit: str = "records"


OnProgress = Callable[[Progress], None]
