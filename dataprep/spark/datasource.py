"""The Spark formats `recordio`, `tfrecord` and `odps`, as Python Data Sources."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from pyspark.sql import SparkSession
from pyspark.sql.datasource import DataSource, DataSourceReader, DataSourceWriter
from pyspark.sql.types import BinaryType, StructType

from dataprep.execute.hooks import hook_source
from dataprep.options import ConvertOptions
from dataprep.spark import scan
from dataprep.spark.columns import spark_schema
from dataprep.spark.sink import Sink
from readers import open_reader
from readers.base import Reader
from readers.datasets import manifest
from readers.errors import DataprepError
from readers.examples import decode_batch
from readers.io import storage
from readers.options import parse_count, parse_flag, parse_list
from readers.schema import Schema
from readers.tables.base import check_columns

_SAMPLE_RECORDS = 10_000


def _text(option: str, value: str) -> str:
    return value


_positive = functools.partial(parse_count, least=1)
_Parsers = Mapping[str, Callable[[str, str], Any]]
_READ: _Parsers = {"columns": _text, "records_per_task": _positive}
_READ_RECORDS: _Parsers = {**_READ, "raw": parse_flag, "sample_records": _positive}
_READ_ODPS: _Parsers = {
    **_READ,
    **dict.fromkeys(("partition", "binary_columns", "compress", "retries"), _text),
}
_WRITE: _Parsers = {
    **dict.fromkeys(("compression", "shard_size", "shuffle_memory", "exact", "hook"), _text),
    **dict.fromkeys(("split", "split_key", "on_error"), _text),
    **dict.fromkeys(("records_per_file", "workers", "max_errors", "seed"), parse_count),
    **dict.fromkeys(("raw", "flat", "sync", "shuffle"), parse_flag),
}


def register_spark_formats(spark: SparkSession) -> None:
    """Make `recordio`, `tfrecord` and `odps` known to `spark.read.format` in this session, and
    the first two to `df.write.format`.

    The `odps` format takes its endpoints and credentials from the environment as it is now.
    """
    login: Any
    try:
        from readers.odps.login import Login

        login = Login()
    except DataprepError as error:
        login = DataprepError(f"{error} Then call dataprep.register_spark_formats again.")
    # Spark plans in a process of its own, and a class is all that it lets us send there.
    for source in (_RecordIO, _TFRecord, type("Odps", (_Odps,), {"login": login})):
        spark.dataSource.register(source)


class _Format(DataSource):
    """Spark pickles an instance after `schema`, so what that opens is opened only once."""

    def _paths(self) -> list[str]:
        paths = json.loads(self.options.get("paths", "[]")) or [self.options.get("path")]
        if not all(paths):
            raise DataprepError(f"The {self.name()} format needs a path in load() or save().")
        return paths

    def _parse(self, parsers: _Parsers) -> dict[str, Any]:
        given = {
            name: value for name, value in self.options.items() if name not in ("path", "paths")
        }
        for name in given.keys() - parsers.keys():
            raise DataprepError(
                f"The {self.name()} format has no option {name!r} here. "
                f"Its options are: {', '.join(sorted(parsers))}."
            )
        return {name: parsers[name](name, value) for name, value in given.items()}


class _Records(_Format):
    _sampled: Schema | None = None

    @functools.cached_property
    def _reader(self) -> Reader:
        return open_reader(self._paths(), reader=self.name())

    def schema(self) -> StructType:
        options = self._parse(_READ_RECORDS)
        if options.get("raw"):
            return spark_schema(scan.RAW_SCHEMA)
        features = self._reader.metadata.schema
        if features is None:
            records = options.get("sample_records", _SAMPLE_RECORDS)
            features = self._sampled = scan.sample_schema(self._reader, records)
        schema = spark_schema(decode_batch([], features).schema)
        names = parse_list(options.get("columns", schema.names))
        check_columns(names, schema.names)
        return StructType([schema[name] for name in names])

    def reader(self, schema: StructType) -> DataSourceReader:
        options = self._parse(_READ_RECORDS)
        per_task = options.get("records_per_task")
        if options.get("raw"):
            return scan.RawScan(self._reader, schema, per_task)
        whole = "columns" not in options
        return scan.ExampleScan(self._reader, schema, per_task, self._sampled, whole)

    def writer(self, schema: StructType, overwrite: bool) -> DataSourceWriter:
        given = self._parse(_WRITE)
        output = storage.normalize(self._paths()[0])
        hook = given.pop("hook", None)
        if given.pop("raw", False):
            if hook or [field.dataType for field in schema] != [BinaryType()]:
                raise DataprepError("`raw` writes one binary column as it is, with no hook.")
            hook = _only_value
        if not overwrite and manifest.has_manifest(output):
            given.setdefault("compression", manifest.read_manifest(output).compression)
        options = ConvertOptions.parse(
            format=self.name(), overwrite=overwrite, append=not overwrite, **given
        )
        return Sink(output, options, hook_source(hook), schema)


class _RecordIO(_Records):
    @classmethod
    def name(cls) -> str:
        return "recordio"


class _TFRecord(_Records):
    @classmethod
    def name(cls) -> str:
        return "tfrecord"


class _Odps(_Format):
    login: ClassVar[Any]
    _reader: Reader | None = None

    @classmethod
    def name(cls) -> str:
        return "odps"

    def schema(self) -> StructType:
        self._reader = self._open(None)
        return spark_schema(self._reader.metadata.arrow_schema)

    def reader(self, schema: StructType) -> DataSourceReader:
        per_task = self._parse(_READ_ODPS).get("records_per_task")
        return scan.Scan(self._reader or self._open(schema.names), schema, per_task)

    def _open(self, columns: list[str] | None) -> Reader:
        if isinstance(self.login, DataprepError):
            raise self.login
        from readers.odps.reader import LoggedInReader

        options = {"columns": columns, **self._parse(_READ_ODPS)}
        options.pop("records_per_task", None)
        return LoggedInReader(self.login, self._paths(), **options)


def _only_value(row: dict[str, bytes | None]) -> bytes:
    (record,) = row.values()
    if record is None:
        raise ValueError("A record can't be null. Filter the nulls out.")
    return record
