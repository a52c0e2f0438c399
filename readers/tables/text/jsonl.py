"""JSON Lines files. One pass finds every key's type and where each block of lines starts."""

from __future__ import annotations

import bisect
import codecs
import contextlib
import functools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.json

from readers.errors import DataprepError
from readers.files.scanning import parse_encoding
from readers.files.stored import StoredFile
from readers.tables.base import check_columns
from readers.tables.files import FileTableReader, wider_type
from readers.tables.text.blocks import (
    BadText,
    Block,
    TextFile,
    check_utf8,
    cut_blocks,
    end_line,
    parse_ahead,
)
from readers.tables.text.cells import parse_types
from readers.tables.text.inference import Column, Conversion
from readers.tables.text.json_values import (
    check_nesting,
    filled_lines,
    leaves,
    may_be_non_finite,
    rewrite,
    wide_integers,
    without_timestamps,
)

MAX_KEYS = 10_000


@dataclass(frozen=True)
class _Options:
    columns: list[str] | None
    types: dict[str, pa.DataType]
    encoding: str


@dataclass
class _JsonFile(TextFile):
    """is_regular: whether Arrow can take the lines as they are, without `rewrite`."""

    conversions: Mapping[str, Conversion | None] = field(default_factory=dict)
    is_regular: bool = True


class _Parsed(NamedTuple):
    """wide: for each place with integers that float64 would round, the offset of one such line."""

    table: pa.Table
    is_regular: bool
    empty_lines: int
    wide: dict[tuple[str, ...], int]


class JsonLinesReader(FileTableReader):
    """Rows of files with one JSON object on each line. docs/tables.md describes the options."""

    title = "JSON Lines"
    suffixes = (".jsonl", ".ndjson", ".json")

    def __init__(
        self,
        uri: Any,
        *,
        columns: str | Sequence[str] | None = None,
        as_vector: bool | str = False,
        types: str | Mapping[str, Any] | None = None,
        encoding: str = "utf-8",
        members: str | Sequence[str] = (),
        name_encoding: str = "utf-8",
    ) -> None:
        super().__init__(
            uri,
            columns=columns,
            as_vector=as_vector,
            union_columns=True,
            members=members,
            name_encoding=name_encoding,
        )
        self._options = _Options(
            self.columns, parse_types(types), parse_encoding("encoding", encoding)
        )

    def _survey(self, files: list[StoredFile]) -> list[_JsonFile]:
        keys = _Keys(self._options)
        surveyed = [_survey_file(info, self._options, keys) for info in files]
        if not any(file.first_rows[-1] for file in surveyed):
            raise DataprepError(f"{files[0].path} is empty. Check the export that made it.")
        schema, conversions = keys.conclude()
        for file in surveyed:
            file.schema, file.conversions = schema, conversions
        return surveyed

    def _read(
        self, file: _JsonFile, names: list[str], start: int, end: int
    ) -> Iterator[pa.RecordBatch]:
        stated = self._options.types
        schema = pa.schema(
            (name, pa.string()) if name in stated else file.schema.field(name) for name in names
        )

        def parse(blocks: list[bytes]) -> pa.Table:
            data = b"".join(blocks)
            if not file.is_regular:
                data = rewrite(data, self.columns, stated)
                if may_be_non_finite(data):
                    return pa.Table.from_pylist(list(map(json.loads, data.split(b"\n"))), schema)
            return _parse(data, schema, others="ignore")

        for table in file.read(start, end, self._replay, parse):
            for batch in table.to_batches():
                for name in stated.keys() & names:
                    if found := file.conversions[name]:
                        batch = batch.set_column(names.index(name), name, found.apply(batch[name]))
                yield batch


