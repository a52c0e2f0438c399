"""How particular URLs are reached: the options for their store's client, and their cache."""

from __future__ import annotations

import gc
import os
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, BinaryIO, Protocol

from readers.errors import DataprepError
from readers.io import urls

# The options of fsspec's clients that say which server a bucket's name is looked up on.
_SERVER_OPTIONS = ("endpoint", "endpoint_url", "account_name")

_live: list[weakref.ref[Access]] = []


class FileCache(Protocol):
    """What `storage` needs of a `cache.Cache`, which itself reads through `storage`."""

    def open(self, path: str, *, buffered: bool) -> BinaryIO | None:
        """Open a remote file through the cache, or return None if it must not be cached."""


class Access:
    """Settings for the buckets of `locations`. They hold for as long as this object lives.

    A copy that is unpickled sets them in its own process, so whatever carries an `Access` takes
    them along to its workers. Of several for one bucket, that with the nearest URL counts.
    Empty `storage_options` ask for the default server, and None leaves the choice to the others.
    """

    def __init__(
        self,
        locations: Iterable[str | os.PathLike[str]],
        storage_options: Mapping[str, Any] | None = None,
        cache: FileCache | None = None,
    ) -> None:
        if not isinstance(storage_options, Mapping | None):
            raise DataprepError("storage_options must be a dict of options for the store's client.")
        self.urls = list(filter(urls.is_remote, map(urls.normalize, locations)))
        self.storage_options, self.cache = dict(storage_options or {}), cache
        self._server = None if storage_options is None else _server(storage_options)
        self._queries = {url: urls.queries[url] for url in self.urls if url in urls.queries}
        if self._rival():
            gc.collect()  # Its owner may be unreachable already.
            if url := self._rival():
                raise DataprepError(
                    f"{url} is already open in this process on another server. Give both readers "
                    "the same storage_options, or close the other one first."
                )
        self._register()

    def _rival(self) -> str | None:
        """Find a URL or a bucket of ours that another live `Access` sends to another server."""
        for other in live():
            if self._server and other._server and self._server != other._server:
                # A reader with no options of its own would get those of its bucket.
                place = str if self.storage_options and other.storage_options else urls.root_of
                for url in set(map(place, self.urls)) & set(map(place, other.urls)):
                    return url
        return None

    def _register(self) -> None:
        urls.queries.update(self._queries)
        if self.urls:
            _live[:] = [*map(weakref.ref, live()), weakref.ref(self)]

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._register()

    def __repr__(self) -> str:
        return f"Access({self.urls})"  # The options may be credentials.


def _server(options: Mapping[str, Any]) -> list[str | None]:
    merged = {"endpoint_url": os.environ.get("AWS_ENDPOINT_URL"), **options}
    merged |= options.get("client_kwargs", {})
    return [merged.get(name) for name in _SERVER_OPTIONS]


def live() -> list[Access]:
    """List all the settings of this process. A job that holds the list passes them to workers."""
    return [access for reference in list(_live) if (access := reference()) is not None]


def setting(url: str, name: str) -> Any:
    """Return the setting `name` ("storage_options" or "cache") that applies to a URL, or None."""
    best, nearest = None, 0
    root = urls.root_of(url)
    for access in live():
        if value := getattr(access, name):
            for known in access.urls:
                shared = len(os.path.commonpath([url, known]))
                if shared >= nearest and urls.root_of(known) == root:
                    best, nearest = value, shared
    return best
