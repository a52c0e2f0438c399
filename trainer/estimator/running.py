"""Starts a plan in this process or in a launched worker. TensorFlow is imported only then."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from trainer.estimator.plan import Outcome, Packed, Plan, SparkData, Spool


def work(payload: tuple[Packed, dict[str, Spool]], group: Any, progress: Any) -> Outcome:
    """What each launched worker runs."""
    from trainer.estimator.worker import carry_out

    packed, spools = payload
    plan = packed.unpack()
    spooled = {role: SparkData(one.columns, spools[role]) for role, one in _on_spark(plan)}
    with _logging(plan.verbose):
        return carry_out(replace(plan, data=plan.data | spooled), group)


def _on_spark(plan: Plan) -> list[tuple[str, SparkData]]:
    return [(role, one) for role, one in plan.data.items() if isinstance(one, SparkData)]


def work_here(plan: Plan) -> Outcome:
    """One worker needs no process of its own, which would spend seconds on imports."""
    from trainer.estimator.worker import carry_out
    from trainer.group import Group

    with _logging(plan.verbose):
        return carry_out(plan, Group())


@contextlib.contextmanager
def _logging(verbose: bool) -> Iterator[None]:
    log = logging.getLogger("dataprep")
    level, handler = log.level, logging.StreamHandler()
    log.setLevel(logging.INFO if verbose else logging.WARNING)
    if not log.hasHandlers():
        log.addHandler(handler)
    try:
        yield
    finally:
        log.setLevel(level)
        log.removeHandler(handler)
