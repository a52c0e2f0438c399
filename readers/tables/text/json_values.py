"""Guards around Arrow's JSON parser, which on its own rounds, retypes or crashes on some input."""

from __future__ import annotations

import json
import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from readers.tables.base import repeated
from readers.tables.text.blocks import BadText, check_utf8

MAX_NESTING = 64
# Arrow's parser takes no line of over a million bytes.
LONGEST_FOR_ARROW = 900_000

KeyPath = tuple[str, ...]

_EXACT_IN_FLOAT = 2**53
_LONG_NUMBER = re.compile(rb"\d{16}")
# Past this, searching the text is quicker than looking at each column.
_MANY_COLUMNS = 256
_SURROGATE = re.compile(r"[\ud800-\udfff]")
_STRING = re.compile(rb'"[^"\\\n]*+(?:\\.[^"\\\n]*+)*+"')
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
OR_SKIP = "With --on-error skip, a conversion rejects just that line."
_ONE_PER_LINE = f"JSON Lines has one whole object on each line. Mend the line. {OR_SKIP}"


class _Number(str):
    """A JSON number, as it was written."""


def filled_lines(data: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield each line that isn't blank, with its offset."""
    offset = 0
    for line in data.split(b"\n"):
        if line.strip():
            yield offset, line
        offset += len(line) + 1


def check_nesting(data: bytes, starts: np.ndarray) -> None:
    """Refuse nesting that would overflow a parser's stack. `starts` comes from `line_starts`."""
    openers = np.flatnonzero(np.frombuffer(data, np.uint8) | 0x20 == ord("{"))  # And "[".
    for number in np.flatnonzero(np.diff(openers.searchsorted(starts)) > MAX_NESTING):
        line = data[(offset := int(starts[number])) : starts[number + 1]]
        brackets = np.frombuffer(_STRING.sub(b"", line).translate(None, _NOT_BRACKETS), np.uint8)
        opens = (brackets == ord("[")) | (brackets == ord("{"))
        if np.cumsum(np.where(opens, 1, -1)).max(initial=0) > MAX_NESTING:
            raise BadText(offset, f"values nest over {MAX_NESTING} deep. Flatten them.")


def rewrite(
    data: bytes, columns: Collection[str] | None, as_text: Collection[str], *, finite: bool = False
) -> bytes:
    """Rewrite lines with only the keys `columns`, and the values of `as_text` as strings.

    With `finite`, NaN and Infinity become a fraction, since Python writes them and Arrow refuses
    them. This function is slow.
    """
    lines = []
    for offset, line in filled_lines(data):
        row = _parse_line(line, offset)
        for key in as_text:
            if (value := row.get(key)) is not None:
                row[key] = str(value) if isinstance(value, str) else _dump(value)
        kept = {key: value for key, value in row.items() if columns is None or key in columns}
        lines.append(_dump(kept, finite).encode(errors="backslashreplace"))
    return b"\n".join(lines)


def _parse_line(line: bytes, offset: int) -> dict[str, Any]:
    """Parse one line into an object whose numbers keep their spelling, or raise `BadText`."""
    try:
        row = json.loads(
            line.decode(),
            parse_int=_Number,
            parse_float=_Number,
            object_pairs_hook=_object_of_unique_keys,
        )
    except ValueError as error:
        problem = re.sub(r"(?: at)?: line 1 (column \d+).*", r" at \1", str(error))
        raise BadText(offset, f"{problem}. {_ONE_PER_LINE}") from None
    if not isinstance(row, dict):
        raise BadText(offset, f"this isn't an object. {_ONE_PER_LINE}")
    return row


def check_line(line: bytes) -> None:
    """Raise `BadText` if a line can't be a row, whatever the other lines hold."""
    check_utf8(line)
    check_nesting(line + b"\n", np.array([0, len(line) + 1]))
    _check_value(_parse_line(line, 0))


def _check_value(value: object) -> None:
    if isinstance(value, dict | list):
        for item in (*value, *value.values()) if isinstance(value, dict) else value:
            _check_value(item)
    elif isinstance(value, _Number):
        if math.isinf(float(value)):
            raise BadText(0, f"the number {value:.40} is too large for float64.")
    elif isinstance(value, str) and (half := _SURROGATE.search(value)):
        raise BadText(0, f"{half[0]!a} is half of a character, which UTF-8 can't hold.")


def outline(line: bytes, offset: int) -> bytes:
    """Shorten a line that is too long for Arrow to one with the same types and the same faults."""
    if len(line) <= LONGEST_FOR_ARROW:
        return line
    if not line.strip():
        return b"\n"
    row = {
        key: value if isinstance(value, str) and len(value) < 1000 else _outline_value(value)
        for key, value in _parse_line(line, offset).items()
    }
    return _dump(row).encode(errors="backslashreplace") + b"\n"


def _outline_value(value: object) -> object:
    """Replace a value by a small one of the same type, range and validity."""
    if isinstance(value, _Number):
        if value.lstrip("-").isdigit():
            size = abs(int(value[:25]))
            return _Number(0 if size <= _EXACT_IN_FLOAT else 2**62 if size < 2**63 else 2**64)
        return value if math.isinf(float(value)) else _Number("0.5")
    if isinstance(value, str):
        return "..." + "".join(_SURROGATE.findall(value)[:1])
    if isinstance(value, dict):
        return {key: _outline_value(item) for key, item in value.items()}
    if isinstance(value, list):
        return list({_dump(item): item for item in map(_outline_value, value)}.values())
    return value


def may_be_non_finite(data: bytes) -> bool:
    return b"NaN" in data or b"Infinity" in data


def _object_of_unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    made = dict(pairs)
    if len(made) < len(pairs):
        raise ValueError(f"key {repeated(key for key, _ in pairs)[0]!r} comes twice in one object")
    return made


def _dump(value: object, finite: bool = False) -> str:
    """Serialize a value from `_parse_line`, writing each number as it was spelled."""
    if isinstance(value, _Number):
        return str(value)
    if isinstance(value, dict):
        return "{" + ",".join(f"{_dump(k)}:{_dump(v, finite)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(_dump(item, finite) for item in value) + "]"
    if finite and isinstance(value, float):
        return "0.5"
    return json.dumps(value, ensure_ascii=False)


def without_timestamps(type: pa.DataType) -> pa.DataType:
    """Replace the timestamps in a type with strings.

    Arrow takes strings that look like dates for timestamps, and drops their time zones.
    """
    if pa.types.is_struct(type):
        return pa.struct([(field.name, without_timestamps(field.type)) for field in type])
    if pa.types.is_list(type):
        return pa.list_(without_timestamps(type.value_type))
    return pa.string() if pa.types.is_timestamp(type) else type


def has_empty_objects(schema: pa.Schema) -> bool:
    return "struct<>" in str(schema.types)


def empty_objects_as_text(table: pa.Table) -> pa.Table:
    """Turn the objects that never have a key, at any depth, into the text `{}`."""

    def convert(array: pa.Array) -> pa.Array:
        if "struct<>" not in str(array.type):
            return array
        if pa.types.is_list(array.type):
            values = convert(array.values)
            return pa.ListArray.from_arrays(array.offsets, values, mask=array.is_null())
        if not array.type.num_fields:
            return pc.if_else(array.is_valid(), "{}", pa.scalar(None, pa.string()))
        fields = list(map(convert, array.flatten()))
        return pa.StructArray.from_arrays(fields, array.type.names, mask=array.is_null())

    return pa.table([convert(one.combine_chunks()) for one in table.columns], table.schema.names)


def leaves(type: pa.DataType, place: KeyPath = ()) -> Iterator[tuple[KeyPath, pa.DataType]]:
    """Yield each scalar type inside a nested type, with the keys that lead to it."""
    if pa.types.is_struct(type):
        for field in type:
            yield from leaves(field.type, (*place, field.name))
    elif pa.types.is_list(type):
        yield from leaves(type.value_type, place)
    else:
        yield place, type


def wide_integers(data: bytes, table: pa.Table) -> dict[KeyPath, int]:
    """Find the keys with an integer that float64 would round, each with the offset of its line."""
    if table.num_columns > _MANY_COLUMNS and not _LONG_NUMBER.search(data):
        return {}
    suspects = {
        place
        for name, column in zip(table.schema.names, table.columns, strict=True)
        for chunk in column.chunks
        for place in _keys_of_large_numbers(chunk, (name,))
    }
    found: dict[KeyPath, int] = {}
    for offset, line in filled_lines(data) if suspects else ():
        for place in suspects.intersection(
            _keys_of_wide_integers(json.loads(line, parse_int=_Number), ())
        ):
            found.setdefault(place, offset)
        if len(found) == len(suspects):
            break
    return found


def _keys_of_large_numbers(array: pa.Array, place: KeyPath) -> Iterator[KeyPath]:
    """Yield the keys under which a parsed array has a number of 2^53 or more."""
    if pa.types.is_struct(array.type):
        for index, field in enumerate(array.type):
            yield from _keys_of_large_numbers(array.field(index), (*place, field.name))
    elif pa.types.is_list(array.type):
        yield from _keys_of_large_numbers(array.values, place)
    elif pa.types.is_integer(array.type) or pa.types.is_floating(array.type):
        extremes = pc.min_max(array).as_py().values()
        if any(abs(value or 0) >= _EXACT_IN_FLOAT for value in extremes):
            yield place


def _keys_of_wide_integers(value: object, place: KeyPath) -> Iterator[KeyPath]:
    """Yield the keys under which a JSON value has an integer past 2^53."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _keys_of_wide_integers(item, (*place, key))
    elif isinstance(value, list):
        for item in value:
            yield from _keys_of_wide_integers(item, place)
    elif isinstance(value, _Number) and (len(value) > 17 or abs(int(value)) > _EXACT_IN_FLOAT):
        yield place


def table_of(rows: list[dict[str, Any]], schema: pa.Schema) -> pa.Table:
    """Build a table as `Table.from_pylist` does, with no Python work for keys that a row lacks."""
    places: defaultdict[str, list[int]] = defaultdict(list)
    for place, row in enumerate(rows):
        for key in row:
            places[key].append(place)
    columns = []
    for name, type in zip(schema.names, schema.types, strict=True):
        own = places[name]
        indices = np.full(len(rows), len(own))
        indices[own] = range(len(own))
        columns.append(pa.array([*(rows[place][name] for place in own), None], type).take(indices))
    return pa.Table.from_arrays(columns, schema=schema)
