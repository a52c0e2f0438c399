"""The reader of ODPS tables and queries. Each partition is a shard, and so is a query's result."""

from __future__ import annotations

import functools
import logging
import threading
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa

from readers.base import Task, Unit, check_range, cut_shard, digest
from readers.errors import DataprepError, UsageError
from readers.odps import sql
from readers.odps.address import Address, parse_source
from readers.odps.catalog import ListedPartition, count_rows, list_partitions, request_concurrently
from readers.odps.download import Download, Snapshot, columns_of, counted_by_session, start_session
from readers.odps.login import Login
from readers.odps.service import DEFAULT_RETRIES, Service, changed_error
from readers.odps.types import arrow_type
from readers.options import parse_count, parse_flag, parse_list
from readers.tables.base import TableReader, check_columns
from readers.tables.partitions import check_keys

_TASK_BYTES = 48 << 20
_MOST_ROWS_PER_BATCH = 16_384
_GUESSED_VALUE_BYTES = 24
_GUESSED_COMPRESSION = 2
# Half of what the service allows in five minutes.
_MOST_SHARED_SESSIONS = 100

_planning = threading.RLock()


class OdpsReader(TableReader):
    """Serves the rows of an ODPS table or query, with the credentials in the environment.

    `readers.open_reader` returns one for an `odps://` URL. docs/odps.md lists the environment
    variables.

    Args:
        uri: `odps://project/[schema/]table[?partition=...]`, or several partitions' URLs.
        columns: The columns to serve, in this order. By default all are served.
        partition: The partitions to read, such as `ds=202403*` or `ds>=20240303,zone=a`, or a
            list of such conditions. By default all are read.
        as_vector: Whether `read_records` gives each row as one float32 vector, as ElasticDL does.
        binary_columns: STRING columns to serve as bytes, because they aren't UTF-8.
        compress: Whether the service compresses what it sends.
        retries: How often a request that fails without giving a row is made again.
        where: A SQL condition that the rows must meet.
        query: A SELECT statement to read instead of a table. The URL is then `odps://project`.
        instance: The ID of an earlier run of the same SQL, whose result is read again.
        listed_counts: Whether the partitions' row counts come from the table's statistics, which
            saves a session for each.

    Raises:
        DataprepError: If the URL or an option is wrong, the endpoint or credentials are missing,
            the service refuses, or a column has a type that the Arrow tunnel can't send.

    Example:
        Reading needs the service, so the tests skip those two statements. The URL and
            options are checked before any connection is made.

        >>> from readers.odps import OdpsReader
        >>> reader = OdpsReader("odps://shop/sales", partition="ds=2024*")  # doctest: +SKIP
        >>> rows = list(reader.read_records(reader.tasks()[0]))  # doctest: +SKIP
        >>> OdpsReader("odps://shop")
        Traceback (most recent call last):
        readers.errors.UsageError: odps://shop names no table. ...
    """

    def __init__(
        self,
        uri: str | Sequence[str],
        *,
        columns: str | Sequence[str] | None = None,
        partition: str | Sequence[str] = (),
        as_vector: bool | str = False,
        binary_columns: str | Sequence[str] = (),
        compress: bool | str = False,
        retries: int | str = DEFAULT_RETRIES,
        where: str | None = None,
        query: str | None = None,
        instance: str | None = None,
        listed_counts: bool | str = True,
    ) -> None:
        super().__init__(columns=columns, as_vector=as_vector)
        self._source = parse_source(uri, partition, where=where, query=query, instance=instance)
        if self._source.where is not None:
            sql.check_filter(self._source.where)
        self._binary_columns = parse_list(binary_columns)
        self._compress = parse_flag("compress", compress)
        self._listed_counts = parse_flag("listed_counts", listed_counts)
        retries = parse_count("retries", retries)
        self._service = Service(self._source.address, self._log_in(), retries)
        self._limit: int | None = None
        self._asked_task_rows: int | None = None
        self._only: Collection[str] | None = None
        self._listing: dict[str, ListedPartition] | None = None
        self._planned: dict[str, Snapshot] | None = None
        self._downloads: dict[str, Download] = {}
        self._keys: dict[str, str] = {}
        self._needs_sql = True
        if self._source.query is None:
            self._describe_table()
        else:  # Only its result tells a query's columns.
            result = self._result_of(sql.parse_query(self._source.query, self._address.project))
            self._describe_columns(dict(result.columns))
            self._planned = {str(self._address): result}

    def __repr__(self) -> str:
        return f"OdpsReader({str(self._address)!r})"

    def __getstate__(self) -> dict[str, Any]:
        """Plan the job and start the shared sessions, so that every pickled copy uses the same."""
        with _planning:
            planned, service = self._snapshots(), self._service
            shared = self._shards_sharing_sessions(self._asked_task_rows or self._task_rows)
            names = [name for name in planned if name in shared and not planned[name].session_id]
            started = request_concurrently(
                lambda n, stop: start_session(service, planned[n], stop), names
            )
            planned.update(zip(names, started, strict=True))
        listing = self._listing and {
            name: ListedPartition(one.snapshot) for name, one in self._listing.items()
        }
        return vars(self) | {"_downloads": {}, "_listing": listing}

    def expect_at_most(self, records: int) -> None:
        """Plan only as many partitions as hold the first `records` rows."""
        self._limit = records

    def expect_only(self, shard_names: Collection[str]) -> None:
        """Plan only these partitions. This has no effect once the plan is made."""
        self._only = set(shard_names)

    def source_schema(self) -> pa.Schema:
        return self._source_schema

    def source_units(self) -> list[Unit]:
        """Nothing tells whether SQL would give the same rows again, so its result has no stamp."""
        if self._needs_sql:
            return [Unit(str(self._address))]
        types = self.metadata.column_dtypes
        # The times are to the second, so the size may tell two writes apart where they don't.
        return [
            Unit(name, digest([one.stamp, one.size, types]) if all(one.stamp) else "")
            for name, (one, _) in self._listed_partitions().items()
        ]

    def create_shards(self) -> dict[str, tuple[int, int]]:
        return {name: (0, snapshot.count) for name, snapshot in self._snapshots().items()}

    def tasks(self, records_per_task: int | None = None) -> list[Task]:
        if records_per_task is not None:
            tasks = super().tasks(records_per_task)
            self._asked_task_rows = records_per_task
            return tasks
        return [
            task
            for name, (first, count) in self.create_shards().items()
            for task in cut_shard(
                name, first, count, self._task_rows if name in self._divided_shards else None
            )
        ]

    def fingerprint(self) -> str:
        snapshots = self._snapshots().items()
        shards = [(name, one.instance or one.stamp, one.count) for name, one in snapshots]
        whole = [
            n
            for n, one in snapshots
            if one.count > self._task_rows and n not in self._divided_shards
        ]
        return digest([shards, self.metadata.column_dtypes, self._task_rows, *whole])

    def read_batches(self, task: Task) -> Iterator[pa.RecordBatch]:
        snapshot = self._snapshots().get(task.shard_name)
        check_range(task, {task.shard_name: (0, snapshot.count)} if snapshot else {})
        assert snapshot is not None
        schema = self.schema
        # Partition columns aren't sent, but a request must name some column.
        stored = [name for name, _ in snapshot.columns if name in schema.names]
        size = max(1, min(_MOST_ROWS_PER_BATCH, self._task_rows // 4))
        if not stored:
            for start in range(task.start, task.end, size):
                yield self._build_batch({}, min(size, task.end - start), snapshot, schema)
            return
        download = self._downloads.setdefault(
            task.shard_name, Download(self._service, snapshot, stored)
        )
        for batch in _rebatch(download.batches(task.start, task.end, self._compress), size):
            columns = dict(zip(stored, batch.columns, strict=True))
            yield self._build_batch(columns, batch.num_rows, snapshot, schema)

    def _read_as(self) -> str:
        return "rows from ODPS"

    def _log_in(self) -> Login:
        return Login()

    @property
    def _address(self) -> Address:
        return self._service.address

    @property
    def vector_columns(self) -> list[str]:
        """The columns of a row as ElasticDL gives it, with partition keys only if named."""
        names = self.schema.names
        return self.columns or [name for name in names if name not in self._keys]

    def _describe_table(self) -> None:
        """Fetch the table's columns and partition keys, and decide whether reading needs SQL."""
        source, table = self._source, self._service.describe()
        self._keys = {one.name: str(one.type) for one in table.table_schema.partitions or ()}
        check_keys(self._address, source.partitions.keys, self._keys)
        stored = dict(columns_of(table.table_schema))
        if self.as_vector and self.columns is None:
            # ElasticDL's vectors end with the table's last column, which is often the label.
            self.columns = list(stored)
        self._describe_columns(stored | self._keys)
        self._needs_sql = source.where is not None or sql.needs_select(self._service, table)
        if source.instance and not self._needs_sql:
            raise UsageError(f"{self._address} is read without SQL. Leave `instance` out.")

    def _describe_columns(self, types: dict[str, str]) -> None:
        """Set the source's schema from SQL types. Refuse a selected column that can't be sent."""
        check_columns([*(self.columns or ()), *self._binary_columns], list(types))
        fields = {}
        for name, sql_type in types.items():
            if (kind := self._arrow_type(name, sql_type)) is not None:
                fields[name] = kind
            elif self.columns is None or name in self.columns:
                raise DataprepError(
                    f"{self._address}: column {name!r} is {sql_type}, which the Arrow tunnel "
                    "can't send. Choose the other columns with --columns, or cast it to STRING."
                )
        self._source_schema = pa.schema(fields)

    def _arrow_type(self, name: str, sql_type: str) -> pa.DataType | None:
        return arrow_type(sql_type, text_as_bytes=name in self._binary_columns)

    def _listed_partitions(self) -> dict[str, ListedPartition]:
        """Return the selected partitions by shard name, listing them on first use."""
        with _planning:
            if self._listing is None:
                table = self._service.describe()
                self._columns = columns_of(table.table_schema)
                found = list_partitions(self._service, table, self._source.partitions)
                self._listing = {
                    self._address.with_partition(one.snapshot.partition): (
                        one if self._listed_counts else ListedPartition(one.snapshot)
                    )
                    for one in found
                }
            return self._listing

    def _snapshots(self) -> dict[str, Snapshot]:
        """Return the counted snapshot of each shard by name, planning them on first use."""
        if self._planned is None:
            with _planning:
                if self._planned is None:
                    found = [self._run_select()] if self._needs_sql else self._count_partitions()
                    for snapshot in found:
                        self._check_types(snapshot)
                    self._planned = {self._address.with_partition(s.partition): s for s in found}
        return self._planned

    def _count_partitions(self) -> list[Snapshot]:
        """Count the rows of the partitions that will be read."""
        listed = [
            one
            for n, one in self._listed_partitions().items()
            if self._only is None or n in self._only
        ]
        service, columns = self._service, self._columns
        if self._limit is None:
            return request_concurrently(
                lambda one, stop: count_rows(service, one, columns, stop), listed
            )
        found, rows = [], 0
        for one in listed:
            if rows >= self._limit:
                break
            found.append(count_rows(service, one, columns))
            rows += found[-1].count
        return found

    def _run_select(self) -> Snapshot:
        """Run a SELECT of the chosen columns, partitions and rows, and return its result."""
        conditions = [self._source.where] if self._source.where else []
        if self._source.partitions:
            partitions = [one.snapshot.partition for one in self._listed_partitions().values()]
            conditions.insert(0, sql.in_partitions(partitions, self._keys))
        return self._result_of(
            sql.select(self._service, self.schema.names, conditions, self._limit)
        )

    def _result_of(self, statement: sql.Statement) -> Snapshot:
        """Run a statement, or find the earlier run that `instance` names, and return its result."""
        if self._source.instance:
            instance = sql.earlier_run(self._service, statement, self._source.instance)
        else:
            instance = sql.run(self._service, statement)
            logging.getLogger("dataprep").info(
                "To read these very rows again, as resuming must, add --reader-option instance=%s",
                instance.id,
            )
        return counted_by_session(self._service, Snapshot({}, instance=instance))

    def _check_types(self, snapshot: Snapshot) -> None:
        """Refuse a snapshot whose column types differ from those that the table had on opening."""
        sent = {name: self._arrow_type(name, sql_type) for name, sql_type in snapshot.columns}
        for field in self.schema:
            if field.name not in snapshot.partition and sent.get(field.name) != field.type:
                raise changed_error(str(self._address))

    @functools.cached_property
    def _divided_shards(self) -> set[str]:
        """The shards that are cut into several tasks. Each of the others is a single task."""
        return self._shards_sharing_sessions(self._task_rows)

    def _shards_sharing_sessions(self, rows: int) -> set[str]:
        """Return the shards of more than `rows` rows that get a session for their tasks to share.

        Such sessions start before any task does, so the quota allows them only for the largest
        shards. With more partitions than that, one task for each of the rest keeps all workers
        busy.
        """
        large = {name: one for name, one in self._snapshots().items() if one.count > rows}
        waiting = [name for name, one in large.items() if one.counted_by_statistics]
        waiting.sort(key=lambda name: -large[name].count)
        return set(large) - set(waiting[_MOST_SHARED_SESSIONS:])

    @functools.cached_property
    def _task_rows(self) -> int:
        """The rows in a task. As a power of two, it seldom changes when a table is compacted."""
        by_types = sum(_value_bytes(field.type) for field in self.schema)
        snapshots = self._snapshots().values()
        stored = sum(one.size for one in snapshots) / max(1, sum(one.count for one in snapshots))
        share = by_types / sum(_value_bytes(field.type) for field in self._source_schema)
        rows = _TASK_BYTES / max(by_types, stored * share * _GUESSED_COMPRESSION)
        return 1 << max(0, int(rows).bit_length() - 1)

    def _build_batch(
        self, stored: dict[str, pa.Array], rows: int, snapshot: Snapshot, schema: pa.Schema
    ) -> pa.RecordBatch:
        """Build a batch in `schema` from downloaded columns and the partition's values."""
        columns = []
        for field in schema:
            if field.name in snapshot.partition:
                value = pa.scalar(snapshot.partition[field.name]).cast(field.type)
                columns.append(pa.repeat(value, rows))
                continue
            column = stored[field.name].view(field.type)
            try:
                if "string" in str(field.type):
                    column.validate(full=True)
            except pa.ArrowInvalid:
                raise DataprepError(
                    f"{self._address.with_partition(snapshot.partition)}: column "
                    f"{field.name!r} holds bytes that aren't UTF-8. To read them as they are, "
                    f"pass --reader-option binary_columns={field.name}."
                ) from None
            columns.append(column)
        return pa.RecordBatch.from_arrays(columns, schema=schema)


class LoggedInReader(OdpsReader):
    """An `OdpsReader` for a process that was sent a `Login`, and has none in its environment."""

    def __init__(self, login: Login, uri: Sequence[str], **options: Any) -> None:
        self._login = login
        super().__init__(uri, **options)

    def _log_in(self) -> Login:
        return self._login


def _value_bytes(kind: pa.DataType) -> int:
    return max(1, kind.bit_width // 8) if pa.types.is_primitive(kind) else _GUESSED_VALUE_BYTES


def _rebatch(batches: Iterable[pa.RecordBatch], size: int) -> Iterator[pa.RecordBatch]:
    """Regroup batches into ones of `size` rows, however the service and its failures cut them."""
    held: list[pa.RecordBatch] = []
    rows = 0
    for batch in batches:
        while rows + batch.num_rows >= size:
            yield pa.concat_batches([*held, batch.slice(0, size - rows)])
            batch, held, rows = batch.slice(size - rows), [], 0
        held.append(batch)
        rows += batch.num_rows
    if rows:
        yield pa.concat_batches(held)
