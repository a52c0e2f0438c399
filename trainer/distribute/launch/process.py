"""The launcher's side of one worker process.

The job goes in through the worker's stdin, which then stays open: the worker ends when it closes,
so none outlives its launcher. Events come back through a pipe of their own.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import queue
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import IO, Any, NamedTuple

import cloudpickle

from dataprep.progress import OnProgress
from dataprep.runtime.processes import describe_exit, module_command
from readers.errors import DataprepError
from trainer.distribute.cluster import Cluster
from trainer.distribute.launch.faults import WorkerLostError

# Peers notice a failure too, and may report it before the worker that has the cause.
_SECONDS_FOR_THE_CAUSE = 2


class Event(NamedTuple):
    """`kind` is "progress", "result", "error", "lost" (a peer went away) or "exit"."""

    worker: WorkerProcess
    kind: str
    value: Any


def free_addresses(count: int, host: str = "127.0.0.1") -> list[str]:
    with contextlib.ExitStack() as stack:
        probes = [stack.enter_context(socket.socket()) for _ in range(count)]
        for probe in probes:
            probe.bind(("", 0))
        return [f"{host}:{probe.getsockname()[1]}" for probe in probes]


class WorkerProcess:
    """Runs `function(payload, group, progress)`. With `join=False` the group is None, and the
    function starts TensorFlow its own way."""

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        payload: Any,
        cluster: Cluster,
        events: queue.Queue[Event],
        *,
        timeout: float,
        join: bool = True,
        environment: dict[str, str] | None = None,
    ) -> None:
        self.name, self._events = name, events
        self.heard = time.monotonic()
        try:
            job = cloudpickle.dumps((function, payload))
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise DataprepError(
                f"The job can't be sent to the workers: {error}. "
                "A reader must pickle, so it should open its files on first use."
            ) from error
        incoming, outgoing = os.pipe()
        self._process = subprocess.Popen(
            module_command("trainer.distribute.launch.worker", str(outgoing)),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=[outgoing],
            env={
                "TF_CPP_MIN_LOG_LEVEL": "3",
                **os.environ,
                **(environment or {}),
                "TF_CONFIG": cluster.to_json(),
                "PYTHONUNBUFFERED": "1",
            },
            process_group=0,  # Ctrl-C goes to the launcher alone, which ends the workers.
        )
        os.close(outgoing)
        self.pid = self._process.pid
        message = pickle.dumps({"path": sys.path, "timeout": timeout, "join": join, "job": job})
        self._threads = [
            threading.Thread(target=target, args=arguments, daemon=True)
            for target, *arguments in (
                (self._send, message),
                (self._relay, self._process.stdout),
                (self._listen, incoming),
            )
        ]
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        """Ends the worker, with any process that it started, and lets its last lines through."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        self._process.wait()
        for thread in self._threads:
            thread.join(5)
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.close()  # type: ignore[union-attr]

    def _send(self, message: bytes) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):  # Its exit is reported by `_listen`.
            self._process.stdin.write(message)
            self._process.stdin.flush()

    def _relay(self, output: IO[bytes]) -> None:
        with output:
            for line in output:
                sys.stderr.write(f"[{self.name}] {line.decode(errors='replace').rstrip()}\n")
                sys.stderr.flush()

    def _listen(self, descriptor: int) -> None:
        with open(descriptor, "rb") as pipe, contextlib.suppress(EOFError, pickle.UnpicklingError):
            while True:
                kind, value = pickle.load(pipe)
                self.heard = time.monotonic()
                if kind != "alive":
                    self._events.put(Event(self, kind, value))
        self._events.put(Event(self, "exit", self._process.wait()))


def supervise(
    workers: Sequence[WorkerProcess],
    events: queue.Queue[Event],
    timeout: float,
    progress: OnProgress | None = None,
) -> list[Any]:
    """Waits for each worker's result. Raises a worker's error, or `WorkerLostError`."""
    results: dict[WorkerProcess, Any] = {}
    loss, deadline = "", 0.0
    while len(results) < len(workers):
        now = time.monotonic()
        for worker in workers:
            if worker not in results and now - worker.heard > timeout:
                raise WorkerLostError(
                    f"{worker.name.capitalize()} has been frozen for {timeout:g} seconds "
                    "(--worker-timeout)."
                )
        try:
            worker, kind, value = events.get(timeout=0.2)
        except queue.Empty:
            if loss and now > deadline:
                raise WorkerLostError(loss) from None
            continue
        if kind == "result":
            results[worker] = pickle.loads(value)
        elif kind == "progress" and progress:
            progress(value)
        elif kind == "error":
            raise worker_error(value)
        elif kind == "lost" and not loss:
            loss = f"{worker.name.capitalize()} lost contact with the others: {value}"
            deadline = now + _SECONDS_FOR_THE_CAUSE
        elif kind == "exit" and worker not in results:
            raise WorkerLostError(f"{worker.name.capitalize()} {describe_exit(value)}.")
    return [results[worker] for worker in workers]


def worker_error(message: bytes) -> DataprepError:
    """The error of an "error" event, with the worker's own traceback as its cause."""
    error = pickle.loads(message)
    error.__cause__ = RuntimeError(f"In the worker:\n{vars(error).pop('worker_traceback')}")
    return error
