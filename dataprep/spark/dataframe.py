"""Converts a DataFrame where it lies: each partition is a task, and no row reaches the driver."""

from __future__ import annotations

import itertools
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, Protocol

import pyarrow as pa
from pyspark.sql import DataFrame

from dataprep.conversion.job import Converted, ConvertTask, Job, TaskResult
from dataprep.conversion.pipeline import run_conversion
from dataprep.conversion.request import Request
from dataprep.conversion.runner import TaskRunner
from dataprep.conversion.sources.base import (
    ChooseUnread,
    ListedSource,
    Masks,
    UnrepeatableSource,
    Workspace,
)
from dataprep.conversion.tasks import spool
from dataprep.encoding.columns import schema_of
from dataprep.history.recipe import Recipe
from dataprep.hooks import usage
from dataprep.hooks.loading import HookSource
from dataprep.options import ConvertOptions
from dataprep.progress import OnProgress, Progress
from dataprep.spark.actions import partition_number
from dataprep.spark.backend import Backend, backend_of, check_master, is_connect
from dataprep.spark.columns import arrow_schema, is_vector, plain_column
from dataprep.spark.engine import SparkEngine, borrowed_worker, scratch_folder
from dataprep.summary import ConvertResult
from readers.errors import DataprepError
from readers.options import parse_flag, parse_list
from readers.schema import Schema
from readers.tables.base import check_columns, repeated

_NAME = "a DataFrame"
_OPTIONS = ("columns", "sparse_vectors")


class Division(Protocol):
    """Sends rows to splits by their values, as `partitionBy` needs."""

    def arrange(self, frame: DataFrame) -> DataFrame:
        """Put each group's rows together, and add a last column that tells a row's group."""

    def divide(self, batch: pa.RecordBatch) -> Iterator[tuple[str, pa.RecordBatch]]:
        """Yield each group's name and rows, without that column. This runs on an executor."""

    def split_of(self, group: str) -> str: ...


def convert_dataframe(
    frame: DataFrame,
    output: str,
    options: ConvertOptions,
    hook: HookSource | None,
    opening: dict[str, Any],
    progress: OnProgress,
    *,
    allow_repeat: bool = False,
    division: Division | None = None,
) -> ConvertResult:
    """Run the pipeline on a DataFrame, with its own session as the engine."""
    backend = _backend_for(frame, options)
    frame = _chosen(frame, options, opening)
    recipe = Recipe(options, hook, {}, output)
    request = Request([_NAME], output, options, hook, recipe, progress, allow_repeat)
    engine = SparkEngine(backend, options.workers)
    return run_conversion(request, lambda: FrameSource(frame, backend, request, division), engine)


class FrameSource(UnrepeatableSource, ListedSource):
    """A DataFrame as a `Source`. It is its own listing, since Spark finds the partitions."""

    def __init__(
        self, frame: DataFrame, backend: Backend, request: Request, division: Division | None
    ) -> None:
        super().__init__(_NAME, request.scope)
        self._backend = backend
        self._frame, self._division = division.arrange(frame) if division else frame, division
        self._schema = None
        if request.hook is None:  # This refuses a type that can't be stored before any task runs.
            self._schema = schema_of(arrow_schema(self._frame.schema), **request.options.encoding)

    def list_inputs(
        self,
        workspace: Workspace,
        known_classes: Sequence[str] = (),
        choose_unread: ChooseUnread | None = None,
    ) -> FrameSource:
        return self

    def empty_schema(self) -> Schema | None:
        return self._schema

    def convert(self, runner: TaskRunner, wanted: Masks) -> Converted:
        done, partitions, division = 0, {}, self._division
        runner.progress(Progress("Converting", done, None, "inputs"))
        convert = partial(_convert_partition, runner.job, division)
        for number, results in self._backend.map_frame(self._frame, convert):
            partitions[number] = results
            for _, result in results:
                usage.check_variables(result.usage)
            done += sum(result.inputs for _, result in results)
            runner.progress(Progress("Converting", done, None, "inputs"))
        runner.progress(Progress("Converting", done, done, "inputs"))
        converted = Converted()
        for group, result in (one for number in sorted(partitions) for one in partitions[number]):
            converted.add(result)
            for part in result.parts:
                split = division.split_of(group) if division else part.shard.split
                converted.parts.append(part._replace(shard=part.shard._replace(split=split)))
        return converted


def _convert_partition(
    job: Job, division: Division | None, batches: Iterable[pa.RecordBatch]
) -> list[tuple[str, TaskResult]]:
    """Convert a partition on an executor, and return the result of each of its groups."""
    if division is None:
        return [("", _convert(job, 0, batches))]
    runs = (run for batch in batches for run in division.divide(batch))
    return [
        (group, _convert(job, place, (rows for _, rows in mine)))
        for place, (group, mine) in enumerate(itertools.groupby(runs, lambda run: run[0]))
    ]


def _convert(job: Job, place: int, batches: Iterable[pa.RecordBatch]) -> TaskResult:
    task = ConvertTask(partition_number(), place, None)
    if job.hook is None:
        return spool.convert_here(job, task, batches)
    with (
        borrowed_worker(job.folder) as worker,
        tempfile.NamedTemporaryFile(prefix="dataprep-", dir=scratch_folder()) as file,
    ):
        return spool.convert_in_worker(job, task, batches, worker, file)


def _backend_for(frame: object, options: ConvertOptions) -> Backend:
    if not isinstance(frame, DataFrame):
        if is_connect(frame) and hasattr(frame, "sparkSession"):
            backend_of(frame.sparkSession)  # This refuses Spark 3, where it is another class.
        raise DataprepError(
            f"A Spark source must be a DataFrame, not {type(frame)}. Make one with "
            "spark.createDataFrame."
        )
    check_master(options.master, backend := backend_of(frame.sparkSession))
    return backend


def _chosen(frame: DataFrame, options: ConvertOptions, opening: dict[str, Any]) -> DataFrame:
    """Select the columns and rows to convert, with ML vectors in plain types."""
    if frame.isStreaming:
        raise DataprepError("A streaming DataFrame has no end. Append its batches in foreachBatch.")
    for name in opening.keys() - _OPTIONS:
        raise DataprepError(
            f"The option {name!r} is for readers. A DataFrame has: {', '.join(_OPTIONS)}."
        )
    names = parse_list(opening.get("columns", frame.columns))
    check_columns(names, frame.columns)
    for name in repeated(name for name in frame.columns if name in names):
        raise DataprepError(f"Several columns are named {name!r}. Rename or drop all but one.")
    sparse = parse_flag("sparse_vectors", opening.get("sparse_vectors", False))
    fields = [frame.schema[name] for name in names]
    if "columns" in opening or any(map(is_vector, fields)):
        frame = frame.select(*(plain_column(f, sparse=sparse).alias(f.name) for f in fields))
    return frame.limit(options.limit) if options.limit else frame
