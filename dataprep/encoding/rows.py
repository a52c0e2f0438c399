"""The row encoder, which turns one dict into one serialized Example.

It writes the common values itself, without importing TensorFlow, protobuf or pyarrow. It passes
rarer values (dates, decimals, nested lists and lists with nulls) to the column encoder, so that
both encoders store a value in the same way.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from dataprep.encoding.entries import (
    Entries,
    raw_array,
    stored_value,
    surrogate_error,
)
from dataprep.encoding.features import Description, describe_schema
from readers.errors import DataprepError
from readers.examples.framing import entry_start, varint

_PROTO_KINDS = {"bytes_list": "bytes", "float_list": "float", "int64_list": "int64"}
_MAX_NESTING = 32


class RowEncoder:
    """Encodes dicts as Examples. `exact` and `raw_arrays` are the options of `convert`.

    Attributes:
        name_letters: The characters of the task's file names, which the caller adds. A surrogate
            that is among them stands for a byte of a name that is not UTF-8.
    """

    def __init__(self, exact: Collection[str] = (), raw_arrays: bool = False) -> None:
        self.name_letters: set[str] = set()
        self._exact, self._raw_arrays = exact, raw_arrays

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
                if type(value) is dict:
                    if prefix.count(".") > _MAX_NESTING:
                        raise DataprepError(f"{name!r} nests over {_MAX_NESTING} deep. Flatten it.")
                    self._add_values(value, f"{name}.", buffers, features)
                elif self._raw_arrays and (raw := raw_array(name, value)):
                    buffers += entry_start(name, "bytes", len(raw.data), True), raw.data
                    features += raw.features
                elif name in self._exact or (stored := stored_value(name, value)) is None:
                    entries = (
                        value if type(value) is Entries else self._encode_as_column(name, value)
                    )
                    buffers.append(entries.data)
                    features += entries.features
                else:
                    kind, dtype, shape, payload = stored
                    packed = shape == () if kind == "bytes" else bool(payload)
                    buffers += entry_start(name, kind, len(payload), packed), payload
                    features.append((name, kind, dtype, shape))
            except UnicodeEncodeError as error:
                self._add_values(
                    {key: self._file_name_bytes(name, value, error)}, prefix, buffers, features
                )

    def _file_name_bytes(self, name: str, value: Any, error: UnicodeEncodeError) -> bytes:
        """Return the bytes of a file name that is not UTF-8, and refuse other surrogates."""
        strays = {letter for letter in error.object if "\ud800" <= letter <= "\udfff"}
        if error.object is value and strays <= self.name_letters:
            return value.encode("utf-8", "surrogateescape")
        raise surrogate_error(name, error) from None

    def _encode_as_column(self, name: str, value: Any) -> Entries:
        """Encode one value with the column encoder, as a table of one row."""
        import pyarrow as pa

        from dataprep.encoding.columns import encode_batch
        from dataprep.encoding.objects import one_row

        batch = pa.record_batch({name: one_row(name, value)})
        encoded = encode_batch(batch, exact=self._exact, raw_arrays=self._raw_arrays)
        features = describe_schema(encoded.schema, plain_floats=not hasattr(value, "__array__"))
        return Entries.of_example(encoded.records[0].as_py(), features)


def describe_example(example: Any) -> tuple[Description, ...]:
    """Describe the features of a protobuf `Example` object that a hook returned."""
    features = []
    for name, feature in sorted(example.features.feature.items()):
        field = feature.WhichOneof("kind")
        count = len(getattr(feature, field).value) if field else 0
        features.append((name, _PROTO_KINDS.get(field), None, () if count == 1 else (count,)))
    return tuple(features)
