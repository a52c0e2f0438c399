"""The Python data sources behind `spark.read.format`, for shards and ODPS. They need Spark 4."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import pyarrow as pa
from pyspark.sql.datasource import DataSource, DataSourceReader, InputPartition
from pyspark.sql.types import StructType

from dataprep.spark.columns import arrow_schema
from dataprep.spark.formats import options
from dataprep.spark.scan import SAMPLE_RECORDS, ExampleScan, RawScan, Scan
from readers.errors import DataprepError
from readers.registry import open_reader

if TYPE_CHECKING:
    from readers.odps.login import Login


def data_sources() -> list[type[DataSource]]:
    """Create a data source class for each format's name.

    Spark plans a read in a process of its own, and sends only the class there. So the ODPS login,
    or the error that prevented it, is made an attribute of the class.
    """
    login: Login | DataprepError
    try:
        from readers.odps.login import Login

        login = Login()
    except DataprepError as error:
        login = DataprepError(f"{error} Then call dataprep.register_spark_formats again.")
    shards = [type(name, (_ShardDataSource,), {}) for name in options.SHARD_FORMATS]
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

    def _open_scan(self, columns: list[str] | None) -> Scan:
        given = self._parsed_options
        reader = open_reader(self._paths, reader=options.SHARD_FORMATS[self.name()])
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
