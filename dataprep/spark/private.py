"""Every use of pyspark's private names, and what differs between its versions.

`tests/dataprep/spark/test_private.py` states what each must do.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import pyspark

from dataprep.runtime.output import is_debug
from readers.errors import DataprepError

if TYPE_CHECKING:
    import pyarrow as pa
    from pyspark.sql import Column, DataFrame, SparkSession
    from pyspark.sql.types import DataType, StructType

PANDAS_WARNING = "PySpark does not yet fully support pandas"


@contextlib.contextmanager
def _needing(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # A client of Spark Connect may have no py4j to import.
        is_java = type(error).__name__ == "Py4JError" and "does not exist" in str(error)
        if not (is_java or isinstance(error, AttributeError | ImportError)):
            raise
        raise DataprepError(
            f"pyspark {pyspark.__version__} lacks {name}, which dataprep needs. "
            "Upgrade dataprep, or use Spark 3.5 to 4.3."
        ) from error


def has_classic() -> bool:
    """Return False for the package `pyspark-client`, which has only Spark Connect."""
    return hasattr(pyspark, "SparkContext")


def active_connect_session() -> SparkSession | None:
    """Return this thread's or else this process's session of Spark Connect, or None."""
    if module := sys.modules.get("pyspark.sql.connect.session"):  # Importing it needs gRPC.
        with contextlib.suppress(pyspark.errors.PySparkException):
            return module.SparkSession.active()
    return None


def server_of(session: SparkSession) -> str:
    """Return the host and the port of a session of Spark Connect."""
    with _needing("SparkConnectClient._builder"):
        return session.client._builder.endpoint  # type: ignore[attr-defined]


def active_context() -> pyspark.SparkContext | None:
    """Return the running SparkContext, or None. The public `getOrCreate` would start one."""
    with _needing("SparkContext._active_spark_context"):
        return pyspark.SparkContext._active_spark_context if has_classic() else None


def start_jvm() -> None:
    """Start the JVM, without which SparkConf doesn't show spark-submit's settings."""
    with _needing("SparkContext._ensure_initialized"):
        start = pyspark.SparkContext._ensure_initialized
    start()


def count_slots(context: pyspark.SparkContext) -> int:
    """Count the tasks that the registered executors can run at once."""
    with _needing("SparkContext.maxNumConcurrentTasks"):
        scala = context._jsc.sc()
        return scala.maxNumConcurrentTasks(scala.resourceProfileManager().defaultResourceProfile())


def count_executors(context: pyspark.SparkContext) -> int:
    with _needing("SparkContext.getExecutorIds"):
        return context._jsc.sc().getExecutorIds().size()


def hadoop_file_system(spark: SparkSession) -> tuple[str, str | None]:
    """Return the URL of a classic session's default file system, and its working folder's path.

    The path is None if Hadoop can't open that file system, which jobs that give URLs don't need.
    """
    from py4j.protocol import Py4JError

    with _needing("SessionState.newHadoopConf"):
        conf = spark._jsparkSession.sessionState().newHadoopConf()
        systems = spark._jvm.org.apache.hadoop.fs.FileSystem  # type: ignore[union-attr]
        url = systems.getDefaultUri(conf).toString()
    try:
        return url, systems.get(conf).getWorkingDirectory().toUri().getPath()
    except (Py4JError, pyspark.errors.PySparkException):
        return url, None


def extend_property(owner: type[Any], name: str, mixin: type[Any]) -> None:
    """Make a property such as `df.write` add `mixin` to its result. Spark has no setting for that.

    Classic and Connect sessions have unrelated classes, so the result keeps the one that it had.
    Its attribute `_dataprep_owner` is the object that has the property.
    """
    with _needing(f"{owner.__name__}.{name}"):
        original = inspect.unwrap(getattr(owner, name).fget)

    @functools.cache
    def subclass(theirs: type[Any]) -> type[Any]:
        return type(theirs.__name__, (mixin, theirs), {})

    @functools.wraps(original)
    def extended(self: object) -> object:
        made = original(self)
        made.__class__ = subclass(made.__class__)
        made._dataprep_owner = self
        return made

    setattr(owner, name, property(extended))


def with_arrow_column(
    frame: DataFrame,
    name: str,
    function: Callable[[Iterator[pa.Array]], Iterator[pa.Array]],
    of: Column,
    kind: DataType,
) -> DataFrame:
    """Add the column `name`, which `function` computes from the Arrow arrays of the column `of`.

    Spark reads `function`'s annotations, which must be `Iterator[pa.Array]`.
    """
    from pyspark.sql import functions, types

    def on_batches(batches: Iterable[Any]) -> Iterator[Any]:
        import pyarrow as pa

        kept, given = itertools.tee(batches)
        for batch, made in zip(kept, function(one.columns[-1] for one in given), strict=True):
            yield pa.record_batch([*batch.columns[:-1], made], batch.schema.names)

    with without_pandas_warning():
        if hasattr(functions, "arrow_udf"):  # From Spark 4.1 on, only that column need travel.
            udf = functions.arrow_udf(function, kind)  # type: ignore[call-overload]
            return frame.withColumn(name, udf(of))
        both = frame.withColumn(name, of)
        numbered = both.toDF(*(f"c{place}" for place in range(len(both.columns))))
        schema = types.StructType(numbered.schema.fields[:-1]).add(numbered.columns[-1], kind)
        return numbered.mapInArrow(on_batches, schema).toDF(*both.columns)


def to_arrow_schema(schema: StructType) -> pa.Schema:
    """Convert a Spark schema, with times in UTC, which is the only choice before Spark 4.1."""
    convert = _arrow_function("to_arrow_schema")
    has_zone = "timezone" in inspect.signature(convert).parameters
    return convert(schema, timezone="UTC") if has_zone else convert(schema)


def from_arrow_schema(schema: pa.Schema) -> StructType:
    return _arrow_function("from_arrow_schema")(schema)


def _arrow_function(name: str) -> Callable[..., Any]:
    with _needing(f"sql.pandas.types.{name}"):
        from pyspark.sql.pandas import types

        return getattr(types, name)


@contextlib.contextmanager
def without_pandas_warning() -> Iterator[None]:
    """Hide pyspark's warning of pandas 3, since Arrow batches never pass through pandas."""
    with warnings.catch_warnings():
        if not is_debug():
            warnings.filterwarnings("ignore", PANDAS_WARNING)
        yield
