"""Converts a DataFrame where it lies: each partition is a task, and no row reaches the driver."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import pyarrow as pa
from pyspark.sql import DataFrame, functions
from pyspark.sql.types import StructField, StructType

from dataprep.encoding.columns import schema_of
from dataprep.execute import spool
from dataprep.execute.hooks import HookSource
from dataprep.options import ConvertOptions
from dataprep.plan.job import Job, TaskResult
from dataprep.progress import OnProgress, Progress
from dataprep.spark.actions import map_frame, partition_number
from dataprep.spark.columns import arrow_schema
from dataprep.spark.engine import SparkEngine, borrowed_worker, scratch_folder
from dataprep.spark.publishing import publish
from dataprep.summary import ConvertResult
from readers.errors import DataprepError
from readers.options import parse_list
from readers.schema import Schema
from readers.tables.base import check_columns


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

    def convert(job: Job) -> Iterator[tuple[int, TaskResult]]:
        done = 0
        progress(Progress("Converting", done, None, "inputs"))
        for number, result in map_frame(frame, partial(convert_partition, job)):
            done += result.inputs
            progress(Progress("Converting", done, None, "inputs"))
            yield number, result
        progress(Progress("Converting", done, done, "inputs"))

    engine = SparkEngine(frame.sparkSession.sparkContext, options.workers)
    return publish(output, options, hook, declared, convert, engine, progress)


def declared_schema(
    schema: StructType, options: ConvertOptions, hook: HookSource | None
) -> Schema | None:
    """The features that the columns become. Raises now if one can't be stored."""
    return None if hook else schema_of(arrow_schema(schema), exact=options.exact)


def is_vector(field: StructField) -> bool:
    return type(field.dataType).__name__ == "VectorUDT"


def convert_partition(job: Job, batches: Iterable[pa.RecordBatch]) -> TaskResult:
    """On an executor: what this attempt at the partition wrote."""
    if job.hook is None:
        return spool.convert_here(job, partition_number(), batches)
    with (
        borrowed_worker(job.folder) as worker,
        tempfile.NamedTemporaryFile(prefix="dataprep-", dir=scratch_folder()) as file,
    ):
        return spool.convert_in_worker(job, partition_number(), batches, worker, file)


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
