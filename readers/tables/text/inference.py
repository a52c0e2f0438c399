"""Chooses the type of each text column from all of its values, so that no task meets a misfit."""

from __future__ import annotations

import bisect
import logging
import re
import shlex
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc

from readers.errors import DataprepError
from readers.tables.text.cells import (
    FLOAT,
    LOOKS_TYPED,
    Reading,
    fitting_readings,
    readings_for,
    spelled_null,
)

log = logging.getLogger("dataprep")

NULL_SPELLINGS = ("NA", "N/A", "n/a", "#N/A", "<NA>", "NULL", "null", "None", "\\N")
# Marks such as `?` and `-`, and a spreadsheet's errors, which often stand for a missing number.
_PLACEHOLDER = re.compile(r"\W{1,3}|#[A-Z/0]+[!?]")

# Gives "FILE, line N" for a row of the values being looked at, and the text in it.
Locate = Callable[[int, str], str]


@dataclass(frozen=True)
class CellParser:
    """Parses the cells of one column with the reading that the survey chose.

    If `nulls` is not empty, cells are trimmed first, and those spelled like one of them become
    null.
    """

    reading: Reading
    nulls: tuple[str, ...] = ()

    def apply(self, texts: pa.Array) -> pa.Array:
        if self.nulls:
            texts = pc.ascii_trim_whitespace(texts)
            texts = pc.if_else(spelled_null(texts, self.nulls), pa.nulls(1, pa.string())[0], texts)
        return self.reading.parse(texts)


@dataclass
class ColumnSurvey:
    """What the survey has learned about one column from its values so far.

    Attributes:
        readings: The readings that fit every value, best first. With none left, it is text.
        spellings: The texts that mean null.
        stated: The type that the user gave, if any.
        has_own_format: Whether the user gave a date format.
        nulls_seen: The spellings of null that have occurred.
        is_blank: Whether every cell has been empty.
        is_tidy: Whether no cell has needed trimming, or spelled out a null.
        example: The place and text of the first value that two readings could parse differently.
        misfit: The place and text of the value that ruled out the last reading.
        placeholder: That value, if it may stand for null.
    """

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
    placeholder: str = ""

    @classmethod
    def begin(
        cls,
        name: str,
        stated: pa.DataType | None,
        spellings: Sequence[str] = NULL_SPELLINGS,
        decimal: str | None = None,
        date_format: str | None = None,
    ) -> ColumnSurvey:
        """Start the survey of a column, with every reading that the options allow."""
        readings = [] if stated == pa.string() else readings_for(stated, decimal, date_format)
        return cls(
            name, readings, ("", *spellings), stated, bool(date_format), is_blank=stated is None
        )

    @property
    def is_typed(self) -> bool:
        """Whether the column will be parsed, and not kept as text."""
        return bool(self.readings and (self.values_seen or self.stated))

    def observe(self, texts: pa.Array, locate: Locate) -> None:
        """Take in more values, and drop the readings that don't fit all of them."""
        trimmed = pc.ascii_trim_whitespace(texts)
        is_null = spelled_null(trimmed, self.spellings)
        is_value = pc.and_not(trimmed.is_valid(), is_null)
        self.nulls_seen.update(trimmed.filter(is_null).unique().to_pylist())
        self.is_tidy &= not self.nulls_seen and trimmed.equals(texts)
        values = trimmed.filter(is_value)
        self.is_blank &= not len(values) and self.nulls_seen <= {""}
        stated = self.stated is not None
        left = fitting_readings(self.readings, values, stated=stated)
        if not left and (stated or self._is_mostly_typed(values)):
            index = bisect.bisect(
                range(len(values)),
                False,
                key=lambda last: (
                    not fitting_readings(self.readings, values[: last + 1], stated=stated)
                ),
            )
            self.misfit = _cite(trimmed, pc.indices_nonzero(is_value)[index].as_py(), locate)
            text = values[index].as_py()
            self.placeholder = text if _PLACEHOLDER.fullmatch(text) else ""
        elif left and len(values) and not self.example:
            self.example = _cite_ambiguous_value(left[0], trimmed, is_value, locate)
        self.readings = left
        self.values_seen += len(values)

    def agrees_with(self, later: ColumnSurvey) -> bool:
        """Return True if merging `later` gives the same result as observing its values would."""
        is_text_already = not self.readings
        return is_text_already or not self.values_seen or bool(self._shared_readings(later))

    def _shared_readings(self, later: ColumnSurvey) -> list[Reading]:
        return [reading for reading in self.readings if reading in later.readings]

    def merge(self, later: ColumnSurvey) -> None:
        """Add the results of a separate survey of this column's later values."""
        if self.readings:
            self.readings = self._shared_readings(later)
            self.nulls_seen |= later.nulls_seen
            self.values_seen += later.values_seen
            self.is_blank &= later.is_blank
            self.is_tidy &= later.is_tidy
            self.example = self.example or later.example
            self.misfit, self.placeholder = later.misfit, later.placeholder

    def _is_mostly_typed(self, values: pa.Array) -> bool:
        typed = pc.match_substring_regex(values[:1000], LOOKS_TYPED)
        return self.values_seen > 0 or 2 * typed.true_count >= len(typed)

    def conversion(self, decimal: str | None, semicolons: bool) -> CellParser | None:
        """Return the column's parser, or None if it is text. Refuse an ambiguous column.

        `decimal` is the table's decimal mark, if known. `semicolons` says that it is delimited by
        semicolons, as tables with decimal commas usually are.
        """
        if self.misfit and self.stated is not None:
            raise DataprepError(
                f"Column {self.name!r} was given the type {self.stated}, but {self.misfit}. "
                "Mend the value, or change the reader option `types`, `null_values`, `decimal` "
                "or `date_format`."
            )
        if self.placeholder:
            raise DataprepError(
                f"Column {self.name!r} has numbers or dates, but {self.misfit}. Pass the reader "
                f"option null_values={shlex.quote(self.placeholder)} if that means a missing "
                f"value, or types={self.name}:string to keep the column as text."
            )
        if not self.is_typed:
            return None
        best = self.readings[0]
        if best.is_number and self.example:
            best = self._number_reading(decimal, semicolons)
        elif self.example and best.date_format and not self.has_own_format:
            self._check_date_reading()
        return CellParser(best, () if self.is_tidy else tuple(self.spellings))

    def warn_of_misfit(self) -> None:
        """Say why a column that is mostly numbers or dates is read as text."""
        if self.misfit:
            log.warning(
                "Column %r is read as text, because %s. If that is wrong, mend the value, or pass "
                "the reader option `types` or `null_values`.",
                *(self.name, self.misfit),
            )

    def _number_reading(self, decimal: str | None, semicolons: bool) -> Reading:
        """Choose between a decimal point and a decimal comma, or refuse the column as ambiguous."""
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
        """Refuse dates that leave the order of day and month, or the century, open."""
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


