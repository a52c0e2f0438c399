"""Reads and checks single records and blocks of a shard, for random access."""

from __future__ import annotations

import bisect
import os
from collections.abc import Callable

from zlib_ng.zlib_ng import crc32

from readers.errors import CorruptDataError
from readers.formats.blocks import Block, Buffer, Frames
from readers.formats.record_index import ENTRY, HEADER
from readers.formats.shard import ShardFile
from readers.io import access, storage
from readers.io.limits import MAX_RECORD_BYTES

_ENTRIES_IN_PAGE = 256
_ENTRY_BYTES, _entry_at = ENTRY.size, ENTRY.unpack_from


class Held:
    """The memory that lookups in one dataset share, with budgets for blocks and for indexes.

    When the blocks pass their budget, all but the newest are dropped. When the indexes do, no more
    pages are kept: lookups come at random, so the pages already held are as useful as any.
    """

    def __init__(self, block_bytes: int, index_bytes: int) -> None:
        self.index_room = index_bytes
        self.blocks: dict[tuple[str, int], Frames] = {}
        self._most, self._bytes = block_bytes, 0

    def add(self, key: tuple[str, int], frames: Frames) -> Frames:
        """Keep a block's records under `key`, which is its shard's path and its number."""
        size = len(frames.data) + 8 * len(frames.bounds)
        if self._bytes + size > self._most:
            self.blocks, self._bytes = {}, 0
        else:
            # An inflated block lies in a buffer that has room for far more.
            frames = frames._replace(data=bytes(frames.data))
        self.blocks[key] = frames
        self._bytes += size
        return frames


class OpenShard:
    """A shard that stays open until it is garbage collected. Threads and forks may share it."""

    descriptor = _index = -1  # The descriptors of local files.

    def __init__(self, file: ShardFile, held: Held) -> None:
        self.file, self._held = file, held
        self._pages: dict[int, bytes] = {}
        self._places: dict[int, Frames] = {}
        if file.is_plain_file:
            with file.open() as opened:
                self.descriptor = os.dup(opened.fileno())
        # A cache keeps whole blocks, which spare the later lookups their requests.
        is_cached = file.is_remote and access.setting(file.path, "cache")
        self._record_index = None if is_cached else file.record_index
        if self._record_index and file.is_plain_file:
            self._index = os.open(self._record_index.path, os.O_RDONLY)

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        for descriptor in {self.descriptor, self._index} - {-1}:
            close(descriptor)
        self._held.index_room += sum(map(len, self._pages.values()))
        self._held.index_room += sum(8 * len(frames.bounds) for frames in self._places.values())

    def record(self, number: int) -> bytes:
        """Return one record, after checking it or its block against the checksum."""
        index = self._record_index
        if index is None:
            return self._record_from_block(number)
        if page := self._pages.get(number // _ENTRIES_IN_PAGE):
            offset, size, checksum = _entry_at(page, number % _ENTRIES_IN_PAGE * _ENTRY_BYTES)
        else:
            offset, size, checksum = self._read_entry(number)
        if offset + size <= self.file.size and size <= MAX_RECORD_BYTES:
            if self.descriptor >= 0:
                record = os.pread(self.descriptor, size, offset)
            else:
                record = self.file.read_range(offset, size)
            if crc32(record) ^ checksum == (index.shard_crc + number) & 0xFFFFFFFF:
                return record
        raise self._damage_error(number)

    def block(self, block: Block, room: memoryview | None = None) -> Buffer:
        """Return a block's checked bytes. A local file is read into `room`, if that is given."""
        if self.descriptor < 0:
            return self.file.fetch([block])[0]
        if room is None:
            return self.file.check(os.pread(self.descriptor, block.size, block.offset), block)
        size = os.preadv(self.descriptor, [room], block.offset)
        return self.file.check(room if size == len(room) else room[:size], block)

    def _read_entry(self, number: int) -> tuple[int, ...]:
        """Read a record's offset, size and checksum. Keep that page of the index if it fits."""
        assert self._record_index
        keeps = self._held.index_room > 0
        first = number - number % _ENTRIES_IN_PAGE if keeps else number
        count = min(_ENTRIES_IN_PAGE, self.file.records - first) if keeps else 1
        at, size = HEADER.size + _ENTRY_BYTES * first, _ENTRY_BYTES * count
        if self._index >= 0:
            entries = os.pread(self._index, size, at)
        else:
            entries = storage.read_range(self._record_index.path, at, size)
        if len(entries) != size:
            raise self._damage_error(number)
        if keeps:
            self._pages[number // _ENTRIES_IN_PAGE] = entries
            self._held.index_room -= size
        return _entry_at(entries, _ENTRY_BYTES * (number - first))

    def _damage_error(self, number: int) -> CorruptDataError:
        """Build the error for a bad index entry, or raise the shard's error if that is at fault."""
        assert self._record_index
        self._record_from_block(number)  # Names the place, if it is the shard that is damaged.
        return CorruptDataError(
            f"{self._record_index.path}: the entry of record {number} is damaged. Restore the "
            "file from a copy, or convert the dataset again."
        )

    def _record_from_block(self, number: int) -> bytes:
        """Return a record by reading its whole block, which is kept for the next lookups."""
        file = self.file
        place = bisect.bisect_right(file.firsts, number) - 1
        if (frames := self._held.blocks.get(key := (file.path, place))) is None:
            frames = self._held.add(key, self._locate(place))
        return frames.record(number - file.firsts[place])

    def _locate(self, place: int) -> Frames:
        """Read block number `place` and find its records.

        Finding them costs as much as reading the block, so their positions are remembered.
        """
        stored = self.block(block := self.file.blocks[place])
        if known := self._places.get(place):
            return known._replace(data=stored)
        frames = self.file.locate(stored, block)
        # Only a checksum of the whole block shows that a later read has the same bytes.
        if frames.data is stored and block.crc is not None and self._held.index_room > 0:
            self._places[place] = frames._replace(data=b"")
            self._held.index_room -= 8 * len(frames.bounds)
        return frames
