"""Chunks: numpy arrays with one row for each example, alone or nested in dicts and tuples."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from readers.errors import DataprepError

Chunk = Any


def map_arrays(function: Callable[..., Any], *chunks: Chunk) -> Any:
    """Apply `function` to the arrays at each place of the chunks. Lists become tuples."""
    first = chunks[0]
    for other in chunks[1:]:
        if _layout(other) != _layout(first):
            raise DataprepError(
                f"One part of the data holds {_layout(first)} where another holds "
                f"{_layout(other)}. Give all parts the same structure."
            )
    if isinstance(first, Mapping):
        return {key: map_arrays(function, *(chunk[key] for chunk in chunks)) for key in first}
    if isinstance(first, list | tuple):
        return tuple(map_arrays(function, *parts) for parts in zip(*chunks, strict=True))
    return function(*chunks)


def _layout(chunk: Chunk) -> str:
    if isinstance(chunk, Mapping):
        return f"the keys {sorted(chunk)}"
    return f"{len(chunk)} arrays" if isinstance(chunk, list | tuple) else "one array"


def arrays_of(chunk: Chunk) -> list[np.ndarray]:
    arrays: list[np.ndarray] = []
    map_arrays(arrays.append, chunk)
    return arrays


def row_count(chunk: Chunk) -> int:
    """Return the number of rows in a chunk, and refuse one that is malformed."""
    arrays = arrays_of(chunk)
    for array in arrays:
        if not isinstance(array, np.ndarray) or not array.ndim:
            raise DataprepError(
                "The data must be numpy arrays with a row for each example, alone or in dicts, "
                f"tuples and lists; it holds a {type(array).__name__}. Wrap lists in numpy.array."
            )
    if len({len(array) for array in arrays}) != 1:
        raise DataprepError(
            f"Arrays that go together have {[len(array) for array in arrays]} rows. "
            "Give each one row for each example."
        )
    return len(arrays[0])


def take(chunk: Chunk, rows: slice | np.ndarray) -> Chunk:
    return map_arrays(lambda array: array[rows], chunk)


def cut(chunk: Chunk, rows: int) -> Iterator[Chunk]:
    """Cut a chunk, in order, into chunks of at most `rows` rows. No chunk is empty."""
    return (take(chunk, slice(at, at + rows)) for at in range(0, row_count(chunk), rows))


def concatenate(chunks: list[Chunk]) -> Chunk:
    return chunks[0] if len(chunks) == 1 else map_arrays(lambda *a: np.concatenate(a), *chunks)


def conform(chunk: Chunk, sample: Chunk) -> Chunk:
    """Cast a chunk to the types of `sample`, for which the training step was traced."""
    return map_arrays(_conform, sample, chunk)


def _conform(sample: np.ndarray, array: np.ndarray) -> np.ndarray:
    floats = array.dtype.kind in "biuf" and sample.dtype.kind == "f"
    same_sort = (array.dtype == object) == (sample.dtype == object)
    fits = floats or (same_sort and np.can_cast(array.dtype, sample.dtype))
    if array.shape[1:] != sample.shape[1:] or not fits:
        raise DataprepError(
            f"The first example has a {sample.dtype} value of shape {sample.shape[1:]} where a "
            f"later one has {array.dtype} of shape {array.shape[1:]}. "
            "Give all examples one type and shape."
        )
    return array.astype(sample.dtype, copy=False)


def rows_within(chunk: Chunk, size: int) -> int:
    """Return how many rows like those of `chunk` fit in `size` bytes, and at least 1."""
    total = sum(
        array.nbytes + (sum(map(len, array.flat)) if array.dtype == object else 0)
        for array in arrays_of(chunk)
    )
    return max(size * row_count(chunk) // max(total, 1), 1)
