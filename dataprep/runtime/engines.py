"""The table of engines. An engine decides where functions run, and knows nothing of what they do.

Every engine hands the user's code to a worker process of ours, so it behaves alike on all.
"""

from __future__ import annotations

import pkgutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, TypeVar

from dataprep.progress import OnProgress

S = TypeVar("S")
T = TypeVar("T")
R = TypeVar("R")


class EngineRow(NamedTuple):
    """start: the function that `start_engine` calls, by name, so that only its users import it.
    is_remote: whether it can use other machines, which have none of the driver's files."""

    start: str
    is_remote: bool


ENGINES = {
    "local": EngineRow("dataprep.runtime.pool:start", is_remote=False),
    "spark": EngineRow("dataprep.spark.engine:start", is_remote=True),
}


class Host(NamedTuple):
    """A place where some ranks of a group run: this machine, or a Spark task.

    address: where the other hosts reach it.
    gather: waits until every host has called it, and gives all their JSON values.
    environment: what keeps a worker to the devices that are this host's.
    """

    ranks: Sequence[int]
    cores: int
    address: str = "127.0.0.1"
    gather: Callable[[Any], list[Any]] = lambda value: [value]
    environment: Mapping[str, str] = {}
    progress: OnProgress | None = None


class Engine(Protocol):
    def run(
        self,
        function: Callable[[S, T], R],
        shared: S,
        items: Iterable[T],
        after_crash: Callable[[T, list[Any]], T | None] = ...,
    ) -> Iterator[tuple[int, R]]:
        """Yield each item's position and `function(shared, item)`, once, as they finish.

        `after_crash` is the restart policy: see `supervisor.AfterCrash`.
        """

    def default_ranks(self) -> int:
        """The size of a group when the user gives none."""

    def run_together(
        self, function: Callable[[Host], R], ranks: int, progress: OnProgress | None = None
    ) -> list[R]:
        """Deal the ranks to hosts in order, and give the results of `function` on all at once."""


def start_engine(
    name: str, workers: int | None, master: str | None, preload: str | None = None
) -> AbstractContextManager[Engine]:
    """With `preload`, local workers start now and import that module while the caller plans."""
    return pkgutil.resolve_name(ENGINES[name].start)(workers, master, preload)


def run_tasks(
    function: Callable[[S, T], R], shared: S, items: Iterable[T], *, workers: int | None = None
) -> Iterator[tuple[int, Any]]:
    """`Engine.run` on local workers that last for just these items."""
    with start_engine("local", workers, None) as engine:
        yield from engine.run(function, shared, items)
