"""Converts a DataFrame where it lies: each partition is a task, and no row reaches the driver."""

from __future__ import annotations

import itertools
import tempfile
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, Protocol

import pyarrow as pa
from pyspark.sql import DataFrame

from dataprep.conversion.job import ConvertTask, Job, TaskResult
from dataprep.conversion.tasks import spool
from dataprep.encoding.columns import schema_of
from dataprep.hooks.loading import HookSource
from dataprep.options import ConvertOptions
from dataprep.progress import OnProgress, Progress
from dataprep.spark.actions import map_frame, partition_number
from dataprep.spark.columns import arrow_schema, is_vector, plain_column
from dataprep.spark.engine import SparkEngine, borrowed_worker, scratch_folder
from dataprep.spark.publishing import publish
from dataprep.summary import ConvertResult
from readers.errors import DataprepError
from readers.options import parse_flag, parse_list
from readers.tables.base import check_columns, repeated

_OPTIONS = ("columns", "sparse_vectors")


class Division(Protocol):
    """Sends rows to splits by their values, as `partitionBy` needs."""

    def arrange(self, frame: Any) -> Any:
        """The DataFrame with each group's rows together, and a last column that tells its group."""

    def divide(self, batch: pa.RecordBatch) -> Iterator[tuple[str, pa.RecordBatch]]:
        """On an executor: each group's name and rows, without that column."""

    def split_of(self, group: str) -> str: ...


def convert_dataframe(
    frame: Any,
    output: str,
    options: ConvertOptions,
    hook: HookSource | None,
    opening: dict[str, Any],
    progress: OnProgress,
    *,
    allow_repeat: bool = False,
    division: Division | None = None,
) -> ConvertResult:
    frame = _chosen(frame, options, opening)
    frame = division.arrange(frame) if division else frame
    declared = None if hook else schema_of(arrow_schema(frame.schema), exact=options.exact)

    def convert(job: Job) -> list[TaskResult]:
        done, partitions = 0, {}
        progress(Progress("Converting", done, None, "inputs"))
        for number, results in map_frame(frame, partial(_convert_partition, job, division)):
            partitions[number] = results
            done += sum(result.inputs for _, result in results)
            progress(Progress("Converting", done, None, "inputs"))
        progress(Progress("Converting", done, done, "inputs"))
        groups = [group for number in sorted(partitions) for group in partitions[number]]
        for group, result in groups if division else ():
            split = division and division.split_of(group)
            result.parts = [p._replace(shard=p.shard._replace(split=split)) for p in result.parts]
        return [result for _, result in groups]

    engine = SparkEngine(frame.sparkSession.sparkContext, options.workers)
    return publish(
        output, options, hook, declared, convert, engine, progress, allow_repeat=allow_repeat
    )


def _convert_partition(
    job: Job, division: Division | None, batches: Iterable[pa.RecordBatch]
) -> list[tuple[str, TaskResult]]:
    """On an executor: what this attempt at the partition wrote, for one group after another."""
    if division is None:
        return [("", _convert(job, 0, batches))]
    runs = (run for batch in batches for run in division.divide(batch))
    return [
        (group, _convert(job, place, (rows for _, rows in mine)))
        for place, (group, mine) in enumerate(itertools.groupby(runs, lambda run: run[0]))
    ]


def _convert(job: Job, place: int, batches: Iterable[pa.RecordBatch]) -> TaskResult:
    task = ConvertTask(partition_number(), place, [])
    if job.hook is None:
        return spool.convert_here(job, task, batches)
    with (
        borrowed_worker(job.folder) as worker,
        tempfile.NamedTemporaryFile(prefix="dataprep-", dir=scratch_folder()) as file,
    ):
        return spool.convert_in_worker(job, task, batches, worker, file)


def _chosen(frame: Any, options: ConvertOptions, opening: dict[str, Any]) -> DataFrame:
    """The columns and rows to convert, with ML vectors in plain types."""
    if not isinstance(frame, DataFrame) or ".connect." in type(frame).__module__:
        raise DataprepError(
            f"A Spark source must be a DataFrame of a classic session, not {type(frame)}. "
            "Make one with spark.createDataFrame, without Spark Connect."
        )
    if frame.isStreaming:
        raise DataprepError("A streaming DataFrame has no end. Append its batches in foreachBatch.")
    for name in opening.keys() - _OPTIONS:
        raise DataprepError(
            f"The option {name!r} is for readers. A DataFrame has: {', '.join(_OPTIONS)}."
        )
    if options.master not in (None, master := frame.sparkSession.sparkContext.master):
        raise DataprepError(f"The DataFrame lives on {master}. Leave `master` out.")
    names = parse_list(opening.get("columns", frame.columns))
    check_columns(names, frame.columns)
    for name in repeated(name for name in frame.columns if name in names):
        raise DataprepError(f"Several columns are named {name!r}. Rename or drop all but one.")
    sparse = parse_flag("sparse_vectors", opening.get("sparse_vectors", False))
    fields = [frame.schema[name] for name in names]
    if "columns" in opening or any(map(is_vector, fields)):
        frame = frame.select(*(plain_column(f, sparse=sparse).alias(f.name) for f in fields))
    return frame.limit(options.limit) if options.limit else frame
