"""Files on a web server, to read. An address may be signed, and no error shows its query."""

from __future__ import annotations

import contextlib
import errno
import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from readers.errors import DataprepError
from readers.io import urls
from readers.io.stores.base import Store

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

# A server that doesn't serve ranges sends the whole file for each read.
_MOST_BYTES_WITHOUT_RANGES = 16 << 20


class HttpStore(Store):
    client = ("aiohttp", "http")

    @contextlib.contextmanager
    def _requesting(self, path: str) -> Iterator[tuple[AbstractFileSystem, str]]:
        """Yield the client and the full address, and replace errors, which quote its query."""
        fs, _ = self.filesystem(path)
        try:
            yield fs, urls.with_query(path)
        except DataprepError:
            raise
        except Exception as error:
            cause = error.__cause__ or error
            status = getattr(cause, "status", None)
            if status == 404 or type(cause) is FileNotFoundError:
                raise FileNotFoundError(errno.ENOENT, "The server has no such file", path) from None
            if status in (401, 403):
                problem = "The server refused access; a signed address may have expired"
                raise PermissionError(errno.EACCES, problem, path) from None
            problem = f"The request failed ({status or type(cause).__name__})"
            raise OSError(errno.EIO, problem, path) from None

    def _entry(self, path: str) -> dict[str, Any]:
        with self._requesting(path) as (fs, address):
            entry = fs.info(address)
        if entry["size"] is None:
            raise DataprepError(f"The server doesn't tell the size of {path}. Download it first.")
        return {"mtime": entry.get("Last-Modified"), **entry}

    def names_in(self, folder: str) -> list[str]:
        """Return no names, since a web server has no folders to look in."""
        return []

    def read_bytes(self, path: str) -> bytes:
        with self._requesting(path) as (fs, address):
            return fs.cat_file(address)

    def read_range(self, path: str, offset: int, size: int) -> bytes:
        if not self._serves_ranges(path):
            return self.read_bytes(path)[offset : offset + size]
        with self._requesting(path) as (fs, address):
            return fs.cat_file(address, start=offset, end=offset + size)

    @functools.lru_cache(maxsize=1024)  # noqa: B019 (there is one store)
    def _serves_ranges(self, path: str) -> bool:
        size = self.info(path).size
        with (
            self._requesting(path) as (fs, address),
            contextlib.suppress(ValueError),
            fs.open(address, "rb", size=size, cache_type="none") as file,
        ):
            file.seek(1)
            return len(file.read(1)) == 1
        if size > _MOST_BYTES_WITHOUT_RANGES:
            raise DataprepError(
                f"The server of {path} doesn't serve parts of a file (range requests), which "
                "workers need. Download it first, and give its path."
            )
        return False
