"""The punctuation of a CSV file, by which its records are found and passed to Arrow's parser."""

from __future__ import annotations

import functools
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa
import pyarrow.csv

from readers.tables.text.blocks import BadText, check_utf8, end_line

_LINE_END = re.compile(rb"\r?\n|\r(?=[^\n])")
_ESCAPE = re.compile(rb'\\(["\\])')


class _Patterns(NamedTuple):
    """The regular expressions of one dialect.

    Attributes:
        quoted: One quoted field.
        sound_quotes: Text in which every quoted field is closed and followed by a separator.
        to_plain: A quoted field (group 1), an empty row (group 2), or padding after a delimiter.
        empty_row: A row of nothing but delimiters and blanks.
        after_line_end: A line break followed by such a row.
        all_quoted: A record whose fields are all quoted.
    """

    quoted: re.Pattern[bytes]
    sound_quotes: re.Pattern[bytes]
    to_plain: re.Pattern[bytes]
    empty_row: re.Pattern[bytes]
    after_line_end: re.Pattern[bytes]
    all_quoted: re.Pattern[bytes]


@dataclass(frozen=True)
class Dialect:
    """The punctuation of a CSV file.

    Attributes:
        quoted: Whether double quotes enclose fields.
        backslash: Whether a backslash escapes a quote inside a quoted field.
        padded: Whether a space follows each delimiter.
        old_mac: Whether lines end in a bare carriage return.
    """

    delimiter: str
    quoted: bool = True
    backslash: bool = False
    padded: bool = False
    old_mac: bool = False

    @functools.cached_property
    def _patterns(self) -> _Patterns:
        mark = re.escape(self.delimiter.encode())
        edge = rb"(?<![^%b\r\n])" % mark
        opening = rb"(?:%b|(?<=%b ))" % (edge, mark) if self.padded else edge
        inside = rb'[^"\\]*+(?:(?:""|\\.)[^"\\]*+)*' if self.backslash else rb'[^"]*+(?:""[^"]*+)*'
        quoted = rb'%b"%b"(?!")' % (opening, inside) if self.quoted else rb"(?!)"
        # Arrow takes a quote inside an unquoted field, as in 5" nail, for text.
        sound = rb'(?:[^"]*+(?:%b(?=[%b\r\n])|(?!%b)"))*' % (quoted, mark, opening)
        blank = rb"[ \t%b]*+" % mark
        row = rb"(?<![^\r\n])(?!(?<=\r)\n)%b(?:\r\n|\n|\r)" % blank
        padding = rb"(?<=%b) " % mark if self.padded else rb"(?!)"
        patterns = (
            quoted,
            sound,
            rb"(%b)|(%b)|%b" % (quoted, row, padding),
            row,
            (rb"\r(?!\n)" if self.old_mac else rb"\n") + blank + rb"[\r\n]",
            rb"%b(?:%b ?%b)*%b?[\r\n]" % (quoted, mark, quoted, mark),
        )
        return _Patterns(*(re.compile(pattern, re.DOTALL) for pattern in patterns))

    def record_end(self, data: bytes, at_least: int, start: int = 0) -> int | None:
        """Return the first end of a record past `at_least`, or None. A record begins at `start`."""
        while line_end := _LINE_END.search(data, max(at_least, start)):
            end = line_end.end()
            quote = data.find(b'"', start, end) if self.quoted else -1
            if quote >= 0:
                sound = self._patterns.sound_quotes.match(data, quote, end)
                assert sound
                quote = data.find(b'"', sound.end(), end)
            if quote < 0:
                return end
            field = self._patterns.quoted.match(data, quote)
            if not field or field.end() == len(data):
                break
            start = field.end()
            if data[start] not in b"\r\n" + self.delimiter.encode():
                shown = data[quote : start + 10].decode(errors="replace")[:60]
                raise BadText(
                    quote,
                    f"text follows the closing quote in {shown!r}. Write a quote inside a field "
                    'twice. If the file has \\" for it, pass the reader option escape=backslash; '
                    "if its quotes are plain text, quote=none.",
                )
        return None

    def records(self, data: bytes) -> Iterator[tuple[int, bytes]]:
        """Yield each whole record with its offset, empty ones included. This is slow."""
        start = 0
        while end := self.record_end(data, start, start):
            yield start, data[start:end]
            start = end

    def is_empty(self, record: bytes) -> bool:
        return bool(self._patterns.empty_row.match(record))

    def is_all_quoted(self, record: bytes) -> bool:
        return bool(self._patterns.all_quoted.match(record))

    def offset_of_row(self, data: bytes, row: int, holding: str = "") -> int:
        """Return the offset of non-empty record number `row`.

        If that record lacks the text `holding`, return the offset of the next one that has it.
        """
        filled = (entry for entry in self.records(end_line(data)) if not self.is_empty(entry[1]))
        wanted = holding.partition('"')[0].encode()
        later = itertools.islice(filled, row, None)
        return next((offset for offset, record in later if wanted in record), 0)

    def to_plain(self, data: bytes) -> tuple[bytes, int]:
        """Rewrite a block as standard CSV for Arrow. Also count the empty rows removed."""
        data, patterns, empty = end_line(data), self._patterns, 0
        has_empty = patterns.empty_row.match(data) or patterns.after_line_end.search(data)
        if not (has_empty or self.padded or (self.backslash and b"\\" in data)):
            return data, 0

        def replace(match: re.Match[bytes]) -> bytes:
            nonlocal empty
            empty += bool(match[2])
            field = match[1] or b""
            if self.backslash:
                return _ESCAPE.sub(lambda pair: b'""' if pair[1] == b'"' else pair[1], field)
            return field

        return patterns.to_plain.sub(replace, data), empty

    def split(self, record: bytes) -> list[str]:
        """Split one record into its fields."""
        plain, empty = self.to_plain(record)
        if empty:
            return []
        width = self._patterns.quoted.sub(b"", record).count(self.delimiter.encode()) + 1
        table = self.parse([plain], [str(number) for number in range(width)], nulls=())
        return [column[0].as_py() for column in table.columns]

    def parse(
        self,
        blocks: Sequence[bytes],
        names: Sequence[str],
        *,
        nulls: Sequence[str] = ("",),
        quoted_nulls: bool = False,
        columns: Sequence[str] = (),
        ragged: list[pyarrow.csv.InvalidRow] | None = None,
    ) -> pa.Table:
        """Parse blocks from `to_plain` into columns of text.

        A row with the wrong number of fields is added to `ragged` if that is given, and otherwise
        raises. `quoted_nulls` lets a quoted cell count as one of `nulls`.
        """
        # The line break in front keeps Arrow from taking a value's U+FEFF for a byte-order mark.
        data = b"".join([b"\n", *blocks])

        def set_aside(row: pyarrow.csv.InvalidRow) -> str:
            assert ragged is not None
            ragged.append(row)
            return "skip"

        return pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(
                column_names=names, use_threads=False, block_size=len(data) + 1
            ),
            pyarrow.csv.ParseOptions(
                delimiter=self.delimiter,
                quote_char=self.quoted and '"',
                newlines_in_values=True,
                invalid_row_handler=None if ragged is None else set_aside,
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()),
                null_values=nulls,
                strings_can_be_null=True,
                quoted_strings_can_be_null=quoted_nulls,
                include_columns=columns,
                check_utf8=False,
            ),
        )

    def survey(
        self,
        data: bytes,
        names: Sequence[str],
        *,
        skip_ragged: bool,
        quoted_nulls: bool,
        doubts_quotes: bool,
    ) -> tuple[pa.Table, Counter[str]]:
        """Check and parse a block for the survey. Return its rows, and counts of those left out.

        With `doubts_quotes`, refuse a quoted field that may as well be rows with quotes in them.
        """
        check_utf8(data)
        if doubts_quotes and self.quoted and b'"' in data:
            self._check_no_rows_in_quotes(end_line(data), len(names))
        plain, empty = self.to_plain(data)
        ragged: list[pyarrow.csv.InvalidRow] = []
        table = self.parse([plain], names, quoted_nulls=quoted_nulls, ragged=ragged)
        if ragged and not skip_ragged:
            row = ragged[0]
            raise BadText(
                self.offset_of_row(data, (row.number or 1) - 1),
                f"the row {row.text[:60]!r} has {row.actual_columns} fields, and the table has "
                f"{len(names)} columns, split at {self.delimiter!r}. Mend the row, or pass a "
                "reader option: ragged=skip leaves such rows out, skip_rows=N passes over lines "
                "above the header, and delimiter=CHARACTER sets the delimiter."
                + (" If its quotes are plain text, pass quote=none." if '"' in row.text else ""),
            )
        return table, Counter({"empty rows": empty, "ragged rows": len(ragged)})

    def _check_no_rows_in_quotes(self, data: bytes, width: int) -> None:
        """Raise `BadText` at a quoted field over several lines that each have `width` fields."""
        mark = self.delimiter.encode()
        for field in self._patterns.quoted.finditer(data):
            if b"\n" in field[0]:
                first, last = data.rfind(b"\n", 0, field.start()), data.find(b"\n", field.end())
                lines = [line for line in data[first + 1 : last].splitlines() if line]
                if all(line.count(mark) == width - 1 for line in lines):
                    raise BadText(
                        field.start(),
                        f"a quote opens here and closes {len(lines) - 1} line(s) later, and each "
                        "of those lines is a whole row by itself. Pass the reader option "
                        "quote=none if quotes are plain text, or quote=double if it is one field.",
                    )
