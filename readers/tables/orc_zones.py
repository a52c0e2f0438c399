"""Finds the time zone in which each stripe of an ORC file was written, which pyarrow doesn't tell.

ORC's `timestamp` is a wall time. A writer whose own values are instants, as Spark's are, stores
what the clocks of its JVM's zone showed, and notes that zone in the stripe's footer.
"""

from __future__ import annotations

import zlib
from typing import BinaryIO

import pyarrow as pa
import pyarrow.orc

from readers.examples.record import THIRD, VARINT, walk

_OFFSET, _INDEX_LENGTH, _DATA_LENGTH, _FOOTER_LENGTH = (n << 3 | VARINT for n in (1, 2, 3, 4))


def stripe_zones(source: pa.NativeFile | BinaryIO, orc: pyarrow.orc.ORCFile) -> list[str | None]:
    """Return each stripe's zone: "" if it states none, and None if its codec can't be read."""
    try:
        codec = orc.compression
    except (pa.ArrowException, OSError):  # It is LZO, which only the ORC reader itself decodes.
        return [None] * orc.nstripes

    def third_fields(start: int, size: int) -> list[bytes]:
        source.seek(start)
        message = _decompress(source.read(size), codec)
        return [message[a:b] for tag, a, b in walk(message, 0, len(message)) if tag == THIRD]

    zones: list[str | None] = []
    end = orc.file_length - 1 - orc.file_postscript_length
    for stripe in third_fields(end - orc.file_footer_length, orc.file_footer_length):
        sizes = {tag: _varint(stripe[a:b]) for tag, a, b in walk(stripe, 0, len(stripe))}
        start = sum(sizes.get(tag, 0) for tag in (_OFFSET, _INDEX_LENGTH, _DATA_LENGTH))
        zones.append(b"".join(third_fields(start, sizes[_FOOTER_LENGTH])).decode(errors="replace"))
    return zones


def _varint(data: bytes) -> int:
    """Decode the varint at the start of `data`."""
    size = next((at + 1 for at, byte in enumerate(data) if byte < 0x80), 0)
    return sum((byte & 0x7F) << 7 * at for at, byte in enumerate(data[:size]))


def _decompress(data: bytes, codec: str) -> bytes:
    """Join a stream's chunks. Three bytes give each one's size, and whether it is stored plain."""
    if codec == "UNCOMPRESSED":
        return data
    chunks, at = [], 0
    while at < len(data):
        size, is_plain = divmod(int.from_bytes(data[at : at + 3], "little"), 2)
        chunk, at = data[at + 3 : at + 3 + size], at + 3 + size
        if is_plain:
            chunks.append(chunk)
        elif codec == "ZLIB":
            chunks.append(zlib.decompress(chunk, -zlib.MAX_WBITS))
        elif codec == "ZSTD":
            chunks.append(pa.CompressedInputStream(pa.BufferReader(chunk), "zstd").read())
        elif codec == "SNAPPY":
            chunks.append(pa.decompress(chunk, _varint(chunk[:5]), "snappy", asbytes=True))
        else:
            chunks.append(pa.decompress(chunk, _lz4_size(chunk), "lz4_raw", asbytes=True))
    return b"".join(chunks)


def _lz4_size(block: bytes) -> int:
    """Add up the lengths of an LZ4 block's literals and matches, since pyarrow needs its size."""
    at = total = 0

    def length(nibble: int) -> int:
        nonlocal at
        more = nibble == 15
        while more:
            nibble, more, at = nibble + block[at], block[at] == 255, at + 1
        return nibble

    while at < len(block):
        token, at = block[at], at + 1
        literals = length(token >> 4)
        total, at = total + literals, at + literals + 2
        if at <= len(block):
            total += length(token & 15) + 4
    return total
