"""Waits for workers' results, and asks a restart policy what to do when one dies or hangs."""

from __future__ import annotations

import collections
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.connection import wait
from typing import Any, TypeVar

from dataprep.progress import OnProgress, Progress
from dataprep.runtime.processes import Call, Crash, Worker
from dataprep.runtime.worker import Failure, Reply
from readers.errors import DataprepError

T = TypeVar("T")

# The restart policy. Given a call's item and all its crashes so far, it gives the item for a fresh
# worker, or None to give that call up. It raises `WorkerLostError` to have all start again.
AfterCrash = Callable[[Any, list[Crash]], Any]

_POLL_SECONDS = 0.1
# Peers notice a failure too, and may report it before the worker that has the cause.
_SECONDS_FOR_THE_CAUSE = 2


class WorkerLostError(DataprepError):
    """A worker died or stopped answering."""


def retry_twice(item: Any, crashes: list[Crash]) -> Any:
    return item if len(crashes) <= 2 else None


def supervise(
    calls: Mapping[Worker, Call], after_crash: AfterCrash, progress: OnProgress | None = None
) -> Iterator[tuple[Any, Any]]:
    """Run the calls side by side, and yield each one's item and result. Raises the first error."""
    running = dict(calls)
    crashes: dict[Worker, list[Crash]] = collections.defaultdict(list)
    complaint, deadline = None, 0.0
    for worker, call in running.items():
        worker.send(call)
    while running or complaint:
        if complaint and time.monotonic() > deadline:
            raise complaint
        wait([worker.connection for worker in running], _POLL_SECONDS)
        for worker, call in list(running.items()):
            match news := worker.check():
                case Progress() if progress:
                    progress(news)
                case Reply(value):
                    yield running.pop(worker).item, value
                case Failure(WorkerLostError()):
                    del running[worker]
                    if not complaint:
                        complaint = news.to_error()
                        deadline = time.monotonic() + _SECONDS_FOR_THE_CAUSE
                case Failure():
                    raise news.to_error()
                case Crash():
                    crashes[worker].append(news)
                    if (item := after_crash(call.item, crashes[worker])) is None:
                        del running[worker]
                    else:
                        running[worker] = call._replace(item=item)
                        worker.restart()
                        worker.send(running[worker], again=True)


def run_task(worker: Worker, call: Call, after_crash: AfterCrash) -> Any:
    """Run one call and return its result. Raise if the restart policy gives the call up."""

    def insist(item: Any, crashes: list[Crash]) -> Any:
        if (item := after_crash(item, crashes)) is None:
            raise DataprepError(
                f"A worker died {len(crashes)} times on one task; the last time it "
                f"{crashes[-1].how}. Check that the hook file imports, and that the machine has "
                "enough memory."
            )
        return item

    ((_, result),) = supervise({worker: call}, insist)
    return result


def with_restarts(attempt: Callable[[], T], restarts: int) -> T:
    """Call `attempt` again each time that it loses a worker, `restarts` times at most."""
    used = 0
    while True:
        try:
            return attempt()
        except WorkerLostError as error:
            if used == restarts:
                raise WorkerLostError(
                    f"{error} No restart is left (--max-restarts {restarts}). "
                    "A training job resumes from its last checkpoint when it is run again."
                ) from None
            used += 1
            logging.getLogger("dataprep").warning(
                "%s Starting the workers again (restart %d of %d).", error, used, restarts
            )
