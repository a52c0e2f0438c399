"""Reads single records and blocks of a shard, with the least work that still checks them."""

from __future__ import annotations

import bisect
import os
from collections.abc import Callable

from zlib_ng.zlib_ng import crc32

from readers.errors import CorruptDataError
from readers.formats.blocks import Block, Buffer, Spans
from readers.formats.record_index import ENTRY, HEADER
from readers.formats.shard import ShardFile
from readers.io import access, storage
from readers.io.limits import MAX_RECORD_BYTES


class Descriptor:
    """An open local file that threads and forked processes may share, until none refers to it."""

    def __init__(self, number: int) -> None:
        self.number = number

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        close(self.number)


class OpenShard:
    """A shard that stays open. `record(number)` is the bytes of one of its records.

    held: the blocks that lookups have located, by file and block, with the others of its dataset.
    """

    def __init__(self, file: ShardFile, held: HeldBlocks) -> None:
        self.file, self._held = file, held
        self._data = self._index = None
        if file.is_plain_file:
            with file.open() as opened:
                self._data = Descriptor(os.dup(opened.fileno()))
        # A cache keeps whole blocks, which spare the later lookups their requests.
        is_cached = file.is_remote and access.setting(file.path, "cache")
        self._record_index = None if is_cached else file.record_index
        if self._record_index and self._data:
            self._index = Descriptor(os.open(self._record_index.path, os.O_RDONLY))

    def record(self, number: int) -> bytes:
        index = self._record_index
        if index is None:
            return self._from_block(number)
        at = HEADER.size + ENTRY.size * number
        if self._index and self._data:
            entry = os.pread(self._index.number, ENTRY.size, at)
        else:
            entry = storage.read_range(index.path, at, ENTRY.size)
        if len(entry) == ENTRY.size:
            offset, size, checksum = ENTRY.unpack(entry)
            if offset + size <= self.file.size and size <= MAX_RECORD_BYTES:
                if self._data:
                    record = os.pread(self._data.number, size, offset)
                else:
                    record = self.file.read_range(offset, size)
                if crc32(record) ^ checksum == (index.shard_crc + number) & 0xFFFFFFFF:
                    return record
        self._from_block(number)  # Names the place, if it is the shard that is damaged.
        raise CorruptDataError(
            f"{index.path}: the entry of record {number} is damaged. Restore the file from a "
            "copy, or convert the dataset again."
        )

    def block(self, block: Block, room: memoryview | None = None) -> Buffer:
        """A block's checked bytes. Those of a local file are read into `room`, if it is given."""
        if self._data is None:
            return self.file.fetch([block])[0]
        if room is None:
            return self.file.check(os.pread(self._data.number, block.size, block.offset), block)
        size = os.preadv(self._data.number, [room], block.offset)
        return self.file.check(room if size == len(room) else room[:size], block)

    def _from_block(self, number: int) -> bytes:
        file = self.file
        place = bisect.bisect_right(file.firsts, number) - 1
        if (spans := self._held.get(key := (file.path, place))) is None:
            block = file.blocks[place]
            spans = self._held.add(key, file.locate(self.block(block), block))
        row = number - file.firsts[place]
        return bytes(spans.data[spans.starts[row] : spans.ends[row]])


class HeldBlocks:
    """Blocks that were read lately: up to `most` bytes of them, or else the last one."""

    def __init__(self, most: int) -> None:
        self._most, self._bytes = most, 0
        self._blocks: dict[tuple[str, int], Spans] = {}

    def get(self, key: tuple[str, int]) -> Spans | None:
        return self._blocks.get(key)

    def add(self, key: tuple[str, int], spans: Spans) -> Spans:
        size = len(spans.data) + 2 * spans.starts.nbytes
        if self._bytes + size > self._most:
            self._blocks, self._bytes = {}, 0
        else:
            # An inflated block lies in a buffer that has room for far more.
            spans = spans._replace(data=bytes(spans.data))
        self._blocks[key] = spans
        self._bytes += size
        return spans
