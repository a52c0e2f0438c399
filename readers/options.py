"""Parses options, which come typed from Python and as text from the command line."""

from __future__ import annotations

import ast
import contextlib
import numbers
import re
from collections.abc import Iterable
from dataclasses import field, fields
from typing import Any, NamedTuple

from readers.errors import DataprepError

_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)
_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
# ElasticDL has separated the pairs with commas and with semicolons.
_SEPARATOR = re.compile(r"[;,](?=\s*\w+\s*=)")
_OPENING = re.compile(r"""[rbuRBU]{0,2}["']|[(\[{]""")


class Declaration(NamedTuple):
    """How one option is typed, checked and recorded. The command's flags are built from these.

    Attributes:
        default: The value when none is given, or `dataclasses.MISSING` for a required option.
        help: The text for `--help`.
        metavar: The value's name in `--help`. A flag has none.
        type: The type of the value on the command line.
        choices: The allowed values, in any letter case.
        least: The smallest allowed value of an integer.
        is_free: True if the option changes how the work is done but not what it writes, so that
            a resumed job may give another value.
        aliases: Other flags for the option, such as ElasticDL's.
        is_repeatable: True if the flag may be given several times.
    """

    default: Any
    help: str
    metavar: str | None = None
    type: type = str
    choices: tuple[str, ...] = ()
    least: int | None = None
    is_free: bool = False
    aliases: tuple[str, ...] = ()
    is_repeatable: bool = False


def option(default: Any, help: str, metavar: str | None = None, **rest: Any) -> Any:
    """Return a dataclass field that declares an option. The arguments are a `Declaration`'s."""
    declared = {Declaration: Declaration(default, help, metavar, **rest)}
    if isinstance(default, dict):
        return field(default_factory=dict, repr=False, metadata=declared)
    return field(default=default, metadata=declared)


def switch(help: str, *, default: bool | None = False, **rest: Any) -> Any:
    """Declare a boolean option. Unless its default is False, it gets a `--no-` flag too."""
    return option(default, help, type=bool, **rest)


def integer(help: str, *, default: int | None = None, least: int = 1, **rest: Any) -> Any:
    """Declare an option whose value is a whole number of at least `least`."""
    return option(default, help, "N", type=int, least=least, **rest)


def declarations(options: type) -> dict[str, Declaration]:
    """Return the options that a dataclass declares, by name."""
    return {one.name: one.metadata[Declaration] for one in fields(options) if one.metadata}


def parse_flag(name: str, value: bool | str) -> bool:
    try:
        return _TRUTH[str(value).strip().lower()]
    except KeyError:
        raise DataprepError(f"The reader option {name} is true or false; got {value!r}.") from None


def parse_list(value: str | Iterable[str]) -> list[str]:
    """Return the items of comma-separated text, or of an iterable."""
    return [item.strip() for item in value.split(",")] if isinstance(value, str) else list(value)


def check_integer(name: str, value: object, *, least: int = 0) -> int:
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
