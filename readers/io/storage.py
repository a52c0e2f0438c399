"""Files by path or URL. Local paths use the OS directly; URLs go through fsspec."""

from __future__ import annotations

import contextlib
import glob
import os
import re
import shutil
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

from readers.errors import DataprepError, require

NO_SUCH_FILE = (FileNotFoundError, IsADirectoryError, NotADirectoryError)

_URL = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)


class FileInfo(NamedTuple):
    """A file, with a stamp (its time or ETag) that changes when it is written again."""

    path: str
    size: int
    stamp: str


def is_remote(path: str) -> bool:
    return bool(_URL.match(path))


def normalize(path: str | os.PathLike[str]) -> str:
    """An absolute local path or a URL, without a trailing slash: the form that the rest takes."""
    text = os.fspath(path).removeprefix("file://")
    if not is_remote(text):
        return os.path.abspath(os.path.expanduser(text))
    if re.match(r"[^/]*//[^/@]*:[^/@]*@", text):
        raise DataprepError(
            "A URL holds a password, which would end up in logs. "
            "Give credentials through the environment or fsspec's configuration."
        )
    return text.rstrip("/")


def join(folder: str, *names: str) -> str:
    return "/".join((folder.rstrip("/"), *names))


def parent(path: str) -> str:
    return path.rpartition("/")[0] or "/"


def basename(path: str) -> str:
    return path.rpartition("/")[2]


def filesystem(url: str) -> tuple[Any, str]:
    """The fsspec file system of a URL, and the path inside it."""
    import fsspec

    if url.startswith(("s3://", "s3a://")):
        require("s3fs", "s3")
    try:
        # Other processes write here too, so a remembered listing would be wrong.
        return fsspec.core.url_to_fs(url, use_listings_cache=False)
    except (ImportError, ValueError) as error:
        raise DataprepError(f"{url}: {error}") from error


def info(path: str) -> FileInfo:
    if is_remote(path):
        fs, inner = filesystem(path)
        return _remote_info(path, fs.info(inner))
    status = os.stat(path)
    return FileInfo(path, status.st_size, str(status.st_mtime_ns))


def _remote_info(path: str, entry: dict[str, Any]) -> FileInfo:
    stamps = (entry.get(key) for key in ("ETag", "etag", "mtime", "LastModified", "created"))
    return FileInfo(path, entry["size"], str(next(filter(None, stamps), "")))


def is_file(path: str) -> bool:
    if not is_remote(path):
        return os.path.isfile(path)
    return _remote_type(path) == "file"


def is_folder(path: str) -> bool:
    if not is_remote(path):
        return os.path.isdir(path)
    return _remote_type(path) == "directory"


def _remote_type(url: str) -> str | None:
    # fsspec's own isfile() answers False to a refused login, which would read as "no data".
    fs, inner = filesystem(url)
    try:
        return fs.info(inner)["type"]
    except FileNotFoundError:
        return None


def natural_key(path: str) -> list[Any]:
    """Sorts part-2 before part-10."""
    pieces: list[Any] = re.split("([0-9]+)", path)
    pieces[1::2] = map(int, pieces[1::2])
    return [pieces, path]


def expand(pattern: str) -> list[str]:
    """The files and folders that a path or glob names, in natural order. None is an error."""
    if not glob.has_magic(pattern) or is_file(pattern) or is_folder(pattern):
        if is_file(pattern) or is_folder(pattern):
            return [pattern]
        raise DataprepError(f"{pattern}: no such file or folder. Check the path.")
    if is_remote(pattern):
        fs, inner = filesystem(pattern)
        found = [pattern.removesuffix(inner) + path for path in fs.glob(inner)]
    else:
        found = glob.glob(pattern, recursive=True)
    if not found:
        raise DataprepError(f"{pattern}: nothing matches. Check the pattern.")
    return sorted(found, key=natural_key)


def names_in(folder: str) -> list[str]:
    """The names directly inside a folder; none if it is missing."""
    try:
        if not is_remote(folder):
            return os.listdir(folder)
        fs, inner = filesystem(folder)
        return [basename(path.rstrip("/")) for path in fs.ls(inner, detail=False) if path != inner]
    except (FileNotFoundError, NotADirectoryError):
        return []


