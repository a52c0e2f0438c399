"""Starts the chief, the servers and the workers: here, on Spark, or as TF_CONFIG says.

Every role runs in a child process, and `_Host` watches those of one machine. TensorFlow can
neither leave a cluster nor stop a server, so a fresh start always takes a fresh process.
"""

from __future__ import annotations

import collections
import importlib.util
import logging
import os
import pickle
import queue
import sys
import time
from collections.abc import Sequence
from typing import Any

from dataprep.progress import OnProgress
from dataprep.runtime.processes import describe_exit, usable_cores
from readers.errors import DataprepError, require
from trainer.distribute.cluster import Cluster
from trainer.distribute.launch.faults import WorkerLostError, with_restarts
from trainer.distribute.launch.process import Event, WorkerProcess, free_addresses, worker_error
from trainer.options import TrainOptions, flag
from trainer.training.job import Job

Member = tuple[str, int]  # A role, and a number within it.
CHIEF = ("chief", 0)

# When a server dies, the chief's complaint may come before the news of the death.
_SECONDS_FOR_THE_CAUSE = 1
# A call holds one of a server's threads while it waits for calls that need others. With one
# thread for each core, TensorFlow's default, a small machine would deadlock.
_LEAST_THREADS = 8
log = logging.getLogger("dataprep")


def serve_if_asked(options: TrainOptions) -> bool:
    """If TF_CONFIG makes this process a server or a worker, is one until the job has finished."""
    _check_mode(options)
    cluster = _given_cluster(options)
    if cluster is None or cluster.role == "chief":
        return False
    _follow(cluster, options, None, None)
    return True


