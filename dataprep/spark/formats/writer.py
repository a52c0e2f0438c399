"""`df.write` for our formats, as a conversion.

Spark's Python data sources won't do for writing. They have neither `partitionBy` nor the default
save mode, and they commit in a process that can't run tasks on the executors.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, Self

from pyspark.sql import DataFrame, DataFrameWriter
from pyspark.sql.types import BinaryType

from dataprep.hooks.loading import hook_source
from dataprep.options import ConvertOptions
from dataprep.spark import sequences
from dataprep.spark.columns import column, without_decimals
from dataprep.spark.dataframe import convert_dataframe
from dataprep.spark.formats import options
from dataprep.spark.formats.folders import Folders, as_part_files
from readers.datasets import manifest
from readers.errors import DataprepError
from readers.io import storage


class FormatWriter(DataFrameWriter):
    """A writer that saves our formats itself, and leaves all others to Spark."""

    def __init__(self, frame: DataFrame) -> None:
        super().__init__(frame)
        self.__frame, self.__format, self.__mode = frame, "", "error"
        self.__options: dict[str, Any] = {}
        self.__partition_by: list[str] = []

    def format(self, source: str) -> Self:
        super().format(source)
        self.__format = source.lower()
        return self

    def mode(self, saveMode: str | None) -> Self:
        super().mode(saveMode)
        self.__mode = (saveMode or self.__mode).lower()
        return self

    def option(self, key: str, value: Any) -> Self:
        return self.options(**{key: value})

    def options(self, **options: Any) -> Self:
        super().options(**options)
        self.__options |= {name.lower(): value for name, value in options.items()}
        return self

    def partitionBy(self, *cols: Any) -> Self:
        super().partitionBy(*cols)
        self.__partition_by = list(cols[0] if cols and not isinstance(cols[0], str) else cols)
        return self

    def save(
        self,
        path: str | None = None,
        format: str | None = None,
        mode: str | None = None,
        partitionBy: Any = None,
        **settings: Any,
    ) -> None:
        name = (format or self.__format).lower()
        if name not in options.SHARD_FORMATS:
            return super().save(path, format, mode, partitionBy, **settings)
        self.mode(mode).options(**settings)
        if partitionBy is not None:
            self.partitionBy(partitionBy)
        if not (path := path or self.__options.get("path")):
            raise DataprepError(f"The {name} format needs a path in save().")
        texts = {key: str(value) for key, value in self.__options.items() if value is not None}
        given = options.parse(name, texts, options.WRITE)
        output = storage.normalize(path)
        return _save(self.__frame, output, name, self.__mode, self.__partition_by, given)


def _save(
    frame: DataFrame,
    output: str,
    format: str,
    mode: str,
    partition_by: list[str],
    given: dict[str, Any],
) -> None:
    if mode not in ("append", "overwrite") and not all(
        map(storage.is_hidden, storage.names_in(output))
    ):
        if mode == "ignore":
            return
        raise DataprepError(f'{output} already exists. Set .mode("overwrite") or .mode("append").')
    default = frame.sparkSession.conf.get("spark.sql.sources.partitionOverwriteMode")
    is_dynamic = given.pop("partitionOverwriteMode", default).lower() == "dynamic"
    record_type = options.record_type(format, given)
    given.pop("recordType", None)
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
    folders = Folders(partition_by)
    with (
        as_part_files(output, checked, folders, is_dynamic=is_dynamic)
        if record_type or partition_by
        else contextlib.nullcontext(output)
    ) as target:
        convert_dataframe(
            frame,
            target,
            checked,
            hook_source(hook),
            opening,
            lambda _: None,
            allow_repeat=True,
            division=folders if partition_by else None,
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
