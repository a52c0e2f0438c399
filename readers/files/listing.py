"""The list of the files in one source, kept compact: an archive may hold many millions."""

from __future__ import annotations

import re
from array import array
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

_DOT_FILE = re.compile(rb"(?:^|/)\.(?!\.?/)")


class Member(NamedTuple):
    """A file called `name`, whose `size` bytes are found by `offset` in the file `path`."""

    name: str
    path: str
    offset: int
    size: int


def is_dot_file(name: bytes) -> bool:
    """Whether a file, or a folder above it, is hidden: macOS's `._x`, `.git/config`."""
    return _DOT_FILE.search(name) is not None


def decode_name(name: bytes | bytearray) -> str:
    return name.decode("utf-8", "surrogateescape")


def encode_name(name: str) -> bytes:
    return name.encode("utf-8", "surrogateescape")


class ListingFullError(Exception):
    """Ends a scan whose listing has as many members as were wanted."""


class Listing:
    """Members in their source's order, and how many other things were skipped, by reason.

    One thread may read it while another adds to it.
    """

    def __init__(self, path: str, limit: int | None = None) -> None:
        self.path = path
        self.limit = limit
        self.skipped: Counter[str] = Counter()
        self._names = bytearray()
        self._name_ends = array("q")
        self._offsets = array("q")
        self._sizes = array("q")

    def __len__(self) -> int:
        return len(self._sizes)

    def add(self, name: bytes, offset: int, size: int) -> None:
        if self.limit is not None and len(self._sizes) >= self.limit:
            raise ListingFullError
        self._names += name
        self._name_ends.append(len(self._names))
        self._offsets.append(offset)
        self._sizes.append(size)

    def members(self, start: int = 0, end: int | None = None) -> Iterator[Member]:
        at = self._name_ends[start - 1] if start else 0
        for i in range(start, len(self) if end is None else end):
            name = decode_name(self._names[at : (at := self._name_ends[i])])
            yield Member(name, self.path, self._offsets[i], self._sizes[i])
