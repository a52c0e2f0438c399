"""Hands tasks to workers and takes them back, for the master of another framework."""

from __future__ import annotations

import functools
import threading
import time
import uuid
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from readers.base import Reader, Task, digest
from readers.errors import DataprepError, check_version
from readers.inventory.split_folders import check_one_split
from readers.loading.order import permutation
from readers.loading.states import as_saved, check_kind, check_settings, saved_versions
from readers.migrations import upgrade_settings, upgrade_versions
from readers.options import check_integer
from readers.registry import Source, open_reader

_STATE_VERSION = 1


@dataclass(frozen=True)
class Assignment(Task):
    """A task as it was handed to one worker. Readers take it as they take any task.

    Attributes:
        id: Names this one handing-out, for `TaskQueue.done` and `TaskQueue.failed`.
        epoch: The epoch that the task belongs to, from 0.
        attempt: How often the task has been handed out in this epoch, from 1.
    """

    id: str
    epoch: int
    attempt: int


class _Running(NamedTuple):
    position: int
    worker: Hashable
    since: float


class TaskQueue:
    """Hands out each of a source's tasks once per epoch, and takes back those that fail.

    It has no network part: call it from your master's handlers, on any threads.

    Args:
        source: A path, a URL, a list of those, or an open reader.
        records_per_task: The most records in a task. By default, the cuts that read best.
        epochs: How many times each task is handed out.
        shuffle: Hand out each epoch's tasks in a random order.
        seed: Chooses that order.
        max_retries: How often one task may fail or be lost before the queue gives up.
        timeout: The seconds after which a task that wasn't reported counts as lost.
        **options: Options of `open_reader`, such as `split`.

    Attributes:
        reader: The reader of the source, which reads the tasks.

    Raises:
        DataprepError: If the source can't be opened, has several splits and no `split` is given,
            or an option is out of range.

    Example:
        >>> from pathlib import Path
        >>> _ = Path("points.csv").write_text("id,x\\n1,0.5\\n2,1.5\\n3,2.5\\n")
        >>> queue = TaskQueue("points.csv", records_per_task=2)
        >>> while task := queue.get("worker-0"):
        ...     print([row["id"] for row in queue.reader.read_records(task)], queue.done(task.id))
        [1, 2] True
        [3] True
        >>> queue.finished
        True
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
        self._records_per_task, self._epochs = records_per_task, epochs
        self._seed = seed if shuffle else None
        self._max_retries, self._timeout = max_retries, timeout
        self._lock = threading.Lock()
        reader = open_reader(source, **options)
        check_one_split(reader, "TaskQueue")
        self._serve(reader)
        # Tasks are known by position: the epoch times the task count, plus the place in its order.
        self._next = 0
        self._returned: list[int] = []
        self._running: dict[str, _Running] = {}
        self._failures: dict[int, list[str]] = {}

    def _serve(self, reader: Reader, saved_settings: Mapping[str, Any] | None = None) -> None:
        """Take the tasks of `reader`, unless they differ from those of a state."""
        tasks = reader.tasks(self._records_per_task)
        settings = {
            "data fingerprint": reader.fingerprint(),
            "task cuts": digest([(task.start, task.end) for task in tasks]),
            "shuffle seed": self._seed,
        }
        if saved_settings is not None:
            check_settings(upgrade_settings(saved_settings, [reader]), settings)
        self.reader, self._tasks, self._settings = reader, tasks, settings
        self._total = self._epochs * len(tasks)
        self._order = functools.lru_cache(2)(
            functools.partial(permutation, len(tasks), self._seed or 0)
        )

    def get(self, worker: Hashable) -> Assignment | None:
        """Hand out the next task.

        Args:
            worker: Any name for the worker, as `requeue` will be given it.

        Returns:
            The task, or None if none is free just now. `finished` tells if more will come.

        Raises:
            DataprepError: If a task has used up its retries.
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
        """Report that a task succeeded.

        Args:
            id: The `id` of the assignment.

        Returns:
            False if the task had been taken back, in which case its result must be discarded.
        """
        with self._lock:
            running = self._running.pop(id, None)
            if running:
                self._failures.pop(running.position, None)
            return running is not None

    def failed(self, id: str, error: object = "it was reported as failed") -> bool:
        """Report that a task failed, so that it is handed out again.

        Args:
            id: The `id` of the assignment.
            error: The cause, which is shown if the task uses up its retries.

        Returns:
            False if the task had been taken back already.
        """
        with self._lock:
            return id in self._running and self._take_back([id], str(error)) == 1

    def requeue(self, worker: Hashable) -> int:
        """Take back all the tasks of a worker that died.

        Args:
            worker: The name that the worker gave to `get`.

        Returns:
            The number of tasks that the worker held.
        """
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
        """Return the queue's state as JSON values. Running tasks count as not begun."""
        with self._lock:
            unfinished = sorted([*self._returned, *(r.position for r in self._running.values())])
            return {
                "kind": "TaskQueue",
                "version": _STATE_VERSION,
                "settings": dict(self._settings),
                "data versions": saved_versions(self.reader),
                "next": self._next,
                "unfinished": [[at, list(self._failures.get(at, ()))] for at in unfinished],
            }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved state. `epochs` and `max_retries` may have been raised since.

        If the dataset has been updated meanwhile, `reader` becomes one of the saved version.

        Args:
            state: What `state_dict` returned, in this release or an earlier one.

        Raises:
            DataprepError: If the data, the tasks or the seed have changed, or the version of the
                dataset was pruned.
        """
        check_kind(state, "TaskQueue")
        check_version("This TaskQueue state", state["version"], _STATE_VERSION)
        reader = as_saved(self.reader, upgrade_versions(state.get("data versions")))
        with self._lock:
            self._serve(reader, state["settings"])
            if state["next"] > self._total:
                raise DataprepError("The state is past this queue's last epoch. Raise `epochs`.")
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
        """Take back the tasks that timed out, and raise if a task has used up its retries."""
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
