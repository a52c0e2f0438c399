"""Chooses each text column's type from all of its values, so that none can surprise a task."""

from __future__ import annotations

import bisect
import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc

from readers.errors import DataprepError
from readers.tables.text.cells import (
    FLOAT,
    LOOKS_TYPED,
    Reading,
    fitting,
    readings_for,
    spelled_null,
)

log = logging.getLogger("dataprep")

NULL_SPELLINGS = ("NA", "N/A", "n/a", "#N/A", "<NA>", "NULL", "null", "None", "\\N")

# Gives "FILE, line N" for a row of the values being looked at, and the text in it.
Locate = Callable[[int, str], str]


@dataclass(frozen=True)
class CellParser:
    """How a column's text becomes values. `nulls` is empty if no cell needs tidying first."""

    reading: Reading
    nulls: tuple[str, ...] = ()

    def apply(self, texts: pa.Array) -> pa.Array:
        if self.nulls:
            texts = pc.ascii_trim_whitespace(texts)
            texts = pc.if_else(spelled_null(texts, self.nulls), pa.nulls(1, pa.string())[0], texts)
        return self.reading.parse(texts)


@dataclass
class ColumnSurvey:
    """The readings that fit all of a column's values so far. With none left, it is text."""

    name: str
    readings: list[Reading]
    spellings: Sequence[str]
    stated: pa.DataType | None
    has_own_format: bool
    nulls_seen: set[str] = field(default_factory=set)
    values_seen: int = 0
    is_blank: bool = True
    is_tidy: bool = True
    example: str = ""
    misfit: str = ""

    @classmethod
    def begin(
        cls,
        name: str,
        stated: pa.DataType | None,
        spellings: Sequence[str] = NULL_SPELLINGS,
        decimal: str | None = None,
        date_format: str | None = None,
    ) -> ColumnSurvey:
        readings = [] if stated == pa.string() else readings_for(stated, decimal, date_format)
        return cls(
            name, readings, ("", *spellings), stated, bool(date_format), is_blank=stated is None
        )

    @property
    def is_typed(self) -> bool:
        return bool(self.readings and (self.values_seen or self.stated))

    def observe(self, texts: pa.Array, locate: Locate) -> None:
        """Drop the readings that some of these values don't fit."""
        trimmed = pc.ascii_trim_whitespace(texts)
        is_null = spelled_null(trimmed, self.spellings)
        is_value = pc.and_not(trimmed.is_valid(), is_null)
        self.nulls_seen.update(trimmed.filter(is_null).unique().to_pylist())
        self.is_tidy &= not self.nulls_seen and trimmed.equals(texts)
        values = trimmed.filter(is_value)
        self.is_blank &= not len(values) and self.nulls_seen <= {""}
        stated = self.stated is not None
        left = fitting(self.readings, values, stated=stated)
        if not left and (stated or self._is_mostly_typed(values)):
            index = bisect.bisect(
                range(len(values)),
                False,
                key=lambda last: not fitting(self.readings, values[: last + 1], stated=stated),
            )
            self.misfit = _cite(trimmed, pc.indices_nonzero(is_value)[index].as_py(), locate)
        elif left and len(values) and not self.example:
            self.example = _doubtful(left[0], trimmed, is_value, locate)
        self.readings = left
        self.values_seen += len(values)

    def agrees_with(self, later: ColumnSurvey) -> bool:
        """Whether `merge` gives what observing the later values would have."""
        is_text_already = not self.readings
        return is_text_already or not self.values_seen or bool(self._shared_readings(later))

    def _shared_readings(self, later: ColumnSurvey) -> list[Reading]:
        return [reading for reading in self.readings if reading in later.readings]

    def merge(self, later: ColumnSurvey) -> None:
        """Take in what was observed of later values."""
        if self.readings:
            self.readings = self._shared_readings(later)
            self.nulls_seen |= later.nulls_seen
            self.values_seen += later.values_seen
            self.is_blank &= later.is_blank
            self.is_tidy &= later.is_tidy
            self.example = self.example or later.example
            self.misfit = later.misfit

    def _is_mostly_typed(self, values: pa.Array) -> bool:
        typed = pc.match_substring_regex(values[:1000], LOOKS_TYPED)
        return self.values_seen > 0 or 2 * typed.true_count >= len(typed)

    def conversion(self, decimal: str | None, semicolons: bool) -> CellParser | None:
        """The one right reading, or None for text. `decimal` is the table's mark, if known."""
        if self.misfit and self.stated is not None:
            raise DataprepError(
                f"Column {self.name!r} was given the type {self.stated}, but {self.misfit}. "
                "Mend the value, or change the reader option `types`, `null_values`, `decimal` "
                "or `date_format`."
            )
        if self.misfit:
            log.warning(
                "Column %r is read as text, because %s. If that is wrong, mend the value, or pass "
                "the reader option `types` or `null_values`.",
                *(self.name, self.misfit),
            )
        if not self.is_typed:
            return None
        best = self.readings[0]
        if best.is_number and self.example:
            best = self._number_reading(decimal, semicolons)
        elif self.example and best.date_format and not self.has_own_format:
            self._check_date_reading()
        return CellParser(best, () if self.is_tidy else tuple(self.spellings))

    def _number_reading(self, decimal: str | None, semicolons: bool) -> Reading:
        best = {reading.decimal: reading for reading in reversed(self.readings)}
        if semicolons and len(best) == 1:
            return self.readings[0]
        if decimal in best:
            return best[decimal]
        # Where commas aren't the rule, "1,2" and "100,200" may as well be lists.
        plain = best.get(".")
        if plain and not semicolons and (not plain.grouped or plain.type == FLOAT.type):
            return plain
        raise DataprepError(
            f"Column {self.name!r} is ambiguous: {self.example}, where the mark could be a "
            "decimal point, a decimal comma, a thousands separator or text. Pass the reader "
            f"option decimal=. or decimal=, or types={self.name}:string."
        )

    def _check_date_reading(self) -> None:
        best = self.readings[0]
        formats = [r.date_format for r in self.readings if r.date_format and r.type == best.type]
        # "May" is its own short name, so formats that differ only in that agree.
        distinct = list(dict.fromkeys(format.replace("%B", "%b") for format in formats))
        if len(distinct) > 1 or "%y" in distinct[0]:
            doubt = "the order of day and month" if len(distinct) > 1 else "the century"
            choices = " or ".join(f"date_format={format}" for format in distinct)
            raise DataprepError(
                f"Column {self.name!r} is ambiguous: {self.example}, a date that leaves {doubt} "
                f"open. Pass the reader option {choices} or types={self.name}:string."
            )


