"""The TFRecord byte format, without TensorFlow.

GZIP and ZLIB wrap the whole file. Our writer deflates each block on its own, so the file is one
ordinary stream to TensorFlow, and our index can still enter it at any block.
"""

from __future__ import annotations

import functools
import itertools
import os
import struct
from array import array
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, BinaryIO

from fastcrc.crc32 import iscsi as crc32c
from zlib_ng import zlib_ng

from readers.arrow.buffers import data_of, fixed_width, offsets_of
from readers.errors import corrupt
from readers.formats.blocks import BLOCK_BYTES, Block, BlockWriter, Buffer, Frames
from readers.io import storage
from readers.io.compressed import DeflatedFile, inflate_head
from readers.io.limits import MAX_RECORD_BYTES

if TYPE_CHECKING:
    import pyarrow as pa

COMPRESSIONS = ("none", "gzip", "zlib")
HEADER_BYTES = 12

_LENGTH = struct.Struct("<Q")
_CRC = struct.Struct("<I")
_FRAME_BYTES = HEADER_BYTES + _CRC.size
_STREAM_HEADERS = {"none": b"", "gzip": b"\x1f\x8b\x08\0\0\0\0\0\0\xff", "zlib": b"\x78\x9c"}
_LAST_DEFLATE_BLOCK = b"\x03\x00"
_RAW_DEFLATE = -15


def _mask(crc: Any) -> Any:
    """Mask a CRC-32C as TFRecord does. `crc` is an int or an array of uint32."""
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


@functools.lru_cache(maxsize=4096)
def _header(length: int) -> bytes:
    packed = _LENGTH.pack(length)
    return packed + _CRC.pack(_mask(crc32c(packed)))


def recognizes(head: bytes) -> bool:
    """Return True if a file that begins with `head` is TFRecord, compressed or not."""
    return _starts_with_record(head) or _starts_with_record(inflate_head(head, 64))


def _starts_with_record(data: bytes) -> bool:
    return len(data) >= HEADER_BYTES and data.startswith(_header(_LENGTH.unpack_from(data)[0]))


class TFRecordWriter(BlockWriter):
    """Writes one TFRecord file. Use it as a context manager, or call `close`.

    Args:
        path: The path or URL of the file to create.
        compression: "none", "gzip" or "zlib". TensorFlow reads all three.

    Raises:
        DataprepError: If `compression` is none of these.

    Example:
        >>> from readers import open_reader, tfrecord
        >>> with tfrecord.Writer("words.tfrecord.gz", compression="gzip") as writer:
        ...     writer.write(b"hello")
        >>> reader = open_reader("words.tfrecord.gz")
        >>> list(reader.read_records(reader.tasks()[0]))
        [b'hello']
    """

    _title, _compressions = "TFRecord", COMPRESSIONS
    _frame_bytes = _FRAME_BYTES

    def __init__(self, path: str | os.PathLike[str], *, compression: str = "none") -> None:
        super().__init__(path, compression)
        self._checksum = zlib_ng.adler32 if compression == "zlib" else zlib_ng.crc32
        self._inflated_sum = self._checksum(b"")
        self._inflated_bytes = 0
        self._append_wrapping(_STREAM_HEADERS[compression])

    def _frame(self, record: Buffer) -> tuple[Buffer, ...]:
        return _header(len(record)), record, _CRC.pack(_mask(crc32c(record)))

    def _frame_batch(self, records: pa.Array) -> tuple[pa.Array, ...]:
        import numpy as np

        offsets, data = offsets_of(records), data_of(records)
        lengths, which = np.unique(np.diff(offsets), return_inverse=True)
        headers = np.frombuffer(b"".join(map(_header, lengths.tolist())), f"V{HEADER_BYTES}")
        crcs = [crc32c(data[start:end]) for start, end in itertools.pairwise(offsets.tolist())]
        return fixed_width(headers[which]), records, fixed_width(_mask(np.array(crcs, "<u4")))

    def _write_block(self, framed: Buffer, records: int) -> None:
        if self._compression != "none":
            self._inflated_sum = self._checksum(framed, self._inflated_sum)
            self._inflated_bytes += len(framed)
            deflater = zlib_ng.compressobj(wbits=_RAW_DEFLATE)
            framed = deflater.compress(framed) + deflater.flush(zlib_ng.Z_FULL_FLUSH)
        self.append_block([framed], records, zlib_ng.crc32(framed))

    def _locate(self, stored: Buffer, block: Block) -> Frames:
        return locate(stored, block, "", checked=True)

    def _finish(self) -> None:
        if self._compression == "gzip":
            trailer = struct.pack("<II", self._inflated_sum, self._inflated_bytes & 0xFFFFFFFF)
            self._append_wrapping(_LAST_DEFLATE_BLOCK + trailer)
        elif self._compression == "zlib":
            self._append_wrapping(_LAST_DEFLATE_BLOCK + struct.pack(">I", self._inflated_sum))

    def _append_wrapping(self, data: bytes) -> None:
        self._append([data], zlib_ng.crc32(data))


