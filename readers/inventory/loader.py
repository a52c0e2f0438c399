"""Reads a member's bytes, whether they lie in a tar, in a zip or in a file of their own."""

from __future__ import annotations

import functools
import shutil
from typing import Any, BinaryIO

from readers.errors import UnreadableFileError, corrupt
from readers.inventory.archives.zip import open_zipped, read_zipped
from readers.inventory.listing import Member, Packing
from readers.inventory.samples import Sample
from readers.io import storage
from readers.io.limits import MAX_RECORD_BYTES
from readers.io.stamps import exact_info
from readers.io.window import open_window

_READ_AHEAD_BYTES = 128 << 10  # Small files share a system call.


def open_member(member: Member, *, buffered: bool = True) -> BinaryIO:
    """Open a member of any size as a file."""
    if member.packing == Packing.ZIPPED:
        return open_zipped(member, exact_info(member.path))
    if member.packing == Packing.LOOSE:
        return storage.open_read(storage.join(member.path, member.name), buffered=buffered)
    file = storage.open_read(member.path, buffered=buffered)
    return open_window(file, member.offset, member.size)


class Loader:
    """Loads members into memory, keeping an archive open from one of its members to the next."""

    def __init__(self) -> None:
        self._path = ""
        self._file: BinaryIO | None = None
        self._ahead, self._ahead_offset = b"", 0
        self._info = functools.cache(exact_info)

    @staticmethod
    def stamp(member: Member) -> int:
        """Return a number that changes with a member's file in a folder, or else 0."""
        return member.offset if member.packing == Packing.LOOSE else member.archive_stamp

    def load(self, member: Member) -> bytes:
        """Return a member's bytes. Refuse one that is too large, or changed since it was listed."""
        if member.size > MAX_RECORD_BYTES:
            raise UnreadableFileError(
                f"{member.name} has {member.size:,} bytes, over the limit of "
                f"{MAX_RECORD_BYTES:,} for one input. Cut it into several files."
            )
        if not member.packing:
            data = self._read_range(member.path, member.offset, member.size)
        elif member.packing == Packing.ZIPPED:
            data = read_zipped(member, self._info(member.path))
        else:
            data = _read_loose(member)
        if len(data) != member.size:
            offset = 0 if member.packing else member.offset
            raise corrupt(member.path, offset, f"{member.name} changed since it was listed")
        return data

    def load_sample(self, sample: Sample) -> dict[str, Any]:
        """Return a sample as a row: `__key__`, and each file's bytes under its extension."""
        return {"__key__": sample.name} | {ext: self.load(m) for ext, m in sample.members.items()}

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def _read_range(self, path: str, offset: int, size: int) -> bytes:
        if self._file is None or path != self._path:
            self.close()
            self._path, self._file, self._ahead = path, storage.open_read(path), b""
        if size > _READ_AHEAD_BYTES // 8:
            return storage.read_at(self._file, offset, size)
        at = offset - self._ahead_offset
        if not 0 <= at <= len(self._ahead) - size:
            self._ahead = storage.read_at(self._file, offset, _READ_AHEAD_BYTES)
            self._ahead_offset, at = offset, 0
        return self._ahead[at : at + size]


def _read_loose(member: Member) -> bytes:
    path = storage.join(member.path, member.name)
    try:
        return storage.read_bytes(path)
    except (FileNotFoundError, PermissionError) as error:
        # With the whole folder gone, as with a lost mount, the file is not at fault.
        if not storage.is_folder(member.path):
            raise
        raise UnreadableFileError(f"{path} can't be read: {error.strerror}.") from None


def copy_member(member: Member, path: str) -> Member:
    """Copy a member's bytes to a new file at `path`, and return the member as it lies there."""
    with open_member(member) as file, storage.open_write(path) as copy:
        shutil.copyfileobj(file, copy, 1 << 20)
    return Member(member.name, path, 0, member.size)
