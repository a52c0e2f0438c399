"""Finds a CSV file's delimiter and column names, and the title rows above them."""

from __future__ import annotations

import codecs
import itertools
import re
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from readers.tables.base import repeated
from readers.tables.text.blocks import BadText, check_utf8
from readers.tables.text.cells import LOOKS_TYPED
from readers.tables.text.dialect import Dialect

_ROWS_SAMPLED = 40
_DELIMITERS = (b",", b";", b"\t", b"|", b"\x01")  # The last is Hive's.
_EXCEL_HINT = re.compile(rb'"?sep=([\t -~])"?(\r\n|\n|\r)')


@dataclass(frozen=True)
class HeaderOptions:
    """The reader options about a CSV file's layout. What is None is found from the file."""

    delimiter: str | None
    quoted: bool
    backslash: bool
    header: bool | None
    names: list[str] | None
    skip_rows: int | None


class Header(NamedTuple):
    """What the top of a CSV file shows.

    Attributes:
        unnamed: The names that were made up for columns with an empty header cell.
        all_quoted: Whether the first rows quote every field, so that a quoted cell may be null.
        data_start: The offset of the first row of data.
        skipped: Counts of the title rows and empty rows above the header.
    """

    dialect: Dialect
    names: list[str]
    unnamed: set[str]
    all_quoted: bool
    data_start: int
    skipped: Counter[str]


class _TopRow(NamedTuple):
    """One of a file's first rows, with its offset, its bytes and its trimmed cells."""

    offset: int
    record: bytes
    cells: list[str]

    @property
    def filled(self) -> int:
        """The number of cells that aren't empty."""
        return sum(map(bool, self.cells))


def read_header(path: str, sample: bytes, options: HeaderOptions) -> Header | None:
    """Find the header in a file's first lines. Return None if they hold no whole row."""
    start = len(codecs.BOM_UTF8) if sample.startswith(codecs.BOM_UTF8) else 0
    delimiter, skipped = options.delimiter, Counter[str]()
    if options.skip_rows is not None:
        lines = sample[start:].splitlines(keepends=True)[: options.skip_rows]
        start, skipped["title rows"] = start + sum(map(len, lines)), len(lines)
    elif hint := _EXCEL_HINT.match(sample, start):
        delimiter, start, skipped["title rows"] = delimiter or hint[1].decode(), hint.end(), 1
    text = sample[start:]
    try:
        dialect = _detect_dialect(path, text, delimiter, options)
        rows, empty = _first_rows(dialect, text)
        if not rows:
            return None
        is_stated = options.skip_rows is not None or options.header is False
        titles = 0 if is_stated else _count_titles(rows)
        top = rows[titles]
        if titles:
            _check_titles(rows, titles)
        if options.header is None:
            _check_one_header_row(rows[titles:])
        names, unnamed = _column_names(top, options)
    except BadText as fault:
        raise BadText(start + fault.offset, fault.problem) from None
    skipped.update({"title rows": titles, "empty rows": sum(at < top.offset for at in empty)})
    all_quoted = all(dialect.is_all_quoted(row.record) for row in rows[titles:])
    data_start = start + top.offset + (0 if options.header is False else len(top.record))
    return Header(dialect, names, unnamed, all_quoted, data_start, skipped)


def _detect_dialect(
    path: str, text: bytes, delimiter: str | None, options: HeaderOptions
) -> Dialect:
    bare = re.sub(rb'"[^"]*"', b'""', text) if options.quoted else text
    lines = [line for line in bare.splitlines() if line.strip()][:_ROWS_SAMPLED]
    if delimiter is None and re.search(r"\.(tsv|tab)(\.\w+)?$", path.lower()):
        # A file that was saved again with another delimiter may keep its name.
        is_resaved = b"\t" not in bare and re.search(rb"[,;|]", b"".join(lines[:1]))
        delimiter = None if is_resaved else "\t"
    delimiter = delimiter or _sniff_delimiter(lines)
    mark = delimiter.encode()
    top = next((line for line in lines if mark in line), b"")
    unpadded = re.compile(re.escape(mark) + rb'[^ "]')
    padded = mark != b" " and mark + b" " in top and not any(map(unpadded.search, lines))
    old_mac = bare.count(b"\r") > 2 * bare.count(b"\n")
    return Dialect(delimiter, options.quoted, options.backslash, padded, old_mac)


def _sniff_delimiter(lines: list[bytes]) -> str:
    common = [mark for mark in _DELIMITERS if 2 * sum(mark in line for line in lines) >= len(lines)]
    likely = common or [mark for mark in _DELIMITERS if mark in lines[0]] or [b","]
    if len(likely) == 1 or not lines:
        return likely[0].decode()
    fits = {mark: _score_delimiter(mark, lines) for mark in likely}
    best = [mark for mark in likely if fits[mark] == max(fits.values())]
    if len(best) > 1:
        marks = " or ".join(repr(mark.decode()) for mark in best)
        raise BadText(0, f"the delimiter could be {marks}. Pass the reader option `delimiter`.")
    return best[0].decode()


