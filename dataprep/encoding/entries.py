"""Encodes one Python scalar, flat list or array as an entry in an Example's map of features.

numpy is imported only for a value that needs it, and pyarrow never is.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from dataprep.encoding.features import Description
from readers.errors import DataprepError
from readers.examples.framing import ONE_BYTE, entry_start, varint
from readers.examples.rests import find_rests, split_floats
from readers.schema import REST, SHAPE

if TYPE_CHECKING:
    import numpy as np

# From this length on, as with a document's tokens, numpy encodes integers faster than a loop.
_LONG_LIST = 256
_FLOAT_NAMES = {2: "halffloat", 4: "float", 8: "double"}


class Entries(NamedTuple):
    """A value that is already encoded: its entries in an Example's map, and their features."""

    data: bytes
    features: tuple[Description, ...]

    @classmethod
    def of_example(cls, example: bytes, features: tuple[Description, ...]) -> Entries:
        """Take the entries out of a serialized Example by dropping its outer tag and length."""
        length_end = next(i for i in range(1, len(example)) if example[i] < 0x80)
        return cls(example[length_end + 1 :], features)


def scalar_entry(name: str, value: Any) -> bytes | None:
    """Return the map entry of one number, text or bytes, or None if `stored_value` declines it."""
    if (stored := stored_value(name, value)) is None:
        return None
    kind, _, _, payload, rest = stored
    entry = entry_start(name, kind, len(payload), True) + payload
    return entry + rest_start(name, rest) + rest if rest else entry


def rest_start(name: str, rest: bytes) -> bytes:
    """Return the bytes that come before `rest` in its entry."""
    return entry_start(name + REST, "bytes", len(rest), True)


@functools.lru_cache(maxsize=4096)
def shape_entry(name: str, shape: tuple[int, ...]) -> bytes:
    """Return the entry that holds the shape of the array `name`."""
    sizes = b"".join(map(varint, shape))
    return entry_start(name + SHAPE, "int64", len(sizes), True) + sizes


def raw_array(name: str, value: Any) -> Entries | None:
    """Return a numeric array's little-endian bytes and its feature, or None for any other value.

    Unlike that of other `Entries`, the result's `data` is the bare payload, with no header.
    """
    if not hasattr(value, "__array__") or _is_masked(value):
        return None
    array = to_numpy(name, value)
    if not array.ndim or array.dtype.kind not in "biuf" or array.itemsize > 8:
        return None
    data = array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes()
    feature = name, "bytes", _type_name(array.dtype), array.shape, False, (), True, array.ndim > 1
    return Entries(data, (feature,))


@functools.cache
def _type_name(dtype: np.dtype) -> str:
    """Return Arrow's name for a numpy type. This is cached because `dtype.name` is slow."""
    return _FLOAT_NAMES[dtype.itemsize] if dtype.kind == "f" else dtype.name


def to_numpy(name: str, value: object) -> np.ndarray:
    """Convert an array or any framework's tensor to numpy. `name` is the feature, for errors."""
    import numpy as np

    try:
        return np.asanyarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise DataprepError(
            f"Feature {name!r} is a {type(value).__name__} that numpy can't take: {error}"
        ) from None


def surrogate_error(name: str, error: UnicodeEncodeError) -> DataprepError:
    """Build the error for a text that can't be encoded as UTF-8."""
    return DataprepError(
        f"Feature {name!r} has the lone surrogate {error.object[error.start]!r}, which UTF-8 "
        "can't hold. Mend it in the hook: text.encode(errors='replace').decode()."
    )


def _is_masked(value: Any) -> bool:
    return hasattr(value, "mask") and not callable(value.mask)


_Stored = tuple[str | None, str | None, tuple[int, ...], bytes, bytes]


def stored_value(name: str, value: Any) -> _Stored | None:
    """Return the kind, dtype, shape, payload and rest of a scalar, a flat list or an array.

    Returns None for any rarer value, which the caller must pass to the column encoder.
    """
    of = type(value)
    if of is bytes:
        return "bytes", "binary", (), value, b""
    if of is int and 0 <= value < 0x80:
        return "int64", "int64", (), ONE_BYTE[value], b""
    if isinstance(value, str):
        return "bytes", "string", (), value.encode(), b""
    if isinstance(value, bytes | bytearray | memoryview):
        return "bytes", "binary", (), bytes(value), b""
    if isinstance(value, int | float):
        return _stored_list(name, [value], ())
    if of is list or of is tuple:
        return _stored_list(name, value, (len(value),))
    return _stored_array(name, value) if hasattr(value, "__array__") else None


def _stored_list(name: str, values: Sequence[Any], shape: tuple[int, ...]) -> _Stored | None:
    types = set(map(type, values))
    if not types:
        return None, None, shape, b"", b""
    if all(issubclass(of, int) for of in types):
        dtype = "bool" if types == {bool} else "int64"
        return "int64", dtype, shape, _pack_integers(name, values), b""
    if all(issubclass(of, float) for of in types):
        return "float", "double", shape, *split_floats(values)
    if types == {bytes}:
        return "bytes", "binary", shape, _bytes_list(values), b""
    if types == {str}:
        return "bytes", "string", shape, _bytes_list(value.encode() for value in values), b""
    return None


def _bytes_list(values: Iterable[bytes]) -> bytes:
    """Encode the content of a BytesList, in which each value has its own tag and length."""
    return b"".join([data for value in values for data in (b"\x0a", varint(len(value)), value)])


def _pack_integers(name: str, values: Sequence[int]) -> bytes:
    """Encode Python integers as packed varints, and refuse any that is outside int64."""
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

        return _pack_integer_array(np.array(values, np.int64))
    return b"".join([varint(value & 0xFFFFFFFFFFFFFFFF) for value in values])


def _stored_array(name: str, value: Any) -> _Stored | None:
    import numpy as np

    if _is_masked(value):  # It holds nulls.
        return None
    array = np.asarray(to_numpy(name, value))
    letter, flat = array.dtype.kind, array.ravel()
    if letter == "f" and array.itemsize <= 8:
        with np.errstate(over="ignore", invalid="ignore"):
            floats = flat.astype("<f4", copy=False)
        rests = find_rests(flat, floats, np.array([0, flat.size])) if array.itemsize == 8 else None
        rest = b"" if rests is None else rests[0].tobytes()
        return "float", _type_name(array.dtype), array.shape, floats.tobytes(), rest
    if letter in "biu":
        small = flat.size < 16 or array.dtype == np.uint64
        payload = (
            _pack_integers(name, flat.tolist())
            if small and flat.size
            else _pack_integer_array(flat)
        )
        return "int64", _type_name(array.dtype), array.shape, payload, b""
    if array.ndim == 0 and letter in "OSU":
        return stored_value(name, array.item())
    return _stored_list(name, flat.tolist(), array.shape) if letter in "OSU" else None


def _pack_integer_array(numbers: np.ndarray) -> bytes:
    """Encode a numpy array of integers as packed varints.

    `wire` has a version for whole columns. This one is faster for the few thousand numbers of a
    typical record, and needs no pyarrow.
    """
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