def _cite_ambiguous_value(
    best: Reading, texts: pa.Array, is_value: pa.Array, locate: Locate
) -> str:
    """Cite the first value that another reading could parse differently, or return ""."""
    if best.is_number and (best.grouped or not pa.types.is_integer(best.type)):
        is_value = pc.and_(is_value, pc.match_substring_regex(texts, "[.,]"))
    elif not best.date_format:
        return ""
    rows = pc.indices_nonzero(is_value)
    return _cite(texts, rows[0].as_py(), locate) if len(rows) else ""


def _cite(texts: pa.Array, row: int, locate: Locate) -> str:
    """Return the file, line and text of one value, for a message."""
    text = texts[row].as_py()
    return f"{locate(row, text)} holds {text[:60]!r}"


def merge_columns(columns: dict[str, ColumnSurvey], later: dict[str, ColumnSurvey]) -> bool:
    """Merge a later survey into `columns`. If they disagree, change nothing and return False."""
    if not all(columns[name].agrees_with(later[name]) for name in columns.keys() & later.keys()):
        return False
    for name, column in later.items():
        if columns.setdefault(name, column) is not column:
            columns[name].merge(column)
    return True


def shown_decimal(columns: Collection[ColumnSurvey]) -> str | None:
    """Return the decimal mark that some column requires, or None if none does or they differ."""
    marks = [{r.decimal for r in column.readings if r.is_number} for column in columns]
    shown = {mark for options in marks if len(options) == 1 for mark in options}
    return shown.pop() if len(shown) == 1 else None
