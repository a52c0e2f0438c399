"""Writes rows to an ODPS table: numbered blocks from any process, then one commit."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import pyarrow as pa

from readers.arrow.casts import cast_exactly
from readers.errors import DataprepError
from readers.odps.address import Partition, check_keys, spec_of
from readers.odps.download import take_snapshot
from readers.odps.service import BadStream, Service, ServiceError
from readers.odps.types import arrow_type, sql_type, wire_type

MAX_BLOCKS = 20_000
_MISSING_CODES = ("NoSuchObject", "NoSuchTable", "NoSuchPartition")
_NEW_TYPES = {"odps.sql.type.system.odps2": "true", "odps.sql.decimal.odps2": "true"}


def find_table(service: Service) -> Any | None:
    try:
        return service.describe()
    except ServiceError as error:
        if error.code not in _MISSING_CODES:
            raise
    # A wrong endpoint or project gives the same answer, and is better reported before the job.
    project = service.address.project
    service.call(lambda: service.client.get_project(project).reload(), f"odps://{project}")
    return None


def column_definitions(schema: pa.Schema) -> str:
    """The columns of a new table, in SQL."""
    names = [_identifier(name) for name in schema.names]
    kinds = [sql_type(field.name, field.type) for field in schema]
    return ", ".join(f"{name} {kind}" for name, kind in zip(names, kinds, strict=True))


def create_table(service: Service, schema: pa.Schema, partition: Partition) -> None:
    address = service.address
    keys = ", ".join(f"{_identifier(key)} string" for key in partition)
    service.call(
        lambda: service.client.create_table(
            address.table,
            (column_definitions(schema), keys),
            project=address.project,
            schema=address.schema,
            if_not_exists=True,
            hints=dict(_NEW_TYPES),
        ),
        str(address),
        retries=1,  # A failed statement has no status that tells whether it may pass.
    )


class Upload:
    """An upload session. It pickles, and nothing shows in the table before `commit`.

    mode: "error" refuses a table or partition that has rows; or "overwrite", or "append".
    """

    def __init__(self, service: Service, table: Any, partition: Partition, mode: str) -> None:
        self._service = service
        address = service.address
        keys = [column.name for column in table.table_schema.partitions or ()]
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
        if mode == "error" and self._has_rows(table):
            raise DataprepError(
                f"{self._place} already has rows. Pass --overwrite to replace them, "
                "or put mode=append in the URL's query to add to them."
            )
        options = {"overwrite": mode == "overwrite", "create_partition": bool(keys)}
        self._id = service.call(lambda: self._session(**options).id, self._place)

    @property
    def names(self) -> list[str]:
        return list(self._types)

    def conform(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """The batch in the table's types. pyodps would drop columns and cut 1.9 to 1."""
        given = [name.lower() for name in batch.schema.names]
        if sorted(given) != sorted(self._types):
            raise DataprepError(
                f"{self._place} has the columns {', '.join(self._types)}, and the rows to write "
                f"have {', '.join(given)}. Make them the same, or name a table that doesn't "
                "exist yet."
            )
        columns = {}
        for name, sql in self._types.items():
            source = batch.column(given.index(name))
            column = cast_exactly(source, arrow_type(sql))
            if column is None:
                raise DataprepError(
                    f"{self._place}: column {name!r} is {sql}, which would change the "
                    f"{source.type} values to write. Give the column a type that holds them."
                )
            columns[name] = column.view(wire_type(sql))
        return pa.record_batch(columns)

    def write_block(self, number: int, batches: Callable[[], Iterable[pa.RecordBatch]]) -> None:
        """Send conformed batches in place of any block of that number. A retry asks again."""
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

    def _session(self, **options: Any) -> Any:
        return self._service.tunnel.create_upload_session(
            self._service.table(), partition_spec=spec_of(self._partition) or None, **options
        )

    def _has_rows(self, table: Any) -> bool:
        try:
            return take_snapshot(self._service, self._partition, table).count > 0
        except ServiceError as error:
            if error.code not in _MISSING_CODES:
                raise
            return False


def _identifier(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
        raise DataprepError(
            f"{name!r} can't name an ODPS column. Use letters, digits and underscores."
        )
    return f"`{name.lower()}`"
