"""A table's file, which may lie inside a tar or a zip, and is opened the same way if it does."""

from __future__ import annotations

import functools
import os
from typing import BinaryIO, NamedTuple

from readers.errors import DataprepError
from readers.inventory.listing import Listing, Member, Packing
from readers.inventory.loader import copy_member, open_member
from readers.inventory.scanning import FileSelection, SourceScanner
from readers.io import storage
from readers.io.compressed import inflate
from readers.io.scratch import Scratch

# Copies are named in pickled readers, so they last as long as the process that made them.
_scratch = Scratch()


class Archive(NamedTuple):
    """An archive, with all that it takes to list it again."""

    file: storage.FileInfo
    kind: str
    selection: FileSelection


class StoredFile(NamedTuple):
    """A `FileInfo` that can open itself. In an archive, its path is the archive's and its name."""

    path: str
    size: int
    stamp: str
    member: Member | None = None
    archive: Archive | None = None

    @classmethod
    def of(cls, path: str, member: Member, archive: Archive | None = None) -> StoredFile:
        return cls(path, member.size, archive.file.stamp if archive else "", member, archive)

    @property
    def is_stream(self) -> bool:
        """Whether seeking in it means reading it from the start."""
        return self.member is not None and self.member.packing == Packing.ZIPPED

    def open(self, *, buffered: bool = True, seeks: bool = True) -> BinaryIO:
        """Its stored bytes. Without `seeks`, a zip's member isn't copied to a file first."""
        if (member := self.member) is None:
            return storage.open_read(self.path, buffered=buffered)
        archive = self.archive
        if archive and member.path != archive.file.path and not os.path.exists(member.path):
            # The inflated copy is on another machine, or went with the process that made it.
            member = next(m for m in list_archive(archive).members() if m.name == member.name)
        if seeks and self.is_stream:
            return storage.open_read(_seekable_copy(member, self.stamp))
        return open_member(member, buffered=buffered)

    def open_inflated(self) -> BinaryIO:
        return inflate(self.open(seeks=False), self.path)

    def check_unchanged(self) -> None:
        if self.member and not self.archive:
            return
        file = self.archive.file if self.archive else storage.FileInfo(*self[:3])
        if not storage.is_file(file.path) or storage.info(file.path) != file:
            raise DataprepError(
                f"{file.path} was changed or removed during the job. "
                "Run the job again once the file is finished."
            )


@functools.cache
def list_archive(archive: Archive) -> Listing:
    listing = Listing(archive.file.path)
    SourceScanner(listing, archive.selection, _scratch).add_archive(archive.file.path, archive.kind)
    return listing


@functools.cache
def _seekable_copy(member: Member, stamp: str) -> str:
    """Return the path of this process's copy of a member. A new `stamp` makes a new copy."""
    return copy_member(member, _scratch()).path
