"""The reader of JSON Lines files, and of JSON documents that hold an array of objects."""

from __future__ import annotations

import contextlib
import functools
import io
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import BinaryIO

import pyarrow as pa
import pyarrow.json

from readers.base import Paths, digest
from readers.errors import DataprepError
from readers.inventory import kinds
from readers.inventory.scanning import parse_encoding
from readers.inventory.sniffing import is_json_document
from readers.inventory.stored import StoredFile
from readers.io.compressed import START, Entry
from readers.tables.base import check_columns
from readers.tables.files import ParallelMap, wider_type
from readers.tables.text.blocks import (
    BadText,
    SurveyedBatch,
    TextBlock,
    count_lines,
    end_line,
    line_starts,
    parse_ahead,
    run_ahead,
)
from readers.tables.text.cells import parse_types
from readers.tables.text.inference import CellParser, ColumnSurvey, merge_columns
from readers.tables.text.json_blocks import (
    WIDE_KEYS,
    JsonOptions,
    KnownBatch,
    SurveyedLines,
    is_valid,
    parse_as_known,
    parse_lines,
    survey_block,
    type_change_error,
)
from readers.tables.text.json_documents import rewrite_as_lines
from readers.tables.text.json_values import (
    LONGEST_FOR_ARROW,
    KeyPath,
    check_line,
    empty_objects_as_text,
    filled_lines,
    has_empty_objects,
    leaves,
    may_be_non_finite,
    outline,
    rewrite,
    table_of,
    wide_integers,
    without_timestamps,
)
from readers.tables.text.linewise import LineBatch, LineFile, LinewiseReader
from readers.tables.text.survey import Findings, survey_files

MAX_KEYS = 10_000
_CELLS_READ_AT_ONCE = 1 << 23
_BATCHES_AHEAD = 4


@dataclass
class _JsonFile(LineFile):
    """A surveyed JSON Lines file.

    Attributes:
        conversions: The parser of each key whose type was stated, or None if it stays text.
        is_regular: Whether Arrow can parse the lines as they are, without `rewrite`.
        types: The keys' types as they are parsed, before empty objects become text.
        is_document: Whether the file is one JSON document, which is read as lines of its rows.
        array_key: The reader option `field`.
    """

    conversions: Mapping[str, CellParser | None] = field(default_factory=dict)
    is_regular: bool = True
    types: Mapping[str, pa.DataType] = field(default_factory=dict)
    is_document: bool = False
    array_key: str | None = None

    @property
    def is_rewritten(self) -> bool:
        return self.is_document or super().is_rewritten

    def parsing(self) -> object:
        return self.is_regular, [str(type) for type in self.types.values()]

    @contextlib.contextmanager
    def _open(self, start: Entry, entries: list[Entry] | None) -> Iterator[BinaryIO]:
        if not self.is_document:
            with super()._open(start, entries) as stream:
                yield stream
            return
        with super()._open(START, None) as stream:
            lines, outside = rewrite_as_lines(self.info.path, stream, self.array_key)
        self.skipped["keys outside the array of rows"] = outside
        yield io.BytesIO(lines)


class JsonLinesReader(LinewiseReader[_JsonFile]):
    """Serves JSON objects, one on each line or in an array. docs/tables.md has the options."""

    title = "JSON"
    suffixes = (".jsonl", ".ndjson", ".json")
    _options: JsonOptions

    def __init__(
        self,
        uri: Paths,
        *,
        columns: str | Sequence[str] | None = None,
        as_vector: bool | str = False,
        types: str | Mapping[str, object] | None = None,
        field: str | None = None,
        encoding: str = "utf-8",
        partition: str | Sequence[str] = (),
        members: str | Sequence[str] = (),
        name_encoding: str = "utf-8",
    ) -> None:
        super().__init__(
            uri,
            columns=columns,
            as_vector=as_vector,
            union_columns=True,
            partition=partition,
            members=members,
            name_encoding=name_encoding,
        )
        self._options = JsonOptions(
            self.columns, parse_types(types), parse_encoding("encoding", encoding), field
        )

    def fingerprint(self) -> str:
        key = self._options.array_key
        return super().fingerprint() if key is None else digest([super().fingerprint(), key])

    def _survey(
        self, files: list[StoredFile], run: ParallelMap | None, limit: int | None
    ) -> list[_JsonFile]:
        is_alone = len(files) == 1 and kinds.split_suffix(files[0].path)[1] == "json"
        begin = functools.partial(_JsonFindings, self._options, is_alone, self.skips_bad_lines)
        surveyed, keys = survey_files(files, begin, run, limit)
        if not any(file.first_rows[-1] for file in surveyed):
            raise DataprepError(f"{files[0].path} is empty. Check the export that made it.")
        keys.settle(surveyed)
        return surveyed

    def _read(
        self, file: _JsonFile, names: list[str], start: int, end: int
    ) -> Iterator[pa.RecordBatch]:
        stated = self._options.types
        schema = pa.schema((k, pa.string() if k in stated else file.types[k]) for k in names)
        most_lines = _CELLS_READ_AT_ONCE // max(_count_leaves(schema.types), 1)

        def parse(blocks: list[bytes]) -> Iterator[pa.Table]:
            text = file.replace_bad_lines(b"".join(blocks), b"{}")
            has_long_line = max(map(len, blocks)) > LONGEST_FOR_ARROW
            is_many = sum(map(count_lines, blocks)) > most_lines
            for data in _split_lines(text, most_lines) if is_many else [text]:
                if not file.is_regular:
                    data = rewrite(data, self.columns, stated)
                is_sparse = len(names) > WIDE_KEYS and data.count(b"\n") * len(names) > len(data)
                is_for_arrow = not has_long_line and not is_sparse
                if is_for_arrow and (file.is_regular or not may_be_non_finite(data)):
                    table = parse_lines(data, schema, others="ignore")
                    if is_valid(table):
                        yield table
                        continue
                yield table_of([json.loads(line) for _, line in filled_lines(data)], schema)

        has_empty = has_empty_objects(schema)

        def parse_empty(blocks: list[bytes]) -> Iterator[pa.Table]:
            return map(empty_objects_as_text, parse(blocks))

        for table in file.read(start, end, self._replay, parse_empty if has_empty else parse):
            for batch in table.to_batches():
                for name in stated.keys() & names:
                    if found := file.conversions[name]:
                        batch = batch.set_column(names.index(name), name, found.apply(batch[name]))
                yield batch


