"""One RecordIO or TFRecord file with its index: reading a range costs that range."""

from __future__ import annotations

import bisect
import itertools
import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, BinaryIO

from zlib_ng import zlib_ng

from readers.errors import CorruptDataError, corrupt
from readers.formats.blocks import Block
from readers.formats.record_index import RecordIndex
from readers.formats.table import FORMATS
from readers.io import storage
from readers.io.compressed import DeflatedFile

if TYPE_CHECKING:
    import pyarrow as pa

HEAD_BYTES = 4096

_BYTES_PER_READ = 2 << 20
_BYTES_PER_REQUEST = 16 << 20


class ShardFile:
    """A file's blocks, and how to decode them.

    compression: what we wrote the file with.
    stream: for a file that another tool compressed whole, whose blocks lie in the inflated bytes.
    checksum: the CRC-32 of the whole file, if a manifest lists it.
    record_index: for a shard that was written with `--random-access`.
    """

    def __init__(
        self,
        path: str,
        size: int,
        format: str,
        blocks: Sequence[Block],
        *,
        compression: str = "none",
        stream: DeflatedFile | None = None,
        checksum: int | None = None,
        record_index: RecordIndex | None = None,
    ) -> None:
        self.path, self.size, self.format, self.blocks = path, size, format, blocks
        self.checksum, self.record_index = checksum, record_index
        self._stream = stream
        row = FORMATS[format]
        self._decode = (compression in row.stream_suffixes and row.decode_deflated) or row.decode
        self._firsts = [0, *itertools.accumulate(block.records for block in blocks)]
        self.records = self._firsts[-1]

    @classmethod
    def scan(cls, file_info: storage.FileInfo, format: str) -> ShardFile:
        """Index a file that came without a manifest."""
        path, size, _ = file_info
        with storage.open_read(path) as file:
            blocks, stream = FORMATS[format].scan(file, size, path)
        return cls(path, size, format, blocks, stream=stream)

    def read(self, start: int, end: int) -> Iterator[pa.Array]:
        """Records `start` up to `end`, in batches of a few megabytes."""
        import pyarrow as pa

        if start >= end:
            return
        first = bisect.bisect_right(self._firsts, start) - 1
        position = self._firsts[first]
        batch: list[pa.Array] = []
        size = 0
        blocks = self.blocks[first : bisect.bisect_left(self._firsts, end)]
        for block, stored in self.stored_blocks(blocks):
            records = self._decode(stored, block, self.path, checked=block.crc is not None)
            batch.append(records[max(start - position, 0) : end - position])
            position += block.records
            size += records.get_total_buffer_size()
            if size >= _BYTES_PER_READ or position >= end:
                yield pa.concat_arrays(batch) if len(batch) > 1 else batch[0]
                batch, size = [], 0

    def stored_blocks(self, blocks: Sequence[Block]) -> Iterator[tuple[Block, memoryview]]:
        """Adjacent blocks with their bytes, checked against the index where it has checksums."""
        most = _BYTES_PER_REQUEST if storage.is_remote(self.path) else _BYTES_PER_READ
        with self.open() as file:
            for _, group in itertools.groupby(blocks, lambda block: block.offset // most):
                run = list(group)
                base, size = run[0].offset, run[-1].offset + run[-1].size - run[0].offset
                read_at = self._stream.read_at if self._stream else storage.read_at
                data = memoryview(read_at(file, base, size))
                for block in run:
                    stored = data[block.offset - base :][: block.size]
                    if block.crc is not None and zlib_ng.crc32(stored) != block.crc:
                        self._decode(stored, block, self.path)  # Names the record, if it can.
                        problem = "the bytes are not those that the manifest lists for this shard"
                        raise corrupt(self.path, block.offset, problem)
                    yield block, stored

    def crc32(self) -> int:
        """The checksum of the whole file as it is now."""
        crc = 0
        with self.open() as file:
            file.seek(0)
            while data := file.read(_BYTES_PER_REQUEST):
                crc = zlib_ng.crc32(data, crc)
        return crc

    def crc32_from_blocks(self) -> int:
        """The same, taking the index's word for the blocks and reading only what is around them."""
        start, end = self.blocks[0].offset, self.blocks[-1].offset + self.blocks[-1].size
        with self.open() as file:
            crc = zlib_ng.crc32(storage.read_at(file, 0, start))
            for block in self.blocks:
                crc = zlib_ng.crc32_combine(crc, block.crc or 0, block.size)
            return zlib_ng.crc32(storage.read_at(file, end, self.size - end), crc)

    def open(self) -> BinaryIO:
        """The file, once it is seen to have the right size."""
        try:
            file = storage.open_read(self.path, buffered=self._stream is not None)
        except storage.NO_SUCH_FILE:
            raise CorruptDataError(
                f"{self.path} is missing. Restore it from a copy, or open the dataset again "
                "if it has been overwritten."
            ) from None
        if (size := file.seek(0, os.SEEK_END)) != self.size:
            file.close()
            problem = f"the file has {size:,} bytes instead of {self.size:,}: it is cut or replaced"
            raise corrupt(self.path, min(size, self.size), problem)
        return file
