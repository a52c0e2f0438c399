"""What the tar, zip and folder readers share: all but listing a source and loading a file."""

from __future__ import annotations

import functools
import os
import shutil
import tempfile
import threading
import weakref
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, BinaryIO, ClassVar

from readers.base import Metadata, Reader, Task, check_range, digest
from readers.errors import DataprepError, UnreadableFileError, corrupt
from readers.files.listing import Listing, Member, encode_name, is_dot_file
from readers.files.samples import Grouper, Sample
from readers.io import storage
from readers.io.limits import MAX_RECORD_BYTES
from readers.io.sources import expand_sources
from readers.options import parse_flag

if TYPE_CHECKING:
    import pyarrow as pa

Item = Member | Sample

_BYTES_PER_BATCH = 4 << 20
_READ_AHEAD_BYTES = 128 << 10  # Small files share a system call.
_LISTING_LOCK = threading.RLock()


class Loader:
    """Loads members' bytes, keeping the file open between those that share it."""

    def __init__(self) -> None:
        self._path = ""
        self._file: BinaryIO | None = None
        self._ahead, self._ahead_offset = b"", 0

    def load(self, member: Member) -> bytes:
        if member.size > MAX_RECORD_BYTES:
            raise UnreadableFileError(
                f"{member.name} has {member.size:,} bytes, over the limit of "
                f"{MAX_RECORD_BYTES:,} for one input. Cut it into several files."
            )
        data = self._read(member)
        if len(data) != member.size:
            raise corrupt(member.path, member.offset, f"{member.name} changed since it was listed")
        return data

    def load_sample(self, sample: Sample) -> dict[str, Any]:
        return {"__key__": sample.name} | {ext: self.load(m) for ext, m in sample.members.items()}

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def _read(self, member: Member) -> bytes:
        if self._file is None or member.path != self._path:
            self.close()
            self._path, self._file, self._ahead = member.path, storage.open_read(member.path), b""
        _, _, offset, size = member
        if size > _READ_AHEAD_BYTES // 8:
            return storage.read_at(self._file, offset, size)
        at = offset - self._ahead_offset
        if not 0 <= at <= len(self._ahead) - size:
            self._ahead = storage.read_at(self._file, offset, _READ_AHEAD_BYTES)
            self._ahead_offset, at = offset, 0
        return self._ahead[at : at + size]


def class_of(name: str) -> str | None:
    """The name of the folder that a file is in."""
    folder = name.rpartition("/")[0].rpartition("/")[2]
    return None if folder in ("", ".") else folder


def file_row(member: Member, data: bytes, labels: Mapping[str, int]) -> dict[str, Any]:
    row: dict[str, Any] = {"data": data, "filename": member.name}
    if labels:
        row["label"] = labels.get(class_of(member.name) or "")
    return row


