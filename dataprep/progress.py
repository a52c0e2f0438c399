"""How a long job reports its progress to whoever shows it."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple


class Progress(NamedTuple):
    """`done` of `total` units of one stage. The total is None while unknown, and may be revised."""

    stage: str
    done: int
    total: int | None
    unit: str = "records"


OnProgress = Callable[[Progress], None]
