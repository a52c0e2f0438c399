"""Zip archives, through `zipfile`. Each member's size and CRC-32 are checked as it is read."""

from __future__ import annotations

import copy
import functools
import io
import os
import stat
import struct
import zipfile
import zlib
from typing import IO, Any, BinaryIO

from readers.errors import DataprepError, UnreadableFileError, corrupt
from readers.inventory.listing import Admit, Listing, Member, Packing, Place, encode_name
from readers.io import storage
from readers.io.compressed import check_inflation, new_inflater
from readers.io.stamps import exact_info

_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, struct.error)
_ZIP_ZSTD = 93
# `zipfile` inflates all that it reads of these at once, which for a bomb is gigabytes.
_INFLATED_HERE = {zipfile.ZIP_BZIP2: "bz2", zipfile.ZIP_LZMA: "xz", _ZIP_ZSTD: "zstd"}
_STEP_BYTES = 1 << 20


def _open(path: str, name: str, encoding: str | None) -> zipfile.ZipFile:
    file = storage.open_read(path)
    try:
        return zipfile.ZipFile(file, metadata_encoding=encoding)
    except UnicodeDecodeError as error:
        file.close()
        raise DataprepError(
            f"{name}: the file name {bytes(error.object)!r} isn't {error.encoding}. Give the "
            "encoding of the computer that made the zip with the reader option name_encoding=gbk, "
            "name_encoding=shift_jis, name_encoding=cp437 or the like."
        ) from None
    except _DAMAGE as error:
        problem = f"the zip's directory is cut or damaged ({error})"
        with file:
            raise corrupt(name, file.seek(0, os.SEEK_END), problem, is_cut=True) from None


def list_zip(path: str, source: str, listing: Listing, admit: Admit, encoding: str) -> None:
    """Fill an empty listing from the zip at `path`, which errors call `source`.

    `encoding` applies to the names that the zip doesn't mark as UTF-8.
    """
    listing.enter(Place(path, Packing.ZIPPED))
    entries = _read_directory(file := exact_info(path), source, encoding)
    check_inflation(source, file.size, sum(entry.file_size for entry in entries))
    for number, entry in enumerate(entries):
        if entry.flag_bits & 1:
            raise DataprepError(f"{source}: {entry.filename} is encrypted. Unpack the zip first.")
        # Some Windows programs write backslashes between folders.
        name = encode_name(entry.filename.replace("\\", "/"))
        if stat.S_ISLNK(entry.external_attr >> 16):
            listing.skipped["symbolic links"] += 1
        elif not name.endswith(b"/") and admit(listing, name):
            listing.add(name, number, entry.file_size)


# Telling what a zip holds, and listing it, come one after the other.
@functools.lru_cache(maxsize=1)
def _read_directory(file: storage.FileInfo, name: str, encoding: str) -> list[zipfile.ZipInfo]:
    archive = _open(file.path, name, encoding)
    assert archive.fp
    archive.fp.close()
    return archive.infolist()


# Opening parses the whole directory, so it's done once per process: a fork must not share a file.
@functools.lru_cache(maxsize=4)
def _open_in_process(file: storage.FileInfo, process: int) -> zipfile.ZipFile:
    return _open(file.path, file.path, None)  # Members are found by number, not by name.


def open_zipped(member: Member, archive: storage.FileInfo) -> BinaryIO:
    """Open a zip's member as a file. Seeking backward inflates it again from its start."""
    return io.BufferedReader(_ZipMemberFile(member, _open_in_process(archive, os.getpid())))


def read_zipped(member: Member, archive: storage.FileInfo) -> bytes:
    """Return all the bytes of a zip's member."""
    with _ZipMemberFile(member, _open_in_process(archive, os.getpid())) as file:
        return b"".join(iter(lambda: file.next_bytes(member.size + 1), b""))


class _ZipMemberFile(io.RawIOBase):
    """A zip's member as a raw file, whose errors name the member and the zip."""

    def __init__(self, member: Member, archive: zipfile.ZipFile) -> None:
        self._member, self._archive = member, archive
        self._entry = archive.infolist()[member.offset]
        self._stream: IO[bytes] | _BoundedInflater | None = None
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        offset += (0, self._position, self._member.size)[whence]
        if offset < self._position:
            self._stream, self._position = None, 0
        while self._position < offset and self.next_bytes(offset - self._position):
            pass
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self.next_bytes(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def next_bytes(self, most: int) -> bytes:
        """Read up to `most` bytes. Return none at the member's end."""
        entry = self._entry
        try:
            if self._stream is None:
                own = entry.compress_type in _INFLATED_HERE
                self._stream = (
                    _BoundedInflater(self._archive, entry) if own else self._archive.open(entry)
                )
            data = self._stream.read(min(most, 16 * _STEP_BYTES))
            self._position += len(data)
            if self._position > entry.file_size or (not data and self._position < entry.file_size):
                raise ValueError(f"it doesn't hold the {entry.file_size:,} bytes that it claims")
        except NotImplementedError:
            raise UnreadableFileError(
                f"{self._member.path}: {self._member.name} is compressed by method "
                f"{entry.compress_type}, which Python can't read. Unpack the zip first."
            ) from None
        except _DAMAGE as error:
            problem = f"{self._member.name} can't be read ({error})"
            raise UnreadableFileError(
                *corrupt(self._member.path, entry.header_offset, problem).args
            ) from None
        return data


class _BoundedInflater:
    """Inflates a bzip2, LZMA or zstd member, never producing more than a read asks for."""

    def __init__(self, archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> None:
        # Told that the member isn't compressed and has no CRC, `zipfile` gives its stored bytes.
        as_stored = copy.copy(entry)
        as_stored.compress_type, as_stored.file_size = zipfile.ZIP_STORED, entry.compress_size
        del as_stored.CRC
        self._stored = archive.open(as_stored)
        self._inflater, self._damage = new_inflater(_INFLATED_HERE[entry.compress_type])
        self._crc, self._right_crc = 0, entry.CRC
        self._header = b""
        if entry.compress_type == zipfile.ZIP_LZMA:
            # The header of an .lzma file: the same five bytes of settings, and then the size,
            # which is left unknown if the member's flags say that it has an end marker.
            size = -1 if entry.flag_bits & 2 else entry.file_size
            self._header = self._stored.read(9)[4:] + struct.pack("<q", size)

    def read(self, size: int) -> bytes:
        while not self._inflater.eof:
            stored, self._header = self._header, b""
            if not stored and self._inflater.needs_input:
                stored = self._stored.read(_STEP_BYTES)
                if not stored:
                    raise EOFError("it is cut")
            try:
                data = self._inflater.decompress(stored, size)
            except self._damage as error:
                raise ValueError(error) from None
            if data:
                self._crc = zlib.crc32(data, self._crc)
                return data
        if self._crc != self._right_crc:
            raise ValueError("its CRC-32 is wrong")
        return b""
