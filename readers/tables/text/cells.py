"""Parses columns of text as numbers, dates or booleans, and tests which parsings fit a column."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from readers.arrow.buffers import binary_array, bytes_of
from readers.errors import DataprepError

LOOKS_DATED = (
    r"^(\d{1,4}[-/.]\d{1,2}[-/.]\d{2,4}|\d{4}[-/.]\d\d?[-/.]\d|\d\d?[- ][A-Za-z]{3,9}[- ]\d{2,4}"
    r"|[A-Za-z]{3,9} \d\d?, \d{4})([ T]\d\d?:.*)?$"
)
LOOKS_TYPED = (
    r"^[-+(]?[$€£]?\.?\d([\d.,]|[ '\xa0]\d{3}|"
    + "\u202f"
    + r"\d{3})*([eE][-+]?\d+)?( ?[%)$€£])?$|"
    + LOOKS_DATED
)

_DATES = (
    *("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%m-%d-%Y"),
    *("%d.%m.%Y", "%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%b %d, %Y", "%B %d, %Y"),
    *("%d/%m/%y", "%m/%d/%y", "%d.%m.%y", "%d-%b-%y"),
)
_TIMES = (" %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p")
_TYPE_NAMES = {
    "int": pa.int64(),
    "float": pa.float64(),
    "text": pa.string(),
    "date": pa.date32(),
    "timestamp": pa.timestamp("us"),
}


@dataclass(frozen=True)
class Reading:
    """One way to parse a column of text.

    Attributes:
        type: The type of the parsed values.
        decimal: The decimal mark of a number, "." or ",".
        grouped: Whether the other of those two marks may separate thousands.
        date_format: The `strptime` format of a date, or None for ISO 8601.
    """

    type: pa.DataType
    decimal: str = "."
    grouped: bool = False
    date_format: str | None = None

    @property
    def is_number(self) -> bool:
        return is_number(self.type)

    def parse(self, texts: pa.Array) -> pa.Array:
        """Parse the texts. Raise `ValueError` if one of them can't be read in this way."""
        if self.date_format:
            return self._parse_dates(texts, self.date_format)
        if self.grouped:
            texts = self._ungroup(texts)
        if pa.types.is_integer(self.type) and ord("+") in bytes_of(texts)[0]:
            texts = pc.replace_substring_regex(texts, r"^\+(\d)", r"\1")
        values = texts.cast(self.type)
        if pa.types.is_floating(self.type):
            infinite = texts.filter(pc.is_inf(values))
            if _any_match(infinite, r"\d"):
                raise ValueError("a finite number would become infinite")
        return values

    def _ungroup(self, texts: pa.Array) -> pa.Array:
        """Remove the thousands separators, and make the decimal mark a point."""
        point, group = self.decimal, "," if self.decimal == "." else "."
        number = rf"^[-+]?(\d*|[1-9]\d{{0,2}}([{group}]\d{{3}})+)([{point}]\d*)?([eE][-+]?\d+)?$"
        if _any_match(texts.filter(pc.invert(pc.match_substring_regex(texts, number))), r"\d"):
            raise ValueError("not a number")
        return pc.replace_substring(pc.replace_substring(texts, group, ""), point, ".")

    def _parse_dates(self, texts: pa.Array, date_format: str) -> pa.Array:
        # Arrow's strptime is lax: it takes 30 February, and the year 24 for 2024.
        coded = texts.dictionary_encode()
        times = [datetime.strptime(text, date_format) for text in coded.dictionary.to_pylist()]
        zone = "UTC" if "%z" in date_format else None
        return pa.array(times, pa.timestamp("us", zone)).cast(self.type).take(coded.indices)


INTEGER = Reading(pa.int64())
FLOAT = Reading(pa.float64())


def is_number(type: pa.DataType) -> bool:
    return pa.types.is_integer(type) or pa.types.is_floating(type) or pa.types.is_decimal(type)


def readings_for(
    type: pa.DataType | None, decimal: str | None, date_format: str | None
) -> list[Reading]:
    """Return the readings to try for a column, best first. `type` is None unless it was stated."""
    if type is None:
        numbers = [r for t in (pa.int64(), pa.float64()) for r in readings_for(t, decimal, None)]
        stamps = [pa.timestamp(unit, zone) for unit in ("us", "ns") for zone in (None, "UTC")]
        iso = [Reading(t) for t in (pa.bool_(), pa.date32(), *stamps)]
        return [*numbers, *iso, *_dated_readings(date_format)]
    if is_number(type):
        plain = [Reading(type)] if decimal != "," or pa.types.is_integer(type) else []
        return [*plain, *(Reading(type, mark, grouped=True) for mark in decimal or ".,")]
    if pa.types.is_date(type) or pa.types.is_timestamp(type):
        dated = [
            Reading(type, date_format=reading.date_format)
            for reading in _dated_readings(date_format)
            if pa.types.is_date(reading.type)
            or (pa.types.is_timestamp(type) and bool(type.tz) == bool(reading.type.tz))
        ]
        return [*dated, Reading(type)] if date_format else [Reading(type), *dated]
    return [Reading(type)]


