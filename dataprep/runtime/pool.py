"""The local engine: fresh worker processes, each fed by a thread.

`multiprocessing` won't do. Its workers import the caller's script again, and when one dies its
pools hang or can't tell which task it had.
"""

from __future__ import annotations

import os
import pickle
import queue
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Pipe
from typing import Any, NamedTuple

from dataprep.runtime import breadcrumb
from dataprep.runtime.processes import describe_exit, module_command, usable_cores
from readers.errors import DataprepError

_SECONDS_TO_EXIT = 10


class Crash(NamedTuple):
    """A worker's death, and the last breadcrumb that it left."""

    how: str
    place: int | None


# Given an item and all its crashes so far, the item to run next, or None to give up.
AfterCrash = Callable[[Any, list[Crash]], Any]


def retry_twice(item: Any, crashes: list[Crash]) -> Any:
    return item if len(crashes) <= 2 else None


class WorkerTraceback(Exception):
    """Where an error arose in a worker, shown as its cause."""


def dumps(value: Any) -> bytes:
    import cloudpickle

    return cloudpickle.dumps(value)


class Worker:
    """One worker process, started again if it dies."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._stopped = False
        self._start()

    def _start(self) -> None:
        self._connection, theirs = Pipe()
        self._breadcrumb = tempfile.TemporaryFile()  # noqa: SIM115
        self._breadcrumb.truncate(breadcrumb.SIZE)
        self._shared: bytes | None = None
        descriptors = (theirs.fileno(), self._breadcrumb.fileno())
        with theirs:
            self._process = subprocess.Popen(
                module_command("dataprep.runtime.worker", *map(str, descriptors)),
                stdin=subprocess.DEVNULL,
                stdout=2,  # What a hook prints is a log, not the result.
                pass_fds=descriptors,
                env={"OMP_NUM_THREADS": "1", **os.environ},
                process_group=0,  # Ctrl-C goes to the parent alone, which then ends us.
            )

    def call(
        self, function: Callable[..., Any], shared: bytes, item: Any, after_crash: AfterCrash
    ) -> Any:
        """`function(shared, item)` in the worker, where `shared` is pickled."""
        crashes: list[Crash] = []
        while True:
            if (reply := self._ask(function, shared, item)) is not None:
                error, value = reply
                if error is not None:
                    raise error from WorkerTraceback(value)
                return value
            how = describe_exit(self._process.wait())
            with self._lock:
                if self._stopped:
                    raise DataprepError("The job was stopped.")
                crashes.append(Crash(how, breadcrumb.find_breadcrumb(self._breadcrumb.fileno())))
                self._close()
                self._start()
            if (item := after_crash(item, crashes)) is None:
                raise DataprepError(
                    f"A worker died {len(crashes)} times on one task; the last time it {how}. "
                    "Check that the hook file imports, and that the machine has enough memory."
                )

    def _ask(self, function: Callable[..., Any], shared: bytes, item: Any) -> Any:
        path = [os.path.abspath(folder) for folder in sys.path]
        message = (path, None if shared == self._shared else shared, pickle.dumps((function, item)))
        self._shared = None
        try:
            self._connection.send(message)
            # A process that the hook forked may hold the pipe open after the worker's death.
            while not self._connection.poll(0.5):
                if self._process.poll() is not None:
                    return None
            reply = self._connection.recv()
        except (EOFError, OSError):
            return None
        self._shared = shared if reply[0] is None else None
        return reply

    def kill(self) -> None:
        with self._lock:
            self._stopped = True
            self._process.kill()

    def _close(self) -> None:
        self._connection.close()
        self._breadcrumb.close()

    def close(self) -> None:
        """Let the process end by itself, which runs the hook's exit handlers."""
        self._close()
        try:
            self._process.wait(_SECONDS_TO_EXIT)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()


class Pool:
    """Up to `workers` processes, started as there is work for them."""

    def __init__(self, workers: int | None = None) -> None:
        self._size = workers or usable_cores()
        # The first ones start now, to import while the caller plans.
        self._idle = [Worker() for _ in range(min(self._size, 2))]
        self._all = list(self._idle)

    def __enter__(self) -> Pool:
        return self

    def __exit__(self, *_: object) -> None:
        closers = [threading.Thread(target=worker.close) for worker in self._all]
        for closer in closers:
            closer.start()
        for closer in closers:
            closer.join()

    def run(
        self,
        function: Callable[[Any, Any], Any],
        shared: Any,
        items: Iterable[Any],
        after_crash: AfterCrash = retry_twice,
    ) -> Iterator[tuple[int, Any]]:
        pickled, numbered = dumps(shared), enumerate(items)
        outcomes: queue.SimpleQueue[tuple[int, Any] | BaseException | None] = queue.SimpleQueue()
        taking, hiring, stopped = threading.Lock(), threading.Lock(), threading.Event()

        def feed() -> None:
            worker = None
            try:
                while True:
                    with taking:
                        number, item = next(numbered, (None, None))
                    with hiring:
                        if number is None or stopped.is_set():
                            break
                        worker = worker or self._hire()
                    outcomes.put((number, worker.call(function, pickled, item, after_crash)))
                if worker is not None:
                    self._idle.append(worker)
                outcomes.put(None)
            except BaseException as error:
                outcomes.put(error)

        for _ in range(feeders := self._size):
            threading.Thread(target=feed, daemon=True).start()
        try:
            while feeders:
                outcome = outcomes.get()
                if isinstance(outcome, BaseException):
                    raise outcome
                if outcome is None:
                    feeders -= 1
                else:
                    yield outcome
        finally:
            if feeders:
                with hiring:
                    stopped.set()
                    for worker in self._all:
                        worker.kill()

    def _hire(self) -> Worker:
        if self._idle:
            return self._idle.pop()
        self._all.append(Worker())
        return self._all[-1]
