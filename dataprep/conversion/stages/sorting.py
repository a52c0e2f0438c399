"""Sorts any number of fixed-width entries in bounded memory, the way that `shuffling` shuffles.

A *run* is a part whose entries are in order, so cutting it at given values deals them out by range.
A *pile* is the runs of one range. Each pass deals every pile into narrower ones, and tasks merge
each new pile's slices into as few runs as memory allows, until every pile is one run.

An entry is compared as bytes. Its first eight are a big-endian number that the ranges divide.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dataprep.conversion.job import Job, Part, Slice, TaskResult
from dataprep.conversion.parts import PartWriter, open_part, scratch_job
from dataprep.conversion.stages.shuffling import within_memory
from readers.arrow.buffers import bytes_of, fixed_width
from readers.base import digest

# More ranges in one pass would make slices much smaller than the blocks that hold them.
_RANGES = 64
_ENTRIES_PER_WRITE = 1 << 15


class Run(NamedTuple):
    """`edges` divide its range into narrower ones, and `cuts` are where each begins in the part."""

    part: Part
    low: int
    high: int
    cuts: Sequence[int]

    def covering(self, low: int, high: int) -> Slice:
        """A slice that has all the entries from `low` up to `high`, and perhaps some others."""
        edges = _edges(self.low, self.high)
        first = max(bisect.bisect_right(edges, low) - 1, 0)
        last = min(bisect.bisect_left(edges, high), _RANGES)
        return Slice(self.part, self.cuts[first], self.cuts[max(last, first)])


class Merge(NamedTuple):
    """A task that makes one run of slices. `is_last` when they are all of their range."""

    slices: list[Slice]
    low: int
    high: int
    is_last: bool

    @property
    def name(self) -> str:
        places = [(cut.part.shard.path, cut.start, cut.end) for cut in self.slices]
        return f"merge-{digest([places, self.low, self.high, self.is_last])}"

    @property
    def inputs(self) -> int:
        return sum(cut.end - cut.start for cut in self.slices)


# Runs tasks with so many entries in all, and gives the runs that each made, in the tasks' order.
RunMerges = Callable[[Iterator[Merge], int], list[list[Run]]]


def sort(runs: list[Run], memory: int, run_merges: RunMerges) -> list[Run]:
    """Runs whose ranges don't overlap, in order. The given runs all have one range."""
    piles = [runs]
    while any(len(pile) > 1 for pile in piles):
        piles = _deal_all(piles, memory, run_merges)
    return [run for pile in piles for run in pile]


def _deal_all(piles: list[list[Run]], memory: int, run_merges: RunMerges) -> list[list[Run]]:
    dealt: list[list[Run]] = []
    owners: list[list[Run]] = []

    def tasks() -> Iterator[Merge]:
        for pile in piles:
            if len(pile) <= 1:
                dealt.append(pile)
                continue
            for slices, low, high in _deal(pile, memory):
                dealt.append([])
                # Two at least, or a range of one value that is in many runs would never shrink.
                groups = list(within_memory(slices, memory, fewest=2))
                for group in groups:
                    owners.append(dealt[-1])
                    yield Merge(group, low, high, is_last=len(groups) == 1)

    entries = sum(run.part.shard.records for pile in piles if len(pile) > 1 for run in pile)
    for runs, owner in zip(run_merges(tasks(), entries), owners, strict=True):
        owner += runs
    return dealt


def _deal(pile: list[Run], memory: int) -> Iterator[tuple[list[Slice], int, int]]:
    """Adjacent ranges that fit in memory together, or one that doesn't."""
    edges = _edges(pile[0].low, pile[0].high)
    sizes = np.array([r.part.raw_size / r.part.shard.records for r in pile]) @ [
        r.cuts for r in pile
    ]
    first = 0
    while first < _RANGES:
        last = max(int(np.searchsorted(sizes, sizes[first] + memory, "right")) - 1, first + 1)
        slices = (Slice(run.part, run.cuts[first], run.cuts[last]) for run in pile)
        yield [cut for cut in slices if cut.start < cut.end], edges[first], edges[last]
        first = last


def _edges(low: int, high: int) -> list[int]:
    return [low + (high - low) * step // _RANGES for step in range(_RANGES + 1)]


def read_entries(job: Job, slices: Sequence[Slice], width: int) -> np.ndarray:
    """The slices' entries as the rows of an array of bytes."""
    entries = np.empty((sum(cut.end - cut.start for cut in slices), width), np.uint8)
    filled, job = 0, scratch_job(job)
    for part, start, end in slices:
        for batch in open_part(job, part).read(start, end):
            entries[filled : filled + len(batch)] = bytes_of(batch)[0].reshape(-1, width)
            filled += len(batch)
    return entries


def sort_entries(entries: np.ndarray) -> None:
    entries.view(f"S{entries.shape[1]}").sort(axis=0)


def leading_numbers(entries: np.ndarray) -> np.ndarray:
    return entries[:, :8].copy().view(">u8").ravel().astype(np.uint64)


def write_run(
    job: Job, result: TaskResult, label: str, entries: np.ndarray, low: int, high: int
) -> None:
    """Add sorted entries, whose numbers are from `low` up to `high`, to a task's result."""
    if not len(entries):
        return
    writer = PartWriter(scratch_job(job), result.name, label, limited=False)
    try:
        for start in range(0, len(entries), _ENTRIES_PER_WRITE):
            writer.write_batch(fixed_width(entries[start : start + _ENTRIES_PER_WRITE]))
        result.parts += writer.finish()
    except BaseException:
        writer.discard()
        raise
    starts = leading_numbers(entries).searchsorted(np.array(_edges(low, high)[:-1], np.uint64))
    result.cuts.append([low, high, *starts.tolist(), len(entries)])


def runs_of(results: Iterable[TaskResult], label: str) -> list[Run]:
    """The runs that `write_run` added under this label."""
    written = itertools.chain.from_iterable(zip(r.parts, r.cuts, strict=True) for r in results)
    return [
        Run(part, low, high, cuts)
        for part, (low, high, *cuts) in written
        if part.shard.split == label
    ]
