"""Converts Arrow values to the three kinds that an Example stores: int64, float32 and bytes.

A value that is outside the range of its kind is refused, with the number of its row.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dataprep.encoding.flatten import Leaf, unstorable_type
from readers.arrow.buffers import bytes_of, flags_of, numbers_of, validity_of
from readers.examples.rests import find_rests
from readers.schema import RAW_DTYPES

_MILLISECONDS_PER_DAY = 86_400_000
_BYTES_DTYPES = {
    pa.string(): "string",
    pa.large_string(): "string",
    pa.binary(): "binary",
    pa.large_binary(): "binary",
}


class Values(NamedTuple):
    """A feature's values as they are stored, with 0, NaN or empty bytes in place of nulls.

    Attributes:
        kind: "int64", "float" or "bytes", or None for a column of Arrow's null type.
        dtype: The name of the Arrow type that the values are read back as.
        data: The int64 or float32 numbers, or the bytes of all the values, one after another.
        offsets: For bytes, where each value starts in `data`.
        rests: For float64s that rounding changed, one bytes value for each row, which may be empty.
    """

    kind: str | None
    dtype: str | None
    data: np.ndarray
    offsets: np.ndarray | None = None
    rests: Values | None = None


def to_stored(leaf: Leaf, exact: bool, rounded: bool) -> Values:
    """Convert a leaf's values.

    With `exact`, each float64 or uint64 is stored as 8 bytes. With `rounded`, no rests are kept.
    """
    array, arrow_type = leaf.values, leaf.values.type
    if arrow_type in _BYTES_DTYPES:
        return _stored_bytes(array, _BYTES_DTYPES[arrow_type])
    dtype = str(arrow_type)
    if pa.types.is_null(arrow_type):
        return Values(None, None, np.empty(0, np.uint8))
    if pa.types.is_decimal(arrow_type):
        return _stored_bytes(array.cast(pa.large_string()), dtype)
    if pa.types.is_fixed_size_binary(arrow_type):
        return _stored_bytes(array.cast(pa.large_binary()), dtype, arrow_type.byte_width)
    numbers = _to_numbers(leaf)
    if exact and dtype in ("double", "uint64"):
        return Values("bytes", dtype, numbers.view(np.uint8), np.arange(len(numbers) + 1) * 8)
    if pa.types.is_floating(arrow_type):
        return _stored_floats(leaf, numbers, dtype, rounded)
    if dtype == "uint64" and int(numbers.max(initial=0)) >> 63:
        raise leaf.error_at(
            int((numbers >> 63).argmax()),
            f"has the value {numbers[(numbers >> 63).argmax()]}, which is outside int64. "
            f"Store the column as bytes with --exact {leaf.name}.",
        )
    if arrow_type == pa.date64():
        numbers, rest = np.divmod(numbers, _MILLISECONDS_PER_DAY)
        if rest.any():
            problem = "has a date with a time of day. Cast the column to a timestamp in a hook."
            raise leaf.error_at(int((rest != 0).argmax()), problem)
        dtype = str(pa.date32())
    return Values("int64", dtype, numbers.astype(np.int64, copy=False))


def to_raw(leaf: Leaf) -> Values | None:
    """Convert each row's list of numbers to one bytes value. Return None for other leaves."""
    dtype = str(leaf.values.type)
    if dtype not in RAW_DTYPES or leaf.offsets is None:
        return None
    numbers = np.ascontiguousarray(_to_numbers(leaf), RAW_DTYPES[dtype])
    return Values("bytes", dtype, numbers.view(np.uint8), leaf.offsets * numbers.itemsize)


def _stored_bytes(array: pa.Array, dtype: str, filler_size: int = 0) -> Values:
    """Convert text or bytes. A null becomes `filler_size` zero bytes, or "0" for a decimal."""
    data, offsets = bytes_of(array)
    if (valid := validity_of(array)) is not None:
        filler = b"0" if dtype.startswith("decimal") else bytes(filler_size)
        # Arrow lets a null cover any bytes.
        if filler or ((offsets[1:] != offsets[:-1]) & ~valid).any():
            data, offsets = bytes_of(array.cast(pa.large_binary()).fill_null(filler))
    return Values("bytes", dtype, data, offsets)


def _to_numbers(leaf: Leaf) -> np.ndarray:
    """Return numbers, booleans or times as a numpy array, with 0 or NaN in place of nulls."""
    array, arrow_type = leaf.values, leaf.values.type
    if pa.types.is_boolean(arrow_type):
        numbers = flags_of(array, 1)
    elif pa.types.is_floating(arrow_type):
        numbers = numbers_of(array, f"f{arrow_type.byte_width}")
    elif pa.types.is_unsigned_integer(arrow_type):
        numbers = numbers_of(array, f"u{arrow_type.byte_width}")
    elif pa.types.is_integer(arrow_type) or (
        pa.types.is_temporal(arrow_type) and not pa.types.is_interval(arrow_type)
    ):
        numbers = numbers_of(array, f"i{arrow_type.byte_width}")
    else:
        raise unstorable_type(leaf.name, arrow_type)
    valid = validity_of(array)
    if valid is None:
        return numbers
    return np.where(valid, numbers, np.nan) if numbers.dtype.kind == "f" else numbers * valid


def _stored_floats(leaf: Leaf, numbers: np.ndarray, dtype: str, rounded: bool) -> Values:
    """Round floats to float32. Keep their rests or, if `rounded`, refuse one that overflows."""
    with np.errstate(over="ignore", invalid="ignore"):
        floats = numbers.astype("<f4", copy=False)
    if dtype != "double":
        return Values("float", dtype, floats)
    if not rounded:
        rests = find_rests(numbers, floats, leaf.offsets)
        return Values("float", dtype, floats, rests=rests and Values("bytes", None, *rests))
    if (lost := np.isinf(floats) & np.isfinite(numbers)).any():
        raise leaf.error_at(
            int(lost.argmax()),
            f"has the value {numbers[lost.argmax()]}, which float32 would make infinite. "
            "Leave the column out of --float32.",
        )
    return Values("float", dtype, floats)
