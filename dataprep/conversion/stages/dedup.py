"""`--dedup`: keeps the first record of each value, across all tasks and splits, in bounded memory.

1. `_Hash` gives each record that has the feature a *key*: its value's SHA-256, its rank among all
   records, and its position in the parts. The records that an append finds have the lowest rank.
   The keys are written in the order of their hash buckets.
2. `_Compare` reads some buckets of all those files. Of the keys with one digest, all but the
   first are duplicates.
3. `_Filter` writes the parts that hold duplicates again without them.

Every step is a task with a note, so a job that is killed resumes in the midst of any of them.
"""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from dataprep.buckets import BUCKETS, HashBuckets, bucket_numbers
from dataprep.conversion.job import Job, Part, SideFile, TaskResult
from dataprep.conversion.parts import PartWriter, open_shard, write_side_file
from dataprep.conversion.publishing.appending import rounded_features
from dataprep.conversion.stages.base import Stage, StageContext, count_records
from dataprep.encoding.columns import select_features
from dataprep.encoding.features import SchemaConflictError
from readers.arrow.buffers import number_array, offsets_from
from readers.base import digest
from readers.datasets.manifest import Shard
from readers.examples import infer_schema
from readers.io import storage
from readers.schema import Schema, merge_schemas

# The numbers are big-endian, so that keys sort as bytes.
_FIELDS = np.dtype([("digest", "V32"), ("group", ">u4"), ("rank", ">i8"), ("position", ">i8")])
_KEY, _POSITION = np.dtype(f"S{_FIELDS.itemsize}"), np.dtype(np.int64)
_STORED = -1  # The position of a record that the dataset has already.
_NO_FEATURES = b"\x0a\x00"
_COPIES = 3  # Sorting and filtering the keys copy them twice.
_FEWEST_KEYS = 64


class _Section(NamedTuple):
    """Bytes `start` up to `end` of a side file."""

    name: str
    start: int
    end: int

    @classmethod
    def of(cls, file: SideFile, first: int, last: int) -> _Section:
        return cls(file.name, file.cuts[first], file.cuts[last])

    @property
    def size(self) -> int:
        return self.end - self.start

    def read(self, job: Job, dtype: np.dtype) -> np.ndarray:
        path = storage.join(job.folder, self.name)
        return np.frombuffer(storage.read_range(path, self.start, self.size), dtype)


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
        groups = [list(mine) for _, mine in itertools.groupby(parts, lambda part: part.task)]
        starts = list(itertools.accumulate(map(count_records, groups), initial=0))
        keys, within = zip(*self._hash(groups, starts, context), strict=True)
        across = self._compare(keys, starts, context)
        filters = {}
        for at, mine in enumerate(groups):
            found = [_Section.of(within[at], 0, 1), *(_Section.of(f, at, at + 1) for f in across)]
            if found := [section for section in found if section.size]:
                filters[at] = _Filter(mine, starts[at], found)
        total = sum(task.inputs for task in filters.values())
        results = context.runner.run_stage("Removing duplicates", filters.values(), total)
        for at, result in zip(filters, results, strict=True):
            groups[at] = result.parts
        return list(itertools.chain(*groups))

    def _hash(
        self, groups: list[list[Part]], starts: list[int], context: StageContext
    ) -> list[list[SideFile]]:
        """Return the file of keys and the file of duplicates of each group of parts."""
        features, staging = self._choose_features(context), context.runner.staging
        tasks = [
            _Hash(self, features, staging.folder, [(p.shard, p.ranks) for p in mine], at + 1, start)
            for at, (mine, start) in enumerate(zip(groups, starts, strict=False))
        ]
        for shard in staging.base.shards if staging.base else ():
            tasks.append(_Hash(self, features, staging.output, [(shard, None)], 0, _STORED))
        results = context.runner.run_stage("Hashing", tasks, sum(task.inputs for task in tasks))
        return [result.side_files for result in results]

    def _compare(
        self, keys: Sequence[SideFile], starts: list[int], context: StageContext
    ) -> list[SideFile]:
        """Return files of duplicates' positions, each with a section for every group."""
        if not (size := sum(file.cuts[-1] for file in keys)):
            raise SchemaConflictError(f"--dedup names {self.feature!r}, which no record has.")
        count = min(-(-size // self.key_memory), BUCKETS)
        tasks = (
            _Compare(self, [_Section.of(file, first, last) for file in keys], starts)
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
        ends = [0, self.position + self.inputs]
        return TaskResult(name, side_files=[keys, _write_positions(job, name, duplicates, ends)])

    def _keys(self, job: Job) -> Iterator[np.ndarray]:
        position, where = self.position, replace(job, folder=self.folder)
        for shard, rank_file in self.shards:
            ranks, done = np.broadcast_to(np.int64(0), shard.records), 0
            if rank_file:
                ranks = _Section(rank_file, 0, ranks.nbytes).read(job, ranks.dtype)
            for records in open_shard(where, shard).read(0, shard.records):
                features = self.features or self.stage.select(infer_schema(records))
                values = select_features(records, features).to_pylist()
                rows = done + np.flatnonzero([value != _NO_FEATURES for value in values])
                digests = [hashlib.sha256(v).digest() for v in values if v != _NO_FEATURES]
                keys = np.zeros(len(rows), _FIELDS)
                keys["digest"] = np.frombuffer(b"".join(digests), "V32")
                keys["group"], keys["rank"] = self.group, ranks[rows]
                keys["position"] = _STORED if self.position == _STORED else position + rows
                done += len(records)
                yield keys.view(_KEY)
            position += shard.records


class _Compare(NamedTuple):
    """A task that finds the duplicates in some buckets. `starts` are the groups' positions."""

    stage: Dedup
    keys: list[_Section]
    starts: list[int]

    @property
    def name(self) -> str:
        return f"compare-{digest([self.keys, self.starts])}"

    @property
    def inputs(self) -> int:
        return sum(section.size for section in self.keys) // _KEY.itemsize

    def run(self, job: Job) -> TaskResult:
        duplicates: list[np.ndarray] = []
        keys = (section.read(job, _KEY) for section in self.keys)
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
    """Write the positions in order, with a cut before each of `ends`."""
    positions = np.sort(np.concatenate(found))
    cuts = positions.searchsorted(ends) * _POSITION.itemsize
    return write_side_file(job, name, [positions.tobytes()])._replace(cuts=tuple(cuts.tolist()))


class _Filter(NamedTuple):
    """A task that writes the parts again, less their duplicates. They begin at `position`."""

    parts: list[Part]
    position: int
    duplicates: list[_Section]

    @property
    def name(self) -> str:
        files = [part.shard.path for part in self.parts]
        return f"filter-{digest([files, self.position, self.duplicates])}"

    @property
    def inputs(self) -> int:
        return count_records(self.parts)

    def run(self, job: Job) -> TaskResult:
        is_kept, result = np.ones(self.inputs, bool), TaskResult(self.name)
        for section in self.duplicates:
            is_kept[section.read(job, _POSITION) - self.position] = False
        for split, parts in itertools.groupby(self.parts, lambda part: part.shard.split):
            with PartWriter(job, result.name, split) as writer:
                for part in parts:
                    for records in open_shard(job, part.shard).read(0, part.shard.records):
                        mine, is_kept = is_kept[: len(records)], is_kept[len(records) :]
                        writer.write_batch(records.take(number_array(np.flatnonzero(mine))))
                result.parts += (one._replace(task=part.task) for one in writer.finish())
        return result
