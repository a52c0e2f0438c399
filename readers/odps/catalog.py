"""Lists a table's partitions and counts their rows, for reading through the table tunnel.

The service allows a table 200 new sessions in five minutes. So rows are counted from the table's
statistics where it has them, and a partition's session is started by the task that reads it.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace
from typing import NamedTuple, TypeVar

from odps.models import Partition as PyodpsPartition
from odps.models import Table

from readers.io.storage import natural_key
from readers.odps.address import spec_of
from readers.odps.download import Snapshot, SqlColumns, counted_by_session
from readers.odps.service import Service
from readers.tables.partitions import PartitionFilter

T = TypeVar("T")

_REQUESTS_AT_ONCE = 8


class ListedPartition(NamedTuple):
    """A partition whose rows aren't counted yet. `described` has its statistics, if used."""

    snapshot: Snapshot
    described: PyodpsPartition | None = None


def list_partitions(
    service: Service, table: Table, wanted: PartitionFilter
) -> list[ListedPartition]:
    """List the wanted partitions, or all, in natural order. An unpartitioned table is one."""
    address = service.address

    def fetch() -> list[ListedPartition]:
        if not table.table_schema.partitions:
            return [ListedPartition(Snapshot.of({}, table))]
        return [
            ListedPartition(Snapshot.of(dict(one.partition_spec.items()), one), one)
            for one in table.iterate_partitions()
        ]

    found = service.call(fetch, str(address))
    named = {spec_of(one.snapshot.partition): one for one in found}
    values = {name: named[name].snapshot.partition for name in sorted(named, key=natural_key)}
    return [named[name] for name in wanted.choose(address, values)]


def count_rows(
    service: Service,
    listed: ListedPartition,
    columns: SqlColumns,
    stop: threading.Event | None = None,
) -> Snapshot:
    """Return a partition's snapshot with its row count, from statistics or else a new session.

    A task checks the count when it starts its session. No task would check a count of 0, so that is
    believed only of a partition without bytes.
    """
    snapshot, described = listed
    if described is not None:
        place = service.address.with_partition(snapshot.partition)
        count = service.call(lambda: described.record_num, place, stop=stop)
        if count is not None and (count > 0 or count == snapshot.size == 0):
            return replace(snapshot, count=count, columns=columns, counted_by_statistics=True)
    return counted_by_session(service, snapshot, stop)


def request_concurrently(
    request: Callable[[T, threading.Event], Snapshot], items: Iterable[T]
) -> list[Snapshot]:
    """Call `request(item, stop)` for each item on threads, and return the results in order.

    The event `stop` is set as soon as one request fails.
    """
    pool, stop = ThreadPoolExecutor(_REQUESTS_AT_ONCE), threading.Event()
    try:
        futures = [pool.submit(request, item, stop) for item in items]
        for future in as_completed(futures):
            future.result()
    finally:
        stop.set()  # After a failure or Ctrl-C, the others' retries would hold up the exit.
        pool.shutdown(wait=False, cancel_futures=True)
    return [future.result() for future in futures]
