"""A range of a file as a file of its own, such as a member of a tar."""

from __future__ import annotations

import io
import os
from typing import Any, BinaryIO

from readers.io import storage


def open_window(file: BinaryIO, offset: int, size: int) -> BinaryIO:
    """`size` bytes of `file` from `offset` on. Closing the result closes `file`."""
    return io.BufferedReader(_Window(file, offset, size))


class _Window(io.RawIOBase):
    def __init__(self, file: BinaryIO, offset: int, size: int) -> None:
        self._file, self._offset, self._size, self._position = file, offset, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, self._size)[whence], 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        wanted = max(min(len(buffer), self._size - self._position), 0)
        data = storage.read_at(self._file, self._offset + self._position, wanted)
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def close(self) -> None:
        self._file.close()
        super().close()
