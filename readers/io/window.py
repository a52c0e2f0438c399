"""A range of a file as a file of its own, such as a member of a tar."""

from __future__ import annotations

import io
from typing import BinaryIO

from readers.io import storage


def open_window(file: BinaryIO, offset: int, size: int) -> BinaryIO:
    """Open `size` bytes of `file` from `offset` on as a file. Closing it closes `file`."""
    return io.BufferedReader(_FileWindow(file, offset, size))


class _FileWindow(storage.RangeFile):
    def __init__(self, file: BinaryIO, offset: int, size: int) -> None:
        super().__init__(lambda at, count: storage.read_at(file, offset + at, count), size)
        self._file = file

    def close(self) -> None:
        self._file.close()
        super().close()
