"""Files by path or URL. Each function means the same on every store; `stores` makes it so.

`remove`, `duplicate` and `publish` can destroy a file, so only `owned` calls them.
"""

from __future__ import annotations

import contextlib
import functools
import glob
from collections.abc import Callable
from typing import BinaryIO, Concatenate, ParamSpec, TypeVar

from readers.errors import SourceMissingError
from readers.io import access
from readers.io.access import Access as Access
from readers.io.stores import store_for
from readers.io.stores.base import FileInfo as FileInfo
from readers.io.stores.base import RangeFile as RangeFile
from readers.io.stores.base import Store, name_file, naming
from readers.io.urls import basename as basename
from readers.io.urls import is_hidden as is_hidden
from readers.io.urls import is_remote as is_remote
from readers.io.urls import join as join
from readers.io.urls import natural_key as natural_key
from readers.io.urls import normalize as normalize
from readers.io.urls import parent as parent
from readers.io.urls import root_of as root_of
from readers.io.urls import scheme_of

P = ParamSpec("P")
T = TypeVar("T")
# Lists the files below a folder: `walk`, or a function that leaves some folders out.
Walk = Callable[[str], list[FileInfo]]

NO_SUCH_FILE = (FileNotFoundError, IsADirectoryError, NotADirectoryError)


def _store(path: str) -> Store:
    return store_for(scheme_of(path))


def _named(function: Callable[Concatenate[str, P], T]) -> Callable[Concatenate[str, P], T]:
    """Put the path into the errors of clients that leave it out, as in a bare "Access Denied"."""

    @functools.wraps(function)
    def call(path: str, /, *arguments: P.args, **options: P.kwargs) -> T:
        try:
            return function(path, *arguments, **options)
        except OSError as error:
            name_file(error, path)
            raise

    return call


@_named
def info(path: str) -> FileInfo:
    """Return a file's size and stamp."""
    return _store(path).info(path)


@_named
def is_file(path: str) -> bool:
    return _store(path).kind(path) == "file"


@_named
def is_folder(path: str) -> bool:
    return _store(path).kind(path) == "directory"


@_named
def expand(pattern: str) -> list[str]:
    """List the files and folders that a path or glob names, in natural order, or raise if none."""
    if _store(pattern).kind(pattern) in ("file", "directory"):
        return [pattern]
    if not glob.has_magic(pattern):
        raise SourceMissingError(f"{pattern}: no such file or folder. Check the path.")
    if not (found := _store(pattern).glob(pattern)):
        raise SourceMissingError(f"{pattern}: nothing matches. Check the pattern.")
    return sorted(found, key=natural_key)


@_named
def names_in(folder: str) -> list[str]:
    """List the names directly inside a folder. A missing folder has none."""
    try:
        return _store(folder).names_in(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []


@_named
def walk(folder: str) -> list[FileInfo]:
    """List every file below a folder, hidden ones too, in natural order. Links are followed."""
    return sorted(_store(folder).walk(folder), key=lambda file: natural_key(file.path))


@_named
def open_read(path: str, *, buffered: bool = True, size: int | None = None) -> BinaryIO:
    """Open a seekable file. If not `buffered`, a remote one fetches exactly what is asked for.

    `size`, where the caller knows it, spares a remote store the request for it.
    """
    cache = access.setting(path, "cache") if is_remote(path) else None
    return (cache and cache.open(path, buffered=buffered)) or _store(path).open_read(
        path, buffered, size
    )


@_named
def open_write(path: str) -> BinaryIO:
    return _store(path).open_write(path)


def read_at(file: BinaryIO, offset: int, size: int) -> bytes:
    file.seek(offset)
    return file.read(size)


@_named
def read_range(path: str, offset: int, size: int) -> bytes:
    """Read bytes that begin inside a file, in one request and without the cache.

    Fewer than `size` come back only at the file's end.
    """
    return _store(path).read_range(path, offset, size) if size else b""


@_named
def read_bytes(path: str) -> bytes:
    """Read a whole file, without the cache."""
    return _store(path).read_bytes(path)


@_named
def write_bytes(path: str, data: bytes) -> None:
    """Write a file in place. It never goes missing, but a reader may see a part of it."""
    _store(path).write_bytes(path, data)


@_named
def write_atomically(
    path: str, data: bytes, *, durable: bool = True, drafts: str | None = None
) -> None:
    """Write a file so that readers see the old content or the new, and never a part.

    A `durable` file outlives a power cut. `drafts` is a folder on the same disk, where a kill may
    leave the half-written file.
    """
    _store(path).write_atomically(path, data, durable, drafts)


def upload(source: str, target: str) -> None:
    """Copy a local file to a store, where `target` appears whole or not at all."""
    with naming(target):
        _store(target).upload(source, target)


@_named
def sync(path: str) -> None:
    """Flush a local file, or a folder's entries, to the disk."""
    _store(path).sync(path)


@_named
def make_folder(path: str) -> None:
    """Make a folder and those above it, but never a bucket."""
    _store(path).make_folder(path)


@_named
def duplicate(source: str, target: str) -> None:
    """Give `target` the content of `source`, without moving bytes where the store can."""
    _store(source).duplicate(source, target)


@_named
def publish(source: str, target: str) -> None:
    """Duplicate a `source` that nothing will read again, so that a store may rename it instead.

    It can be repeated after a kill, as long as nothing removes `target` in between.
    """
    _store(source).publish(source, target)


@_named
def remove(path: str) -> None:
    """Delete a file, if it is there."""
    with contextlib.suppress(FileNotFoundError):
        _store(path).remove(path)


@_named
def remove_empty_folder(folder: str) -> None:
    """Delete a folder if it is there and empty."""
    with contextlib.suppress(OSError):
        _store(folder).remove_empty_folder(folder)
