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
    """An engine's entry in `ENGINES`.

    Attributes:
        start: The name of the function that starts the engine, which is imported on first use.
        is_remote: True if the engine can use other machines, which lack the driver's files.
    """

    start: str
    is_remote: bool


ENGINES = {
    "local": EngineRow("dataprep.runtime.pool:start", is_remote=False),
    "spark": EngineRow("dataprep.spark.engine:start", is_remote=True),
}


class Host(NamedTuple):
    """A place where some ranks of a group run: this machine, or a Spark task.

    Attributes:
        address: Where the other hosts reach this one.
        gather: Waits until every host has called it, and returns the JSON values of all.
        environment: The variables that keep a worker to this host's devices.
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

    def check_paths(self, sources: Iterable[str], folder: str | None = None) -> None:
        """Raise if workers couldn't read the local files among `sources`, or write to `folder`.

        A source may be a file, a folder, or a name that is no path. `folder` may be created.
        """

    def default_ranks(self) -> int:
        """Return the number of ranks to use when the user gives none."""

    def run_together(
        self, function: Callable[[Host], R], ranks: int, progress: OnProgress | None = None
    ) -> list[R]:
        """Deal the ranks to hosts in order, and run `function` on all hosts at once."""


def start_engine(
    name: str, workers: int | None, master: str | None, preload: str | None = None
) -> AbstractContextManager[Engine]:
    """Start the engine `name`. Local workers import `preload` while the caller plans."""
    return pkgutil.resolve_name(ENGINES[name].start)(workers, master, preload)


def run_tasks(
    function: Callable[[S, T], R], shared: S, items: Iterable[T], *, workers: int | None = None
) -> Iterator[tuple[int, R]]:
    """Run the items as `Engine.run` does, on local workers that are started just for them."""
    with start_engine("local", workers, None) as engine:
        yield from engine.run(function, shared, items)
