"""Writes rows to an ODPS table: numbered blocks from any process, then one commit.

A Delta table takes no such upload. Its rows go to a scratch table, and one INSERT moves them on.
"""

from __future__ import annotations

import contextlib
import re
import uuid
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import pyarrow as pa
from odps.models import Table
from odps.tunnel import TableUploadSession

from readers.arrow.casts import cast_exactly
from readers.errors import DataprepError
from readers.odps import sql
from readers.odps.address import Partition, spec_of
from readers.odps.download import Snapshot, counted_by_session
from readers.odps.service import MISSING_CODES, BadStream, Service, ServiceError
from readers.odps.types import arrow_type, sql_type, wire_type
from readers.tables.partitions import check_keys

MAX_BLOCKS = 20_000
_SCRATCH_DAYS = 2


def find_table(service: Service) -> Table | None:
    """Return the service's table, or None if the project exists and has no such table."""
    try:
        return service.describe()
    except ServiceError as error:
        if error.code not in MISSING_CODES:
            raise
    # A wrong endpoint or project gives the same answer, and is better reported before the job.
    project = service.address.project
    service.call(lambda: service.client.get_project(project).reload(), f"odps://{project}")
    return None


def column_definitions(schema: pa.Schema) -> str:
    """Return the SQL that declares the columns of a new table."""
    names = [_identifier(name) for name in schema.names]
    kinds = [sql_type(field.name, field.type) for field in schema]
    return ", ".join(f"{name} {kind}" for name, kind in zip(names, kinds, strict=True))


def create_table(service: Service, schema: pa.Schema, partition: Partition) -> None:
    """Create the service's table if it is missing, partitioned by the keys of `partition`."""
    keys = ", ".join(f"{_identifier(key)} string" for key in partition)
    _create(service, column_definitions(schema), keys)


def _create(service: Service, columns: str, keys: str, days: int | None = None) -> None:
    address = service.address
    service.call(
        lambda: service.client.create_table(
            address.table,
            (columns, keys),
            project=address.project,
            schema=address.schema,
            if_not_exists=True,
            lifecycle=days,
            hints=dict(sql.NEW_TYPES),
        ),
        str(address),
        retries=1,  # A failed statement has no status that tells whether it may pass.
    )


