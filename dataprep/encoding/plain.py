"""Encodes small rows of bytes, text and integers by column, with the row encoder's very bytes."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Collection, Iterable
from typing import Any

from readers.examples.framing import entry_start, varint

_KINDS = {bytes: "bytes", str: "bytes", int: "int64"}
_MAX_INT64 = (1 << 63) - 1
# Larger rows gain nothing, and would take memory while they wait.
_MOST_BYTES = 2048


class PlainLayout:
    """The names and types of a row. `take` checks a row at once, so `encode` can't fail later."""

    def __init__(self, row: dict[str, Any]) -> None:
        self._names, self._types = list(row), list(map(type, row.values()))
        self._texts = [at for at, of in enumerate(self._types) if of is str]
        self._integers = [at for at, of in enumerate(self._types) if of is int]

    @classmethod
    def of(cls, row: dict[str, Any], exact: Collection[str]) -> PlainLayout | None:
        """Return the layout of a row that the row encoder has taken, if all of it is plain."""
        is_plain = all(type(value) in _KINDS and name not in exact for name, value in row.items())
        return cls(row) if row and is_plain else None

    def take(self, row: dict[str, Any]) -> list[bytes] | None:
        """Return the payloads of a small row with this layout, or None for any other row."""
        values = [*row.values()]
        if [*map(type, values)] != self._types or [*row] != self._names:
            return None
        for at in self._integers:
            if not 0 <= (number := values[at]) <= _MAX_INT64:
                return None
            values[at] = varint(number)
        try:
            for at in self._texts:
                values[at] = values[at].encode()
        except UnicodeEncodeError:
            return None
        return values if sum(map(len, values)) <= _MOST_BYTES else None

    def encode(self, rows: list[list[bytes]]) -> list[bytes]:
        """Return the serialized Example of each result of `take`."""
        pieces: list[Iterable[bytes]] = []
        for name, of, payloads in zip(
            self._names, self._types, zip(*rows, strict=True), strict=True
        ):
            names, kinds, packed = map(itertools.repeat, (name, _KINDS[of], True))
            pieces += map(entry_start, names, kinds, map(len, payloads), packed), payloads
        maps = list(map(b"".join, zip(*pieces, strict=True)))
        return list(map(operator.add, map(_example_start, map(len, maps)), maps))


@functools.lru_cache(maxsize=4096)
def _example_start(size: int) -> bytes:
    return b"\x0a" + varint(size)
