"""The reader interface: all that holds data is a reader, and a reader cuts its data into tasks."""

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
from readers.options import check_integer
from readers.schema import Schema

if TYPE_CHECKING:
    import pyarrow as pa

# What a reader of files takes as its source: a path, glob or URL, or several of them.
Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

_RECORDS_PER_BATCH = 1024


@dataclass(frozen=True)
class Task:
    """Records `start` up to, not including, `end` of one shard."""

    shard_name: str
    start: int
    end: int


@dataclass(frozen=True)
class Metadata:
    """What a reader knows about its records. A field is None where it isn't known.

    column_names, column_dtypes: the columns of a table, and each one's type as text.
    arrow_schema: the schema of a table's batches.
    schema: the features of a dataset's Examples.
    class_names: the names that the integer `label` stands for.
    """

    column_names: list[str] | None = None
    column_dtypes: dict[str, str] | None = None
    arrow_schema: pa.Schema | None = None
    schema: Schema | None = None
    class_names: list[str] | None = None

    @classmethod
    def of_table(cls, schema: pa.Schema, class_names: list[str] | None = None) -> Metadata:
        dtypes = {field.name: str(field.type) for field in schema}
        return cls(schema.names, dtypes, schema, class_names=class_names)


class Unit(NamedTuple):
    """A shard, with a stamp that changes whenever its records do. An empty stamp says nothing."""

    name: str
    stamp: str = ""


class Reader(ABC):
    """A source of records. Subclasses write `create_shards` and `read_records`.

    A record is `bytes`, or a row: a dict of column values. A reader must pickle, since copies of
    it read tasks in other processes, so it opens files and connections on first use. A task gives
    the same records in the same order each time, and reading may run on several threads.
    """

    @abstractmethod
    def create_shards(self) -> dict[str, tuple[int, int]]:
        """Each shard's name -> (its first record's number, its record count), in reading order."""

    @abstractmethod
    def read_records(self, task: Task) -> Iterable[Any]:
        """Records `task.start` up to `task.end` of the shard `task.shard_name`."""

    def read_batches(self, task: Task) -> Iterator[pa.Array | pa.RecordBatch]:
        """The same records in batches: `large_binary` arrays of bytes, or batches of rows."""
        records = iter(self.read_records(task))
        count = 0
        while batch := list(itertools.islice(records, _RECORDS_PER_BATCH)):
            count += len(batch)
            yield self._to_arrow(batch)
        check_count(task, count)

    @property
    def metadata(self) -> Metadata:
        return Metadata()

    @property
    def skipped(self) -> Mapping[str, int]:
        """How many things in the source are not served as records, by reason."""
        return {}

    def tasks(self, records_per_task: int | None = None) -> list[Task]:
        """Tasks that cover each record once, in order. By default, the cuts that read best."""
        if records_per_task is not None:
            check_integer("records_per_task", records_per_task, least=1)
        return [
            task
            for name, (first, count) in self.create_shards().items()
            for task in cut_shard(name, first, count, records_per_task)
        ]

    def fingerprint(self) -> str:
        """Text that changes when the records do. A job resumes only on the same fingerprint."""
        return digest(self.create_shards())

    def source_units(self) -> list[Unit]:
        """Each shard with its stamp, by which `--update` and `--append` leave it unread."""
        known = type(self).fingerprint is not Reader.fingerprint
        stamp = self.fingerprint() if known else ""
        return [Unit(name, stamp) for name in self.create_shards()]

    def expect_at_most(self, records: int) -> None:  # noqa: B027
        """A hint, before any planning, that only the first `records` will be read."""

    def expect_only(self, shard_names: Collection[str]) -> None:  # noqa: B027
        """A hint, before any planning, that only these shards will be read."""

    def _read_as(self) -> str:
        """Say what the source was taken for, in the words of a job's summary."""
        return f"{type(self).__module__}:{type(self).__name__}"

    def _to_arrow(self, records: list[Any]) -> pa.Array | pa.RecordBatch:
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
    """Refuse a read that came out short or long."""
    if count != task.end - task.start:
        raise DataprepError(
            f"{task.shard_name}: records {task.start} to {task.end} were asked for, and {count} "
            "came. The source changed during the job, or its reader is wrong."
        )


def check_range(task: Task, shards: Mapping[str, tuple[int, int]]) -> None:
    """Refuse a task that lies outside the reader's shards."""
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
    """A short, stable hash of JSON-like data."""
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()[:32]


def check_reader_options(
    name: str, factory: Callable[..., object], options: Mapping[str, object]
) -> None:
    signature = inspect.signature(factory)
    try:
        signature.bind("", **options)
    except TypeError as error:
        known = ", ".join(list(signature.parameters)[1:]) or "none"
        raise DataprepError(f"The {name} reader: {error}. Its options are: {known}.") from None
