"""The files and folders that a reader's first argument names."""

from __future__ import annotations

import collections
import itertools
import math
import os
import re
from collections.abc import Sequence

from braceexpand import braceexpand

from readers.errors import DataprepError
from readers.io import storage

MAX_BRACE_NAMES = 1_000_000

Locations = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


def source_list(uri: object) -> list[str]:
    """Return a reader's first argument, which is one source or several, as a list."""
    uris = [uri] if isinstance(uri, str | os.PathLike) else uri
    if not isinstance(uris, Sequence) or not uris:
        raise DataprepError(f"A source is a path, a URL, a list of those or a reader; got {uri!r}.")
    return [os.fspath(one) for one in uris]


def expand_braces(sources: list[str]) -> list[str]:
    """Expand `a-{00..09}.tar` and `{a,b}.csv` as a shell does. A path that exists stays as is."""
    expanded: list[str] = []
    for source in sources:
        if "{" not in source or os.path.exists(source):
            expanded.append(source)
            continue
        # The library builds each range whole, so the size is checked before it is called.
        ranges = (abs(int(a) - int(b)) + 1 for a, b in re.findall(r"(-?\d+)\.\.(-?\d+)", source))
        lists = (items.count(",") + 1 for items in re.findall(r"\{[^{]*", source))
        letters = 52 ** len(re.findall(r"\{[A-Za-z]\.\.", source))
        if math.prod(ranges) * math.prod(lists) * letters > MAX_BRACE_NAMES:
            raise DataprepError(
                f"Braces may stand for at most {MAX_BRACE_NAMES:,} names. Use a glob instead."
            )
        try:
            expanded += braceexpand(source)
        except ValueError:  # Braces that don't pair up are part of the name.
            expanded.append(source)
    return expanded


def expand_sources(uri: Locations) -> list[str]:
    """List the files and folders that `uri` names, and refuse one that lies in another."""
    sources = expand_braces(source_list(uri))
    paths = [path for one in sources for path in storage.expand(storage.normalize(one))]
    named = collections.Counter(paths)
    for path in paths:
        above = itertools.accumulate(path.split("/"), "{}/{}".format)
        if sum(named[place] for place in above) > 1:
            raise DataprepError(f"{path} is named twice, which would repeat its records.")
    return paths
