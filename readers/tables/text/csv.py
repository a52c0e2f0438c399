"""The reader of CSV and TSV files."""

from __future__ import annotations

import functools
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import BinaryIO

import pyarrow as pa

from readers.base import Paths, digest
from readers.errors import DataprepError
from readers.inventory.scanning import parse_encoding
from readers.inventory.stored import StoredFile
from readers.options import parse_count, parse_flag, parse_list
from readers.tables.base import check_columns, repeated
from readers.tables.files import FileTableReader, ParallelMap
from readers.tables.text.blocks import (
    MAX_RECORD_BYTES,
    BadText,
    SurveyedBatch,
    TextBlock,
    TextFile,
    cut_blocks,
    end_line,
    in_batches,
    parse_ahead,
)
from readers.tables.text.cells import LOOKS_TYPED, parse_types, spelled_null
from readers.tables.text.header import Header, HeaderOptions, read_header
from readers.tables.text.inference import (
    NULL_SPELLINGS,
    CellParser,
    ColumnSurvey,
    merge_columns,
    shown_decimal,
)
from readers.tables.text.survey import Findings, survey_files

_SAMPLE_BYTES = 64 << 10
_TOTAL = re.compile(r"(?:grand )?totals?\b|sum(?=[ :]*$)", re.IGNORECASE)
_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}

# A block with its rows as text, and the counts of the rows that were left out.
_ParsedBlock = tuple[TextBlock, tuple[pa.Table, Counter[str]]]


@dataclass(frozen=True)
class _CsvOptions:
    layout: HeaderOptions
    encoding: str
    types: dict[str, pa.DataType]
    null_values: list[str] | None
    decimal: str | None
    date_format: str | None
    skip_ragged: bool
    # Saved states hold a fingerprint of the repr, and must still match where these aren't given.
    is_quote_stated: bool = field(repr=False)
    total_row: str | None = field(repr=False)


