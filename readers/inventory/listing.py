"""The list of the files in one source, stored compactly because an archive may hold millions."""

from __future__ import annotations

import bisect
import enum
import functools
import itertools
import re
from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from readers.io import storage

_NAMES_AT_ONCE = 4096
_DOT_FILE = re.compile(rb"/\.(?!\.?/)")


class Packing(enum.IntEnum):
    """How a member's `path` and `offset` lead to its bytes."""

    RANGE = 0  # They lie at that offset of the file `path`.
    ZIPPED = 1  # `offset` is the member's number in the directory of the zip `path`.
    LOOSE = 2  # `path` is the folder that its name starts from, and `offset` the file's stamp.


class Member(NamedTuple):
    """One file of a source, and where its bytes lie.

    Attributes:
        name: The file's name within the source.
        path, offset: The place of its bytes, in the way that `packing` says.
        archive_stamp: The stamp of the archive that holds it, if that archive lies in a folder.
        split: Its split, under `--split folders`.
        rows: Its rows of `--annotations`.
        features: The features that those rows become when there is no hook.
    """

    name: str
    path: str
    offset: int
    size: int
    packing: Packing = Packing.RANGE
    archive_stamp: int = 0
    split: str | None = None
    rows: Sequence[dict[str, Any]] | None = None
    features: Mapping[str, Any] | None = None


# Takes all the fields, in half the time that the class does.
_member = functools.partial(tuple.__new__, Member)


class Members(list[Member]):
    """A list of members that pickles column by column, which is several times as fast."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _members_of, tuple(zip(*self, strict=True))


def _members_of(*columns: Sequence[Any]) -> Members:
    return Members(map(_member, zip(*columns, strict=True)))


class Place(NamedTuple):
    """The fields of `Member` that all the files of one archive or folder share."""

    path: str
    packing: Packing = Packing.RANGE
    archive_stamp: int = 0


def is_dot_file(name: bytes) -> bool:
    """Return True if a file or a folder above it starts with a dot, as in `.git/config`."""
    return _DOT_FILE.search(b"/" + name) is not None


def decode_name(name: bytes | bytearray) -> str:
    """Decode a file name. Bytes that aren't UTF-8 survive, and `encode_name` restores them."""
    return name.decode("utf-8", "surrogateescape")


def encode_name(name: str) -> bytes:
    return name.encode("utf-8", "surrogateescape")


class ListingFullError(Exception):
    """Raised by `Listing.add` to end a scan once the listing has reached its limit."""


class Listing:
    """The members of one source in order, with counts of the skipped files by reason.

    One thread may read a listing while another adds to it. `limit` is the most members to take.
    """

    def __init__(self, path: str, limit: int | None = None) -> None:
        self.limit = limit
        self.skipped: Counter[str] = Counter()
        self.places = [Place(path)]
        self._place_starts = [0]
        self._names = bytearray()
        self._name_ends = array("q")
        self._offsets = array("q")
        self._sizes = array("q")
        # For each removed member, how many members that stay come before it.
        self._removed: list[int] = []

    def __len__(self) -> int:
        return len(self._sizes) - len(self._removed)

    def enter(self, place: Place) -> None:
        """Set the place of the members that are added from now on."""
        if self._place_starts[-1] == len(self._sizes):
            self.places[-1] = place
        elif place != self.places[-1]:
            self.places.append(place)
            self._place_starts.append(len(self._sizes))

    def add(self, name: bytes, offset: int, size: int) -> None:
        if self.limit is not None and len(self._sizes) >= self.limit:
            raise ListingFullError
        self._names += name
        self._name_ends.append(len(self._names))
        self._offsets.append(offset)
        self._sizes.append(size)

    def extend(self, names: list[bytes], offsets: list[int], sizes: list[int]) -> None:
        """Add many members to a listing that has no limit."""
        ends = itertools.accumulate(map(len, names), initial=len(self._names))
        self._names += b"".join(names)
        self._name_ends.fromlist(list(ends)[1:])
        self._offsets.fromlist(offsets)
        self._sizes.fromlist(sizes)

    def remove(self, reasons: Mapping[int, str]) -> None:
        """Drop members by number, counting each under its reason. Call it once, after the scan."""
        assert not self._removed
        self._removed = [number - earlier for earlier, number in enumerate(sorted(reasons))]
        self.skipped.update(reasons.values())

    def names(self) -> Iterator[str]:
        """Yield the members' names, in a fraction of the time that `members` takes."""
        if self._removed:
            return (member.name for member in self.members())
        firsts = range(0, len(self), _NAMES_AT_ONCE)
        return itertools.chain.from_iterable(
            self._names_between(first, first + _NAMES_AT_ONCE) for first in firsts
        )

    def _names_between(self, first: int, stop: int) -> list[str]:
        ends = self._name_ends[first:stop]
        base = self._name_ends[first - 1] if first else 0
        data, at = self._names[base : ends[-1]], 0
        if not data.isascii():
            return [decode_name(data[at : (at := end - base)]) for end in ends]
        text = data.decode()
        return [text[at : (at := end - base)] for end in ends]

    def member(self, number: int) -> Member:
        return next(self.members(number, number + 1))

    def members(self, start: int = 0, end: int | None = None) -> Iterator[Member]:
        """Yield the members from number `start` up to `end`, not counting removed ones."""
        return itertools.chain.from_iterable(self._runs(start, len(self) if end is None else end))

    def _runs(self, start: int, end: int) -> Iterator[Iterator[Member]]:
        while start < end:
            removed = bisect.bisect(self._removed, start)
            first = start + removed
            number = bisect.bisect(self._place_starts, first) - 1
            # A run of members ends at the next removed one, or where the next place starts.
            next_place = [at - removed for at in self._place_starts[number + 1 : number + 2]]
            start = min(
                [end, start + _NAMES_AT_ONCE, *self._removed[removed : removed + 1], *next_place]
            )
            stop = start + removed
            path, packing, stamp, nothing = map(itertools.repeat, (*self.places[number], None))
            names = self._names_between(first, stop)
            columns = names, path, self._offsets[first:stop], self._sizes[first:stop], packing
            yield map(_member, zip(*columns, stamp, nothing, nothing, nothing, strict=False))


# Tells whether a file of that name belongs in the listing. If not, it counts it there as skipped.
Admit = Callable[[Listing, bytes], bool]
# Tells at one look that `Admit` would take all these names. False means to ask for each.
AdmitsAll = Callable[[list[bytes]], bool]


def path_of(source: str, member: Member) -> str:
    """Return a member's path for messages. In an archive, that is the archive's plus its name."""
    holder = member.path if member.packing == Packing.LOOSE else source
    return storage.join(holder, member.name.removeprefix("./"))
