"""What the driver and the workers of a conversion tell each other."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

from dataprep.encoding.features import SchemaConflictError
from dataprep.hooks.loading import HookSource
from dataprep.options import ConvertOptions
from readers.datasets.manifest import Shard
from readers.errors import DataprepError
from readers.io import access, storage
from readers.schema import Schema, merge_schemas, schema_from_json, schema_to_json

Content = TypeVar("Content")


@dataclass(frozen=True)
class Job:
    """All that the tasks of a conversion share, whatever its source. Each worker gets one copy.

    Attributes:
        folder: Where tasks write, inside the output's staging folder.
        source_splits: The splits that the source itself puts its inputs in, in order.
        stores: The settings of the stores in use, which apply wherever they are unpickled.
    """

    options: ConvertOptions
    folder: str
    hook: HookSource | None = None
    source_splits: tuple[str, ...] = ()
    stores: list[access.Access] = field(default_factory=access.live)

    @property
    def splits(self) -> list[str | None]:
        """The splits that are known before any input is read, or `[None]` if there are none."""
        return self.order_splits(())

    def order_splits(self, shards: Iterable[Shard]) -> list[str | None]:
        """Return the splits that were known beforehand, then the others that `shards` are in."""
        known = [name for name, _ in self.options.split] or self.source_splits
        found = sorted({shard.split for shard in shards if shard.split})
        return [*dict.fromkeys([*known, *found])] or [None]


class ConvertTask(NamedTuple, Generic[Content]):
    """The inputs that one worker converts at a time.

    Attributes:
        inputs: How many inputs there are.
        content: Where the inputs are, in the form that the source's `InputFeed` reads.
        crashes: The places in the task where a worker died, each with how it died.
        continues: True if the task is the rest of the one before, cut to share out a slow hook.
        stamp: Stays the same only while the inputs do. It is empty where nothing can tell.
        context: A digest of what the driver adds to the inputs, such as the class numbers.
        earlier: For a task that is only checked, the result that an interrupted run left.
    """

    number: int
    inputs: int
    content: Content
    crashes: tuple[tuple[int, str], ...] = ()
    continues: bool = False
    stamp: str = ""
    context: str = ""
    earlier: TaskResult | None = None

    @property
    def name(self) -> str:
        return f"task-{self.number:06}-{self.inputs}"


class Section(NamedTuple):
    """Bytes `start` up to `end` of a side file."""

    name: str
    start: int
    end: int

    @property
    def size(self) -> int:
        return self.end - self.start

    def read(self, job: Job) -> bytes:
        return storage.read_range(storage.join(job.folder, self.name), self.start, self.size)


class Part(NamedTuple):
    """A finished file of records in the job's folder. The stages turn parts into shards.

    Attributes:
        raw_size: About the memory that the records take.
        task: The number of the `ConvertTask` that made the records, until a stage mixes them.
        continues: True for the first part of a task that continues the one before.
        is_shuffled: True if the records are in random order.
        ranks: The name of a side file with an int64 for each record, by which the task's records
            of all splits can be put back in order. Only stages with `needs_ranks` get one.
        dropped: Sections with an int64 for each record of the file that a stage removed, which is
            its number there. The next stage that reads the part leaves those records out.
    """

    shard: Shard
    raw_size: int
    task: int = 0
    continues: bool = False
    is_shuffled: bool = False
    ranks: str | None = None
    dropped: tuple[Section, ...] = ()

    @property
    def records(self) -> int:
        """The number of records that were not dropped."""
        return self.shard.records - sum(section.size for section in self.dropped) // 8


class Slice(NamedTuple):
    """Records `start` up to `end` of a part, among those that were not dropped."""

    part: Part
    start: int
    end: int

    @classmethod
    def whole(cls, part: Part) -> Slice:
        return cls(part, 0, part.records)


class SideFile(NamedTuple):
    """A finished file in the job's folder that holds no records, such as a page of the ledger.

    `cuts` are the byte offsets of its sections, for later tasks that each read only one.
    """

    name: str
    crc32: int
    cuts: tuple[int, ...] = ()

    def section(self, first: int, last: int) -> Section:
        """Return the bytes between the cuts with these numbers."""
        return Section(self.name, self.cuts[first], self.cuts[last])


@dataclass(kw_only=True)
class Tally:
    """The counts of some inputs, and a description of the records that they became.

    Attributes:
        duplicates: The records that `--dedup` removed.
        schema: The features of the records that we encoded, or None if there are none.
        opaque: True if some records came as bytes, so that `schema` doesn't describe them all.
        class_names: The names of the labels, if they are the same for all the records.
        narrowed: The features whose float64 values became float32.
        label_counts: For each of the source's labels, the records that a hook kept and changed.
    """

    converted: int = 0
    dropped: int = 0
    rejected: list[dict[str, str]] = field(default_factory=list)
    duplicates: int = 0
    has_records: bool = False
    schema: Schema | None = None
    opaque: bool = False
    class_names: list[str] | None = None
    narrowed: list[str] = field(default_factory=list)
    label_counts: dict[str, list[int]] = field(default_factory=dict)

    @property
    def inputs(self) -> int:
        return self.converted + self.dropped + len(self.rejected)

    def add(self, other: Tally) -> None:
        """Add the tally of later inputs, and refuse records whose features conflict."""
        self.converted += other.converted
        self.dropped += other.dropped
        self.rejected += other.rejected
        self.duplicates += other.duplicates
        self.schema = join_schemas(self.schema, other.schema)
        self.opaque |= other.opaque
        self.narrowed = list(dict.fromkeys(self.narrowed + other.narrowed))
        for label, counts in other.label_counts.items():
            known = self.label_counts.get(label, (0, 0))
            self.label_counts[label] = [known[0] + counts[0], known[1] + counts[1]]
        if other.has_records:
            agrees = not self.has_records or self.class_names == other.class_names
            self.class_names, self.has_records = other.class_names if agrees else None, True


def join_schemas(earlier: Schema | None, later: Schema | None) -> Schema | None:
    """Merge two schemas, either of which may be missing."""
    if earlier is None or later is None or earlier == later:
        return later if earlier is None else earlier
    try:
        return merge_schemas(earlier, later)
    except DataprepError as error:
        raise SchemaConflictError(
            f"Records of two tasks, or of an append, differ. {error}"
        ) from None


@dataclass
class TaskResult(Tally):
    """What one attempt at a task wrote and counted.

    Attributes:
        page: The name of the side file with the task's page of the ledger.
        usage: The digest of each file, module and variable that the hook used.
        stamp, context: Those of the `ConvertTask`.
    """

    name: str
    parts: list[Part] = field(default_factory=list)
    side_files: list[SideFile] = field(default_factory=list)
    page: str | None = None
    usage: dict[str, str] = field(default_factory=dict)
    stamp: str = ""
    context: str = ""

    def share_values(self, known: dict[object, Any]) -> TaskResult:
        """Reuse the equal values in `known`, so that a driver holds one copy, not one per task."""
        if self.class_names:
            self.class_names = known.setdefault(tuple(self.class_names), self.class_names)
        if self.usage:
            self.usage = known.setdefault(tuple(self.usage.items()), self.usage)
        if self.schema is not None:
            self.schema = known.setdefault(tuple(self.schema.items()), self.schema)
        return self

    def save(self, folder: str) -> None:
        """Write the note that marks the task as finished. Either note of two attempts may stay."""
        stored = json.dumps({**vars(self), "schema": schema_to_json(self.schema)})
        path = storage.join(folder, f"{self.name}.json")
        storage.write_atomically(path, stored.encode(), durable=False)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> TaskResult:
        parsed: dict[str, Any] = {
            "parts": [Part(Shard(*shard), *rest) for shard, *rest in stored["parts"]],
            "side_files": [SideFile(n, crc, tuple(cuts)) for n, crc, cuts in stored["side_files"]],
            "schema": schema_from_json(stored["schema"]),
        }
        return cls(**stored | parsed)


@dataclass(kw_only=True)
class Converted(Tally):
    """What all the `ConvertTask`s of a job made, in the tasks' order.

    Attributes:
        pages: The names of the side files with the ledger's pages.
        used: The digest of each file, module and variable that the hook used.
        resumed: The inputs that an interrupted run had converted.
    """

    parts: list[Part] = field(default_factory=list)
    pages: list[str] = field(default_factory=list)
    used: dict[str, str] = field(default_factory=dict)
    resumed: int = 0
