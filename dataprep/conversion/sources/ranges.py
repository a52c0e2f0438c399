"""Tables, datasets and plugins as sources: workers get the reader, and each task ranges of it."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, runtime_checkable

from dataprep.conversion import planning
from dataprep.conversion.job import Converted, ConvertTask, TaskResult
from dataprep.conversion.runner import TaskRunner
from dataprep.conversion.sources import places, unfinished
from dataprep.conversion.sources.base import ChooseUnread, Masks, Workspace
from dataprep.conversion.sources.planned import PlannedSource
from dataprep.conversion.sources.reading import R, ReaderSource
from dataprep.conversion.stages import stages_for
from dataprep.conversion.tasks.classes import merge_classes, unify_classes
from dataprep.conversion.tasks.rows import RangeFeed, stamp_ranges
from dataprep.history import contents
from dataprep.history.contents import HashedFile
from dataprep.history.ledger import Ledger
from dataprep.progress import Progress
from dataprep.runtime.engines import ENGINES, Engine
from dataprep.runtime.processes import usable_cores
from dataprep.units import public_name, unit_name
from readers.base import Reader, Task, digest
from readers.datasets.dataset import DatasetReader
from readers.datasets.folder_keys import folder_keys
from readers.datasets.manifest import has_manifest, read_manifest
from readers.datasets.origin import origins
from readers.datasets.versions import without_version
from readers.errors import ChangedError, UsageError
from readers.inventory import split_folders
from readers.inventory.contents import FileContent
from readers.inventory.split_folders import OwnSplits
from readers.io import access, storage
from readers.io.sources import expand_sources
from readers.schema import Schema, schema_to_json

if TYPE_CHECKING:
    import pyarrow as pa

    from dataprep.history.matching import Match
    from readers.tables.files import FileTableReader

S = TypeVar("S")
T = TypeVar("T")
V = TypeVar("V")


@runtime_checkable
class TableFiles(Protocol):
    """Recognises a table in files, whose class would import pyarrow into every conversion."""

    def input_files(self) -> object: ...

    def streams(self) -> object: ...


class RangeSource(ReaderSource[R]):
    """Any reader, through the interface that all readers have."""

    input_kinds = ("rows", "records")
    is_in_files = False  # Whether a unit stays the same under another name.

    def list_inputs(
        self,
        workspace: Workspace,
        known_classes: Sequence[str] = (),
        choose_unread: ChooseUnread | None = None,
    ) -> ListedRanges:
        feed = self.make_feed(workspace.engine, known_classes)
        return ListedRanges(self, feed, workspace.engine, choose_unread)

    def make_feed(self, engine: Engine, known_classes: Sequence[str]) -> RangeFeed:
        """Settle the reader's types and classes, and return what the workers read it with."""
        splits = split_folders.shard_splits(self.unit_splits(), self.own_splits())
        return RangeFeed(self.reader, splits)

    def unit_splits(self) -> Mapping[str, str | None]:
        """Return the split that the source puts each unit in."""
        is_named = self.is_in_files or self.request.options.split_folders
        return split_folders.splits_of_files(list(self.units)) if is_named else {}

    def unit_facts(self) -> list[Mapping[str, object]]:
        """Return whatever else decides a unit's records, each as a mapping from the units."""
        return []

    def conventions(self, unit: str) -> list[object]:
        """Return what the other units decided about the values of this one, beside their types."""
        return []

    def check_units_lasted(self, earlier: Iterable[str]) -> None:
        """Refuse an append whose new units may hold the records of `earlier` ones."""

    def hash_files(
        self, engine: Engine, units: Collection[str], earlier: Iterable[FileContent]
    ) -> dict[str, HashedFile]:
        """Hash the bytes of those `units` that are a table's files."""
        return {}

    def adopt_drafts(
        self, tasks: Iterable[ConvertTask[list[Task]]], runner: TaskRunner
    ) -> dict[str, TaskResult]:
        """Return the results of those tasks that were converted during the listing."""
        return {}

    def group_ranges(self, groups: list[list[Task]]) -> list[tuple[list[Task], bool]]:
        """Turn the reader's tasks into ours. Return each with whether it continues the last."""
        hook, options = self.request.hook, self.request.options
        inputs = "records" if self.reader.metadata.arrow_schema is None else "rows"
        if type(self.reader).tasks is Reader.tasks:  # Other readers know which cuts read well.
            rows = sum(map(planning.count_rows, groups))
            step = planning.records_per_task(rows, self.estimate_bytes(rows), options)
            step = planning.round_up(step, planning.granule(hook, inputs, options))
            groups = list(planning.cut_ranges(itertools.chain(*groups), step))
        elif hook:
            return planning.cut_for_hook(groups, hook, inputs, options)
        return [(group, False) for group in groups]

    def estimate_bytes(self, rows: int) -> int | None:
        """Return about the size that so many of the source's records have in shards, if known."""
        return None

    def check_folders(self, *, may_be_output: bool, enters: Callable[[str], bool] = bool) -> None:
        if not self.is_callers:
            names = dict.fromkeys(map(without_version, self.request.source_names))
            folders = filter(storage.is_folder, expand_sources(list(names)))
            output = self.request.output
            places.check_output_is_apart(output, folders, may_be_one=may_be_output, enters=enters)


