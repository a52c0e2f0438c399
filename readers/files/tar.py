"""Tar archives: plain ones are read by offset; compressed ones are inflated once, to one file."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import BinaryIO

from readers.files import tar_headers
from readers.files.base import FileReader
from readers.files.listing import Listing, encode_name
from readers.files.tar_links import resolve_links
from readers.io import storage
from readers.io.compressed import compression_of, open_inflated

_SPOOL_STEP_BYTES = 1 << 20


class TarReader(FileReader):
    """The files in tars: plain, gzip, bzip2 or xz."""

    def scan(self, source: str, listing: Listing, spool: Callable[[], str]) -> None:
        with storage.open_read(source) as file:
            head = file.read(512)
            if tar_headers.is_header(head) or not compression_of(head):
                self._list(functools.partial(storage.read_at, file), source, listing)
                return
        listing.path = spool()
        with open_inflated(source) as inflated, storage.open_write(listing.path) as copy:
            self._list(_Copying(inflated, copy).read_at, source, listing)

    def _list(self, read_at: Callable[[int, int], bytes], source: str, listing: Listing) -> None:
        links: list[tar_headers.Entry] = []
        # What follows the first link waits until the end, when every target is known.
        waiting, unserved = Listing(listing.path), Listing(listing.path)
        for entry in tar_headers.entries(read_at, source):
            kind, name, _, offset, size = entry
            if kind == tar_headers.FILE:
                if not self._admit(listing, name):
                    unserved.add(name, offset, size)
                elif links:
                    waiting.add(name, offset, size)
                else:
                    listing.add(name, offset, size)
            elif kind == tar_headers.SPECIAL:
                listing.skipped["devices and other special entries"] += 1
            elif kind != tar_headers.FOLDER:
                links.append(entry)
                if self._admit(listing, name):
                    waiting.add(name, offset, -1)
        if links:
            files = (part.members() for part in (listing, waiting, unserved))
            targets = resolve_links(
                links, (m for m in itertools.chain(*files) if m.size >= 0), source
            )
            for member in waiting.members():
                if file := member if member.size >= 0 else targets.get(member.offset):
                    listing.add(encode_name(member.name), file.offset, file.size)
                else:
                    listing.skipped["links to folders or to nothing in the archive"] += 1


class _Copying:
    """Reads forward through a stream, and copies all that it passes to a file."""

    def __init__(self, stream: BinaryIO, copy: BinaryIO) -> None:
        self._stream, self._copy = stream, copy
        self._window, self._start = b"", 0

    def read_at(self, offset: int, size: int) -> bytes:
        while offset + size > self._start + len(self._window):
            if not (more := self._stream.read(_SPOOL_STEP_BYTES)):
                break
            self._copy.write(more)
            self._copy.flush()
            passed = min(offset - self._start, len(self._window))
            self._window, self._start = self._window[passed:] + more, self._start + passed
        return self._window[offset - self._start : offset - self._start + size]
