"""A uniform shuffle of any amount of data in bounded memory.

A *run* is a part whose records are in random order, so cutting it at random places deals its
records out at random. A *pile* is a set of runs that are yet to be mixed with each other. Each pass
deals every pile into smaller ones, and tasks turn each new pile's slices into as few runs as memory
allows. When every pile is one run, the piles end to end are a uniform permutation.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from dataprep.conversion.job import Part, Slice
from dataprep.conversion.stages.packing import Gather

# More piles in one pass would make slices much smaller than the blocks that hold them.
_MOST_PILES = 256
# Piles come out uneven, so they aim below the limit.
_FILL = 0.8

# Runs tasks, and gives the parts of each, in the tasks' order.
RunGathers = Callable[[Iterator[Gather], int], list[list[Part]]]


def shuffle(runs: list[Part], seed: int, split: int, memory: int, run: RunGathers) -> list[Part]:
    """Parts that hold the records of `runs` in random order. `split` tells splits apart."""
    piles = [runs]
    for depth in itertools.count(1):
        if all(len(pile) <= 1 for pile in piles):
            break
        piles = _deal_all(piles, seed, (depth, split), memory, run)
    return [part for pile in piles for part in pile]


def _deal_all(
    piles: list[list[Part]], seed: int, key: tuple[int, ...], memory: int, run: RunGathers
) -> list[list[Part]]:
    dealt: list[list[Part]] = []
    owners: list[list[Part]] = []

    # Tasks are made as workers ask for them: all of them at once can be millions of slices.
    def tasks() -> Iterator[Gather]:
        for number, pile in enumerate(piles):
            if len(pile) <= 1:
                dealt.append(pile)
                continue
            for slices in deal(pile, np.random.default_rng([seed, *key, number, 1]), memory):
                dealt.append([])
                for group in within_memory(slices, memory):
                    owners.append(dealt[-1])
                    yield Gather(group, (*key, len(owners), 2))

    records = sum(part.shard.records for pile in piles if len(pile) > 1 for part in pile)
    for parts, owner in zip(run(tasks(), records), owners, strict=True):
        owner += parts
    return dealt


def deal(pile: Sequence[Part], random: np.random.Generator, memory: int) -> Iterator[list[Slice]]:
    """The slices of each smaller pile. Every record has the same chance of each."""
    size = sum(part.raw_size for part in pile)
    count = 1 if size <= memory else min(math.ceil(size / (_FILL * memory)), _MOST_PILES)
    shares = random.multinomial([part.shard.records for part in pile], [1 / count] * count)
    ends = shares.cumsum(axis=1)
    for starts, stops in zip((ends - shares).T, ends.T, strict=True):
        places = zip(pile, starts.tolist(), stops.tolist(), strict=True)
        yield [Slice(part, start, end) for part, start, end in places if start < end]


def within_memory(slices: list[Slice], memory: int, fewest: int = 1) -> Iterator[list[Slice]]:
    """Groups of adjacent slices that fit in `memory`, or else have `fewest` slices."""
    group: list[Slice] = []
    size = 0.0
    for cut in slices:
        mine = cut.part.raw_size * (cut.end - cut.start) / cut.part.shard.records
        if len(group) >= fewest and size + mine > memory:
            yield group
            group, size = [], 0.0
        group.append(cut)
        size += mine
    if group:
        yield group
