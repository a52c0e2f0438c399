"""Tells the kind of one file, reading its first bytes where its name is not enough."""

from __future__ import annotations

import csv
import re
from collections import Counter
from typing import BinaryIO

from readers.errors import DataprepError
from readers.formats.shard import HEAD_BYTES
from readers.formats.table import FORMATS, format_of
from readers.inventory import kinds
from readers.inventory.archives.tar_headers import is_header
from readers.inventory.stored import StoredFile
from readers.io import storage
from readers.io.compressed import compression_of, inflate_head

# A `.json` file of one object, which may be a sample or a table's short last part.
ONE_OBJECT = "one object"

_JSON_HEAD_BYTES, _LONGEST_FIRST_LINE = 64 << 10, 256 << 20
_TEXT_HEAD_BYTES, _LINES_SAMPLED = 64 << 10, 100
_ARRAY = re.compile(rb"(\xef\xbb\xbf)?\s*\[\s*[{\]]")
_FIGURE = re.compile(r"[-+]?\.?\d[-+\d.,:/eET ]*")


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
    """Return "jsonl" for lines or an array of objects, `ONE_OBJECT` for one, or else "folder"."""
    try:
        with file.open_inflated() as stream:
            head = stream.readline(_LONGEST_FIRST_LINE)
            head += stream.read(_JSON_HEAD_BYTES)
    except DataprepError:
        return "folder"
    if _ARRAY.match(head):
        return "jsonl"
    # Nobody compresses samples one by one, so a compressed object is a table's part.
    alone = ONE_OBJECT if file.path.lower().endswith(".json") else "jsonl"
    return ("folder", alone, "jsonl")[kinds.json_lines_in(head)]


def is_json_document(stream: BinaryIO, *, may_be_object: bool) -> bool:
    """Return True if UTF-8 text is an array of objects or, if `may_be_object`, a single object."""
    head = stream.read(_JSON_HEAD_BYTES)
    if _ARRAY.match(head) or not may_be_object:
        return bool(_ARRAY.match(head))
    while b"\n" not in head.strip() and len(head) < _LONGEST_FIRST_LINE:
        if not (more := stream.read(len(head))):
            break
        head += more
    first, _, rest = head.removeprefix(b"\xef\xbb\xbf").strip().partition(b"\n")
    is_lines = rest and (first.rstrip().endswith(b"}") or rest.startswith(b"{"))
    return first.startswith(b"{") and not is_lines


def kind_of_text(file: StoredFile) -> str:
    """Return "csv" for a `.txt` file that clearly is a table, and "lines" for one that is not.

    It clearly is one if its lines have the same number of fields, and a column holds figures.

    Raises:
        DataprepError: If the lines have the same number of fields, all of which are text.
    """
    with file.open_inflated() as stream:
        head = stream.read(_TEXT_HEAD_BYTES)
    lines = [line.decode("latin-1") for line in head.replace(b"\0", b"").splitlines() if line]
    lines = lines[: -1 if len(head) == _TEXT_HEAD_BYTES else None][:_LINES_SAMPLED]
    doubtful = None
    for mark in "\t,;|":
        rows = [next(csv.reader([line], delimiter=mark)) for line in lines]
        width = max(widths := Counter(map(len, rows)), key=widths.__getitem__, default=0)
        even = [row for row in rows if len(row) == width]
        # A title or two may stand above a table.
        if width < 2 or len(even) < max(2, 0.7 * len(rows)):
            continue
        for column in zip(*even[1:], strict=True):
            figures = [bool(_FIGURE.fullmatch(cell.strip())) for cell in column if cell.strip()]
            if 2 * sum(figures) > len(figures):
                return "csv"
        is_prose = mark in ",;" and all(cell[:1] == " " for row in even for cell in row[1:])
        doubtful = doubtful or (None if is_prose else mark)
    if doubtful:
        raise DataprepError(
            f"{file.path} may be plain text, or a table split at {doubtful!r}. Pass --reader lines "
            "for a row of each line, or --reader csv to take the first line as the column names."
        )
    return "lines"
