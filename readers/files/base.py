"""What the tar, zip and folder readers share: all but listing a source and loading a file."""

from __future__ import annotations

import functools
import itertools
import os
import shutil
import tempfile
import threading
import weakref
from abc import abstractmethod
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, BinaryIO, ClassVar

from readers import storage
from readers.base import Metadata, Reader, Task, check_range, digest
from readers.errors import DataprepError, corrupt
from readers.files.listing import Listing, Member, encode_name, is_dot_file
from readers.files.samples import Sample, group, split_name
from readers.limits import MAX_RECORD_BYTES
from readers.registry import expand_sources

if TYPE_CHECKING:
    import pyarrow as pa

Item = Member | Sample

_BYTES_PER_BATCH = 4 << 20
_LISTING_LOCK = threading.RLock()


class Loader:
    """Loads members' bytes, keeping the file open between those that share it."""

    def __init__(self) -> None:
        self._path = ""
        self._file: BinaryIO | None = None

    def load(self, member: Member) -> bytes:
        if member.size > MAX_RECORD_BYTES:
            raise DataprepError(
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
            self._path, self._file = member.path, storage.open_read(member.path)
        self._file.seek(member.offset)
        return self._file.read(member.size)


def class_of(name: str) -> str | None:
    """The name of the folder that a file is in."""
    folder = name.rpartition("/")[0].rpartition("/")[2]
    return None if folder in ("", ".") else folder


def file_row(member: Member, data: bytes, labels: Mapping[str, int]) -> dict[str, Any]:
    row: dict[str, Any] = {"data": data, "filename": member.name}
    if labels:
        row["label"] = labels.get(class_of(member.name) or "")
    return row


def _flag(name: str, value: bool | str) -> bool:
    if str(value).lower() not in ("true", "false"):
        raise DataprepError(f"The reader option {name} is true or false; got {value!r}.")
    return str(value).lower() == "true"


class FileReader(Reader):
    """Rows of `data`, `filename` and `label`, the number of the file's folder in `class_names`.

    With `group_by_key`, a row is a sample: `__key__`, and each file's bytes by its extension.
    With `dot_files`, hidden files are read instead of skipped.
    """

    loader: ClassVar[type[Loader]] = Loader

    def __init__(
        self, uri: Any, *, group_by_key: bool | str = False, dot_files: bool | str = False
    ) -> None:
        self.group_by_key = _flag("group_by_key", group_by_key)
        self.dot_files = _flag("dot_files", dot_files)
        self.sources = self._find_sources(expand_sources(uri))
        self.listings: dict[str, Listing] = {}
        self._samples: dict[str, list[Sample]] = {}
        self._extensions: dict[str, set[str]] = {}

    @abstractmethod
    def scan(self, source: str, spool: str | None = None) -> Generator[Member, None, Listing]:
        """List a source, giving members early where it can. What it gave begins the listing.

        A source that can't be read by offset is copied, inflated, to the file `spool`.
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

    def _temporary_file(self) -> str:
        folder = tempfile.mkdtemp(prefix="dataprep-")
        weakref.finalize(self, _remove_if_owner, folder, os.getpid())
        return os.path.join(folder, "inflated")

    def items(self, source: str, spool: str | None = None) -> Iterator[Item]:
        """A source's files or samples, which lists it on the way if that wasn't done yet."""
        given = 0
        if source not in self.listings:
            scanning = self.scan(source, spool)
            try:
                while True:
                    member = next(scanning)
                    if not self.group_by_key:
                        given += 1
                        yield member
            except StopIteration as finished:
                self.listings[source] = finished.value
        listing = self.listings[source]
        members = listing.members(given, len(listing))
        yield from self._group(source, list(members)) if self.group_by_key else members

    def _group(self, source: str, members: list[Member]) -> list[Sample]:
        mine = self._extensions[source] = {split_name(member.name)[1] for member in members}
        other, theirs = next(((s, e) for s, e in self._extensions.items() if e), (source, mine))
        if mine and mine.isdisjoint(theirs):
            raise DataprepError(
                f"{other} has only {', '.join(sorted(theirs))} files and {source} only "
                f"{', '.join(sorted(mine))}. Samples don't span sources: put each one's files in "
                "one archive or folder."
            )
        return group(members, source)

    def listing(self, source: str) -> Listing:
        with _LISTING_LOCK:
            known = self.listings.get(source)
            # The inflated copy that another process made may be gone, or on another machine.
            if known is not None and known.path != source and not self._exists(known.path):
                del self.listings[source]
                self._samples.pop(source, None)
            if source not in self.listings:
                items = self.items(source)
                if self.group_by_key:
                    self._samples[source] = [item for item in items if isinstance(item, Sample)]
                for _ in items:
                    pass
            return self.listings[source]

    @staticmethod
    def _exists(path: str) -> bool:
        return storage.is_remote(path) or os.path.exists(path)

    def _count(self, source: str) -> int:
        listing = self.listing(source)
        return len(self._samples[source]) if self.group_by_key else len(listing)

    def create_shards(self) -> dict[str, tuple[int, int]]:
        return {source: (0, self._count(source)) for source in self.sources}

    def read_records(self, task: Task) -> Iterator[dict[str, Any]]:
        source = task.shard_name
        known = source in self.listings or source in self.sources
        check_range(task, {source: (0, self._count(source))} if known else {})
        loader = self.loader()
        try:
            if self.group_by_key:
                blank = dict.fromkeys(self.metadata.column_names or ())
                for sample in self._samples[source][task.start : task.end]:
                    yield blank | loader.load_sample(sample)
            else:
                for member in self.listings[source].members(task.start, task.end):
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
        names = class_names(itertools.chain(*map(self._members, self.sources)))
        return {name: label for label, name in enumerate(names)}

    def _members(self, source: str) -> Iterator[Member]:
        listing = self.listing(source)
        return listing.members(0, len(listing))

    @functools.cached_property
    def metadata(self) -> Metadata:
        import pyarrow as pa

        if self.group_by_key:
            self.create_shards()
            files = [
                (e, pa.large_binary()) for e in sorted(set().union(*self._extensions.values()))
            ]
            return Metadata.of_table(pa.schema([("__key__", pa.string()), *files]))
        columns = [("data", pa.large_binary()), ("filename", pa.string())]
        columns += [("label", pa.int64())] if self._labels else []
        return Metadata.of_table(pa.schema(columns), list(self._labels) or None)

    @property
    def skipped(self) -> Mapping[str, int]:
        """Counts for the sources that have been listed."""
        return dict(sum((listing.skipped for listing in self.listings.values()), Counter()))

    def fingerprint(self) -> str:
        files = [(storage.basename(f.path), f.size, f.stamp) for f in self._stamped_files()]
        return digest([self.group_by_key, self.dot_files, files])

    def _stamped_files(self) -> Iterable[storage.FileInfo]:
        return map(storage.info, self.sources)


def class_names(items: Iterable[Item]) -> list[str]:
    """The folders that hold the files, in natural order."""
    return sorted(filter(None, {class_of(item.name) for item in items}), key=storage.natural_key)


def _remove_if_owner(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # A forked loader worker must not take it from the others.
        shutil.rmtree(folder, ignore_errors=True)
