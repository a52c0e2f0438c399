"""Batches as numpy arrays whose first axis is the records: one array, or a dict of them.

A null is None in an object array, and masked in any other.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from readers.errors import DataprepError

Columns: TypeAlias = np.ndarray | dict[str, np.ndarray]


def objects(values: Sequence[Any]) -> np.ndarray:
    """Make a one-dimensional object array, even of values that are arrays themselves."""
    return np.fromiter(values, object, len(values))


def take(columns: Columns, rows: slice | np.ndarray) -> Columns:
    """Select rows of a batch."""
    if isinstance(columns, dict):
        return {name: column[rows] for name, column in columns.items()}
    return columns[rows]


def concatenate(batches: Sequence[tuple[Columns, int]]) -> Columns:
    """Join batches, each given with its length. A feature that some lack is null there."""
    if len(batches) == 1:
        return batches[0][0]
    named = [(batch, count) for batch, count in batches if isinstance(batch, dict)]
    if not named:
        return _join("The records", [b for b, _ in batches if isinstance(b, np.ndarray)])
    if len(named) < len(batches):
        raise DataprepError("Only some of these sources have features, so they make no batch.")
    names = {name: None for batch, _ in named for name in batch}
    return {
        name: _join(
            f"Feature {name!r}",
            [batch[name] if name in batch else np.full(count, None) for batch, count in named],
        )
        for name in names
    }


def _join(what: str, arrays: list[np.ndarray]) -> np.ndarray:
    if any(array.dtype == object and array.ndim == 1 for array in arrays):
        return objects([value for array in arrays for value in split(array)])
    if len(forms := {f"{array.dtype}{list(array.shape[1:])}" for array in arrays}) > 1:
        raise DataprepError(
            f"{what} is {' and '.join(sorted(forms))} in different sources, which make no batch. "
            "Leave out batch_size, and make them alike with `transform`."
        )
    return (np.ma if any(map(np.ma.isMaskedArray, arrays)) else np).concatenate(arrays)


def split(array: np.ndarray) -> list[Any]:
    """Split a column into each record's value, with None for a null."""
    if array.dtype == object and array.ndim == 1:
        return array.tolist()
    values = list(np.ma.getdata(array))
    if np.ma.isMaskedArray(array):
        masks = np.ma.getmaskarray(array).reshape(len(array), -1)
        for row in np.flatnonzero(masks.any(axis=1)):
            values[row] = None
    elif array.dtype == object:  # Arrays of text, in which a null fills the record's row.
        values = [None if value.flat[0] is None else value for value in values]
    return values


def dicts(values: Mapping[str, Iterable[Any]], count: int) -> Iterator[dict[str, Any]]:
    """Make a dict for each of `count` records as it is asked for, from each feature's values."""
    if not values:
        return ({} for _ in range(count))
    return map(_dict_maker(len(values))(*values), *values.values())


@functools.cache
def _dict_maker(width: int) -> Callable[..., Callable[..., dict[str, Any]]]:
    # A dict display is several times as fast as `dict(zip())`. No name or value enters the code.
    keys, values = ([f"{letter}{at}" for at in range(width)] for letter in "kv")
    pairs = ", ".join(map("{}: {}".format, keys, values))
    return eval(f"lambda {', '.join(keys)}: lambda {', '.join(values)}: {{{pairs}}}")


def unmask(columns: Columns) -> Columns:
    """Replace a batch's masked arrays, whose masks PyTorch would silently drop.

    A null becomes NaN among floats. Any other array that has nulls becomes an object array.
    """
    if isinstance(columns, dict):
        return {name: _unmask(column) for name, column in columns.items()}
    return columns


def _unmask(array: np.ndarray) -> np.ndarray:
    if not isinstance(array, np.ma.MaskedArray):
        return array
    if array.dtype.kind == "f":
        return array.filled(np.nan)
    return objects(split(array)) if np.ma.is_masked(array) else array.data
