"""Tells the kind of one file, reading its first bytes where its name is not enough."""

from __future__ import annotations

import re

from readers.errors import DataprepError
from readers.formats.shard import HEAD_BYTES
from readers.formats.table import FORMATS, format_of
from readers.inventory import kinds
from readers.inventory.archives.tar_headers import is_header
from readers.inventory.stored import StoredFile
from readers.io import storage
from readers.io.compressed import compression_of, inflate_head

# Two kinds of `.json` file that are not JSON Lines: an array of objects, and a single object.
JSON_DOCUMENT, ONE_OBJECT = "JSON document", "one object"

_JSON_HEAD_BYTES, _LONGEST_FIRST_LINE = 64 << 10, 256 << 20


def record_format(path: str) -> str | None:
    """Return a shard's format from its first bytes, or else from its name, or else None.

    An empty file counts as a shard with no records.
    """
    with storage.open_read(path, buffered=False) as file:
        head = file.read(HEAD_BYTES)
    if format := format_of(head):
        return format
    if named := kinds.RECORD_NAME.search(path.lower()):
        return named[1]
    if len(head) < 32 and not inflate_head(head, 1):  # A writer that was given no records.
        wrapped = compression_of(head) not in (None, "zstd") or head.startswith(b"\x78\x9c")
        if wrapped or not head:
            return next(name for name, row in FORMATS.items() if row.stream_suffixes or not wrapped)
    return None


def archive_kind(path: str) -> str | None:
    """Return "tar" or "zip" for an archive, by its name or else its first bytes, or else None."""
    kind = kinds.kind_of_name(path) or _kind_of_content(StoredFile(path, 0, ""))
    return kind if kind in kinds.ARCHIVES else None


def kind_of_file(file: StoredFile) -> str:
    """Return the kind of a file. It is "folder" for one that can only be served whole."""
    kind = kinds.kind_of_name(file.path)
    if kind in (*kinds.ARCHIVES, *kinds.TABLES):
        return kind
    if kinds.split_suffix(file.path)[1] == "json":
        return _kind_of_json(file)
    if file.member is not None:
        has_suffix = kinds.split_suffix(file.path)[1]
        return kind or (None if has_suffix else _kind_of_content(file)) or "folder"
    if record_format(file.path):
        return "dataset"
    return _kind_of_content(file) or kind or "folder"


def _kind_of_content(file: StoredFile) -> str | None:
    """Return the kind that a file's first bytes show, or None if they show none."""
    has_suffix = kinds.split_suffix(file.path)[1]
    with file.open(buffered=False, seeks=False) as stream:
        head = stream.read(HEAD_BYTES)
    if kind := kinds.kind_of_content(head):
        return kind
    if head.startswith(b"PK\3\4") and not has_suffix:
        return "zip"
    if compression_of(head):
        try:
            with file.open_inflated() as stream:
                head = stream.read(HEAD_BYTES)
        except DataprepError:  # Whoever reads it says what is wrong with it.
            return None
    if is_header(head[:512]):
        return "tar"
    # Hive and Spark name text parts without a suffix.
    is_json = not has_suffix and head.startswith(b"{") and _kind_of_json(file) == "jsonl"
    return "jsonl" if is_json else None


def _kind_of_json(file: StoredFile) -> str:
    """Return "jsonl", `ONE_OBJECT` or `JSON_DOCUMENT` for JSON text, or else "folder"."""
    try:
        with file.open_inflated() as stream:
            head = stream.readline(_LONGEST_FIRST_LINE)
            head += stream.read(_JSON_HEAD_BYTES)
    except DataprepError:
        return "folder"
    if re.match(rb"(\xef\xbb\xbf)?\s*\[\s*\{", head):
        return JSON_DOCUMENT
    # Nobody compresses samples one by one, so a compressed object is a table's part.
    alone = ONE_OBJECT if file.path.lower().endswith(".json") else "jsonl"
    return ("folder", alone, "jsonl")[kinds.json_lines_in(head)]


def is_one_nested_line(file: StoredFile) -> bool:
    """Return True if a file is one line of nested JSON, as `json.dump` writes a whole dataset."""
    with file.open_inflated() as stream:
        line = stream.readline(_LONGEST_FIRST_LINE)
        is_all = not stream.read(_JSON_HEAD_BYTES).strip()
    return is_all and re.search(rb'":\s*(\[\s*)?[{\[]', line) is not None
