"""One plain value as its entry in an Example's map: a scalar, a flat list or an array."""

from __future__ import annotations

import functools
import struct
from collections.abc import Iterable
from typing import Any, NamedTuple

from dataprep.encoding.features import PLAIN_FLOAT, Description
from readers.errors import DataprepError
from readers.examples.framing import ONE_BYTE, entry_start, varint

# From this length on, as with a document's tokens, numpy encodes integers faster than a loop.
_LONG_LIST = 256
_FLOAT_NAMES = {2: "halffloat", 4: "float", 8: "double"}


class Entries(NamedTuple):
    """A value that is encoded already: its entries in an Example's map, and their features."""

    data: bytes
    features: tuple[Description, ...]

    @classmethod
    def of_example(cls, example: bytes, features: tuple[Description, ...]) -> Entries:
        length_end = next(i for i in range(1, len(example)) if example[i] < 0x80)
        return cls(example[length_end + 1 :], features)


def scalar_entry(name: str, value: Any) -> bytes | None:
    """The map entry of one number, text or bytes. None if the column encoder must judge it."""
    if (stored := stored_value(name, value)) is None:
        return None
    return entry_start(name, stored[0], len(stored[3]), True) + stored[3]


def raw_array(name: str, value: Any) -> Entries | None:
    """The little-endian bytes of an array of numbers. None for any other value."""
    if not hasattr(value, "__array__") or _is_masked(value):
        return None
    array = as_array(name, value)
    if not array.ndim or array.dtype.kind not in "biuf" or array.itemsize > 8:
        return None
    data = array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes()
    return Entries(data, ((name, "bytes", _type_name(array.dtype), array.shape, False, (), True),))


@functools.cache
def _type_name(dtype: Any) -> str:
    """numpy takes microseconds to name a type."""
    return _FLOAT_NAMES[dtype.itemsize] if dtype.kind == "f" else dtype.name


def as_array(name: str, value: Any) -> Any:
    """A numpy array, from one or from any framework's tensor."""
    import numpy as np

    try:
        return np.asanyarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise DataprepError(
            f"Feature {name!r} is a {type(value).__name__} that numpy can't take: {error}"
        ) from None


def lone_surrogate(name: str, error: UnicodeEncodeError) -> DataprepError:
    return DataprepError(
        f"Feature {name!r} has the lone surrogate {error.object[error.start]!r}, which UTF-8 "
        "can't hold. Mend it in the hook: text.encode(errors='replace').decode()."
    )


def _is_masked(value: Any) -> bool:
    return hasattr(value, "mask") and not callable(value.mask)


_Stored = tuple[str | None, str | None, tuple[int, ...], bytes]


def stored_value(name: str, value: Any) -> _Stored | None:
    """A value's kind, dtype, shape and payload; None if it isn't one of the common ones."""
    of = type(value)
    if of is bytes:
        return "bytes", "binary", (), value
    if of is int and 0 <= value < 0x80:
        return "int64", "int64", (), ONE_BYTE[value]
    if isinstance(value, str):
        return "bytes", "string", (), value.encode()
    if isinstance(value, bytes | bytearray | memoryview):
        return "bytes", "binary", (), bytes(value)
    if isinstance(value, int | float):
        return _stored_list(name, [value], ())
    if of is list or of is tuple:
        return _stored_list(name, value, (len(value),))
    return _stored_array(name, value) if hasattr(value, "__array__") else None


def _stored_list(name: str, values: Any, shape: tuple[int, ...]) -> _Stored | None:
    types = set(map(type, values))
    if not types:
        return None, None, shape, b""
    if all(issubclass(of, int) for of in types):
        return "int64", "bool" if types == {bool} else "int64", shape, _integers(name, values)
    if all(issubclass(of, float) for of in types):
        try:
            return "float", PLAIN_FLOAT, shape, struct.pack(f"<{len(values)}f", *values)
        except OverflowError:
            return None  # The column encoder names the value and the remedy.
    if types == {bytes}:
        return "bytes", "binary", shape, _fields(values)
    if types == {str}:
        return "bytes", "string", shape, _fields(value.encode() for value in values)
    return None


def _fields(values: Iterable[bytes]) -> bytes:
    return b"".join([data for value in values for data in (b"\x0a", varint(len(value)), value)])


def _integers(name: str, values: Any) -> bytes:
    low, high = min(values), max(values)
    if low < -(1 << 63) or high >= 1 << 63:
        wrong = high if high >= 1 << 63 else low
        raise DataprepError(
            f"Feature {name!r} has the value {wrong}, outside int64. Store it as text."
        )
    if low >= 0 and high < 0x80:
        return bytes(values)
    if len(values) >= _LONG_LIST:
        import numpy as np

        return _varints(np.array(values, np.int64))
    return b"".join([varint(value & 0xFFFFFFFFFFFFFFFF) for value in values])


def _stored_array(name: str, value: Any) -> _Stored | None:
    import numpy as np

    if _is_masked(value):  # It holds nulls.
        return None
    array = np.asarray(as_array(name, value))
    letter, flat = array.dtype.kind, array.ravel()
    if letter == "f" and array.itemsize <= 8:
        try:
            with np.errstate(over="raise"):
                payload = flat.astype("<f4", copy=False).tobytes()
        except FloatingPointError:
            return None
        return "float", _type_name(array.dtype), array.shape, payload
    if letter in "biu":
        small = flat.size < 16 or array.dtype == np.uint64
        payload = _integers(name, flat.tolist()) if small and flat.size else _varints(flat)
        return "int64", _type_name(array.dtype), array.shape, payload
    if array.ndim == 0 and letter in "OSU":
        return stored_value(name, array.item())
    return _stored_list(name, flat.tolist(), array.shape) if letter in "OSU" else None


def _varints(numbers: Any) -> bytes:
    import numpy as np

    numbers = numbers.astype(np.int64).view(np.uint64)
    longest = max(-(-int(numbers.max(initial=0)).bit_length() // 7), 1)
    groups = np.empty((len(numbers), longest), np.uint8)
    used = np.ones(groups.shape, bool)
    for place in range(longest):
        groups[:, place] = numbers & 0x7F
        numbers = numbers >> 7
        if place + 1 < longest:
            used[:, place + 1] = more = numbers != 0
            groups[:, place] |= more.view(np.uint8) << 7
    return groups.ravel().compress(used.ravel()).tobytes()
