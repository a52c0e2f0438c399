"""The reader of plain text, which gives a row for each line."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from readers.base import Paths
from readers.inventory.scanning import parse_encoding
from readers.inventory.stored import StoredFile
from readers.tables.files import ParallelMap
from readers.tables.text.blocks import (
    BadText,
    SurveyedBatch,
    TextBlock,
    check_utf8,
    end_line,
)
from readers.tables.text.linewise import LineFile, LinewiseReader
from readers.tables.text.survey import Findings, survey_files

_SCHEMA = pa.schema({"text": pa.string()})


class LinesReader(LinewiseReader[LineFile]):
    """Serves each line of text files, empty ones too, as a row with the column `text`."""

    title = "lines"
    suffixes = (".txt", ".text")
    _options: str  # The encoding.

    def __init__(
        self,
        uri: Paths,
        *,
        columns: str | Sequence[str] | None = None,
        partition: str | Sequence[str] = (),
        encoding: str = "utf-8",
        members: str | Sequence[str] = (),
        name_encoding: str = "utf-8",
    ) -> None:
        super().__init__(
            uri,
            columns=columns,
            union_columns=True,
            partition=partition,
            members=members,
            name_encoding=name_encoding,
        )
        self._options = parse_encoding("encoding", encoding)

    def _survey(
        self, files: list[StoredFile], run: ParallelMap | None, limit: int | None
    ) -> list[LineFile]:
        begin = functools.partial(_LineCounter, self._options, self.skips_bad_lines)
        return survey_files(files, begin, run, limit)[0]

    def _read(
        self, file: LineFile, names: list[str], start: int, end: int
    ) -> Iterator[pa.RecordBatch]:
        def parse(blocks: list[bytes]) -> Iterator[pa.Table]:
            yield pa.Table.from_batches([_split_lines(file, blocks)])

        for table in file.read(start, end, self._replay, parse):
            yield from table.to_batches()


def _split_lines(file: LineFile, blocks: list[bytes]) -> pa.RecordBatch:
    text = end_line(file.replace_bad_lines(b"".join(blocks), b"")).replace(b"\r\n", b"\n")
    lines = pc.split_pattern(pa.array([text[:-1]], pa.binary()), b"\n").flatten()
    return pa.record_batch([lines.cast(pa.string())], schema=_SCHEMA)


class _LineCounter(Findings[LineFile]):
    """The `Findings` of plain text, which has no types to find."""

    def __init__(self, encoding: str, skips_bad_lines: bool) -> None:
        self._encoding, self._skips = encoding, skips_bad_lines

    def begin_file(self, info: StoredFile) -> LineFile:
        file = LineFile.begin(info, self._encoding)
        file.schema = _SCHEMA
        return file

    def scan(self, file: LineFile, limit: int | None) -> Iterator[SurveyedBatch | None]:
        with file.first_pass() as stream:
            for batch in file.cut_lines(stream):
                bad = len(file.bad_rows)
                for block, rows in zip(batch.blocks(), np.diff(batch.first_lines()), strict=True):
                    self._check(file, block)
                    file.add_block(len(block.data), rows)
                yield SurveyedBatch([batch.data]) if len(file.bad_rows) == bad else None
                if file.has_rows(limit):
                    break

    def _check(self, file: LineFile, block: TextBlock) -> None:
        try:
            check_utf8(block.data)
        except BadText as fault:
            if not self._skips:
                raise fault.located(file.info.path, block) from None
            file.note_bad_lines(block, check_utf8, has_blank_rows=True)

    def merge(self, later: _LineCounter) -> bool:
        return True

    def settle(self, files: list[LineFile]) -> None:
        pass

    def reuse(self, file: LineFile, batch: SurveyedBatch) -> pa.RecordBatch:
        return _split_lines(file, batch.blocks)
