"""Groups records of similar length into batches, and pads them.

Bucketing is one more step of the epoch's order, so a position still stands for one record, and a
saved state needs nothing but positions. Each rank's share is cut into *buckets* of whole batches.
A bucket's records are sorted by length and cut into batches, and those batches are shuffled.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import TypedDict

import numpy as np

from readers.errors import UsageError
from readers.loading.columns import Columns, concatenate, split, take
from readers.loading.order import EpochOrder, equal_windows, parts_by_stretch, permutation
from readers.loading.records import LoadedWindow, ReaderRecords
from readers.loading.stream import windows_of
from readers.wording import first_few

# Fewer batches would hardly be sorted. More take memory, and save under 1% of the padding.
_FEWEST_BATCHES, _MOST_BATCHES = 8, 128


class SavedBuckets(TypedDict):
    """How an epoch is bucketed, as JSON.

    Attributes:
        feature: The feature whose length counts.
        batch_size: The records in a batch.
        ranks: The number of ranks that began the epoch, whose shares each start a bucket.
    """

    feature: str
    batch_size: int
    ranks: int


def bucket_bounds(shares: Sequence[int], batch_size: int, window: int) -> np.ndarray:
    """Cut the stretches between `shares` into equal buckets of about `window` records or fewer."""
    size = min(max(window // batch_size, _FEWEST_BATCHES), _MOST_BATCHES) * batch_size
    parts = (
        start + equal_windows(end - start, -(-(end - start) // size), batch_size)
        for start, end in itertools.pairwise(shares)
    )
    return np.unique(np.concatenate([shares, *parts]))


def read_buckets(
    sources: Sequence[ReaderRecords],
    order: EpochOrder,
    bounds: np.ndarray,
    ranges: Iterable[Sequence[int]],
    saved: SavedBuckets,
    seeds: tuple[int, ...] | None,
) -> Iterator[tuple[np.ndarray, LoadedWindow]]:
    """Yield the numbers and the records at these ranges of positions, a bucket at a time.

    Without `seeds`, a bucket's batches come from the shortest to the longest.
    """
    wanted = list(parts_by_stretch(bounds, ranges))
    spans = [bounds[index : index + 2].tolist() for index, _ in wanted]
    ours, theirs = itertools.tee(order.at(spans))
    windows = zip(ours, windows_of(sources, theirs), strict=True)
    buckets = _regroup(windows, (end - start for start, end in spans))
    for (index, parts), (numbers, columns) in zip(wanted, buckets, strict=True):
        lengths = _lengths(columns, saved["feature"])
        places = _arrange(lengths, saved["batch_size"], seeds and (*seeds, index))
        places = np.concatenate([places[part] for part in parts])
        select = functools.partial(_select, columns, places)
        yield numbers[places], LoadedWindow(len(places), len(places), tuple, select)


def _select(columns: Columns, places: np.ndarray, part: slice) -> Columns:
    return take(columns, places[part])


def _regroup(
    windows: Iterator[tuple[np.ndarray, LoadedWindow]], sizes: Iterable[int]
) -> Iterator[tuple[np.ndarray, Columns]]:
    """Decode a series of windows into groups of these sizes, each with its records' numbers."""
    numbers, at = np.empty(0, np.int64), 0
    for missing in sizes:
        taken, decoded = [], []
        while missing:
            if at == len(numbers):
                (numbers, window), at = next(windows), 0
            count = min(missing, len(numbers) - at)
            taken.append(numbers[at : at + count])
            decoded.append((window.columns(slice(at, at + count)), count))
            at, missing = at + count, missing - count
        yield np.concatenate(taken), concatenate(decoded)


def _arrange(lengths: np.ndarray, batch_size: int, seeds: tuple[int, ...] | None) -> np.ndarray:
    """Return the order in which a bucket's records are served."""
    # The short batch is left unsorted, or `drop_last` would always drop the longest records.
    whole = len(lengths) // batch_size * batch_size
    batches = lengths[:whole].argsort(kind="stable").reshape(-1, batch_size)
    if seeds:
        batches = batches[permutation(len(batches), *seeds)]
    return np.concatenate([batches.ravel(), np.arange(whole, len(lengths))])


def _lengths(columns: Columns, feature: str) -> np.ndarray:
    if not isinstance(columns, dict) or feature not in columns:
        known = first_few(list(columns)) if isinstance(columns, dict) else "none"
        raise UsageError(f"bucket_by names no feature: {feature!r}. The features are: {known}.")
    try:
        return np.array([0 if one is None else len(one) for one in split(columns[feature])])
    except TypeError:
        raise UsageError(
            f"bucket_by needs a list, an array or text, and {feature!r} holds single values."
        ) from None


def pad_batches(
    batches: Iterable[tuple[Columns, int]], feature: str
) -> Iterator[tuple[Columns, int]]:
    """Pad every feature that holds numeric arrays of varying size, and add `NAME.length`.

    `feature` gets its lengths even if it is text, which can't be padded.
    """
    # An array of each feature, which gives the type to a batch in which all its values are null.
    samples: dict[str, np.ndarray] = {}
    for batch, count in batches:
        assert isinstance(batch, dict)
        padded = dict(batch)
        for name, column in batch.items():
            is_ragged = column.dtype == object and column.ndim == 1
            values = column.tolist() if is_ragged else []
            if numeric := [v for v in values if isinstance(v, np.ndarray) and v.dtype != object]:
                samples[name] = max(numeric, key=np.size)
            if is_padded := is_ragged and name in samples:
                padded[name] = _pad(name, values, samples[name])
            if is_padded or name == feature:
                if (key := f"{name}.length") in batch:
                    raise UsageError(f"bucket_by adds {key!r}, which the records have already.")
                padded[key] = _lengths(batch, name)
        yield padded, count


def _pad(name: str, values: list[np.ndarray | None], sample: np.ndarray) -> np.ndarray:
    present = {row: value for row, value in enumerate(values) if value is not None and len(value)}
    shapes = [value.shape for value in present.values()] or [(0, *sample.shape[1:])]
    padded = np.zeros((len(values), *np.max(shapes, axis=0)), sample.dtype)
    for row, value in present.items():
        if np.ma.is_masked(value) or value.dtype != sample.dtype:
            raise UsageError(
                f"Feature {name!r} has nulls inside its lists, or lists of several types, which "
                "can't be padded. Leave it out with `columns`."
            )
        padded[row][tuple(slice(size) for size in value.shape)] = value
    return padded
