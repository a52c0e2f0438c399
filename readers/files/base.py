"""The base of the tar, zip and folder readers, which add only how their sources are listed."""

from __future__ import annotations

import functools
import os
import threading
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from readers.base import Metadata, Paths, Reader, Task, check_range, digest
from readers.errors import DataprepError
from readers.files.annotations.files import AnnotationFiles
from readers.files.catalog import Catalog, FileUse
from readers.files.classes import KnownClasses
from readers.inventory import kinds, table_logs
from readers.inventory.listing import Listing, decode_name, encode_name
from readers.inventory.loader import Loader
from readers.inventory.samples import Sample, file_row
from readers.inventory.scanning import FileSelection, SourceScanner
from readers.inventory.split_folders import OwnSplits, splits_of_files
from readers.io import storage
from readers.io.scratch import Scratch
from readers.io.sources import expand_sources
from readers.options import parse_flag
from readers.wording import counted

if TYPE_CHECKING:
    import pyarrow as pa

_BYTES_PER_BATCH = 4 << 20
# A limited listing takes up to this many more files, for those that the catalog may remove.
_SPARE_FILES = 64
_LISTING_LOCK = threading.RLock()


class _ListedSources(NamedTuple):
    """The listings of all of a reader's sources, and what was derived from them.

    `features` name the samples' files. `copies` are the temporary files that the listings
    point into.
    """

    listings: dict[str, Listing]
    catalog: Catalog
    samples: dict[str, list[Sample]]
    features: set[str]
    copies: list[str]