class FileReader(Reader):
    """Rows of `data`, `filename` and `label`, the number of the file's folder in `class_names`.

    With `group_by_key`, a row is a sample: `__key__`, and each file's bytes by its extension.
    With `dot_files`, hidden files are read instead of skipped.
    """

    loader: ClassVar[type[Loader]] = Loader

    def __init__(
        self, uri: Any, *, group_by_key: bool | str = False, dot_files: bool | str = False
    ) -> None:
        self.group_by_key = parse_flag("group_by_key", group_by_key)
        self.dot_files = parse_flag("dot_files", dot_files)
        paths = expand_sources(uri)
        self.folders = [path for path in paths if storage.is_folder(path)]
        self.sources = self._find_sources(paths)
        self._listings: dict[str, Listing] = {}
        self._samples: dict[str, list[Sample]] = {}
        self._grouper = Grouper()

    @abstractmethod
    def scan(self, source: str, listing: Listing, spool: Callable[[], str]) -> None:
        """Fill the empty `listing` of a source.

        A source that can't be read by offset is copied, inflated, to a new file named by `spool()`.
        """

    def _find_sources(self, paths: list[str]) -> list[str]:
        """Archives: those named, and those in the folders named."""
        found = []
        for path in paths:
            if storage.is_folder(path):
                files = (file.path for file in storage.walk(path))
                found += [file for file in files if not storage.is_hidden(file[len(path) + 1 :])]
            else:
                found.append(path)
        return found

    def _admit(self, listing: Listing, name: bytes) -> bool:
        """Whether a file is an input. If not, it is counted."""
        if not self.dot_files and is_dot_file(name):
            listing.skipped["dot files"] += 1
        elif self.group_by_key and b"." not in name.rpartition(b"/")[2]:
            listing.skipped["files without an extension"] += 1
        else:
            return True
        return False

    def temporary_file(self) -> str:
        """A path on local disk that is cleared away with this reader."""
        folder = tempfile.mkdtemp(prefix="dataprep-")
        weakref.finalize(self, _remove_if_owner, folder, os.getpid())
        return os.path.join(folder, "inflated")

    def listing(self, source: str) -> Listing:
        with _LISTING_LOCK:
            listing = self._listings.get(source)
            # The inflated copy that another process made may be gone, or on another machine.
            if listing is None or not (
                storage.is_remote(listing.path) or os.path.exists(listing.path)
            ):
                listing = Listing(source)
                self.scan(source, listing, self.temporary_file)
                if self.group_by_key:
                    self._samples[source] = self._grouper.group(listing.members(), source)
                self._listings[source] = listing
            return listing

    def _count(self, source: str) -> int:
        listing = self.listing(source)
        return len(self._samples[source]) if self.group_by_key else len(listing)

    def create_shards(self) -> dict[str, tuple[int, int]]:
        return {source: (0, self._count(source)) for source in self.sources}

    def read_records(self, task: Task) -> Iterator[dict[str, Any]]:
        source = task.shard_name
        known = source in self._listings or source in self.sources
        check_range(task, {source: (0, self._count(source))} if known else {})
        loader = self.loader()
        try:
            if self.group_by_key:
                blank = dict.fromkeys(self.metadata.column_names or ())
                for sample in self._samples[source][task.start : task.end]:
                    yield blank | loader.load_sample(sample)
            else:
                for member in self._listings[source].members(task.start, task.end):
                    yield file_row(member, loader.load(member), self._labels)
        finally:
            loader.close()

    def read_batches(self, task: Task) -> Iterator[pa.RecordBatch]:
        rows, size = [], 0
        for count, row in enumerate(self.read_records(task), task.start + 1):
            rows.append(row)
            size += 100 + sum(len(value) for value in row.values() if isinstance(value, bytes))
            if size >= _BYTES_PER_BATCH or count == task.end:
                try:
                    yield self._to_arrow(rows)
                except UnicodeEncodeError as error:
                    raise DataprepError(
                        f"{task.shard_name}: the name {encode_name(error.object)!r} is not UTF-8. "
                        "Convert the source first, which keeps such names as bytes."
                    ) from None
                rows, size = [], 0

    @functools.cached_property
    def _labels(self) -> dict[str, int]:
        names = class_names(map(self.listing, self.sources))
        return {name: label for label, name in enumerate(names)}

    @functools.cached_property
    def metadata(self) -> Metadata:
        import pyarrow as pa

        if self.group_by_key:
            self.create_shards()
            files = [(name, pa.large_binary()) for name in sorted(self._grouper.extensions)]
            return Metadata.of_table(pa.schema([("__key__", pa.string()), *files]))
        columns = [("data", pa.large_binary()), ("filename", pa.string())]
        columns += [("label", pa.int64())] if self._labels else []
        return Metadata.of_table(pa.schema(columns), list(self._labels) or None)

    @property
    def skipped(self) -> Mapping[str, int]:
        return dict(sum((self.listing(source).skipped for source in self.sources), Counter()))

    def fingerprint(self) -> str:
        files = [(storage.basename(f.path), f.size, f.stamp) for f in self._stamped_files()]
        return digest([self.group_by_key, self.dot_files, files])

    def _stamped_files(self) -> Iterable[storage.FileInfo]:
        return map(storage.info, self.sources)


def class_names(listings: Iterable[Listing]) -> list[str]:
    """The folders that hold the files, in natural order."""
    found = {class_of(member.name) for listing in listings for member in listing.members()}
    return sorted(filter(None, found), key=storage.natural_key)


def _remove_if_owner(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # A forked loader worker must not take it from the others.
        shutil.rmtree(folder, ignore_errors=True)
