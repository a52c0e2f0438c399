"""The Python data sources behind `spark.read.format`, for shards and ODPS. They need Spark 4."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, cast

import pyarrow as pa
from pyspark.sql.datasource import DataSource, DataSourceReader, InputPartition
from pyspark.sql.types import StructType

from dataprep.spark.columns import arrow_schema
from dataprep.spark.formats import options
from dataprep.spark.paths import DefaultFileSystem
from dataprep.spark.scan import SAMPLE_RECORDS, ExampleScan, RawScan, Scan
from readers.datasets.versions import parse_version
from readers.errors import DataprepError, SourceMissingError
from readers.io import storage
from readers.io.sources import expand_braces
from readers.registry import open_reader

if TYPE_CHECKING:
    from readers.datasets.dataset import DatasetReader
    from readers.odps.login import Login


def data_sources(file_system: DefaultFileSystem) -> list[type[DataSource]]:
    """Create a data source class for each format's name.

    Spark plans a read in a process of its own, and sends only the class there. So the ODPS login,
    or the error that prevented it, is made an attribute of the class. So is `file_system`, for a
    view made in SQL, which doesn't pass through `load`.
    """
    login: Login | DataprepError
    try:
        from readers.odps.login import Login

        login = Login()
    except DataprepError as error:
        login = DataprepError(f"{error} Then call dataprep.register_spark_formats again.")
    attributes = {"file_system": file_system}
    shards = [type(name, (_ShardDataSource,), attributes) for name in options.SHARD_FORMATS]
    return [*shards, type("odps", (_OdpsDataSource,), {"login": login})]


class _TaskPartitions(DataSourceReader):
    """Gives Spark one partition for each of a reader's tasks, and reads those partitions."""

    def __init__(self, scan: Scan, schema: StructType, records_per_task: int | None) -> None:
        self._scan, self._schema = scan, arrow_schema(schema)
        self._records_per_task = records_per_task

    def partitions(self) -> Sequence[InputPartition]:
        return [InputPartition(task) for task in self._scan.reader.tasks(self._records_per_task)]

    def read(self, partition: InputPartition) -> Iterator[pa.RecordBatch]:
        if partition is not None and partition.value is not None:  # Spark may make one up.
            yield from self._scan.read(partition.value, self._schema)


class _BaseDataSource(DataSource):
    """The base of the data sources, each of which Spark knows by the name of its class.

    Spark pickles the instance after it calls `schema`, so keeping the scan there means that the
    data is opened only once.
    """

    parsers: ClassVar[options.Parsers]
    _scan: Scan | None = None

    def schema(self) -> StructType:
        self._scan = self._open_scan(None)
        return self._scan.schema()

    def reader(self, schema: StructType) -> DataSourceReader:
        scan = self._scan or self._open_scan(schema.names)
        return _TaskPartitions(scan, schema, self._parsed_options.get("records_per_task"))

    def _open_scan(self, columns: list[str] | None) -> Scan:
        """Open the data. `columns` are those of the user's schema, if the user gave one."""
        raise NotImplementedError

    @property
    def _paths(self) -> list[str]:
        paths = json.loads(self.options.get("paths", "[]")) or [self.options.get("path")]
        if not all(paths):
            raise DataprepError(f"The {self.name()} format needs a path in load().")
        return paths

    @functools.cached_property
    def _parsed_options(self) -> dict[str, Any]:
        return options.parse(self.name(), self.options, self.parsers)


class _ShardDataSource(_BaseDataSource):
    """Reads RecordIO or TFRecord shards."""

    parsers = options.READ_SHARDS
    file_system: ClassVar[DefaultFileSystem]

    def _open_scan(self, columns: list[str] | None) -> Scan:
        given = self._parsed_options
        passed = self.options.get(options.FILE_SYSTEM)
        system = DefaultFileSystem(*json.loads(passed)) if passed else self.file_system
        paths = [storage.normalize(system.resolve(path)) for path in self._paths]
        found = [one for path in paths for one in _matches(path)]
        format = options.SHARD_FORMATS[self.name()]
        reader = cast("DatasetReader", open_reader(found, reader=format))
        if "basePath" in given:
            base = storage.normalize(system.resolve(given["basePath"]))
            for path in (path for path in found if not f"{path}/".startswith(f"{base}/")):
                raise DataprepError(f"{path} is not in basePath, {base}. Give a folder above it.")
            reader.base_folder = base
        elif found != paths:  # The columns must not depend on how many of the choices exist.
            shared = os.path.commonprefix(paths)  # noqa: RUF071 (`commonpath` mangles URLs.)
            reader.base_folder = storage.parent(re.split(r"[{*?[]", shared)[0])
        record_type = options.record_type(self.name(), given)
        if record_type == "ByteArray":
            return RawScan(reader, name="byteArray", with_keys=True)
        if given.get("raw"):
            return RawScan(reader)
        sample = given.get("sample_records", SAMPLE_RECORDS)
        return ExampleScan(reader, given.get("columns"), sample, as_text=bool(record_type))


class _OdpsDataSource(_BaseDataSource):
    """Reads ODPS tables with the login that the driver had when the formats were registered."""

    parsers = options.READ_ODPS
    login: ClassVar[Login | DataprepError]

    def _open_scan(self, columns: list[str] | None) -> Scan:
        if isinstance(self.login, DataprepError):
            raise self.login
        from readers.odps.reader import LoggedInReader

        given = {"columns": columns, **self._parsed_options}
        given.pop("records_per_task", None)
        return Scan(LoggedInReader(self.login, self._paths, **given))


def _matches(path: str) -> list[str]:
    """Expand `{a,b}` as Hadoop does: it is a pattern, so a choice may match nothing, or overlap.

    A range such as `{00..09}`, which Hadoop lacks, is left to the reader, which wants all of it.
    """
    if "{" not in path or ".." in path:
        return [path]
    found: list[str] = []
    for choice in expand_braces([path]):
        with contextlib.suppress(SourceMissingError):
            found += [choice] if parse_version(choice) else storage.expand(choice)
    if not found:
        raise SourceMissingError(f"{path}: nothing matches. Check the pattern.")
    return list(dict.fromkeys(found))
