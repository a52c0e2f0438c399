"""The base of the readers of tables that are stored as files. Each file is one shard.

A survey first finds every file's columns and parts. All files are then read with one schema, which
is wide enough for each and includes the columns of their `key=value` folders.
"""

from __future__ import annotations

import bisect
import collections
import contextlib
import itertools
import threading
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableSequence, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, TypeVar

import pyarrow as pa

from readers.arrow.casts import type_without_views, without_views
from readers.base import Paths, Task, Unit, check_count, check_range, digest
from readers.errors import DataprepError
from readers.inventory.contents import FileContent
from readers.inventory.scanning import FileSelection
from readers.inventory.split_folders import in_order, splits_of_files
from readers.inventory.stored import StoredFile
from readers.inventory.table_logs import check_named
from readers.io import storage
from readers.io.sources import source_list
from readers.options import parse_flag
from readers.tables.base import TableReader, check_columns, repeated
from readers.tables.folders import PartitionFolders
from readers.tables.listing import list_files
from readers.tables.partitions import PartitionFilter
from readers.tables.replay import Replay
from readers.wording import counted

TASK_BYTES = 32 << 20

# `run(function, shared, items)` gives each item's number and `function(shared, item)`.
ParallelMap = Callable[[Callable[[Any, Any], Any], Any, Iterable[Any]], Iterable[tuple[int, Any]]]

_planning = threading.RLock()


@dataclass
class TableFile:
    """A surveyed file of a table, divided into parts that can each be read alone.

    Attributes:
        first_rows: The number of each part's first row, and then the file's count of rows.
        sizes: The approximate bytes of each part once it is decoded.
        skipped: Counts of the rows that are left out, by reason.
        is_stream: Whether a row is reached only by decoding the file from its start.
        content: The digest of the file's bytes, if the survey read them all.
    """

    info: StoredFile
    schema: pa.Schema
    first_rows: MutableSequence[int]
    sizes: MutableSequence[int]
    skipped: collections.Counter[str] = field(default_factory=collections.Counter)
    is_stream: bool = False
    content: FileContent | None = None

    def parts(self, start: int, end: int) -> range:
        """Return the numbers of the parts that hold the rows from `start` up to `end`."""
        first = bisect.bisect_right(self.first_rows, start) - 1
        return range(first, bisect.bisect_left(self.first_rows, end) if start < end else first)


F = TypeVar("F", bound=TableFile)


@dataclass
class TablePlan(Generic[F]):
    """The result of surveying a table. `files`, `shards` and `partitions` are keyed by path."""

    files: dict[str, F]
    shards: dict[str, tuple[int, int]]
    partitions: dict[str, dict[str, pa.Scalar]]
    schema: pa.Schema
    skipped: dict[str, int]


