"""Reads and writes single RecordIO files, with the interface of pyrecordio."""

from __future__ import annotations

import os
from collections.abc import Generator, Iterator
from typing import Self

from readers.formats.recordio import RecordIOWriter as Writer
from readers.formats.shard import ShardFile
from readers.io import storage

__all__ = ["Index", "Scanner", "Writer"]


class Index:
    """The positions of a RecordIO file's chunks. Scanners that share one list the file only once.

    Args:
        path: The file's path or URL.

    Raises:
        CorruptDataError: If the file is cut, or a chunk's header is damaged.

    Example:
        >>> from readers import recordio
        >>> with recordio.Writer("words.recordio") as writer:
        ...     writer.write(b"one")
        ...     writer.write(b"two")
        >>> recordio.Index("words.recordio").num_records()
        2
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._shard = ShardFile.scan(storage.info(storage.normalize(path)), "recordio")

    def num_records(self) -> int:
        """Return the number of records in the file."""
        return self._shard.records

    def close(self) -> None:
        """Do nothing. An index holds no open file, but pyrecordio's interface has this method."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Scanner:
    """Reads a range of a RecordIO file's records. Iterate over it, or call `record`.

    Args:
        path: The file's path or URL.
        start: The number of the first record to read.
        len: The most records to read. A negative number reads to the end of the file.
        index: The file's `Index`. Without one, the scanner builds its own.

    Raises:
        CorruptDataError: If the file is damaged, here or when the damaged chunk is read.

    Example:
        >>> from readers import recordio
        >>> with recordio.Writer("words.recordio") as writer:
        ...     for word in (b"one", b"two", b"three"):
        ...         writer.write(word)
        >>> with recordio.Scanner("words.recordio", start=1, len=2) as scanner:
        ...     list(scanner)
        [b'two', b'three']
    """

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
        """Return the next record, or None after the last."""
        return next(self._records, None)

    def close(self) -> None:
        """Stop reading and close the file."""
        self._records.close()

    def __iter__(self) -> Iterator[bytes]:
        return self._records

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
