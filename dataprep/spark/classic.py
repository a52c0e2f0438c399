"""The backend of a classic session, whose driver is this process."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from typing import TYPE_CHECKING, Any

from pyspark import RDD, AccumulatorParam, Broadcast, InheritableThread, SparkContext

from dataprep.runtime.worker import Failure
from dataprep.spark import actions, context
from dataprep.spark.actions import Function, Outcome, Results, Task

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

# A larger result isn't worth sending twice to have it early.
_MOST_EARLY_BYTES = 1 << 20


class _Appending(AccumulatorParam[list[Any]]):
    def zero(self, value: list[Any]) -> list[Any]:
        return []

    def addInPlace(self, value1: list[Any], value2: list[Any]) -> list[Any]:
        value1 += value2
        return value1


class ClassicBackend:
    """A `Backend` on a SparkContext. Results come as their partitions finish."""

    def __init__(self, spark_context: SparkContext) -> None:
        self._context = spark_context

    @property
    def name(self) -> str:
        return str(self._context.master)

    def share(self, value: Any) -> Broadcast[Any]:
        return self._context.broadcast(value)

    def map_values(
        self, values: Sequence[bytes], function: Callable[[bytes], Any], *, together: bool = False
    ) -> Results:
        rdd = self._context.parallelize(values, len(values))
        return self.map_rdd(rdd, lambda only: function(*only), together=together)

    def map_frame(self, frame: DataFrame, function: Function, *, together: bool = False) -> Results:
        return self._run(
            function, lambda task: actions.outcomes_frame(frame, task, together=together).collect
        )

    def map_rdd(self, rdd: RDD[Any], function: Function, *, together: bool = False) -> Results:
        """Run `function` on the elements of each partition of `rdd`."""
        stage = rdd.barrier() if together else rdd
        return self._run(function, lambda task: stage.mapPartitions(task).collect)

    def count_cores(self) -> int:
        return self._context.defaultParallelism

    def count_slots(self) -> int:
        context.wait_for_executors(self._context)
        return context.wait_for_slots(self._context, 1)

    def require_slots(self, wanted: int) -> None:
        context.wait_for_slots(self._context, wanted)

    def check_paths(self, sources: Iterable[str], folder: str | None = None) -> None:
        """Check nothing: the driver is in the cluster, and a task names a file that it lacks."""

    def _run(self, function: Function, action: Callable[[Task], Callable[[], Any]]) -> Results:
        # An accumulator brings an outcome before the other partitions have finished.
        early = self._context.accumulator(list[Outcome](), _Appending())

        def task(elements: Iterable[Any]) -> Iterator[Outcome]:
            outcome = actions.outcome_of(result := actions.attempt(function, elements))
            if len(outcome[1]) < _MOST_EARLY_BYTES or isinstance(result, Failure):
                early.add([outcome])
            yield outcome

        collect, tag = action(task), f"dataprep-{uuid.uuid4().hex}"
        job: Future[list[Outcome]] = Future()

        def submit() -> None:
            try:
                self._context.addJobTag(tag)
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
                yield from actions.first_of_each(fresh, given)
            if (failure := job.exception()) is not None:
                raise actions.explain(str(failure)) from failure
            yield from actions.first_of_each(job.result(), given)
        finally:
            while not job.done():
                self._context.cancelJobsWithTag(tag)
                wait([job], 1)
