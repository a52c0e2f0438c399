"""`dataprep.convert`."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from dataprep.conversion.pipeline import announce_reasons, convert_source
from dataprep.conversion.publishing.staging import find_dataset
from dataprep.conversion.tasks.classes import read_classes
from dataprep.encoding import advice
from dataprep.hooks.loading import HookSource, hook_source
from dataprep.options import ConvertOptions
from dataprep.progress import OnProgress
from dataprep.summary import ConvertResult
from readers.datasets import manifest
from readers.io import storage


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
    run = _convert_dataframe if type(source).__module__.startswith("pyspark.") else convert_source
    result = run(source, output, options, hook_source(hook), opening, progress or (lambda _: None))
    return replace(result, duration_seconds=round(time.monotonic() - started, 3))


def _convert_dataframe(
    frame: Any,
    output: str,
    options: ConvertOptions,
    hook: HookSource | None,
    opening: dict[str, Any],
    progress: OnProgress,
) -> ConvertResult:
    from dataprep.spark.dataframe import convert_dataframe

    reasons = []
    if options.dry_run or options.update:
        exists = find_dataset(output, options) is not None
        if options.update and exists:
            reasons = announce_reasons(output, ["nothing tells what changed in a DataFrame"])
        if options.dry_run:
            action = ("append" if options.append else "overwrite") if exists else "create"
            return ConvertResult(output=output, action=action, reasons=reasons, dry_run=True)
        options = replace(options, update=False, overwrite=True)
    result = convert_dataframe(frame, output, options, hook, opening, progress)
    return replace(result, reasons=reasons, read_as="a DataFrame")
