"""Decodes one Example by its schema, at a cost that doesn't grow with the size of its values.

The batch decoder takes a millisecond to start, whatever it is given. This one steps from feature to
feature in plain Python, and copies each value once. It knows only the encoding that protobuf's own
writers use, and leaves anything else, errors included, to the batch decoder.
"""

from __future__ import annotations

import mmap
import struct
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from readers.arrow.buffers import numpy_type
from readers.examples.annexes import reshaped
from readers.examples.errors import MalformedExample
from readers.examples.record import FIRST, LIST_TAGS, MAX_VARINT_BYTES, SECOND
from readers.examples.rests import apply_rests, join_floats
from readers.examples.sequences import is_feature_list
from readers.examples.values import value_type
from readers.examples.wire import unpack_short_varints, unpack_varints
from readers.schema import ANNEXES, RAW_DTYPES, REST, SHAPE, Feature

# Slices of these are bytes, so one copy makes a value.
RecordBuffer = bytes | mmap.mmap
# Takes a buffer, and the range of a list's one field in it.
Convert = Callable[[RecordBuffer, int, int], Any]
_Step = tuple[str, Convert]

_SHORT_HEADER_BYTES = 10  # Five tags, each with a length.
_FLOAT = struct.Struct("<f")


class SingleDecoder:
    """Decodes one record at a time.

    Attributes:
        others: The features that it can't convert, and for which it gives None.
    """

    def __init__(self, schema: Mapping[str, Feature]) -> None:
        self._nulls = dict.fromkeys(schema)
        self._plan: dict[bytes, tuple[_Step, int, bool]] = {}
        # All that stands before the values, for the entries so far whose lengths took one byte.
        self._short_headers: dict[bytes, _Step] = {}
        self.others: dict[str, Feature] = {}
        self._annexes: list[tuple[str, str, Callable[[Any, Any], Any]]] = []
        for name, feature in schema.items():
            if not self._add_step(name, feature):
                self.others[name] = feature
                continue
            for suffix, is_held, join in (
                (REST, feature.has_rest, _with_rest),
                (SHAPE, feature.needs_shapes, _with_shape),
            ):
                if is_held and name + suffix not in schema:
                    self._add_step(name + suffix, ANNEXES[suffix])
                    self._annexes.append((name, name + suffix, join))

    def _add_step(self, name: str, feature: Feature) -> bool:
        """Plan how to convert a feature. Return False if only the batch decoder can."""
        if convert := converter(feature):
            is_list = feature.kind == "bytes" and bool(feature.shape) and not feature.raw
            self._plan[name.encode()] = (name, convert), LIST_TAGS[feature.kind or ""], is_list
        return convert is not None

    def decode(self, data: RecordBuffer, at: int, end: int) -> dict[str, Any] | None:
        """Decode the record in `data[at:end]`, or return None if its encoding is unusual."""
        row, known = self._nulls.copy(), self._short_headers
        try:
            at, stop = _field(data, at, FIRST)
            if stop != end:
                return None
            while at < end:
                # Where the values start if each length takes one byte, as in most entries.
                start = at + _SHORT_HEADER_BYTES + data[at + 3]
                if step := known.get(data[at:start]):
                    at += 2 + data[at + 1]
                else:
                    step, start, at = self._entry(data, at)
                if at > end:
                    return None
                if step:
                    row[step[0]] = step[1](data, start, at)
        except (IndexError, ValueError, struct.error, MalformedExample):
            return None
        for name, annex, join in self._annexes:
            if (held := row.pop(annex, None)) is not None and row[name] is not None:
                row[name] = join(row[name], held)
        return row

    def _entry(self, data: RecordBuffer, entry: int) -> tuple[_Step | None, int, int]:
        """Parse one entry. Return its converter, if it is wanted, and the range of its values."""
        at, stop = _field(data, entry, FIRST)
        start, at = _field(data, at, FIRST)
        key = data[start:at]
        at, end = _field(data, at, SECOND)
        if end != stop:
            raise ValueError
        if key not in self._plan:
            key.decode()  # A name that isn't UTF-8 is an error.
            return None, at, stop
        step, tag, is_list = self._plan[key]
        at, end = _field(data, at, tag)
        if end == stop and not is_list and (at < stop or tag == FIRST):
            at, end = _field(data, at, FIRST)
            if end == stop and at - entry == _SHORT_HEADER_BYTES + len(key):
                self._short_headers[data[entry:at]] = step
        if end != stop:
            raise ValueError
        return step, at, stop


def _with_rest(rounded: np.ndarray, rest: bytes) -> np.ndarray | np.float64:
    if not rounded.ndim:
        return np.float64(join_floats([float(rounded)], rest)[0])
    counts, offsets = np.array([rounded.size]), np.array([0, len(rest)])
    exact = apply_rests(rounded.astype("<f4").ravel(), counts, np.frombuffer(rest, "u1"), offsets)
    return exact.reshape(rounded.shape)


def _with_shape(values: np.ndarray, shape: np.ndarray) -> np.ndarray:
    return reshaped(values, shape.tolist())


