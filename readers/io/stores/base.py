"""What every store promises, kept here through fsspec."""

from __future__ import annotations

import contextlib
import errno
import glob
import io
import itertools
import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, BinaryIO, ClassVar, NamedTuple, cast

from readers.errors import DataprepError, require
from readers.io import access, urls

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer
    from fsspec import AbstractFileSystem

_BYTES_PER_REQUEST = 4 << 20
_ERRNOS = {FileNotFoundError: errno.ENOENT, PermissionError: errno.EACCES}


class FileInfo(NamedTuple):
    """A file, with a stamp (its time or ETag) that changes when it is written again."""

    path: str
    size: int
    stamp: str


class Store:
    """Files by their full URL. The functions of `storage` say what the methods do.

    What is missing raises `FileNotFoundError`, unless a method says otherwise. Only `glob` takes a
    pattern. Nothing is remembered between calls, since other processes write here too.

    Attributes:
        client: The module that fsspec needs for this store, and the extra that installs it.
    """

    client: ClassVar[tuple[str, str] | None] = None

    def filesystem(self, url: str) -> tuple[AbstractFileSystem, str]:
        """Return the fsspec file system of a URL, and the path inside it."""
        import fsspec

        if self.client:
            require(*self.client)
        options = {"use_listings_cache": False, **self.default_options()}
        try:
            return fsspec.core.url_to_fs(
                url, **options | (access.setting(url, "storage_options") or {})
            )
        except (ImportError, ValueError) as error:
            raise DataprepError(f"{url}: {error}") from error

    def default_options(self) -> dict[str, Any]:
        """Return the client's options that apply unless the user gives others."""
        return {}

    def kind(self, path: str) -> str | None:
        """Return "file" or "directory", or None if nothing is at `path`."""
        # fsspec's own isfile() answers False to a refused login, which would read as "no data".
        try:
            return self._entry(path)["type"]
        except FileNotFoundError:
            return None

    def info(self, path: str) -> FileInfo:
        return file_info(path, self._entry(path))

    def _entry(self, path: str) -> dict[str, Any]:
        fs, inner = self.filesystem(path)
        return fs.info(inner)

    def names_in(self, folder: str) -> list[str]:
        fs, inner = self.filesystem(folder)
        found = (path.rstrip("/") for path in fs.ls(inner, detail=False) if not is_marker(path))
        return list({urls.basename(path): None for path in found if path != inner.rstrip("/")})

    def walk(self, folder: str) -> Iterator[FileInfo]:
        """Yield every file below a folder, in any order."""
        fs, inner = self.filesystem(folder)
        for path, entry in fs.find(inner, detail=True).items():
            if entry["type"] == "file" and not path.endswith("/") and not is_marker(path):
                yield file_info(_url_of(path, folder, inner), entry)

    def glob(self, pattern: str) -> list[str]:
        folder = plain_folder(pattern)
        fs, inner = self.filesystem(folder)
        found = fs.glob(inner.rstrip("/") + pattern[len(folder) :])
        named = {_url_of(path.rstrip("/"), folder, inner) for path in found if not is_marker(path)}
        return list(named - {folder})

    def read_bytes(self, path: str) -> bytes:
        fs, inner = self.filesystem(path)
        return fs.cat_file(inner)

    def read_range(self, path: str, offset: int, size: int) -> bytes:
        fs, inner = self.filesystem(path)
        return fs.cat_file(inner, start=offset, end=offset + size)

    def open_read(self, path: str, buffered: bool, size: int | None) -> BinaryIO:
        size = self.info(path).size if size is None else size
        file = RangeFile(lambda at, count: self.read_range(path, at, count), size)
        return io.BufferedReader(file, _BYTES_PER_REQUEST) if buffered else cast(BinaryIO, file)

    def open_write(self, path: str) -> BinaryIO:
        fs, inner = self.filesystem(path)
        return fs.open(inner, "wb")

    def write_bytes(self, path: str, data: bytes) -> None:
        fs, inner = self.filesystem(path)
        fs.pipe_file(inner, data)

    def write_atomically(self, path: str, data: bytes, durable: bool, drafts: str | None) -> None:
        """Write the file in place, since an object store shows only whole files."""
        self.write_bytes(path, data)

    def upload(self, source: str, target: str) -> None:
        """Copy a local file to the store. An object store shows `target` only once it is whole."""
        fs, inner = self.filesystem(target)
        fs.put_file(source, inner)

    def sync(self, path: str) -> None:
        """Do nothing: a remote file is durable once it is closed."""

    def make_folder(self, path: str) -> None:
        fs, inner = self.filesystem(path)
        fs.makedirs(inner, exist_ok=True)

    def duplicate(self, source: str, target: str) -> None:
        fs, inner = self.filesystem(source)
        fs.cp_file(inner, self.filesystem(target)[1])

    def publish(self, source: str, target: str) -> None:
        self.duplicate(source, target)

    def remove(self, path: str) -> None:
        fs, inner = self.filesystem(path)
        fs.rm_file(inner)

    def remove_empty_folder(self, folder: str) -> None:
        # Some clients' rmdir takes the content too, or the bucket.
        if folder != urls.root_of(folder) and not self.names_in(folder):
            fs, inner = self.filesystem(folder)
            fs.rmdir(inner)


class RangeFile(io.RawIOBase):
    """A seekable file of `size` bytes, each read of which is one call of `fetch(offset, size)`."""

    def __init__(self, fetch: Callable[[int, int], bytes], size: int) -> None:
        self._fetch, self.size, self._position = fetch, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, self.size)[whence], 0)
        return self._position

    def read(self, size: int = -1) -> bytes:
        left = self.size - self._position
        size = left if size is None or size < 0 else min(size, left)
        data = self._fetch(self._position, size) if size > 0 else b""
        self._position += len(data)
        return data

    def readall(self) -> bytes:
        return self.read()

    def readinto(self, buffer: WriteableBuffer) -> int:
        view = memoryview(buffer).cast("B")
        data = self.read(len(view))
        view[: len(data)] = data
        return len(data)


def file_info(path: str, entry: dict[str, Any]) -> FileInfo:
    """Convert an entry of an fsspec listing, in which each client names its stamp differently."""
    stamps = (entry.get(key) for key in ("ETag", "etag", "mtime", "LastModified", "created"))
    return FileInfo(path, entry["size"], str(next(filter(None, stamps), "")))


def plain_folder(pattern: str) -> str:
    """Return the folder below which all of a glob's matches lie."""
    plain = itertools.takewhile(lambda name: not glob.has_magic(name), pattern.split("/"))
    return max("/".join(plain), urls.root_of(pattern), key=len)


def is_marker(path: str) -> bool:
    """Return True for the empty object with which Hadoop marks a folder."""
    return path.endswith("_$folder$")


def _url_of(path: str, folder: str, inner: str) -> str:
    """Build the URL of a path that a client found in `folder`, whose path it calls `inner`."""
    return folder.rstrip("/") + path[len(inner.rstrip("/")) :]


def name_file(error: OSError, path: str) -> None:
    """Make the error's message name `path`, if it names no file yet."""
    if error.filename is None:
        error.strerror = error.strerror or str(error) or type(error).__name__
        error.errno = error.errno or _ERRNOS.get(type(error), errno.EIO)
        error.filename, error.args = path, (error.errno, error.strerror)


@contextlib.contextmanager
def naming(path: str) -> Iterator[None]:
    """Make the block's errors name `path`, as that of a full disk does not."""
    try:
        yield
    except OSError as error:
        name_file(error, path)
        raise
