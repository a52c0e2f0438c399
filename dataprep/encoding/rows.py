"""The row encoder, which turns one dict into one serialized Example.

It writes the common values itself, without importing TensorFlow, protobuf or pyarrow. It passes
rarer values (dates, decimals, nested lists and lists with nulls) to the column encoder, so that
both encoders store a value in the same way.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

from dataprep.encoding.entries import (
    Entries,
    raw_array,
    rest_start,
    shape_entry,
    stored_value,
    surrogate_error,
)
from dataprep.encoding.features import Description, describe_schema, is_rounded
from readers.errors import DataprepError
from readers.examples.framing import entry_start, field, varint
from readers.examples.record import FIRST, walk
from readers.schema import REST, SHAPE

if TYPE_CHECKING:
    import pyarrow as pa

    from dataprep.encoding.columns import Encoded

_PROTO_KINDS = {"bytes_list": "bytes", "float_list": "float", "int64_list": "int64"}
_MAX_NESTING = 32
_MAX_INT64 = (1 << 63) - 1
_PLAIN_TYPES = {bytes: ("bytes", "binary"), str: ("bytes", "string"), int: ("int64", "int64")}


class RowEncoder:
    """Encodes dicts as Examples. Its arguments are the options of `convert`.

    Attributes:
        name_letters: The characters of the task's file names, which the caller adds. A surrogate
            that is among them stands for a byte of a name that is not UTF-8.
    """

    def __init__(
        self, exact: Collection[str] = (), raw_arrays: bool = False, float32: Collection[str] = ()
    ) -> None:
        self.name_letters: set[str] = set()
        self._exact, self._raw_arrays, self._float32 = exact, raw_arrays, float32

    def encode(self, row: Mapping[str, Any]) -> tuple[bytes, tuple[Description, ...]]:
        """Return `row` as a serialized Example, and the descriptions of its features."""
        buffers: list[bytes] = [b""]
        features: list[Description] = []
        self._add_values(row, "", buffers, features)
        buffers[0] = b"\x0a" + varint(sum(map(len, buffers)))
        return b"".join(buffers), tuple(features)

    def _add_values(
        self, row: Mapping[str, Any], prefix: str, buffers: list[bytes], features: list[Description]
    ) -> None:
        """Append each value's entry to `buffers`, and its description to `features`.

        A nested dict becomes features named "outer.inner", and a value of None is left out.
        """
        for key, value in row.items():
            if not isinstance(key, str):
                raise DataprepError(f"A feature's name must be text; got {key!r}.")
            name = prefix + key
            if value is None:
                continue
            try:
                of: type = type(value)
                is_plain = of is bytes or of is str or (of is int and 0 <= value <= _MAX_INT64)
                if is_plain and name not in self._exact:
                    data = value if of is bytes else value.encode() if of is str else varint(value)
                    start, feature = _plain_entry(name, of, len(data))
                    buffers += start, data
                    features.append(feature)
                elif of is dict:
                    if prefix.count(".") > _MAX_NESTING:
                        raise DataprepError(f"{name!r} nests over {_MAX_NESTING} deep. Flatten it.")
                    self._add_values(value, f"{name}.", buffers, features)
                elif self._raw_arrays and (raw := raw_array(name, value)):
                    buffers += entry_start(name, "bytes", len(raw.data), True), raw.data
                    features += raw.features
                    if len(shape := raw.features[0][3]) > 1:
                        buffers.append(shape_entry(name, shape))
                elif (
                    name in self._exact
                    or (stored := stored_value(name, value)) is None
                    or (stored[4] and self._float32 and self._overflows(name, stored))
                ):
                    entries = (
                        value if type(value) is Entries else self._encode_as_column(name, value)
                    )
                    buffers.append(entries.data)
                    features += entries.features
                else:
                    kind, dtype, shape, payload, rest = stored
                    packed = shape == () if kind == "bytes" else bool(payload)
                    buffers += entry_start(name, kind, len(payload), packed), payload
                    if rest and not (self._float32 and is_rounded(name, self._float32)):
                        buffers += rest_start(name, rest), rest
                    if len(shape) > 1:
                        buffers.append(shape_entry(name, shape))
                        features.append((name, kind, dtype, shape, False, (), False, True))
                    else:
                        features.append((name, kind, dtype, shape))
            except UnicodeEncodeError as error:
                self._add_values(
                    {key: self._file_name_bytes(name, value, error)}, prefix, buffers, features
                )

    def _overflows(self, name: str, stored: tuple[Any, ...]) -> bool:
        """Return True if `float32` may make a value infinite, which the column encoder refuses."""
        *_, payload, rest = stored
        if len(rest) == len(payload) or not is_rounded(name, self._float32):
            return False
        return any(map(math.isinf, memoryview(payload).cast("f")))

    def _file_name_bytes(self, name: str, value: Any, error: UnicodeEncodeError) -> bytes:
        """Return the bytes of a file name that is not UTF-8, and refuse other surrogates."""
        strays = {letter for letter in error.object if "\ud800" <= letter <= "\udfff"}
        if error.object is value and strays <= self.name_letters:
            return value.encode("utf-8", "surrogateescape")
        raise surrogate_error(name, error) from None

    def _encode_as_column(self, name: str, value: Any) -> Entries:
        """Encode one value with the column encoder, as a table of one row."""
        import pyarrow as pa

        from dataprep.encoding.objects import one_row

        batch = pa.record_batch({name: one_row(name, value)})
        records, schema = self.encode_table(batch, shaped=[name] * (getattr(value, "ndim", 0) > 1))
        return Entries.of_example(records[0].as_py(), describe_schema(schema))

    def encode_table(self, table: pa.RecordBatch, shaped: Collection[str] = ()) -> Encoded:
        """Encode a table with the column encoder, under this encoder's options."""
        from dataprep.encoding.columns import encode_batch

        return encode_batch(
            table,
            exact=self._exact,
            float32=self._float32,
            raw_arrays=self._raw_arrays,
            shaped=shaped,
        )