class FileReader(Reader):
    """Serves each file as a row of `data`, `filename` and `label`. Each source is one shard.

    The label is the position of the file's class in `metadata.class_names`. With `group_by_key`, a
    row is a sample instead: `__key__`, and each file's bytes under its extension or its folder's
    name. docs/sources.md describes the options.
    """

    kind: ClassVar[str]
    # Set where the reader was detected, and no hook takes the files: see `Catalog`.
    is_strict = False

    def __init__(
        self,
        uri: Paths,
        *,
        group_by_key: bool | str = False,
        dot_files: bool | str = False,
        nested: bool | str = False,
        members: str | Sequence[str] = (),
        name_encoding: str = "utf-8",
        annotations: str | os.PathLike[str] | None = None,
        annotation_key: str | None = None,
        annotation_label: str | None = None,
        annotation_options: str | Mapping[str, object] | None = None,
        allow_missing: bool | str = False,
    ) -> None:
        self._allow_missing = parse_flag("allow_missing", allow_missing)
        self.group_by_key = parse_flag("group_by_key", group_by_key)
        self.selection = FileSelection.parse(nested, members, name_encoding, dot_files)
        self._annotations = AnnotationFiles.parse(
            annotations, annotation_key, annotation_label, annotation_options
        )
        paths = expand_sources(uri)
        table_logs.check_named(paths)
        self.folders = [path for path in paths if storage.is_folder(path)]
        self._left_out: Counter[str] = Counter()
        self.sources = self._find_sources(paths)
        self._scratch = Scratch()
        self._made: _ListedSources | None = None

    @abstractmethod
    def _find_sources(self, paths: list[str]) -> list[str]:
        """Return the archives or folders that `paths` stand for. Each gets its own listing."""

    @abstractmethod
    def _scan(self, source: str, scanner: SourceScanner) -> None:
        """Pass the files of one source to `scanner`."""

    @abstractmethod
    def named_files(self) -> Iterable[tuple[str, storage.FileInfo]]:
        """Return each stored file, with as much of its path as gives names and classes."""

    def scan(self, source: str, listing: Listing, spool: Callable[[], str]) -> None:
        """Fill the empty `listing` with the files of one source.

        An archive that can't be read by offset is inflated to the new file that `spool()` names.
        """
        if self._annotations and listing.limit:  # They may be the last file of all.
            listing.limit = None
        if source == self.sources[0]:
            listing.skipped.update(self._left_out)
        most = (listing.limit or 0) + _SPARE_FILES

        def admit(into: Listing, name: bytes) -> bool:
            reason = self.selection.reason_to_skip(name)
            if reason is None and self.group_by_key and b"." not in name.rpartition(b"/")[2]:
                reason = "files without an extension"
            if reason and not (self._annotations and self._annotations.names(decode_name(name))):
                into.skipped[reason] += 1
                return False
            if self.is_strict and into.limit and into.limit < most:
                into.limit += not kinds.is_plain(decode_name(name))
            return True

        def admits_all(names: list[bytes]) -> bool:
            return not self.group_by_key and self.selection.admits_all(names)

        self._scan(source, SourceScanner(listing, self.selection, spool, admit, admits_all))

    @property
    def has_annotations(self) -> bool:
        return self._annotations is not None

    @property
    def needs_catalog(self) -> bool:
        """Whether all the files must be listed before the first can be served."""
        return self.is_strict or self.has_annotations

    def catalog(
        self,
        listings: Mapping[str, Listing],
        *,
        own_splits: OwnSplits = OwnSplits.NEVER,
        use: FileUse = FileUse.ROWS,
        known: KnownClasses | None = None,
    ) -> Catalog:
        """Build the catalog of finished listings, and remove their files that aren't inputs."""
        return Catalog(
            listings,
            reader=self.kind if self.is_strict else None,
            are_samples=self.group_by_key,
            annotations=self._annotations,
            own_splits=own_splits,
            use=use,
            known=known or KnownClasses(),
            allow_missing=self._allow_missing,
        )

    def file_splits(self) -> dict[str, str | None]:
        """Return the split that each source's own path states."""
        return splits_of_files(self.sources)

    def own_splits(self) -> list[str]:
        """Return the splits that the files are in."""
        return self._listed.catalog.found_splits

    def _read_as(self) -> str:
        inputs = "samples" if self.group_by_key else "files"
        return f"{inputs} in {counted(len(self.sources), self.kind)}"

    def annotation_files(self) -> list[storage.FileInfo]:
        """Return the annotation files that were named by path, and not by a name in the source."""
        return self._annotations.stored if self._annotations else []

    def temporary_file(self) -> str:
        """Return the path of a new local file, which is deleted with this reader or its process."""
        return self._scratch()

    @property
    def _listed(self) -> _ListedSources:
        with _LISTING_LOCK:
            # The inflated copies that another process made may be gone, or on another machine.
            if self._made is None or not all(map(os.path.exists, self._made.copies[:1])):
                self._made = self._list()
            return self._made

    def _list(self) -> _ListedSources:
        copies: list[str] = []

        def spool() -> str:
            copies.append(self.temporary_file())
            return copies[-1]

        listings = {source: Listing(source) for source in self.sources}
        for source, listing in listings.items():
            self.scan(source, listing, spool)
        catalog = self.catalog(listings)
        grouper = catalog.grouper()
        samples = {
            source: grouper.group(listing, source)
            for source, listing in listings.items()
            if self.group_by_key
        }
        return _ListedSources(listings, catalog, samples, grouper.features, copies)

    def create_shards(self) -> dict[str, tuple[int, int]]:
        listed = self._listed
        inputs = listed.samples if self.group_by_key else listed.listings
        return {source: (0, len(one)) for source, one in inputs.items()}

    def read_records(self, task: Task) -> Iterator[dict[str, Any]]:
        listed, source = self._listed, task.shard_name
        inputs = (listed.samples if self.group_by_key else listed.listings).get(source)
        check_range(task, {} if inputs is None else {source: (0, len(inputs))})
        blank = dict.fromkeys(self.metadata.column_names or ())
        join, loader = listed.catalog.join, Loader()
        row = functools.partial(
            file_row, labels=self._labels, folder_classes=listed.catalog.folder_classes
        )
        try:
            if self.group_by_key:
                for sample in listed.samples[source][task.start : task.end]:
                    yield blank | row(join(sample, source), loader.load_sample(sample))
            else:
                for member in listed.listings[source].members(task.start, task.end):
                    yield blank | row(join(member, source), loader.load(member))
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
        return {name: label for label, name in enumerate(self._listed.catalog.class_names)}

    @functools.cached_property
    def metadata(self) -> Metadata:
        import pyarrow as pa

        if self.group_by_key:
            files = dict.fromkeys(sorted(self._listed.features), pa.large_binary())
            columns = {"__key__": pa.string(), **files}
        else:
            columns = {"data": pa.large_binary(), "filename": pa.string()}
            columns |= {"label": pa.int64()} if self._labels else {}
        columns |= self._listed.catalog.feature_types
        return Metadata.of_table(pa.schema(columns), list(self._labels) or None)

    @property
    def skipped(self) -> Mapping[str, int]:
        return dict(sum((one.skipped for one in self._listed.listings.values()), Counter()))

    def fingerprint(self) -> str:
        annotations = [(storage.basename(file.path), file) for file in self.annotation_files()]
        files = [(name, *file[1:3]) for name, file in (*self.named_files(), *annotations)]
        return digest([self.group_by_key, self.selection.changed(), files])
