"""A group of worker processes on this machine."""

from __future__ import annotations

import contextlib
import os
import queue
from collections.abc import Callable
from typing import Any

from dataprep.progress import OnProgress
from dataprep.runtime.processes import usable_cores
from trainer.distribute.cluster import Cluster
from trainer.distribute.launch.faults import with_restarts
from trainer.distribute.launch.process import Event, WorkerProcess, free_addresses, supervise


def run_locally(
    function: Callable[..., Any],
    payload: Any,
    workers: int,
    restarts: int,
    timeout: float,
    progress: OnProgress | None,
) -> list[Any]:
    # Each TensorFlow would otherwise start a thread for every core of the machine.
    threads = os.environ.get("TF_NUM_INTRAOP_THREADS", str(max(usable_cores() // workers, 1)))
    environment = {"TF_NUM_INTRAOP_THREADS": threads}

    def attempt() -> list[Any]:
        addresses = {"worker": free_addresses(workers)}
        events: queue.Queue[Event] = queue.Queue()
        processes = []
        with contextlib.ExitStack() as stack:
            for rank in range(workers):
                process = WorkerProcess(
                    f"worker {rank}",
                    function,
                    payload,
                    Cluster(addresses, "worker", rank),
                    events,
                    timeout=timeout,
                    environment=environment,
                )
                stack.callback(process.stop)
                processes.append(process)
            return supervise(processes, events, timeout, progress)

    return with_restarts(attempt, restarts)