class _JsonFindings(Findings[_JsonFile]):
    """The `Findings` of a JSON Lines survey: the widest type that each key has had.

    `is_alone` says that the source is a single `.json` file. Only then may one object be a whole
    table, since among several files it is a row.
    """

    def __init__(self, options: JsonOptions, is_alone: bool, skips_bad_lines: bool) -> None:
        self._options, self._skips = options, skips_bad_lines
        self._may_be_object = is_alone or options.array_key is not None
        self._types: dict[str, pa.DataType] = {}
        self._others: dict[str, pa.DataType] = {}
        self._wide: dict[KeyPath, str] = {}
        self._stated = {
            name: ColumnSurvey.begin(name, t, (), ".") for name, t in options.types.items()
        }

    def begin_file(self, info: StoredFile) -> _JsonFile:
        file = _JsonFile.begin(info, self._options.encoding)
        with file._open(START, None) as stream:
            file.is_document = is_json_document(stream, may_be_object=self._may_be_object)
        if file.is_document:
            file.seekable, file.array_key = False, self._options.array_key
        return file

    def scan(self, file: _JsonFile, limit: int | None) -> Iterator[SurveyedBatch | None]:
        place = file.info.path + " (where each object counts as a line)" * file.is_document
        with file.first_pass() as stream:
            ahead = _BATCHES_AHEAD if limit is None else 0
            for batch, known in run_ahead(self._try_as_known, file.cut_lines(stream), ahead):
                if known is None:
                    self._add_blocks(file, place, batch.blocks())
                    yield None
                else:
                    yield self._add_known(file, place, batch, known)
                if file.has_rows(limit):
                    break

    def _try_as_known(self, batch: LineBatch) -> KnownBatch | None:
        types = self._types | self._others
        width = _count_leaves(types.values())
        is_small = 0 < width <= WIDE_KEYS and width * len(batch.starts) <= _CELLS_READ_AT_ONCE
        if self._options.types or not is_small:
            return None
        return parse_as_known(batch, pa.schema(types))

    def _add_known(
        self, file: _JsonFile, place: str, batch: LineBatch, known: KnownBatch
    ) -> SurveyedBatch:
        table = known.table.select([key for key in known.table.column_names if key in self._types])
        self._note_wide(place, TextBlock(batch.data, batch.line), wide_integers(batch.data, table))
        file.skipped["empty rows"] += len(batch.starts) - 1 - sum(known.rows)
        for (start, end), rows in zip(itertools.pairwise(batch.edges), known.rows, strict=True):
            file.add_block(end - start, rows)
        return SurveyedBatch([batch.data], table)

    def _add_blocks(self, file: _JsonFile, place: str, blocks: list[TextBlock]) -> None:
        """Add blocks whose types must be inferred, or that have a fault."""
        for block, parts in parse_ahead(place, blocks, self._try_block):
            size = len(block.data)
            if parts is None:
                file.note_bad_lines(block, check_line)
                block = block._replace(data=file.replace_bad_lines(block.data, b"{}"))
                try:
                    parts = survey_block(self._options, block.data)
                except BadText as fault:
                    raise fault.located(place, block) from None
            for part in parts:
                rest = TextBlock(block.data[part.offset :], block.line_at(part.offset))
                self._observe(place, rest, part)
                file.skipped["empty rows"] += part.empty_lines
                file.is_regular &= part.is_regular
            file.add_block(size, sum(part.rows for part in parts))

    def _try_block(self, data: bytes) -> list[SurveyedLines] | None:
        """Survey a block, or return None if it has a fault and bad lines are to be skipped."""
        try:
            return survey_block(self._options, data)
        except BadText:
            if self._skips:
                return None
            raise

    def merge(self, later: _JsonFindings) -> bool:
        wider = {k: wider_type(self._types.get(k, type), type) for k, type in later._types.items()}
        types = self._types | wider
        if any(type is None for type in wider.values()) or _count_leaves(types.values()) > MAX_KEYS:
            return False
        if not merge_columns(self._stated, later._stated):
            return False
        self._types, self._wide = types, later._wide | self._wide
        self._note_others(later._others)
        return True

    def _observe(self, path: str, block: TextBlock, parsed: SurveyedLines) -> None:
        """Widen the keys' types to hold those of more lines. Refuse a type that conflicts."""
        is_wider = False
        for name, type in zip(parsed.schema.names, parsed.schema.types, strict=True):
            known = self._types.get(name)
            if known is None or known != type:
                wider = without_timestamps(type)
                wider = wider if known is None else wider_type(known, wider)
                if wider is None:
                    raise self._conflict_error(block, name, known).located(path, block)
                self._types[name], is_wider = wider, True
        if is_wider and _count_leaves(self._types.values()) > MAX_KEYS:
            raise DataprepError(
                f"{path} has over {MAX_KEYS} different keys by line {block.line}, and each would "
                "be a column. Choose some with `columns`, or keep an object whose keys are data "
                "as JSON text with the reader option types=KEY:string."
            )
        self._note_wide(path, block, parsed.wide)
        self._note_others(parsed.others)

        def locate(row: int, text: str) -> str:
            return f"{path}, line {block.line_at(list(filled_lines(block.data))[row][0])}"

        for name, stated in self._stated.items():
            if stated.readings and name in parsed.stated.schema.names:
                stated.observe(parsed.stated[name].combine_chunks().cast(pa.string()), locate)

    def _note_wide(self, path: str, block: TextBlock, wide: dict[KeyPath, int]) -> None:
        for place, offset in wide.items():
            if place not in self._wide:
                self._wide[place] = f"{path}, line {block.line_at(offset)}"

    def _note_others(self, others: dict[str, pa.DataType]) -> None:
        """Remember the types of the keys that aren't read. Those may conflict, and be many."""
        for name, type in others.items() if len(self._others) <= WIDE_KEYS else ():
            type = without_timestamps(type)
            self._others[name] = wider_type(self._others.get(name, type), type) or type

    def _conflict_error(self, block: TextBlock, name: str, known: pa.DataType) -> BadText:
        """Build the error for the first line whose key `name` doesn't fit the type `known`."""
        for offset, line in filled_lines(block.data):
            alone = parse_lines(rewrite(outline(line, offset), [name], (), finite=True)).schema
            type = without_timestamps(alone.types[0]) if alone else pa.null()
            if wider_type(known, type) is None:
                return type_change_error(offset, name, f"{known} before, and {type} here")
        return type_change_error(0, name, f"{known} before, and something else from here on")

    def settle(self, files: list[_JsonFile]) -> None:
        for name, type in self._types.items():
            for place, leaf in leaves(type, (name,)):
                if place in self._wide and pa.types.is_floating(leaf):
                    raise DataprepError(
                        f"{self._wide[place]}: {'.'.join(place)!r} holds an integer that would "
                        "be rounded: it is past int64, or past 2^53 among fractions. Pass the "
                        f"reader option types={name}:string to keep it as text, or "
                        f"types={name}:float to round it."
                    )
        if self._options.columns is None:
            check_columns(self._stated, list(self._types))
        conversions = {name: column.conversion(".", False) for name, column in self._stated.items()}
        types = {k: self._options.types.get(k, type) for k, type in self._types.items()}
        schema = pa.schema(types)
        if has_empty_objects(schema):  # `empty_table` imports pandas, which takes half a second.
            schema = empty_objects_as_text(schema.empty_table()).schema
        for file in files:
            file.schema, file.types, file.conversions = schema, types, conversions

    def reuse(self, file: _JsonFile, batch: SurveyedBatch) -> pa.RecordBatch | None:
        table = batch.table
        assert table is not None
        if table.schema != pa.schema(file.types):  # A thread parsed it before a type got wider.
            return None
        table = empty_objects_as_text(table) if has_empty_objects(table.schema) else table
        return table.combine_chunks().to_batches()[0]


def _count_leaves(types: Iterable[pa.DataType]) -> int:
    return sum(1 for type in types for _ in leaves(type))


def _split_lines(data: bytes, most_lines: int) -> list[bytes]:
    """Cut text into runs of at most `most_lines` whole lines."""
    starts = line_starts(end_line(data))[:-1:most_lines].tolist()
    return [data[start:end] for start, end in itertools.pairwise([*starts, len(data)])]