def _dated_readings(date_format: str | None) -> list[Reading]:
    if date_format and re.search("%[HIc]", date_format):
        zone = "UTC" if "%z" in date_format else None
        return [Reading(pa.timestamp("us", zone), date_format=date_format)]
    dates = [date_format] if date_format else _DATES
    return [
        *(Reading(pa.date32(), date_format=date) for date in dates),
        *(Reading(pa.timestamp("us"), date_format=d + time) for d in dates for time in _TIMES),
    ]


def fitting_readings(
    readings: Sequence[Reading], texts: pa.Array, *, stated: bool
) -> list[Reading]:
    """Return the readings that can parse all of `texts`, which must have no nulls.

    Unless the user `stated` the type, a reading must also lose nothing, such as the zeros of 007.
    """
    if not len(texts):
        return list(readings)
    # The usual columns are settled by one cast, since whatever is plain is also valid grouped.
    if INTEGER in readings and _fits(INTEGER, texts, stated):
        exact = stated or not _has_wide_integers(texts)
        return [r for r in readings if r.is_number and (exact or r.type == pa.int64())]
    first = texts[0].as_py()
    if not stated and not re.match(LOOKS_DATED, first):
        own_formats = sum(bool(r.date_format) for r in readings) <= 1 + len(_TIMES)
        readings = [r for r in readings if own_formats or not r.date_format]
    plain = FLOAT in readings and _fits(FLOAT, texts, stated)
    return [
        reading
        for reading in readings
        if reading != INTEGER
        and (
            (plain and reading.type == FLOAT.type and reading.decimal == ".")
            or (reading != FLOAT and _fits(reading, texts, stated))
        )
    ]


def _fits(reading: Reading, texts: pa.Array, stated: bool) -> bool:
    try:
        # A cast that fails is slow, so most are made to fail on a few values.
        reading.parse(texts[:8])
        reading.parse(texts)
    except (ValueError, pa.ArrowNotImplementedError):
        return False
    if stated:
        return True
    if reading.type == pa.bool_():
        return not _any_match(texts, r"\d")
    if not reading.is_number:
        return True
    return not _has_codes(texts) and not (reading.type == FLOAT.type and _has_wide_integers(texts))


def _has_codes(texts: pa.Array) -> bool:
    """Return True if a text is a code that parsing would change, such as 007 or +15551234567."""
    data, offsets = bytes_of(texts)
    starts, lengths = offsets[:-1], np.diff(offsets)
    first, second = (data.take(starts + n, mode="clip") for n in (0, 1))
    zero_led = (first == ord("0")) & (lengths > 1) & (second != ord("."))
    signed_zero = (first == ord("-")) & (second == ord("0")) & (lengths > 2)
    signed_zero &= data.take(starts + 2, mode="clip") != ord(".")
    suspects = np.flatnonzero(zero_led | signed_zero | (first == ord("+")))
    return bool(len(suspects)) and _any_match(texts, r"^[-+]?0[\dxX]|^\+\d{7,}$")


def _has_wide_integers(texts: pa.Array) -> bool:
    """Return True if a text is an integer that float64 would round."""
    if np.diff(bytes_of(texts)[1]).max() < 16:
        return False
    long = texts.filter(pc.match_substring_regex(texts, r"^[-+]?(\d{16,}|\d+([.,]\d{3}){5,})$"))
    return any(
        len(digits) > 16 or int(digits) > 2**53
        for digits in (re.sub(r"\D", "", text.as_py()) for text in long)
    )


def _any_match(texts: pa.Array, pattern: str) -> bool:
    return bool(len(texts) and pc.any(pc.match_substring_regex(texts, pattern)).as_py())


def spelled_null(texts: pa.Array, spellings: Sequence[str]) -> pa.Array:
    """Return a mask of the texts that are among the `spellings` of null."""
    encoded = [text.encode() for text in spellings]
    offsets = np.cumsum([0, *map(len, encoded)])
    return pc.is_in(texts, binary_array(b"".join(encoded), offsets).cast(pa.string()))


def parse_types(types: str | Mapping[str, object] | None) -> dict[str, pa.DataType]:
    """Parse the option `types`, which is a mapping or text such as `id:string,age:int32`."""
    if isinstance(types, str):
        items = [item.rpartition(":") for item in re.split(r",(?![^(:]*\)\s*(?:,|$))", types)]
        if not all(name for name, _, _ in items):
            raise DataprepError(f"types must look like id:string,age:int32; got {types!r}.")
        types = {name.strip(): type for name, _, type in items}
    return {name: _parse_type(name, type) for name, type in (types or {}).items()}


def _parse_type(column: str, type: object) -> pa.DataType:
    if isinstance(type, pa.DataType):
        return type
    name = str(getattr(type, "__name__", type)).strip().lower()
    try:
        if digits := re.fullmatch(r"decimal\((\d+), ?(\d+)\)", name):
            return pa.decimal128(int(digits[1]), int(digits[2]))
        return _TYPE_NAMES[name] if name in _TYPE_NAMES else pa.type_for_alias(name)
    except ValueError:
        raise DataprepError(
            f"types: {type!r}, given for column {column!r}, isn't a type. Use string, bool, int, "
            "float, date, timestamp, decimal(P,S), or an Arrow name such as int32."
        ) from None
