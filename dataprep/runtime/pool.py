"""The local engine: worker processes on this machine, each fed by a thread."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from dataprep.progress import OnProgress
from dataprep.runtime.engines import Host
from dataprep.runtime.processes import Call, Worker, usable_cores
from dataprep.runtime.supervisor import AfterCrash, retry_twice, run_task
from dataprep.runtime.worker import dumps


def start(workers: int | None, master: None, preload: str | None) -> Pool:
    return Pool(workers, preload)


class Pool:
    """Up to `workers` processes, started as there is work for them."""

    def __init__(self, workers: int | None = None, preload: str | None = None) -> None:
        self._size = workers or usable_cores()
        self._idle = [Worker(preload=(preload,)) for _ in range(min(self._size, 2)) if preload]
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
                    call = Call(function, pickled, item)
                    outcomes.put((number, run_task(worker, call, after_crash)))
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
        except KeyboardInterrupt as interrupt:
            if names := [name for worker in self._all if (name := worker.input_in_hand)]:
                interrupt.add_note(f"The hook was working on {', '.join(names)}.")
            raise
        finally:
            if feeders:
                with hiring:
                    stopped.set()
                    for worker in self._all:
                        worker.kill()

    def check_paths(self, sources: Iterable[str], folder: str | None = None) -> None:
        """Check nothing, since the workers are on this machine."""

    def default_ranks(self) -> int:
        return 1

    def run_together(
        self, function: Callable[[Host], Any], ranks: int, progress: OnProgress | None = None
    ) -> list[Any]:
        return [function(Host(range(ranks), usable_cores(), progress=progress))]

    def _hire(self) -> Worker:
        if self._idle:
            return self._idle.pop()
        self._all.append(Worker())
        return self._all[-1]
