"""The files and folders that a reader's first argument names."""

from __future__ import annotations

import collections
import itertools
import os
from collections.abc import Sequence

from readers.errors import DataprepError
from readers.io import storage

Locations = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


def source_list(uri: object) -> list[str]:
    """Return a reader's first argument, which is one source or several, as a list."""
    uris = [uri] if isinstance(uri, str | os.PathLike) else uri
    if not isinstance(uris, Sequence) or not uris:
        raise DataprepError(f"A source is a path, a URL, a list of those or a reader; got {uri!r}.")
    return [os.fspath(one) for one in uris]


def expand_sources(uri: Locations) -> list[str]:
    """List the files and folders that `uri` names, and refuse one that lies in another."""
    paths = [path for one in source_list(uri) for path in storage.expand(storage.normalize(one))]
    named = collections.Counter(paths)
    for path in paths:
        above = itertools.accumulate(path.split("/"), "{}/{}".format)
        if sum(named[place] for place in above) > 1:
            raise DataprepError(f"{path} is named twice, which would repeat its records.")
    return paths
