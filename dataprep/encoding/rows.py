"""One dict -> one serialized Example, with no import of TensorFlow, protobuf or numpy.

The common values are written here. Rarer ones (dates, decimals, nested lists, lists with nulls)
go to the column encoder, so both store a value the same way.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from readers.errors import DataprepError
from readers.schema import Feature, Schema, merge_schemas

_TAGS = {"bytes": b"\x0a", "float": b"\x12", "int64": b"\x1a"}
_PROTO_KINDS = {"bytes_list": "bytes", "float_list": "float", "int64_list": "int64"}
_SMALL = [bytes([n]) for n in range(0x80)]
_MAX_NESTING = 32
_SHAPES_REMEMBERED = 4096

# A feature's name, kind, dtype and shape: cheaper to build and to hash than a Feature.
_Description = tuple[Any, ...]


class SchemaConflictError(DataprepError):
    """Records disagree on a feature's type. Neither is the wrong one, so it is never skipped."""


def _varint(number: int) -> bytes:
    if number < 0x80:
        return _SMALL[number]
    encoded = bytearray()
    while number >= 0x80:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)


@functools.lru_cache(maxsize=1 << 14)
def _entry_start(name: str, kind: str | None, size: int, packed: bool) -> bytes:
    """All that comes before a feature's payload of `size` bytes."""
    start = b"\x0a" + _varint(size) if packed else b""
    if kind:
        start = _TAGS[kind] + _varint(len(start) + size) + start
    key = name.encode()
    start = b"\x0a" + _varint(len(key)) + key + b"\x12" + _varint(len(start) + size) + start
    return b"\x0a" + _varint(len(start) + size) + start


class RowEncoder:
    """Encodes dicts, and keeps the schema of all that it was told to `keep`."""

    def __init__(self, exact: Collection[str] = ()) -> None:
        self.schema: Schema | None = None
        self.narrowed: dict[str, None] = {}
        self._exact = exact
        self._seen: set[tuple[_Description, ...]] = set()

    def encode(self, row: Mapping[str, Any]) -> tuple[bytes, tuple[_Description, ...]]:
        """The Example, and its features for `keep`."""
        pieces: list[bytes] = [b""]
        features: list[_Description] = []
        self._add_all(row, "", pieces, features)
        pieces[0] = b"\x0a" + _varint(sum(map(len, pieces)))
        return b"".join(pieces), tuple(features)

    def keep(self, features: tuple[_Description, ...]) -> None:
        """Count a record that is written into the schema."""
        if features in self._seen:
            return
        if len(self._seen) >= _SHAPES_REMEMBERED:
            self._seen.clear()
        self._seen.add(features)
        schema = {name: Feature(*rest) for name, *rest in features}
        if len(schema) < len(features):
            names = [name for name, *_ in features]
            twice = next(name for name in names if names.count(name) > 1)
            raise SchemaConflictError(
                f"Two values would both be the feature {twice!r}. Rename one."
            )
        self.keep_schema(schema)

    def keep_schema(self, schema: Schema) -> None:
        self.narrowed |= {
            n: None for n, f in schema.items() if (f.kind, f.dtype) == ("float", "double")
        }
        try:
            self.schema = schema if self.schema is None else merge_schemas(self.schema, schema)
        except DataprepError as error:
            raise SchemaConflictError(str(error)) from None

    def _add_all(
        self, row: Mapping[str, Any], prefix: str, pieces: list[bytes], features: list[_Description]
    ) -> None:
        for key, value in row.items():
            if not isinstance(key, str):
                raise DataprepError(f"A feature's name must be text; got {key!r}.")
            name = prefix + key
            if value is None:
                continue
            if type(value) is dict:
                if prefix.count(".") > _MAX_NESTING:
                    raise DataprepError(f"{name!r} nests over {_MAX_NESTING} deep. Flatten it.")
                self._add_all(value, f"{name}.", pieces, features)
            elif name in self._exact or (stored := _stored(name, value)) is None:
                self._add_through_arrow(name, value, pieces, features)
            else:
                kind, dtype, shape, payload = stored
                packed = shape == () if kind == "bytes" else bool(payload)
                pieces += _entry_start(name, kind, len(payload), packed), payload
                features.append((name, kind, dtype, shape))

    def _add_through_arrow(
        self, name: str, value: Any, pieces: list[bytes], features: list[_Description]
    ) -> None:
        import pyarrow as pa

        from dataprep.encoding.columns import encode_batch

        try:
            batch = pa.record_batch({name: _one_row(value)})
        except (pa.ArrowException, TypeError, ValueError, OverflowError, RecursionError) as error:
            raise DataprepError(
                f"Feature {name!r} is a {type(value).__name__} that can't be stored ({error}). "
                "Give numbers, text, bytes, or lists or arrays of one of those."
            ) from None
        encoded = encode_batch(batch, exact=self._exact)
        example = encoded.records[0].as_py()
        length_end = next(i for i in range(1, len(example)) if example[i] < 0x80)
        pieces.append(example[length_end + 1 :])
        features += ((name, *vars(f).values()) for name, f in encoded.schema.items())


