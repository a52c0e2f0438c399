"""The local disk and mounts, through the OS alone."""

from __future__ import annotations

import contextlib
import errno
import functools
import glob
import io
import os
import shutil
import stat
from collections.abc import Iterator
from typing import TYPE_CHECKING, BinaryIO

from readers.errors import DataprepError
from readers.io import urls
from readers.io.stores.base import FileInfo, Store, naming

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

_MOUNTS = "/proc/self/mounts"


class _NamedFile(io.FileIO):
    """A file whose failed writes say which file it is."""

    def write(self, data: ReadableBuffer) -> int:
        with naming(self.name):
            return super().write(data)

    def close(self) -> None:
        with naming(self.name):  # NFS reports a full disk only now.
            super().close()


class LocalStore(Store):
    """Files by their path on this machine."""

    def kind(self, path: str) -> str | None:
        try:
            mode = os.stat(path).st_mode
        except (OSError, ValueError):
            return None
        return "file" if stat.S_ISREG(mode) else "directory" if stat.S_ISDIR(mode) else "other"

    def info(self, path: str) -> FileInfo:
        status = os.stat(path)
        return FileInfo(path, status.st_size, str(status.st_mtime_ns))

    def names_in(self, folder: str) -> list[str]:
        return os.listdir(folder)

    def walk(self, folder: str, above: tuple[str, ...] = ()) -> Iterator[FileInfo]:
        real = os.path.realpath(folder)
        if real in above:
            raise DataprepError(f"{folder} links to a folder that holds it. Remove the link.")
        with os.scandir(folder) as entries:
            for entry in entries:
                if entry.is_dir():
                    yield from self.walk(entry.path, (*above, real))
                elif entry.is_file():
                    yield self.info(entry.path)
                else:
                    raise DataprepError(f"{entry.path} is a broken link or a device. Remove it.")

    def glob(self, pattern: str) -> list[str]:
        return glob.glob(pattern, recursive=True)

    def read_bytes(self, path: str) -> bytes:
        with open(path, "rb") as file:
            return file.read()

    def read_range(self, path: str, offset: int, size: int) -> bytes:
        with open(path, "rb") as file:
            file.seek(offset)
            return file.read(size)

    def open_read(self, path: str, buffered: bool, size: int | None) -> BinaryIO:
        return open(path, "rb")

    def open_write(self, path: str) -> BinaryIO:
        return io.BufferedWriter(_NamedFile(path, "wb"))

    def write_bytes(self, path: str, data: bytes) -> None:
        with self.open_write(path) as file:
            file.write(data)

    def write_atomically(self, path: str, data: bytes, durable: bool, drafts: str | None) -> None:
        draft = urls.draft_of(path, drafts)
        try:
            self.write_bytes(draft, data)
            if durable:
                self.sync(draft)
            _replace(draft, path)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(draft)
        if durable:
            self.sync(urls.parent(path))

    def sync(self, path: str) -> None:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

    def make_folder(self, path: str) -> None:
        if (mount := _mountpoint_of(path)) is not None:
            raise _cannot_rename(f"{mount} is mounted by Mountpoint for S3, which")
        os.makedirs(path, exist_ok=True)

    def duplicate(self, source: str, target: str) -> None:
        """Link or copy the file. Readers of a `target` that exists never find it missing."""
        with contextlib.suppress(OSError):
            return os.link(source, target)
        # A repeat after a kill takes the same name, and so leaves nothing behind.
        draft = urls.join(urls.parent(target), f".{urls.basename(target)}.next")
        with contextlib.suppress(FileNotFoundError):
            os.unlink(draft)
        try:
            try:
                os.link(source, draft)
            except OSError:  # FAT and many FUSE mounts have no hard links.
                with naming(target):
                    shutil.copyfile(source, draft)
                self.sync(draft)
            _replace(draft, target)
        finally:
            with contextlib.suppress(FileNotFoundError):  # Renaming a link onto its twin leaves it.
                os.unlink(draft)

    def remove(self, path: str) -> None:
        os.unlink(path)

    def remove_empty_folder(self, folder: str) -> None:
        os.rmdir(folder)


def _replace(draft: str, path: str) -> None:
    try:
        os.replace(draft, path)
    except OSError as error:
        if error.errno in (errno.ENOSYS, errno.EOPNOTSUPP):
            raise _cannot_rename(f"{urls.parent(path)} is on a mount that") from None
        raise


def _cannot_rename(subject: str) -> DataprepError:
    return DataprepError(
        f"{subject} can't rename files, so nothing can be committed there. Write to the bucket's "
        "own URL instead, such as s3://bucket/folder."
    )


def _mountpoint_of(path: str) -> str | None:
    """Return the Mountpoint for S3 that holds `path`, where we might not even delete a draft."""
    mounts = _mountpoints(_MOUNTS)
    return next((one for one in mounts if f"{os.path.realpath(path)}/".startswith(f"{one}/")), None)


@functools.cache
def _mountpoints(table: str) -> list[str]:
    with contextlib.suppress(OSError), open(table, errors="surrogateescape") as lines:
        mounts = (line.split() for line in lines if line.startswith("mountpoint-s3 "))
        return [fields[1].replace("\\040", " ") for fields in mounts]
    return []
