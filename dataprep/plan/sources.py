"""The driver's view of a source: the pieces that it is cut into, and what it skipped."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor

from dataprep.execute.inputs import record_editor
from dataprep.plan import planning
from dataprep.plan.job import Job, Piece
from dataprep.progress import OnProgress, Progress
from dataprep.runtime.engines import Engine
from readers.base import Reader
from readers.datasets.dataset import DatasetReader
from readers.files.base import FileReader, Item, class_names
from readers.files.folder import FolderReader
from readers.files.listing import Listing, ListingFullError
from readers.files.samples import Grouper, split_name
from readers.io import storage


class RangeSource:
    """Tables, datasets and plugins: workers get the reader, and each piece ranges of it."""

    def __init__(self, reader: Reader, job: Job) -> None:
        self._reader, options = reader, job.options
        if isinstance(reader, DatasetReader):
            job.renumber = record_editor(
                reader, options.classes or (), fixed=options.classes is not None
            )
            if reader.splits and not options.is_split:
                job.shard_splits = reader.shard_splits()
        self._job = job
        ranges = planning.first_records(reader.tasks(), options.limit)
        self.total: int | None = sum(task.end - task.start for task in ranges)
        if type(reader).tasks is Reader.tasks:
            size = None
            if isinstance(reader, DatasetReader) and options.limit is None:
                size = sum(shard.size for shard in reader.shards)
            step = planning.records_per_task(self.total, size, options)
            self._groups = list(planning.cut_ranges(ranges, step))
        else:  # It knows which cuts read well.
            self._groups = [[task] for task in ranges]
        metadata = reader.metadata
        self.class_names = None if job.hook else metadata.class_names
        job.reader = reader

    def pieces(self) -> Iterator[Piece]:
        cuts = planning.cut_for_hook(self._job, self._groups)
        for number, (tasks, continues) in enumerate(cuts):
            inputs = sum(task.end - task.start for task in tasks)
            yield Piece(number, inputs, tasks, continues=continues)

    def skipped(self) -> Mapping[str, int]:
        return self._reader.skipped

    def close(self) -> None:
        """It holds nothing."""


class FileSource:
    """Tars, zips and folders: each piece carries its files' places, so no worker lists anything.

    One archive is listed here, by a thread that tasks follow closely. Several are listed by the
    engine.
    """

    def __init__(self, reader: FileReader, job: Job, engine: Engine, progress: OnProgress) -> None:
        self._reader, self._job = reader, job
        self._scratch = storage.join(job.folder, "inflated")
        self._threads = ThreadPoolExecutor(1)
        self._scanning: Future[None] | None = None
        self._samples: int | None = None
        self.class_names: list[str] | None = None
        options = job.options
        if storage.is_remote(job.folder) and options.engine == "local":
            self._scratch = reader.temporary_file()
        storage.make_folder(self._scratch)
        self._listings = [Listing(source) for source in reader.sources]
        if len(reader.sources) == 1 or options.limit or isinstance(reader, FolderReader):
            self._scanning = self._threads.submit(self._scan_here)
        else:
            listed = engine.run(_list_source, (reader, self._scratch), reader.sources)
            for done, (number, listing) in enumerate(listed, 1):
                self._listings[number] = listing
                progress(Progress("Listing", done, len(self._listings), "archives"))
        job.loader = reader.loader

    def number_classes(self, known: list[str], progress: OnProgress) -> None:
        """Give each class folder a label. Those that the dataset has already keep theirs."""
        if self._reader.group_by_key:
            return
        while not self._listed(0.2):
            progress(Progress("Listing", sum(map(len, self._listings)), None, "files"))
        names = list(dict.fromkeys([*known, *class_names(self._listings)]))
        self._job.labels = {name: label for label, name in enumerate(names)}
        self.class_names = names or None

    def _scan_here(self) -> None:
        limit = self._job.options.limit
        with contextlib.suppress(ListingFullError):
            for source, listing in zip(self._reader.sources, self._listings, strict=True):
                # A sample's files may lie anywhere in its source, so that is listed whole.
                if limit and not self._reader.group_by_key:
                    listing.limit = limit
                self._reader.scan(source, listing, _spool_in(self._scratch))
                if limit and self._inputs_listed() >= limit:
                    return

    def _inputs_listed(self) -> int:
        if not self._reader.group_by_key:
            return sum(map(len, self._listings))
        return sum(len({split_name(m.name)[0] for m in one.members()}) for one in self._listings)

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
        if self._reader.group_by_key:
            count = self._samples
        else:
            listed = self._scanning is None or self._scanning.done()
            count = sum(map(len, self._listings)) if listed else None
        return count and min(count, self._job.options.limit or count)

    def _items(self) -> Iterator[Item]:
        if self._reader.group_by_key:
            self._listed(None)
            grouper, seen, files = Grouper(), 0, 0
            for source, listing in zip(self._reader.sources, self._listings, strict=True):
                samples = grouper.group(listing.members(), source)
                seen, files = seen + len(samples), files + len(listing)
                self._samples = seen * sum(map(len, self._listings)) // max(files, 1)
                yield from samples
            return
        # Other machines see an inflated copy only once it is closed.
        if len(self._listings) > 1 or self._job.options.engine == "spark":
            self._listed(None)
        for listing in self._listings:
            given, finished = 0, False
            while not finished:
                finished = self._listed(0.005 if given == len(listing) else 0)
                yield from listing.members(given, given := len(listing))

    def pieces(self) -> Iterator[Piece]:
        items = itertools.islice(self._items(), self._job.options.limit)
        granule = planning.granule(self._job, "samples" if self._reader.group_by_key else "files")
        for number, files in enumerate(planning.cut_files(items, self._job.options, granule)):
            yield Piece(number, len(files), files)
        self._listed(None)

    def skipped(self) -> Mapping[str, int]:
        return dict(sum((listing.skipped for listing in self._listings), Counter()))

    def close(self) -> None:
        for listing in self._listings:
            listing.limit = 0
        self._threads.shutdown()
        storage.remove_tree(self._scratch)


def _spool_in(folder: str) -> Callable[[], str]:
    return lambda: storage.join(folder, os.urandom(8).hex())


def _list_source(shared: tuple[FileReader, str], source: str) -> Listing:
    reader, scratch = shared
    listing = Listing(source)
    reader.scan(source, listing, _spool_in(scratch))
    return listing
