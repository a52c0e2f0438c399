"""The driver's view of a source of files: its units, its tasks, and what it skipped.

A source is made without reading anything. `prepare` and `open` then list it, and `tasks` may be
called any number of times after that.
"""

from __future__ import annotations

import contextlib
import itertools
import os
from array import array
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from dataprep.conversion import planning
from dataprep.conversion.job import ConvertTask, Job, UnitShare
from dataprep.conversion.tasks.classes import merge_classes
from dataprep.history.task import file_digests
from dataprep.history.units import Fingerprint, unit_name
from dataprep.progress import OnProgress, Progress
from dataprep.runtime.engines import ENGINES, Engine
from readers.base import digest
from readers.datasets.manifest import JOB_FILE
from readers.files.base import FileReader
from readers.files.catalog import Catalog
from readers.files.folder import FolderReader
from readers.inventory.listing import Listing, ListingFullError, Member, Members
from readers.inventory.samples import Grouper, Item, split_name
from readers.io import owned, storage
from readers.schema import Schema


class FileSource:
    """Tars, zips and folders: each task carries its files' places, so no worker lists anything.

    One archive is listed here, by a thread that tasks follow closely. Several are listed by the
    engine.

    wanted: where only some inputs are to be converted, a mask of them for each unit.
    """

    def __init__(
        self,
        reader: FileReader,
        units: dict[str, Fingerprint],
        job: Job,
        engine: Engine,
        progress: OnProgress,
    ) -> None:
        self.units = units
        self.wanted: Mapping[str, Any] | None = None
        self.class_names: list[str] | None = None
        self.unmatched: dict[str, int] = {}
        self._reader, self._job, self._engine, self._progress = reader, job, engine, progress
        self._inputs = "samples" if reader.group_by_key else "files"
        self._has_labels = job.hook is None or job.hook.form(self._inputs, job.options) == "batch"
        self._needs_catalog = self._has_labels or reader.needs_catalog or job.options.split_folders
        self._scratch = storage.join(job.folder, "inflated")
        if storage.is_remote(job.folder) and not ENGINES[job.options.engine].is_remote:
            self._scratch = reader.temporary_file()
        self._threads = ThreadPoolExecutor(1)
        self._scanning: Future[None] | None = None
        self._catalog: Catalog | None = None
        self._listings: dict[str, Listing] = {}
        self._samples: dict[str, int] = {}
        self._known_classes: Sequence[str] = ()
        self._is_annotated = reader.has_annotations
        self._folders = set(reader.folders)

    def can_open_some(self, *, is_append: bool) -> bool:
        """Whether the records of some units can be made without listing the others."""
        is_joined = self._is_annotated or self._job.options.split_folders
        return not (is_joined if is_append else self._needs_catalog)

    def prepare(self, known_classes: Sequence[str]) -> None:
        """Classes that the dataset has already keep their numbers."""
        self._known_classes = known_classes

    def open(self, only: Collection[str] | None = None) -> None:
        """List these units, or all."""
        reader, job = self._reader, self._job
        job.loader = reader.loader
        job.named_folders = frozenset(
            storage.basename(unit)
            for unit, one in self.units.items()
            if unit in self._folders and one.root not in (None, unit)
        )
        storage.make_folder(self._scratch)
        sources = [source for source in reader.sources if only is None or source in only]
        self._listings = {source: Listing(source) for source in sources}
        if len(sources) <= 1 or job.options.limit or isinstance(reader, FolderReader):
            self._scanning = self._threads.submit(self._scan_here)
        else:
            listed = self._engine.run(_list_source, (reader, self._scratch), sources)
            for done, (number, listing) in enumerate(listed, 1):
                self._listings[sources[number]] = listing
                self._progress(Progress("Listing", done, len(sources), "archives"))
        if self._needs_catalog and sources:
            self._make_catalog()

    def _make_catalog(self) -> None:
        job, options = self._job, self._job.options
        while not self._listed(0.2):
            self._progress(Progress("Listing", self._files_listed(), None, "files"))
        self._catalog = catalog = self._reader.catalog(
            self._listings, split_folders=options.split_folders, keep_splits=options.is_split
        )
        job.folder_splits, self.unmatched = catalog.splits, catalog.unmatched
        if self._has_labels and (catalog.class_names or not self._reader.group_by_key):
            fixed = options.classes is not None
            known = options.classes or self._known_classes
            names = merge_classes(catalog.class_names, known, fixed=fixed)
            job.labels = {name: label for label, name in enumerate(names)}
            self.class_names = names or None

    def _scan_here(self) -> None:
        limit, inputs = self._job.options.limit, 0
        with contextlib.suppress(ListingFullError):
            for source, listing in self._listings.items():
                # A sample's files may lie anywhere in its source, so that is listed whole.
                if limit and not self._reader.group_by_key:
                    listing.limit = limit
                self._reader.scan(source, listing, _spool_in(self._scratch))
                inputs += self._inputs_in(listing) if limit else 0
                if limit and inputs >= limit and not self._is_annotated:
                    return

    def _files_listed(self) -> int:
        return sum(map(len, self._listings.values()))

    def _inputs_in(self, listing: Listing) -> int:
        if not self._reader.group_by_key:
            return len(listing)
        return len({split_name(member.name)[0] for member in listing.members()})

    def _listed(self, seconds: float | None) -> bool:
        """Wait that long for the listing to end. Its error is raised here."""
        try:
            return self._scanning is None or self._scanning.result(seconds) is None
        except TimeoutError:
            if self._scanning is not None and self._scanning.done():
                return self._listed(None)
            return False

    @property
    def total(self) -> int | None:
        """Samples are counted unit by unit, so until the last their number is an estimate."""
        if self.wanted is not None:
            return sum(int(mask.sum()) for mask in self.wanted.values())
        if self._scanning is not None and not self._scanning.done():
            return None
        count = self._files_listed()
        if self._reader.group_by_key:
            samples = self._samples.copy()
            files = sum(len(self._listings[source]) for source in samples)
            count = sum(samples.values()) * count // max(files, 1)
        return min(count, self._job.options.limit or count) or None

    def counts(self) -> dict[str, int]:
        """The inputs of each unit that was opened, once `items` has given them all."""
        if self._reader.group_by_key:
            return self._samples
        return {source: len(listing) for source, listing in self._listings.items()}

    def context(self, unit: str) -> str:
        """What decides the names and splits of a unit's files, beside their own paths."""
        root = self.units[unit].root
        return "" if root is None else f"{root != unit:d}{unit in self._folders:d}"

    def items(self) -> Iterator[tuple[str, Iterable[Item]]]:
        """Each unit with its inputs, wanted or not."""
        # Other machines see an inflated copy only once it is closed.
        is_remote = ENGINES[self._job.options.engine].is_remote
        if self._reader.group_by_key or len(self._listings) > 1 or is_remote:
            self._listed(None)
        grouper, left = Grouper(), self._job.options.limit
        for source, listing in self._listings.items():
            items: Iterable[Item] = self._members(listing)
            if self._reader.group_by_key:
                items = grouper.group(listing.members(), source)
                self._samples[source] = len(items)
            if self._catalog and (self._catalog.splits or self._is_annotated):
                items = map(self._catalog.join, items, itertools.repeat(source))
            yield source, items if left is None else itertools.islice(items, left)
            if left is not None and (left := left - self.counts()[source]) <= 0:
                return

    def _members(self, listing: Listing) -> Iterator[Item]:
        given, finished = 0, False
        while not finished:
            finished = self._listed(0.005 if given == len(listing) else 0)
            yield from listing.members(given, given := len(listing))

    def _cut(
        self, wanted: Mapping[str, Any] | None, granule: int
    ) -> Iterator[tuple[list[Item], tuple[UnitShare, ...]]]:
        starts: deque[tuple[int, str]] = deque()  # The number of each unit's first file.

        def files() -> Iterator[Item]:
            count = 0
            for unit, items in self.items():
                starts.append((count, unit))
                for item in items if wanted is None else itertools.compress(items, wanted[unit]):
                    count += 1
                    yield item

        end = 0
        for task in planning.cut_files(files(), self._job.options, granule):
            at, end, shares = end, end + len(task), []
            while at < end:
                while len(starts) > 1 and starts[1][0] <= at:
                    starts.popleft()
                unit, stop = starts[0][1], min(starts[1][0], end) if len(starts) > 1 else end
                shares.append(UnitShare(unit_name(unit), stop - at, self.units[unit].archive))
                at = stop
            content: Any = task
            content = Members(content) if isinstance(task[0], Member) else task
            yield content, tuple(shares)
        self._listed(None)

    def digests(self, chosen: Mapping[str, Any]) -> array[int]:
        """The digests of the files in a mask for each unit."""
        tasks = (files for files, _ in self._cut(chosen, 1))
        found, total = {}, sum(int(mask.sum()) for mask in chosen.values())
        done = 0
        for number, digests in self._engine.run(file_digests, self._job.stores, tasks):
            found[number], done = digests, done + len(digests)
            self._progress(Progress("Comparing", done, total, "inputs"))
        return array("Q", b"".join(found[number] for number in sorted(found)))

    def tasks(self) -> Iterator[ConvertTask]:
        cuts = self._cut(self.wanted, planning.granule(self._job, self._inputs))
        context = digest([self.class_names, sorted(self._job.named_folders)])
        for number, (files, shares) in enumerate(cuts):
            yield ConvertTask(number, len(files), files, units=shares, context=context)

    def skipped(self) -> dict[str, Mapping[str, int]]:
        """What was passed over, by unit and reason."""
        return {source: +Counter(one.skipped) for source, one in self._listings.items()}

    def empty_schema(self) -> Schema | None:
        return None

    def close(self) -> None:
        for listing in self._listings.values():
            listing.limit = 0
        self._threads.shutdown()
        # Outside staging, the folder goes with the temporary folder that it lies in.
        job_file = storage.join(storage.parent(self._job.folder), storage.basename(JOB_FILE))
        owned.remove_tree(self._scratch, proof=job_file)


def _spool_in(folder: str) -> Callable[[], str]:
    return lambda: storage.join(folder, os.urandom(8).hex())


def _list_source(shared: tuple[FileReader, str], source: str) -> Listing:
    reader, scratch = shared
    listing = Listing(source)
    reader.scan(source, listing, _spool_in(scratch))
    return listing
