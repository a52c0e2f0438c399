"""The names under which sources and their units are stored."""

from __future__ import annotations

import re

from readers.base import digest
from readers.redaction import bare_url, is_connection_string, shown_source

_SECRET_SETTING = re.compile(r"(?i)(pass(word|wd)?|pwd|secret|token|key)=[^\s;&]+")


def public_name(name: str) -> str:
    """Return a source's or shard's name without its login, and with no query but partitions."""
    if name.startswith("/"):
        return name
    if is_connection_string(name):
        return shown_source(name)
    place, mark, query = bare_url(name).partition("?") if "://" in name else (name, "", "")
    return _SECRET_SETTING.sub(r"\1=...", place) + mark + query


def unit_name(shard: str) -> str:
    """Return a shard's public name, made distinct from those of all other shards."""
    return shard if (name := public_name(shard)) == shard else f"{name}#{digest(shard)[:8]}"
