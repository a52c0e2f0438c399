"""Checks a block of JSON Lines, and finds the types of its keys."""

from __future__ import annotations

import bisect
import contextlib
import json
import re
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.json

from readers.tables.text.blocks import (
    BadText,
    check_utf8,
    end_line,
    line_starts,
)
from readers.tables.text.json_values import (
    LONGEST_FOR_ARROW,
    OR_SKIP,
    check_line,
    check_nesting,
    filled_lines,
    outline,
    rewrite,
    wide_integers,
)
from readers.tables.text.linewise import LineBatch

# Arrow gives every line a cell for every key, so lines of few keys out of many are parsed in parts.
_LINES_SURVEYED_AT_ONCE, _WIDE_LINES_SURVEYED_AT_ONCE, WIDE_KEYS = 2048, 128, 256


@dataclass(frozen=True)
class JsonOptions:
    columns: list[str] | None
    types: dict[str, pa.DataType]
    encoding: str
    # Saved states hold a fingerprint of the repr, and must still match where this isn't given.
    array_key: str | None = field(repr=False)


class SurveyedLines(NamedTuple):
    """What the survey found in a run of lines.

    Attributes:
        offset: The offset of the first line in its block.
        stated: The values, as text, of the keys whose type the user stated.
        is_regular: Whether Arrow could parse the lines without `rewrite`.
        wide: For each key with an integer that float64 would round, the offset of one such line.
        others: The types of the keys that `columns` leaves out, where Arrow parsed them.
    """

    offset: int
    rows: int
    schema: pa.Schema
    stated: pa.Table
    is_regular: bool
    empty_lines: int
    wide: dict[tuple[str, ...], int]
    others: dict[str, pa.DataType]


class KnownBatch(NamedTuple):
    """The rows of a batch that fits the types known before it, and their number in each block."""

    table: pa.Table
    rows: list[int]


def type_change_error(offset: int, name: str, change: str) -> BadText:
    return BadText(
        offset,
        f"key {name!r} changes its type: {change}. Mend the line, leave the key out with "
        f"`columns`, or keep it as text with the reader option types={name}:string.",
    )


def survey_block(options: JsonOptions, data: bytes) -> list[SurveyedLines]:
    """Check a block and survey its lines, fewer at a time if they have many keys."""
    check_utf8(data)
    data = end_line(data)
    starts = line_starts(data)
    check_nesting(data, starts)
    # Only a block's last line can be longer than a block.
    if len(data) - (last := int(starts[-2])) > LONGEST_FOR_ARROW:
        data = data[:last] + outline(data[last:], last)
        starts[-1] = len(data)
    parts: list[SurveyedLines] = []
    first, lines = 0, len(starts) - 1
    while first < lines:
        may_be_wide = len(parts[-1].schema) > WIDE_KEYS if parts else lines > 2 * WIDE_KEYS
        step = _WIDE_LINES_SURVEYED_AT_ONCE if may_be_wide else _LINES_SURVEYED_AT_ONCE
        own, first = starts[first : first + step + 1], first + step
        try:
            parts.append(_survey_lines(options, data[own[0] : own[-1]], own))
        except BadText as fault:
            raise BadText(int(own[0]) + fault.offset, fault.problem) from None
    return parts


def parse_as_known(batch: LineBatch, known: pa.Schema) -> KnownBatch | None:
    """Check and parse a whole batch, or return None if `survey_block` must look at its blocks.

    Most lines fit the `known` types of earlier ones, and Arrow is nearly twice as fast when told.
    The nesting needs no check, since Arrow stops at the first value that doesn't fit.
    """
    is_row, is_each_an_object = _find_rows(batch.data, batch.starts)
    if not is_each_an_object or np.diff(batch.edges).max() > LONGEST_FOR_ARROW:
        return None
    try:
        check_utf8(batch.data)
        table = parse_lines(batch.data, known, "error")
    except (BadText, pa.ArrowException):
        return None
    rows = np.add.reduceat(is_row, batch.first_lines()[:-1], dtype=int).tolist()
    return KnownBatch(table, rows) if table.num_rows == sum(rows) and is_valid(table) else None


