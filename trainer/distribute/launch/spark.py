"""A group of workers on Spark: each task of a barrier stage supervises one worker process.

Spark reuses its Python processes and TensorFlow can join only one group in its life, so the worker
is a fresh child of the task. Spark never retries such a stage, so the driver starts it again.
"""

from __future__ import annotations

import contextlib
import logging
import os
import queue
import re
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from dataprep.spark.context import spark_context
from readers.errors import DataprepError
from trainer.distribute.cluster import Cluster
from trainer.distribute.launch import faults
from trainer.distribute.launch.faults import WorkerLostError
from trainer.distribute.launch.process import Event, WorkerProcess, free_addresses, supervise

T = TypeVar("T")

_SECONDS_FOR_EXECUTORS = 120
# Spark hands a task's exception to the driver as text inside a Java stack trace.
_REPORT = re.compile(r"dataprep-(error|lost):([0-9a-f]+)")


def run_on_spark(
    function: Callable[..., Any],
    payload: Any,
    workers: int | None,
    master: str | None,
    restarts: int,
    timeout: float,
) -> list[Any]:
    """With no number of `workers`, there is one for each task that can run at once."""
    with spark_context(master, workers) as context:
        count = wait_for_slots(context, workers)
        logging.getLogger("dataprep").info(
            "Starting %d workers on %s. They log to their executors' stderr.", count, context.master
        )

        def attempt() -> list[Any]:
            wait_for_slots(context, count)
            stage = context.parallelize(range(count), count).barrier()
            return stage.mapPartitions(
                lambda _: [run_rank(function, payload, timeout=timeout)]
            ).collect()

        return with_restarts(attempt, restarts)


def wait_for_slots(context: Any, workers: int | None) -> int:
    """Waits until Spark can run that many tasks at once. Gives the number of workers."""
    scala = context._jsc.sc()
    profile = scala.resourceProfileManager().defaultResourceProfile()
    alone = re.fullmatch(r"local(\[.*\])?", context.master)
    deadline = time.monotonic() + (0 if alone else _SECONDS_FOR_EXECUTORS)
    while (slots := scala.maxNumConcurrentTasks(profile)) < (workers or 1):
        if time.monotonic() >= deadline:
            raise DataprepError(
                f"All {workers or 1} workers must run at once, and {context.master} has room for "
                f"{slots} tasks. Lower --workers, or give Spark more executors, with dynamic "
                "allocation off."
            )
        time.sleep(0.5)
    return workers or slots


def run_rank(function: Callable[..., Any], payload: Any, *, timeout: float = 600) -> Any:
    """Inside a barrier task: runs this partition's worker, and gives its result."""
    from pyspark import BarrierTaskContext

    task = BarrierTaskContext.get()
    rank = task.partitionId()
    (address,) = free_addresses(1, task_host(task))
    cluster = Cluster({"worker": task.allGather(address)}, "worker", rank)
    events: queue.Queue[Event] = queue.Queue()
    worker = WorkerProcess(
        f"worker {rank}",
        function,
        payload,
        cluster,
        events,
        timeout=timeout,
        environment=task_environment(task),
    )
    try:
        with reported():
            (result,) = supervise([worker], events, timeout)
        task.barrier()  # A worker that ended early would look lost to the others.
    finally:
        worker.stop()
    return result


def task_host(task: Any) -> str:
    """Where the other tasks of a barrier stage reach this one."""
    hosts = [info.address.rpartition(":")[0] or info.address for info in task.getTaskInfos()]
    return hosts[task.partitionId()] if len(set(hosts)) > 1 else "127.0.0.1"


def task_environment(task: Any) -> dict[str, str]:
    """Keeps a worker to the GPU and the cores that Spark gave its task."""
    environment = {}
    if gpus := task.resources().get("gpu"):
        environment["CUDA_VISIBLE_DEVICES"] = gpus.addresses[0]
    if "OMP_NUM_THREADS" in os.environ:
        environment["TF_NUM_INTRAOP_THREADS"] = os.environ["OMP_NUM_THREADS"]
    return environment


@contextlib.contextmanager
def reported() -> Iterator[None]:
    """Inside a task: raises our errors in the form that `with_restarts` reads on the driver."""
    try:
        yield
    except DataprepError as error:
        kind = "lost" if isinstance(error, WorkerLostError) else "error"
        raise RuntimeError(f"dataprep-{kind}:{str(error).encode().hex()}") from None


def with_restarts(action: Callable[[], T], restarts: int) -> T:
    """On the driver: runs an action whose tasks call `run_rank`, again if it loses a worker."""
    from py4j.protocol import Py4JJavaError
    from pyspark.errors import PySparkException

    def attempt() -> T:
        try:
            return action()
        except (Py4JJavaError, PySparkException) as error:
            raise _cause(str(error)) from None

    return faults.with_restarts(attempt, restarts)


def _cause(trace: str) -> DataprepError:
    if report := _REPORT.search(trace):
        kind = WorkerLostError if report[1] == "lost" else DataprepError
        return kind(bytes.fromhex(report[2]).decode())
    lines = [line.strip() for line in trace.splitlines() if not line.startswith(("\t", " "))]
    summary = " ".join(filter(None, lines[1:]))[:2000]
    if "ModuleNotFoundError" in trace:
        summary += " Install dataprep and TensorFlow on the executors (see docs/clusters.md)."
    elif re.search("ExecutorLostFailure|exited unexpectedly|TaskKilled|Py4JNetworkError", trace):
        return WorkerLostError(f"Spark lost a task: {summary}")
    return DataprepError(f"The Spark job failed: {summary}")
