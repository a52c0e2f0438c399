"""Runs a Spark action: results come as partitions finish, and errors as the errors they were."""

from __future__ import annotations

import pickle
import re
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from typing import Any

from pyspark import RDD, AccumulatorParam, InheritableThread, RDDBarrier, SparkContext, TaskContext
from pyspark.sql import DataFrame

from dataprep.runtime.supervisor import WorkerLostError
from dataprep.runtime.worker import Failure, dumps
from dataprep.spark import private
from readers.errors import DataprepError, UnexpectedError

Outcome = tuple[int, bytes]  # A partition's number, and its pickled result or `Failure`.
Task = Callable[[Iterable[Any]], Iterator[Outcome]]

# A larger result isn't worth sending twice to have it early.
_MOST_EARLY_BYTES = 1 << 20
_OUR_ERROR = re.compile(r"\b(?:readers|dataprep)\.[\w.]+Error: (.+?)(?:\n\n|\n\tat |\Z)", re.DOTALL)
_LOST_TASK = re.compile("ExecutorLostFailure|exited unexpectedly|TaskKilled|Py4JNetworkError")


class _Appending(AccumulatorParam[list[Any]]):
    def zero(self, value: list[Any]) -> list[Any]:
        return []

    def addInPlace(self, value1: list[Any], value2: list[Any]) -> list[Any]:
        value1 += value2
        return value1


def partition_number() -> int:
    """Return the number of the partition that the current Spark task runs."""
    context = TaskContext.get()
    assert context is not None
    return context.partitionId()


def map_rdd(
    rdd: RDD[Any] | RDDBarrier[Any], function: Callable[[Iterable[Any]], Any]
) -> Iterator[tuple[int, Any]]:
    """Yield each partition's number and `function(its elements)`, once, as they finish.

    `rdd` may be a barrier stage. A `DataprepError` ends the job at once; Spark retries the rest.
    """
    context = (rdd.rdd if isinstance(rdd, RDDBarrier) else rdd).context
    return _run(context, function, lambda task: rdd.mapPartitions(task).collect)


def map_frame(
    frame: DataFrame, function: Callable[[Iterable[Any]], Any]
) -> Iterator[tuple[int, Any]]:
    """Run `function` as `map_rdd` does, on a DataFrame whose partitions come as Arrow batches."""
    names = frame.columns

    def action(task: Task) -> Callable[[], list[Any]]:
        def on_batches(batches: Iterable[Any]) -> Iterator[Any]:
            import pyarrow as pa

            for number, outcome in task(batch.rename_columns(names) for batch in batches):
                yield pa.record_batch([[number], [outcome]], ["number", "outcome"])

        # mapInArrow looks each column up by its name, which fails for a name with a dot in it.
        numbered = frame.toDF(*(f"c{place}" for place in range(len(names))))
        with private.without_pandas_warning():
            return numbered.mapInArrow(on_batches, "number long, outcome binary").collect

    return _run(frame.sparkSession.sparkContext, function, action)


def _run(
    context: SparkContext,
    function: Callable[[Iterable[Any]], Any],
    action: Callable[[Task], Callable[[], list[Outcome]]],
) -> Iterator[tuple[int, Any]]:
    # An exception would reach us as text, after retries that can't help. So it travels as a
    # result, and an accumulator brings it before the other partitions have finished.
    early = context.accumulator(list[Outcome](), _Appending())

    def task(elements: Iterable[Any]) -> Iterator[Outcome]:
        try:
            result = function(elements)
        except UnexpectedError:
            raise
        except DataprepError as error:
            result = Failure.of(error)
        outcome = (partition_number(), dumps(result))
        if len(outcome[1]) < _MOST_EARLY_BYTES or isinstance(result, Failure):
            early.add([outcome])
        yield outcome

    collect, tag = action(task), f"dataprep-{uuid.uuid4().hex}"
    job: Future[list[Outcome]] = Future()

    def submit() -> None:
        try:
            context.addJobTag(tag)
            job.set_result(collect())
        except BaseException as error:
            job.set_exception(error)

    given: set[int] = set()
    InheritableThread(submit).start()
    try:
        done = False
        while not done:
            done = bool(wait([job], 0.2).done)
            fresh = early.value[:]
            del early.value[: len(fresh)]
            yield from _first_of_each(fresh, given)
        if (failure := job.exception()) is not None:
            raise _cause(str(failure)) from failure
        yield from _first_of_each(job.result(), given)
    finally:
        while not job.done():
            context.cancelJobsWithTag(tag)
            wait([job], 1)


def _first_of_each(outcomes: list[Outcome], given: set[int]) -> Iterator[tuple[int, Any]]:
    """Yield the first outcome of each partition that is not in `given`, and add it there."""
    for number, pickled in outcomes:
        if number not in given:
            given.add(number)
            if isinstance(result := pickle.loads(pickled), Failure):
                raise result.to_error()
            yield number, result


def _cause(trace: str) -> DataprepError:
    """Build an error from Spark's own failure, without the Java and Python frames around it."""
    if ours := _OUR_ERROR.search(trace):  # Raised in an earlier stage, such as a data source.
        return DataprepError(ours[1].strip())
    lines = [line for line in trace.splitlines() if line and not line[0].isspace()]
    cause = "\n".join(line for line in lines[:8] if not line.startswith(("Traceback", "Driver")))
    if "No module named" in trace:
        cause += "\nInstall dataprep for the executors' Python, or ship it: see docs/clusters.md."
    elif _LOST_TASK.search(trace):
        return WorkerLostError(f"Spark lost a task: {cause}")
    return DataprepError(f"The Spark job failed: {cause}")