class FileTableReader(TableReader, Generic[F]):
    """A reader of a table that is stored as files. Subclasses write `_survey` and `_read`.

    Args:
        union_columns: Whether to accept files that lack some columns, which are then null.
        partition: The partitions to read, such as `ds>=20240303`. By default all are read.
        members: Globs that choose which files of an archive are read.
        name_encoding: The encoding of the names in a zip.
    """

    title: ClassVar[str]
    suffixes: ClassVar[tuple[str, ...]]
    _options: object = None  # The options that only this format has.

    def __init__(
        self,
        uri: Paths,
        *,
        columns: str | Sequence[str] | None = None,
        as_vector: bool | str = False,
        union_columns: bool | str = False,
        partition: str | Sequence[str] = (),
        members: str | Sequence[str] = (),
        name_encoding: str = "utf-8",
    ) -> None:
        super().__init__(columns=columns, as_vector=as_vector)
        self._sources = [storage.normalize(source) for source in source_list(uri)]
        self.folders = PartitionFolders(self._sources, PartitionFilter(partition))
        self._union_columns = parse_flag("union_columns", union_columns)
        self._selection = FileSelection.parse(members=members, name_encoding=name_encoding)
        self._replay = Replay()
        self._listed: tuple[list[StoredFile], collections.Counter[str]] | None = None
        self._made_plan: TablePlan[F] | None = None
        self._limit: int | None = None

    @abstractmethod
    def _survey(
        self, files: list[StoredFile], run: ParallelMap | None, limit: int | None
    ) -> Sequence[F]:
        """Find each file's columns and parts. The survey may stop once it has `limit` rows.

        Work that takes a pass over the data goes through `run`, if that is given.
        """

    @abstractmethod
    def _read(self, file: F, names: list[str], start: int, end: int) -> Iterator[pa.RecordBatch]:
        """Yield the rows from `start` up to `end` of a file, with at least the columns `names`."""

    def input_files(self) -> list[StoredFile]:
        """Return the table's files, without surveying them."""
        with _planning:
            self._listed = self._listed or list_files(self.folders, self.suffixes, self._selection)
        return self._listed[0]

    def use_files(self, files: list[StoredFile]) -> None:
        """Make `files` the table's files, in place of those that the source's path names."""
        check_named([file.path for file in files if not file.archive])
        self._listed = files, collections.Counter()

    def origin(self) -> dict[str, Any]:
        """Return what a dataset records about the table, beside its path."""
        return {"text_keys": sorted(self.folders.text_keys)} if self.folders.text_keys else {}

    def expect_at_most(self, records: int) -> None:
        self._limit = max(records, 1)

    def prepare(self, run: ParallelMap | None = None) -> None:
        """Survey the files now instead of on first use. `run` spreads the work over processes."""
        with _planning:
            if self._made_plan is None and self._limit is not None:
                # What the first rows leave ambiguous or lack, later ones may settle.
                with contextlib.suppress(DataprepError):
                    self._made_plan = self._make_plan(None, self._limit)
            self._made_plan = self._made_plan or self._make_plan(run, None)

    def file_splits(self) -> dict[str, str | None]:
        """Return the split that each file's path states."""
        return splits_of_files([file.path for file in self.input_files()])

    def own_splits(self) -> list[str]:
        """Return the splits that the table's files are in."""
        return in_order(filter(None, self.file_splits().values()))

    def streams(self) -> set[str]:
        """Return the shards that can only be read from their start, and so suit one process."""
        return {path for path, file in self._plan.files.items() if file.is_stream}

    def conventions(self, path: str) -> list[object]:
        """Return what the whole table decides about a file's values, beside their types."""
        return []

    def contents(self) -> dict[str, FileContent]:
        """Return the digests of those files that the survey read whole."""
        return {path: file.content for path, file in self._plan.files.items() if file.content}

    def _read_as(self) -> str:
        files = self.input_files()
        if archives := {file.archive for file in files if file.archive}:
            return f"{self.title} in {counted(len(archives), archives.pop().kind)}"
        return f"{self.title} in {counted(len(files), 'file')}"

    @property
    def _plan(self) -> TablePlan[F]:
        if self._made_plan is None:
            self.prepare()
        assert self._made_plan
        return self._made_plan

    def _make_plan(self, run: ParallelMap | None, limit: int | None) -> TablePlan[F]:
        infos = self.input_files()
        assert self._listed
        skipped = self._listed[1].copy()
        files = {file.info.path: file for file in self._survey(infos, run, limit)}
        partitions = self.folders.values([info.path for info in infos])
        for file in files.values():
            skipped.update(file.skipped)
        schema = self.common_schema(files, partitions)
        shards = {path: (0, file.first_rows[-1]) for path, file in files.items()}
        return TablePlan(files, shards, partitions, schema, dict(+skipped))

    def common_schema(
        self, files: Mapping[str, F], partitions: Mapping[str, Mapping[str, pa.Scalar]]
    ) -> pa.Schema:
        """Return the schema that these files are read with, including their folders' columns."""
        schemas = {}
        for path, file in files.items():
            added = [(k, v.type) for k, v in partitions[path].items() if k not in file.schema.names]
            # Engines write empty files, without columns, for empty partitions.
            if file.first_rows[-1] or file.schema.names:
                schemas[path] = pa.schema([*file.schema, *added])
        return _common_schema(schemas, self.columns, self._union_columns)

    def source_schema(self) -> pa.Schema:
        return self._plan.schema

    @property
    def schema(self) -> pa.Schema:
        return self._plan.schema

    def create_shards(self) -> dict[str, tuple[int, int]]:
        return dict(self._plan.shards)

    @property
    def skipped(self) -> Mapping[str, int]:
        return self._plan.skipped

    def source_units(self) -> list[Unit]:
        return [Unit.of_file(storage.FileInfo(*file[:3])) for file in self.input_files()]

    def fingerprint(self) -> str:
        files = [file.info[:3] for file in self._plan.files.values()]
        return digest([type(self).__name__, files, str(self.schema), self.as_vector, self._options])

    def tasks(self, records_per_task: int | None = None) -> list[Task]:
        if records_per_task is not None:
            return super().tasks(records_per_task)
        return [
            Task(path, start, end)
            for path, file in self._plan.files.items()
            for start, end in itertools.pairwise(_task_bounds(file))
        ]

    def read_batches(self, task: Task) -> Iterator[pa.RecordBatch]:
        plan = self._plan
        check_range(task, plan.shards)
        file = plan.files[task.shard_name]
        stored = set(file.schema.names)
        names = [name for name in plan.schema.names if name in stored]
        count = 0
        for batch in self._read(file, names, task.start, task.end):
            count += batch.num_rows
            if batch.num_rows:
                yield conform(batch, plan.schema, task.shard_name, plan.partitions[task.shard_name])
        check_count(task, count)