class TableSource(RangeSource["FileTableReader"]):
    """A table in files, whose types may have to be found by surveying them all."""

    is_in_files = True

    @staticmethod
    def name_reader(reader: FileTableReader) -> list[str]:
        return [file.path for file in reader.input_files()]

    def check_places(self) -> None:
        self.check_folders(may_be_output=False, enters=self.reader.folders.enters)

    def check_whole(self) -> None:
        files = self.name_reader(self.reader)
        unfinished.check_no_copy(self.named_places, files, self.reader.folders.walk)

    def check_finished(self) -> None:
        folders = self.reader.folders
        unfinished.check_no_writer(self.request.source_names, folders.walk, folders.enters)
        unfinished.check_not_empty(file.path for file in self.reader.input_files() if not file.size)

    def origin(self) -> dict[str, object]:
        return self.reader.origin()

    def list_inputs(
        self,
        workspace: Workspace,
        known_classes: Sequence[str] = (),
        choose_unread: ChooseUnread | None = None,
    ) -> ListedRanges:
        self._configure_reader()
        self._drafts: list[TaskResult] | None = None
        if workspace.open_runner and self._may_have_drafts():
            self._drafts = self._make_drafts(workspace.engine, workspace.open_runner)
        return super().list_inputs(workspace, known_classes, choose_unread)

    def _may_have_drafts(self) -> bool:
        """Return True for a text table whose tasks' parts depend on their own rows alone."""
        options = self.request.options
        if self.request.hook or self.is_callers or options.limit:
            return False
        from readers.tables.text.early import READERS

        # A stage that moves records may begin in the tasks, and need their numbers.
        return type(self.reader) in READERS and not any(s.hindrance for s in stages_for(options))

    def _make_drafts(
        self, engine: Engine, open_runner: Callable[[tuple[str, ...]], TaskRunner]
    ) -> list[TaskResult]:
        from dataprep.conversion.sources import drafts

        options = self.request.options
        count_workers = engine.default_ranks if ENGINES[options.engine].is_remote else usable_cores
        if len(self.units) < 2 or not drafts.can_share_out(
            self.reader, options.workers or count_workers()
        ):
            return []
        feed = super().make_feed(engine, ())
        runner = open_runner(tuple(dict.fromkeys(feed.shard_splits.values())))
        run = functools.partial(_run, engine)
        return drafts.make_drafts(self.reader, feed, self.units, runner, run)

    def adopt_drafts(
        self, tasks: Iterable[ConvertTask[list[Task]]], runner: TaskRunner
    ) -> dict[str, TaskResult]:
        if self._drafts is None:
            return {}
        from dataprep.conversion.sources.drafts import adopt_drafts

        return adopt_drafts(self._drafts, tasks, self.reader, runner)

    def _configure_reader(self) -> None:
        options, output = self.request.options, self.request.output
        if (options.update or options.append) and has_manifest(output):
            # The folders that made a key text, such as month=09, may have been dropped since.
            for origin in origins(read_manifest(output)):
                self.reader.folders.text_keys.update(origin.get("text_keys", ()))
        if options.on_error == "skip" and not self.is_callers:  # The caller may read theirs again.
            vars(self.reader)["skips_bad_lines"] = True

    def make_feed(self, engine: Engine, known_classes: Sequence[str]) -> RangeFeed:
        options = self.request.options
        # A lone file is surveyed sooner by this process's threads than by one local worker.
        is_shared = len(self.units) > 1 or ENGINES[options.engine].is_remote
        self.reader.prepare(functools.partial(self._survey, engine) if is_shared else None)
        if getattr(reader := self.reader, "file_classes", None) and hasattr(reader, "class_names"):
            known, found = options.classes or known_classes, reader.metadata.class_names or []
            if list(known) != found[: len(known)] or options.classes:
                reader.class_names = merge_classes(found, known, fixed=bool(options.classes))
        return super().make_feed(engine, known_classes)

    def unit_splits(self) -> Mapping[str, str | None]:
        return self.reader.file_splits()

    def unit_facts(self) -> list[Mapping[str, object]]:
        stated, cached = getattr(self.reader, "stated_classes", {}), functools.cache(digest)
        return [{path: cached(names) for path, names in stated[f].items()} for f in sorted(stated)]

    def conventions(self, unit: str) -> list[object]:
        return self.reader.conventions(unit)

    def hash_files(
        self, engine: Engine, units: Collection[str], earlier: Iterable[FileContent]
    ) -> dict[str, HashedFile]:
        from readers.tables.binary import BinaryTableReader

        options, reader = self.request.options, self.reader
        files = [file for file in reader.input_files() if file.path in units]
        # Only an append pays for bytes that would otherwise be read in part, or downloaded once.
        is_slow = reader.columns or any(storage.is_remote(file.path) for file in files)
        is_costly = options.limit or (is_slow and isinstance(reader, BinaryTableReader))
        if options.flat or (is_costly and not options.append):
            return {}
        sizes, surveyed = contents.index_sizes(earlier), reader.contents()
        hashed = {  # The survey has the digests of whole files, and none of their beginnings.
            path: HashedFile(content, [])
            for path, content in surveyed.items()
            if path in units and not sizes.keys() & {"", content.head}
        }
        groups = contents.group_files(file for file in files if file.path not in hashed)
        for _, more in self._survey(engine, contents.hash_files, sizes, groups) if groups else ():
            hashed |= more
        return hashed

    def _survey(
        self, engine: Engine, function: Callable[[S, T], V], shared: S, items: Iterable[T]
    ) -> Iterator[tuple[int, V]]:
        items = list(items)
        for done, result in enumerate(_run(engine, function, shared, items), 1):
            self.request.progress(Progress("Surveying", done, len(items), "tasks"))
            yield result

    def group_ranges(self, groups: list[list[Task]]) -> list[tuple[list[Task], bool]]:
        if self.request.hook is None:
            groups = planning.join_streams(groups, self.reader.streams())
        return super().group_ranges(groups)


