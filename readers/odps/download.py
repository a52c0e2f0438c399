"""The download session of a partition or of a query's result, and exact ranges of rows from it."""

from __future__ import annotations

import threading
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import pyarrow as pa
from odps.models import Partition as PyodpsPartition
from odps.models import Table, TableSchema
from odps.tunnel import InstanceDownloadSession, TableDownloadSession

from readers.errors import DataprepError
from readers.odps.address import Partition, spec_of
from readers.odps.private import keep_columns, keep_null_timestamps
from readers.odps.service import BadStream, Service, ServiceError, changed
from readers.odps.sql import Instance

_SESSION_TIMEOUT_SECONDS = 600
_EXPIRED_CODES = ("StatusConflict", "NoSuchDownload")

SqlColumns = tuple[tuple[str, str], ...]
DownloadSession: TypeAlias = TableDownloadSession | InstanceDownloadSession
Stamp = tuple[float | None, ...]


@dataclass(frozen=True)
class Snapshot:
    """A partition, a table without any, or an `instance`'s result, as the job was planned on it.

    stamp: when it was created and last written. size: its stored, compressed bytes.
    session_id: the session that all processes share. Without one, each that reads starts its own.
    """

    partition: Partition
    stamp: Stamp = ()
    size: int = 0
    count: int = 0
    columns: SqlColumns = ()
    counted_by_statistics: bool = False
    session_id: str | None = None
    instance: Instance | None = None
    token: str = field(default_factory=lambda: uuid.uuid4().hex)

    @classmethod
    def of(cls, partition: Partition, described: Table | PyodpsPartition) -> Snapshot:
        """`described` is pyodps's table or partition."""
        return cls(partition, _stamp(described), described.size or 0)


@dataclass
class _OwnSession:
    id: str | None = None
    starting: threading.Lock = field(default_factory=threading.Lock)


# The sessions that this process started, by their snapshots' tokens. They aren't kept in the
# reader, because Spark unpickles that again for each task and the service rations new sessions.
_own_sessions: dict[str, _OwnSession] = {}


def counted_by_session(
    service: Service, snapshot: Snapshot, stop: threading.Event | None = None
) -> Snapshot:
    """The snapshot with a new session, and that session's row count and columns."""
    place = service.address.with_partition(snapshot.partition)
    session = service.call(
        lambda: _open_session(service, snapshot, None), place, stop=stop, waits_for_quota=True
    )
    return replace(
        snapshot, count=session.count, columns=columns_of(session.schema), session_id=session.id
    )


def start_session(
    service: Service, snapshot: Snapshot, stop: threading.Event | None = None
) -> Snapshot:
    """The snapshot with a new session, which is sound only if the rows are still those planned."""
    place = service.address.with_partition(snapshot.partition)

    def stamp_now() -> Stamp:
        described = service.table()
        if snapshot.partition:
            described = described.get_partition(spec_of(snapshot.partition))
        described.reload()
        return _stamp(described)

    now = counted_by_session(service, snapshot, stop)
    stamp = () if snapshot.instance else service.call(stamp_now, place, stop=stop)
    if (stamp, now.columns) != (snapshot.stamp, snapshot.columns):
        raise changed(place)
    if now.count != snapshot.count:
        raise DataprepError(
            f"{place} has {now.count:,} rows, and the job was planned on {snapshot.count:,}. "
            "Either it changed during the job, or the table's statistics are wrong: then pass "
            "--reader-option listed_counts=false."
        )
    return now


class Download:
    """Reads the named columns, which must be in the table's order: the tunnel sends no names."""

    def __init__(self, service: Service, snapshot: Snapshot, names: Sequence[str]) -> None:
        self._service, self._snapshot, self._names = service, snapshot, list(names)
        self._place = service.address.with_partition(snapshot.partition)
        self._own = _own_sessions.setdefault(snapshot.token, _OwnSession())
        self._session: DownloadSession | None = None

    def batches(self, start: int, end: int, compress: bool) -> Iterator[pa.RecordBatch]:
        """Rows `start` to `end`. After a failure, a new request starts at the next row."""
        if start < end and self._session_id() is None:
            self._replace_session(None)
        stream: Any = None
        session_id = None

        def next_batch() -> pa.RecordBatch:
            nonlocal stream, session_id
            try:
                if stream is None:
                    session_id = self._session_id()
                    stream = self._attach(session_id).open_arrow_reader(
                        start, end - start, columns=self._names, compress=compress
                    )
                    keep_null_timestamps(stream)
                batch = stream.read_next_batch()
                if batch is None:
                    raise BadStream(f"The stream ended at row {start}, before row {end}.")
                if batch.num_rows > end - start:
                    raise BadStream(f"The stream went on past row {end}.")
                return batch
            except BaseException:
                if stream is not None:
                    stream.close()
                    stream = None
                raise

        renewed_at = None
        try:
            while start < end:
                try:
                    batch = self._service.call(next_batch, self._place)
                except ServiceError as error:
                    if error.code not in _EXPIRED_CODES or renewed_at == start:
                        raise
                    renewed_at = start
                    self._replace_session(session_id)
                    continue
                start += batch.num_rows
                yield batch
        finally:
            if stream is not None:
                stream.close()

    def _session_id(self) -> str | None:
        return self._own.id or self._snapshot.session_id

    def _attach(self, session_id: str | None) -> DownloadSession:
        session = self._session
        if session is None or session.id != session_id:
            session = _open_session(self._service, self._snapshot, session_id)
            if session.status == session.Status.Expired:
                raise ServiceError(f"{self._place}: the session expired.", _EXPIRED_CODES[0])
            keep_columns(session, self._names)
            self._session = session
        return session

    def _replace_session(self, old_id: str | None) -> None:
        with self._own.starting:
            if self._session_id() == old_id:  # Otherwise another thread has done it.
                self._own.id = start_session(self._service, self._snapshot).session_id


def _open_session(service: Service, snapshot: Snapshot, session_id: str | None) -> DownloadSession:
    options = {"download_id": session_id, "timeout": _SESSION_TIMEOUT_SECONDS}
    if instance := snapshot.instance:
        # With `limit`, the service would silently serve only the first 10,000 rows.
        tunnel = service.instance_tunnel(instance.project)
        return tunnel.create_download_session(instance.id, limit=False, **options)
    spec = spec_of(snapshot.partition) or None
    return service.tunnel.create_download_session(service.table(), partition_spec=spec, **options)


def _stamp(described: Table | PyodpsPartition) -> Stamp:
    times = (described.creation_time, described.last_data_modified_time)
    return tuple(time and time.timestamp() for time in times)


def columns_of(schema: TableSchema) -> SqlColumns:
    """The name and the SQL type of each column but the partition keys."""
    return tuple((column.name, str(column.type)) for column in schema.simple_columns)
