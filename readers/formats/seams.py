"""Reads a block of large records in two steps, so that their payloads are copied only once.

A *seam* is the bytes around the place where two records meet. The seams hold the framing and the
small features, and so tell where each record's one large value, its *payload*, lies. The kernel
then copies each payload straight into a `bytes`. The block's checksum covers both parts.
"""

from __future__ import annotations

import os
from array import array
from collections.abc import Iterable

from zlib_ng.zlib_ng import crc32

from readers.formats import recordio
from readers.formats.blocks import Block, Frames

# The bytes of a seam on each side.
_SEAM_BYTES = 1024


def read_seams(descriptor: int, block: Block, room: memoryview) -> Frames | None:
    """Read a RecordIO chunk's seams to their places in `room`. Nothing is checked yet.

    Returns None if the chunk is compressed or its lengths don't add up. Also if a seam is not in
    the page cache, since a disk gives the whole block faster than several pieces of it.
    """
    if not _read_cached(descriptor, room[:_SEAM_BYTES], block.offset):
        return None
    if (at := recordio.first_frame(room, block)) is None:
        return None
    bounds, length = array("q", [at]), recordio.LENGTH
    for _ in range(block.records):
        if at + length.size > block.size:
            return None
        bounds.append(at := at + length.size + length.unpack_from(room, at)[0])
        start = max(at - _SEAM_BYTES, 0)
        if not _read_cached(descriptor, room[start : at + _SEAM_BYTES], block.offset + start):
            return None
    return Frames(room, bounds, length.size, 0) if at == block.size else None


def is_cached(descriptor: int, block: Block) -> bool:
    """Return True if the middle of a block is in the page cache."""
    return _read_cached(descriptor, memoryview(bytearray(1)), block.offset + block.size // 2)


def _read_cached(descriptor: int, room: memoryview, offset: int) -> bool:
    try:
        return os.preadv(descriptor, [room], offset, os.RWF_NOWAIT) == len(room)
    except BlockingIOError:
        return False


def read_payloads(
    descriptor: int, block: Block, room: memoryview, ranges: Iterable[tuple[int, int]]
) -> list[bytes] | None:
    """Read ascending ranges of a block whose seams are in `room`.

    Returns None unless they and the rest of `room` together pass the block's checksum. So a byte
    that neither step has read is never used.
    """
    payloads, crc, at = [], 0, 0
    for start, end in ranges:
        payloads.append(payload := os.pread(descriptor, end - start, block.offset + start))
        crc, at = crc32(payload, crc32(room[at:start], crc)), end
    return payloads if crc32(room[at:], crc) == block.crc else None
