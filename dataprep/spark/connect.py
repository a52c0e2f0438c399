"""The backend of Spark Connect, where this process is only a client and needs no JVM."""

from __future__ import annotations

import base64
import contextlib
import functools
import itertools
import os
import pickle
import re
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyspark
from pyspark.errors import PySparkException

from dataprep.runtime.worker import Failure, dumps
from dataprep.spark import actions, executors, private
from dataprep.spark.actions import Function, Outcome, Results
from dataprep.spark.masters import is_server, without_parameters
from readers.errors import DataprepError, require

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

_SECONDS_TO_CONNECT = 15
_SECONDS_TO_CANCEL = 10
# More than any cluster has cores, so that no partition of the survey is empty.
_SURVEY_ROWS = 1 << 17


@contextlib.contextmanager
def connected(master: str | None) -> Iterator[ConnectBackend]:
    """Open a session on the server at `master`, or else at SPARK_REMOTE, and close it again."""
    if master and not is_server(master):
        raise DataprepError(
            f"The master {master} can't be used with Spark Connect. Leave it out, or unset "
            "SPARK_REMOTE and use the `spark` extra."
        )
    if not (url := master or os.environ.get("SPARK_REMOTE")):
        raise DataprepError("Set SPARK_REMOTE to a Spark Connect server, such as sc://host:15002.")
    _check_client()
    with private.without_pandas_warning():
        if is_server(url):
            _check_server(url)
        session = pyspark.sql.SparkSession.builder.remote(url).getOrCreate()
    try:
        yield ConnectBackend(session)
    finally:
        _within_seconds(_SECONDS_TO_CANCEL, session.stop)
        # pyspark leaves this set, and then refuses to start a classic session.
        os.environ.pop("SPARK_CONNECT_MODE_ENABLED", None)


def _check_client() -> None:
    if pyspark.__version__.startswith("3."):
        raise DataprepError(
            f"dataprep needs pyspark 4 for Spark Connect, and this is {pyspark.__version__}. "
            "Upgrade the client and the server, or use spark-submit."
        )
    for module in ("grpc", "grpc_status", "google.rpc", "zstandard"):
        require(module, "connect")


def _check_server(url: str) -> None:
    """Refuse a server that doesn't answer, which pyspark would try for ten minutes in silence."""
    import grpc
    from pyspark.sql.connect.client import DefaultChannelBuilder

    try:
        with DefaultChannelBuilder(url).toChannel() as channel:
            grpc.channel_ready_future(channel).result(_SECONDS_TO_CONNECT)
    except (PySparkException, ValueError):  # Its message repeats the URL, with any token.
        raise DataprepError(
            "The URL of a Spark Connect server has the form sc://HOST:PORT/;NAME=VALUE."
        ) from None
    except grpc.FutureTimeoutError:
        raise DataprepError(
            f"No Spark Connect server answered at {without_parameters(url)} in "
            f"{_SECONDS_TO_CONNECT} seconds. Check the address, and that the server is running."
        ) from None


def _within_seconds(seconds: float, call: Callable[[], object]) -> None:
    """Ask the server to clean up, and give up soon if it is gone."""

    def ask() -> None:
        with contextlib.suppress(Exception):
            call()

    (thread := threading.Thread(target=ask, daemon=True)).start()
    thread.join(seconds)


class _InClosure:
    """A shared value that travels with each task, since Spark Connect has no broadcasts."""

    def __init__(self, value: Any) -> None:
        self._pickled = dumps(value)

    @functools.cached_property
    def value(self) -> Any:
        return _loads_once(self._pickled)

    def destroy(self) -> None:
        """Do nothing: the value ends with the job."""


_loads_once = functools.lru_cache(maxsize=1)(pickle.loads)