def walk(folder: str) -> list[FileInfo]:
    """Every file below a folder, hidden ones too, in natural order. Links are followed."""
    if is_remote(folder):
        fs, inner = filesystem(folder)
        entries = fs.find(inner, detail=True).items()
        found = [_remote_info(folder + p[len(inner) :], e) for p, e in entries if p[-1] != "/"]
    else:
        found = list(_walk_local(folder, ()))
    return sorted(found, key=lambda file: natural_key(file.path))


def _walk_local(folder: str, above: tuple[str, ...]) -> Iterator[FileInfo]:
    real = os.path.realpath(folder)
    if real in above:
        raise DataprepError(f"{folder} links to a folder that holds it. Remove the link.")
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir():
                yield from _walk_local(entry.path, (*above, real))
            elif entry.is_file():
                yield info(entry.path)
            else:
                raise DataprepError(f"{entry.path} is a broken link or a device. Remove it.")


def is_hidden(relative_path: str) -> bool:
    """Whether a path is a tool's bookkeeping (`_SUCCESS`, `.x.crc`, `_temporary/`), not data."""
    return any(name.startswith((".", "_")) for name in relative_path.split("/"))


def open_read(path: str, *, buffered: bool = True) -> BinaryIO:
    """A seekable file. Unbuffered, a remote one fetches exactly what is asked for."""
    if not is_remote(path):
        return open(path, "rb")
    fs, inner = filesystem(path)
    return fs.open(inner, "rb", **({"block_size": 4 << 20} if buffered else {"cache_type": "none"}))


def open_write(path: str) -> BinaryIO:
    if not is_remote(path):
        return open(path, "wb")
    fs, inner = filesystem(path)
    return fs.open(inner, "wb")


def read_at(file: BinaryIO, offset: int, size: int) -> bytes:
    file.seek(offset)
    return file.read(size)


def read_bytes(path: str) -> bytes:
    if is_remote(path):
        fs, inner = filesystem(path)
        return fs.cat_file(inner)
    with open(path, "rb") as file:
        return file.read()


def write_atomically(
    path: str, data: bytes, *, durable: bool = True, drafts: str | None = None
) -> None:
    """Readers see the old file or the new one, never a part. A durable one outlives a power cut.

    `drafts` is a folder on the same disk, where a kill may leave the half-written file.
    """
    if not is_remote(path):
        draft = join(drafts or parent(path), f".{basename(path)}.{os.urandom(8).hex()}.tmp")
        try:
            with open(draft, "wb") as file:
                file.write(data)
            if durable:
                sync(draft)
            os.replace(draft, path)
        finally:
            remove(draft)
        if durable:
            sync(parent(path))
        return
    fs, inner = filesystem(path)
    if path.startswith(("hdfs://", "webhdfs://")):
        # An object store shows a file only once it is whole; HDFS shows it as it grows.
        draft = f"{parent(inner)}/.{basename(inner)}.{os.urandom(8).hex()}.tmp"
        fs.pipe_file(draft, data)
        fs.mv(draft, inner)
    else:
        fs.pipe_file(inner, data)


def sync(path: str) -> None:
    """Flush a local file, or a folder's entries, to the disk."""
    if not is_remote(path):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def make_folder(path: str) -> None:
    if is_remote(path):
        fs, inner = filesystem(path)
        fs.makedirs(inner, exist_ok=True)
    else:
        os.makedirs(path, exist_ok=True)


def duplicate(source: str, target: str) -> None:
    """Give `target` the content of `source`, without moving bytes where the store can."""
    if is_remote(source):
        fs, inner = filesystem(source)
        fs.cp_file(inner, filesystem(target)[1])
        return
    remove(target)
    try:
        os.link(source, target)
    except OSError:  # FAT and many FUSE mounts have no hard links.
        shutil.copyfile(source, target)
        sync(target)


def remove(path: str) -> None:
    """Delete a file, if it is there."""
    with contextlib.suppress(FileNotFoundError):
        if is_remote(path):
            fs, inner = filesystem(path)
            fs.rm_file(inner)
        else:
            os.unlink(path)


def remove_tree(folder: str) -> None:
    """Delete a folder and all in it, if it is there."""
    with contextlib.suppress(FileNotFoundError):
        if is_remote(folder):
            fs, inner = filesystem(folder)
            fs.rm(inner, recursive=True)
        else:
            shutil.rmtree(folder)