class TableUpload:
    """An upload to one table or partition. It pickles, and no row is visible before `commit`.

    Args:
        mode: What to do if there are rows already: "error", "overwrite" or "append".
    """

    def __init__(self, service: Service, table: Table, partition: Partition, mode: str) -> None:
        self._service = service
        address = service.address
        keys = {column.name: str(column.type) for column in table.table_schema.partitions or ()}
        check_keys(address, partition, keys)
        if len(partition) != len(keys):
            raise DataprepError(
                f"{address} is partitioned. Name one partition to write: "
                f"?partition={spec_of(dict.fromkeys(keys, 'VALUE'))}."
            )
        self._partition = {key: partition[key] for key in keys}
        self._place = address.with_partition(self._partition)
        self._types = {}
        for column in table.table_schema.simple_columns:
            if arrow_type(str(column.type)) is None:
                raise DataprepError(
                    f"{address}: column {column.name!r} is {column.type}, which the Arrow tunnel "
                    "can't write. Write to a table without it."
                )
            self._types[column.name.lower()] = str(column.type)
        is_delta = sql.is_delta(service, table)
        if mode == "error" and self._has_rows(keys, is_delta):
            raise DataprepError(
                f"{self._place} already has rows. Pass --overwrite to replace them, "
                "or put mode=append in the URL's query to add to them."
            )
        options = {"overwrite": mode == "overwrite", "create_partition": bool(keys)}
        self._insert: sql.Statement | None = None
        if is_delta:
            self._use_scratch_table(keys, overwrite=mode == "overwrite")
            options = {}
        self._id = service.call(lambda: self._session(**options).id, self._place)

    @property
    def names(self) -> list[str]:
        return list(self._types)

    def conform(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Cast a batch to the table's columns and types, or refuse if that would change it.

        pyodps alone would drop extra columns, and cut 1.9 to 1.
        """
        given = [name.lower() for name in batch.schema.names]
        if sorted(given) != sorted(self._types):
            raise DataprepError(
                f"{self._place} has the columns {', '.join(self._types)}, and the rows to write "
                f"have {', '.join(given)}. Make them the same, or name a table that doesn't "
                "exist yet."
            )
        columns = {}
        for name, kind in self._types.items():
            source = batch.column(given.index(name))
            column = cast_exactly(source, arrow_type(kind))
            if column is None:
                raise DataprepError(
                    f"{self._place}: column {name!r} is {kind}, which would change the "
                    f"{source.type} values to write. Give the column a type that holds them."
                )
            columns[name] = column.view(wire_type(kind))
        return pa.record_batch(columns)

    def write_block(self, number: int, batches: Callable[[], Iterable[pa.RecordBatch]]) -> None:
        """Upload conformed batches as block `number`, replacing any earlier block of that number.

        `batches` is called again for each retry.
        """
        if not 0 <= number < MAX_BLOCKS:
            raise DataprepError(
                f"{self._place}: an upload has at most {MAX_BLOCKS:,} parts, and this is number "
                f"{number}. Use fewer workers."
            )

        def send() -> None:
            try:
                with self._session(upload_id=self._id).open_arrow_writer(number) as writer:
                    for batch in batches():
                        writer.write(batch)
            except AssertionError:  # How pyodps finds that its request ended early.
                raise BadStream("The upload was cut off.") from None

        self._service.call(send, self._place)

    def commit(self, numbers: Sequence[int]) -> None:
        """Make the blocks visible, after checking that `numbers` are exactly those uploaded."""

        def close() -> None:
            session = self._session(upload_id=self._id)
            if session.status == session.Status.Closed:  # An earlier try lost only its answer.
                return
            if odd := set(map(int, session.blocks or ())) ^ set(numbers):
                raise DataprepError(
                    f"{self._place}: the uploaded parts differ from those to commit, first at "
                    f"number {min(odd)}. Nothing was written; run again."
                )
            session.commit(list(numbers))

        self._service.call(close, self._place)
        if self._insert:
            sql.run(self._service, self._insert)
            # The rows are in place, and the service drops the scratch table in a while anyway.
            with contextlib.suppress(DataprepError):
                drop = f"DROP TABLE IF EXISTS {sql.table_name(self._service.address)}"
                sql.run(self._service, sql.statement(self._service, drop))

    def _use_scratch_table(self, keys: dict[str, str], overwrite: bool) -> None:
        """Redirect the upload to a new scratch table, and prepare the INSERT that `commit` runs."""
        target, names = self._service, ", ".join(map(sql.quoted, self._types))
        scratch = target.beside(f"dataprep_scratch_{uuid.uuid4().hex}")
        columns = ", ".join(f"{sql.quoted(name)} {kind}" for name, kind in self._types.items())
        _create(scratch, columns, "", _SCRATCH_DAYS)
        partition = ", ".join(sql.equalities(self._partition, keys))
        self._insert = sql.statement(
            target,
            f"INSERT {'OVERWRITE' if overwrite else 'INTO'} TABLE {sql.table_name(target.address)} "
            + (f"PARTITION ({partition}) " if partition else "")
            + f"SELECT {names} FROM {sql.table_name(scratch.address)}",
        )
        self._service, self._partition = scratch, {}

    def _session(self, **options: Any) -> TableUploadSession:
        return self._service.tunnel.create_upload_session(
            self._service.table(), partition_spec=spec_of(self._partition) or None, **options
        )

    def _has_rows(self, keys: dict[str, str], is_delta: bool) -> bool:
        snapshot = Snapshot(self._partition)
        if is_delta:
            conditions = sql.equalities(self._partition, keys)
            first_row = sql.select(self._service, self.names[:1], conditions, limit=1)
            snapshot = Snapshot({}, instance=sql.run(self._service, first_row))
        try:
            return counted_by_session(self._service, snapshot).count > 0
        except ServiceError as error:
            if error.code not in MISSING_CODES:
                raise
            return False


def _identifier(name: str) -> str:
    """Quote the name of a new column, or refuse a name that ODPS doesn't allow."""
    if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
        raise DataprepError(
            f"{name!r} can't name an ODPS column. Use letters, digits and underscores."
        )
    return f"`{name.lower()}`"
