"""Opens a table's file in the same way whether it lies in a folder, in a tar or in a zip."""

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
from readers.io.stamps import exact_info

# Copies are named in pickled readers, so they last as long as the process that made them.
_scratch = Scratch()


class Archive(NamedTuple):
    """An archive and the options it was listed with, so that any process can list it again."""

    file: storage.FileInfo
    kind: str
    selection: FileSelection


class StoredFile(NamedTuple):
    """A file that can be opened wherever it lies. Its first three fields are a `FileInfo`'s.

    For a file inside an archive, `path` is the archive's path followed by the member's name.
    """

    path: str
    size: int
    stamp: str
    member: Member | None = None
    archive: Archive | None = None

    @classmethod
    def of(cls, path: str, member: Member, archive: Archive | None = None) -> StoredFile:
        """Describe a member of a listing as a stored file called `path`."""
        return cls(path, member.size, archive.file.stamp if archive else "", member, archive)

    @property
    def is_stream(self) -> bool:
        """Whether seeking in the file means inflating it from the start, as in a zip."""
        return self.member is not None and self.member.packing == Packing.ZIPPED

    def open(self, *, buffered: bool = True, seeks: bool = True) -> BinaryIO:
        """Open the stored bytes. With `seeks`, a zip's member is first copied to a local file."""
        if (member := self.member) is None:
            return storage.open_read(self.path, buffered=buffered)
        archive = self.archive
        if archive and member.path != archive.file.path and not os.path.exists(member.path):
            # The inflated copy is on another machine, or went with the process that made it.
            member = next(m for m in list_archive(archive).members() if m.name == member.name)
        if seeks and self.is_stream:
            return storage.open_read(_seekable_copy(member, exact_info(member.path)))
        return open_member(member, buffered=buffered)

    def open_inflated(self) -> BinaryIO:
        """Open the file for reading from its start, decompressed if it is compressed."""
        return inflate(self.open(seeks=False), self.path)

    def check_unchanged(self) -> None:
        """Raise `DataprepError` if the file or its archive has changed since it was listed."""
        if self.member and not self.archive:
            return
        file = self.archive.file if self.archive else storage.FileInfo(*self[:3])
        if not storage.is_file(file.path) or storage.info(file.path) != file:
            raise DataprepError(
                f"{file.path} was changed or removed during the job. "
                "Run the job again once the file is finished."
            )


def list_archive(archive: Archive) -> Listing:
    """List an archive's selected files, once in each process for as long as it is unchanged."""
    return _list_archive(archive._replace(file=exact_info(archive.file.path)))


@functools.cache
def _list_archive(archive: Archive) -> Listing:
    listing = Listing(archive.file.path)
    SourceScanner(listing, archive.selection, _scratch).add_archive(archive.file.path, archive.kind)
    return listing


@functools.cache
def _seekable_copy(member: Member, archive: storage.FileInfo) -> str:
    """Return the path of this process's copy of a member. A changed `archive` makes a new copy."""
    return copy_member(member, _scratch()).path
