"""The names under which sources and their units are stored."""

from __future__ import annotations

import re

from readers.base import digest
from readers.redaction import bare_url, is_connection_string, shown_source

# Any setting's value may be a secret, unless it is a number, a date or a boolean.
_TEXT_VALUE = r"""=(?!(?:[-+.\d]+|[Tt]rue|[Ff]alse)(?:[\s;&,/]|$))(?:'[^']*'|"[^"]*"|[^\s;&]+)"""
_SETTING = re.compile(_TEXT_VALUE)
# In a URL, a folder such as /country=US/ is a part of the place.
_SETTING_IN_URL = re.compile(rf"(?P<folder>/[\w.-]+=[^/\s;&]*(?=/))|{_TEXT_VALUE}")
# Ledgers of release 0.1 lack even the numbers and folders of these names, and must still match.
_NEVER_STORED = re.compile(r"(?i)(pass(word|wd)?|pwd|secret|token|key)=[^\s;&]+")


def public_name(name: str) -> str:
    """Return a source's or shard's name without its login, its query and its settings' text."""
    if name.startswith("/"):
        return name
    if is_connection_string(name):
        return shown_source(name)
    place, mark, query = bare_url(name).partition("?") if "://" in name else (name, "", "")
    place = _NEVER_STORED.sub(r"\1=...", place)
    if "://" not in name:
        return _SETTING.sub("=...", place)
    return _SETTING_IN_URL.sub(lambda found: found["folder"] or "=...", place) + mark + query


def unit_name(shard: str) -> str:
    """Return a shard's public name, made distinct from those of all other shards."""
    return shard if (name := public_name(shard)) == shard else f"{name}#{digest(shard)[:8]}"
