"""Parses the `partition` option, and chooses partitions with it, for every kind of table.

The conditions are tested here, on the values that a table lists. So their text reaches no query.
"""

from __future__ import annotations

import contextlib
import datetime
import decimal
import fnmatch
import glob
import operator
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from readers.errors import DataprepError, SourceMissingError, UsageError
from readers.io.storage import natural_key

HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"

# A partition's value for each key: text from a folder's name, typed from a log, or None.
Values = Mapping[str, Any]

_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_NEXT_KEY = r"(?=\s*[^,/=<>!\s]+\s*[=<>!])"
_CONDITION = re.compile(
    r"""\s*(?P<key>[^,/=<>!'"]+?)\s*(?P<test>[<>!=]=|<>|[<>=])\s*"""
    r"""(?:'(?P<single>[^']*)'|"(?P<double>[^"]*)"|(?P<bare>[^,=<>'"\s][^,=<>]*?))"""
    rf"(?:\s*$|(?P<joint>\s*[,/]|\s+and\s|\s+or\s){_NEXT_KEY})",
    re.IGNORECASE,
)
_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]+)?")
_PACKED_TIME = re.compile(r"(19|20)[0-9]{2}((0[1-9]|1[012])([0-9]{2})*)?")
_DAY = re.compile(r"[0-9]{4}(-?)[0-9]{2}\1[0-9]{2}")
_TIME = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}[ T][0-9]{2}:")
_YEAR_LAST = re.compile(r"[0-9]{1,2}[-./][0-9]{1,2}[-./][0-9]{4}")


class Period(str):
    """A year, month, day or hour, such as `2024-03`, which a condition may spell without dashes."""


class Condition(NamedTuple):
    """One test of a partition key, such as `ds>=20240303`. The key is in lower case."""

    key: str
    test: str
    text: str

    def __str__(self) -> str:
        return "".join(self)

    def holds(self, value: Any) -> bool:
        """Return True if a partition's value passes. As in SQL, a null passes no comparison."""
        if self.text == HIVE_NULL and self.test not in _ORDERS:
            return (value is None) == (self.test == "=")
        if value is None:
            return False
        try:
            if self.test in _ORDERS:
                return bool(_ORDERS[self.test](*_comparable(value, self.text)))
            return self._equals(value) == (self.test == "=")
        except (ValueError, ArithmeticError):
            raise DataprepError(
                f"The partition {self.key}={value} can't be compared with {self}. Spell the "
                "condition's value as the table does, with dates year first, or leave this "
                f"partition out by adding {self.key}!={value}."
            ) from None

    def _equals(self, value: Any) -> bool:
        if str(value) == self.text or fnmatch.fnmatchcase(str(value), self.text):
            return True
        if isinstance(value, Period) and not glob.has_magic(self.text):
            return bool(operator.eq(*_comparable(value, self.text)))
        is_same = False
        with contextlib.suppress(ValueError, ArithmeticError):
            is_same = operator.eq(*_comparable(value, self.text))
        if is_same and isinstance(value, str) and self.test == "!=":
            raise ValueError  # month!=3 may or may not mean month=03.
        return is_same and not isinstance(value, str)


class PartitionFilter:
    """The partitions that a user chose: those that meet all conditions of any one alternative."""

    def __init__(self, given: str | Sequence[str] = ()) -> None:
        self.texts = list(map(str, given if isinstance(given, list | tuple) else [given]))
        self.alternatives = [one for text in self.texts for one in _parse(text)]

    def __bool__(self) -> bool:
        return bool(self.alternatives)

    @property
    def keys(self) -> list[str]:
        """The keys that the conditions name."""
        return [one.key for conditions in self.alternatives for one in conditions]

    def rules_out(self, values: Values) -> bool:
        """Return True if these values fail every alternative, whatever the other keys hold."""
        return bool(self) and all(_fails(values, one) for one in self.alternatives)

    def takes_whole(self, values: Values) -> bool:
        """Return True if these values meet an alternative, whatever the other keys hold."""
        return any(_meets(values, conditions) for conditions in self.alternatives)

    def choose(
        self, table: object, partitions: Mapping[str, Values], row_keys: Collection[str] = ()
    ) -> list[str]:
        """Return the names, in order, of the files or partitions whose values are chosen.

        A file may lack one of the `row_keys`, since the caller then tests each of its rows.

        Raises:
            DataprepError: If nothing matches, if a partition that `=` names is missing, or if the
                conditions can't be decided for some name.
        """
        if not self:
            return list(partitions)
        distinct = {tuple(values.items()): name for name, values in partitions.items()}
        keys = [*row_keys, *(key for pairs in distinct for key, _ in pairs)]
        chosen: set[object] = set()
        for conditions in self.alternatives:
            found = [pairs for pairs in distinct if not _fails(dict(pairs), conditions)]
            # One side of a window may be empty, as `month>9` is in September.
            named = [one for one in conditions if one.test == "="]
            if not found and not any(_meets(dict(pairs), named) for pairs in distinct):
                raise _no_partition(table, [conditions], distinct)
            if found:
                check_keys(table, self.keys, keys)
            needed = {one.key for one in conditions}.difference(row_keys)
            for pairs in found:
                if lacking := needed - {key.lower() for key, _ in pairs}:
                    raise DataprepError(
                        f"{distinct[pairs]} is in no partition of {min(lacking)!r}, so it may hold "
                        "rows on both sides of the condition. Rewrite it with the table's present "
                        "partitioning, or read the table without `partition`."
                    )
            chosen.update(found)
        if not chosen:
            raise _no_partition(table, self.alternatives, distinct)
        return [name for name, values in partitions.items() if tuple(values.items()) in chosen]


