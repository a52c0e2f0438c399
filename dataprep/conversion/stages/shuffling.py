"""A uniform shuffle of any amount of data in bounded memory.

A *run* is a part whose records are in random order, so cutting it at random places deals its
records out at random. A *pile* is a set of runs that are yet to be mixed with each other. Each pass
deals every pile into smaller ones, and tasks turn each new pile's slices into as few runs as memory
allows. When every pile is one run, the piles end to end are a uniform permutation.
"""

from __future__ import annotations

import itertools
import math
import zlib
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from dataprep.conversion.job import Job, Part, Slice, TaskResult
from dataprep.conversion.parts import (
    RECORD_OVERHEAD,
    PartSink,
    PartWriter,
    name_by_slices,
    record_bounds,
)
from dataprep.conversion.stages.base import Stage, StageContext, count_records, group_by_split
from readers.arrow.buffers import binary_array, data_of, number_array, offsets_of

if TYPE_CHECKING:
    import pyarrow as pa

# More piles in one pass would make slices much smaller than the blocks that hold them.
_MOST_PILES = 256
# Piles come out uneven, so they aim below the limit.
_FILL = 0.8
_BYTES_PER_GATHER = 2 << 20
# How many splits share the memory when their number isn't known beforehand.
_USUAL_SPLITS = 3


class Mix(NamedTuple):
    """A task that writes slices as runs of up to `memory` bytes."""

    slices: list[Slice]
    seed: tuple[int, ...]
    memory: float = math.inf

    @property
    def name(self) -> str:
        return name_by_slices("shuffle", self.slices)

    @property
    def inputs(self) -> int:
        return sum(cut.end - cut.start for cut in self.slices)

    def run(self, job: Job) -> TaskResult:
        name, split = self.name, self.slices[0].part.shard.split
        with _RunWriter(job, name, split, self.seed, self.memory) as writer:
            for cut in self.slices:
                writer.write_slice(job, cut)
            return TaskResult(name, writer.finish())


# Runs tasks with so many records in all, and returns the parts of each, in the tasks' order.
RunMixes = Callable[[Iterable[Mix], int], list[list[Part]]]


@dataclass(frozen=True)
class Shuffle(Stage):
    """Puts each split's records in an order drawn from `seed`, within `memory` bytes a worker."""

    seed: int
    memory: int
    hindrance = "a shuffle mixes all records"

    def open_sink(self, job: Job, name: str, task: int, split: str | None) -> PartSink:
        return _RunWriter(job, name, split, *self._first_pass(job, task, split))

    def apply(self, parts: list[Part], context: StageContext) -> list[Part]:
        def run(tasks: Iterable[Mix], records: int) -> list[list[Part]]:
            return [one.parts for one in context.runner.run_stage("Shuffling", tasks, records)]

        job, runs = context.job, [part for part in parts if part.is_shuffled]
        ordered = defaultdict(list)
        for part in parts:
            if not part.is_shuffled:  # An earlier stage's sink wrote it.
                ordered[part.task, part.shard.split].append(Slice.whole(part))
        first = [Mix(slices, *self._first_pass(job, *key)) for key, slices in ordered.items()]
        runs += itertools.chain(*run(first, sum(task.inputs for task in first)))
        return [
            part
            for side, mine in enumerate(group_by_split(job, runs))
            for part in shuffle(mine, self.seed, side, self.memory, run)
        ]

    def _first_pass(self, job: Job, task: int, split: str | None) -> tuple[tuple[int, ...], float]:
        """Return the seed and the memory with which one split of a task becomes runs."""
        if split in (splits := job.splits):
            return (self.seed, 0, splits.index(split), task), self.memory / len(splits)
        return (self.seed, 0, zlib.crc32(str(split).encode()), task), self.memory / _USUAL_SPLITS


def shuffle(runs: list[Part], seed: int, split: int, memory: int, run: RunMixes) -> list[Part]:
    """Return parts with the records of `runs` in random order. `split` tells splits apart."""
    piles = [runs]
    for depth in itertools.count(1):
        if all(len(pile) <= 1 for pile in piles):
            break
        piles = _deal_all(piles, (seed, depth, split), memory, run)
    return [part for pile in piles for part in pile]


