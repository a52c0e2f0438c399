"""Tars, zips and folders as sources. Tasks carry their files' places, so no worker lists them."""

from __future__ import annotations

import contextlib
import itertools
import os
from array import array
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, TypeVar, cast

from dataprep.conversion import planning
from dataprep.conversion.job import Converted, ConvertTask
from dataprep.conversion.runner import TaskRunner
from dataprep.conversion.sources import places, unfinished
from dataprep.conversion.sources.base import ChooseUnread, Masks, Workspace
from dataprep.conversion.sources.planned import PlannedSource
from dataprep.conversion.sources.reading import ReaderSource
from dataprep.conversion.tasks.classes import merge_classes
from dataprep.conversion.tasks.files import FileFeed, TaskFiles, UnitShare
from dataprep.history.ledger import Ledger
from dataprep.history.stamps import file_digests, smaller_sample_digests
from dataprep.progress import Progress
from dataprep.runtime.engines import ENGINES
from dataprep.units import unit_name
from readers.base import Unit, digest
from readers.datasets.manifest import has_manifest
from readers.errors import ChangedError, UsageError
from readers.files.base import FileReader
from readers.files.catalog import Catalog, FileUse
from readers.files.classes import KnownClasses
from readers.files.pairing import Grouper
from readers.inventory import kinds, split_folders
from readers.inventory.listing import Listing, ListingFullError, Member, Members, encode_name
from readers.inventory.samples import Item, split_name
from readers.inventory.split_folders import OwnSplits
from readers.io import access, owned, storage

if TYPE_CHECKING:
    import numpy as np

    from dataprep.history.matching import Match

T = TypeVar("T")

_FIRST_FILES = 256


class FileSource(ReaderSource[FileReader]):
    """The files or samples of archives or folders."""

    input_kinds = ("files", "samples")

    @staticmethod
    def name_reader(reader: FileReader) -> list[str]:
        return reader.sources

    def check_places(self) -> None:
        if self.request.options.split_key:
            raise UsageError("Files are split by their names, so leave --split-key out.")
        places.check_output_is_apart(self.request.output, self.reader.folders, may_be_one=False)

    def check_whole(self) -> None:
        reader = self.reader
        if any(unit.archive for unit in self.units.values()):
            unfinished.check_no_copy(self.named_places, [f.path for _, f in reader.named_files()])
            return
        # The reader has walked its folders, which may hold millions of files.
        names = (name for name, _ in reader.named_files())
        unfinished.check_names(names, lambda n: not reader.selection.reason_to_skip(encode_name(n)))
        if not reader.folders:
            unfinished.check_no_copy((), [file.path for _, file in reader.named_files()])

    def check_finished(self) -> None:
        unfinished.check_no_writer(self.request.source_names)
        files = [file for _, file in self.reader.named_files()]
        # Among loose files an empty one is an input, unless a table's files are all empty.
        if any(unit.archive for unit in self.units.values()) or not any(f.size for f in files):
            packed = (*kinds.ARCHIVES, *kinds.TABLES)
            empty = (file.path for file in files if not file.size)
            unfinished.check_not_empty(p for p in empty if kinds.kind_of_name(p) in packed)

    def make_scope(self, reader_options: Mapping[str, Any]) -> str:
        joined = [Unit.of_file(file).stamp for file in self.reader.annotation_files()]
        return digest([self.request.scope, joined, reader_options.get("annotations")])

    def count_skipped(self) -> Mapping[str, int]:
        return {}

    def list_inputs(
        self,
        workspace: Workspace,
        known_classes: Sequence[str] = (),
        choose_unread: ChooseUnread | None = None,
    ) -> ListedFiles:
        return ListedFiles(self, workspace, known_classes, choose_unread)


