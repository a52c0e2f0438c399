"""Reads ranges of records from one RecordIO or TFRecord file, through its block index."""

from __future__ import annotations

import bisect
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, BinaryIO

from zlib_ng import zlib_ng

from readers.arrow.buffers import gather
from readers.errors import CorruptDataError, corrupt
from readers.formats.blocks import Block, Buffer, Frames, unpack_index
from readers.formats.record_index import RecordIndex
from readers.formats.table import FORMATS
from readers.io import access, storage
from readers.io.ahead import map_ahead
from readers.io.cache import Key
from readers.io.compressed import DeflatedFile

if TYPE_CHECKING:
    import numpy as np
    import pyarrow as pa

HEAD_BYTES = 4096
BYTES_PER_REQUEST = 4 << 20

_BYTES_PER_READ = 2 << 20


class ShardFile:
    """A shard's file with its block index.

    Attributes:
        firsts: The number of each block's first record, and then the count of records.

    Args:
        compression: The compression that our writer used.
        stream: The inflated stream of a file that another tool compressed whole. The blocks'
            offsets then refer to that stream.
        checksum: The CRC-32 of the whole file, if a manifest lists it.
        record_index: The index of a shard that was written with `--random-access`.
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
        self.is_remote = storage.is_remote(path)
        self.is_plain_file = not self.is_remote and stream is None  # Blocks lie at their offsets.
        self._stream = stream
        row = FORMATS[format]
        self._locate = (compression in row.stream_suffixes and row.locate_deflated) or row.locate
        self.firsts = [0, *itertools.accumulate(block.records for block in blocks)]
        self.records = self.firsts[-1]

    @classmethod
    def scan(cls, file_info: storage.FileInfo, format: str) -> ShardFile:
        """Build the block index of a file that has no manifest, by stepping through it."""
        path, size, _ = file_info
        with storage.open_read(path) as file:
            blocks, stream = FORMATS[format].scan(file, size, path)
        return cls(path, size, format, blocks, stream=stream)

    def read(self, start: int, end: int, mask: np.ndarray | None = None) -> Iterator[pa.Array]:
        """Yield the records from `start` up to `end`, in arrays of a few megabytes.

        `mask` has a flag for each record of the file, and leaves out those where it is false.
        """
        import pyarrow as pa

        if start >= end:
            return
        first = bisect.bisect_right(self.firsts, start) - 1
        position = self.firsts[first]
        batch: list[pa.Array] = []
        size = 0
        blocks = self.blocks[first : bisect.bisect_left(self.firsts, end)]
        for block, stored in self.stored_blocks(blocks):
            data, starts, ends = self.locate(stored, block).spans()
            wanted = slice(max(start - position, 0), end - position)
            kept = slice(None) if mask is None else mask[position:][: block.records][wanted]
            batch.append(gather(data, starts[wanted][kept], ends[wanted][kept]))
            position += block.records
            size += batch[-1].get_total_buffer_size()
            if size >= _BYTES_PER_READ or position >= end:
                yield pa.concat_arrays(batch) if len(batch) > 1 else batch[0]
                batch, size = [], 0

    def stored_blocks(self, blocks: Sequence[Block]) -> Iterator[tuple[Block, Buffer]]:
        """Yield each block with its stored bytes, checked if the index has checksums."""
        if self.is_remote and self.checksum is not None:
            runs = list(runs_of(blocks, BYTES_PER_REQUEST))
            for run, stored in zip(runs, map_ahead(self.fetch, runs), strict=True):
                yield from zip(run, stored, strict=True)
            return
        read_at = self._stream.read_at if self._stream else storage.read_at
        with self.open() as file:
            for run in runs_of(blocks, BYTES_PER_REQUEST if self.is_remote else _BYTES_PER_READ):
                data = read_at(file, run[0].offset, sum(block.size for block in run))
                yield from zip(run, self._split_run(data, run), strict=True)

    def fetch(self, run: Sequence[Block]) -> Sequence[Buffer]:
        """Return the checked bytes of adjacent blocks, with at most one request to a store."""
        if not self.is_remote or self.checksum is None:
            return [stored for _, stored in self.stored_blocks(run)]
        if (cache := access.setting(self.path, "cache")) is None:
            return self._split_run(self.read_range(run[0].offset, sum(b.size for b in run)), run)

        def checked(offset: int, size: int) -> bytes:
            data = self.read_range(offset, size)
            self._split_run(
                data, [block for block in run if offset <= block.offset < offset + size]
            )
            return data

        key = Key(self.path, f"{self.size} {self.checksum}", storage.parent(self.path))
        # The cache takes only checked blocks, and has a checksum of its own for each.
        return cache.read(key, [(block.offset, block.size) for block in run], checked)

    def read_range(self, offset: int, size: int) -> bytes:
        """Read bytes of the file. Ask for the file's size only to explain a failed read."""
        try:
            data = storage.read_range(self.path, offset, size)
        except OSError:
            self.open().close()
            raise
        if len(data) != size:
            self.open().close()
        return data

    def check(self, stored: Buffer, block: Block) -> Buffer:
        """Return `stored`, or raise `CorruptDataError` if it fails the block's checksum."""
        if block.crc is not None and zlib_ng.crc32(stored) != block.crc:
            self._locate(stored, block, self.path)  # Names the record, if it can.
            problem = "the bytes are not those that the manifest lists for this shard"
            raise corrupt(self.path, block.offset, problem)
        return stored

    def locate(self, stored: Buffer, block: Block) -> Frames:
        """Find the records of a block that has passed `check`."""
        return self._locate(stored, block, self.path, checked=block.crc is not None)

    def _split_run(self, data: bytes, run: Sequence[Block]) -> list[Buffer]:
        """Cut the bytes of adjacent blocks into one checked buffer for each block."""
        view, base = memoryview(data), run[0].offset
        return [self.check(view[block.offset - base :][: block.size], block) for block in run]

    def crc32(self) -> int:
        """Read the whole file and return its CRC-32."""
        crc = 0
        with self.open() as file:
            file.seek(0)
            while data := file.read(BYTES_PER_REQUEST):
                crc = zlib_ng.crc32(data, crc)
        return crc

    def has_own_index(self) -> bool:
        """Return True if the blocks' checksums add up to the file's, so that they are its own."""
        start, end = self.blocks[0].offset, self.blocks[-1].offset + self.blocks[-1].size
        if max(start, self.size - end) > HEAD_BYTES:  # Room for a stream's header or trailer.
            return False
        crc = _combined_crc(zlib_ng.crc32(self.read_range(0, start)), self.blocks)
        return zlib_ng.crc32(self.read_range(end, self.size - end), crc) == self.checksum

    def open(self) -> BinaryIO:
        """Open the file. Raise `CorruptDataError` if it is missing or has another size."""
        try:
            file = storage.open_read(self.path, buffered=self._stream is not None)
        except storage.NO_SUCH_FILE:
            raise CorruptDataError(
                f"{self.path} is missing. Restore it from a copy, or make it again."
            ) from None
        if (size := file.seek(0, os.SEEK_END)) != self.size:
            file.close()
            problem = f"the file has {size:,} bytes instead of {self.size:,}: it is cut or replaced"
            raise corrupt(self.path, min(size, self.size), problem)
        return file