@functools.lru_cache(maxsize=1 << 15)
def _plain_entry(name: str, of: type, size: int) -> tuple[bytes, Description]:
    """Return the start of the entry of one bytes, text or integer value, and its description."""
    kind, dtype = _PLAIN_TYPES[of]
    return entry_start(name, kind, size, True), (name, kind, dtype, ())


def describe_example(example: Any) -> tuple[Description, ...]:
    """Describe the features of a protobuf `Example` object that a hook returned."""
    features: list[Description] = []
    held = example.features.feature
    for name, feature in sorted(held.items()):
        if name.endswith((REST, SHAPE)) and name[: name.rindex("#")] in held:
            continue
        values = feature.WhichOneof("kind")
        kind, count = _PROTO_KINDS.get(values), len(getattr(feature, values).value) if values else 0
        dtype = "double" if kind == "float" and name + REST in held else None
        shape = tuple(held[name + SHAPE].int64_list.value) if name + SHAPE in held else ()
        if shape and math.prod(shape) == count:
            features.append((name, kind, dtype, shape, False, (), False, True))
        else:
            features.append((name, kind, dtype, () if count == 1 else (count,)))
    return tuple(features)


def drop_rests(record: bytes, float32: Collection[str]) -> bytes:
    """Round a serialized Example's features that `float32` covers, and keep its other bytes."""
    if REST.encode() not in record:
        return record
    kept = []
    try:
        ((_, first, last),) = walk(record, 0, len(record))
        for _, start, end in walk(record, first, last):
            key = next(record[a:b] for tag, a, b in walk(record, start, end) if tag == FIRST)
            name = key.decode()
            if not (name.endswith(REST) and is_rounded(name.removesuffix(REST), float32)):
                kept.append(field(FIRST, record[start:end]))
    except (DataprepError, ValueError, StopIteration):  # A hook may give any bytes.
        return record
    return field(FIRST, b"".join(kept))
