"""RecordIO files one at a time, with the `RecordIOWriter`, `Index` and `Scanner` of pyrecordio."""

from __future__ import annotations

import os
from collections.abc import Generator, Iterator
from typing import Self

from readers.formats.recordio import RecordIOWriter as Writer
from readers.formats.shard import ShardFile
from readers.io import storage

__all__ = ["Index", "Scanner", "Writer"]


class Index:
    """Where a file's chunks lie. Share one among scanners, so that the file is listed once."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._shard = ShardFile.scan(storage.info(storage.normalize(path)), "recordio")

    def num_records(self) -> int:
        return self._shard.records

    def close(self) -> None:
        """An index holds no open file; this is here for programs written for pyrecordio."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Scanner:
    """Reads `len` records from number `start` on, or all the rest when `len` is negative."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        start: int = 0,
        len: int = -1,
        index: Index | None = None,
    ) -> None:
        shard = (index or Index(path))._shard
        start = max(start, 0)
        end = shard.records if len < 0 else min(start + len, shard.records)
        self._records: Generator[bytes] = (
            record for batch in shard.read(start, end) for record in batch.to_pylist()
        )

    def record(self) -> bytes | None:
        """The next record, or None at the end."""
        return next(self._records, None)

    def close(self) -> None:
        self._records.close()

    def __iter__(self) -> Iterator[bytes]:
        return self._records

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
