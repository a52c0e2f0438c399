"""Zip archives, through `zipfile`, which checks each member's CRC-32."""

from __future__ import annotations

import functools
import lzma
import os
import stat
import zipfile
import zlib
from collections.abc import Callable

from readers.errors import DataprepError, UnreadableFileError, corrupt
from readers.files.base import FileReader, Loader
from readers.files.listing import Listing, Member, encode_name
from readers.io import storage
from readers.io.compressed import check_inflation

_DAMAGE = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, ValueError, RuntimeError)


# Opening parses the whole directory, so it's done once per process: a fork must not share a file.
@functools.lru_cache(maxsize=4)
def _archive(file: storage.FileInfo, process: int) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(storage.open_read(file.path))
    except _DAMAGE as error:
        raise corrupt(
            file.path, file.size, f"the zip's directory is cut or damaged ({error})"
        ) from None


class _ZipLoader(Loader):
    """A member's `offset` is its number in the zip's directory."""

    def __init__(self) -> None:
        super().__init__()
        self._info = functools.cache(storage.info)

    def _read(self, member: Member) -> bytes:
        archive = _archive(self._info(member.path), os.getpid())
        entry = archive.infolist()[member.offset]
        try:
            with archive.open(entry) as file:
                return file.read(member.size + 1)
        except _DAMAGE as error:
            problem = f"{member.name} can't be read ({error})"
            raise UnreadableFileError(
                *corrupt(member.path, entry.header_offset, problem).args
            ) from None


class ZipReader(FileReader):
    """The files in zips."""

    loader = _ZipLoader

    def scan(self, source: str, listing: Listing, spool: Callable[[], str]) -> None:
        file = storage.info(source)
        entries = _archive(file, os.getpid()).infolist()
        check_inflation(source, file.size, sum(entry.file_size for entry in entries))
        for number, entry in enumerate(entries):
            if entry.flag_bits & 1:
                raise DataprepError(
                    f"{source}: {entry.filename} is encrypted. Unpack the zip first."
                )
            name = encode_name(entry.filename)
            if stat.S_ISLNK(entry.external_attr >> 16):
                listing.skipped["symbolic links"] += 1
            elif not entry.is_dir() and self._admit(listing, name):
                listing.add(name, number, entry.file_size)
