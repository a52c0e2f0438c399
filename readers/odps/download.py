"""One partition's download session, and exact ranges of rows from it."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from readers.odps.address import Partition, spec_of
from readers.odps.private import keep_columns
from readers.odps.service import BadStream, Service, ServiceError, changed

_SESSION_TIMEOUT_SECONDS = 600
_EXPIRED_CODES = ("StatusConflict", "NoSuchDownload")

# A planned session's ID -> that of its latest replacement. It belongs to the process, because
# Spark unpickles the reader again for each task and the service rations new sessions.
_renewed: dict[str, str] = {}
_renewing = threading.Lock()


@dataclass(frozen=True)
class Snapshot:
    """A partition, or a table without any, as it was when the job was planned.

    stamp: when it was created and last written. size: its stored, compressed bytes.
    """

    partition: Partition
    stamp: tuple[float | None, ...]
    size: int
    session_id: str
    count: int
    columns: tuple[tuple[str, str], ...]


def take_snapshot(
    service: Service, partition: Partition, described: Any, stop: threading.Event | None = None
) -> Snapshot:
    """Start a session. `described` is pyodps's table or partition, fetched before this call."""

    def take() -> Snapshot:
        stamp, size = _stamp(described), described.size or 0
        session = _open_session(service, partition, None)
        return Snapshot(partition, stamp, size, session.id, session.count, _columns(session))

    return service.call(take, service.address.with_partition(partition), stop=stop)


class Download:
    """Reads the named columns, which must be in the table's order: the tunnel sends no names."""

    def __init__(self, service: Service, snapshot: Snapshot, names: Sequence[str]) -> None:
        self._service, self._snapshot, self._names = service, snapshot, list(names)
        self._place = service.address.with_partition(snapshot.partition)
        self._session: Any = None

    def batches(self, start: int, end: int, compress: bool) -> Iterator[pa.RecordBatch]:
        """Rows `start` to `end`. After a failure, a new request starts at the next row."""
        stream: Any = None
        session_id = ""

        def next_batch() -> pa.RecordBatch:
            nonlocal stream, session_id
            try:
                if stream is None:
                    session_id = self._session_id()
                    stream = self._attach(session_id).open_arrow_reader(
                        start, end - start, columns=self._names, compress=compress
                    )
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
                    self._renew(session_id)
                    continue
                start += batch.num_rows
                yield batch
        finally:
            if stream is not None:
                stream.close()

    def _session_id(self) -> str:
        return _renewed.get(self._snapshot.session_id, self._snapshot.session_id)

    def _attach(self, session_id: str) -> Any:
        session = self._session
        if session is None or session.id != session_id:
            session = _open_session(self._service, self._snapshot.partition, session_id)
            if session.status == session.Status.Expired:
                raise ServiceError(f"{self._place}: the session expired.", _EXPIRED_CODES[0])
            keep_columns(session, self._names)
            self._session = session
        return session

    def _renew(self, expired_id: str) -> None:
        """Start another session, which is sound only if the rows are still the same."""
        service, snapshot = self._service, self._snapshot

        def stamp_now() -> tuple[float | None, ...]:
            described = service.table()
            if snapshot.partition:
                described = described.get_partition(spec_of(snapshot.partition))
            described.reload()
            return _stamp(described)

        with _renewing:
            if self._session_id() != expired_id:
                return
            session = service.call(
                lambda: _open_session(service, snapshot.partition, None), self._place
            )
            now = (service.call(stamp_now, self._place), session.count, _columns(session))
            if now != (snapshot.stamp, snapshot.count, snapshot.columns):
                raise changed(self._place)
            _renewed[snapshot.session_id] = session.id


def _open_session(service: Service, partition: Partition, session_id: str | None) -> Any:
    return service.tunnel.create_download_session(
        service.table(),
        partition_spec=spec_of(partition) or None,
        download_id=session_id,
        timeout=_SESSION_TIMEOUT_SECONDS,
    )


def _stamp(described: Any) -> tuple[float | None, ...]:
    times = (described.creation_time, described.last_data_modified_time)
    return tuple(time and time.timestamp() for time in times)


def _columns(session: Any) -> tuple[tuple[str, str], ...]:
    return tuple((column.name, str(column.type)) for column in session.schema.simple_columns)
