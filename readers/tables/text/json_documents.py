"""Rewrites a JSON document, such as an array of objects, as JSON Lines."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any, BinaryIO

from readers.errors import DataprepError
from readers.wording import first_few

MAX_DOCUMENT_BYTES = 512 << 20
# The value of the reader option `field` that makes the whole document one row.
WHOLE = "."

_SPACE = re.compile(r"[ \t\r\n]*")
_OBJECTS = re.compile(r"\[\s*\{")
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str)


def rewrite_as_lines(path: str, stream: BinaryIO, field: str | None) -> tuple[bytes, int]:
    """Return a document's rows, each on one line, and the count of the keys outside of them.

    The rows are the items of the top array, or of the top object's key `field`. With no `field`,
    that key is the only one that holds an array of objects. Values keep their spelling.
    """
    data = stream.read(MAX_DOCUMENT_BYTES + 1)
    if len(data) > MAX_DOCUMENT_BYTES:
        raise DataprepError(
            f"{path} is one JSON document of over {MAX_DOCUMENT_BYTES >> 20} MiB. Rewrite it with "
            "an object on each line, as jq -c '.[]' does for an array."
        )
    try:
        text = data.decode("utf-8-sig", "surrogateescape")
        del data
        start = _skip_space(text, 0)
        items = list(_items(text, start))
        rows, outside = [span for _, span in items], 0
        if text[start] == "{":
            rows, outside = _rows_of_object(path, text, items, field)
        elif field not in (None, WHOLE):
            raise DataprepError(f"{path} is an array, with no key {field!r}. Leave `field` out.")
    except json.JSONDecodeError as error:
        raise DataprepError(
            f"{path}, line {error.lineno}: this isn't JSON: {error.msg}: column {error.colno}. "
            "Mend the file. If it has several indented objects, jq -c . rewrites them as lines."
        ) from None
    except RecursionError:
        raise DataprepError(f"{path}: values nest too deep. Flatten them.") from None
    # JSON has no line break inside a string, so each one is only layout.
    lines = (text[row].replace("\n", "").encode(errors="surrogateescape") for row in rows)
    return b"\n".join(lines), outside


def _rows_of_object(
    path: str, text: str, items: list[tuple[Any, slice]], field: str | None
) -> tuple[list[slice], int]:
    """Return where the rows of a top object lie, and how many of its keys are outside of them."""
    is_flat = not any(text[span.start] in "[{" for _, span in items)
    if field == WHOLE or (field is None and is_flat):
        return [slice(None)], 0
    arrays = [(key, span) for key, span in items if _OBJECTS.match(text, span.start)]
    chosen = [span for key, span in arrays if field in (None, key)]
    if len(chosen) != 1:
        options = first_few([f"field={key}" for key, _ in arrays])
        raise DataprepError(
            f"{path} is one JSON object, and it is unclear where its rows are. Pass the reader "
            f"option field={WHOLE} to read it as one row"
            + (f", or one of {options} for the objects in that array. " if arrays else ". ")
            + "A COCO file goes to --annotations."
        )
    return [span for _, span in _items(text, chosen[0].start, is_top=False)], len(items) - 1


def _items(text: str, start: int, *, is_top: bool = True) -> Iterator[tuple[Any, slice]]:
    """Yield the key, if any, and the place of each item of the object or array at `start`."""
    closer = {"[": "]", "{": "}"}.get(text[start : start + 1])
    if closer is None:
        raise json.JSONDecodeError("Expecting an array or an object", text, start)
    at, key = _skip_space(text, start + 1), None
    is_first = True
    while not text.startswith(closer, at):
        at, is_first = at if is_first else _skip_mark(text, at, ","), False
        if closer == "}":
            key, at = _DECODER.raw_decode(text, at)
            at = _skip_mark(text, at, ":")
        end = _DECODER.raw_decode(text, at)[1]
        yield key, slice(at, end)
        at = _skip_space(text, end)
    if is_top and (at := _skip_space(text, at + 1)) < len(text):
        raise json.JSONDecodeError("Extra data", text, at)


def _skip_space(text: str, at: int) -> int:
    space = _SPACE.match(text, at)
    assert space
    return space.end()


def _skip_mark(text: str, at: int, mark: str) -> int:
    if not text.startswith(mark, at := _skip_space(text, at)):
        raise json.JSONDecodeError(f"Expecting {mark!r}", text, at)
    return _skip_space(text, at + 1)