def _score_delimiter(mark: bytes, lines: list[bytes]) -> tuple[int, bool, int]:
    """Return a score by which delimiters are compared. The highest fits the lines best.

    First comes how many lines it cuts into the same number of fields. Next is whether it is
    unlikely to be text, as a tab is, or a semicolon among decimal commas. Last comes the number of
    fields.
    """
    counts = Counter(line.count(mark) for line in lines if mark in line)
    marks, agreeing = max(counts.items(), key=lambda item: item[::-1])
    only_decimal_commas = not any(re.search(rb"(?<!\d),|,(?!\d)", line) for line in lines[1:])
    return agreeing, mark == b"\t" or (mark == b";" and only_decimal_commas), marks


def _first_rows(dialect: Dialect, text: bytes) -> tuple[list[_TopRow], list[int]]:
    """Return the first rows that aren't empty, and the offsets of the empty rows among them."""
    rows: list[_TopRow] = []
    empty = []
    for offset, record in dialect.records(text):
        if dialect.is_empty(record):
            empty.append(offset)
            continue
        check_utf8(text[: offset + len(record)])
        rows.append(_TopRow(offset, record, [cell.strip() for cell in dialect.split(record)]))
        # Titles are narrow, so the table has begun by the time rows are wide.
        if len(rows) == _ROWS_SAMPLED or sum(row.filled > 2 for row in rows) == 3:
            break
    return rows, empty


def _count_titles(rows: list[_TopRow]) -> int:
    """Count the rows above the header: single cells, comments, or short rows before a gap."""
    for count, (above, row) in enumerate(itertools.pairwise(rows), 1):
        if above.filled > 2 and not above.record.startswith(b"#"):
            break
        names = list(itertools.dropwhile(lambda cell: not cell, reversed(row.cells)))
        is_header = len(names) > 1 and all(names[:-1]) and not any(map(_is_value, names))
        fits = all(len(later.cells) == len(row.cells) for later in rows[count + 1 : count + 2])
        set_apart = row.offset > above.offset + len(above.record) and row.filled > 2
        are_titles = all(
            (title.filled == 1 and title.cells[0])
            or (title.record.startswith(b"#") and len(title.cells) != len(row.cells))
            for title in rows[:count]
        )
        if is_header and fits and (set_apart or are_titles) and not row.record.startswith(b"#"):
            return count
    return 0


def _check_titles(rows: list[_TopRow], titles: int) -> None:
    """Refuse titles that may as well be the top of one column of text with delimiters in it."""
    above, top = rows[titles - 1 : titles + 1]
    is_set_apart = top.offset > above.offset + len(above.record) or above.record.startswith(b"#")
    has_values = any(_is_value(cell) for row in rows[titles + 1 :] for cell in row.cells)
    is_even = len({len(row.cells) for row in rows[titles:]}) == 1
    if not (is_set_apart or has_values or len(above.cells) > 1 or (is_even and top.filled > 2)):
        raise BadText(
            rows[0].offset,
            f"{rows[0].cells[0][:60]!r} may be a title, or the top of a single column. Pass the "
            f"reader option skip_rows={titles} if it is a title, or --reader lines for plain text.",
        )


def _is_value(cell: str) -> bool:
    """Return True if a cell looks like a number or a date, and so not like a column's name."""
    return bool(re.match(LOOKS_TYPED, cell))


def _check_one_header_row(rows: list[_TopRow]) -> None:
    """Refuse a header of two rows, in which merged cells above the column names leave gaps."""
    if len(rows) < 3 or all(rows[0].cells[1:-1]):
        return
    top, second, third = rows[:3]
    is_names = all(second.cells) and not any(map(_is_value, second.cells))
    if is_names and any(map(_is_value, third.cells)):
        raise BadText(
            top.offset,
            "the header seems to have two rows. Pass the reader option skip_rows=1 to take the "
            "names from the second, or header=true if the second is data.",
        )


def _column_names(top: _TopRow, options: HeaderOptions) -> tuple[list[str], set[str]]:
    """Return the column names from the top row or the options, and those that were made up."""
    made_up = [f"column{number}" for number in range(len(top.cells))]
    if options.names is not None:
        if len(options.names) != len(top.cells):
            problem = f"there are {len(top.cells)} columns, and `names` has {len(options.names)}."
            raise BadText(top.offset, f"{problem} Give one name for each column.")
        return options.names, set()
    if options.header is False:
        return made_up, set()
    values = [cell for cell in top.cells if _is_value(cell)]
    if values and options.header is None:
        raise BadText(
            top.offset,
            f"the first row holds {values[0]!r}, so it may be data rather than column names. "
            "Pass the reader option header=true or header=false (with names=a,b,... if you like), "
            "or skip_rows=N if the header is further down.",
        )
    names = [cell or spare for cell, spare in zip(top.cells, made_up, strict=True)]
    if twice := repeated(names):
        raise BadText(
            top.offset,
            f"more than one column is named {twice[0]!r}. Rename one, or pass the reader "
            "options header=true and names=a,b,... to name them all.",
        )
    return names, {name for name, cell in zip(names, top.cells, strict=True) if not cell}
