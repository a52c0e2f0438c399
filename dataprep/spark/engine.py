"""The Spark engine: Spark places and retries the tasks, and our own worker process runs each."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import pickle
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from pyspark import BarrierTaskContext

from dataprep.progress import OnProgress
from dataprep.runtime.engines import Host
from dataprep.runtime.processes import Call, Worker
from dataprep.runtime.supervisor import AfterCrash, retry_twice, run_task
from dataprep.runtime.worker import dumps
from dataprep.spark.actions import Results
from dataprep.spark.backend import Backend, Shared, open_backend

_PARTITIONS_PER_CORE = 4
_MOST_ITEMS_PER_PARTITION = 8
# The driver holds a wave's items at once, each with up to some thousands of file names.
_BYTES_PER_WAVE = 128 << 20
_SECONDS_IDLE = 10


@contextlib.contextmanager
def start(workers: int | None, master: str | None, preload: str | None) -> Iterator[SparkEngine]:
    with open_backend(master, workers) as backend:
        yield SparkEngine(backend, workers)


class SparkEngine:
    def __init__(self, backend: Backend, workers: int | None) -> None:
        self._backend, self._workers = backend, workers
        self._id = uuid.uuid4().hex

    def run(
        self,
        function: Callable[[Any, Any], Any],
        shared: Any,
        items: Iterable[Any],
        after_crash: AfterCrash = retry_twice,
    ) -> Iterator[tuple[int, Any]]:
        broadcast = self._backend.share(dumps(shared))
        wave: list[tuple[int, bytes]] = []
        size = 0
        for number, item in enumerate(items):
            wave.append((number, pickle.dumps((function, item, after_crash))))
            size += len(wave[-1][1])
            if size >= _BYTES_PER_WAVE:
                yield from self._run_wave(broadcast, wave)
                wave, size = [], 0
        if wave:
            yield from self._run_wave(broadcast, wave)
        broadcast.destroy()

    def _run_wave(self, shared: Shared, wave: list[tuple[int, bytes]]) -> Results:
        cores = max(self._workers or 0, self._backend.count_cores())
        count = max(
            min(len(wave), _PARTITIONS_PER_CORE * cores), len(wave) // _MOST_ITEMS_PER_PARTITION
        )
        # Neighbouring items are alike in size, so dealing them out evens the partitions.
        hands = [pickle.dumps(wave[start::count]) for start in range(count)]
        for _, results in self._backend.map_values(hands, partial(_run_items, self._id, shared)):
            yield from results

    def check_paths(self, sources: Iterable[str], folder: str | None = None) -> None:
        self._backend.check_paths(sources, folder)

    def default_ranks(self) -> int:
        """Count the tasks that Spark can run at once."""
        return self._backend.count_slots()

    def run_together(
        self, function: Callable[[Host], Any], ranks: int, progress: OnProgress | None = None
    ) -> list[Any]:
        logging.getLogger("dataprep").info(
            "Starting workers on %s. They log to their executors' stderr.", self._backend.name
        )
        stage = partial(self._backend.map_values, [b""] * ranks)
        return run_barrier(self._backend, ranks, stage, lambda host, _: function(host))


def run_barrier(
    backend: Backend,
    ranks: int,
    stage: Callable[..., Results],
    function: Callable[[Host, Any], Any],
) -> list[Any]:
    """Run `function(host, content)` on all partitions at once, each as a host with one rank.

    `stage` is a `map` method of `backend`, already given data in `ranks` partitions. Spark never
    retries such a stage: a lost task is a `WorkerLostError`.
    """
    backend.require_slots(ranks)
    results = dict(stage(lambda content: function(_this_host(), content), together=True))
    return [results[rank] for rank in range(ranks)]


def _this_host() -> Host:
    task = BarrierTaskContext.get()
    rank = task.partitionId()
    hosts = [info.address.rpartition(":")[0] or info.address for info in task.getTaskInfos()]
    gpus = task.resources().get("gpu")
    return Host(
        [rank],
        task.cpus(),
        hosts[rank] if len(set(hosts)) > 1 else "127.0.0.1",
        lambda value: [json.loads(text) for text in task.allGather(json.dumps(value))],
        {"CUDA_VISIBLE_DEVICES": gpus.addresses[0]} if gpus else {},
    )


def scratch_folder() -> str | None:
    """Return the folder where this executor spills. It is large, and Spark clears it."""
    return os.environ.get("SPARK_LOCAL_DIRS", "").partition(",")[0] or None


def _run_items(job: str, shared: Shared, items: bytes) -> list[Any]:
    results = []
    with borrowed_worker(job) as worker:
        for number, pickled in pickle.loads(items):
            function, item, after_crash = pickle.loads(pickled)
            call = Call(function, shared.value, item)
            results.append((number, run_task(worker, call, after_crash)))
    return results


# Spark reuses its Python processes. Keeping their worker a while spares the hook's imports.
_kept: dict[str, tuple[Worker, threading.Timer]] = {}


@contextlib.contextmanager
def borrowed_worker(job: str) -> Iterator[Worker]:
    """Lend this executor's worker for `job`. Another job's may have imported an older hook."""
    worker = _take(job) or Worker()
    for other in list(_kept):
        _release(other)
    try:
        yield worker
    except BaseException:
        worker.close()
        raise
    timer = threading.Timer(_SECONDS_IDLE, _release, [job])
    timer.daemon = True
    _kept[job] = worker, timer
    timer.start()


def _take(job: str) -> Worker | None:
    worker, timer = _kept.pop(job, (None, None))
    if timer:
        timer.cancel()
    return worker


def _release(job: str) -> None:
    if worker := _take(job):
        worker.close()
