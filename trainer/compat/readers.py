"""ElasticDL's data readers, as thin covers of ours that a model file may subclass."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from readers.base import Reader, Task
from readers.datasets.versions import without_version
from readers.registry import open_reader
from trainer.compat.odps import is_odps_configured, table_url


@dataclass
class Metadata:
    column_names: list[str] | None
    column_dtypes: Any = None


class AbstractDataReader:
    """ElasticDL's base class. Subclasses write `create_shards` and `read_records`."""

    def __init__(self, **options: Any) -> None:
        self._kwargs = options

    @property
    def metadata(self) -> Any:
        return Metadata(None)


class CoveredReader(AbstractDataReader):
    """Gives the records of `inner` as ElasticDL does: bytes, or a row as a list of strings."""

    def __init__(self, source: str, reader: str | None = None, **options: Any) -> None:
        super().__init__(**options)
        given = {name: value for name, value in options.items() if value is not None}
        self.inner: Reader = open_reader(source, reader=reader, **given)

    def create_shards(self) -> dict[str, tuple[int, int]]:
        return self.inner.create_shards()

    def read_records(self, task: Any) -> Iterator[Any]:
        names = vector_columns(self.inner)
        for record in self.inner.read_records(Task(task.shard_name, task.start, task.end)):
            is_row = isinstance(record, dict)
            yield [as_string(record[name]) for name in names or record] if is_row else record

    @property
    def metadata(self) -> Any:
        return replace(self.inner.metadata, column_names=vector_columns(self.inner) or None)


class RecordIODataReader(CoveredReader):
    def __init__(self, *, data_dir: str, **_: Any) -> None:
        super().__init__(data_dir)


class ODPSDataReader(CoveredReader):
    def __init__(self, *, table: str, project: str | None = None, **options: Any) -> None:
        login = ("access_id", "access_key", "endpoint", "tunnel_endpoint")
        url = table
        if not table.startswith("odps://"):
            url = table_url(project, table, **{name: options.get(name) for name in login})
        super().__init__(url, columns=options.get("columns"), partition=options.get("partition"))


class CSVDataReader(CoveredReader):
    def __init__(self, *, filename: str | None = None, **options: Any) -> None:
        source = filename or options["data_dir"]
        super().__init__(
            source, "csv", columns=options.get("columns"), delimiter=options.get("sep")
        )


TextDataReader = CSVDataReader


def create_data_reader(data_origin: str, records_per_task: Any = None, **options: Any) -> Any:
    """Open a path or a URL or, when ODPS's variables are set, a table by its name."""
    is_name = "://" not in data_origin and not os.path.exists(without_version(data_origin))
    if data_origin.startswith("odps://") or (is_name and is_odps_configured()):
        return ODPSDataReader(table=data_origin, **options)
    return CoveredReader(data_origin, columns=options.get("columns"), delimiter=options.get("sep"))


def vector_columns(reader: Reader) -> list[str]:
    return getattr(reader, "vector_columns", None) or reader.metadata.column_names or []


def as_string(value: Any) -> str | bytes:
    """Format a cell as ElasticDL's later readers did. A null becomes "None"."""
    return value if isinstance(value, bytes) else str(value)
