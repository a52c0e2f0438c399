"""The list of the files in one source, kept compact: an archive may hold many millions."""

from __future__ import annotations

import json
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


class Listing:
    """Members in their source's order, and how many other things were skipped, by reason."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.skipped: Counter[str] = Counter()
        self.offsets = array("q")
        self.sizes = array("q")
        self._name_ends = array("q")
        self._names = bytearray()

    def __len__(self) -> int:
        return len(self.sizes)

    def add(self, name: bytes, offset: int, size: int) -> None:
        self._names += name
        self._name_ends.append(len(self._names))
        self.offsets.append(offset)
        self.sizes.append(size)

    def extend(self, other: Listing) -> None:
        for member in other.members(0, len(other)):
            self.add(encode_name(member.name), member.offset, member.size)

    def members(self, start: int, end: int) -> Iterator[Member]:
        at = self._name_ends[start - 1] if start else 0
        for i in range(start, end):
            name = decode_name(self._names[at : (at := self._name_ends[i])])
            yield Member(name, self.path, self.offsets[i], self.sizes[i])

    def to_bytes(self) -> bytes:
        head = json.dumps([self.path, len(self), self.skipped]).encode()
        return b"".join([head, b"\n", self.offsets, self.sizes, self._name_ends, self._names])

    @classmethod
    def from_bytes(cls, data: bytes) -> Listing:
        head, _, body = data.partition(b"\n")
        path, count, skipped = json.loads(head)
        listing = cls(path)
        listing.skipped.update(skipped)
        for i, column in enumerate((listing.offsets, listing.sizes, listing._name_ends)):
            column.frombytes(body[8 * count * i : 8 * count * (i + 1)])
        listing._names += body[24 * count :]
        return listing
