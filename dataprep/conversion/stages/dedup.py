"""`--dedup`: keeps the first record of each value, across all tasks and splits, in bounded memory.

1. `_Hash` gives each record that has the feature a *key*: its value's SHA-256, its rank among all
   records, and its position in the parts. The records that an append finds have the lowest rank.
   The keys are written in the order of their hash buckets.
2. `_Compare` reads some buckets of all those files. Of the keys with one digest, all but the
   first are duplicates.

No record is rewritten here. Each part gets the list of its duplicates, and the next stage, which
copies the records anyway, leaves those out. Both steps are tasks with notes, so a killed job
resumes in the midst of either.
"""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dataprep.buckets import BUCKETS, HashBuckets, bucket_numbers
from dataprep.conversion.job import Job, Part, Section, SideFile, TaskResult
from dataprep.conversion.parts import open_shard, write_side_file
from dataprep.conversion.publishing.appending import rounded_features
from dataprep.conversion.stages.base import Stage, StageContext
from dataprep.encoding.columns import select_features
from dataprep.encoding.features import SchemaConflictError
from readers.arrow.buffers import bytes_of, offsets_from
from readers.base import digest
from readers.datasets.manifest import Shard
from readers.examples import infer_schema
from readers.schema import Schema, merge_schemas

# The numbers are big-endian, so that keys sort as bytes.
_FIELDS = np.dtype([("digest", "V32"), ("group", ">u4"), ("rank", ">i8"), ("position", ">i8")])
_KEY, _POSITION = np.dtype(f"S{_FIELDS.itemsize}"), np.dtype(np.int64)
_STORED = -1  # The position of a record that the dataset has already.
_NO_FEATURES = b"\x0a\x00"
_COPIES = 3  # Sorting and filtering the keys copy them twice.
_FEWEST_KEYS = 64


