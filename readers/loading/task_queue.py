"""Hands tasks to workers and takes them back, for the master of another framework."""

from __future__ import annotations

import functools
import threading
import time
import uuid
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from readers.base import Task, digest
from readers.errors import DataprepError, check_version
from readers.loading.order import permutation
from readers.loading.states import check_kind, check_settings
from readers.options import check_integer
from readers.registry import Source, open_reader

_STATE_VERSION = 1


@dataclass(frozen=True)
class Assignment(Task):
    """A task as handed to one worker. Readers take it as they take any task.

    id: names this one handing-out, in `done` and `failed`. attempt: 1 the first time.
    """

    id: str
    epoch: int
    attempt: int


class _Running(NamedTuple):
    position: int
    worker: Hashable
    since: float


class TaskQueue:
    """Each of a source's tasks once per epoch. Threads may share it.

    max_retries: how often one task may fail or be lost before the queue gives up.
    timeout: seconds after which a task that wasn't reported counts as lost.
    Other keywords go to `open_reader`.
    """

    def __init__(
        self,
        source: Source,
        *,
        records_per_task: int | None = None,
        epochs: int = 1,
        shuffle: bool = False,
        seed: int = 0,
        max_retries: int = 3,
        timeout: float | None = None,
        **options: Any,
    ) -> None:
        check_integer("epochs", epochs, least=1)
        check_integer("max_retries", max_retries)
        if timeout is not None and not timeout > 0:
            raise DataprepError(f"timeout must be above 0 seconds, got {timeout!r}.")
        self.reader = open_reader(source, **options)
        self._tasks = self.reader.tasks(records_per_task)
        self._total = epochs * len(self._tasks)
        self._seed = seed if shuffle else None
        self._max_retries, self._timeout = max_retries, timeout
        self._settings = {
            "data fingerprint": self.reader.fingerprint(),
            "task cuts": digest([(task.start, task.end) for task in self._tasks]),
            "shuffle seed": self._seed,
        }
        self._lock = threading.Lock()
        self._order = functools.lru_cache(2)(functools.partial(permutation, len(self._tasks), seed))
        # Tasks are known by position: the epoch times the task count, plus the place in its order.
        self._next = 0
        self._returned: list[int] = []
        self._running: dict[str, _Running] = {}
        self._failures: dict[int, list[str]] = {}

    def get(self, worker: Hashable) -> Assignment | None:
        """The next task. None if there is none just now; `finished` tells if there will be more.

        Raises `DataprepError` once some task has used up its retries.
        """
        with self._lock:
            self._check()
            if self._returned:
                position = self._returned.pop(0)
            elif self._next < self._total:
                position, self._next = self._next, self._next + 1
            else:
                return None
            # Random, so that a report meant for an earlier master can't match a restored one's.
            id = uuid.uuid4().hex
            self._running[id] = _Running(position, worker, time.monotonic())
            task, attempt = self._task(position), len(self._failures.get(position, ())) + 1
            epoch = position // len(self._tasks)
            return Assignment(task.shard_name, task.start, task.end, id, epoch, attempt)

    def done(self, id: str) -> bool:
        """Report success. False if the task had been taken back: its result must not count."""
        with self._lock:
            running = self._running.pop(id, None)
            if running:
                self._failures.pop(running.position, None)
            return running is not None

    def failed(self, id: str, error: object = "it was reported as failed") -> bool:
        """Report a failure, so that the task is handed out again. False if it was taken back."""
        with self._lock:
            return id in self._running and self._take_back([id], str(error)) == 1

    def requeue(self, worker: Hashable) -> int:
        """Take back a dead worker's tasks, and say how many there were."""
        with self._lock:
            held = [id for id, running in self._running.items() if running.worker == worker]
            return self._take_back(held, f"worker {worker} was lost")

    @property
    def finished(self) -> bool:
        """Whether every task of every epoch is done. Raises as `get` does."""
        with self._lock:
            self._check()
            return self._next >= self._total and not self._returned and not self._running

    def state_dict(self) -> dict[str, Any]:
        """JSON values for `load_state_dict`. Tasks that are running now count as not begun."""
        with self._lock:
            unfinished = sorted([*self._returned, *(r.position for r in self._running.values())])
            return {
                "kind": "TaskQueue",
                "version": _STATE_VERSION,
                "settings": dict(self._settings),
                "next": self._next,
                "unfinished": [[at, list(self._failures.get(at, ()))] for at in unfinished],
            }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved state. `epochs` and `max_retries` may have been raised since."""
        check_kind(state, "TaskQueue")
        check_version("This TaskQueue state", state["version"], _STATE_VERSION)
        check_settings(state["settings"], self._settings)
        if state["next"] > self._total:
            raise DataprepError("The state is past this queue's last epoch. Raise `epochs`.")
        with self._lock:
            self._next, self._running = state["next"], {}
            self._returned = [position for position, _ in state["unfinished"]]
            self._failures = {at: list(errors) for at, errors in state["unfinished"] if errors}

    def _task(self, position: int) -> Task:
        epoch, place = divmod(position, len(self._tasks))
        return self._tasks[place if self._seed is None else self._order(epoch)[place]]

    def _take_back(self, ids: list[str], reason: str) -> int:
        for id in ids:
            position = self._running.pop(id).position
            self._failures.setdefault(position, []).append(reason)
            self._returned.append(position)
        return len(ids)

    def _check(self) -> None:
        if self._timeout is not None:
            oldest = time.monotonic() - self._timeout
            late = [id for id, running in self._running.items() if running.since < oldest]
            self._take_back(late, f"no report came within {self._timeout} seconds")
        for position, errors in self._failures.items():
            if len(errors) > self._max_retries:
                task = self._task(position)
                raise DataprepError(
                    f"{task.shard_name}: records {task.start} to {task.end} failed {len(errors)} "
                    f"time(s), last because: {errors[-1]}. Mend the cause, then load this "
                    "queue's state into one with a higher max_retries."
                )
