"""RecordIO files one at a time, with the `Writer`, `Index` and `Scanner` of pyrecordio."""

from __future__ import annotations

import os
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Self

from readers.errors import DataprepError
from readers.formats import chunks
from readers.formats.blocks import BlockWriter, Buffer, fixed_width, offsets_of
from readers.formats.shard import ShardFile
from readers.io import storage

if TYPE_CHECKING:
    import pyarrow as pa

__all__ = ["Index", "Scanner", "Writer"]


class Writer(BlockWriter):
    """Writes a RecordIO file. `compression` is "auto" (Snappy where it gains), "none", "snappy"
    or "gzip", which pyrecordio can't read."""

    _frame_bytes = chunks.LENGTH.size

    def __init__(self, path: str | os.PathLike[str], *, compression: str = "auto") -> None:
        if compression not in chunks.COMPRESSIONS:
            known = ", ".join(chunks.COMPRESSIONS)
            raise DataprepError(f"RecordIO's compression is one of {known}; got {compression!r}.")
        super().__init__(path)
        self._compression = compression

    def _frame(self, record: Buffer) -> tuple[Buffer, ...]:
        return chunks.LENGTH.pack(len(record)), record

    def _frame_batch(self, records: pa.Array) -> tuple[pa.Array, ...]:
        offsets = offsets_of(records)
        return fixed_width((offsets[1:] - offsets[:-1]).astype("<u4")), records

    def _write_block(self, framed: Buffer, records: int) -> None:
        pieces, crc = chunks.encode(framed, records, self._compression)
        self.append_block(pieces, records, crc)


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