@dataclass(frozen=True)
class Dedup(Stage):
    """Removes the records whose `feature` an earlier record has, within `memory` bytes a worker."""

    feature: str
    memory: int
    hindrance = "--dedup compares all records"
    needs_ranks = True

    @property
    def key_memory(self) -> int:
        """The bytes of keys that a task may hold at a time."""
        return max(self.memory // _COPIES, _FEWEST_KEYS * _KEY.itemsize)

    def apply(self, parts: list[Part], context: StageContext) -> list[Part]:
        starts = list(itertools.accumulate((part.records for part in parts), initial=0))
        tasks = itertools.groupby(range(len(parts)), lambda at: parts[at].task)
        groups = [list(numbers) for _, numbers in tasks]
        keys, within = zip(*self._hash(parts, groups, starts, context), strict=True)
        across = self._compare(keys, starts, context)
        marked = []
        for group, own in zip(groups, within, strict=False):
            for place, at in enumerate(group):
                found = [own.section(place, place + 1), *(f.section(at, at + 1) for f in across)]
                marked.append(parts[at]._replace(dropped=tuple(s for s in found if s.size)))
        return [part for part in marked if part.records]

    def _hash(
        self, parts: list[Part], groups: list[list[int]], starts: list[int], context: StageContext
    ) -> list[list[SideFile]]:
        """Return the file of keys and the file of duplicates of each group of parts' numbers."""
        features, staging = self._choose_features(context), context.runner.staging
        tasks = []
        for number, group in enumerate(groups, 1):
            shards = [(parts[at].shard, parts[at].ranks) for at in group]
            tasks.append(_Hash(self, features, staging.folder, shards, number, starts[group[0]]))
        for shard in staging.base.shards if staging.base else ():
            tasks.append(_Hash(self, features, staging.output, [(shard, None)], 0, _STORED))
        results = context.runner.run_stage("Hashing", tasks, sum(task.inputs for task in tasks))
        return [result.side_files for result in results]

    def _compare(
        self, keys: Sequence[SideFile], starts: list[int], context: StageContext
    ) -> list[SideFile]:
        """Return files of duplicates' numbers, each with a section for every part."""
        if not (size := sum(file.cuts[-1] for file in keys)):
            raise SchemaConflictError(f"--dedup names {self.feature!r}, which no record has.")
        count = min(-(-size // self.key_memory), BUCKETS)
        tasks = (
            _Compare(self, [file.section(first, last) for file in keys], starts)
            for first, last in itertools.pairwise(BUCKETS * n // count for n in range(count + 1))
        )
        filled, total = (task for task in tasks if task.inputs), size // _KEY.itemsize
        results = context.runner.run_stage("Finding duplicates", filled, total, "keys")
        return [result.side_files[0] for result in results]

    def _choose_features(self, context: StageContext) -> Schema | None:
        """Return the features that hold the value, or None if some records have no schema."""
        schema, base = context.schema, context.runner.staging.base
        if schema is None or (base is not None and base.shards and base.schema is None):
            return None
        if not (features := self.select(schema)):
            raise SchemaConflictError(
                f"--dedup names {self.feature!r}, which no record has. It applies to what the hook "
                f"gives, whose features are: {', '.join(schema):.500}."
            )
        stored = self.select(base.schema or {}) if base is not None else {}
        rounded = {*context.narrowed, *rounded_features(base.conversions if base else [])}
        for name in features.keys() & rounded:
            raise SchemaConflictError(
                f"{name!r} is rounded to float32, so --dedup would take different values for "
                "equal. Convert all the records without --float32."
            )
        # A mask is only in the records that need one, which may all be the dataset's. A shape
        # counts only where it may vary, since tables' arrays don't hold theirs.
        merged = merge_schemas(stored, features)
        return {name: replace(f, shaped=f.needs_shapes) for name, f in sorted(merged.items())}

    def select(self, schema: Schema) -> Schema:
        """Return the feature, or for a nested column all the features that it became."""
        return {n: f for n, f in sorted(schema.items()) if f"{n}.".startswith(f"{self.feature}.")}


class _Hash(NamedTuple):
    """A task that writes the keys of some shards in `folder`, and the duplicates among them.

    Attributes:
        shards: Each with its `Part.ranks`.
        group: Ranks these keys among those of other tasks.
        position: The position of the first record, or `_STORED`.
    """

    stage: Dedup
    features: Schema | None
    folder: str
    shards: list[tuple[Shard, str | None]]
    group: int
    position: int

    @property
    def name(self) -> str:
        files = [(shard.path, shard.crc32) for shard, _ in self.shards]
        return f"keys-{digest([files, self.group, self.position, self.features])}"

    @property
    def inputs(self) -> int:
        return sum(shard.records for shard, _ in self.shards)

    def run(self, job: Job) -> TaskResult:
        duplicates: list[np.ndarray] = []
        counts = np.zeros(BUCKETS, np.int64)

        def counted() -> Iterator[bytes]:
            for firsts in _keep_firsts(self._keys(job), self.stage.key_memory, 0, duplicates):
                counts[:] += np.bincount(bucket_numbers(firsts), minlength=BUCKETS)
                yield firsts.tobytes()

        keys = write_side_file(job, name := self.name, counted())
        keys = keys._replace(cuts=tuple(offsets_from(counts * _KEY.itemsize).tolist()))
        counted_records = (shard.records for shard, _ in self.shards)
        ends = list(itertools.accumulate(counted_records, initial=self.position))
        return TaskResult(name, side_files=[keys, _write_positions(job, name, duplicates, ends)])

    def _keys(self, job: Job) -> Iterator[np.ndarray]:
        position, where = self.position, replace(job, folder=self.folder)
        for shard, rank_file in self.shards:
            ranks, done = np.broadcast_to(np.int64(0), shard.records), 0
            if rank_file:
                ranks = np.frombuffer(Section(rank_file, 0, ranks.nbytes).read(job), np.int64)
            for records in open_shard(where, shard).read(0, shard.records):
                features = self.features or self.stage.select(infer_schema(records))
                places, digests = _digest_values(select_features(records, features))
                rows = done + places
                keys = np.zeros(len(rows), _FIELDS)
                keys["digest"] = digests
                keys["group"], keys["rank"] = self.group, ranks[rows]
                keys["position"] = _STORED if self.position == _STORED else position + rows
                done += len(records)
                yield keys.view(_KEY)
            position += shard.records


def _digest_values(examples: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Return the places of the Examples that have a feature, and the SHA-256 of each."""
    data, offsets = bytes_of(examples)
    places, view = np.flatnonzero(np.diff(offsets) > len(_NO_FEATURES)), data.data
    bounds = zip(offsets[places].tolist(), offsets[places + 1].tolist(), strict=True)
    digests = [hashlib.sha256(view[start:end]).digest() for start, end in bounds]
    return places, np.frombuffer(b"".join(digests), "V32")


class _Compare(NamedTuple):
    """A task that finds the duplicates in some buckets. `starts` are the parts' positions."""

    stage: Dedup
    keys: list[Section]
    starts: list[int]

    @property
    def name(self) -> str:
        return f"compare-{digest([self.keys, self.starts])}"

    @property
    def inputs(self) -> int:
        return sum(section.size for section in self.keys) // _KEY.itemsize

    def run(self, job: Job) -> TaskResult:
        duplicates: list[np.ndarray] = []
        keys = (np.frombuffer(section.read(job), _KEY) for section in self.keys)
        # These keys may all have one first byte, so they are dealt by their second.
        for _ in _keep_firsts(keys, self.stage.key_memory, 1, duplicates):
            pass
        name = self.name
        return TaskResult(name, side_files=[_write_positions(job, name, duplicates, self.starts)])


def _keep_firsts(
    batches: Iterable[np.ndarray], memory: int, byte: int, duplicates: list[np.ndarray]
) -> Iterator[np.ndarray]:
    """Yield the first key of each digest, and add the others' positions to `duplicates`."""
    with HashBuckets(_KEY, memory, byte) as buckets:
        for batch in batches:
            buckets.add(batch)
        for pieces in buckets.read_groups():
            firsts = np.zeros(0, _KEY)
            for piece in pieces:  # One at a time, since one value may fill any amount of memory.
                firsts, later = _separate(np.concatenate([firsts, piece]))
                duplicates.append(later)
            yield firsts


def _separate(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Sort the keys, and return the first of each digest and the positions of the others."""
    keys.sort()
    fields, is_first = keys.view(_FIELDS), np.ones(len(keys), bool)
    is_first[1:] = fields["digest"][1:] != fields["digest"][:-1]
    positions = fields["position"][~is_first].astype(_POSITION)
    return keys[is_first], positions[positions != _STORED]


def _write_positions(job: Job, name: str, found: list[np.ndarray], ends: list[int]) -> SideFile:
    """Write a section for each part between `ends`, in the form of `Part.dropped`."""
    positions = np.sort(np.concatenate(found))
    firsts = positions.searchsorted(ends)
    numbers = positions - np.repeat(ends[:-1], np.diff(firsts))
    cuts = tuple((firsts * _POSITION.itemsize).tolist())
    return write_side_file(job, name, [numbers.tobytes()])._replace(cuts=cuts)