def _deal_all(
    piles: list[list[Part]], seed: tuple[int, ...], memory: int, run: RunMixes
) -> list[list[Part]]:
    dealt: list[list[Part]] = []
    owners: list[list[Part]] = []

    # Tasks are made as workers ask for them: all of them at once can be millions of slices.
    def tasks() -> Iterator[Mix]:
        for number, pile in enumerate(piles):
            if len(pile) <= 1:
                dealt.append(pile)
                continue
            for slices in _deal(pile, np.random.default_rng([*seed, number, 1]), memory):
                dealt.append([])
                for group in _group_within_memory(slices, memory):
                    owners.append(dealt[-1])
                    yield Mix(group, (*seed, len(owners), 2))

    records = sum(count_records(pile) for pile in piles if len(pile) > 1)
    for parts, owner in zip(run(tasks(), records), owners, strict=True):
        owner += parts
    return dealt


def _deal(pile: Sequence[Part], random: np.random.Generator, memory: int) -> Iterator[list[Slice]]:
    """Yield the slices of each smaller pile. Every record has the same chance of each pile."""
    size = sum(part.raw_size for part in pile)
    count = 1 if size <= memory else min(math.ceil(size / (_FILL * memory)), _MOST_PILES)
    shares = random.multinomial([part.shard.records for part in pile], [1 / count] * count)
    ends = shares.cumsum(axis=1)
    for starts, stops in zip((ends - shares).T, ends.T, strict=True):
        places = zip(pile, starts.tolist(), stops.tolist(), strict=True)
        yield [Slice(part, start, end) for part, start, end in places if start < end]


def _group_within_memory(slices: list[Slice], memory: int) -> Iterator[list[Slice]]:
    """Yield groups of adjacent slices that fit in `memory`, or single slices that don't."""
    group: list[Slice] = []
    size = 0.0
    for cut in slices:
        mine = cut.part.raw_size * (cut.end - cut.start) / cut.part.shard.records
        if group and size + mine > memory:
            yield group
            group, size = [], 0.0
        group.append(cut)
        size += mine
    if group:
        yield group


class _RunWriter(PartSink):
    """Gathers runs of up to `memory` bytes, and writes each as one part in random order."""

    def __init__(
        self, job: Job, task: str, split: str | None, seed: Sequence[int], memory: float
    ) -> None:
        self._parts = PartWriter(job, task, split, limited=False)
        self._random = np.random.default_rng(seed)
        self._memory = memory
        self._data, self._offsets = bytearray(), array("q", [0])

    def write(self, record: bytes) -> None:
        self._data += record
        self._offsets.append(len(self._data))
        if self._room() <= 0:
            self._write_run()

    def write_batch(self, records: pa.Array) -> None:
        while len(records):
            count = min(int(record_bounds(records).searchsorted(self._room())), len(records))
            offsets = offsets_of(records[:count])
            self._offsets.frombytes((offsets[1:] - offsets[0] + len(self._data)).tobytes())
            self._data += data_of(records)[offsets[0] : offsets[-1]]
            records = records[count:]
            if self._room() <= 0:
                self._write_run()

    def finish(self) -> list[Part]:
        self._write_run()
        return [part._replace(is_shuffled=True) for part in self._parts.finish()]

    def discard(self) -> None:
        self._parts.discard()

    def _room(self) -> float:
        return self._memory - len(self._data) - RECORD_OVERHEAD * (len(self._offsets) - 1)

    def _write_run(self) -> None:
        records = binary_array(self._data, self._offsets)
        step = max(len(records) * _BYTES_PER_GATHER // (len(self._data) + 1), 1)
        order = self._random.permutation(len(records))
        for start in range(0, len(order), step):
            self._parts.write_batch(records.take(number_array(order[start : start + step])))
        self._parts.end_part()
        self._data, self._offsets = bytearray(), array("q", [0])