def scan(file: BinaryIO, size: int, path: str) -> tuple[list[Block], DeflatedFile | None]:
    """Find the blocks of a file. For a compressed file, also return the stream that they lie in."""
    head = file.read(HEADER_BYTES)
    is_zlib = head[:1] == b"x" and int.from_bytes(head[:2]) % 31 == 0
    if _starts_with_record(head) or not (is_zlib or head.startswith(b"\x1f\x8b")):
        return _scan_stream(functools.partial(storage.read_at, file), path), None
    stream = DeflatedFile(path)
    return _scan_stream(functools.partial(stream.read_at, file), path), stream


def _scan_stream(read_at: Callable[[int, int], bytes], path: str) -> list[Block]:
    """Group a stream's records into blocks. `read_at(offset, size)` is short only at the end."""
    blocks: list[Block] = []
    offset = 0
    window = read_at(0, BLOCK_BYTES + HEADER_BYTES)
    while window:
        at = last = records = 0
        while at < min(len(window), BLOCK_BYTES):
            last, records = at, records + 1
            at += _FRAME_BYTES + _checked_length(window, at, path, offset)
        # Starts a byte early, to see that the last record is all there.
        window = read_at(offset + at - 1, 1 + BLOCK_BYTES + HEADER_BYTES)
        if not window:
            raise corrupt(path, offset + last, "the file is cut inside this record")
        blocks.append(Block(offset, at, records))
        offset, window = offset + at, window[1:]
    return blocks


def _checked_length(data: Buffer, at: int, path: str, base: int) -> int:
    """Return the length in the record header at `data[at:]`. `base` is the offset of `data`."""
    header = data[at : at + HEADER_BYTES]
    if len(header) < HEADER_BYTES:
        raise corrupt(path, base + at, "the file is cut inside a record's header")
    (length,) = _LENGTH.unpack_from(header)
    if header != _header(length):
        raise corrupt(path, base + at, "the record's length doesn't match its checksum")
    if length > MAX_RECORD_BYTES:
        problem = f"the record claims {length:,} bytes, over the limit of {MAX_RECORD_BYTES:,}"
        raise corrupt(path, base + at, problem)
    return length


def locate(framed: Buffer, block: Block, path: str, *, checked: bool = False) -> Frames:
    """Find the records in a block. `checked` skips their checksums, for bytes that passed one."""
    length_at, at = _LENGTH.unpack_from, 0
    try:
        ends = [at := at + 16 + length_at(framed, at)[0] for _ in range(block.records)]
    except (struct.error, OverflowError):
        at = -1
    if at != len(framed):
        _raise_first_damage(framed, block, path)
        problem = f"the block doesn't hold the {block.records:,} records that it should"
        raise corrupt(path, block.offset, problem)
    if not checked and not _checksums_match(framed, ends):
        _raise_first_damage(framed, block, path)
    return Frames(framed, array("q", [0, *ends]), HEADER_BYTES, _CRC.size)


def _checksums_match(framed: Buffer, ends: list[int]) -> bool:
    """Return True if the length and the data of every record match their checksums."""
    import numpy as np

    view, stored = memoryview(framed), np.frombuffer(framed, np.uint8)
    bounds = np.array([0, *ends])
    crcs = [crc32c(view[a + 12 : b - 4]) for a, b in itertools.pairwise(bounds.tolist())]
    headers = b"".join(map(_header, (np.diff(bounds) - _FRAME_BYTES).tolist()))
    return (
        stored[bounds[:-1, None] + np.arange(HEADER_BYTES)].tobytes() == headers
        and stored[bounds[1:, None] + np.arange(-4, 0)].tobytes()
        == _mask(np.array(crcs, "<u4")).tobytes()
    )


def _raise_first_damage(framed: Buffer, block: Block, path: str) -> None:
    """Check the records one by one, and raise an error with the offset of the first bad one."""
    view, at = memoryview(framed), 0
    while at < len(view):
        end = at + HEADER_BYTES + _checked_length(view, at, path, block.offset)
        if view[end : end + 4] != _CRC.pack(_mask(crc32c(view[at + HEADER_BYTES : end]))):
            raise corrupt(path, block.offset + at, "the record's checksum doesn't match its bytes")
        at = end + 4


def locate_deflated(stored: Buffer, block: Block, path: str, *, checked: bool = False) -> Frames:
    """Inflate a block that our writer compressed, and find its records."""
    try:
        most = MAX_RECORD_BYTES + 2 * BLOCK_BYTES
        framed = zlib_ng.decompressobj(_RAW_DEFLATE).decompress(stored, most)
    except zlib_ng.error as error:
        raise corrupt(path, block.offset, f"the block doesn't inflate ({error})") from None
    return locate(framed, block, path, checked=checked)
