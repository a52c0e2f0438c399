"""Reader options, which come typed from Python and as text from the command line."""

from __future__ import annotations

from collections.abc import Iterable

from readers.errors import DataprepError

_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def parse_flag(name: str, value: bool | str) -> bool:
    try:
        return _TRUTH[str(value).strip().lower()]
    except KeyError:
        raise DataprepError(f"The reader option {name} is true or false; got {value!r}.") from None


def parse_list(value: str | Iterable[str]) -> list[str]:
    """A list, or the items of comma-separated text."""
    return [item.strip() for item in value.split(",")] if isinstance(value, str) else list(value)


def parse_count(option: str, value: int | str, *, least: int = 0) -> int:
    if not str(value).isdecimal() or int(value) < least:
        raise DataprepError(f"{option} must be a whole number, {least} or more, got {value!r}.")
    return int(value)
