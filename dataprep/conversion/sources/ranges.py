"""The driver's view of a table, a dataset or a plugin, with the methods of `FileSource`."""

from __future__ import annotations

import functools
import itertools
import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from dataprep.conversion import planning
from dataprep.conversion.job import ConvertTask, Job
from dataprep.conversion.tasks.inputs import record_editor
from dataprep.history.task import rows_digest
from dataprep.history.units import Fingerprint, TableFiles
from dataprep.progress import OnProgress, Progress
from dataprep.runtime.engines import ENGINES, Engine
from readers.base import Reader, Task, digest
from readers.datasets.dataset import DatasetReader
from readers.files import split_folders
from readers.schema import Schema, schema_to_json


class RangeSource:
    """Tables, datasets and plugins: workers get the reader, and each task ranges of it.

    wanted: where only some inputs are to be converted, a mask of them for each unit.
    """

    def __init__(
        self,
        reader: Reader,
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
        self._ranges: list[Task] = []
        self._digests: dict[Task, str] = {}
        self._only: Collection[str] | None = None
        self._total = 0

    def can_open_some(self, *, is_append: bool) -> bool:
        return True

    def prepare(self, known_classes: Sequence[str]) -> None:
        """Find the types and the classes. Those that the dataset has already keep their numbers."""
        reader, job, options = self._reader, self._job, self._job.options
        if isinstance(reader, TableFiles):
            # A lone file is surveyed sooner by this process's threads than by one local worker.
            is_shared = len(self.units) > 1 or ENGINES[options.engine].is_remote
            reader.prepare(self._run if is_shared else None)
        if isinstance(reader, DatasetReader):
            fixed = options.classes is not None
            job.renumber = record_editor(reader, options.classes or known_classes, fixed=fixed)
        job.reader, job.shard_splits = reader, self._shard_splits()
        self.class_names = reader.metadata.class_names

    def _run(
        self, function: Callable[[Any, Any], Any], shared: Any, items: Iterable[Any]
    ) -> Iterator[tuple[int, Any]]:
        items, call = list(items), functools.partial(_with_stores, function)
        for done, result in enumerate(self._engine.run(call, (self._job.stores, shared), items), 1):
            self._progress(Progress("Surveying", done, len(items), "tasks"))
            yield result

    def open(self, only: Collection[str] | None = None) -> None:
        """Plan these units, or all."""
        if only is not None:
            self._reader.expect_only(only)
        ranges = (task for task in self._reader.tasks() if only is None or task.shard_name in only)
        self._ranges, self._only = planning.first_records(ranges, self._job.options.limit), only

    def _shard_splits(self) -> dict[str, str]:
        reader, options = self._reader, self._job.options
        if isinstance(reader, DatasetReader) and reader.splits:
            if options.split_folders or not (options.is_split or options.flat):
                splits = reader.shard_splits()
                if unsplit := [name for name in self.units if name not in splits]:
                    raise split_folders.in_no_split(unsplit[0])
                return splits
            logging.getLogger("dataprep").warning(
                "The source's own splits (%s) are not kept, since %s is given.",
                *(", ".join(reader.splits), "--flat" if options.flat else "another rule"),
            )
        elif options.split_folders:
            return split_folders.shard_splits(list(self.units))
        elif isinstance(reader, TableFiles) and not options.is_split:
            split_folders.warn_of_split_folders(list(self.units))
        return {}

    def spans(self) -> dict[str, tuple[int, int]]:
        """The first row's number and the count of each unit that was opened."""
        spans = {name: (0, 0) for name in self.units if self._only is None or name in self._only}
        for task in self._ranges:
            first, count = spans.get(task.shard_name, (0, 0))
            spans[task.shard_name] = first if count else task.start, count + task.end - task.start
        return spans

    def counts(self) -> dict[str, int]:
        return {name: count for name, (_, count) in self.spans().items()}

    def context(self, unit: str) -> str:
        """A digest of what decides a unit's records beside its rows."""
        common, own = self._contexts
        return digest([common, self._job.shard_splits.get(unit), *(one.get(unit) for one in own)])

    @functools.cached_property
    def _contexts(self) -> tuple[str, list[Mapping[str, Any]]]:
        reader, metadata = self._reader, self._reader.metadata
        types = [(field.name, str(field.type)) for field in metadata.arrow_schema or ()]
        own: list[Mapping[str, Any]] = []
        if isinstance(reader, DatasetReader):
            classes = functools.cache(digest)
            own = [{k: classes(tuple(v or ())) for k, v in reader.shard_classes().items()}]
            own.append(reader.folder_values())
        return digest([types, schema_to_json(metadata.schema)]), own

    def digests(self, ranges: Iterable[Task]) -> Mapping[Task, str]:
        """The digests of these ranges as they are now, among others."""
        if unread := [task for task in dict.fromkeys(ranges) if task not in self._digests]:
            for done, (at, value) in enumerate(self._engine.run(rows_digest, self._reader, unread)):
                self._digests[unread[at]] = value
                self._progress(Progress("Comparing", done + 1, len(unread), "ranges"))
        return self._digests

    @property
    def total(self) -> int | None:
        return self._total

    def tasks(self) -> Iterator[ConvertTask]:
        reader, options, spans = self._reader, self._job.options, self.spans()
        groups = [[task] for task in self._ranges]
        if self.wanted is not None:
            groups = [
                planning.chosen_ranges(task, self.wanted[name], spans[name][0])
                for task in self._ranges
                if (name := task.shard_name) in self.wanted
            ]
        self._total = sum(task.end - task.start for group in groups for task in group)
        if type(reader).tasks is Reader.tasks:  # Other readers know which cuts read well.
            size = None
            if isinstance(reader, DatasetReader) and self._total:
                records = sum(shard.records for shard in reader.shards)
                if options.limit is None:
                    size = sum(shard.size for shard in reader.shards) * self._total // records
            step = planning.records_per_task(self._total, size, options)
            groups = list(planning.cut_ranges(itertools.chain(*groups), step))
        elif isinstance(reader, TableFiles) and self._job.hook is None:
            groups = planning.join_streams(groups, reader.streams())
        cuts = planning.cut_for_hook(self._job, list(filter(None, groups)))
        classes = digest(self.class_names)
        for number, (ranges, continues) in enumerate(cuts):
            names = list(dict.fromkeys(task.shard_name for task in ranges))
            stamps = [self.units[name].stamp if name in self.units else "" for name in names]
            yield ConvertTask(
                *(number, sum(task.end - task.start for task in ranges), ranges),
                continues=continues,
                stamp=digest([stamps, ranges]) if all(stamps) else "",
                context=digest([classes, *map(self.context, names)]),
            )

    def skipped(self) -> dict[str, Mapping[str, int]]:
        """What was passed over, by unit and reason. What belongs to no unit is under ""."""
        return {"": self._reader.skipped}

    def empty_schema(self) -> Schema | None:
        """A table with no rows still has its columns."""
        metadata, options = self._reader.metadata, self._job.options
        if self._job.hook is not None or metadata.arrow_schema is None or self._ranges:
            return None if self._job.hook else metadata.schema
        from dataprep.encoding.columns import schema_of

        return schema_of(metadata.arrow_schema, exact=options.exact, raw_arrays=options.raw_arrays)

    def close(self) -> None:
        """It holds nothing."""


def _with_stores(function: Callable[[Any, Any], Any], shared: tuple[Any, Any], item: Any) -> Any:
    """The stores' settings, which come first in `shared`, applied as they were unpickled."""
    return function(shared[1], item)