@dataclass
class _CsvFile(TextFile):
    """A surveyed CSV file.

    Attributes:
        header: Its dialect and column names, or None if the file is empty.
        conversions: The parser of each column, or None for a column that stays text.
        text_nulls: The spellings that mean null in a text column.
        literal: The columns stated to be strings, to which `text_nulls` doesn't apply.
    """

    header: Header | None = None
    conversions: Mapping[str, CellParser | None] = field(default_factory=dict)
    text_nulls: Sequence[str] = ()
    literal: Sequence[str] = ()

    def parsing(self) -> object:
        # A parser's `nulls` are left out, since they change nothing in the rows that had none.
        readings = {name: found and found.reading for name, found in self.conversions.items()}
        names = self.header.names if self.header else ()
        return [repr(readings.get(name)) for name in names], self.text_nulls, self.literal

    def convert(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Give columns of text their types."""
        arrays = [
            found.apply(texts) if (found := self.conversions.get(name)) else texts
            for name, texts in zip(batch.schema.names, batch.columns, strict=True)
        ]
        return pa.RecordBatch.from_arrays(arrays, batch.schema.names)


class CsvReader(FileTableReader[_CsvFile]):
    """Serves the rows of CSV or TSV files, plain or compressed. docs/tables.md has the options."""

    title = "CSV"
    suffixes = (".csv", ".tsv", ".tab", ".psv")
    _options: _CsvOptions

    def __init__(
        self,
        uri: Paths,
        *,
        columns: str | Sequence[str] | None = None,
        as_vector: bool | str = False,
        union_columns: bool | str = False,
        types: str | Mapping[str, object] | None = None,
        null_values: str | Sequence[str] | None = None,
        decimal: str | None = None,
        date_format: str | None = None,
        delimiter: str | None = None,
        quote: str | None = None,
        escape: str = "double",
        header: bool | str | None = None,
        names: str | Sequence[str] | None = None,
        skip_rows: int | str | None = None,
        ragged: str = "fail",
        total_row: str | None = None,
        encoding: str = "utf-8",
        partition: str | Sequence[str] = (),
        members: str | Sequence[str] = (),
        name_encoding: str = "utf-8",
    ) -> None:
        layout = HeaderOptions(
            delimiter=None if delimiter is None else _parse_delimiter(delimiter),
            quoted=_check_choice("quote", quote or "double", "double", "none") == "double",
            backslash=_check_choice("escape", escape, "double", "backslash") == "backslash",
            header=None if header is None else parse_flag("header", header),
            names=None if names is None else parse_list(names),
            skip_rows=None if skip_rows is None else parse_count("skip_rows", skip_rows),
        )
        if layout.names is not None and (layout.header is None or repeated(layout.names)):
            raise DataprepError(
                "names must all differ, and come with header=false if the first row is data, or "
                "header=true if it holds names to replace."
            )
        self._options = _CsvOptions(
            layout,
            encoding=parse_encoding("encoding", encoding),
            types=parse_types(types),
            null_values=None if null_values is None else parse_list(null_values),
            decimal=None if decimal is None else _check_choice("decimal", decimal, ".", ","),
            date_format=date_format,
            skip_ragged=_check_choice("ragged", ragged, "fail", "skip") == "skip",
            is_quote_stated=quote is not None,
            total_row=total_row and _check_choice("total_row", total_row, "keep", "skip"),
        )
        super().__init__(
            uri,
            columns=columns,
            as_vector=as_vector,
            union_columns=union_columns,
            partition=partition,
            members=members,
            name_encoding=name_encoding,
        )

    def fingerprint(self) -> str:
        is_shorter = self._options.total_row == "skip"
        return digest([super().fingerprint(), "skip"]) if is_shorter else super().fingerprint()

    def conventions(self, path: str) -> list[object]:
        """Return each column's decimal mark and date format or, for text, its spellings of null."""
        if (file := self._plan.files.get(path)) is None:
            return []
        return [
            (found.reading.decimal, found.reading.date_format) if found else file.text_nulls
            for found in file.conversions.values()
        ]

    def _survey(
        self, files: list[StoredFile], run: ParallelMap | None, limit: int | None
    ) -> list[_CsvFile]:
        begin = functools.partial(_CsvFindings, self._options, self.columns)
        surveyed, findings = survey_files(files, begin, run, limit)
        findings.settle(surveyed)
        for name in self.columns or findings.columns:
            findings.columns[name].warn_of_misfit()
        return surveyed

    def _read(
        self, file: _CsvFile, names: list[str], start: int, end: int
    ) -> Iterator[pa.RecordBatch]:
        parse = functools.partial(_parse_blocks, file, names, self._options.skip_ragged)
        for table in file.read(start, end, self._replay, parse):
            yield from map(file.convert, table.to_batches())


def _check_choice(option: str, value: str, *choices: str) -> str:
    if value not in choices:
        raise DataprepError(f"{option} must be {' or '.join(map(repr, choices))}, got {value!r}.")
    return value


def _parse_delimiter(value: str) -> str:
    delimiter = _DELIMITER_NAMES.get(value, value)
    if len(delimiter) != 1 or not delimiter.isascii() or delimiter in '"\r\n\0':
        raise DataprepError(f"delimiter must be one ASCII character, tab or space; got {value!r}.")
    return delimiter


class _CsvFindings(Findings[_CsvFile]):
    """The `Findings` of a CSV survey: the readings that still fit each column."""

    def __init__(self, options: _CsvOptions, selected: list[str] | None) -> None:
        self._options, self._selected = options, selected
        self.columns: dict[str, ColumnSurvey] = {}

    def begin_file(self, info: StoredFile) -> _CsvFile:
        return _CsvFile.begin(info, self._options.encoding)

    def scan(self, file: _CsvFile, limit: int | None) -> Iterator[SurveyedBatch]:
        return _scan_file(file, self._options, self.columns, limit)

    def merge(self, later: _CsvFindings) -> bool:
        return merge_columns(self.columns, later.columns)

    def settle(self, files: list[_CsvFile]) -> None:
        options, columns = self._options, self.columns
        headers = [file.header for file in files if file.header]
        if not headers:
            raise DataprepError(f"{files[0].info.path} is empty. Check the export that made it.")
        check_columns([*options.types, *(self._selected or ())], list(columns))
        semicolons = any(header.dialect.delimiter == ";" for header in headers)
        decimal = options.decimal or (shown_decimal(columns.values()) if semicolons else None)
        conversions = {
            name: columns[name].conversion(decimal, semicolons)
            for name in self._selected or columns
        }
        text_nulls, literal = options.null_values, []
        if text_nulls is None:
            # A file that has NA for a missing number has it for missing text too.
            typed = [column for column in columns.values() if column.is_typed]
            text_nulls = sorted({text for column in typed for text in column.nulls_seen} - {""})
            literal = [name for name, type in options.types.items() if type == pa.string()]
        for file in files:
            if file.header:
                file.conversions, file.text_nulls, file.literal = conversions, text_nulls, literal
                # A delimiter at the end of every line makes a column with no name and no values.
                file.schema = pa.schema(
                    (name, found.reading.type if (found := conversions.get(name)) else pa.string())
                    for name in file.header.names
                    if not (name in file.header.unnamed and columns[name].is_blank)
                )

    def reuse(self, file: _CsvFile, batch: SurveyedBatch) -> pa.RecordBatch:
        assert batch.table is not None
        names = [name for name in file.schema.names if name in file.conversions]
        table = batch.table.select(names).combine_chunks()
        texts = (table[name] for name in names if file.text_nulls and not file.conversions[name])
        if any(spelled_null(one.chunk(0), file.text_nulls).true_count for one in texts):
            # Only the text shows which of those cells are in quotes, and so no nulls.
            (table,) = _parse_blocks(file, names, self._options.skip_ragged, batch.blocks)
        return file.convert(table.to_batches()[0])


def _scan_file(
    file: _CsvFile, options: _CsvOptions, columns: dict[str, ColumnSurvey], limit: int | None
) -> Iterator[SurveyedBatch]:
    """Find a file's header and blocks, and update `columns` with its columns and values."""
    info = file.info
    with file.first_pass() as stream:
        header, sample = _find_header(info.path, stream, options.layout)
        if header is None:
            return
        file.header, file.offsets[0] = header, header.data_start
        file.skipped.update(header.skipped)
        spellings = NULL_SPELLINGS if options.null_values is None else options.null_values
        for name in header.names:
            if name not in columns:
                stated = options.types.get(name)
                columns[name] = ColumnSurvey.begin(
                    name, stated, spellings, options.decimal, options.date_format
                )
        rest = TextBlock(sample.data[header.data_start :], sample.line_at(header.data_start))
        survey = functools.partial(
            header.dialect.survey,
            names=header.names,
            skip_ragged=options.skip_ragged,
            quoted_nulls=header.all_quoted,
            doubts_quotes=header.dialect.delimiter == "\t" and not options.is_quote_stated,
        )
        blocks = cut_blocks(info.path, stream, rest, header.dialect.record_end)
        parsed = parse_ahead(info.path, blocks, survey)
        parsed = _settle_total_row(info.path, header, parsed, options.total_row)
        for group in in_batches(parsed, lambda one: len(one[0].data)):
            _observe(info.path, header, [(block, table) for block, (table, _) in group], columns)
            for block, (table, skipped) in group:
                file.add_block(len(block.data), table.num_rows)
                file.skipped.update(skipped)
            whole = pa.concat_tables(table for _, (table, _) in group)
            yield SurveyedBatch([block.data for block, _ in group], whole)
            if file.has_rows(limit):
                break


def _settle_total_row(
    path: str, header: Header, parsed: Iterator[_ParsedBlock], choice: str | None
) -> Iterator[_ParsedBlock]:
    """Pass the blocks on. If the last row looks like totals, keep it, cut it off or refuse it."""
    held: list[_ParsedBlock] = []  # The last block that has rows, and those after it.
    for one in parsed:
        if one[1][0].num_rows:
            yield from held
            held = []
        held.append(one)
    label = held and choice != "keep" and _total_label(held[0][1][0][-1:].to_pylist())
    if not label:
        yield from held
        return
    block, (table, _) = held[0]
    offset = header.dialect.offset_of_row(block.data, table.num_rows - 1, label)
    if choice is None:
        raise BadText(
            offset,
            f"the last row starts with {label[:60]!r}, so it may be the totals of the others. Pass "
            "the reader option total_row=skip to leave it out, or total_row=keep if it is data.",
        ).located(path, block)
    skipped = sum((counts for _, (_, counts) in held), Counter({"total rows": 1}))
    yield block._replace(data=block.data[:offset]), (table[:-1], skipped)


def _find_header(
    path: str, stream: BinaryIO, layout: HeaderOptions
) -> tuple[Header | None, TextBlock]:
    """Read until the header is whole. Return it, or None for an empty file, and the text read."""
    data, wanted = b"", _SAMPLE_BYTES
    while True:
        data += stream.read(wanted - len(data))
        at_end = len(data) < wanted
        whole_lines = data[: max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1]
        try:
            header = read_header(path, end_line(data) if at_end else whole_lines, layout)
            if header is None and (b'"' in data if at_end else wanted >= MAX_RECORD_BYTES):
                problem = "the first row never ends. Check that its quotes are closed."
                raise BadText(max(data.find(b'"'), 0), problem)
        except BadText as fault:
            raise fault.located(path, TextBlock(data, 1)) from None
        if header or at_end:
            return header, TextBlock(data, 1)
        wanted *= 8


def _observe(
    path: str,
    header: Header,
    parsed: list[tuple[TextBlock, pa.Table]],
    columns: dict[str, ColumnSurvey],
) -> None:
    """Pass the values of parsed blocks to the survey of each column."""

    def locate(row: int, text: str) -> str:
        for block, table in parsed:
            if row < table.num_rows:
                line = block.line_at(header.dialect.offset_of_row(block.data, row, text))
                return f"{path}, line {line}"
            row -= table.num_rows
        raise IndexError(row)

    table = pa.concat_tables(table for _, table in parsed)
    for name, texts in zip(header.names, table.columns, strict=True):
        if columns[name].readings and table.num_rows:
            columns[name].observe(texts.combine_chunks(), locate)


def _total_label(last_rows: list[dict[str, str | None]]) -> str:
    """Return the last row's first filled cell if that row looks like totals, or else ""."""
    label, *rest = [cell.strip() for row in last_rows for cell in row.values() if cell] or [""]
    if not (word := _TOTAL.match(label)):
        return ""
    # With more words, as in "Total sales", only a row of figures is in doubt.
    is_figures = bool(rest) and all(re.match(LOOKS_TYPED, cell) for cell in rest)
    return label if is_figures or not label[word.end() :].strip(" :") else ""


def _parse_blocks(
    file: _CsvFile, names: list[str], skip_ragged: bool, blocks: list[bytes]
) -> list[pa.Table]:
    """Parse blocks into a table of the columns `names`, still as text, with nulls applied."""
    assert file.header
    dialect = file.header.dialect
    parse = functools.partial(
        dialect.parse,
        [dialect.to_plain(block)[0] for block in blocks],
        file.header.names,
        quoted_nulls=file.header.all_quoted,
        ragged=[] if skip_ragged else None,
    )
    table = parse(columns=names, nulls=("", *file.text_nulls))
    literal = [name for name in names if name in file.literal]
    if literal and file.text_nulls:
        for name, texts in zip(literal, parse(columns=literal).columns, strict=True):
            table = table.set_column(names.index(name), name, texts)
    return [table]
