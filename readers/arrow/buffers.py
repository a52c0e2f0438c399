"""Views of Arrow arrays as numpy arrays, and back, without copies.

`pyarrow.array` would do some of this, but it imports pandas, which costs each worker half a second.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from readers.lazy import LazyModule

if TYPE_CHECKING:
    import numpy as np
    import pyarrow as pa
else:  # `--help`, `inspect` and a conversion of files need neither.
    np, pa = LazyModule("numpy"), LazyModule("pyarrow")


def numbers_of(array: pa.Array, dtype: Any) -> np.ndarray:
    """The slots of a fixed-width array. Those of nulls hold anything."""
    if not len(array):
        return np.empty(0, dtype)
    return np.frombuffer(array.buffers()[1], dtype, array.offset + len(array))[array.offset :]


def numpy_type(arrow_type: pa.DataType) -> np.dtype:
    """numpy's type for numbers, booleans and times. For any other, `object`."""
    if pa.types.is_date(arrow_type):
        return np.dtype("M8[D]" if arrow_type == pa.date32() else "M8[ms]")
    if pa.types.is_temporal(arrow_type) and not pa.types.is_interval(arrow_type):
        return np.dtype(f"{'M' if pa.types.is_timestamp(arrow_type) else 'm'}8[{arrow_type.unit}]")
    if pa.types.is_floating(arrow_type):
        return np.dtype(f"f{arrow_type.byte_width}")
    is_plain = pa.types.is_integer(arrow_type) or pa.types.is_boolean(arrow_type)
    return np.dtype(str(arrow_type) if is_plain else object)


def flags_of(array: pa.Array, buffer: int) -> np.ndarray:
    """One of an array's bitmaps, as booleans."""
    if not len(array):
        return np.empty(0, bool)
    bits = np.frombuffer(array.buffers()[buffer], np.uint8)[array.offset // 8 :]
    skip = array.offset % 8
    return np.unpackbits(bits, count=skip + len(array), bitorder="little")[skip:].view(bool)


def validity_of(array: pa.Array) -> np.ndarray | None:
    """Which values are not null. None when all are."""
    nulls = array.null_count
    if nulls == 0:
        return None
    return np.zeros(nulls, bool) if nulls == len(array) else flags_of(array, 0)


def bytes_of(array: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """The bytes of a text or binary array, and the offsets of its values in them, from 0."""
    if not len(array):
        return np.empty(0, np.uint8), np.zeros(1, np.int64)
    offsets = offsets_of(array)
    data = np.frombuffer(data_of(array), np.uint8)[offsets[0] : offsets[-1]]
    return data, np.subtract(offsets, offsets[0], dtype=np.int64)


def offsets_of(array: pa.Array) -> np.ndarray:
    """Where each value of a text or binary array starts in `data_of`, then where the last ends."""
    large = pa.types.is_large_binary(array.type) or pa.types.is_large_string(array.type)
    offsets = np.frombuffer(
        array.buffers()[1], np.int64 if large else np.int32, array.offset + len(array) + 1
    )
    return offsets[array.offset :]


def data_of(array: pa.Array) -> memoryview:
    return memoryview(array.buffers()[2] or b"").cast("B")


def bitmap(flags: np.ndarray) -> pa.Buffer:
    return pa.py_buffer(np.packbits(flags, bitorder="little"))


def number_array(
    numbers: np.ndarray, arrow_type: pa.DataType | None = None, valid: np.ndarray | None = None
) -> pa.Array:
    data = bitmap(numbers) if numbers.dtype == bool else pa.py_buffer(np.ascontiguousarray(numbers))
    buffers = [None if valid is None else bitmap(valid), data]
    arrow_type = arrow_type or pa.from_numpy_dtype(numbers.dtype)
    return pa.Array.from_buffers(arrow_type, len(numbers), buffers)


def binary_array(data: Any, offsets: Any) -> pa.Array:
    """A `large_binary` array over a buffer and its offsets."""
    buffers = [None, pa.py_buffer(np.ascontiguousarray(offsets, np.int64)), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)


def fixed_width(rows: np.ndarray) -> pa.Array:
    """A `large_binary` array with the bytes of each row of a numpy array."""
    return binary_array(rows.tobytes(), np.arange(len(rows) + 1) * (rows.nbytes // len(rows)))


def ranges(data: Any, starts: np.ndarray, ends: np.ndarray) -> pa.Array:
    """Ascending ranges of `data` as the even values of an array. The gaps are the odd ones."""
    bounds = np.zeros(max(2 * len(starts), 1), np.int64)
    bounds[: 2 * len(starts) : 2], bounds[1::2] = starts, ends
    return binary_array(data, bounds)


def gather(data: Any, starts: np.ndarray, ends: np.ndarray) -> pa.Array:
    """Copy ascending ranges of `data` into one binary array."""
    return ranges(data, starts, ends).take(number_array(np.arange(0, 2 * len(starts), 2)))


def windows(data: np.ndarray, dtype: Any) -> np.ndarray:
    """`data` seen as overlapping items, one starting at each byte."""
    dtype = np.dtype(dtype)
    return np.ndarray(len(data) - dtype.itemsize + 1, dtype, data, strides=(1,))


def padded(data: np.ndarray, room: int) -> np.ndarray:
    """A copy of `data` after which a window of `room` bytes can still be read."""
    return np.concatenate([data, np.zeros(room, np.uint8)])


def offsets_from(counts: np.ndarray) -> np.ndarray:
    offsets = np.zeros(len(counts) + 1, np.int64)
    counts.cumsum(out=offsets[1:])
    return offsets


def row_at(offsets: np.ndarray | None, index: Any) -> int:
    """The row that holds the value at `index`. Without offsets, each row holds one."""
    return int(index if offsets is None else np.searchsorted(offsets, index, "right") - 1)


def spread(values: pa.Array, filled: np.ndarray) -> pa.Array:
    """`values` in the places where `filled` is true, and nulls in the others."""
    return values.take(number_array(np.cumsum(filled) - 1, pa.int64(), filled))
