"""An ODPS table as a reader: each partition is a shard."""

from __future__ import annotations

import functools
import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any

import pyarrow as pa

from readers.base import Task, check_range, digest
from readers.errors import DataprepError
from readers.io.sources import source_list
from readers.io.storage import natural_key
from readers.odps.address import check_keys, parse_partition, parse_url, selects, spec_of
from readers.odps.download import Download, Snapshot, take_snapshot
from readers.odps.login import Login
from readers.odps.service import DEFAULT_RETRIES, Service, changed
from readers.odps.types import arrow_type
from readers.options import parse_count, parse_flag, parse_list
from readers.tables.base import TableReader, check_columns

_TASK_BYTES = 48 << 20
_MOST_ROWS_PER_BATCH = 16_384
_GUESSED_VALUE_BYTES = 24
_GUESSED_COMPRESSION = 2
_SESSIONS_AT_ONCE = 8

_planning = threading.RLock()


class OdpsReader(TableReader):
    """Reads `odps://project/[schema/]table[?partition=...]`, with the environment's credentials.

    partition: one or more of `key=value[,key=value]`; values may be patterns. All by default.
    binary_columns: STRING columns to serve as bytes, because they aren't UTF-8.
    compress: have the service compress what it sends.
    retries: how often a request that fails, with no row gained, is made again.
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
    ) -> None:
        super().__init__(columns=columns, as_vector=as_vector)
        urls = [parse_url(url) for url in source_list(uri)]
        address = urls[0][0]
        specs = [spec for _, query in urls for spec in query["partition"]]
        if len(urls) > 1 and any(one != address or not q["partition"] for one, q in urls):
            raise DataprepError(
                "Several odps:// sources must be partitions of one table. "
                "Convert the others one by one, with --append."
            )
        if specs and partition:
            raise DataprepError(f"{address}: give partitions in the URL or as an option, not both.")
        specs += [partition] if isinstance(partition, str) else partition
        self._wanted = [parse_partition(spec) for spec in specs]
        self._binary_columns = parse_list(binary_columns)
        self._compress = parse_flag("compress", compress)
        self._service = Service(address, self._log_in(), parse_count("retries", retries))
        self._planned: dict[str, Snapshot] | None = None
        self._downloads: dict[str, Download] = {}
        self._describe()

    def __repr__(self) -> str:
        return f"OdpsReader({str(self._service.address)!r})"

    def __getstate__(self) -> dict[str, Any]:
        self._snapshots()  # Every copy must share the sessions, or their rows could differ.
        return vars(self) | {"_downloads": {}}

    def source_schema(self) -> pa.Schema:
        return self._source_schema

    def create_shards(self) -> dict[str, tuple[int, int]]:
        return {name: (0, snapshot.count) for name, snapshot in self._snapshots().items()}

    def tasks(self, records_per_task: int | None = None) -> list[Task]:
        return super().tasks(self._task_rows if records_per_task is None else records_per_task)

    def fingerprint(self) -> str:
        shards = [(name, one.stamp, one.count) for name, one in self._snapshots().items()]
        return digest([shards, self.metadata.column_dtypes, self._task_rows])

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
                yield self._typed({}, min(size, task.end - start), snapshot, schema)
            return
        download = self._downloads.setdefault(
            task.shard_name, Download(self._service, snapshot, stored)
        )
        for batch in _in_sizes(download.batches(task.start, task.end, self._compress), size):
            columns = dict(zip(stored, batch.columns, strict=True))
            yield self._typed(columns, batch.num_rows, snapshot, schema)

    def _log_in(self) -> Login:
        return Login()

    def _describe(self) -> None:
        address = self._service.address
        table = self._service.describe()
        if table.is_virtual_view:
            raise DataprepError(
                f"{address} is a view, which the tunnel can't download. "
                "Store it as a table first, with CREATE TABLE ... AS SELECT."
            )
        self._keys = [column.name for column in table.table_schema.partitions or ()]
        for wanted in self._wanted:
            check_keys(address, wanted, self._keys)
        columns = table.table_schema.columns
        check_columns([*(self.columns or ()), *self._binary_columns], [c.name for c in columns])
        fields = {}
        for column in columns:
            kind = self._arrow_type(column.name, str(column.type))
            if kind is not None:
                fields[column.name] = kind
            elif self.columns is None or column.name in self.columns:
                raise DataprepError(
                    f"{address}: column {column.name!r} is {column.type}, which the Arrow tunnel "
                    "can't send. Choose the other columns with --columns, or cast it to STRING."
                )
        self._source_schema = pa.schema(fields)

    def _snapshots(self) -> dict[str, Snapshot]:
        if self._planned is None:
            with _planning:
                if self._planned is None:
                    self._planned = self._plan()
        return self._planned

    def _plan(self) -> dict[str, Snapshot]:
        service = self._service
        table = service.describe()
        found = self._partitions(table) if self._keys else [({}, table)]
        pool, stop = ThreadPoolExecutor(_SESSIONS_AT_ONCE), threading.Event()
        try:
            futures = [pool.submit(take_snapshot, service, *pair, stop) for pair in found]
            for future in as_completed(futures):
                future.result()
        finally:
            stop.set()  # After a failure or Ctrl-C, the others' retries would hold up the exit.
            pool.shutdown(wait=False, cancel_futures=True)
        snapshots = [future.result() for future in futures]
        schema = self.schema
        for snapshot in snapshots:
            sent = dict(snapshot.columns)
            for field in schema:
                if field.name not in self._keys and (
                    field.name not in sent
                    or self._arrow_type(field.name, sent[field.name]) != field.type
                ):
                    raise changed(str(service.address))
        return {service.address.with_partition(one.partition): one for one in snapshots}

    def _arrow_type(self, name: str, sql: str) -> pa.DataType | None:
        return arrow_type(sql, text_as_bytes=name in self._binary_columns)

    def _partitions(self, table: Any) -> list[tuple[dict[str, str], Any]]:
        address = self._service.address
        listed = self._service.call(lambda: list(table.iterate_partitions()), str(address))
        found = [(dict(one.partition_spec.items()), one) for one in listed]
        found.sort(key=lambda pair: natural_key(spec_of(pair[0])))
        for wanted in self._wanted:
            if not any(selects(wanted, partition) for partition, _ in found):
                last = "; ".join(spec_of(partition) for partition, _ in found[-5:]) or "none"
                raise DataprepError(
                    f"{address} has no partition {spec_of(wanted)}. Its last ones are: {last}."
                )
        return [pair for pair in found if any(selects(w, pair[0]) for w in self._wanted or [{}])]

    @functools.cached_property
    def _task_rows(self) -> int:
        """A power of two, so that compacting the table's files seldom changes the tasks."""
        by_types = sum(_value_bytes(field.type) for field in self.schema)
        snapshots = self._snapshots().values()
        stored = sum(one.size for one in snapshots) / max(1, sum(one.count for one in snapshots))
        share = by_types / sum(_value_bytes(field.type) for field in self._source_schema)
        rows = _TASK_BYTES / max(by_types, stored * share * _GUESSED_COMPRESSION)
        return 1 << max(0, int(rows).bit_length() - 1)

    def _typed(
        self, stored: dict[str, pa.Array], rows: int, snapshot: Snapshot, schema: pa.Schema
    ) -> pa.RecordBatch:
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
                    f"{self._service.address.with_partition(snapshot.partition)}: column "
                    f"{field.name!r} holds bytes that aren't UTF-8. To read them as they are, "
                    f"pass --reader-option binary_columns={field.name}."
                ) from None
            columns.append(column)
        return pa.RecordBatch.from_arrays(columns, schema=schema)


class LoggedInReader(OdpsReader):
    """For a process that was sent its login, and has none in its environment."""

    def __init__(self, login: Login, uri: Sequence[str], **options: Any) -> None:
        self._login = login
        super().__init__(uri, **options)

    def _log_in(self) -> Login:
        return self._login


def _value_bytes(kind: pa.DataType) -> int:
    return max(1, kind.bit_width // 8) if pa.types.is_primitive(kind) else _GUESSED_VALUE_BYTES


def _in_sizes(batches: Iterable[pa.RecordBatch], size: int) -> Iterator[pa.RecordBatch]:
    """Batches of `size` rows, however the service and its failures have cut them."""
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