def _run(
    engine: Engine, function: Callable[[S, T], V], shared: S, items: Iterable[T]
) -> Iterator[tuple[int, V]]:
    return engine.run(
        functools.partial(_call_with_stores, function), (access.live(), shared), items
    )


def _call_with_stores(function: Callable[[S, T], V], shared: tuple[object, S], item: T) -> V:
    """Call the function. The stores' settings, first in `shared`, applied when it was unpickled."""
    return function(shared[1], item)


class DatasetSource(RangeSource[DatasetReader]):
    """Shards, whose records bring their own splits and class numbers."""

    is_in_files = True

    @staticmethod
    def name_reader(reader: DatasetReader) -> list[str]:
        return list(reader.manifests or reader.checksums())

    def check_whole(self) -> None:
        if not self.reader.manifests:
            unfinished.check_no_copy(self.named_places, self.units)

    def check_finished(self) -> None:
        if not self.reader.manifests:
            unfinished.check_no_writer(self.request.source_names)

    def check_places(self) -> None:
        self.check_folders(may_be_output=True)
        output = self.request.output
        if not places.lies_in(output, self.reader.checksums()):
            return
        if self.request.options.update and self.reader.manifests:
            raise UsageError(f"{output} can't be updated from itself. Give --overwrite.")
        if not places.lies_in(output, map(without_version, self.request.source_names)):
            raise UsageError(
                f"The source's pattern also matches the output {output}, which would be read "
                "back in. Put the output elsewhere."
            )

    def make_feed(self, engine: Engine, known_classes: Sequence[str]) -> RangeFeed:
        reader, fixed = self.reader, self.request.options.classes
        edits = [
            unify_classes(reader, fixed or known_classes, fixed=fixed is not None),
            folder_keys(reader, required=True),
            reader.columns and functools.partial(_select_columns, reader),
        ]
        splits = split_folders.shard_splits(self.unit_splits(), self.own_splits())
        return RangeFeed(reader, splits, [edit for edit in edits if callable(edit)])

    def own_splits_by_default(self) -> OwnSplits:
        # A dataset keeps even a lone split.
        return OwnSplits.ALWAYS if self.reader.splits else super().own_splits_by_default()

    def check_units_lasted(self, earlier: Iterable[str]) -> None:
        names = set(earlier)
        for root, manifest in self.reader.manifests.items():
            gone = names - {unit_name(storage.join(root, one.path)) for one in manifest.shards}
            was_had = any(name.startswith(public_name(f"{root}/")) for name in gone)
            if was_had and manifest.commit.action in ("update", "append", "restore"):
                raise ChangedError(
                    f"{root} has moved records into other shards since it was appended to "
                    f"{self.request.output}, so they would be repeated. Give --update, with all "
                    "the dataset's sources."
                )

    def unit_splits(self) -> Mapping[str, str | None]:
        listed = self.reader.shard_splits()
        if self.reader.splits or len(set(listed.values())) > 1:
            return {name: listed.get(name) for name in self.units}
        return super().unit_splits()

    def unit_facts(self) -> list[Mapping[str, object]]:
        cached = functools.cache(digest)
        classes = {k: cached(tuple(v or ())) for k, v in self.reader.shard_classes().items()}
        return [classes, self.reader.folder_values()]

    def estimate_bytes(self, rows: int) -> int | None:
        if not rows or self.request.options.limit is not None:
            return None
        shards = self.reader.shards
        return sum(shard.size for shard in shards) * rows // sum(one.records for one in shards)


