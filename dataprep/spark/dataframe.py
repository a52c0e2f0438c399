"""Converts a DataFrame where it lies: each partition is a task, and no row reaches the driver."""

from __future__ import annotations

import contextlib
import os
import pickle
import re
import sys
import uuid
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa
from pyspark import TaskContext
from pyspark.sql import DataFrame, functions
from pyspark.sql.types import StructField, StructType

from dataprep.encoding.columns import schema_of
from dataprep.execute.hooks import HookFile, HookSource
from dataprep.execute.task import Conversion
from dataprep.options import ConvertOptions
from dataprep.plan.job import Job, Piece, TaskResult
from dataprep.progress import OnProgress, Progress
from dataprep.publish import commit
from dataprep.publish.driver import Driver
from dataprep.publish.staging import Staging, staged
from dataprep.runtime.engines import Engine
from dataprep.spark.columns import arrow_schema
from dataprep.spark.engine import SparkEngine, spark_failure
from dataprep.summary import ConvertResult
from readers.errors import DataprepError
from readers.io import storage
from readers.options import parse_list
from readers.schema import Schema
from readers.tables.base import check_columns

# Only text comes back from a failed task, in the midst of Java's and Python's frames.
_OPEN, _CLOSE = "<dataprep>", "</dataprep>"


def convert_dataframe(
    frame: Any,
    output: str,
    options: ConvertOptions,
    hook: HookSource | None,
    opening: dict[str, Any],
    progress: OnProgress,
) -> ConvertResult:
    frame = _chosen(frame, options, opening)
    declared = declared_schema(frame.schema, options, hook)
    with staged(output, options, new_identity()) as staging:
        job = Job(options, staging.folder, hook)
        try:
            progress(Progress("Converting", 0, None, "inputs"))
            results = _convert_partitions(frame, job)
            engine = SparkEngine(frame.sparkSession.sparkContext, options.workers)
            return commit_partitions(job, staging, engine, results, declared, progress)
        except BaseException:
            if not commit.is_pending(output):  # No later job could resume from these parts.
                storage.remove_tree(staging.folder)
            raise


def new_identity() -> dict[str, Any]:
    """Nothing tells whether a DataFrame has the rows that it had before, so each job is new."""
    return {"inputs": uuid.uuid4().hex, "hook": None}


def declared_schema(
    schema: StructType, options: ConvertOptions, hook: HookSource | None
) -> Schema | None:
    """The features that the columns become. Raises now if one can't be stored."""
    return None if hook else schema_of(arrow_schema(schema), exact=options.exact)


def is_vector(field: StructField) -> bool:
    return type(field.dataType).__name__ == "VectorUDT"


def convert_partition(job: Job, batches: Iterable[pa.RecordBatch]) -> tuple[int, TaskResult]:
    """Run on an executor. Gives the partition's number, and what this attempt at it wrote."""
    context = TaskContext.get()
    assert context is not None
    number, rows = context.partitionId(), 0
    with _leaving_no_trace(job.hook), Conversion(job, Piece(number, 0, [])) as conversion:
        for batch in batches:
            conversion.add_batch(batch, f"partition {number}", rows)
            rows += batch.num_rows
        return number, conversion.finish()


def commit_partitions(
    job: Job,
    staging: Staging,
    engine: Engine,
    numbered: Iterable[tuple[int, TaskResult]],
    declared: Schema | None,
    progress: OnProgress = lambda _: None,
) -> ConvertResult:
    """Commit the one attempt at each partition that Spark accepted."""
    results = [result for _, result in sorted(numbered, key=lambda pair: pair[0])]
    with contextlib.closing(Driver(job, staging, engine, progress, {})) as driver:
        return driver.commit(results, {}, None, declared)


def _chosen(frame: Any, options: ConvertOptions, opening: dict[str, Any]) -> DataFrame:
    """The columns and rows to convert, with ML vectors as plain lists."""
    if not isinstance(frame, DataFrame) or ".connect." in type(frame).__module__:
        raise DataprepError(
            f"A Spark source must be a DataFrame of a classic session, not {type(frame)}. "
            "Make one with spark.createDataFrame, without Spark Connect."
        )
    if frame.isStreaming:
        raise DataprepError("A streaming DataFrame has no end. Append its batches in foreachBatch.")
    for name in opening.keys() - {"columns"}:
        raise DataprepError(f"The option {name!r} is for readers, and a DataFrame has none.")
    if options.master not in (None, master := frame.sparkSession.sparkContext.master):
        raise DataprepError(f"The DataFrame lives on {master}. Leave `master` out.")
    if "columns" in opening:
        names = parse_list(opening["columns"])
        check_columns(names, frame.columns)
        frame = frame.select(*map(_column, names))
    for field in filter(is_vector, frame.schema):
        from pyspark.ml.functions import vector_to_array

        vector = _column(field.name)
        frame = frame.withColumn(
            field.name, functions.when(vector.isNotNull(), vector_to_array(vector))
        )
    return frame.limit(options.limit) if options.limit else frame


def _column(name: str) -> Any:
    return functions.col("`" + name.replace("`", "``") + "`")


def _convert_partitions(frame: DataFrame, job: Job) -> list[tuple[int, TaskResult]]:
    def convert(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        try:
            outcome = convert_partition(job, batches)
        except DataprepError as error:
            raise RuntimeError(f"{_OPEN}{error}{_CLOSE}") from None
        yield pa.record_batch({"outcome": [pickle.dumps(outcome)]})

    # mapInArrow looks each column up by its name, which fails for a name with a dot in it.
    names = frame.columns
    numbered = frame.toDF(*(f"c{place}" for place in range(len(names))))
    outcomes = numbered.mapInArrow(
        lambda batches: convert(batch.rename_columns(names) for batch in batches), "outcome binary"
    )
    try:
        return [pickle.loads(row.outcome) for row in outcomes.collect()]
    except Exception as error:
        if ours := re.search(f"{_OPEN}(.*?){_CLOSE}", str(error), re.DOTALL):
            raise DataprepError(ours[1]) from None
        raise spark_failure(error) from error


@contextlib.contextmanager
def _leaving_no_trace(hook: HookSource | None) -> Iterator[None]:
    """Spark reuses this process, so the next job must not meet this hook's folder or siblings."""
    folder, path, modules = os.getcwd(), list(sys.path), set(sys.modules)
    try:
        yield
    finally:
        if isinstance(hook, HookFile):
            files = {os.path.join(sys.path[0], name) for name in hook.bundle.files}
            for name in set(sys.modules) - modules:
                if vars(sys.modules[name]).get("__file__") in files:
                    del sys.modules[name]
            os.chdir(folder)
            sys.path[:] = path
