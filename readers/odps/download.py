"""Starts download sessions, and reads exact ranges of rows from them, resuming after failures."""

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
from readers.odps.service import BadStream, Service, ServiceError, changed_error
from readers.odps.sql import Instance

_SESSION_TIMEOUT_SECONDS = 600
_EXPIRED_CODES = ("StatusConflict", "NoSuchDownload")

SqlColumns = tuple[tuple[str, str], ...]
DownloadSession: TypeAlias = TableDownloadSession | InstanceDownloadSession
Stamp = tuple[float | None, ...]


@dataclass(frozen=True)
class Snapshot:
    """A partition, an unpartitioned table or a query's result, as it was when the job was planned.

    Attributes:
        stamp: The times of its creation and of its last write.
        size: Its stored, compressed bytes.
        count: Its number of rows.
        counted_by_statistics: Whether `count` comes from the table's statistics, not a session.
        session_id: The session that all processes share. With None, each starts its own.
        instance: The run of SQL whose result this is, if it is one.
        token: Identifies the snapshot across its pickled copies.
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
        """Take the stamp and size of a table or partition from pyodps's description of it."""
        return cls(partition, _stamp(described), described.size or 0)


@dataclass
class _OwnSession:
    """The session that this process started for a snapshot, and the lock for starting it."""

    id: str | None = None
    starting: threading.Lock = field(default_factory=threading.Lock)


# The sessions that this process started, by their snapshots' tokens. They aren't kept in the
# reader, because Spark unpickles that again for each task and the service rations new sessions.
_own_sessions: dict[str, _OwnSession] = {}


def counted_by_session(
    service: Service, snapshot: Snapshot, stop: threading.Event | None = None
) -> Snapshot:
    """Start a session, and return the snapshot with that session's ID, row count and columns."""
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
    """Return the snapshot with a new session. Refuse if its rows have changed since planning."""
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
        raise changed_error(place)
    if now.count != snapshot.count:
        raise DataprepError(
            f"{place} has {now.count:,} rows, and the job was planned on {snapshot.count:,}. "
            "Either it changed during the job, or the table's statistics are wrong: then pass "
            "--reader-option listed_counts=false."
        )
    return now


class Download:
    """Reads ranges of rows of one snapshot.

    `names` are the columns to read. They must be in the table's order, since the tunnel sends none.
    """

    def __init__(self, service: Service, snapshot: Snapshot, names: Sequence[str]) -> None:
        self._service, self._snapshot, self._names = service, snapshot, list(names)
        self._place = service.address.with_partition(snapshot.partition)
        self._own = _own_sessions.setdefault(snapshot.token, _OwnSession())
        self._session: DownloadSession | None = None

    def batches(self, start: int, end: int, compress: bool) -> Iterator[pa.RecordBatch]:
        """Yield the rows from `start` up to `end`. After a failure, resume at the next row."""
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
        """Return pyodps's handle on an existing session, narrowed to the columns that are read."""
        session = self._session
        if session is None or session.id != session_id:
            session = _open_session(self._service, self._snapshot, session_id)
            if session.status == session.Status.Expired:
                raise ServiceError(f"{self._place}: the session expired.", _EXPIRED_CODES[0])
            keep_columns(session, self._names)
            self._session = session
        return session

    def _replace_session(self, old_id: str | None) -> None:
        """Start a session in place of `old_id`, unless another thread has done so."""
        with self._own.starting:
            if self._session_id() == old_id:  # Otherwise another thread has done it.
                self._own.id = start_session(self._service, self._snapshot).session_id


def _open_session(service: Service, snapshot: Snapshot, session_id: str | None) -> DownloadSession:
    """Attach to the session `session_id`, or with None start a new one."""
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
    """Return the name and SQL type of each column except the partition keys."""
    return tuple((column.name, str(column.type)) for column in schema.simple_columns)
