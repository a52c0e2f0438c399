"""`dataprep.convert`."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from dataprep.encoding import advice
from dataprep.execute.hooks import HookSource, hook_source
from dataprep.options import ConvertOptions
from dataprep.plan.job import Job
from dataprep.plan.sources import FileSource, RangeSource
from dataprep.progress import OnProgress
from dataprep.publish.driver import Driver, result_of
from dataprep.publish.staging import staged
from dataprep.runtime.engines import start_engine
from dataprep.summary import ConvertResult
from readers.base import Reader, digest
from readers.datasets import manifest
from readers.errors import DataprepError
from readers.files.base import FileReader
from readers.io import storage
from readers.registry import open_reader
from readers.schema import Schema


def convert(
    source: Any,
    output: str | os.PathLike[str],
    *,
    hook: str | os.PathLike[str] | Callable[..., Any] | None = None,
    hook_params: Mapping[str, Any] | str | None = None,
    batch_size: int | None = None,
    input_timeout: float | None = None,
    format: str | None = None,
    compression: str | None = None,
    records_per_file: int | None = None,
    shard_size: int | str | None = None,
    workers: int | None = None,
    engine: str | None = None,
    master: str | None = None,
    overwrite: bool = False,
    append: bool = False,
    update: bool = False,
    dry_run: bool = False,
    flat: bool = False,
    sync: bool = True,
    on_error: str = "fail",
    max_errors: int | None = None,
    shuffle: bool = False,
    seed: int = 0,
    shuffle_memory: int | str | None = None,
    split: str | Mapping[str, float] | None = None,
    split_key: str | None = None,
    split_by: str | None = None,
    dedup: str | None = None,
    exact: str | Sequence[str] = (),
    raw_arrays: bool = False,
    random_access: bool = False,
    limit: int | None = None,
    group_by_key: bool = False,
    nested: bool = False,
    annotations: str | os.PathLike[str] | None = None,
    classes: str | os.PathLike[str] | Sequence[str] | None = None,
    columns: Sequence[str] | None = None,
    reader: str | None = None,
    reader_options: Mapping[str, Any] | None = None,
    progress: OnProgress | None = None,
) -> ConvertResult:
    """Convert `source` into a sharded dataset in the folder or URL `output`.

    `source` is a path, glob or URL, a list of those, a reader, or a Spark DataFrame. `hook` is a
    Python file's path, or the function itself. The other options are the command's, which
    docs/converting.md describes. `progress` is called with a `(stage, done, total, unit)` tuple.

    Calling again after a failure or a kill resumes the job. Raises `DataprepError`.
    """
    given = {
        name: value
        for name, value in locals().items()
        if name in ConvertOptions.__dataclass_fields__
    }
    output = storage.normalize(output)
    advice.warn_of_table_suffix(output, format)
    if append and manifest.has_manifest(output):
        base = manifest.read_manifest(output)
        given |= {"format": format or base.format, "compression": compression or base.compression}
    options = ConvertOptions.parse(**given)
    opening = dict(reader_options or {})
    opening |= {
        k: v
        for k, v in {
            "reader": reader,
            "columns": columns,
            "group_by_key": group_by_key,
            "nested": nested,
            "annotations": annotations and os.fspath(annotations),
        }.items()
        if v
    }
    report = progress or (lambda _: None)
    if type(source).__module__.startswith("pyspark."):
        from dataprep.spark.dataframe import convert_dataframe

        return convert_dataframe(source, output, options, hook_source(hook), opening, report)
    return _convert(source, opening, output, options, hook_source(hook), report)


def _convert(
    uri: Any,
    opening: dict[str, Any],
    output: str,
    options: ConvertOptions,
    hook: HookSource | None,
    progress: OnProgress,
) -> ConvertResult:
    with contextlib.ExitStack() as stack:
        # Local workers start first, to import while we plan. Spark is too slow to start in vain.
        engine = None
        if options.engine == "local":
            engine = stack.enter_context(start_engine("local", options.workers, None))
        reader = open_reader(uri, **opening)
        _check_source(reader, output, options)
        fingerprint = reader.fingerprint()
        identity = {
            "inputs": digest([fingerprint, sorted(opening.items())]),
            "hook": hook and hook.digest(),
        }
        staging = stack.enter_context(staged(output, options, identity))
        if staging.committed is not None:
            return result_of(output, staging.committed, staging.committed["inputs"])
        finished = staging.finished_tasks()
        engine = engine or stack.enter_context(
            start_engine("spark", options.workers, options.master)
        )
        job = Job(options, staging.folder, hook)
        driver = stack.enter_context(
            contextlib.closing(Driver(job, staging, engine, progress, finished))
        )
        source = (
            FileSource(reader, job, engine, progress)
            if isinstance(reader, FileReader)
            else RangeSource(reader, job)
        )
        with contextlib.closing(source):
            if isinstance(source, FileSource) and (
                hook is None or hook.form("files", options) == "batch"
            ):
                source.number_classes((staging.base and staging.base.class_names) or [], progress)
            results = driver.convert(source.pieces(), lambda: source.total)
        if isinstance(reader, FileReader) and reader.fingerprint() != fingerprint:
            raise DataprepError(
                "A source changed while it was read. Convert again with --overwrite."
            )
        return driver.commit(results, source.skipped(), source.class_names, _empty_schema(job))


def _empty_schema(job: Job) -> Schema | None:
    """A table with no rows still has its columns."""
    if job.hook is not None or job.reader is None:
        return None
    metadata = job.reader.metadata
    if metadata.arrow_schema is None or any(
        count for _, count in job.reader.create_shards().values()
    ):
        return metadata.schema
    from dataprep.encoding.columns import schema_of

    return schema_of(metadata.arrow_schema, exact=job.options.exact)


def _check_source(reader: Reader, output: str, options: ConvertOptions) -> None:
    if isinstance(reader, FileReader):
        if options.split_key:
            raise DataprepError("Files are split by their names, so leave --split-key out.")
        for source in reader.folders:
            if f"{output}/".startswith(f"{source}/"):
                raise DataprepError(f"The output is inside the source {source}. Put it elsewhere.")
