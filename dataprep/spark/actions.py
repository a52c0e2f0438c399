"""Carries results and errors out of Spark's tasks, with each error as the error it was."""

from __future__ import annotations

import pickle
import re
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from pyspark import TaskContext

from dataprep.runtime.supervisor import WorkerLostError
from dataprep.runtime.worker import Failure, dumps
from dataprep.spark import private
from readers.errors import DataprepError, UnexpectedError

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

Function = Callable[[Iterable[Any]], Any]  # Takes a partition's elements.
Results = Iterator[tuple[int, Any]]  # Each partition's number and result.
Outcome = tuple[int, bytes]  # A partition's number, and its pickled result or `Failure`.
Task = Callable[[Iterable[Any]], Iterator[Outcome]]

_OUR_ERROR = re.compile(r"\b(?:readers|dataprep)\.[\w.]+Error: (.+?)(?:\n\n|\n\tat |\Z)", re.DOTALL)
_LOST_TASK = re.compile("ExecutorLostFailure|exited unexpectedly|TaskKilled|Py4JNetworkError")


def partition_number() -> int:
    """Return the number of the partition that the current Spark task runs."""
    context = TaskContext.get()
    assert context is not None
    return context.partitionId()


def attempt(function: Function, elements: Iterable[Any]) -> Any:
    """Return `function(elements)`, or the `Failure` of a `DataprepError` that it raises.

    Such an error would reach the driver as text, after retries that can't help.
    """
    try:
        return function(elements)
    except UnexpectedError:
        raise
    except DataprepError as error:
        return Failure.of(error)


def outcome_of(result: object) -> Outcome:
    return partition_number(), dumps(result)


def outcomes_frame(frame: DataFrame, task: Task, *, together: bool = False) -> DataFrame:
    """Return a DataFrame of the outcomes that `task` yields for each partition's Arrow batches."""
    names = frame.columns

    def on_batches(batches: Iterable[Any]) -> Iterator[Any]:
        import pyarrow as pa

        for number, outcome in task(batch.rename_columns(names) for batch in batches):
            yield pa.record_batch([[number], [outcome]], ["number", "outcome"])

    # mapInArrow looks each column up by its name, which fails for a name with a dot in it.
    numbered = frame.toDF(*(f"c{place}" for place in range(len(names))))
    with private.without_pandas_warning():
        return numbered.mapInArrow(on_batches, "number long, outcome binary", together)


def first_of_each(outcomes: Iterable[Outcome], given: set[int]) -> Results:
    """Yield the first outcome of each partition that is not in `given`, and add it there."""
    for number, pickled in outcomes:
        if number not in given:
            given.add(number)
            if isinstance(result := pickle.loads(pickled), Failure):
                raise result.to_error()
            yield number, result


def explain(trace: str) -> DataprepError:
    """Build an error from Spark's own failure, without the Java and Python frames around it."""
    if ours := _OUR_ERROR.search(trace):  # Raised in an earlier stage, such as a data source.
        return DataprepError(ours[1].strip())
    trace = trace.partition("\nJVM stacktrace:")[0]
    lines = [line for line in trace.splitlines() if line and not line[0].isspace()]
    cause = "\n".join(line for line in lines[:8] if not line.startswith(("Traceback", "Driver")))
    if "No module named" in trace:
        cause += (
            "\nInstall that module for the executors' Python, or ship it: see docs/clusters.md. "
            "A hook that is given as the path of its file is sent with the job."
        )
    elif _LOST_TASK.search(trace):
        return WorkerLostError(f"Spark lost a task: {cause}")
    return DataprepError(f"The Spark job failed: {cause}")
