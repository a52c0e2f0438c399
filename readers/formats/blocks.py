"""Blocks, which are runs of whole records that are written, checked and indexed as one."""

from __future__ import annotations

import itertools
import os
import struct
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

from zlib_ng import zlib_ng

from readers.arrow import buffers
from readers.errors import DataprepError
from readers.formats import record_index
from readers.io import storage
from readers.io.limits import MAX_RECORD_BYTES

if TYPE_CHECKING:
    from array import array

    import numpy as np
    import pyarrow as pa

# Small enough that fetching one record is quick, large enough that Python's share is small.
BLOCK_BYTES = 256 << 10

Buffer = bytes | bytearray | memoryview

_INDEX_ENTRY = struct.Struct("<QIII")


class Block(NamedTuple):
    """An entry of a shard's block index: a block's place, size and count of records.

    `crc` is the CRC-32 of the block's stored bytes. It is None in a file that has no manifest.
    """

    offset: int
    size: int
    records: int
    crc: int | None = None


class Spans(NamedTuple):
    """Records inside a buffer, without copies. Record `i` is `data[starts[i]:ends[i]]`."""

    data: Any
    starts: np.ndarray
    ends: np.ndarray

    def part(self, rows: slice) -> Spans:
        """Return the spans of a slice of the records."""
        return Spans(self.data, self.starts[rows], self.ends[rows])


class Frames(NamedTuple):
    """Framed records that lie end to end in a buffer.

    Attributes:
        bounds: The offset in `data` of each frame, and then the end of the last.
        before, after: The bytes of framing before and after each record.
    """

    data: Any
    bounds: array[int]
    before: int
    after: int

    def record(self, number: int) -> bytes:
        """Return a copy of one record, without its framing."""
        bounds = self.bounds
        return bytes(self.data[bounds[number] + self.before : bounds[number + 1] - self.after])

    def spans(self) -> Spans:
        """Return the positions of all the records, without their framing."""
        import numpy as np

        bounds = np.asarray(self.bounds, np.int64)
        return Spans(self.data, bounds[:-1] + self.before, bounds[1:] - self.after)


def pack_index(blocks: Iterable[Block]) -> bytes:
    return b"".join(_INDEX_ENTRY.pack(*block) for block in blocks)


def unpack_index(data: bytes) -> list[Block]:
    whole = len(data) - len(data) % _INDEX_ENTRY.size
    return [Block(*entry) for entry in _INDEX_ENTRY.iter_unpack(data[:whole])]


