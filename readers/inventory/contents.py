"""A digest of a table's file, by which an append knows it under any name or compression."""

from __future__ import annotations

import io
from typing import BinaryIO, NamedTuple

import xxhash

# Only an earlier file that shares so many first bytes, or has fewer, can begin a new file.
HEAD_BYTES = 4096


class FileContent(NamedTuple):
    """The bytes of a table's file, once they are inflated.

    Attributes:
        digest: A digest of the bytes and of the `key=value` folders above the file.
        head: The same for the first bytes. It is empty for a very short file.
    """

    size: int
    digest: str
    head: str


class HashingStream(io.BufferedIOBase):
    """Hashes the inflated `stream` of the file `path` while it is read from its start.

    Attributes:
        is_at_end: Whether a read has found that nothing is left.
    """

    def __init__(self, stream: BinaryIO, path: str) -> None:
        # Two partitions may have equal files, and still hold different rows.
        partition = [folder for folder in path.split("/")[:-1] if "=" in folder]
        self._stream, self._hasher = stream, xxhash.xxh3_128(ascii(partition).encode())
        self._size, self._head, self.is_at_end = 0, "", False

    def read(self, size: int | None = -1) -> bytes:
        data = self._stream.read(-1 if size is None else size)
        rest = memoryview(data)
        if 0 < (lacking := HEAD_BYTES - self._size) <= len(data):
            self._hasher.update(rest[:lacking])
            self._head, rest = self._hasher.hexdigest(), rest[lacking:]
        self._hasher.update(rest)
        self._size += len(data)
        self.is_at_end |= size != 0 and not data
        return data

    def content(self) -> FileContent:
        """Describe the bytes that have been read so far."""
        return FileContent(self._size, self._hasher.hexdigest(), self._head)
