"""A folder that keeps ranges of remote files, for all the processes of a machine.

    DIR/dataprep-cache-1/GROUP/URL-VERSION/OFFSET-SIZE    a range's bytes, then their CRC-32
    DIR/dataprep-cache-1/.usage                           the bytes held, and the cache's lock

The names are hashes. A file that is overwritten has a new version, so old ranges are never served
for it. A range that fails its checksum is fetched again, so a kill or a power cut does no harm.

Training reads all its data in a cycle. If that is larger than the cache, evicting the least
recently used range always evicts the one that is needed soonest. So a full cache gives up only
data that no one has used since this reader was opened, and otherwise keeps what it has.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import hashlib
import io
import itertools
import logging
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple, cast

from zlib_ng import zlib_ng

from readers.errors import DataprepError
from readers.io import owned, storage
from readers.options import parse_size

log = logging.getLogger("dataprep")

Range = tuple[int, int]  # An offset and a size.
Fetch = Callable[[int, int], bytes]
_Ranges = dict[str, bytes | memoryview]  # The bytes of ranges, by the names of their files.

_LAYOUT = "dataprep-cache-1"
_WHOLE = "whole"
_FILE_FOLDER = re.compile(r"[0-9a-f]{24}/[0-9a-f]{24}-[0-9a-f]{24}")
_RANGE_FILE = re.compile(rf"[0-9]+-[0-9]+|{_WHOLE}")
_CRC_BYTES = 4
_PAGE_BYTES = 1 << 20
_SECONDS_BETWEEN_SWEEPS = 60


class Key(NamedTuple):
    """One version of a remote file. Files of one `group` are read together, so are kept so."""

    url: str
    version: str
    group: str


class Cache:
    """A cache in `directory` of at most `size` bytes: by default, half of the disk's room."""

    def __init__(self, directory: str | os.PathLike[str], size: int | str | None = None) -> None:
        if "://" in os.fspath(directory):
            raise DataprepError(f"cache_dir must be a folder on this machine; got {directory!r}.")
        self._root = Path(directory).expanduser().absolute() / _LAYOUT
        self._size = None if size is None else parse_size("cache_size", size)
        self._opened = time.time_ns()
        self._next_sweep = 0.0
        self._checked = self._warned = False
        try:
            self._make_root()
        except OSError as error:
            raise DataprepError(
                f"cache_dir {os.fspath(directory)} can't be made ({error.strerror}). "
                "Name a folder that you may write to."
            ) from None

    def read(self, key: Key, ranges: Sequence[Range], fetch: Fetch) -> list[bytes | memoryview]:
        """Read adjacent ranges. Each run of ranges that the cache lacks is one call of `fetch`."""
        folder = _folder_of(self._root, key)
        names = [f"{offset}-{size}" for offset, size in ranges]
        held = [_load(folder, name) for name in names]
        found: list[bytes | memoryview] = []
        new = {}
        for is_missing, group in itertools.groupby(range(len(held)), lambda n: held[n] is None):
            run = list(group)
            if not is_missing:
                found += [data for n in run if (data := held[n]) is not None]
                continue
            start = ranges[run[0]][0]
            fetched = memoryview(fetch(start, sum(ranges[run[-1]]) - start))
            for n in run:
                found.append(fetched[ranges[n][0] - start :][: ranges[n][1]])
                new[names[n]] = found[-1]
        self._keep(folder, new)
        return found

    def get(self, key: Key) -> bytes | None:
        """Return what was `put` under a key, or None if it is no longer held."""
        if (data := _load(_folder_of(self._root, key), _WHOLE)) is None:
            return None
        self._keep(_folder_of(self._root, key), {})
        return bytes(data)

    def put(self, key: Key, data: bytes) -> None:
        """Keep `data` under a key, if there is room."""
        self._keep(_folder_of(self._root, key), {_WHOLE: data})

    def open(self, path: str, *, buffered: bool) -> BinaryIO | None:
        """Open a remote file through the cache, or return None if its store has no stamps."""
        info = storage.info(path)
        if not info.stamp:
            return None
        file = storage.RangeFile(_Pages(self, info).read, info.size)
        return io.BufferedReader(file, 4 * _PAGE_BYTES) if buffered else cast(BinaryIO, file)

    def _make_root(self) -> None:
        if not (self._root / owned.MARKER).exists():
            owned.make_work_folder(str(self._root))

    def _keep(self, folder: Path, new: _Ranges) -> None:
        """Mark a file as used, and add the ranges that there is room for."""
        try:
            self._update(folder, new)
        except OSError as error:  # A full disk slows the job down, and needn't end it.
            if not self._warned:
                log.warning("The cache in %s takes no more data: %s", self._root.parent, error)
            self._warned = True

    def _update(self, folder: Path, new: _Ranges) -> None:
        if not new and self._checked:
            with contextlib.suppress(FileNotFoundError):
                _touch(folder)
            return
        with contextlib.ExitStack() as closing:
            # Only making room takes the lock. A range that is half written fails its checksum.
            for name, file in self._reserve(folder, new, closing).items():
                os.writev(file, [new[name], _checksum(folder, name, new[name])])

    def _reserve(self, folder: Path, new: _Ranges, closing: contextlib.ExitStack) -> dict[str, int]:
        """Open a file of its final size for each range that there is room for."""
        with self._usage() as usage:
            _make_and_touch(folder)
            if self._size is None:
                self._size = (shutil.disk_usage(self._root).free + usage.bytes) // 2
            if usage.bytes > self._size:  # It was filled under a higher limit.
                self._evict(usage, self._files(), self._size)
                _make_and_touch(folder)
            self._checked = True
            sizes = {name: len(data) + _CRC_BYTES for name, data in new.items()}
            room = self._size - sum(sizes.values())
            if usage.bytes > room and time.monotonic() >= self._next_sweep:
                self._sweep(usage, room)
            while sizes and usage.bytes + sum(sizes.values()) > self._size:
                sizes.popitem()
            # Counted first, so that a kill leaves the count too high, which a sweep corrects.
            usage.set(usage.bytes + sum(sizes.values()))
            files = {}
            for name, size in sizes.items():
                path, flags = f"{folder}/{name}", os.O_WRONLY | os.O_NOFOLLOW
                try:
                    files[name] = os.open(path, flags | os.O_CREAT | os.O_EXCL, 0o666)
                except FileExistsError:  # It is damaged, or another process has fetched it too.
                    usage.set(usage.bytes - size)
                    files[name] = os.open(path, flags)
                closing.callback(os.close, files[name])
                os.ftruncate(files[name], size)
            return files

    def _sweep(self, usage: _Usage, room: int) -> None:
        """Evict files that are out of use, until at most `room` bytes are held."""
        files = self._files()
        if not self._next_sweep:
            usage.set(sum(map(_bytes_in, files)))
        in_use = {file for file in files if file.stat().st_mtime_ns >= self._opened}
        urls = {file.name.partition("-")[0] for file in in_use}
        idle = [file for file in files if file not in in_use]
        overwritten = {file.parent for file in idle if file.name.partition("-")[0] in urls}
        kept = {file.parent for file in in_use} - overwritten
        # A tenth more than is needed, so that sweeps are rare.
        self._evict(usage, [file for file in idle if file.parent not in kept], room - room // 10)
        self._next_sweep = time.monotonic() + _SECONDS_BETWEEN_SWEEPS * (usage.bytes > room)

    def _files(self) -> list[Path]:
        """List the folder of each remote file, least recently used first."""
        folders = (
            folder
            for folder in self._root.glob("*/*-*")
            if _FILE_FOLDER.fullmatch(f"{folder.parent.name}/{folder.name}")
            and not (folder.is_symlink() or folder.parent.is_symlink())
        )
        return sorted(folders, key=lambda folder: folder.stat().st_mtime_ns)

    def _evict(self, usage: _Usage, files: list[Path], most: int) -> None:
        for file in files:
            if usage.bytes <= most:
                return
            ranges = _ranges_in(file)
            names = [f"{file.parent.name}/{file.name}/{name}" for name in ranges]
            owned.remove_files(str(self._root), names)
            usage.set(max(usage.bytes - sum(ranges.values()), 0))
            for folder in (file, file.parent):
                storage.remove_empty_folder(str(folder))

    @contextlib.contextmanager
    def _usage(self) -> Iterator[_Usage]:
        try:
            descriptor = os.open(path := f"{self._root}/.usage", os.O_RDWR)
        except FileNotFoundError:  # The cache is new, or the user has emptied it meanwhile.
            self._make_root()
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            usage = _Usage(descriptor)
            if usage.is_new:
                usage.set(sum(map(_bytes_in, self._files())))
            yield usage
        finally:
            # Closing isn't enough: a process that was forked meanwhile shares the lock.
            fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)


