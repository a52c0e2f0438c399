"""What the driver and the workers of a conversion tell each other."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from dataprep.hooks.loading import HookSource
from dataprep.options import ConvertOptions
from readers.base import Reader, Task
from readers.datasets.manifest import Shard
from readers.io import access, storage
from readers.schema import Schema, schema_from_json, schema_to_json

if TYPE_CHECKING:
    from readers.inventory.loader import Loader
    from readers.inventory.samples import Item


@dataclass
class Job:
    """All that a conversion's tasks share. Each worker gets one copy.

    folder: where tasks write, inside the output's staging folder.
    reader, loader: where inputs come from: ranges of a reader, or the files in a task.
    labels: each class folder's number, where the records or the hook's batches have a label.
    renumber: gives a shard's batch the job's class numbers, where its own differ.
    shard_splits: the split of each of the reader's shards, where the source says it.
    folder_splits: the splits that the folders of its files name, in order.
    named_folders: the names of source folders, where those begin their files' names.
    stores: the settings of the stores in use, which apply wherever they are unpickled.
    """

    options: ConvertOptions
    folder: str
    hook: HookSource | None = None
    reader: Reader | None = None
    loader: type[Loader] | None = None
    labels: Any = field(default_factory=dict)
    renumber: Callable[[str, Any], Any] | None = None
    shard_splits: dict[str, str] = field(default_factory=dict)
    folder_splits: list[str] = field(default_factory=list)
    named_folders: frozenset[str] = frozenset()
    stores: list[access.Access] = field(default_factory=access.live)

    @property
    def splits(self) -> list[str | None]:
        """The splits that are known before any input is read, or None for an unsplit dataset."""
        names = [name for name, _ in self.options.split] or self.shard_splits.values()
        return [*dict.fromkeys(names or self.folder_splits)] or [None]

    def split_name(self, item: Item) -> str:
        """The name whose hash decides a file's split: its name inside its archive or folder.

        A name gains its folder's once a second folder is given, and that must move no file.
        """
        folder, _, inside = item.name.partition("/")
        return inside if folder in self.named_folders else item.name


class UnitShare(NamedTuple):
    """So many neighbouring files of a task come from one unit. See `Fingerprint.archive`."""

    unit: str
    inputs: int
    archive: int


class ConvertTask(NamedTuple):
    """The inputs of one task: files, or ranges of the job's reader.

    crashes: the places in the task where a worker died, each with how it died.
    continues: whether it is the rest of the task before, which was cut to share out a slow hook.
    units: for files, where they come from.
    stamp: for ranges, stays the same only while their rows do; empty where nothing can tell.
    context: a digest of what the driver adds to the inputs, such as the class numbers.
    earlier: for a task that is only checked, what an earlier run made of it.
    """

    number: int
    inputs: int
    content: list[Item] | list[Task]
    crashes: tuple[tuple[int, str], ...] = ()
    continues: bool = False
    units: tuple[UnitShare, ...] = ()
    stamp: str = ""
    context: str = ""
    earlier: TaskResult | None = None

    @property
    def name(self) -> str:
        return f"task-{self.number:06}-{self.inputs}"


class Part(NamedTuple):
    """A finished file in the job's folder. It becomes a shard, or is packed or shuffled into some.

    raw_size: about the memory that its records take.
    continues: whether it is the first part of a task that continues the one before.
    """

    shard: Shard
    raw_size: int
    continues: bool = False


class Slice(NamedTuple):
    """Records `start` up to `end` of a part."""

    part: Part
    start: int
    end: int


@dataclass
class TaskResult:
    """What one attempt at a task wrote and counted.

    schema: None with no records, and when `opaque`: some records were bytes that we didn't encode.
    class_names: the hook's own, or the source's if its labels passed through.
    narrowed, plain_floats: the features whose float64 values, or Python floats, became float32.
    duplicates, cuts: the records that `--dedup` removed, and where its sorted runs are cut.
    usage: the digest of each file, module and variable that the hook used.
    page: the file in the job's folder that holds its page of the ledger.
    stamp, context: its task's.
    """

    name: str
    parts: list[Part] = field(default_factory=list)
    converted: int = 0
    dropped: int = 0
    rejected: list[dict[str, str]] = field(default_factory=list)
    schema: Schema | None = None
    opaque: bool = False
    narrowed: list[str] = field(default_factory=list)
    class_names: list[str] | None = None
    plain_floats: list[str] = field(default_factory=list)
    duplicates: int = 0
    cuts: list[list[int]] = field(default_factory=list)
    usage: dict[str, str] = field(default_factory=dict)
    page: str | None = None
    stamp: str = ""
    context: str = ""

    @property
    def inputs(self) -> int:
        return self.converted + self.dropped + len(self.rejected)

    def share_schema(self, known: dict[Any, Any]) -> TaskResult:
        """Use the equal values in `known`, so that a driver holds one copy, not one per task."""
        if self.class_names:
            self.class_names = known.setdefault(tuple(self.class_names), self.class_names)
        if self.usage:
            self.usage = known.setdefault(tuple(self.usage.items()), self.usage)
        if self.schema is not None:
            self.schema = known.setdefault(tuple(self.schema.items()), self.schema)
        return self

    def save(self, folder: str) -> None:
        """Note the task as finished. Of two attempts either note may stay: each is whole."""
        stored = json.dumps({**vars(self), "schema": schema_to_json(self.schema)})
        path = storage.join(folder, f"{self.name}.json")
        storage.write_atomically(path, stored.encode(), durable=False)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> TaskResult:
        parts = [Part(Shard(*shard), *rest) for shard, *rest in stored["parts"]]
        return cls(**{**stored, "parts": parts, "schema": schema_from_json(stored["schema"])})