def _select_columns(reader: DatasetReader, shard: str, records: pa.Array) -> pa.Array:
    from dataprep.encoding.columns import select_columns
    from readers.examples import infer_schema

    if (schema := reader.metadata.schema) is None:
        schema = {n: f for n, f in infer_schema(records).items() if n in (reader.columns or ())}
    return select_columns(records, schema)


class ListedRanges(PlannedSource):
    """The ranges of the units that are to be read."""

    feed: RangeFeed

    def __init__(
        self,
        source: RangeSource[Any],
        feed: RangeFeed,
        engine: Engine,
        choose_unread: ChooseUnread | None,
    ) -> None:
        super().__init__(source.request)
        self.feed, self.units, self._source, self._engine = feed, source.units, source, engine
        reader, metadata = feed.reader, feed.reader.metadata
        self.class_names, self.feature_classes = metadata.class_names, metadata.feature_classes
        self.splits = tuple(dict.fromkeys(feed.shard_splits.values()))
        types = [(field.name, str(field.type)) for field in metadata.arrow_schema or ()]
        self._types = digest([types, schema_to_json(metadata.schema)])
        self._facts = [feed.shard_splits, *source.unit_facts()]
        self._digests: dict[Task, str] = {}
        self._hashed: dict[str, HashedFile] | None = None
        self.is_in_files = source.is_in_files
        hook, inputs = self.request.hook, "records" if metadata.arrow_schema is None else "rows"
        self.is_batched = bool(hook and hook.form(inputs, self.request.options) == "batch")
        self.unread = choose_unread(self.context, self.class_names) if choose_unread else ()
        if self.unread:
            reader.expect_only(self.units.keys() - self.unread)
        ranges = (task for task in reader.tasks() if task.shard_name not in self.unread)
        self._ranges = planning.first_records(ranges, self.request.options.limit)
        self._rows = planning.count_rows(self._ranges)

    def context(self, unit: str) -> str:
        types = digest([self._types, *(facts.get(unit) for facts in self._facts)])
        return f"{types} {digest(more)}" if (more := self._source.conventions(unit)) else types

    def spans(self) -> dict[str, tuple[int, int]]:
        """Return the first row's number and the row count of each listed unit."""
        spans = {name: (0, 0) for name in self.units if name not in self.unread}
        for task in self._ranges:
            first, count = spans.get(task.shard_name, (0, 0))
            spans[task.shard_name] = first if count else task.start, count + task.end - task.start
        return spans

    def count_by_unit(self) -> dict[str, int]:
        return {name: count for name, (_, count) in self.spans().items()}

    def estimate_inputs(self) -> int:
        return self._rows

    def tasks(self, wanted: Masks) -> Iterator[ConvertTask[list[Task]]]:
        groups = [[task] for task in self._ranges]
        if wanted is not None:
            spans = self.spans()
            groups = [
                planning.chosen_ranges(task, wanted[task.shard_name], spans[task.shard_name][0])
                for task in self._ranges
            ]
        classes = digest(self.class_names)
        cuts = self._source.group_ranges(list(filter(None, groups)))
        for number, (ranges, continues) in enumerate(cuts):
            names = list(dict.fromkeys(task.shard_name for task in ranges))
            yield ConvertTask(
                *(number, planning.count_rows(ranges), ranges),
                continues=continues,
                stamp=stamp_ranges(ranges, self.units),
                context=digest([classes, *map(self.context, names)]),
            )

    def digests(self, ranges: Iterable[Task]) -> Mapping[Task, str]:
        """Read these ranges on the workers, and return their digests among earlier ones."""
        from dataprep.history.rows import range_digest

        if unread := [task for task in dict.fromkeys(ranges) if task not in self._digests]:
            found = self._engine.run(range_digest, self.feed.reader, unread)
            for done, (at, value) in enumerate(found, 1):
                self._digests[unread[at]] = value
                self.request.progress(Progress("Comparing", done, len(unread), "ranges"))
        return self._digests

    def _hash_files(self, earlier: Iterable[FileContent] = ()) -> dict[str, HashedFile]:
        if self._hashed is None:
            units = {name for name, (_, count) in self.spans().items() if count}
            self._hashed = self._source.hash_files(self._engine, units, earlier)
        return self._hashed

    def content(self, unit: str) -> FileContent | None:
        return file.content if (file := self._hash_files().get(unit)) else None

    def convert(self, runner: TaskRunner, wanted: Masks) -> Converted:
        self._hash_files()  # Reading the rows then checks that the files stayed as they were.
        self.ready = self._source.adopt_drafts(self.tasks(wanted), runner)
        return super().convert(runner, wanted)

    def find_new(self, ledgers: list[Ledger]) -> Match:
        from dataprep.history.known_units import new_rows

        earlier = (one.content for ledger in ledgers for one in ledger.units.values())
        match = new_rows(self, ledgers, self._hash_files(filter(None, earlier)))
        if match.inputs:
            self._source.check_units_lasted(name for ledger in ledgers for name in ledger.units)
        return match

    def find_changed(self, ledgers: list[Ledger]) -> Match:
        from dataprep.history.row_matching import changed_rows

        return changed_rows(self, ledgers, set(map(unit_name, self.unread)))

    def table_schema(self) -> pa.Schema | None:
        return self.feed.reader.metadata.arrow_schema

    def empty_schema(self) -> Schema | None:
        metadata, options = self.feed.reader.metadata, self.request.options
        if self.request.hook is not None or metadata.arrow_schema is None or self._ranges:
            return None if self.request.hook else metadata.schema
        from dataprep.encoding.columns import schema_of

        return schema_of(metadata.arrow_schema, **options.encoding)