def _field(data: RecordBuffer, at: int, tag: int) -> tuple[int, int]:
    """Return the range of the content of the field at `at`. Another tag raises ValueError."""
    if data[at] != tag:
        raise ValueError
    if (size := data[at + 1]) < 0x80:
        return at + 2, at + 2 + size
    size += (data[at + 2] << 7) - 0x80
    if size < 1 << 14:
        return at + 3, at + 3 + size
    size += (data[at + 3] << 14) - (1 << 14)
    if size < 1 << 21:
        return at + 4, at + 4 + size
    size += (data[at + 4] << 21) - (1 << 21)
    if size < 1 << 28:
        return at + 5, at + 5 + size
    raise ValueError


def converter(feature: Feature) -> Convert | None:
    """Make the function that decodes one record's value of a feature, or return None if none can.

    The function raises ValueError for a value that doesn't fit the feature.
    """
    if feature.kind is None or is_feature_list(feature):
        return None
    declared = value_type(feature.kind, feature.dtype)
    if feature.raw:
        return _shaped(feature, _raw(np.dtype(RAW_DTYPES[feature.dtype or ""])))
    if feature.kind == "bytes":
        convert = {pa.binary(): _bytes, pa.string(): _text}.get(declared)
        return _shaped(feature, _items(convert)) if convert and feature.shape else convert
    dtype = numpy_type(declared)
    if feature.kind == "float" and dtype.kind == "f":
        if feature.shape:
            return _shaped(feature, _floats(dtype))
        return lambda data, start, end: dtype.type(*_FLOAT.unpack(data[start:end]))
    if feature.kind == "int64" and dtype.kind in "iubMm" and declared != pa.date64():
        bits = declared.bit_width - 1 if dtype.kind in "iMm" else min(declared.bit_width, 63)
        allowed = range(-1 << bits if dtype.kind in "iMm" else 0, 1 << bits)
        if feature.shape:
            return _shaped(feature, _integers(dtype, allowed))
        return _integer(dtype, allowed)
    return None


def _bytes(data: RecordBuffer, start: int, end: int) -> bytes:
    return data[start:end]


def _text(data: RecordBuffer, start: int, end: int) -> str:
    return data[start:end].decode()


def _items(convert: Convert) -> Convert:
    def items(data: RecordBuffer, at: int, end: int) -> np.ndarray:
        values = []
        while at < end:
            start, at = _field(data, at, FIRST)
            if at > end:
                raise ValueError
            values.append(convert(data, start, at))
        return np.fromiter(values, object, len(values))

    return items


def _view(data: RecordBuffer, start: int, end: int, dtype: np.dtype) -> np.ndarray:
    count, rest = divmod(end - start, dtype.itemsize)
    if rest:
        raise ValueError
    return np.frombuffer(data, dtype, count, start)


def _raw(dtype: np.dtype) -> Convert:
    if dtype.kind == "b":
        return lambda data, start, end: _view(data, start, end, np.dtype(np.uint8)) != 0
    return lambda data, start, end: _view(data, start, end, dtype).copy()


def _floats(dtype: np.dtype) -> Convert:
    stored = np.dtype("<f4")
    return lambda data, start, end: _view(data, start, end, stored).astype(dtype)


def _integers(dtype: np.dtype, allowed: range) -> Convert:
    def integers(data: RecordBuffer, start: int, end: int) -> np.ndarray:
        packed = np.frombuffer(data, np.uint8, end - start, start)
        short = unpack_short_varints(packed)
        numbers, _ = short or unpack_varints(packed, np.array([0, len(packed)]))
        if len(numbers) and not (int(numbers.min()) in allowed and int(numbers.max()) in allowed):
            raise ValueError
        return numbers.astype(dtype)

    return integers


def _integer(dtype: np.dtype, allowed: range) -> Convert:
    make, unit = dtype.type, np.datetime_data(dtype)[:1] if dtype.kind in "Mm" else ()
    smallest = [make(number, *unit) for number in range(min(allowed.stop, 0x80))]

    def integer(data: RecordBuffer, start: int, end: int) -> np.generic:
        number = data[end - 1]
        if end - start == 1 and number < len(smallest):
            return smallest[number]
        if number >= 0x80 or not 0 < end - start <= MAX_VARINT_BYTES:
            raise ValueError
        for byte in data[start : end - 1][::-1]:
            if byte < 0x80:
                raise ValueError
            number = number << 7 | byte & 0x7F
        if number >> 63:
            number -= 1 << 64
        if number not in allowed:
            raise ValueError
        return make(number, *unit)

    return integer


def _shaped(feature: Feature, flat: Convert) -> Convert:
    shape = (feature.block if feature.fixed else feature.ragged_shape) or (-1,)

    def shaped(data: RecordBuffer, start: int, end: int) -> np.ndarray:
        return flat(data, start, end).reshape(shape)

    # Only a raw array can have no axes here.
    return shaped if feature.shape else lambda *place: flat(*place).reshape(())[()]
