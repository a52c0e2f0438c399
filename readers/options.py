"""Reader options, which come typed from Python and as text from the command line."""

from __future__ import annotations

from readers.errors import DataprepError

_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def parse_flag(name: str, value: bool | str) -> bool:
    try:
        return _TRUTH[str(value).strip().lower()]
    except KeyError:
        raise DataprepError(f"The reader option {name} is true or false; got {value!r}.") from None