def map_on_threads(
    function: Callable[[Any, Any], Any], shared: Any, items: Iterable[Any], threads: int = 16
) -> list[tuple[int, Any]]:
    """Act as a `ParallelMap` in this process, on threads that overlap a store's delays."""
    with ThreadPoolExecutor(threads) as pool:
        return list(enumerate(pool.map(function, itertools.repeat(shared), items)))


def _task_bounds(file: TableFile) -> list[int]:
    """Return the row numbers between a file's tasks, joining small parts and dividing huge ones."""
    cuts, gathered = [0], 0
    for (start, end), size in zip(itertools.pairwise(file.first_rows), file.sizes, strict=True):
        if gathered + size > 2 * TASK_BYTES:
            pieces = -(-size // (2 * TASK_BYTES))
            cuts += [start + (end - start) * piece // pieces for piece in range(pieces)]
            gathered = 0
        gathered += size
        if gathered >= TASK_BYTES:
            cuts.append(end)
            gathered = 0
    return sorted({*cuts, file.first_rows[-1]})


def _common_schema(
    schemas: dict[str, pa.Schema], columns: list[str] | None, union: bool
) -> pa.Schema:
    """Return one schema for the selected columns of all the files, or say why there is none.

    With `union`, a column may be missing from some files.
    """
    # Most tables have one schema in thousands of files, so each is looked at once.
    distinct = {schema.remove_metadata(): path for path, schema in reversed(schemas.items())}
    paths = set(distinct.values())
    schemas = {path: schema for path, schema in schemas.items() if path in paths}
    holders: dict[str, dict[str, pa.DataType]] = collections.defaultdict(dict)
    for path, schema in schemas.items():
        if twice := [name for name in repeated(schema.names) if not columns or name in columns]:
            raise DataprepError(
                f"{path} has more than one column named {twice[0]!r}. "
                "Rename one, or leave them out with `columns`."
            )
        for column in schema:
            holders[column.name][path] = type_without_views(column.type)
    check_columns(columns or (), list(holders))
    fields = []
    for name in columns or holders:
        types = holders[name]
        if not union and len(types) < len(schemas):
            lacking = next(path for path in schemas if path not in types)
            raise DataprepError(
                f"Column {name!r} is in {next(iter(types))} but not in {lacking}. Choose the "
                "shared columns with `columns`, or pass the reader option union_columns=true "
                "to read it as null where it is missing. In an archive, members=PATTERN chooses "
                "the files."
            )
        (first_path, merged), *others = types.items()
        for path, other in others:
            wider = wider_type(merged, other)
            if wider is None:
                raise DataprepError(
                    f"Column {name!r} is {merged} in {first_path} and {other} in {path}. "
                    "Write the files with one type, or leave the column out with `columns`."
                )
            first_path, merged = (first_path if wider == merged else path), wider
        fields.append(pa.field(name, merged))
    return pa.schema(fields)


def wider_type(a: pa.DataType, b: pa.DataType) -> pa.DataType | None:
    """Return a type that holds the values of both types, or None. Casts check each value."""
    if a == b:
        return a
    a, b = (t.value_type if pa.types.is_dictionary(t) else t for t in (a, b))
    try:
        pair = [pa.schema({"": a}), pa.schema({"": b})]
        wider = pa.unify_schemas(pair, promote_options="permissive").field(0).type
    except (pa.ArrowTypeError, pa.ArrowInvalid):
        return None
    # Arrow would round decimals to floats without a word.
    decimals = [str(t).count("decimal") for t in (a, b, wider)]
    return wider if decimals[2] == max(decimals) else None


def conform(
    batch: pa.RecordBatch, schema: pa.Schema, path: str, partition: dict[str, pa.Scalar]
) -> pa.RecordBatch:
    """Cast a batch to the table's schema, with `partition` or nulls for missing columns."""
    if batch.schema.equals(schema):
        return batch.replace_schema_metadata()
    stored = dict(zip(batch.schema.names, batch.columns, strict=True))
    arrays = []
    for column in schema:
        array = stored.get(column.name)
        if array is None:
            array = pa.repeat(partition.get(column.name, pa.scalar(None, column.type)), len(batch))
        array = without_views(array)
        try:
            arrays.append(array if array.type == column.type else array.cast(column.type))
        except pa.ArrowException as error:
            raise DataprepError(
                f"{path}: column {column.name!r} is {array.type} here, and doesn't fit the "
                f"{column.type} of the other files: {error}. Write the files with one type."
            ) from None
    return pa.RecordBatch.from_arrays(arrays, schema=schema)
