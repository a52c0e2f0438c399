"""`dataprep.convert`."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from dataprep.conversion.pipeline import run_conversion
from dataprep.conversion.request import Request
from dataprep.conversion.sources.opening import name_sources, open_source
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

_WORKER_MODULE = "dataprep.conversion.tasks.files"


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

    Calling again after a failure or a kill resumes the job, unless its source is a DataFrame.
    Raises `DataprepError`.
    """
    given = {
        name: value
        for name, value in locals().items()
        if name in ConvertOptions.__dataclass_fields__
    }
    started, output = time.monotonic(), storage.normalize(output)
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
    if type(source).__module__.startswith("pyspark."):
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
    if options.dry_run:
        options = replace(options, engine="local", master=None)
    # Local workers import while we plan, and YARN gives up on a driver that is slow to start Spark.
    with start_engine(options.engine, options.workers, options.master, _WORKER_MODULE) as engine:
        recipe = Recipe(options, hook, opening, output)
        request = Request(name_sources(source), output, options, hook, recipe, progress)
        return run_conversion(request, lambda: open_source(source, opening, request), engine)