def describe_example(example: Any) -> tuple[_Description, ...]:
    """The features of a protobuf Example, for `RowEncoder.keep`."""
    features = []
    for name, feature in sorted(example.features.feature.items()):
        field = feature.WhichOneof("kind")
        count = len(getattr(feature, field).value) if field else 0
        features.append((name, _PROTO_KINDS.get(field), None, () if count == 1 else (count,)))
    return tuple(features)


def _one_row(value: Any) -> Any:
    import numpy as np
    import pyarrow as pa

    if not hasattr(value, "__array__"):
        # A table's map arrives as a list of pairs.
        if isinstance(value, list) and value and all(_is_pair(item) for item in value):
            keys, items = (pa.array(side) for side in zip(*value, strict=True))
            return pa.MapArray.from_arrays([0, len(value)], keys, items)
        return pa.array([value])
    array = np.asanyarray(value)
    flat = pa.array(array.ravel())
    for size in reversed(array.shape):
        flat = pa.FixedSizeListArray.from_arrays(flat, size)
    return flat


def _is_pair(item: Any) -> bool:
    return type(item) is tuple and len(item) == 2 and type(item[0]) is not type(item[1])


_Stored = tuple[str | None, str | None, tuple[int, ...], bytes]


def _stored(name: str, value: Any) -> _Stored | None:
    """A value's kind, dtype, shape and payload; None if it isn't one of the common ones."""
    of = type(value)
    if of is bytes:
        return "bytes", "binary", (), value
    if of is int and 0 <= value < 0x80:
        return "int64", "int64", (), _SMALL[value]
    if isinstance(value, str):
        try:
            return "bytes", "string", (), value.encode()
        except UnicodeEncodeError:  # A file name that isn't UTF-8 keeps its bytes.
            return "bytes", "binary", (), value.encode("utf-8", "surrogateescape")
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
            return "float", "double", shape, struct.pack(f"<{len(values)}f", *values)
        except OverflowError:
            return None  # The column encoder names the value and the remedy.
    if types == {bytes}:
        return "bytes", "binary", shape, _fields(values)
    if types == {str}:
        return "bytes", "string", shape, _fields(value.encode() for value in values)
    return None


def _fields(values: Iterable[bytes]) -> bytes:
    return b"".join([piece for value in values for piece in (b"\x0a", _varint(len(value)), value)])


def _integers(name: str, values: Any) -> bytes:
    low, high = min(values), max(values)
    if low < -(1 << 63) or high >= 1 << 63:
        wrong = high if high >= 1 << 63 else low
        raise DataprepError(
            f"Feature {name!r} has the value {wrong}, outside int64. Store it as text."
        )
    if low >= 0 and high < 0x80:
        return bytes(values)
    return b"".join([_varint(value & 0xFFFFFFFFFFFFFFFF) for value in values])


def _stored_array(name: str, value: Any) -> _Stored | None:
    import numpy as np

    array = np.asarray(value)
    if hasattr(value, "mask") and not callable(value.mask):  # A masked array holds nulls.
        return None
    letter, flat = array.dtype.kind, array.ravel()
    if letter == "f" and array.itemsize <= 8:
        try:
            with np.errstate(over="raise"):
                payload = flat.astype("<f4", copy=False).tobytes()
        except FloatingPointError:
            return None
        return (
            "float",
            {2: "halffloat", 4: "float", 8: "double"}[array.itemsize],
            array.shape,
            payload,
        )
    if letter in "biu":
        small = flat.size < 16 or array.dtype == np.uint64
        payload = _integers(name, flat.tolist()) if small and flat.size else _varints(flat)
        return "int64", array.dtype.name, array.shape, payload
    if array.ndim == 0 and letter in "OSU":
        return _stored(name, array.item())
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