def _doubtful(best: Reading, texts: pa.Array, is_value: pa.Array, locate: Locate) -> str:
    """The first value that another reading could take differently; nothing if there is none."""
    if best.is_number and (best.grouped or not pa.types.is_integer(best.type)):
        is_value = pc.and_(is_value, pc.match_substring_regex(texts, "[.,]"))
    elif not best.date_format:
        return ""
    rows = pc.indices_nonzero(is_value)
    return _cite(texts, rows[0].as_py(), locate) if len(rows) else ""


def _cite(texts: pa.Array, row: int, locate: Locate) -> str:
    text = texts[row].as_py()
    return f"{locate(row, text)} holds {text[:60]!r}"


def merge_columns(columns: dict[str, ColumnSurvey], later: dict[str, ColumnSurvey]) -> bool:
    """Merge all the later columns in, or none if some don't agree."""
    if not all(columns[name].agrees_with(later[name]) for name in columns.keys() & later.keys()):
        return False
    for name, column in later.items():
        if columns.setdefault(name, column) is not column:
            columns[name].merge(column)
    return True


def shown_decimal(columns: Collection[ColumnSurvey]) -> str | None:
    """The decimal mark, if some columns can be read with one and none only with the other."""
    marks = [{r.decimal for r in column.readings if r.is_number} for column in columns]
    shown = {mark for options in marks if len(options) == 1 for mark in options}
    return shown.pop() if len(shown) == 1 else None