class _Keys:
    """What is known of the keys so far, over all files."""

    def __init__(self, options: _Options) -> None:
        self._options = options
        self._types: dict[str, pa.DataType] = {}
        self._wide: dict[tuple[str, ...], str] = {}
        self._stated = {name: Column.begin(name, t, (), ".") for name, t in options.types.items()}

    def observe(self, path: str, block: Block, parsed: _Parsed) -> None:
        for column in parsed.table.schema:
            known = self._types.get(column.name, pa.null())
            wider = wider_type(known, without_timestamps(column.type))
            if wider is None:
                raise self._conflict(block, column.name, known).located(path, block)
            self._types[column.name] = wider
        if sum(1 for type in self._types.values() for _ in leaves(type)) > MAX_KEYS:
            raise DataprepError(
                f"{path} has over {MAX_KEYS} different keys by line {block.line}, and each would "
                "be a column. Choose some with `columns`, or keep an object whose keys are data "
                "as JSON text with the reader option types=KEY:string."
            )
        for place, offset in parsed.wide.items():
            self._wide.setdefault(place, f"{path}, line {block.line_at(offset)}")

        def locate(row: int, text: str) -> str:
            return f"{path}, line {block.line_at(list(filled_lines(block.data))[row][0])}"

        for name, stated in self._stated.items():
            if stated.readings and name in parsed.table.schema.names:
                stated.observe(parsed.table[name].combine_chunks().cast(pa.string()), locate)

    def _conflict(self, block: Block, name: str, known: pa.DataType) -> BadText:
        for offset, line in filled_lines(block.data):
            alone = json.dumps({name: json.loads(line).get(name)}).encode()
            type = without_timestamps(_parse(alone).schema.field(name).type)
            if wider_type(known, type) is None:
                return _changed_type(offset, name, f"{known} before, and {type} here")
        return _changed_type(0, name, f"{known} before, and something else from here on")

    def conclude(self) -> tuple[pa.Schema, dict[str, Conversion | None]]:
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
        stated = self._options.types
        return pa.schema((k, stated.get(k, type)) for k, type in self._types.items()), conversions


def _changed_type(offset: int, name: str, change: str) -> BadText:
    return BadText(
        offset,
        f"key {name!r} changes its type: {change}. Mend the line, leave the key out with "
        f"`columns`, or keep it as text with the reader option types={name}:string.",
    )


def _line_end(data: bytes, at_least: int) -> int | None:
    return data.find(b"\n", at_least) + 1 or None


def _survey_file(info: StoredFile, options: _Options, keys: _Keys) -> _JsonFile:
    file: _JsonFile = _JsonFile.begin(info, options.encoding)
    with file.open() as stream:
        head = stream.read(len(codecs.BOM_UTF8))
        if head == codecs.BOM_UTF8:
            file.offsets[0], head = len(head), b""
        blocks = cut_blocks(info.path, stream, Block(head, 1), _line_end)
        survey = functools.partial(_survey_block, options)
        for block, parsed in parse_ahead(info.path, blocks, survey):
            keys.observe(info.path, block, parsed)
            file.add_block(len(block.data), parsed.table.num_rows)
            file.skipped["empty rows"] += parsed.empty_lines
            file.is_regular &= parsed.is_regular
    return file


def _survey_block(options: _Options, data: bytes) -> _Parsed:
    check_utf8(data)
    data = end_line(data)
    check_nesting(data)
    lines = data.count(b"\n")
    rows = objects = data.startswith(b"{") + data.count(b"\n{")
    if objects != lines:
        starts = [line.lstrip()[:1] for _, line in filled_lines(data)]
        rows, objects = len(starts), starts.count(b"{")
    table = None
    # Arrow lets objects span or share lines, and takes a bare null for one.
    if not options.types and objects == rows:
        with contextlib.suppress(pa.ArrowException):
            table = _parse(data)
    is_regular = table is not None and table.num_rows == rows
    if table is None or not is_regular:
        table = _parse_rewritten(data, options)
    if options.columns is not None:
        table = table.select([name for name in options.columns if name in table.schema.names])
    return _Parsed(table, is_regular, lines - rows, wide_integers(data, table))


def _parse_rewritten(data: bytes, options: _Options) -> pa.Table:
    lines = rewrite(data, options.columns, options.types, finite=True).split(b"\n")
    # Stated as text, so that Arrow doesn't take any for timestamps.
    stated = pa.schema((name, pa.string()) for name in options.types)

    def attempt(count: int) -> pa.Table | str:
        try:
            return _parse(b"\n".join(lines[:count]), stated)
        except pa.ArrowInvalid as error:
            return str(error).partition(" in row")[0].rstrip(".")

    result = attempt(len(lines))
    if isinstance(result, str):
        row = bisect.bisect(range(len(lines)), False, key=lambda n: isinstance(attempt(n + 1), str))
        offset = list(filled_lines(data))[row][0]
        if change := re.search(r"Column\(/([^/]*).*\) changed (from \w+ to \w+)", result):
            raise _changed_type(offset, change[1], change[2])
        raise BadText(
            offset,
            f"{result}. Mend the line, leave its key out with `columns`, or keep an outsized "
            "number as text with the reader option types=KEY:string.",
        )
    # Arrow puts the stated keys first, whether or not the lines have them.
    return result.select(list({key: None for line in lines if line for key in json.loads(line)}))


def _parse(data: bytes, schema: pa.Schema | None = None, others: str = "infer") -> pa.Table:
    return pyarrow.json.read_json(
        pa.BufferReader(data or b"\n"),
        pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 2),
        pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior=others),
    )
