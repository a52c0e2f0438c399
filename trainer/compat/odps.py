"""ElasticDL's ODPS settings and its writer. Only writing needs pyodps."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from typing import Any

import pyarrow as pa

from readers.errors import DataprepError


class ODPSConfig:
    PROJECT_NAME = "ODPS_PROJECT_NAME"
    ACCESS_ID = "ODPS_ACCESS_ID"
    ACCESS_KEY = "ODPS_ACCESS_KEY"
    ENDPOINT = "ODPS_ENDPOINT"
    TUNNEL_ENDPOINT = "ODPS_TUNNEL_ENDPOINT"


class MaxComputeConfig:
    PROJECT_NAME = "MAXCOMPUTE_PROJECT"
    ACCESS_ID = "MAXCOMPUTE_AK"
    ACCESS_KEY = "MAXCOMPUTE_SK"
    ENDPOINT = "MAXCOMPUTE_ENDPOINT"
    TUNNEL_ENDPOINT = "MAXCOMPUTE_TUNNEL_ENDPOINT"


def is_odps_configured() -> bool:
    names = MaxComputeConfig.PROJECT_NAME, MaxComputeConfig.ACCESS_ID, MaxComputeConfig.ACCESS_KEY
    return all(name in os.environ for name in names)


def table_url(project: str | None, table: str, **login: str | None) -> str:
    """Return the URL of `table` or `project.table`, if `login` agrees with the environment."""
    for setting, value in login.items():
        names = [getattr(config, setting.upper()) for config in (ODPSConfig, MaxComputeConfig)]
        if value and value.strip() not in (os.environ.get(name, "").strip() for name in names):
            raise DataprepError(
                f"The model file gives its own {setting} for the table {table}, and dataprep "
                f"takes that from the environment alone. Set {' or '.join(names)} to it."
            )
    names = table.split(".") if "." in table else [project or "", table]
    return f"odps://{'/'.join(names)}"


class ODPSWriter:
    """Appends rows to the partition `worker=N` of a table, which it creates if need be."""

    def __init__(
        self,
        project: str,
        access_id: str,
        access_key: str,
        endpoint: str | None,
        table: str,
        columns: Sequence[str] | None = None,
        column_types: Sequence[str] | None = None,
        options: Any = None,
    ) -> None:
        from readers.odps.address import parse_url
        from readers.odps.login import Login
        from readers.odps.service import Service

        login = {"access_id": access_id, "access_key": access_key, "endpoint": endpoint}
        self._service = Service(parse_url(table_url(project, table, **login))[0], Login())
        self._types = dict(zip(columns or (), column_types or (), strict=False))
        self._table: Any = None

    def from_iterator(self, records_iter: Iterable[Any], worker_index: int) -> None:
        """Write the rows in one commit. Each item is a row, or a list of rows."""
        from readers.odps.upload import TableUpload

        rows = [row for item in records_iter for row in _rows_of(item)]
        if not rows:
            return
        partition = {"worker": str(worker_index)}
        self._table = self._table or self._find_or_create(partition)
        upload = TableUpload(self._service, self._table, partition, "append")
        if widths := {len(row) for row in rows} - {len(upload.names)}:
            raise DataprepError(
                f"{self._service.address} has the columns {', '.join(upload.names)}, and a row "
                f"to write has {widths.pop()} values. Give one for each column."
            )
        columns = [pa.array(column) for column in zip(*rows, strict=True)]
        batch = upload.conform(pa.record_batch(columns, upload.names))
        upload.write_block(0, lambda: [batch])
        upload.commit([0])

    def _find_or_create(self, partition: dict[str, str]) -> Any:
        from readers.odps.types import arrow_type
        from readers.odps.upload import create_table, find_table

        if (table := find_table(self._service)) is not None:
            return table
        types = {name: arrow_type(sql) for name, sql in self._types.items()}
        if not types or None in types.values():
            raise DataprepError(
                f"{self._service.address} doesn't exist. Create it, or give ODPSWriter `columns` "
                'and `column_types` such as "double".'
            )
        create_table(self._service, pa.schema(types), partition)
        return self._service.describe()


def _rows_of(item: Any) -> list[Any]:
    return item if len(item) and isinstance(item[0], list | tuple) else [item]
