"""Keeps secrets out of what is stored or shown.

No name tells whether a value is a secret. So names, numbers and booleans are shown, and any other
value is kept only as a digest, which reads `salted:SALT:HASH`. The hash is a slow one, since the
value may be a short password.
"""

from __future__ import annotations

import functools
import hashlib
import os
import re
from collections.abc import Mapping
from typing import Any

HIDDEN = "(hidden)"
MAX_ERROR_CHARACTERS = 2000

_MOST_NUMBERS_SHOWN = 100
_SALTED = re.compile(r"salted:([0-9a-f]+):[0-9a-f]+")
# A traceback's frame, and the lines of source text that are indented below it.
_FRAME = re.compile(r'^(( +)File ".*", line \d+.*)(?:\n\2 .*)*', re.MULTILINE)
# A password may hold any character, but `host:80/a@b` is no login.
_LOGIN = re.compile(r"(?<=://)(?:[^/?@:\s]*:(?!\d+/)\S*|[^/?\s]*)@")
_SETTING = re.compile(r"""(?<==)(?:'[^']*'|"[^"]*"|\{[^}]*\}|[^\s;&]+)|^\S*:\S*(?=@)""")
# Such as user:password@host, or host=db pw=x. A partition's name, such as ds=1/hr=2, is not one.
_CONNECTION_STRING = re.compile(r"[^/\s:]+:(?!//)\S*@|[\w ]+=[^/]*?[\s;]\w+=")


def new_salt() -> str:
    return os.urandom(8).hex()


def find_salt(text: str) -> str | None:
    """Return the salt of the first digest in `text`, or None if it holds none."""
    return match[1] if (match := _SALTED.search(text)) else None


@functools.lru_cache(maxsize=1024)
def salted_digest(text: str, salt: str) -> str:
    data = text.encode("utf-8", "surrogatepass")
    return f"salted:{salt}:{hashlib.pbkdf2_hmac('sha256', data, salt.encode(), 10_000, 12).hex()}"


def is_public(value: object) -> bool:
    """Return True for None, a boolean, a number, or a short list of those."""
    if isinstance(value, list | tuple):
        return len(value) <= _MOST_NUMBERS_SHOWN and all(map(is_public, value))
    return value is None or type(value) in (bool, int, float)


def conceal(values: Mapping[str, Any], salt: str) -> dict[str, Any]:
    """Return `values` as JSON values, with a salted digest in place of each that is not public."""
    return {
        name: _canonical(value)
        if is_public(value)
        else salted_digest(repr(_canonical(value)), salt)
        for name, value in values.items()
    }


def are_same(concealed: Mapping[str, Any], values: Mapping[str, Any]) -> bool:
    """Return True if `concealed` is what `conceal` made of `values`, with whichever salt.

    A value that is recorded only as `HIDDEN` equals any value.
    """
    now = conceal(values, find_salt(str(concealed)) or "0")
    return now.keys() == concealed.keys() and all(
        repr(value) in (repr(now[name]), repr(HIDDEN)) for name, value in concealed.items()
    )


def describe_values(concealed: Mapping[str, Any]) -> str:
    """Write values as `a=1; b=(hidden)`, for people."""
    return "; ".join(
        f"{name}={HIDDEN if find_salt(str(value)) else value}" for name, value in concealed.items()
    )


def _canonical(value: Any) -> Any:
    """Return a form of `value` that is equal in every process. An object counts by its type."""
    if isinstance(value, Mapping):
        return {key: _canonical(value[key]) for key in sorted(value, key=repr)}
    if isinstance(value, set | frozenset):
        return sorted(map(_canonical, value), key=repr)
    if isinstance(value, list | tuple):
        return [_canonical(item) for item in value]
    if isinstance(value, str | bytes | os.PathLike):
        return os.fspath(value)
    return value if is_public(value) else f"(a {type(value).__name__})"


def bare_url(url: str) -> str:
    """Cut the login from a URL, and all of its query but the partitions."""
    place, _, query = _LOGIN.sub("", url, count=1).partition("?")
    kept = "&".join(one for one in query.split("&") if one.startswith("partition="))
    return f"{place}?{kept}" if kept else place


def without_logins(text: str) -> str:
    """Apply `bare_url` to each URL in `text`."""
    return re.sub(r"""://[^\s'"]+""", lambda url: bare_url(url[0]), text)


def shown_source(name: str) -> str:
    """Return a source's name without a URL's login and query, or a connection string's values."""
    if name.startswith("/"):
        return name
    if "://" not in name:
        return _SETTING.sub("...", name)
    place, semicolon, settings = bare_url(name).partition(";")
    return place + semicolon + _SETTING.sub("...", settings)


def is_connection_string(name: str) -> bool:
    """Return True if `name` is a database's address in another form than a URL."""
    return bool(_CONNECTION_STRING.match(name))


def without_source_text(error: str) -> str:
    """Keep the file, the line number and the message of a traceback, and drop the code."""
    return _FRAME.sub(r"\1", error)


def stored_rejection(name: str, error: str) -> dict[str, str]:
    """Return the entry for rejected.jsonl: no logins, no source text, and a long error's end."""
    if len(error) >= MAX_ERROR_CHARACTERS:
        # Source text may be left at the start, without the frame that marks it as such.
        error = re.sub(r"\A.*\n(?: {4}.*\n)*", "", error[-MAX_ERROR_CHARACTERS:])
    if re.search(r" (row|record) \d+$", name) and is_connection_string(name):
        name, error = shown_source(name), error.replace(name, shown_source(name))
    return {"name": without_logins(name), "error": without_logins(without_source_text(error))}