def train(job: Job, progress: OnProgress | None) -> Any:
    options = job.options
    if (cluster := _given_cluster(options)) is not None:
        return _follow(cluster, options, job, progress)
    members = _members(options)
    if options.engine == "spark":
        return _train_on_spark(job, members)
    share = max(usable_cores() // (options.workers or 1), 1)
    threads = {"TF_NUM_INTRAOP_THREADS": os.environ.get("TF_NUM_INTRAOP_THREADS", str(share))}

    def attempt() -> Any:
        addresses = _by_role(dict(zip(members, free_addresses(len(members)), strict=True)))
        return _Host(addresses, members, options, job, threads).run(progress)

    return with_restarts(attempt, options.max_restarts)


def _follow(
    cluster: Cluster, options: TrainOptions, job: Job | None, progress: OnProgress | None
) -> Any:
    def attempt() -> Any:
        members = [(cluster.role, cluster.number)]
        return _Host(cluster.addresses, members, options, job, {}).run(progress)

    # The host restarts a worker by itself.
    return attempt() if cluster.role == "worker" else with_restarts(attempt, options.max_restarts)


def _train_on_spark(job: Job, members: list[Member]) -> Any:
    """The roles are dealt out to a barrier stage, with a worker and a server at most in a task."""
    from dataprep.spark.context import spark_context
    from trainer.distribute.launch import spark

    options = job.options
    tasks = max(number for _, number in members) + 1

    def run_task(_: Any) -> list[Any]:
        from pyspark import BarrierTaskContext

        task = BarrierTaskContext.get()
        mine = [member for member in members if member[1] == task.partitionId()]
        ports = free_addresses(len(mine), spark.task_host(task))
        shared = task.allGather(" ".join(ports))
        everyone = sorted(members, key=lambda member: member[1])
        addresses = _by_role(dict(zip(everyone, " ".join(shared).split(), strict=True)))
        with spark.reported():
            result = _Host(addresses, mine, options, job, spark.task_environment(task)).run(None)
        return [result] if CHIEF in mine else []

    with spark_context(options.master, tasks) as context:

        def attempt() -> Any:
            spark.wait_for_slots(context, tasks)
            stage = context.parallelize(range(tasks), tasks).barrier()
            return stage.mapPartitions(run_task).collect()[0]

        log.info("Starting %d tasks on %s. They log to their executors.", tasks, context.master)
        return spark.with_restarts(attempt, options.max_restarts)


class _Host:
    """The processes of one machine. A lost worker is started again alone. The loss of a server or
    of the chief is a `WorkerLostError`."""

    def __init__(
        self,
        addresses: dict[str, list[str]],
        members: Sequence[Member],
        options: TrainOptions,
        job: Job | None,
        environment: dict[str, str],
    ) -> None:
        if importlib.util.find_spec("tensorflow") is None:
            require("tensorflow", "train")
        self._addresses, self._members, self._options, self._job = addresses, members, options, job
        threads = os.environ.get("TF_NUM_INTEROP_THREADS", max(usable_cores(), _LEAST_THREADS))
        self._environment = {
            **environment,
            "TF_NUM_INTEROP_THREADS": str(threads),
            # Without this a call to a dead worker waits for it, where it should fail and move on.
            "GRPC_FAIL_FAST": "use_caller",
        }
        self._events: queue.Queue[Event] = queue.Queue()
        self._running: dict[WorkerProcess, Member] = {}
        self._restarts: collections.Counter[Member] = collections.Counter()

    def run(self, progress: OnProgress | None) -> Any:
        """The chief's result, or None when the chief is elsewhere and has finished."""
        try:
            for member in self._members:
                self._start(member)
            return self._watch(progress)
        finally:
            for process in self._running:
                process.stop()

    def _start(self, member: Member) -> None:
        role, number = member
        timeout = self._options.worker_timeout
        all_here = len(self._members) == sum(map(len, self._addresses.values()))
        name = {"chief": "chief", "ps": f"server {number}", "worker": f"worker {number}"}[role]
        process = WorkerProcess(
            name,
            _lead if member == CHIEF else _serve,
            (self._job, not all_here) if member == CHIEF else timeout,
            Cluster(self._addresses, role, number),
            self._events,
            timeout=timeout,
            join=False,
            environment=self._environment,
        )
        self._running[process] = member
        log.info("Started %s as process %d.", name, process.pid)

    def _watch(self, progress: OnProgress | None) -> Any:
        timeout = self._options.worker_timeout
        complaint, deadline = "", 0.0
        while True:
            now = time.monotonic()
            if complaint and now > deadline:
                raise WorkerLostError(complaint)
            for process in [one for one in self._running if now - one.heard > timeout]:
                self._lose(process, f"has been frozen for {timeout:g} seconds (--worker-timeout)")
            try:
                process, kind, value = self._events.get(timeout=0.2)
            except queue.Empty:
                continue
            member = self._running.get(process)
            if member is None:
                continue
            if kind == "result" and (member == CHIEF or CHIEF not in self._members):
                return pickle.loads(value)
            if kind == "progress" and progress:
                progress(value)
            elif kind == "error":
                raise worker_error(value)
            elif kind == "lost":
                complaint = f"The chief lost contact with a parameter server: {value}"
                deadline = now + _SECONDS_FOR_THE_CAUSE
            elif kind == "exit":
                self._lose(process, describe_exit(value))

    def _lose(self, process: WorkerProcess, how: str) -> None:
        member = self._running.pop(process)
        process.stop()
        news = f"{process.name.capitalize()} {how}."
        if member[0] != "worker":
            raise WorkerLostError(news)
        if self._restarts[member] < self._options.max_restarts:
            self._restarts[member] += 1
            log.warning("%s Training goes on, and it is started again.", news)
            self._start(member)
        elif any(role == "worker" for role, _ in self._running.values()):
            log.warning("%s It has no restart left, and training goes on without it.", news)
        else:
            raise WorkerLostError(news)


def _lead(order: tuple[Job, bool], _: None, progress: OnProgress) -> Any:
    from trainer.distribute.ps import chief, nodes

    job, others_are_elsewhere = order
    result = chief.lead(job, _own_place(), progress)
    if others_are_elsewhere:
        nodes.dismiss(_own_place())
    return result


def _serve(timeout: float, *_: Any) -> None:
    # TensorFlow imports Keras if it can, which would double the time that a worker is away.
    sys.modules.setdefault("keras.src.optimizers", None)  # type: ignore[arg-type]
    from trainer.distribute.ps import nodes

    nodes.serve(_own_place(), timeout)


def _own_place() -> Cluster:
    cluster = Cluster.from_environment()
    assert cluster is not None
    return cluster


def _members(options: TrainOptions) -> list[Member]:
    counts = {"chief": 1, "ps": options.ps or 1, "worker": options.workers or 1}
    return [(role, number) for role, count in counts.items() for number in range(count)]


def _by_role(addresses: dict[Member, str]) -> dict[str, list[str]]:
    roles = collections.defaultdict(list)
    for (role, _), address in sorted(addresses.items()):
        roles[role].append(address)
    return dict(roles)


def _given_cluster(options: TrainOptions) -> Cluster | None:
    cluster = Cluster.from_environment()
    if cluster is None:
        return None
    counts = {role: len(addresses) for role, addresses in cluster.addresses.items() if addresses}
    if set(counts) != {"chief", "ps", "worker"} or counts["chief"] != 1:
        raise DataprepError(
            "--strategy ps needs a TF_CONFIG with one chief, at least one worker and one ps, and "
            f"no other role; it has {counts}."
        )
    agrees = options.workers in (None, counts["worker"]) and options.ps in (None, counts["ps"])
    if options.engine == "spark" or not agrees:
        raise DataprepError(
            f"TF_CONFIG already names {counts['worker']} workers and {counts['ps']} servers. "
            "Unset it, or leave out --workers, --ps and --engine."
        )
    return cluster


def _check_mode(options: TrainOptions) -> None:
    if options.use_async:
        misplaced, remedy = ("grads_to_wait", "sync_version_tolerance"), "can't go with"
    else:
        misplaced, remedy = ("lr_staleness_modulation", "get_model_steps"), "needs"
    for name in misplaced:
        if getattr(options, name) != getattr(TrainOptions, name):
            raise DataprepError(f"{flag(name)} {remedy} --use-async.")
