"""Chunks: numpy arrays with one row for each example, alone or nested in dicts and tuples."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from readers.errors import DataprepError

Chunk = Any

# A worker shuffles its chunks, and then the rows of as many as fit in a window.
CHUNK_BYTES = 1 << 20
WINDOW_BYTES = 128 << 20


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


def cut(chunk: Chunk, chunk_bytes: int) -> Iterator[Chunk]:
    """The rows in order, in chunks of about this size. None is empty."""
    rows = row_count(chunk)
    step = max(chunk_bytes * rows // max(_size(chunk), 1), 1)
    return (take(chunk, slice(at, at + step)) for at in range(0, rows, step))


def concatenate(chunks: list[Chunk]) -> Chunk:
    return chunks[0] if len(chunks) == 1 else map_arrays(lambda *a: np.concatenate(a), *chunks)


def conform(chunk: Chunk, sample: Chunk) -> Chunk:
    """The chunk in the types of `sample`, for which the training step was traced."""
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


def batches(
    chunks: Iterable[Chunk], batch_size: int, rng: np.random.Generator | None = None
) -> Iterator[Chunk]:
    """Every row once, in batches that are full but for the last; shuffled if `rng` is given."""
    held: list[Chunk] = []
    size = rows = 0
    for chunk in chunks:
        held.append(chunk)
        size, rows = size + _size(chunk), rows + row_count(chunk)
        if rows >= batch_size and (rng is None or size >= WINDOW_BYTES):
            window, whole = _window(held, rng), rows - rows % batch_size
            yield from _slices(window, whole, batch_size)
            held = [take(window, np.arange(whole, rows))]
            size, rows = _size(held[0]), rows - whole
    if rows:
        yield from _slices(_window(held, rng), rows, batch_size)


def _window(chunks: list[Chunk], rng: np.random.Generator | None) -> Chunk:
    window = concatenate(chunks)
    chunks.clear()
    return window if rng is None else take(window, rng.permutation(row_count(window)))


def _slices(window: Chunk, rows: int, batch_size: int) -> Iterator[Chunk]:
    return (take(window, slice(at, at + batch_size)) for at in range(0, rows, batch_size))


def _size(chunk: Chunk) -> int:
    return sum(
        array.nbytes + (sum(map(len, array.flat)) if array.dtype == object else 0)
        for array in arrays_of(chunk)
    )