class ListedFiles(PlannedSource):
    """The files of the units that are to be read.

    One archive is listed here, by a thread that the tasks follow closely. Several are listed by
    the engine. Only the `Catalog`, of classes, split folders and annotations, waits for all files.
    """

    feed: FileFeed

    def __init__(
        self,
        source: FileSource,
        workspace: Workspace,
        known_classes: Sequence[str],
        choose_unread: ChooseUnread | None,
    ) -> None:
        super().__init__(source.request)
        reader, hook, options = source.reader, self.request.hook, self.request.options
        self.units, self._reader, self._engine = source.units, reader, workspace.engine
        self._folders, self._fingerprint = set(reader.folders), reader.fingerprint()
        self._inputs = "samples" if reader.group_by_key else "files"
        self._samples: dict[str, int] = {}
        self._is_batched = hook is not None and hook.form(self._inputs, options) == "batch"

        has_labels = hook is None or self._is_batched
        self._own_splits = own = source.own_splits()
        named = set(filter(None, split_folders.splits_of_files(self.units).values()))
        is_joined = reader.has_annotations or own.keeps(named)
        needs_catalog = is_joined or has_labels or reader.needs_catalog
        # An append knows the old units' classes already.
        if choose_unread and not (is_joined if options.append else needs_catalog):
            self.unread = choose_unread(self.context, None)
        self._listings = {name: Listing(name) for name in self.units if name not in self.unread}
        self._scanning = self._start_listing(workspace)
        if own is OwnSplits.IF_SEVERAL and not needs_catalog and self._begins_in_a_split():
            needs_catalog = True
            if self.unread and options.update:  # The unread units may be in other splits.
                self._listed(None)
                self.unread, self._listings = (), {name: Listing(name) for name in self.units}
                self._scanning = self._start_listing(workspace)

        is_first = options.append and not has_manifest(self.request.output)
        known = KnownClasses(options.classes or known_classes, bool(options.classes), is_first)
        catalog = self._make_catalog(known) if needs_catalog and self._listings else None
        self._catalog = catalog
        if catalog:
            self.splits, self.unmatched = tuple(catalog.splits), catalog.unmatched
        if catalog and has_labels and (catalog.class_names or not reader.group_by_key):
            kept = known.names if catalog.class_names or options.append or known.is_stated else ()
            merged = merge_classes(catalog.class_names, kept, fixed=known.is_stated)
            self.class_names = merged or None
        named_folders = frozenset(
            storage.basename(name)
            for name, unit in self.units.items()
            if name in self._folders and unit.root not in (None, name)
        )
        labels = {name: label for label, name in enumerate(self.class_names or ())}
        self.feed = FileFeed(labels, catalog.folder_classes if catalog else {}, named_folders)

    def _start_listing(self, workspace: Workspace) -> Future[None] | None:
        """List the units on the engine, or return the thread's work if that lists them here."""
        options, sources = self.request.options, list(self._listings)
        scratch = storage.join(workspace.folder, "inflated")
        if storage.is_remote(scratch) and not ENGINES[options.engine].is_remote:
            scratch = self._reader.temporary_file()
        owned.make_work_folder(scratch)
        workspace.cleanup.callback(owned.remove_tree, scratch)
        are_folders = all(unit.root is not None for unit in self.units.values())
        if len(sources) <= 1 or options.limit or are_folders:
            thread = workspace.cleanup.enter_context(ThreadPoolExecutor(1))
            workspace.cleanup.callback(self._stop_listing)
            return thread.submit(self._scan_here, scratch)
        listed = self._engine.run(_list_source, (self._reader, scratch), sources)
        for done, (number, listing) in enumerate(listed, 1):
            self._listings[sources[number]] = listing
            self.request.progress(Progress("Listing", done, len(sources), "archives"))
        return None

    def _begins_in_a_split(self) -> bool:
        """Return True if a split folder holds one of the first files of some unit.

        If none does, converting may start before the listing ends: a source whose splits show
        only later has too many files outside them to be accepted.
        """
        is_lone = len(self._listings) == 1
        while not self._listed(0.002 if is_lone else None) and self._files_listed() < _FIRST_FILES:
            pass
        firsts = (itertools.islice(one.names(), _FIRST_FILES) for one in self._listings.values())
        folders = {name.rpartition("/")[0] for names in firsts for name in names}
        return any(map(split_folders.split_of_folder, set("/".join(folders).split("/"))))

    def _check_unsplit(self) -> None:
        """Refuse a source in which several splits showed only after its first files."""
        if self._catalog is None and self._own_splits is OwnSplits.IF_SEVERAL:
            names = (name for listing in self._listings.values() for name in listing.names())
            found = split_folders.split_folders({name.rpartition("/")[0] for name in names})
            if len(set(found.values())) > 1:
                first = next(name for one in self._listings.values() for name in one.names())
                raise split_folders.in_no_split(first)

    def _stop_listing(self) -> None:
        for listing in self._listings.values():
            listing.limit = 0

    def _make_catalog(self, known: KnownClasses) -> Catalog:
        while not self._listed(0.2):
            self.request.progress(Progress("Listing", self._files_listed(), None, "files"))
        return self._reader.catalog(
            self._listings,
            own_splits=self._own_splits,
            use=FileUse.HOOK if self.request.hook else FileUse.RECORDS,
            known=known,
        )

    def _scan_here(self, scratch: str) -> None:
        limit, inputs = self.request.options.limit, 0
        with contextlib.suppress(ListingFullError):
            for source, listing in self._listings.items():
                # A sample's files may lie anywhere in its source, so that is listed whole.
                if limit and not self._reader.group_by_key:
                    listing.limit = limit
                self._reader.scan(source, listing, _spool_in(scratch))
                inputs += self._inputs_in(listing) if limit else 0
                if limit and inputs >= limit and not self._reader.has_annotations:
                    return

    def _files_listed(self) -> int:
        return sum(map(len, self._listings.values()))

    def _inputs_in(self, listing: Listing) -> int:
        if not self._reader.group_by_key:
            return len(listing)
        return len({split_name(member.name)[0] for member in listing.members()})

    def _listed(self, seconds: float | None) -> bool:
        """Wait up to `seconds`, and return True if the listing has ended. Raise its error."""
        try:
            return self._scanning is None or self._scanning.result(seconds) is None
        except TimeoutError:
            if self._scanning is not None and self._scanning.done():
                return self._listed(None)
            return False

    def estimate_inputs(self) -> int | None:
        if self._scanning is not None and not self._scanning.done():
            return None
        count = self._files_listed()
        if self._reader.group_by_key:  # Samples are counted unit by unit.
            samples = self._samples.copy()
            files = sum(len(self._listings[source]) for source in samples)
            count = sum(samples.values()) * count // max(files, 1)
        return min(count, self.request.options.limit or count) or None

    def count_by_unit(self) -> dict[str, int]:
        if self._reader.group_by_key:
            return self._samples
        return {source: len(listing) for source, listing in self._listings.items()}

    def context(self, unit: str) -> str:
        """Return what decides the names and splits of a unit's files, beside their own paths."""
        root = self.units[unit].root
        return "" if root is None else f"{root != unit:d}{unit in self._folders:d}"

    def items(self) -> Iterator[tuple[str, Iterable[Item]]]:
        """Yield each listed unit with its files or samples."""
        # Other machines see an inflated copy only once it is closed.
        is_remote = ENGINES[self.request.options.engine].is_remote
        if self._reader.group_by_key or len(self._listings) > 1 or is_remote:
            self._listed(None)
        grouper = self._catalog.grouper() if self._catalog else Grouper()
        left = self.request.options.limit
        for source, listing in self._listings.items():
            items: Iterable[Item] = itertools.chain.from_iterable(self._members(listing))
            if self._reader.group_by_key:
                items = grouper.group(listing, source)
                self._samples[source] = len(items)
            if self._catalog and (self._catalog.splits or self._reader.has_annotations):
                items = map(self._catalog.join, items, itertools.repeat(source))
            yield source, items if left is None else itertools.islice(items, left)
            if left is not None and (left := left - self.count_by_unit()[source]) <= 0:
                return

    def _members(self, listing: Listing) -> Iterator[Iterator[Member]]:
        """Yield the members in stretches, as the listing grows."""
        given, finished = 0, False
        while not finished:
            finished = self._listed(0.005 if given == len(listing) else 0)
            yield listing.members(given, given := len(listing))

    def _cut(self, wanted: Masks, granule: int) -> Iterator[TaskFiles]:
        starts: deque[tuple[int, str]] = deque()  # The number of each unit's first file.
        options, lengths = self.request.options, deque[int]()

        def files() -> Iterator[Item]:
            count = 0
            for unit, items in self.items():
                starts.append((count, unit))
                chosen = items if wanted is None else itertools.compress(items, wanted[unit])
                if self._is_batched:
                    chosen = planning.note_batches(chosen, options, lengths)
                for item in chosen:
                    count += 1
                    yield item

        end, cuts = 0, planning.cut_files(files(), options, granule)
        tasks = planning.end_with_batches(cuts, lengths) if self._is_batched else None
        for task, batches in tasks or zip(cuts, itertools.repeat([])):
            at, end, shares = end, end + len(task), []
            while at < end:
                while len(starts) > 1 and starts[1][0] <= at:
                    starts.popleft()
                unit, stop = starts[0][1], min(starts[1][0], end) if len(starts) > 1 else end
                shares.append(UnitShare(unit_name(unit), stop - at, self.units[unit].archive))
                at = stop
            # `Members` pickle several times as fast as a plain list.
            are_members = isinstance(task[0], Member)
            items = Members(cast("list[Member]", task)) if are_members else task
            yield TaskFiles(items, shares, batches)
        self._listed(None)
        self._check_unsplit()

    def batch_lengths(self) -> list[int]:
        tasks = self._cut(None, 1) if self._is_batched else ()
        return [length for files in tasks for length in files.batches]

    def find_zeroed(self) -> str | None:
        archives = (pair for pair in self._listings.items() if self.units[pair[0]].archive)
        return next((path for path, one in archives if unfinished.is_zeroed_tar(path, one)), None)

    def digests(self, chosen: Mapping[str, np.ndarray]) -> array[int]:
        return array("Q", self._read_each(file_digests, chosen))

    def smaller_digests(self, chosen: Mapping[str, np.ndarray]) -> list[list[int]]:
        are_samples = self._reader.group_by_key
        return list(self._read_each(smaller_sample_digests, chosen)) if are_samples else []

    def _read_each(
        self,
        read: Callable[[object, Sequence[Item]], Sequence[T]],
        chosen: Mapping[str, np.ndarray],
    ) -> Iterator[T]:
        """Run `read` on the workers, and yield its value for each file in the units' masks."""
        tasks = (files.items for files in self._cut(chosen, 1))
        found, total = {}, sum(int(mask.sum()) for mask in chosen.values())
        done = 0
        for number, values in self._engine.run(read, access.live(), tasks):
            found[number], done = values, done + len(values)
            self.request.progress(Progress("Comparing", done, total, "inputs"))
        return itertools.chain.from_iterable(found[number] for number in sorted(found))

    def tasks(self, wanted: Masks) -> Iterator[ConvertTask[TaskFiles]]:
        granule = planning.granule(self.request.hook, self._inputs, self.request.options)
        context = digest([self.class_names, sorted(self.feed.named_folders)])
        for number, files in enumerate(self._cut(wanted, granule)):
            yield ConvertTask(number, len(files.items), files, context=context)

    def skipped_by_unit(self) -> dict[str, Counter[str]]:
        return {source: +Counter(one.skipped) for source, one in self._listings.items()}

    def convert(self, runner: TaskRunner, wanted: Masks) -> Converted:
        converted = super().convert(runner, wanted)
        if self._reader.fingerprint() != self._fingerprint:
            raise ChangedError(
                "A source changed while it was read. Convert again with --overwrite."
            )
        return converted

    def find_new(self, ledgers: list[Ledger]) -> Match:
        from dataprep.history.file_matching import new_files

        return new_files(self, ledgers)

    def find_changed(self, ledgers: list[Ledger]) -> Match:
        from dataprep.history.file_matching import changed_files

        return changed_files(self, ledgers, set(map(unit_name, self.unread)))


def _spool_in(folder: str) -> Callable[[], str]:
    return lambda: storage.join(folder, os.urandom(8).hex())


def _list_source(shared: tuple[FileReader, str], source: str) -> Listing:
    reader, scratch = shared
    listing = Listing(source)
    reader.scan(source, listing, _spool_in(scratch))
    return listing
