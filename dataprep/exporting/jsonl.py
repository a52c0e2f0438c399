"""Arrow batches as JSON Lines, a column at a time, with no Python work per row or value.

pyarrow has no JSON writer, and pandas's rounds floats and turns integers with nulls into floats.
"""

from __future__ import annotations

import base64
import json
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from readers.arrow.buffers import (
    binary_array,
    bytes_of,
    number_array,
    numbers_of,
    offsets_from,
    validity_of,
)
from readers.errors import DataprepError

_TEXT = pa.large_string()
_LISTS = (
    pa.ListType,
    pa.LargeListType,
    pa.FixedSizeListType,
    pa.ListViewType,
    pa.LargeListViewType,
)
# Some readers of lines take the last three for line ends.
_ESCAPED = [*map(chr, range(0x20)), "\x85", "\u2028", "\u2029"]
# JSON has no such numbers. These words are Python's, and unlike strings they read back as floats.
_NOT_FINITE = {"nan": "NaN", "-nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}


def json_lines(batch: pa.RecordBatch, not_finite: Counter[str]) -> np.ndarray:
    """Encode each row as a line, and count NaN and infinite values in `not_finite`."""
    fields = [
        (name, _JsonColumn(name, not_finite).json(values))
        for name, values in zip(batch.schema.names, batch.columns, strict=True)
    ]
    return bytes_of(_joined(*_members(fields), "\n"))[0]


class _JsonColumn:
    def __init__(self, name: str, not_finite: Counter[str]) -> None:
        self._name, self._not_finite = name, not_finite

    def json(self, values: pa.Array) -> pa.Array:
        """Encode each value as JSON text."""
        text = self._json_or_null(values)
        return pc.coalesce(text, _scalar("null")) if text.null_count else text

    def _json_or_null(self, values: pa.Array) -> pa.Array:
        kind = values.type
        if pa.types.is_dictionary(kind):
            return self.json(values.dictionary_decode())
        if isinstance(kind, pa.FixedShapeTensorType):
            text = self.json(values.storage.flatten())
            for size in reversed(kind.shape[1:]):
                text = _arrays(text, np.full(len(text) // size, size))
            return _where_valid(values, _arrays(text, _valid(values) * kind.shape[0]))
        if isinstance(kind, pa.BaseExtensionType):
            return self.json(values.storage)
        if pa.types.is_struct(kind) and kind.num_fields:
            fields = list(zip(kind.names, map(self.json, values.flatten()), strict=True))
            return _where_valid(values, _joined(*_members(fields)))
        if pa.types.is_map(kind):
            pairs = values.view(pa.list_(kind.field(0)))
            if "string" not in str(kind.key_type):
                return self.json(pairs)
            keys, items = map(self.json, pairs.flatten().flatten())
            return _where_valid(values, _arrays(_joined(keys, ":", items), _lengths(pairs), "{}"))
        if isinstance(kind, _LISTS):
            return _where_valid(values, _arrays(self.json(values.flatten()), _lengths(values)))
        return self._plain(values)

    def _plain(self, values: pa.Array) -> pa.Array:
        kind = values.type
        if pa.types.is_floating(kind):
            return self._floats(values.cast(pa.float32()) if kind == pa.float16() else values)
        if pa.types.is_duration(kind):
            return values.view(pa.int64()).cast(_TEXT)
        if pa.types.is_timestamp(kind):
            text = values.view(pa.timestamp(kind.unit)).cast(_TEXT)
            return _joined('"', pc.replace_substring(text, " ", "T"), 'Z"' if kind.tz else '"')
        if pa.types.is_date(kind) or pa.types.is_time(kind):
            return _joined('"', values.cast(_TEXT), '"')
        if "string" in str(kind):
            return _quoted(values.cast(_TEXT))
        if "binary" in str(kind):
            encoded = [base64.b64encode(value or b"") for value in values.to_pylist()]
            sizes = np.fromiter(map(len, encoded), np.int64, len(encoded))
            text = binary_array(b"".join(encoded), offsets_from(sizes)).view(_TEXT)
            return _where_valid(values, _joined('"', text, '"'))
        tests = (pa.types.is_integer, pa.types.is_decimal, pa.types.is_boolean, pa.types.is_null)
        if any(test(kind) for test in tests):
            return values.cast(_TEXT)
        raise DataprepError(
            f"Column {self._name!r} holds {kind}, which has no form in JSON. "
            "Leave it out with --columns."
        )

    def _floats(self, values: pa.Array) -> pa.Array:
        """Write the shortest digits that give each value back, with a point to keep it a float."""
        text = pc.replace_substring_regex(values.cast(_TEXT), r"^(-?\d+)$", r"\1.0")
        if count := pc.is_finite(values).false_count:
            self._not_finite[self._name] += count
            for arrow, word in _NOT_FINITE.items():
                text = pc.if_else(pc.equal(text, _scalar(arrow)), _scalar(word), text)
        return text


def _quoted(text: pa.Array) -> pa.Array:
    seen = np.bincount(bytes_of(text)[0], minlength=256)
    for character in ("\\", '"', *_ESCAPED):
        if seen[list(character.encode())].all():
            text = pc.replace_substring(text, character, json.dumps(character)[1:-1])
    return _joined('"', text, '"')


def _members(fields: list[tuple[str, pa.Array]]) -> list[str | pa.Array]:
    parts: list[str | pa.Array] = []
    for name, text in fields:
        parts += [("," if parts else "{") + json.dumps(name, ensure_ascii=False) + ":", text]
    return [*parts, "}"]


def _arrays(items: pa.Array, lengths: np.ndarray, brackets: str = "[]") -> pa.Array:
    lists = pa.LargeListArray.from_arrays(number_array(offsets_from(lengths)), items)
    return _joined(brackets[0], pc.binary_join(lists, _scalar(",")), brackets[1])


def _lengths(lists: pa.Array) -> np.ndarray:
    return numbers_of(pc.list_value_length(lists).cast(pa.int64()), np.int64) * _valid(lists)


def _valid(values: pa.Array) -> np.ndarray:
    valid = validity_of(values)
    return np.ones(len(values), bool) if valid is None else valid


def _where_valid(values: pa.Array, text: pa.Array) -> pa.Array:
    return pc.if_else(values.is_valid(), text, _scalar("null")) if values.null_count else text


def _joined(*parts: str | pa.Array) -> pa.Array:
    """Concatenate the parts row by row. A row that is null in any part is null."""
    arguments = (_scalar(part) if isinstance(part, str) else part for part in (*parts, ""))
    return pc.binary_join_element_wise(*arguments)


def _scalar(text: str) -> pa.Scalar:
    """Make a text scalar without `pyarrow.scalar`, which would import pandas."""
    data = text.encode()
    return binary_array(data, [0, len(data)]).view(_TEXT)[0]
