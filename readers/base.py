"""The reader interface. Every source of data is a reader, which cuts its records into tasks."""

from __future__ import annotations

import hashlib
import inspect
import itertools
import json
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from readers.errors import DataprepError
from readers.io import storage
from readers.io.stamps import stamp_of
from readers.options import check_integer
from readers.schema import Schema

if TYPE_CHECKING:
    import pyarrow as pa

# What a reader of files takes as its source: a path, glob or URL, or several of them.
Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

_RECORDS_PER_BATCH = 1024


@dataclass(frozen=True)
class Task:
    """A range of records in one shard: the unit of work that a reader hands out.

    Attributes:
        shard_name: The shard's name, as `Reader.create_shards` gives it.
        start: The number of the first record.
        end: The number after the last record.

    Example:
        >>> from readers import Task
        >>> task = Task("part-0", 100, 250)
        >>> task.end - task.start
        150
    """

    shard_name: str
    start: int
    end: int


@dataclass(frozen=True)
class Metadata:
    """What a reader knows about its records. A field that isn't known is None.

    Attributes:
        column_names: The columns of a table, or the features of a dataset.
        column_dtypes: The type of each column, as text.
        arrow_schema: The schema of a table's batches.
        schema: The features of a dataset's Examples, by name.
        class_names: The names that the integers in `label` stand for.
        feature_classes: The same for other features, such as `fine_label`, by their names.

    Example:
        >>> from readers import Metadata
        >>> Metadata(column_names=["id", "text"]).column_names
        ['id', 'text']
    """

    column_names: list[str] | None = None
    column_dtypes: dict[str, str] | None = None
    arrow_schema: pa.Schema | None = None
    schema: Schema | None = None
    class_names: list[str] | None = None
    feature_classes: dict[str, list[str]] | None = None

    @classmethod
    def of_table(cls, schema: pa.Schema, class_names: list[str] | None = None) -> Metadata:
        """Describe a table from its Arrow schema.

        Args:
            schema: The schema of the table's batches.
            class_names: The names that the integers in the column `label` stand for.

        Returns:
            Metadata with the columns' names and types filled in.

        Example:
            >>> import pyarrow as pa
            >>> from readers import Metadata
            >>> Metadata.of_table(pa.schema({"id": pa.int64()})).column_dtypes
            {'id': 'int64'}
        """
        dtypes = {field.name: str(field.type) for field in schema}
        return cls(schema.names, dtypes, schema, class_names=class_names)


class Unit(NamedTuple):
    """The smallest part of a source that has a fingerprint, which is taken without reading it.

    Attributes:
        name: The name of the shard, archive or folder.
        stamp: Stays the same only while the records do. It is empty where nothing can tell.
        outline: The same for names, sizes and modification times alone, which a copy may keep.
            Where it is empty, the stamp serves.
        archive: For an archive, the number from which its members' stamps are counted.
        root: For a folder, the path that its files' names are relative to.
    """

    name: str
    stamp: str = ""
    outline: str = ""
    archive: int = 0
    root: str | None = None

    @classmethod
    def of_file(cls, file: storage.FileInfo) -> Unit:
        """Fingerprint a file. One that lies in a local archive gets the archive's stamp."""
        holder = file.path
        while not storage.is_remote(holder) and not os.path.exists(holder):
            holder = storage.parent(holder)
        stamp = stamp_of(storage.FileInfo(holder, file.size, file.stamp))
        return cls(file.path, f"{stamp:x}", f"{file.size} {file.stamp}", stamp)