def _find_rows(data: bytes, starts: np.ndarray) -> tuple[np.ndarray, bool]:
    """Return a mask of the lines that aren't blank, and whether each of them begins an object."""
    is_row = np.frombuffer(data, np.uint8)[starts[:-1]] == ord("{")
    others = np.flatnonzero(~is_row)
    spans = zip(starts[others].tolist(), starts[others + 1].tolist(), strict=True)
    firsts = [data[start:end].lstrip()[:1] for start, end in spans]
    is_row[others] = list(map(bool, firsts))
    return is_row, set(firsts) <= {b"", b"{"}


def _survey_lines(options: JsonOptions, data: bytes, edges: np.ndarray) -> SurveyedLines:
    """Parse a run of lines to find their types. `edges` are their offsets in the block."""
    is_row, is_each_an_object = _find_rows(data, edges - edges[0])
    lines, rows = len(is_row), int(is_row.sum())
    table = None
    # Arrow lets objects span or share lines, and takes a bare null for one.
    if not options.types and is_each_an_object:
        with contextlib.suppress(pa.ArrowException):
            table = parse_lines(data)
    is_regular = table is not None and table.num_rows == rows
    if table is None or not is_regular:
        table = _parse_rewritten(data, options)
    others = {}
    if options.columns is not None:
        others = {one.name: one.type for one in table.schema if one.name not in options.columns}
        table = table.select([name for name in options.columns if name in table.schema.names])
    stated = table.select([name for name in options.types if name in table.schema.names])
    wide = wide_integers(data, table)
    return SurveyedLines(
        int(edges[0]),
        table.num_rows,
        table.schema,
        stated,
        is_regular,
        lines - rows,
        wide,
        others,
    )


def _parse_rewritten(data: bytes, options: JsonOptions) -> pa.Table:
    """Parse lines that Arrow can't take as they are, or raise `BadText` at the first bad one."""
    lines = rewrite(data, options.columns, options.types, finite=True).split(b"\n")
    # Stated as text, so that Arrow doesn't take any for timestamps.
    stated = pa.schema((name, pa.string()) for name in options.types)

    def attempt(count: int) -> pa.Table | str:
        try:
            return parse_lines(b"\n".join(lines[:count]), stated)
        except pa.ArrowInvalid as error:
            return str(error).partition(" in row")[0].rstrip(".")

    result = attempt(len(lines))
    if isinstance(result, str):
        row = bisect.bisect(range(len(lines)), False, key=lambda n: isinstance(attempt(n + 1), str))
        offset, line = list(filled_lines(data))[row]
        if change := re.search(r"Column\(/([^/]*).*\) changed (from \w+ to \w+)", result):
            raise type_change_error(offset, change[1], change[2])
        try:
            check_line(line)
        except BadText as fault:  # Its words are plainer than Arrow's.
            result = fault.problem.rstrip(".")
        raise BadText(
            offset,
            f"{result}. Mend the line, leave its key out with `columns`, or keep a number "
            f"as text with the reader option types=KEY:string. {OR_SKIP}",
        )
    # Arrow puts the stated keys first, whether or not the lines have them.
    return result.select(list({key: None for line in lines if line for key in json.loads(line)}))


def parse_lines(data: bytes, schema: pa.Schema | None = None, others: str = "infer") -> pa.Table:
    return pyarrow.json.read_json(
        pa.BufferReader(data or b"\n"),
        pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 2),
        pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior=others),
    )


def is_valid(table: pa.Table) -> bool:
    """Validate a table, since older versions of Arrow miscount lists that hold only nulls."""
    try:
        table.validate()
    except pa.ArrowInvalid:
        return False
    return True
