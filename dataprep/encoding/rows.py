"""One dict -> one serialized Example, with no import of TensorFlow, protobuf or numpy.

The common values are written here. Rarer ones (dates, decimals, nested lists, lists with nulls)
go to the column encoder, so both store a value the same way.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from dataprep.encoding.entries import (
    Entries,
    lone_surrogate,
    raw_array,
    stored_value,
)
from dataprep.encoding.features import Description, describe
from readers.errors import DataprepError
from readers.examples.framing import entry_start, varint

_PROTO_KINDS = {"bytes_list": "bytes", "float_list": "float", "int64_list": "int64"}
_MAX_NESTING = 32


class RowEncoder:
    """Encodes dicts. `exact` and `raw_arrays` are the options of those names.

    name_letters: those of the task's file names, whose surrogates stand for bytes.
    """

    def __init__(self, exact: Collection[str] = (), raw_arrays: bool = False) -> None:
        self.name_letters: set[str] = set()
        self._exact, self._raw_arrays = exact, raw_arrays

    def encode(self, row: Mapping[str, Any]) -> tuple[bytes, tuple[Description, ...]]:
        """The Example, and its features."""
        buffers: list[bytes] = [b""]
        features: list[Description] = []
        self._add_all(row, "", buffers, features)
        buffers[0] = b"\x0a" + varint(sum(map(len, buffers)))
        return b"".join(buffers), tuple(features)

    def _add_all(
        self, row: Mapping[str, Any], prefix: str, buffers: list[bytes], features: list[Description]
    ) -> None:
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
                    self._add_all(value, f"{name}.", buffers, features)
                elif self._raw_arrays and (raw := raw_array(name, value)):
                    buffers += entry_start(name, "bytes", len(raw.data), True), raw.data
                    features += raw.features
                elif name in self._exact or (stored := stored_value(name, value)) is None:
                    entries = value if type(value) is Entries else self._through_arrow(name, value)
                    buffers.append(entries.data)
                    features += entries.features
                else:
                    kind, dtype, shape, payload = stored
                    packed = shape == () if kind == "bytes" else bool(payload)
                    buffers += entry_start(name, kind, len(payload), packed), payload
                    features.append((name, kind, dtype, shape))
            except UnicodeEncodeError as error:
                self._add_all(
                    {key: self._name_bytes(name, value, error)}, prefix, buffers, features
                )

    def _name_bytes(self, name: str, value: Any, error: UnicodeEncodeError) -> bytes:
        """Python shows a file name's stray bytes as surrogates. Any other surrogate is an error."""
        strays = {letter for letter in error.object if "\ud800" <= letter <= "\udfff"}
        if error.object is value and strays <= self.name_letters:
            return value.encode("utf-8", "surrogateescape")
        raise lone_surrogate(name, error) from None

    def _through_arrow(self, name: str, value: Any) -> Entries:
        import pyarrow as pa

        from dataprep.encoding.columns import encode_batch
        from dataprep.encoding.objects import one_row

        batch = pa.record_batch({name: one_row(name, value)})
        encoded = encode_batch(batch, exact=self._exact, raw_arrays=self._raw_arrays)
        features = describe(encoded.schema, plain_floats=not hasattr(value, "__array__"))
        return Entries.of_example(encoded.records[0].as_py(), features)


def describe_example(example: Any) -> tuple[Description, ...]:
    """The features of a protobuf Example."""
    features = []
    for name, feature in sorted(example.features.feature.items()):
        field = feature.WhichOneof("kind")
        count = len(getattr(feature, field).value) if field else 0
        features.append((name, _PROTO_KINDS.get(field), None, () if count == 1 else (count,)))
    return tuple(features)
