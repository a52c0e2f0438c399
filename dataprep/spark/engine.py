"""The Spark engine: Spark places and retries the tasks, and our own worker process runs each."""

from __future__ import annotations

import pickle
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from typing import Any

from pyspark import AccumulatorParam, InheritableThread, SparkContext

from dataprep.runtime.pool import AfterCrash, Worker, dumps, retry_twice
from readers.errors import DataprepError, UnexpectedError

_PARTITIONS_PER_CORE = 4
_MOST_ITEMS_PER_PARTITION = 8
# The driver holds a wave's items at once, each with up to some thousands of file names.
_BYTES_PER_WAVE = 128 << 20
_SECONDS_IDLE = 10


class _Appending(AccumulatorParam[list[Any]]):
    def zero(self, value: list[Any]) -> list[Any]:
        return []

    def addInPlace(self, value1: list[Any], value2: list[Any]) -> list[Any]:
        value1 += value2
        return value1


class SparkEngine:
    def __init__(self, context: SparkContext, workers: int | None) -> None:
        self._context, self._workers = context, workers
        self._id = uuid.uuid4().hex

    def run(
        self,
        function: Callable[[Any, Any], Any],
        shared: Any,
        items: Iterable[Any],
        after_crash: AfterCrash = retry_twice,
    ) -> Iterator[tuple[int, Any]]:
        broadcast = self._context.broadcast(dumps(shared))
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

    def _run_wave(self, shared: Any, wave: list[tuple[int, bytes]]) -> Iterator[tuple[int, Any]]:
        context = self._context
        cores = max(self._workers or 0, context.defaultParallelism)
        count = max(
            min(len(wave), _PARTITIONS_PER_CORE * cores), len(wave) // _MOST_ITEMS_PER_PARTITION
        )
        # Results come back as partitions finish, for the progress bar and to stop at an error.
        early = context.accumulator([], _Appending())
        engine = self._id

        def run_partition(partitions: Iterable[list[tuple[int, bytes]]]) -> Iterator[Any]:
            from dataprep.spark.engine import run_items

            mine = [item for items in partitions for item in items]
            outcomes = run_items(engine, shared.value, mine)
            early.add(outcomes)
            yield from outcomes

        # Neighbouring items are alike in size, so dealing them out evens the partitions.
        dealt = [wave[start::count] for start in range(count)]
        rdd = context.parallelize(dealt, count).mapPartitions(run_partition)
        tag = f"dataprep-{uuid.uuid4().hex}"

        job: Future[list[Any]] = Future()

        def collect() -> None:
            try:
                context.addJobTag(tag)
                context.setJobDescription(f"dataprep: {len(wave):,} tasks")
                job.set_result(rdd.collect())
            except BaseException as error:
                job.set_exception(error)

        given: set[int] = set()
        InheritableThread(collect).start()
        try:
            seen = 0
            while not wait([job], 0.2).done:
                fresh = early.value[seen:]
                seen += len(fresh)
                yield from _first_of_each(fresh, given)
            if (failure := job.exception()) is not None:
                raise spark_failure(failure) from failure
            yield from _first_of_each(job.result(), given)
        finally:
            while not job.done():
                context.cancelJobsWithTag(tag)
                wait([job], 1)


def _first_of_each(outcomes: list[tuple[int, Any]], given: set[int]) -> Iterator[tuple[int, Any]]:
    """Of several attempts at an item, exactly one counts."""
    for number, outcome in outcomes:
        if isinstance(outcome, DataprepError):
            raise outcome
        if number not in given:
            given.add(number)
            yield number, outcome


def spark_failure(error: BaseException) -> DataprepError:
    """A failed Spark job's cause, without the pages of Java and Python frames around it."""
    lines = [line for line in str(error).splitlines() if line and not line[0].isspace()]
    cause = "\n".join(line for line in lines[:8] if not line.startswith(("Traceback", "Driver")))
    if "No module named" in cause:
        cause += "\nInstall dataprep for the executors' Python, or ship it: see docs/clusters.md."
    return DataprepError(f"The Spark job failed: {cause}")


# Spark reuses its Python processes. Keeping their worker a while spares the hook's imports.
_kept: list[tuple[Worker, threading.Timer, str]] = []
_keeping = threading.Lock()


def _worker_for(engine: str) -> Worker:
    """Another job's worker won't do: it may have imported an older form of the hook's siblings."""
    with _keeping:
        if not _kept:
            return Worker()
        worker, timer, owner = _kept.pop()
    timer.cancel()
    if owner == engine:
        return worker
    worker.close()
    return Worker()


def run_items(engine: str, shared: bytes, items: list[tuple[int, bytes]]) -> list[tuple[int, Any]]:
    """Run on an executor. An error that a retry can't cure is returned; Spark retries the rest."""
    worker = _worker_for(engine)
    outcomes = []
    try:
        for number, pickled in items:
            function, item, after_crash = pickle.loads(pickled)
            outcomes.append((number, worker.call(function, shared, item, after_crash)))
    except UnexpectedError:
        raise
    except DataprepError as error:
        outcomes.append((number, error))
    finally:
        timer = threading.Timer(_SECONDS_IDLE, _release)
        timer.daemon = True
        _kept.append((worker, timer, engine))
        timer.start()
    return outcomes


def _release() -> None:
    with _keeping:
        if _kept:
            _kept.pop()[0].close()