class BlockWriter(ABC):
    """The base of the shard writers. It gathers records into blocks and indexes the blocks.

    Attributes:
        records: The number of records written so far.
        blocks: The index of the blocks written so far.
        crc32: The CRC-32 of the bytes written so far.
    """

    _frame_bytes: ClassVar[int]  # What `_frame` adds to a record.
    _title: ClassVar[str]
    _compressions: ClassVar[tuple[str, ...]]

    def __init__(self, path: str | os.PathLike[str], compression: str) -> None:
        if compression not in self._compressions:
            raise DataprepError(
                f"{self._title}'s compression is one of {', '.join(self._compressions)}; "
                f"got {compression!r}."
            )
        self._compression = compression
        self.records = 0
        self.blocks: list[Block] = []
        self.crc32 = 0
        self._file = storage.open_write(storage.normalize(path))
        self._written = 0
        self._pending: list[Buffer] = []
        self._pending_bytes = 0
        self._pending_records = 0
        self._record_entries: bytearray | None = None

    @abstractmethod
    def _frame(self, record: Buffer) -> tuple[Buffer, ...]:
        """Return the buffers that store one record when written end to end."""

    @abstractmethod
    def _frame_batch(self, records: pa.Array) -> tuple[pa.Array, ...]:
        """Frame a batch of records, as one array for each buffer that `_frame` returns."""

    @abstractmethod
    def _write_block(self, framed: Buffer, records: int) -> None:
        """Compress framed records as the format does, and pass them to `append_block`."""

    @abstractmethod
    def _locate(self, stored: Buffer, block: Block) -> Frames:
        """Find the records in a block that this writer has just made."""

    def index_records(self) -> None:
        """Make `index` list every record as well as every block. Call this before any write."""
        if self._compression != "none":
            raise DataprepError("Records can be indexed only in a file with compression 'none'.")
        self._record_entries = bytearray()

    def index(self) -> bytes:
        """Return the index of the closed file, in its stored form."""
        blocks = pack_index(self.blocks)
        if self._record_entries is None:
            return blocks
        return record_index.pack(self._record_entries, self.crc32, blocks)

    @property
    def size(self) -> int:
        """The file's size so far, counting the records not yet written as uncompressed."""
        return self._written + self._pending_bytes

    def write(self, record: bytes) -> None:
        """Write one record.

        Args:
            record: The record's bytes.

        Raises:
            TypeError: If the record is not `bytes` or a `bytearray`.
            DataprepError: If the record is over the size limit in docs/format.md.
        """
        if type(record) is not bytes:
            if not isinstance(record, bytes | bytearray):
                raise TypeError(f"A record is bytes, got {type(record).__name__}.")
            record = bytes(record)
        check_record_size(size := len(record))
        self._pending += self._frame(record)
        self._count_pending(size + self._frame_bytes, 1)

    def _write_into_block(self, records: list[bytes], size: int) -> bool:
        """Write records of `size` bytes in all and return True, unless they would end the block."""
        size += len(records) * self._frame_bytes
        if self._pending_bytes + size >= BLOCK_BYTES:
            return False
        self._pending += itertools.chain.from_iterable(map(self._frame, records))
        self._count_pending(size, len(records))
        return True

    def write_batch(self, records: pa.Array) -> None:
        """Write many records at once. The file comes out as if `write` had taken each.

        Args:
            records: An Arrow array of binary values.

        Raises:
            DataprepError: If a record is null, or over the size limit in docs/format.md.
        """
        import numpy as np
        import pyarrow as pa
        import pyarrow.compute as pc

        if records.null_count:
            raise DataprepError("A record can't be null. Drop the nulls before writing.")
        if not len(records):
            return
        records = records.cast(pa.large_binary())
        check_record_size(int(np.diff(buffers.offsets_of(records)).max()))
        nothing = buffers.fixed_width(np.empty((1, 0), np.uint8))[0]
        framed = pc.binary_join_element_wise(*self._frame_batch(records), nothing)
        offsets, data = buffers.offsets_of(framed), buffers.data_of(framed)
        first = 0
        while first < len(framed):
            full = offsets[first] + BLOCK_BYTES - self._pending_bytes
            last = min(int(offsets.searchsorted(full)), len(framed))
            self._pending.append(data[offsets[first] : offsets[last]])
            self._count_pending(len(self._pending[-1]), last - first)
            first = last

    def append_block(self, pieces: Sequence[Buffer], records: int, crc: int) -> None:
        """Write and index a finished block. `crc` is the CRC-32 of its `pieces` end to end."""
        size = sum(map(len, pieces))
        self.blocks.append(Block(self._written, size, records, crc))
        if self._record_entries is not None:
            spans = self._locate(b"".join(pieces), self.blocks[-1]).spans()
            self._record_entries += record_index.entries(self._written, *spans)
        self._append(pieces, crc)

    def copy_block(self, stored: Buffer, block: Block) -> None:
        """Append a checked block of a file with the same format and compression, undecoded."""
        assert block.crc is not None
        self._flush()
        self.records += block.records
        self.append_block([stored], block.records, block.crc)

    def close(self) -> None:
        """Write the last block and close the file. Closing it again does nothing."""
        if not self._file.closed:
            with self._file:
                self._flush()
                self._finish()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _finish(self) -> None:  # noqa: B027
        """Write the format's trailer, if it has one, after the last block."""

    def _append(self, stored: Sequence[Buffer], crc: int) -> None:
        size = sum(self._file.write(data) for data in stored)
        self.crc32 = zlib_ng.crc32_combine(self.crc32, crc, size)
        self._written += size

    def _count_pending(self, size: int, records: int) -> None:
        self.records += records
        self._pending_records += records
        self._pending_bytes += size
        if self._pending_bytes >= BLOCK_BYTES:
            self._flush()

    def _flush(self) -> None:
        pending, records = self._pending, self._pending_records
        self._pending, self._pending_bytes, self._pending_records = [], 0, 0
        if records:
            self._write_block(pending[0] if len(pending) == 1 else b"".join(pending), records)


def check_record_size(size: int) -> None:
    if size > MAX_RECORD_BYTES:
        raise DataprepError(
            f"A record of {size:,} bytes is over the limit of {MAX_RECORD_BYTES:,}. "
            "Cut it into several records."
        )
