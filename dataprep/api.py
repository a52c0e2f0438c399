"""`dataprep.convert`: checks the options, starts an engine, and runs the pipeline."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Protocol

from dataprep.conversion.pipeline import run_conversion
from dataprep.conversion.request import Request
from dataprep.conversion.sources.opening import check_source, name_sources, open_source
from dataprep.conversion.tasks.classes import read_classes
from dataprep.encoding import advice
from dataprep.history.recipe import Recipe
from dataprep.hooks.loading import HookSource, hook_source
from dataprep.options import ConvertOptions
from dataprep.progress import OnProgress
from dataprep.runtime.engines import start_engine
from dataprep.summary import ConvertResult
from readers import registry
from readers.datasets import manifest
from readers.io import storage

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

_WORKER_MODULE = "dataprep.conversion.tasks.files"


class ArrowStream(Protocol):
    """A table that exports its batches through Arrow's C stream interface."""

    def __arrow_c_stream__(self, requested_schema: object = None) -> object: ...


def convert(
    source: registry.Source | DataFrame | ArrowStream,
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
    keep_days: int | None = None,
    allow_shrink: bool = False,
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
    float32: str | Sequence[str] = (),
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
    """Convert a source into a sharded dataset.

    The dataset appears whole or not at all. Calling again after a failure or a kill resumes the
    job, unless its source is a DataFrame or a table in memory.

    Args:
        source: A path, glob or URL, a list of those, a reader, a Spark DataFrame, or a table that
            exports an Arrow stream, as those of pyarrow, pandas and Polars do.
        output: The dataset's folder or URL. For a DataFrame of Spark Connect it can't be relative.
        hook: A Python file that defines `prepare_data`, `prepare_batch` or `prepare_stream`, or
            the function itself. Without one, each file or row is stored as it is.
        hook_params: Keyword arguments for the hook, as a dict or as text like `"size=32;mode=L"`.
        batch_size: The inputs in each call of `prepare_batch`.
        input_timeout: The seconds that the hook may take on one input before that input fails.
        format: `"recordio"`, the default, or `"tfrecord"`. An append defaults to its dataset's.
        compression: `"auto"`, `"none"`, `"snappy"`, `"gzip"` or `"zlib"`, as the format allows.
        records_per_file: The exact number of records in every shard but the last.
        shard_size: The most bytes in a shard. It is `"128MB"` unless `records_per_file` is given.
        workers: The number of worker processes, by default one for each core.
        engine: `"local"`, the default, or `"spark"`. A Spark DataFrame uses its own session.
        master: The Spark master, or a Spark Connect server as `sc://HOST:PORT`, to use when no
            session is running. The variable `SPARK_REMOTE` names a server too.
        overwrite: Replace the dataset in `output`.
        append: Add to the dataset in `output` the inputs that it doesn't have yet.
        update: Make the dataset in `output` equal to the source, converting only what changed.
            A DataFrame or a table in memory is converted whole.
        keep_days: How long replaced versions stay. By default the one that this call replaces stays
            for 7 days. A number applies to all of them, and 0 keeps none.
        allow_shrink: Let an update lose half of the records or more to inputs that vanished.
        dry_run: Return the plan, and change nothing.
        flat: Write only shards, straight into `output`, with no manifest.
        sync: Wait for the disk, so that the dataset survives a power cut.
        on_error: `"fail"` stops at the first bad input. `"skip"` lists it in `rejected.jsonl`.
        max_errors: The most inputs that may be skipped.
        shuffle: Put each split's records in a uniformly random order.
        seed: The seed of the shuffle.
        shuffle_memory: The bytes that a worker may hold to shuffle or to find duplicates.
        split: The splits and their shares, such as `"train=0.9,val=0.1"`, or `"none"` to merge
            the source's own splits, which are kept by default. `"folders"` keeps even a lone one.
        split_key: The column whose hash chooses a row's split. Files go by their names.
        split_by: A column whose value is the name of each record's split.
        dedup: Keep only the first record with each value of this feature.
        exact: The float64 or uint64 features to store as 8 bytes each.
        float32: The float64 features to round to float32, or `"all"`. Others keep every bit.
        raw_arrays: Store numeric arrays as their bytes, which read faster.
        random_access: Index every record, for lookups. The shards are then uncompressed.
        limit: Convert only this many inputs, from the start of the source.
        group_by_key: Make one sample of the files with one stem, in a folder or its siblings.
        nested: Open the archives that lie inside archives or folders.
        annotations: A file of labels or other values to join to the source's files.
        classes: The class names in the order of their numbers: a list, a text file or a dataset.
        columns: The columns or features to read.
        reader: The reader's name, where it can't be told from the source.
        reader_options: Keyword arguments for the reader.
        progress: A function to call with a `(stage, done, total, unit)` tuple as work is done.

    Returns:
        The counts of what was read and written.

    Raises:
        DataprepError: If an option or an input is bad, the hook fails, or `output` may not be
            written. Its `kind` says which, and its message gives the remedy.

    Example:
        >>> from pathlib import Path
        >>> import dataprep
        >>> _ = Path("towns.csv").write_text("name,people\\nAsh,120\\nElm,0\\nOak,75\\n")
        >>> def prepare_data(row):
        ...     return row if row["people"] else None
        >>> result = dataprep.convert("towns.csv", "towns", hook=prepare_data, workers=1)
        >>> result.inputs, result.records, result.dropped
        (3, 2, 1)
    """
    given = {
        name: value
        for name, value in locals().items()
        if name in ConvertOptions.__dataclass_fields__
    }
    started = time.monotonic()
    is_frame = type(source).__module__.startswith("pyspark.")
    if is_frame and (spark := getattr(source, "sparkSession", None)):
        from dataprep.spark import paths

        output = paths.resolve(spark, output)
    output = storage.normalize(output)
    if append and manifest.has_manifest(output):
        base = manifest.read_manifest(output)
        given |= {"format": format or base.format, "compression": compression or base.compression}
    given["classes"] = None if classes is None else read_classes(classes)
    options = ConvertOptions.parse(**given)
    advice.warn_of_table_suffix(output, options.format)
    for_reader = {
        "reader": reader,
        "columns": columns,
        "group_by_key": group_by_key,
        "nested": nested,
        "annotations": annotations and os.fspath(annotations),
    }
    opening = {**(reader_options or {}), **{k: v for k, v in for_reader.items() if v}}
    run: Callable[..., ConvertResult] = _convert_source
    if is_frame:
        from dataprep.spark.dataframe import convert_dataframe

        run = convert_dataframe
    result = run(source, output, options, hook_source(hook), opening, progress or (lambda _: None))
    return replace(result, duration_seconds=round(time.monotonic() - started, 3))


def _convert_source(
    source: registry.Source,
    output: str,
    options: ConvertOptions,
    hook: HookSource | None,
    opening: dict[str, Any],
    progress: OnProgress,
) -> ConvertResult:
    check_source(source)
    if options.dry_run:
        options = replace(options, engine="local", master=None)
    # Local workers import while we plan, and YARN gives up on a driver that is slow to start Spark.
    with start_engine(options.engine, options.workers, options.master, _WORKER_MODULE) as engine:
        recipe = Recipe(options, hook, opening, output)
        request = Request(name_sources(source), output, options, hook, recipe, progress)
        return run_conversion(request, lambda: open_source(source, opening, request), engine)
