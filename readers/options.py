"""Parses options, which come typed from Python and as text from the command line."""

from __future__ import annotations

import ast
import contextlib
import numbers
import re
from collections.abc import Iterable
from typing import Any

from readers.errors import DataprepError

_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)
_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
# ElasticDL has separated the pairs with commas and with semicolons.
_SEPARATOR = re.compile(r"[;,](?=\s*\w+\s*=)")
_OPENING = re.compile(r"""[rbuRBU]{0,2}["']|[(\[{]""")


def parse_flag(name: str, value: bool | str) -> bool:
    try:
        return _TRUTH[str(value).strip().lower()]
    except KeyError:
        raise DataprepError(f"The reader option {name} is true or false; got {value!r}.") from None


def parse_list(value: str | Iterable[str]) -> list[str]:
    """Return the items of comma-separated text, or of an iterable."""
    return [item.strip() for item in value.split(",")] if isinstance(value, str) else list(value)


def check_integer(name: str, value: Any, *, least: int = 0) -> int:
    """Return `value` as a Python int, and refuse anything but an integer of at least `least`."""
    if not isinstance(value, numbers.Integral) or int(value) < least:
        raise DataprepError(f"{name} must be a whole number, {least} or more; got {value!r}.")
    return int(value)


def parse_count(name: str, value: int | str, *, least: int = 0) -> int:
    """Check an integer as `check_integer` does, but accept it as text too."""
    is_digits = isinstance(value, str) and value.isdecimal()
    return check_integer(name, int(value) if is_digits else value, least=least)


def parse_size(name: str, size: int | str) -> int:
    """Return the bytes in a number, or in text such as 128MB (powers of 1000) or 64MiB (1024)."""
    match = _SIZE.fullmatch(str(size).strip())
    if not match:
        raise DataprepError(f"{name} must be a size such as 128MB or 64MiB; got {size!r}.")
    number, prefix, binary = match.groups()
    power = " kmgt".index((prefix or " ").lower())
    return round(float(number) * (1024 if binary else 1000) ** power)


def parse_params(option: str, text: str) -> dict[str, Any]:
    """Parse `a=1;b=[2, 3];c="x, y=z"` into a dict. A value is a Python literal, or else text.

    A separator inside a literal's quotes or brackets belongs to the literal.
    """
    params: dict[str, Any] = {}
    rest = text.strip().strip(";,")
    while rest:
        name, equals, rest = (part.strip() for part in rest.partition("="))
        if not equals or not name.isidentifier() or name in params:
            raise DataprepError(  # The text is left out, since it may hold a password.
                f'{option} takes NAME=VALUE pairs, each name once, such as "units=64;act=relu". '
                f"Pair {len(params) + 1} is not one, or repeats a name."
            )
        params[name], rest = _first_value(rest)
    return params


def _first_value(text: str) -> tuple[Any, str]:
    """Split `text` into its first value and the pairs that follow."""
    ends = [*(match.start() for match in _SEPARATOR.finditer(text)), len(text)]
    for end in ends if _OPENING.match(text) else ends[:1]:
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return ast.literal_eval(text[:end]), text[end + 1 :]
    value = text[: ends[0]].strip()
    return {"true": True, "false": False}.get(value, value), text[ends[0] + 1 :]