class ConnectBackend:
    """A `Backend` on a session of Spark Connect. Results come in the order of their partitions."""

    def __init__(self, session: SparkSession) -> None:
        _check_client()
        self._session = session
        self._task_cpus: list[int] = []

    @property
    def name(self) -> str:
        return f"sc://{private.server_of(self._session)}"

    def share(self, value: Any) -> _InClosure:
        return _InClosure(value)

    def map_values(
        self, values: Sequence[bytes], function: Callable[[bytes], Any], *, together: bool = False
    ) -> Results:
        def on_value(batches: Iterable[pa.RecordBatch]) -> Any:
            rows = [row for batch in batches for row in batch.to_pylist()]
            if [row["id"] for row in rows] != [actions.partition_number()]:
                raise DataprepError(
                    "The Spark server ignored the hint for a broadcast join, by which dataprep "
                    "places its tasks. Set spark.sql.optimizer.disableHints to false."
                )
            return function(rows[0]["value"])

        table = pa.table({"id": range(len(values)), "value": pa.array(values, pa.binary())})
        with _explaining():
            # Only a range has exactly the partitions asked for, and a broadcast join keeps them.
            places = self._session.range(0, len(values), 1, len(values))
            frame = places.join(self._session.createDataFrame(table).hint("broadcast"), "id")
        return self.map_frame(frame, on_value, together=together)

    def map_frame(self, frame: DataFrame, function: Function, *, together: bool = False) -> Results:
        tag = f"dataprep-{uuid.uuid4().hex}"

        def task(batches: Iterable[pa.RecordBatch]) -> Iterator[Outcome]:
            result = actions.attempt(function, batches)
            if together and isinstance(result, Failure):
                # As a result it would wait its turn, behind partitions that wait for this one.
                packed = base64.b64encode(dumps(result._replace(traceback=""))).decode()
                raise RuntimeError(f"{result.error} <{tag}:{packed}>")
            yield actions.outcome_of(result)

        try:
            with _explaining(tag), contextlib.ExitStack() as stack:
                outcomes = actions.outcomes_frame(frame, task, together=together)
                rows: Any = outcomes.toLocalIterator()
                stack.callback(rows.close)
                self._session.addTag(tag)
                try:  # This sends the request. The caller's own requests must not get the tag.
                    first = list(itertools.islice(rows, 1))
                finally:
                    self._session.removeTag(tag)
                yield from actions.first_of_each(itertools.chain(first, rows), set())
        except BaseException:
            _within_seconds(_SECONDS_TO_CANCEL, lambda: self._session.interruptTag(tag))
            raise

    def count_cores(self) -> int:
        return len(self._task_cpus or self._survey())

    def count_slots(self) -> int:
        return max(self.count_cores() // self._task_cpus[0], 1)

    def require_slots(self, wanted: int) -> None:
        if (slots := self.count_slots()) < wanted:  # Spark would wait ten minutes for more.
            raise DataprepError(
                f"All {wanted} workers must run at once, and {self.name} has room for {slots} "
                "tasks. Lower --workers, or give Spark more executors, with dynamic allocation off."
            )

    def check_paths(self, sources: Iterable[str], folder: str | None = None) -> None:
        with executors.expecting(sources, folder) as expected:
            self._survey(expected)

    def _survey(self, expected: executors.Expected | None = None) -> list[int]:
        """Run a task for each of Spark's cores, to check the executors and to count them."""
        check = functools.partial(executors.inspect, expected or executors.Expected(), self.name)
        with _explaining():
            frame = self._session.range(_SURVEY_ROWS)
        self._task_cpus = [cpus for _, cpus in self.map_frame(frame, check)]
        return self._task_cpus


@contextlib.contextmanager
def _explaining(tag: str = "") -> Iterator[None]:
    """Turn the server's errors into ours, or into the one that a task of the job `tag` raised."""
    try:
        yield
    except PySparkException as error:
        if tag and (packed := re.search(f"<{tag}:([^>]+)>", str(error))):
            raise pickle.loads(base64.b64decode(packed[1])).error from error
        raise actions.explain(str(error)) from error
