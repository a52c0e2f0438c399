"""Engines run tasks and know nothing of what is in them. This one is local; `dataprep.spark` has
the other. Both hand each task to a worker process of ours, so tasks behave alike on both."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol, TypeVar

from dataprep.runtime.pool import AfterCrash, Pool, retry_twice

S = TypeVar("S")
T = TypeVar("T")
R = TypeVar("R")


class Engine(Protocol):
    def run(
        self,
        function: Callable[[S, T], R],
        shared: S,
        items: Iterable[T],
        after_crash: AfterCrash = retry_twice,
    ) -> Iterator[tuple[int, R]]:
        """Yield each item's position and `function(shared, item)`, once, as they finish."""


@contextlib.contextmanager
def start_engine(name: str, workers: int | None, master: str | None) -> Iterator[Engine]:
    if name == "spark":
        from dataprep.spark.context import spark_context
        from dataprep.spark.engine import SparkEngine

        with spark_context(master, workers) as context:
            yield SparkEngine(context, workers)
    else:
        with Pool(workers) as pool:
            yield pool


def run_tasks(
    function: Callable[[S, T], R], shared: S, items: Iterable[T], *, workers: int | None = None
) -> Iterator[tuple[int, Any]]:
    """`Engine.run` on local workers that last for just these items."""
    with Pool(workers) as pool:
        yield from pool.run(function, shared, items)
