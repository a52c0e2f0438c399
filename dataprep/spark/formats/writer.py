"""`df.write` for our formats, as a conversion.

Spark's Python data sources won't do for writing. They have neither `partitionBy` nor the default
save mode, and they commit in a process that can't run tasks on the executors.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pyspark.sql import DataFrame
from pyspark.sql.types import BinaryType

from dataprep.hooks.loading import hook_source
from dataprep.options import ConvertOptions
from dataprep.spark import paths, sequences
from dataprep.spark.columns import column, without_decimals
from dataprep.spark.dataframe import convert_dataframe
from dataprep.spark.formats import folders, options
from readers.datasets import manifest
from readers.errors import DataprepError
from readers.io import storage


def save(
    frame: DataFrame,
    path: str,
    format: str,
    mode: str,
    partition_by: list[str],
    given: dict[str, Any],
) -> None:
    """Write `frame` as a dataset, or in Spark's layout if the job or the folder calls for that."""
    output = storage.normalize(paths.resolve(frame.sparkSession, path))
    if mode in ("error", "ignore") and folders.is_taken(output):
        if mode == "ignore":
            return
        raise DataprepError(f'{output} already exists. Set .mode("overwrite") or .mode("append").')
    default = frame.sparkSession.conf.get("spark.sql.sources.partitionOverwriteMode")
    is_dynamic = given.pop("partitionOverwriteMode", default).lower() == "dynamic"
    record_type = options.record_type(format, given)
    given.pop("recordType", None)
    # spark-tfrecord has this name too, and its recordType is optional.
    may_be_theirs = format == "tfrecord" and not (record_type or given.get("flat"))
    if may_be_theirs and (partition_by or folders.has_parts(output)):
        record_type = "Example"
    hook = _hook(frame, given.pop("raw", False), record_type, partition_by, given.pop("hook", None))
    for field in frame.schema if record_type else ():  # spark-tfrecord stores decimals as floats.
        if (kind := without_decimals(field.dataType)) != field.dataType:
            frame = frame.withColumn(field.name, column(field.name).cast(kind))
    if record_type or partition_by:  # Spark's layout has spark-tfrecord's bytes.
        given.setdefault("float32", "all")
    for theirs, ours in (("codec", "compression"), ("maxRecordsPerFile", "records_per_file")):
        if value := given.pop(theirs, None):
            given[ours] = value
    if mode == "append" and manifest.has_manifest(output):
        given.setdefault("compression", manifest.read_manifest(output).compression)
    opening = {"sparse_vectors": given.pop("sparse_vectors", False)}
    checked = ConvertOptions.parse(
        format=options.SHARD_FORMATS[format],
        overwrite=mode == "overwrite",
        append=mode == "append",
        **given,
    )
    division = folders.Folders(partition_by)
    with (
        folders.as_part_files(output, checked, division, is_dynamic=is_dynamic)
        if record_type or partition_by
        else folders.as_dataset(output, checked)
    ) as target:
        convert_dataframe(
            frame,
            target,
            checked,
            hook_source(hook),
            opening,
            lambda _: None,
            allow_repeat=True,
            division=division if partition_by else None,
        )


def _hook(
    frame: DataFrame, raw: bool, record_type: str | None, keys: list[str], own: str | None
) -> str | Callable[..., Any] | None:
    if raw or record_type == "ByteArray":
        stored = [field for field in frame.schema if field.name not in keys]
        if own or [field.dataType for field in stored] != [BinaryType()]:
            raise DataprepError("`raw` and ByteArray write one binary column, and take no hook.")
        name = stored[0].name

        def only_value(row: dict[str, bytes | None]) -> bytes:
            if (record := row[name]) is None:
                raise ValueError("A record can't be null. Filter the nulls out.")
            return record

        return only_value
    if record_type == "SequenceExample":
        if own:
            raise DataprepError("A hook makes its own records, so leave recordType out.")
        return sequences.prepare_batch
    return own
