"""One Example or SequenceExample, walked in plain Python."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Iterator
from typing import Any

from readers.examples.errors import malformed
from readers.examples.rests import join_floats
from readers.schema import REST, SHAPE

# A tag is a field's number times 8, plus its wire type.
VARINT, FIXED64, SIZED, GROUP_START, GROUP_END, FIXED32 = range(6)
FIRST, SECOND, THIRD = (number << 3 | SIZED for number in (1, 2, 3))
LIST_TAGS = {"bytes": FIRST, "float": SECOND, "int64": THIRD}
# Lists of numbers are usually packed into one field, but each number may have its own.
UNPACKED_TAGS = {SECOND: 1 << 3 | FIXED32, THIRD: 1 << 3 | VARINT}
MAX_VARINT_BYTES = 10
_MAX_GROUP_DEPTH = 100

Bytes = bytes | memoryview


def decode_record(record: bytes) -> dict[str, list[Any]]:
    """Decode one Example or SequenceExample, without a schema.

    Args:
        record: The serialized record.

    Returns:
        Each feature's stored values, as a list of ints, floats or bytes. Float64s are exact, and
        arrays are flat. A SequenceExample's feature lists follow its context, each as a list of
        such lists. One that shares its name with a context feature is called `feature_lists.NAME`.

    Raises:
        CorruptDataError: If the record is not an Example.

    Example:
        >>> record = b"\\n\\r\\n\\x0b\\n\\x02id\\x12\\x05\\x1a\\x03\\n\\x01\\x07"  # id: 7
        >>> decode_record(record)
        {'id': [7]}
    """
    return decode_with_shapes(record)[0]


def decode_with_shapes(record: bytes) -> tuple[dict[str, list[Any]], dict[str, list[int]]]:
    """Return what `decode_record` does, and the shapes that the record holds for its arrays."""
    maps: dict[int, list[bytes]] = {FIRST: [], SECOND: []}
    for tag, content in _fields([bytes(record)]):
        maps.setdefault(tag, []).append(content)
    features = {name: _values(value) for name, value in _entries(maps[FIRST])}
    shapes = {}
    for annex in [name for name in features if name.endswith((REST, SHAPE))]:
        name = annex[: annex.rindex("#")]
        types = [type(values[0]) for values in (features.get(name), features[annex]) if values]
        if annex.endswith(REST) and types == [float, bytes]:
            features[name] = join_floats(features[name], features.pop(annex)[0])
        elif annex.endswith(SHAPE) and name in features and types[-1:] == [int]:
            shapes[name] = features.pop(annex)
    context = set(features)
    for name, value in _entries(maps[SECOND]):
        steps = [_values([step]) for step in _within(value, FIRST)]
        features[f"feature_lists.{name}" if name in context else name] = steps
    return features, shapes


def walk(data: Bytes, at: int, end: int) -> Iterator[tuple[int, int, int]]:
    """Yield the tag of each field in `data[at:end]`, and where its value starts and ends."""
    groups: list[int] = []
    while at < end:
        if at + 1 < end and data[at] & 0x87 == SIZED and data[at + 1] < 0x80:
            tag, start = data[at], at + 2
            at = start + data[at + 1]
        elif at + 2 < end and data[at] & 0x87 == SIZED and data[at + 2] < 0x80:
            tag, start = data[at], at + 3
            at = start + (data[at + 1] & 0x7F | data[at + 2] << 7)
        else:
            tag, start, at = _field(data, at, end)
        if at > end:
            raise malformed("a field is longer than the message that holds it")
        if not 8 <= tag < 1 << 32:
            raise malformed("a field's number is out of range")
        if tag & 7 == GROUP_START:
            groups.append(tag)
            if len(groups) > _MAX_GROUP_DEPTH:
                raise malformed(f"groups nest more than {_MAX_GROUP_DEPTH} deep")
        elif tag & 7 == GROUP_END:
            if not groups or groups.pop() != tag - 1:
                raise malformed("a group ends that never began")
        elif not groups:
            yield tag, start, at
    if groups:
        raise malformed("a group never ends")


def feature_name(key: bytes, row: int = 0) -> str:
    """Decode a feature's key, and blame the record number `row` if it is not UTF-8."""
    try:
        return key.decode()
    except UnicodeDecodeError:
        raise malformed("a feature's name is not UTF-8", row) from None


def _field(data: Bytes, at: int, end: int) -> tuple[int, int, int]:
    tag, start = _varint(data, at, end)
    wire_type = tag & 7
    if wire_type == SIZED:
        size, start = _varint(data, start, end)
        return tag, start, start + size
    if wire_type == VARINT:
        return tag, start, _varint(data, start, end)[1]
    if wire_type > FIXED32:
        raise malformed(f"there is no wire type {wire_type}")
    return tag, start, start + {FIXED64: 8, FIXED32: 4}.get(wire_type, 0)


def _varint(data: Bytes, at: int, end: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(data[at : min(end, at + MAX_VARINT_BYTES)]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, at + index + 1
    raise malformed("a number is cut short or too long")


def _fields(parts: Iterable[bytes]) -> Iterator[tuple[int, bytes]]:
    """Yield the tags and values of a message's fields. Protobuf merges a message's `parts`."""
    for part in parts:
        for tag, start, end in walk(part, 0, len(part)):
            yield tag, part[start:end]


def _within(parts: Iterable[bytes], wanted: int) -> Iterator[bytes]:
    return (value for tag, value in _fields(parts) if tag == wanted)


def _entries(parts: Iterable[bytes]) -> Iterator[tuple[str, list[bytes]]]:
    for entry in _within(parts, FIRST):
        name, value = "", []
        for tag, content in _fields([entry]):
            if tag == FIRST:
                name = feature_name(content)
            elif tag == SECOND:
                value.append(content)
        yield name, value


def _values(feature: list[bytes]) -> list[Any]:
    kind = None
    values: list[Any] = []
    for tag, content in _fields(feature):
        if tag not in (FIRST, SECOND, THIRD):
            continue
        if tag != kind:
            kind, values = tag, []
        for item_tag, item in _fields([content]):
            if item_tag in (FIRST, UNPACKED_TAGS.get(kind)):
                values += [item] if kind == FIRST else _numbers(item, kind)
    return values


def _numbers(packed: bytes, kind: int) -> list[Any]:
    if kind == SECOND:
        if len(packed) % 4:
            raise malformed("a list of floats is cut short")
        return list(struct.unpack(f"<{len(packed) // 4}f", packed))
    numbers, at = [], 0
    while at < len(packed):
        number, at = _varint(packed, at, len(packed))
        numbers.append((number + (1 << 63)) % (1 << 64) - (1 << 63))
    return numbers