def check_keys(table: object, wanted: Iterable[str], keys: Iterable[str]) -> None:
    """Refuse a `wanted` key, given in lower case, that is not among a table's partition `keys`."""
    known = {key.lower(): key for key in keys}
    for key in wanted:
        if key not in known:
            listed = ", ".join(known.values())
            hint = f"Its partition keys are: {listed}." if known else "It has none."
            raise DataprepError(f"{table} has no partition key {key!r}. {hint}")


def _no_partition(
    table: object, alternatives: list[list[Condition]], known: Iterable[Iterable[tuple[str, Any]]]
) -> SourceMissingError:
    wanted = " or ".join(",".join(map(str, conditions)) for conditions in alternatives)
    specs = (",".join(f"{k}={HIVE_NULL if v is None else v}" for k, v in one) for one in known)
    last = "; ".join(sorted(specs, key=natural_key)[-5:]) or "none"
    return SourceMissingError(f"{table} has no partition {wanted}. Its last ones are: {last}.")


def _parse(text: str) -> list[list[Condition]]:
    """Parse `ds>=1,ds<5 or ds=9` into alternatives. A slash or `and` may replace a comma."""
    alternatives: list[list[Condition]] = [[]]
    at = 0
    while match := _CONDITION.match(text, at):
        test = {"==": "=", "<>": "!="}.get(match["test"], match["test"])
        value = match["bare"] or match["single"] or match["double"] or ""
        if test in _ORDERS and glob.has_magic(value):
            break
        alternatives[-1].append(Condition(match["key"].lower(), test, value))
        if not match["joint"]:
            return alternatives
        if match["joint"].strip().lower() == "or":
            alternatives.append([])
        at = match.end()
    raise UsageError(
        f"{text!r} is not a partition. Write key=value, a pattern such as ds=2024*, or a range "
        "such as ds>=20240301,ds<20240401. Join alternatives with `or`."
    )


def _fails(values: Values, conditions: list[Condition]) -> bool:
    """Return True if a value breaks one of the conditions. A missing key breaks none."""
    values = {key.lower(): value for key, value in values.items()}
    # Ranges come last, so that != can leave out a value that they would refuse.
    ordered = sorted(conditions, key=lambda one: one.test in _ORDERS)
    return any(one.key in values and not one.holds(values[one.key]) for one in ordered)


def _meets(values: Values, conditions: list[Condition]) -> bool:
    """Return True if there is a value for each of the conditions, and all pass."""
    keys = {key.lower() for key in values}
    return all(one.key in keys for one in conditions) and not _fails(values, conditions)


def _comparable(value: Any, text: str) -> tuple[Any, Any]:
    """Return a partition's value and a condition's text in one type, or raise `ValueError`."""
    if isinstance(value, Period):
        digits = value.replace("-", ""), "".join(n.zfill(2) for n in re.split("[-/ T]", text))
        if len(digits[0]) != len(digits[1]):
            raise ValueError
        return int(digits[0]), int(digits[1])
    if isinstance(value, str) and _TIME.match(value):
        value = datetime.datetime.fromisoformat(value)
    if isinstance(value, datetime.datetime):
        time = datetime.datetime.fromisoformat(text)
        value, time = (one.replace(tzinfo=one.tzinfo or datetime.UTC) for one in (value, time))
        return value, time
    if isinstance(value, bool):
        return value, bool(["false", "true"].index(text.lower()))
    pair = str(value), text
    if all(map(_DAY.fullmatch, pair)):
        return pair[0].replace("-", ""), text.replace("-", "")
    if all(map(_NUMBER.fullmatch, pair)):
        if len(pair[0]) != len(text) and all(map(_PACKED_TIME.fullmatch, pair)):
            raise ValueError  # As numbers, every day such as 20240101 is after the month 202403.
        return decimal.Decimal(pair[0]), decimal.Decimal(text)
    ours, theirs = (natural_key(one)[0] for one in pair)
    has_number = any(one[:1].isdigit() for one in pair)
    if (has_number and ours[::2] != theirs[::2]) or _YEAR_LAST.match(text):
        raise ValueError
    return ours, theirs
