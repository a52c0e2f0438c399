"""Writes the tags and lengths that protobuf puts before the values of an Example.

Every writer of Examples uses these functions, so a feature has the same bytes whoever wrote it.
"""

from __future__ import annotations

import functools

from readers.examples.record import LIST_TAGS

ONE_BYTE = [bytes([number]) for number in range(0x100)]


def varint(number: int) -> bytes:
    """Encode a non-negative integer as a protobuf varint."""
    if number < 0x80:
        return ONE_BYTE[number]
    if number < 0x4000:
        return ONE_BYTE[number & 0x7F | 0x80] + ONE_BYTE[number >> 7]
    encoded = bytearray()
    while number >= 0x80:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)


def field(tag: int, content: bytes) -> bytes:
    """Return a length-delimited field: the tag, the length of `content`, and `content`."""
    return ONE_BYTE[tag] + varint(len(content)) + content


# Long values, such as documents, come in the same few thousand sizes in batch after batch.
@functools.lru_cache(maxsize=1 << 15)
def entry_start(name: str, kind: str | None, size: int, packed: bool) -> bytes:
    """Return the bytes that come before the payload in a feature's entry in an Example's map.

    Args:
        name: The feature's name.
        kind: "bytes", "float" or "int64", or None for an empty list of unknown type.
        size: The length of the payload in bytes.
        packed: True if the payload is the content of one field: packed numbers or a single bytes
            value. False if it is empty, or is a list of bytes values that have their own tags.
    """
    start = b"\x0a" + varint(size) if packed else b""
    if kind:
        start = ONE_BYTE[LIST_TAGS[kind]] + varint(len(start) + size) + start
    key = name.encode()
    start = b"\x0a" + varint(len(key)) + key + b"\x12" + varint(len(start) + size) + start
    return b"\x0a" + varint(len(start) + size) + start
