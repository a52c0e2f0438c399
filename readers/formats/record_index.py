"""The index of a shard written with `--random-access`: where each record lies, and its checksum.

The file has a header, 16 bytes for each record, and then the usual block index. A lookup reads one
entry, so the file is never loaded whole.

An entry's checksum is the record's CRC-32, XORed with the sum of the shard's CRC-32 and the
record's number. So an entry that is zeroed, moved or taken from another shard fails the check.
"""

from __future__ import annotations

import struct
from typing import TYPE_CHECKING, NamedTuple

from zlib_ng import zlib_ng

from readers.errors import check_version
from readers.io import storage

if TYPE_CHECKING:
    import numpy as np

VERSION = 1
HEADER = struct.Struct("<12sI")
ENTRY = struct.Struct("<QII")  # A record's offset in the shard, its size and its checksum.

_MAGIC = b"record index"


def entries(offset: int, block: bytes, starts: np.ndarray, ends: np.ndarray) -> bytes:
    """Pack an entry with a plain CRC-32 for each record of the block that lies at `offset`."""
    view = memoryview(block)
    return b"".join(
        ENTRY.pack(offset + start, end - start, zlib_ng.crc32(view[start:end]))
        for start, end in zip(starts.tolist(), ends.tolist(), strict=True)
    )


def pack(plain_entries: bytes | bytearray, shard_crc: int, block_index: bytes) -> bytes:
    """Build a shard's index file from its records' `entries` and its packed block index."""
    import numpy as np

    words = np.frombuffer(plain_entries, "<u4").reshape(-1, 4).copy()
    words[:, 3] ^= (np.arange(len(words)) + shard_crc).astype("<u4")
    return b"".join([HEADER.pack(_MAGIC, VERSION), words.tobytes(), block_index])


class RecordIndex(NamedTuple):
    """The path of a shard's record index, with the shard's record count and CRC-32."""

    path: str
    records: int
    shard_crc: int

    def block_index(self) -> bytes:
        """Read the packed block index. Raise `ValueError` if the file is not a record index."""
        with storage.open_read(self.path, buffered=False) as file:
            magic, version = HEADER.unpack(file.read(HEADER.size).ljust(HEADER.size))
            if magic != _MAGIC:
                raise ValueError(f"{self.path} is not a record index")
            check_version(self.path, version, VERSION)
            return storage.read_at(file, HEADER.size + ENTRY.size * self.records, -1)