def runs_of(blocks: Iterable[Block], most: int) -> Iterator[list[Block]]:
    """Group ascending blocks into runs of adjacent ones, each of up to about `most` bytes."""
    run: list[Block] = []
    for block in blocks:
        if run and (
            block.offset != run[-1].offset + run[-1].size or block.offset - run[0].offset >= most
        ):
            yield run
            run = []
        run.append(block)
    if run:
        yield run


def read_block_index(path: str, shard_crc: int, record_index: RecordIndex | None) -> bytes:
    """Read the packed block index from an index file, through the cache if there is one."""
    cache = access.setting(path, "cache") if storage.is_remote(path) else None
    key = Key(path, str(shard_crc), storage.parent(path))
    if cache and (packed := cache.get(key)):
        return packed
    packed = record_index.block_index() if record_index else storage.read_bytes(path)
    # A damaged index that was kept would outlast its repair.
    if cache and _combined_crc(0, unpack_index(packed)) == shard_crc:
        cache.put(key, packed)
    return packed


def _combined_crc(crc: int, blocks: Iterable[Block]) -> int:
    """Extend the CRC-32 `crc` with the bytes of the blocks, from their checksums alone."""
    for block in blocks:
        crc = zlib_ng.crc32_combine(crc, block.crc or 0, block.size)
    return crc
