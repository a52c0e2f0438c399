"""Blocks: runs of whole records that are written, checked and found as one."""

from __future__ import annotations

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
    """Where a block lies in its file. `crc` covers its stored bytes; a foreign file has none."""

    offset: int
    size: int
    records: int
    crc: int | None = None


class Spans(NamedTuple):
    """Records where they lie: record `i` is `data[starts[i]:ends[i]]`."""

    data: Any
    starts: np.ndarray
    ends: np.ndarray

    def part(self, rows: slice) -> Spans:
        return Spans(self.data, self.starts[rows], self.ends[rows])


class Frames(NamedTuple):
    """Records end to end in `data`, each with `before` and `after` bytes of framing around it.

    bounds: where each frame starts, and then where the last ends.
    """

    data: Any
    bounds: array[int]
    before: int
    after: int

    def record(self, number: int) -> bytes:
        bounds = self.bounds
        return bytes(self.data[bounds[number] + self.before : bounds[number + 1] - self.after])

    def spans(self) -> Spans:
        import numpy as np

        bounds = np.asarray(self.bounds, np.int64)
        return Spans(self.data, bounds[:-1] + self.before, bounds[1:] - self.after)


def pack_index(blocks: Iterable[Block]) -> bytes:
    return b"".join(_INDEX_ENTRY.pack(*block) for block in blocks)


def unpack_index(data: bytes) -> list[Block]:
    whole = len(data) - len(data) % _INDEX_ENTRY.size
    return [Block(*entry) for entry in _INDEX_ENTRY.iter_unpack(data[:whole])]


class BlockWriter(ABC):
    """Frames records, gathers them into blocks, and keeps the file's index and CRC-32."""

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
        """The buffers that, end to end, store one record."""

    @abstractmethod
    def _frame_batch(self, records: pa.Array) -> tuple[pa.Array, ...]:
        """The same for a batch, as one array for each of those buffers."""

    @abstractmethod
    def _write_block(self, framed: Buffer, records: int) -> None:
        """Store framed records through `append_block`."""

    @abstractmethod
    def _locate(self, stored: Buffer, block: Block) -> Frames:
        """The records in a block that was just made."""

    def index_records(self) -> None:
        """Index each record, and not only each block. Call it before the first write."""
        if self._compression != "none":
            raise DataprepError("Records can be indexed only in a file with compression 'none'.")
        self._record_entries = bytearray()

    def index(self) -> bytes:
        """The closed file's index, as it is stored."""
        blocks = pack_index(self.blocks)
        if self._record_entries is None:
            return blocks
        return record_index.pack(self._record_entries, self.crc32, blocks)

    @property
    def size(self) -> int:
        """The bytes so far, counting those still waiting as if they won't compress."""
        return self._written + self._pending_bytes

    def write(self, record: bytes) -> None:
        if type(record) is not bytes:
            if not isinstance(record, bytes | bytearray):
                raise TypeError(f"A record is bytes, got {type(record).__name__}.")
            record = bytes(record)
        check_record_size(size := len(record))
        self._pending += self._frame(record)
        self._count_pending(size + self._frame_bytes, 1)

    def write_batch(self, records: pa.Array) -> None:
        """Write an Arrow binary array. The file comes out as if `write` had taken each value."""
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
        """Add a block as it is stored. `crc` is that of its buffers end to end."""
        size = sum(map(len, pieces))
        self.blocks.append(Block(self._written, size, records, crc))
        if self._record_entries is not None:
            spans = self._locate(b"".join(pieces), self.blocks[-1]).spans()
            self._record_entries += record_index.entries(self._written, *spans)
        self._append(pieces, crc)

    def copy_block(self, stored: Buffer, block: Block) -> None:
        """Add a checked block of a file that was written like this one, without decoding it."""
        assert block.crc is not None
        self._flush()
        self.records += block.records
        self.append_block([stored], block.records, block.crc)

    def close(self) -> None:
        if not self._file.closed:
            with self._file:
                self._flush()
                self._finish()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _finish(self) -> None:  # noqa: B027
        """Write what follows the last block."""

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
