"""Options, which come typed from Python and as text from the command line."""

from __future__ import annotations

import ast
import numbers
import re
from collections.abc import Iterable
from typing import Any

from readers.errors import DataprepError

_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)
_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def parse_flag(name: str, value: bool | str) -> bool:
    try:
        return _TRUTH[str(value).strip().lower()]
    except KeyError:
        raise DataprepError(f"The reader option {name} is true or false; got {value!r}.") from None


def parse_list(value: str | Iterable[str]) -> list[str]:
    """A list, or the items of comma-separated text."""
    return [item.strip() for item in value.split(",")] if isinstance(value, str) else list(value)


def check_integer(name: str, value: Any, *, least: int = 0) -> int:
    """`value` as a Python int, if it is an integer of at least `least`."""
    if not isinstance(value, numbers.Integral) or int(value) < least:
        raise DataprepError(f"{name} must be a whole number, {least} or more; got {value!r}.")
    return int(value)


def parse_count(name: str, value: int | str, *, least: int = 0) -> int:
    """`check_integer` for a value that may come as text."""
    is_digits = isinstance(value, str) and value.isdecimal()
    return check_integer(name, int(value) if is_digits else value, least=least)


def parse_size(name: str, size: int | str) -> int:
    """Bytes, from a number or from text such as 128MB (powers of 1000) or 64MiB (of 1024)."""
    match = _SIZE.fullmatch(str(size).strip())
    if not match:
        raise DataprepError(f"{name} must be a size such as 128MB or 64MiB; got {size!r}.")
    number, prefix, binary = match.groups()
    power = " kmgt".index((prefix or " ").lower())
    return round(float(number) * (1024 if binary else 1000) ** power)


def parse_params(option: str, text: str) -> dict[str, Any]:
    """`a=1;b=[2, 3];c=relu` as a dict. A value is a Python literal, or else text."""
    params = {}
    # ElasticDL has separated the pairs with commas and with semicolons.
    for pair in re.split(r"[;,](?=\s*\w+\s*=)", text.strip().rstrip(";,")):
        if not pair:
            continue
        name, equals, value = (part.strip() for part in pair.partition("="))
        if not equals or not name.isidentifier() or name in params:
            raise DataprepError(
                f"{option} takes NAME=VALUE pairs, each name once, such as "
                f'"units=64;activation=relu"; got {pair!r}.'
            )
        try:
            params[name] = ast.literal_eval(value)
        except (ValueError, SyntaxError):
            params[name] = {"true": True, "false": False}.get(value, value)
    return params
