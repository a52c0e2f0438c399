"""A dataprep reader for SQLite tables, as `sqlite:///path/to/file.db?table=NAME`."""

from __future__ import annotations

import contextlib
import functools
import sqlite3
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs

import pyarrow as pa

from readers import DataprepError, Metadata, Reader, Task

ROWS_PER_MARK = 1000
ROWS_PER_TASK = 100_000

# By words in the declared type, much as SQLite decides. Anything else is a number.
_TYPES = [
    (("INT",), pa.int64()),
    (("CHAR", "CLOB", "TEXT", "DATE", "TIME"), pa.string()),
    (("BLOB",), pa.binary()),
]
_PYTHON_TYPES: dict[pa.DataType, Any] = {
    pa.int64(): int,
    pa.string(): str,
    pa.binary(): bytes,
    pa.float64(): (int, float),
}


class SqliteReader(Reader):
    """Serves a table's rows in rowid order, as one shard. It keeps no connection, so it pickles."""

    def __init__(
        self, uri: str, *, table: str | None = None, columns: Sequence[str] | None = None
    ) -> None:
        path, _, query = uri.removeprefix("sqlite://").partition("?")
        self._path = Path(path).resolve()
        self._table = table or parse_qs(query).get("table", [""])[0]
        self._columns = columns
        if not self._table:
            raise DataprepError(f"Name a table, as in sqlite://{path}?table=NAME.")

    def create_shards(self) -> dict[str, tuple[int, int]]:
        return {self._table: (0, self._index[0])}

    def read_records(self, task: Task) -> Iterator[dict[str, Any]]:
        if task.start == task.end:
            return
        schema = self._schema
        types = [_PYTHON_TYPES[field.type] for field in schema]
        # OFFSET alone would walk all the earlier rows, for every task.
        mark, offset = divmod(task.start, ROWS_PER_MARK)
        for rowid, *row in self._query(
            f"SELECT rowid, {', '.join(map(_quote, schema.names))} FROM {_quote(self._table)} "
            "WHERE rowid >= ? ORDER BY rowid LIMIT ? OFFSET ?",
            (self._index[1][mark], task.end - task.start, offset),
        ):
            # SQLite lets any column hold any value, and Arrow would cut 1.5 down to 1.
            for name, type, value in zip(schema.names, types, row, strict=True):
                if value is not None and not isinstance(value, type):
                    raise DataprepError(
                        f"{self._path}: column {name!r} holds {value!r} at rowid {rowid}, against "
                        "its declared type. Mend the row, or leave the column out with --columns."
                    )
            yield dict(zip(schema.names, row, strict=True))

    @property
    def metadata(self) -> Metadata:
        return Metadata.of_table(self._schema)

    def tasks(self, records_per_task: int | None = None) -> list[Task]:
        return super().tasks(ROWS_PER_TASK if records_per_task is None else records_per_task)

    def fingerprint(self) -> str:
        # Recent changes may be in the write-ahead log only.
        files = [self._path, Path(f"{self._path}-wal")]
        stats = [file.stat() for file in files if file.exists()]
        stamps = [(stat.st_size, stat.st_mtime_ns) for stat in stats if stat.st_size]
        return repr((self._table, self._schema.names, stamps))

    @functools.cached_property
    def _schema(self) -> pa.Schema:
        declared = dict(self._query("SELECT name, type FROM pragma_table_info(?)", (self._table,)))
        if not declared:
            raise DataprepError(f"{self._path} has no table {self._table!r}. Check the name.")
        if unknown := [name for name in self._columns or () if name not in declared]:
            raise DataprepError(f"There is no column {unknown[0]!r}. Choose from {list(declared)}.")
        return pa.schema((name, _arrow_type(declared[name])) for name in self._columns or declared)

    @functools.cached_property
    def _index(self) -> tuple[int, list[int]]:
        """The count of rows, and the rowid of every thousandth row, from which tasks start."""
        count, marks = 0, []
        for (rowid,) in self._query(f"SELECT rowid FROM {_quote(self._table)} ORDER BY rowid"):
            if count % ROWS_PER_MARK == 0:
                marks.append(rowid)
            count += 1
        return count, marks

    def _query(self, sql: str, parameters: Sequence[Any] = ()) -> Iterator[Any]:
        """Yield the rows of a query, from a read-only connection that closes after the last."""
        try:
            # TensorFlow may move a task that it is reading from one thread to another.
            url = f"{self._path.as_uri()}?mode=ro"
            connection = sqlite3.connect(url, uri=True, check_same_thread=False)
            with contextlib.closing(connection):
                cursor = connection.execute(sql, parameters)
                while rows := cursor.fetchmany(256):
                    yield from rows
        except sqlite3.Error as error:
            raise DataprepError(f"{self._path}: {error}. Check the path and the table.") from None


def _quote(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _arrow_type(declared: str) -> pa.DataType:
    matches = (type for words, type in _TYPES if any(word in declared.upper() for word in words))
    return next(matches, pa.float64())
