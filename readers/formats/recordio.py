"""The RecordIO byte format: a file is a run of chunks, each a header and a payload."""

from __future__ import annotations

import os
import struct
from array import array
from typing import TYPE_CHECKING, BinaryIO

import cramjam
from zlib_ng import zlib_ng

from readers.arrow.buffers import fixed_width, offsets_of
from readers.errors import corrupt
from readers.formats.blocks import Block, BlockWriter, Buffer, Frames
from readers.io.limits import MAX_INFLATED_CHUNK_BYTES, MAX_RECORD_BYTES, MAX_RECORDS_PER_CHUNK

if TYPE_CHECKING:
    import pyarrow as pa

MAGIC = b"\x04\x03\x02\x01"
LENGTH = struct.Struct("<I")
COMPRESSIONS = ("auto", "none", "snappy", "gzip")

_HEADER = struct.Struct("<4sIIII")
_NONE, _SNAPPY, _GZIP = range(3)
_GZIP_WINDOW = 31
_SNAPPY_BEST_RATIO = 22
_PROBE_BYTES = 16 << 10
_MAX_STORED_BYTES = MAX_RECORD_BYTES + MAX_INFLATED_CHUNK_BYTES


def recognizes(head: bytes) -> bool:
    """Return True if a file that begins with `head` is RecordIO."""
    return head.startswith(MAGIC)


class RecordIOWriter(BlockWriter):
    """Writes one RecordIO file. Use it as a context manager, or call `close`.

    Args:
        path: The path or URL of the file to create.
        compression: "auto" uses Snappy for the chunks that gain from it. The others are "none",
            "snappy" and "gzip". pyrecordio can't read "gzip".

    Raises:
        DataprepError: If `compression` is none of these.

    Example:
        >>> from readers import recordio
        >>> with recordio.Writer("words.recordio") as writer:
        ...     writer.write(b"hello")
        >>> list(recordio.Scanner("words.recordio"))
        [b'hello']
    """

    _title, _compressions = "RecordIO", COMPRESSIONS
    _frame_bytes = LENGTH.size

    def __init__(self, path: str | os.PathLike[str], *, compression: str = "auto") -> None:
        super().__init__(path, compression)

    def _frame(self, record: Buffer) -> tuple[Buffer, ...]:
        return LENGTH.pack(len(record)), record

    def _frame_batch(self, records: pa.Array) -> tuple[pa.Array, ...]:
        offsets = offsets_of(records)
        return fixed_width((offsets[1:] - offsets[:-1]).astype("<u4")), records

    def _write_block(self, framed: Buffer, records: int) -> None:
        stored, crc = encode(framed, records, self._compression)
        self.append_block(stored, records, crc)

    def _locate(self, stored: Buffer, block: Block) -> Frames:
        return locate(stored, block, "", checked=True)


def encode(framed: Buffer, records: int, compression: str) -> tuple[tuple[Buffer, Buffer], int]:
    """Return the header and payload of a chunk of framed records, and the CRC-32 of both."""
    compressor, payload = _compress(framed, compression)
    crc = zlib_ng.crc32(payload)
    header = _HEADER.pack(MAGIC, crc, compressor, len(payload), records)
    return (header, payload), zlib_ng.crc32_combine(zlib_ng.crc32(header), crc, len(payload))


def _compress(framed: Buffer, compression: str) -> tuple[int, Buffer]:
    """Return the number of the compressor that a chunk gets, and the chunk's payload."""
    if compression == "none" or len(framed) > MAX_INFLATED_CHUNK_BYTES:
        return _NONE, framed
    if compression == "gzip":
        return _GZIP, zlib_ng.compress(framed, wbits=_GZIP_WINDOW)
    if compression == "auto":
        start = max(len(framed) - _PROBE_BYTES, 0) // 2
        probe = memoryview(framed)[start : start + _PROBE_BYTES]
        if len(cramjam.snappy.compress_raw(probe)) > 0.875 * len(probe):
            return _NONE, framed
    return _SNAPPY, memoryview(cramjam.snappy.compress(framed))