class Reader(ABC):
    """A source of records. Subclasses write `create_shards` and `read_records`.

    A record is `bytes`, or a row: a dict of column values. A reader must pickle, since copies of it
    read tasks in other processes, so it opens files and connections on first use. A task gives the
    same records in the same order each time, and reading may run on several threads.
    `readers.testing.check_reader` tests these rules.

    Example:
        >>> from readers import Reader
        >>> class Squares(Reader):
        ...     def create_shards(self):
        ...         return {"all": (0, 5)}
        ...
        ...     def read_records(self, task):
        ...         return ({"square": n * n} for n in range(task.start, task.end))
        >>> reader = Squares()
        >>> first, second = reader.tasks(records_per_task=3)
        >>> list(reader.read_records(second))
        [{'square': 9}, {'square': 16}]
        >>> [batch.num_rows for batch in reader.read_batches(first)]
        [3]
    """

    @abstractmethod
    def create_shards(self) -> dict[str, tuple[int, int]]:
        """List the shards, which are the named parts of the source, in reading order.

        Returns:
            For each shard's name, the number of its first record and its count of records.
        """

    @abstractmethod
    def read_records(self, task: Task) -> Iterable[Any]:
        """Read the records of one task.

        Args:
            task: A `Task`, or any object with `shard_name`, `start` and `end`.

        Returns:
            Exactly the records from `task.start` up to `task.end`, in order.

        Raises:
            DataprepError: If the source is damaged, or has changed since it was opened.
        """

    def read_batches(self, task: Task) -> Iterator[pa.Array | pa.RecordBatch]:
        """Read the records of one task as Arrow batches.

        By default the batches are made from `read_records`. Override this method where the source
        can give them faster.

        Args:
            task: The range of records to read.

        Yields:
            `large_binary` arrays if the records are bytes, and record batches if they are rows.

        Raises:
            DataprepError: If the source gives more or fewer records than the task has.
        """
        records = iter(self.read_records(task))
        count = 0
        while batch := list(itertools.islice(records, _RECORDS_PER_BATCH)):
            count += len(batch)
            yield self._to_arrow(batch)
        check_count(task, count)

    @property
    def metadata(self) -> Metadata:
        """The columns, types and class names of the records, as far as they are known."""
        return Metadata()

    @property
    def skipped(self) -> Mapping[str, int]:
        """Counts of the files and rows that are not served as records, by reason."""
        return {}

    def tasks(self, records_per_task: int | None = None) -> list[Task]:
        """Cut the source into tasks that cover each record once, in order.

        Args:
            records_per_task: The most records in a task. With None, the reader chooses the cuts
                that it reads fastest, which by default is one task for each shard.

        Returns:
            The tasks. None of them is empty or spans two shards.

        Raises:
            DataprepError: If `records_per_task` is not a whole number of 1 or more.
        """
        if records_per_task is not None:
            check_integer("records_per_task", records_per_task, least=1)
        return [
            task
            for name, (first, count) in self.create_shards().items()
            for task in cut_shard(name, first, count, records_per_task)
        ]

    def fingerprint(self) -> str:
        """Identify the records, so that a job or a saved position resumes only on the same data.

        Returns:
            Text that changes when the records do. By default it is a hash of the shards' names and
                counts, so override it if records can change in place.
        """
        return digest(self.create_shards())

    def source_units(self) -> list[Unit]:
        """Fingerprint each shard, so that `--update` and `--append` can leave it unread.

        Returns:
            A `Unit` for each shard. By default all are stamped with `fingerprint()` if the reader
                overrides that, and otherwise have no stamp and are always read.
        """
        known = type(self).fingerprint is not Reader.fingerprint
        stamp = self.fingerprint() if known else ""
        return [Unit(name, stamp) for name in self.create_shards()]

    def expect_at_most(self, records: int) -> None:  # noqa: B027
        """Tell the reader, before it lists its shards, that only its first records will be read.

        Args:
            records: How many will be read. The reader may leave out the shards beyond them.
        """

    def expect_only(self, shard_names: Collection[str]) -> None:  # noqa: B027
        """Tell the reader, before it lists its shards, that only some of them will be read.

        Args:
            shard_names: The shards that will be read. The reader may leave out the others.
        """

    def _read_as(self) -> str:
        """Say what the source was taken for, in the words of a job's summary."""
        return f"{type(self).__module__}:{type(self).__name__}"

    def _to_arrow(self, records: list[Any]) -> pa.Array | pa.RecordBatch:
        """Turn records into one batch. Rows that are sequences take the metadata's column names."""
        import pyarrow as pa

        if isinstance(records[0], bytes | bytearray | memoryview | str):
            return pa.array(records, pa.large_binary())
        metadata = self.metadata
        if not isinstance(records[0], Mapping):
            if not metadata.column_names:
                raise DataprepError(
                    f"{type(self).__name__} gave a {type(records[0]).__name__} as a record. "
                    "Give bytes or dicts, or name the columns in its metadata."
                )
            records = [dict(zip(metadata.column_names, row, strict=True)) for row in records]
        if metadata.arrow_schema is not None:
            return pa.RecordBatch.from_pylist(records, metadata.arrow_schema)
        return pa.RecordBatch.from_struct_array(pa.array(records))


def cut_shard(name: str, first: int, count: int, records_per_task: int | None) -> list[Task]:
    """Cut a shard into tasks of at most `records_per_task` records, or with None into one task."""
    step, end = records_per_task or count or 1, first + count
    return [Task(name, at, min(at + step, end)) for at in range(first, end, step)]


def check_count(task: Task, count: int) -> None:
    """Raise `DataprepError` unless `count` is the number of records that `task` asks for."""
    if count != task.end - task.start:
        raise DataprepError(
            f"{task.shard_name}: records {task.start} to {task.end} were asked for, and {count} "
            "came. The source changed during the job, or its reader is wrong."
        )


def check_range(task: Task, shards: Mapping[str, tuple[int, int]]) -> None:
    """Raise `DataprepError` unless `task` lies within one of `shards`."""
    if task.shard_name not in shards:
        raise DataprepError(
            f"There is no shard named {task.shard_name!r}. Take names from create_shards()."
        )
    first, count = shards[task.shard_name]
    if not first <= task.start <= task.end <= first + count:
        raise DataprepError(
            f"{task.shard_name} has records {first} to {first + count}; "
            f"a task asked for {task.start} to {task.end}."
        )


def digest(value: Any) -> str:
    """Return a short hash of JSON-like data, which is the same in every process."""
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()[:32]


def check_reader_options(
    name: str, factory: Callable[..., object], options: Mapping[str, object]
) -> None:
    """Raise `DataprepError`, listing the valid options, if `factory` can't take `options`."""
    signature = inspect.signature(factory)
    try:
        signature.bind("", **options)
    except TypeError as error:
        known = ", ".join(list(signature.parameters)[1:]) or "none"
        raise DataprepError(f"The {name} reader: {error}. Its options are: {known}.") from None
