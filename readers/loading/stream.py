"""Serves windows of records, one record or one batch at a time."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from readers.arrow.buffers import offsets_from
from readers.loading.columns import Columns, concatenate, take, unmask
from readers.loading.records import LoadedWindow, ReaderRecords


def rows_of(windows: Iterable[LoadedWindow]) -> Iterator[Any]:
    """Return the windows' records, one at a time."""
    return itertools.chain.from_iterable(window.rows() for window in windows)


def batches_of(windows: Iterable[LoadedWindow], size: int) -> Iterator[tuple[Columns, int]]:
    """Yield batches with their lengths. All but the last have `size` records."""
    begun: list[tuple[Columns, int]] = []
    missing = size
    for window in windows:
        at = 0
        while at < window.size:
            if not begun and window.size - at >= size:
                count = min(max(window.step, size), window.size - at) // size * size
                columns = window.columns(slice(at, at + count))
                for start in range(0, count, size):
                    yield unmask(take(columns, slice(start, start + size))), size
            else:
                count = min(missing, window.size - at)
                begun.append((window.columns(slice(at, at + count)), count))
                if not (missing := missing - count):
                    yield unmask(concatenate(begun)), size
                    begun, missing = [], size
            at += count
    if begun:
        yield unmask(concatenate(begun)), size - missing


def windows_of(
    sources: Sequence[ReaderRecords], wanted: Iterable[np.ndarray]
) -> Iterator[LoadedWindow]:
    """Load a window for each array of numbers, which count through the sources end to end."""
    if len(sources) == 1:
        return sources[0].windows(wanted)
    bases = offsets_from(np.array([source.count for source in sources]))
    ours, *theirs = itertools.tee(wanted, len(sources) + 1)

    def within(place: int) -> Iterator[np.ndarray]:
        start, end = bases[place : place + 2]
        return (numbers[(start <= numbers) & (numbers < end)] - start for numbers in theirs[place])

    streams = [source.windows(within(place)) for place, source in enumerate(sources)]
    return (
        _interleave(windows, bases.searchsorted(numbers, "right") - 1)
        for numbers, *windows in zip(ours, *streams, strict=True)
    )


def _interleave(windows: Sequence[LoadedWindow], sources: np.ndarray) -> LoadedWindow:
    """Merge windows into one. `sources` says which window each record comes from."""
    places = [np.flatnonzero(sources == source) for source in range(len(windows))]

    def slices(part: slice) -> dict[int, slice]:
        bounds = (mine.searchsorted([part.start, part.stop]).tolist() for mine in places)
        return {source: slice(*span) for source, span in enumerate(bounds) if span[0] < span[1]}

    def rows() -> Iterator[Any]:
        streams = [iter(window.rows()) for window in windows]
        return (next(streams[source]) for source in sources.tolist())

    def columns(part: slice) -> Columns:
        parts = [(windows[n].columns(at), at.stop - at.start) for n, at in slices(part).items()]
        return take(concatenate(parts), sources[part].argsort(kind="stable").argsort())

    step = min(window.step * len(sources) // window.size for window in windows if window.size)
    return LoadedWindow(len(sources), step, rows, columns)