def scan(file: BinaryIO, size: int, path: str) -> tuple[list[Block], None]:
    """Find the chunks of a file of `size` bytes by stepping from header to header."""
    blocks = []
    offset = 0
    while offset < size:
        file.seek(offset)
        _, _, stored, records = _parse_header(file.read(_HEADER.size), size - offset, path, offset)
        blocks.append(Block(offset, _HEADER.size + stored, records))
        if not records:  # No read would come to it, and the count has no checksum.
            file.seek(offset)
            locate(file.read(blocks[-1].size), blocks[-1], path)
        offset += blocks[-1].size
    return blocks, None


def _parse_header(
    data: Buffer, available: int, path: str, offset: int
) -> tuple[int, int, int, int]:
    """Check a chunk's header, and return its CRC-32, compressor, size and record count."""
    if len(data) < _HEADER.size:
        raise corrupt(path, offset, "the file is cut inside a chunk's header")
    magic, crc, compressor, stored, records = _HEADER.unpack_from(data)
    if magic != MAGIC:
        raise corrupt(path, offset, "a RecordIO chunk should start here, and none does")
    if compressor > _GZIP:
        raise corrupt(path, offset, f"the chunk names an unknown compressor, {compressor}")
    if stored > available - _HEADER.size:
        problem = f"the chunk claims {stored:,} bytes, and {available - _HEADER.size:,} are left"
        raise corrupt(path, offset, f"{problem}: the file is cut or the length is wrong")
    if stored > _MAX_STORED_BYTES or records > MAX_RECORDS_PER_CHUNK:
        problem = f"the chunk claims {records:,} records in {stored:,} bytes, over the limits"
        raise corrupt(path, offset, problem)
    return crc, compressor, stored, records


def locate(chunk: Buffer, block: Block, path: str, *, checked: bool = False) -> Frames:
    """Find the records of a chunk. They stay inside `chunk` unless it is compressed.

    `checked` skips the checksum, for bytes that have already passed one.
    """
    crc, compressor, _, records = _parse_header(chunk, len(chunk), path, block.offset)
    payload = memoryview(chunk)[_HEADER.size :]
    if not checked and zlib_ng.crc32(payload) != crc:
        raise corrupt(path, block.offset, "the chunk's checksum doesn't match its bytes")
    try:
        data, start = (_inflate(payload, compressor), 0) if compressor else (chunk, _HEADER.size)
    except (ValueError, zlib_ng.error, cramjam.DecompressionError) as error:
        problem = f"the chunk doesn't inflate within {MAX_INFLATED_CHUNK_BYTES:,} bytes ({error})"
        raise corrupt(path, block.offset, problem) from None
    bounds = _record_bounds(data, start, records)
    if bounds is None or records != block.records:
        problem = f"the chunk doesn't hold the {block.records:,} records that it should"
        raise corrupt(path, block.offset, problem)
    return Frames(data, bounds, LENGTH.size, 0)


def first_frame(chunk: Buffer, block: Block) -> int | None:
    """Return where an unchecked chunk's records start, or None if they aren't stored as is."""
    _, _, compressor, _, records = _HEADER.unpack_from(chunk)
    return _HEADER.size if (compressor, records) == (_NONE, block.records) else None


def _inflate(payload: memoryview, compressor: int) -> Buffer:
    if compressor == _SNAPPY:
        import pyarrow as pa

        # Only the pages that get written to cost memory.
        room = pa.allocate_buffer(min(_SNAPPY_BEST_RATIO * len(payload), MAX_INFLATED_CHUNK_BYTES))
        view = memoryview(room).cast("B")
        return view[: cramjam.snappy.decompress_into(payload, view)]
    inflater = zlib_ng.decompressobj(_GZIP_WINDOW)
    framed = inflater.decompress(payload, MAX_INFLATED_CHUNK_BYTES + 1)
    if not inflater.eof or inflater.unused_data:
        raise ValueError("its gzip stream doesn't end where it should")
    return framed


def _record_bounds(data: Buffer, start: int, records: int) -> array[int] | None:
    """Return each frame's offset and the end of the last, or None if they don't fill `data`."""
    length_at, at = LENGTH.unpack_from, start
    try:
        ends = [at := at + 4 + length_at(data, at)[0] for _ in range(records)]
    except struct.error:
        return None
    return array("q", [start, *ends]) if at == len(data) else None
