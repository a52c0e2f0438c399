"""HDFS, which shows a file as it grows, and can't rename one onto another.

To replace a file, its client deletes it and then renames. So that the file never goes missing, the
new content first becomes a *stand-in* beside it, which is read whenever the file itself is gone.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, TypeVar

from readers.io import urls
from readers.io.stores.base import FileInfo, Store

T = TypeVar("T")

_STAND_IN = re.compile(r"(^|/)\.([^/]+)\.next$")


def _stand_in(path: str) -> str:
    return urls.join(urls.parent(path), f".{urls.basename(path)}.next")


def _stood_for(path: str) -> str:
    return _STAND_IN.sub(r"\1\2", path)


class HdfsStore(Store):
    def _either(self, path: str, read: Callable[[str], T]) -> T:
        """Call `read` on the file, or else on its stand-in, which may be renamed as we look."""
        for name in (path, _stand_in(path)):
            try:
                return read(name)
            except OSError:  # libhdfs doesn't always say that the cause is a missing file.
                if self._exists(name):
                    return read(name)
        try:
            return read(path)
        except OSError as error:
            raise error if self._exists(path) else FileNotFoundError(path) from None

    def _exists(self, path: str) -> bool:
        fs, inner = self.filesystem(path)
        return fs.exists(inner)

    def _entry(self, path: str) -> dict[str, Any]:
        return self._either(path, super()._entry)

    def names_in(self, folder: str) -> list[str]:
        return list(set(map(_stood_for, super().names_in(folder))))

    def walk(self, folder: str) -> Iterator[FileInfo]:
        files = {file.path: file for file in super().walk(folder)}
        for path, file in files.items():
            if (real := _stood_for(path)) == path or real not in files:
                yield file._replace(path=real)

    def read_bytes(self, path: str) -> bytes:
        return self._either(path, super().read_bytes)

    def read_range(self, path: str, offset: int, size: int) -> bytes:
        with self.open_read(path, False, None) as file:
            file.seek(offset)
            return file.read(size)

    def open_read(self, path: str, buffered: bool, size: int | None) -> BinaryIO:
        fs = self.filesystem(path)[0]
        return self._either(path, lambda name: fs.open(self.filesystem(name)[1], "rb"))

    def write_atomically(self, path: str, data: bytes, durable: bool, drafts: str | None) -> None:
        self.write_bytes(draft := urls.draft_of(path, drafts), data)
        self._replace(draft, path)

    def upload(self, source: str, target: str) -> None:
        self.make_folder(urls.parent(target))
        super().upload(source, draft := urls.draft_of(target))
        self._replace(draft, target)

    def _replace(self, draft: str, path: str) -> None:
        """Rename `draft` to `path`, by way of the stand-in if `path` exists."""
        if self._exists(_stand_in(path)):  # A writer was killed, and it may be all there is.
            self._rename(_stand_in(path), path)
        if self._exists(path):
            self._rename(draft, _stand_in(path))
            draft = _stand_in(path)
        self._rename(draft, path)

    def _rename(self, source: str, target: str) -> None:
        fs, inner = self.filesystem(source)
        fs.mv(inner, self.filesystem(target)[1])

    def publish(self, source: str, target: str) -> None:
        """Rename the file, since a copy would pass through this machine."""
        if self._exists(source) or not self._exists(target):
            self._rename(source, target)

    def remove(self, path: str) -> None:
        for name in (_stand_in(path), path):
            try:
                super().remove(name)
            except OSError:
                if self._exists(name):
                    raise
