"""Gives stored values back the types that the schema declares."""

from __future__ import annotations

import functools
import re

import numpy as np
import pyarrow as pa

from readers.arrow.buffers import bytes_of, number_array, numbers_of, offsets_from, row_at
from readers.errors import DataprepError
from readers.examples.errors import misfit
from readers.examples.features import Stored
from readers.schema import DECIMAL, RAW_DTYPES, Feature

_STORED_TYPES = {"int64": pa.int64(), "float": pa.float32(), "bytes": pa.binary(), None: pa.null()}
_LARGE_TYPES = {pa.binary(): pa.large_binary(), pa.string(): pa.large_string()}
MAX_OFFSET = 2**31 - 1


@functools.lru_cache(maxsize=1024)
def value_type(kind: str | None, dtype: str | None) -> pa.DataType:
    """Return the Arrow type of one value of a feature."""
    if dtype is None or kind is None:
        return _STORED_TYPES[kind]
    try:
        if match := re.fullmatch(r"timestamp\[(\w+), tz=(.+)\]", dtype):
            return pa.timestamp(*match.groups())
        if match := DECIMAL.fullmatch(dtype):
            return getattr(pa, f"decimal{match[1]}")(int(match[2]), int(match[3]))
        if match := re.fullmatch(r"fixed_size_binary\[(\d+)\]", dtype):
            return pa.binary(int(match[1]))
        return pa.type_for_alias(dtype)
    except (ValueError, OverflowError):
        raise DataprepError(
            f"The schema names the type {dtype!r}, which is unknown. Write it as pyarrow prints it."
        ) from None


def unpack_raw(name: str, feature: Feature, stored: Stored) -> Stored:
    """Reinterpret a raw array's bytes as the numbers that they stand for."""
    dtype = np.dtype(RAW_DTYPES[feature.dtype or ""])
    data, offsets = bytes_of(stored.values)
    counts, rest = np.divmod(np.diff(offsets[offsets_from(stored.counts)]), dtype.itemsize)
    if (wrong := (rest != 0) | (stored.counts > 1)).any():
        raise misfit(name, f"its bytes are not one array of {feature.dtype}", wrong.argmax())
    numbers = data != 0 if dtype.kind == "b" else np.require(data.view(dtype), requirements="A")
    return stored._replace(counts=counts, values=number_array(numbers))


def restore(name: str, feature: Feature, stored: Stored) -> pa.Array:
    """Cast a feature's flat values to their declared type. Text and bytes get 64-bit offsets."""
    values, declared = stored.values, value_type(feature.kind, feature.dtype)
    if feature.kind is None:
        return pa.nulls(0)
    if values.type == declared:
        return values
    try:
        return _convert(values, declared)
    except pa.ArrowException:
        row = row_at(offsets_from(stored.counts), _first_refused(values, declared))
        raise misfit(name, f"it holds a value that is no {declared}", row) from None


def _convert(values: pa.Array, declared: pa.DataType) -> pa.Array:
    if values.type == pa.float32():
        return values.cast(declared)
    if values.type == pa.int64():
        if pa.types.is_temporal(declared):
            return values.cast(f"int{declared.bit_width}").view(declared)
        if declared == pa.bool_():
            numbers = numbers_of(values, np.uint64)
            if numbers.max(initial=0) > 1:
                raise pa.ArrowInvalid
            return number_array(numbers != 0)
        return values.cast(declared)
    if declared == pa.binary():
        return values
    if declared == pa.string():
        text = values.view(pa.large_string())
        text.validate(full=True)
        return text
    if pa.types.is_floating(declared) or pa.types.is_integer(declared):
        data, offsets = bytes_of(values)
        if (np.diff(offsets) != declared.byte_width).any():
            raise pa.ArrowInvalid
        return pa.Array.from_buffers(declared, len(values), [None, pa.py_buffer(data.copy())])
    return values.cast(declared)


def compact(values: pa.Array) -> pa.Array:
    """Give text and bytes the usual 32-bit offsets, if those can hold them."""
    for small, large in _LARGE_TYPES.items():
        if values.type == large:
            data, offsets = bytes_of(values)
            if len(data) <= MAX_OFFSET:
                buffers = [None, pa.py_buffer(offsets.astype(np.int32)), pa.py_buffer(data)]
                return pa.Array.from_buffers(small, len(values), buffers)
    return values


def _first_refused(values: pa.Array, declared: pa.DataType) -> int:
    """Find the first value that can't be cast. Arrow doesn't name it, so this bisects."""
    low, high = 0, len(values)
    while high - low > 1:
        middle = (low + high) // 2
        try:
            _convert(values[low:middle], declared)
            low = middle
        except pa.ArrowException:
            high = middle
    return low