class _Usage:
    """The count of the bytes that the cache holds, in a file that this thread has locked."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        stored = os.pread(descriptor, 8, 0)
        self.bytes, self.is_new = int.from_bytes(stored, "little"), len(stored) < 8

    def set(self, count: int) -> None:
        self.bytes = count
        os.pwrite(self._descriptor, count.to_bytes(8, "little"), 0)


class _Pages:
    """Reads a remote file through the cache in whole pages, and holds on to the last one."""

    def __init__(self, cache: Cache, file: storage.FileInfo) -> None:
        self._cache, self._file = cache, file
        self._key = Key(file.path, f"{file.size} {file.stamp}", file.path)
        self._last: dict[int, bytes | memoryview] = {}

    def read(self, offset: int, size: int) -> bytes:
        starts = range(offset - offset % _PAGE_BYTES, offset + size, _PAGE_BYTES)
        pages = [page for start, page in self._last.items() if start == starts[0]]
        if wanted := [(at, min(_PAGE_BYTES, self._file.size - at)) for at in starts[len(pages) :]]:
            pages += self._cache.read(self._key, wanted, self._fetch)
        self._last = {starts[-1]: pages[-1]}
        return b"".join(
            page[max(offset - start, 0) : offset + size - start]
            for start, page in zip(starts, pages, strict=True)
        )

    def _fetch(self, offset: int, size: int) -> bytes:
        path = self._file.path
        data = storage.read_range(path, offset, size)
        # Otherwise the bytes of a new version could be kept under the name of the old.
        if len(data) != size or storage.info(path) != self._file:
            raise DataprepError(f"{path} changed while it was being read. Open it again.")
        return data


def open_cache(cache_dir: str | os.PathLike[str] | None, size: int | str | None) -> Cache | None:
    """Open the cache that the options `cache_dir` and `cache_size` ask for, if any."""
    if cache_dir is None and size is not None:
        raise DataprepError("cache_size needs cache_dir, the folder to keep the data in.")
    return None if cache_dir is None else Cache(cache_dir, size)


@functools.lru_cache(maxsize=1024)
def _folder_of(root: Path, key: Key) -> Path:
    return root / _hash(key.group) / f"{_hash(key.url)}-{_hash(key.version)}"


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:24]


def _checksum(folder: Path, name: str, data: bytes | memoryview) -> bytes:
    """Compute a range's CRC, with its name, so that one range can't pass for another."""
    named = zlib_ng.crc32(f"{folder.name}/{name}".encode())
    return zlib_ng.crc32(data, named).to_bytes(_CRC_BYTES, "little")


def _load(folder: Path, name: str) -> memoryview | None:
    try:
        with open(f"{folder}/{name}", "rb", buffering=0) as file:
            stored = memoryview(file.read())
    except OSError:
        return None
    data = stored[:-_CRC_BYTES]
    return data if stored[-_CRC_BYTES:] == _checksum(folder, name, data) else None


def _touch(folder: Path) -> None:
    # The kernel's own clock for files lags, and could date this before the cache was opened.
    os.utime(folder, ns=(time.time_ns(),) * 2)


def _make_and_touch(folder: Path) -> None:
    try:
        _touch(folder)
    except FileNotFoundError:
        folder.mkdir(parents=True, exist_ok=True)
        _touch(folder)


def _ranges_in(folder: Path) -> dict[str, int]:
    """Return the size of each range that a remote file's folder holds, by the range's name."""
    with os.scandir(folder) as entries:
        return {one.name: one.stat().st_size for one in entries if _RANGE_FILE.fullmatch(one.name)}


def _bytes_in(folder: Path) -> int:
    return sum(_ranges_in(folder).values())
