"""Lists a tar. A compressed tar is inflated once to a file, so that members have offsets."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import BinaryIO

from readers.inventory.archives import tar_headers
from readers.inventory.archives.tar_links import resolve_links
from readers.inventory.listing import Admit, AdmitsAll, Listing, Place, encode_name
from readers.io import storage
from readers.io.compressed import compression_of, inflate

_SPOOL_STEP_BYTES = 1 << 20


def list_tar(
    file: BinaryIO,
    source: str,
    listing: Listing,
    admit: Admit,
    spool: Callable[[], str],
    admits_all: AdmitsAll,
) -> None:
    """Fill an empty listing from an open tar. Inflate a compressed one to the path `spool()`."""
    head = file.read(512)
    if tar_headers.is_header(head) or not compression_of(head):
        _list_entries(_SeekingFile(file).read_at, source, listing, admit, admits_all)
        return
    listing.enter(Place(path := spool()))
    with inflate(file, source) as inflated, storage.open_write(path) as copy:
        _list_entries(_CopyingStream(inflated, copy).read_at, source, listing, admit, admits_all)


def _list_entries(
    read_at: Callable[[int, int], bytes],
    source: str,
    listing: Listing,
    admit: Admit,
    admits_all: AdmitsAll,
) -> None:
    """Add a tar's files to the listing in order, giving each link the data of its target."""
    links: list[tar_headers.Entry] = []
    # What follows the first link waits until the end, when every target is known.
    waiting, unserved = Listing(source), Listing(source)

    def single_entries() -> Iterator[tar_headers.Entry]:
        """Add each run of files that needs no choice, and yield all the other entries."""
        for found in tar_headers.entries(read_at, source):
            if not isinstance(found, tar_headers.FileRun):
                yield found
            elif not links and listing.limit is None and admits_all(found.names):
                listing.extend(found.names, found.offsets, found.sizes)
            else:
                files = zip(found.names, found.offsets, found.sizes, strict=True)
                yield from ((tar_headers.FILE, name, b"", at, size) for name, at, size in files)

    for entry in single_entries():
        kind, name, _, offset, size = entry
        if kind == tar_headers.FILE:
            if not admit(listing, name):
                unserved.add(name, offset, size)
            elif links:
                waiting.add(name, offset, size)
            else:
                listing.add(name, offset, size)
        elif kind == tar_headers.SPECIAL:
            listing.skipped["devices and other special entries"] += 1
        elif kind != tar_headers.FOLDER:
            links.append(entry)
            if admit(listing, name):
                waiting.add(name, offset, -1)
    if links:
        files = (part.members() for part in (listing, waiting, unserved))
        targets = resolve_links(links, (m for m in itertools.chain(*files) if m.size >= 0), source)
        for member in waiting.members():
            if file := member if member.size >= 0 else targets.get(member.offset):
                listing.add(encode_name(member.name), file.offset, file.size)
            else:
                listing.skipped["links to folders or to nothing in the archive"] += 1


class _SeekingFile:
    """Reads forward through a file by offset. A seek back would cost a store a request."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._window, self._start = file, b"", 0

    def read_at(self, offset: int, size: int) -> bytes:
        if (at := offset - self._start) + size > len(self._window):
            known = self._window[at:]
            self._window = known + storage.read_at(
                self._file, offset + len(known), size - len(known)
            )
            self._start, at = offset, 0
        return self._window[at : at + size]


class _CopyingStream:
    """Reads forward through a stream by offset, and copies all that it reads to a file."""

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
