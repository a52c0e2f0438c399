"""What dataprep needs of Spark, whether the session is a classic one or one of Spark Connect.

The engine, DataFrames and training are written once, on a `Backend`. The two kinds differ only in
how values reach the tasks and how results come back. Spark Connect has just the DataFrame API. A
classic session doesn't use that for lists of values, because starting Spark SQL takes about as long
again as starting Spark, and because only an accumulator brings its results before the job ends.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from dataprep.spark import private
from dataprep.spark.actions import Function, Results
from dataprep.spark.masters import is_server, without_parameters
from readers.errors import DataprepError

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession


class Shared(Protocol):
    """A value for many tasks, which each of the executors' processes unpickles only once."""

    @property
    def value(self) -> Any: ...

    def destroy(self) -> None: ...


class Backend(Protocol):
    """Runs functions on the partitions of one Spark session.

    Both `map` methods yield each partition's number and result once, while the job runs. A
    `DataprepError` in a task ends the job, and Spark retries the others. With `together`, the
    partitions run at once as a barrier stage, which Spark never retries.
    """

    @property
    def name(self) -> str:
        """The master or the server, without any credential."""

    def share(self, value: Any) -> Shared:
        """Return a handle on `value` for the tasks' functions to hold."""

    def map_values(
        self, values: Sequence[bytes], function: Callable[[bytes], Any], *, together: bool = False
    ) -> Results:
        """Run `function` on each value, in a partition of its own."""

    def map_frame(self, frame: DataFrame, function: Function, *, together: bool = False) -> Results:
        """Run `function` on the Arrow batches of each partition of `frame`."""

    def count_cores(self) -> int:
        """Count the cores that a job should keep busy."""

    def count_slots(self) -> int:
        """Count the tasks that can run at once, with the executors that are still starting."""

    def require_slots(self, wanted: int) -> None:
        """Raise unless `wanted` tasks can run at once, now or soon."""

    def check_paths(self, sources: Iterable[str], folder: str | None = None) -> None:
        """Do as `Engine.check_paths` says."""


def is_connect(spark: object) -> bool:
    """Return True for a session or a DataFrame of Spark Connect."""
    return any(kind.__module__.startswith("pyspark.sql.connect.") for kind in type(spark).__mro__)


def backend_of(session: SparkSession) -> Backend:
    """Return the backend that runs on `session`."""
    if is_connect(session):
        from dataprep.spark.connect import ConnectBackend

        return ConnectBackend(session)
    from dataprep.spark.classic import ClassicBackend

    return ClassicBackend(session.sparkContext)


def running_backend() -> Backend | None:
    """Return the backend of the Spark that this process is using, or None."""
    if (session := private.active_connect_session()) is not None:
        return backend_of(session)
    if (context := private.active_context()) is None:
        return None
    from dataprep.spark.classic import ClassicBackend

    return ClassicBackend(context)


@contextlib.contextmanager
def open_backend(master: str | None, workers: int | None) -> Iterator[Backend]:
    """Use the Spark that is running, or else connect to one or start one for this block."""
    if (running := running_backend()) is not None:
        check_master(master, running)
        yield running
    elif "SPARK_REMOTE" in os.environ or is_server(master) or not private.has_classic():
        from dataprep.spark.connect import connected

        with connected(master) as backend:
            yield backend
    else:
        from dataprep.spark.classic import ClassicBackend
        from dataprep.spark.context import new_context

        with new_context(master, workers) as context:
            yield ClassicBackend(context)


def check_master(master: str | None, running: Backend) -> None:
    """Refuse a `master` other than that of the session in use."""
    if master and without_parameters(master) != running.name:
        raise DataprepError(
            f"The Spark session is on {running.name}, so {without_parameters(master)} can't be "
            "used. Leave `master` out, or stop that session."
        )
