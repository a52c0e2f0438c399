"""What the driver and the workers of a conversion tell each other."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from dataprep.execute.hooks import Hook, HookSource
from dataprep.options import ConvertOptions
from readers.base import Reader, Task
from readers.datasets.manifest import Shard
from readers.io import storage
from readers.schema import Schema, schema_from_json, schema_to_json

if TYPE_CHECKING:
    from readers.files.base import Item, Loader


@dataclass
class Job:
    """All that a conversion's tasks share. Each worker gets one copy.

    folder: where tasks write, inside the output's staging folder.
    reader, loader: where inputs come from: ranges of a reader, or the files in a piece.
    labels: with no hook, each class folder's number.
    """

    options: ConvertOptions
    folder: str
    hook: HookSource | None = None
    reader: Reader | None = None
    loader: type[Loader] | None = None
    labels: dict[str, int] = field(default_factory=dict)
    _loaded: dict[str, Hook] = field(default_factory=dict)

    def hook_for(self, inputs: str) -> Hook | None:
        if self.hook is not None and inputs not in self._loaded:
            self._loaded[inputs] = self.hook.load(inputs)
        return self._loaded.get(inputs)


class Piece(NamedTuple):
    """The inputs of one task: files, or ranges of the job's reader.

    crashes: the places in the piece where a worker died, each with how it died.
    """

    number: int
    inputs: int
    content: list[Item] | list[Task]
    crashes: tuple[tuple[int, str], ...] = ()

    @property
    def name(self) -> str:
        return f"task-{self.number:06}-{self.inputs}"


class Part(NamedTuple):
    """A finished file in the job's folder. It becomes a shard, or is packed or shuffled into some.

    raw_size: about the memory that its records take.
    """

    shard: Shard
    raw_size: int


class Slice(NamedTuple):
    """Records `start` up to `end` of a part."""

    part: Part
    start: int
    end: int


@dataclass
class TaskResult:
    """What one attempt at a task wrote and counted.

    schema: None with no records, and when `opaque`: some records were bytes that we didn't encode.
    """

    name: str
    parts: list[Part] = field(default_factory=list)
    converted: int = 0
    dropped: int = 0
    rejected: list[dict[str, str]] = field(default_factory=list)
    schema: Schema | None = None
    opaque: bool = False
    narrowed: list[str] = field(default_factory=list)

    @property
    def inputs(self) -> int:
        return self.converted + self.dropped + len(self.rejected)

    def share_schema(self, known: dict[Any, Schema]) -> TaskResult:
        """Use the equal schema in `known`, so that a driver holds one copy, not one per task."""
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
        parts = [Part(Shard(*shard), raw_size) for shard, raw_size in stored["parts"]]
        return cls(**{**stored, "parts": parts, "schema": schema_from_json(stored["schema"])})
