"""Views of Arrow arrays as numpy arrays, and back, without copies.

`pyarrow.array` would do some of this, but it imports pandas, which costs each worker half a second.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeAlias

from readers.lazy import LazyModule

if TYPE_CHECKING:
    from collections.abc import Sequence
    from mmap import mmap

    import numpy as np
    import numpy.typing as npt
    import pyarrow as pa
else:  # `--help`, `inspect` and a conversion of files need neither.
    np, pa = LazyModule("numpy"), LazyModule("pyarrow")

BytesLike: TypeAlias = "bytes | bytearray | memoryview | mmap | np.ndarray"


def numbers_of(array: pa.Array, dtype: npt.DTypeLike) -> np.ndarray:
    """View a fixed-width array's values in numpy. A null's slot may hold anything."""
    if not len(array):
        return np.empty(0, dtype)
    return np.frombuffer(array.buffers()[1], dtype, array.offset + len(array))[array.offset :]


def numpy_type(arrow_type: pa.DataType) -> np.dtype:
    """Return numpy's type for an Arrow number, boolean or time, and `object` for any other."""
    if pa.types.is_date(arrow_type):
        return np.dtype("M8[D]" if arrow_type == pa.date32() else "M8[ms]")
    if pa.types.is_temporal(arrow_type) and not pa.types.is_interval(arrow_type):
        return np.dtype(f"{'M' if pa.types.is_timestamp(arrow_type) else 'm'}8[{arrow_type.unit}]")
    if pa.types.is_floating(arrow_type):
        return np.dtype(f"f{arrow_type.byte_width}")
    is_plain = pa.types.is_integer(arrow_type) or pa.types.is_boolean(arrow_type)
    return np.dtype(str(arrow_type) if is_plain else object)


def flags_of(array: pa.Array, buffer: int) -> np.ndarray:
    """Unpack the bitmap in the array's buffer number `buffer` into booleans."""
    if not len(array):
        return np.empty(0, bool)
    bits = np.frombuffer(array.buffers()[buffer], np.uint8)[array.offset // 8 :]
    skip = array.offset % 8
    return np.unpackbits(bits, count=skip + len(array), bitorder="little")[skip:].view(bool)


def validity_of(array: pa.Array) -> np.ndarray | None:
    """Return a flag for each value that is not null, or None if the array has no nulls."""
    nulls = array.null_count
    if nulls == 0:
        return None
    return np.zeros(nulls, bool) if nulls == len(array) else flags_of(array, 0)


def bytes_of(array: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Return the bytes of a text or binary array, and its values' offsets in them, from 0."""
    if not len(array):
        return np.empty(0, np.uint8), np.zeros(1, np.int64)
    offsets = offsets_of(array)
    data = np.frombuffer(data_of(array), np.uint8)[offsets[0] : offsets[-1]]
    return data, np.subtract(offsets, offsets[0], dtype=np.int64)


def offsets_of(array: pa.Array) -> np.ndarray:
    """Return where each value of a binary array starts in `data_of`, and where the last ends."""
    large = pa.types.is_large_binary(array.type) or pa.types.is_large_string(array.type)
    offsets = np.frombuffer(
        array.buffers()[1], np.int64 if large else np.int32, array.offset + len(array) + 1
    )
    return offsets[array.offset :]


def data_of(array: pa.Array) -> memoryview:
    """View the whole data buffer of a text or binary array, even if the array is a slice."""
    return memoryview(array.buffers()[2] or b"").cast("B")


def bitmap(flags: np.ndarray) -> pa.Buffer:
    """Pack booleans into an Arrow bitmap."""
    return pa.py_buffer(np.packbits(flags, bitorder="little"))


def number_array(
    numbers: np.ndarray, arrow_type: pa.DataType | None = None, valid: np.ndarray | None = None
) -> pa.Array:
    """Wrap a numpy array as an Arrow array, with nulls where `valid` is false."""
    data = bitmap(numbers) if numbers.dtype == bool else pa.py_buffer(np.ascontiguousarray(numbers))
    buffers = [None if valid is None else bitmap(valid), data]
    arrow_type = arrow_type or pa.from_numpy_dtype(numbers.dtype)
    return pa.Array.from_buffers(arrow_type, len(numbers), buffers)


def binary_array(data: BytesLike, offsets: Sequence[int] | np.ndarray) -> pa.Array:
    """Wrap a buffer and its offsets as a `large_binary` array."""
    buffers = [None, pa.py_buffer(np.ascontiguousarray(offsets, np.int64)), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)


def fixed_width(rows: np.ndarray) -> pa.Array:
    """Make a `large_binary` array with the bytes of each row of a numpy array."""
    return binary_array(rows.tobytes(), np.arange(len(rows) + 1) * (rows.nbytes // len(rows)))


def ranges(data: BytesLike, starts: np.ndarray, ends: np.ndarray) -> pa.Array:
    """View ascending ranges of `data` as an array's even values, and the gaps as its odd ones."""
    bounds = np.zeros(max(2 * len(starts), 1), np.int64)
    bounds[: 2 * len(starts) : 2], bounds[1::2] = starts, ends
    return binary_array(data, bounds)


def gather(data: BytesLike, starts: np.ndarray, ends: np.ndarray) -> pa.Array:
    """Copy ascending ranges of `data` into one binary array."""
    return ranges(data, starts, ends).take(number_array(np.arange(0, 2 * len(starts), 2)))


def windows(data: np.ndarray, dtype: npt.DTypeLike) -> np.ndarray:
    """View `data` as overlapping items of `dtype`, one starting at each byte."""
    dtype = np.dtype(dtype)
    return np.ndarray(len(data) - dtype.itemsize + 1, dtype, data, strides=(1,))


def padded(data: np.ndarray, room: int) -> np.ndarray:
    """Copy `data` with `room` zero bytes after it, so that reads past its end are safe."""
    return np.concatenate([data, np.zeros(room, np.uint8)])


def offsets_from(counts: np.ndarray) -> np.ndarray:
    """Return the running totals of `counts`, starting with 0."""
    offsets = np.zeros(len(counts) + 1, np.int64)
    counts.cumsum(out=offsets[1:])
    return offsets


def row_at(offsets: np.ndarray | None, index: int | np.integer) -> int:
    """Return the row that holds the value at `index`. Without offsets, each row holds one."""
    return int(index if offsets is None else np.searchsorted(offsets, index, "right") - 1)


def spread(values: pa.Array, filled: np.ndarray) -> pa.Array:
    """Put `values` in the places where `filled` is true, and nulls in the others."""
    return values.take(number_array(np.cumsum(filled) - 1, pa.int64(), filled))
