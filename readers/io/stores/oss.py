"""Alibaba Cloud's OSS.

ossfs holds the configuration and logs in, and its oss2 bucket does the work. ossfs's own methods
won't do: they answer from listings that they remember, list a whole folder to find one file, give
a byte too many for a range, and write by appending, which shows half a file.
"""

from __future__ import annotations

import contextlib
import errno
import io
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, BinaryIO, TypeVar

from readers.io import urls
from readers.io.stores.base import FileInfo, is_marker, naming, plain_folder
from readers.io.stores.objects import ObjectStore, no_such_bucket

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer
    from oss2 import Bucket
    from oss2.models import PutObjectResult, SimplifiedObjectInfo

T = TypeVar("T")

# OSS's own tools read these, and ossfs doesn't.
_VARIABLES = {
    "key": "OSS_ACCESS_KEY_ID",
    "secret": "OSS_ACCESS_KEY_SECRET",
    "token": "OSS_SESSION_TOKEN",
    "endpoint": "OSS_ENDPOINT",
}
_ERRNOS = {404: errno.ENOENT, 403: errno.EACCES}
_TRIES = 4
# One request copies at most 1 GB, and writes at most 5.
_BYTES_PER_PART = 256 << 20
_KEYS_PER_REQUEST = 1000


class OssStore(ObjectStore):
    client = ("ossfs", "oss")

    def default_options(self) -> dict[str, Any]:
        return {
            option: os.environ[name] for option, name in _VARIABLES.items() if name in os.environ
        }

    def _call(self, url: str, request: Callable[[Bucket, str], T]) -> T:
        """Call `request(bucket, key)`, and try again after a lost connection or a server error."""
        fs, _ = self.filesystem(url)
        import oss2

        name, key = fs.split_path(url)
        tries = 0
        while True:
            tries += 1
            try:
                return request(fs._get_bucket(name), key)
            except oss2.exceptions.OssError as error:
                if 0 < error.status < 500 or tries == _TRIES:
                    problem = error.message or error.code or f"OSS answered {error.status}"
                    raise OSError(_ERRNOS.get(error.status, errno.EIO), problem, url) from None
            time.sleep(0.1 * 2**tries)

    def _list(self, folder: str, delimiter: str = "") -> list[SimplifiedObjectInfo]:
        def request(bucket: Bucket, key: str) -> list[SimplifiedObjectInfo]:
            import oss2

            prefix = key and f"{key}/"
            return list(oss2.ObjectIterator(bucket, prefix, delimiter, max_keys=_KEYS_PER_REQUEST))

        return self._call(folder, request)

    def kind(self, path: str) -> str | None:
        if path == urls.root_of(path):
            return "directory"
        with contextlib.suppress(FileNotFoundError):
            self.info(path)
            return "file"
        below = self._call(path, lambda bucket, key: bucket.list_objects(f"{key}/", max_keys=1))
        return "directory" if below.object_list else None

    def info(self, path: str) -> FileInfo:
        head = self._call(path, lambda bucket, key: bucket.get_object_meta(key))
        return FileInfo(path, head.content_length, head.etag)

    def names_in(self, folder: str) -> list[str]:
        found = (urls.join(urls.root_of(folder), e.key) for e in self._list(folder, delimiter="/"))
        paths = {path.rstrip("/") for path in found if not is_marker(path)}
        return [urls.basename(path) for path in paths - {folder}]

    def walk(self, folder: str) -> Iterator[FileInfo]:
        for entry in self._list(folder):
            if not entry.key.endswith("/") and not is_marker(entry.key):
                yield FileInfo(urls.join(urls.root_of(folder), entry.key), entry.size, entry.etag)

    def glob(self, pattern: str) -> list[str]:
        from fsspec.utils import glob_translate

        paths, matches = set(), re.compile(glob_translate(pattern)).match
        for file in self.walk(folder := plain_folder(pattern)):
            path = file.path
            while len(path) > len(folder):
                paths.add(path)
                path = urls.parent(path)
        return list(filter(matches, paths))

    def read_bytes(self, path: str) -> bytes:
        return self._call(path, lambda bucket, key: bucket.get_object(key).read())

    def read_range(self, path: str, offset: int, size: int) -> bytes:
        # Without this header, OSS answers a range that passes the end with the whole file.
        span, headers = (offset, offset + size - 1), {"x-oss-range-behavior": "standard"}
        return self._call(path, lambda bucket, key: bucket.get_object(key, span, headers).read())

    def open_write(self, path: str) -> BinaryIO:
        return io.BufferedWriter(_OssUpload(self, path))

    def write_bytes(self, path: str, data: bytes) -> None:
        try:
            self._call(path, lambda bucket, key: bucket.put_object(key, data))
        except FileNotFoundError:
            raise no_such_bucket(path) from None

    def upload(self, source: str, target: str) -> None:
        with open(source, "rb") as file:
            self.send_file(target, file)

    def send_file(self, path: str, file: BinaryIO) -> None:
        """Write an open local file to `path`, in parts if it is large."""

        def send(
            bucket: Bucket, key: str, upload: str, number: int, start: int, end: int
        ) -> PutObjectResult:
            file.seek(start)
            return bucket.upload_part(key, upload, number, file.read(end - start))

        if (size := file.seek(0, os.SEEK_END)) > _BYTES_PER_PART:
            self._in_parts(path, size, send)
        else:
            file.seek(0)
            self.write_bytes(path, file.read())

    def duplicate(self, source: str, target: str) -> None:
        origin = self.filesystem(source)[0].split_path(source)

        def copy(
            bucket: Bucket, key: str, upload: str, number: int, start: int, end: int
        ) -> PutObjectResult:
            return bucket.upload_part_copy(*origin, (start, end - 1), key, upload, number)

        if (size := self.info(source).size) > _BYTES_PER_PART:
            self._in_parts(target, size, copy)
        else:
            self._call(target, lambda bucket, key: bucket.copy_object(*origin, key))

    def _in_parts(self, path: str, size: int, write_part: Callable[..., PutObjectResult]) -> None:
        def request(bucket: Bucket, key: str) -> None:
            from oss2.models import PartInfo

            upload, parts = bucket.init_multipart_upload(key).upload_id, []
            for number, start in enumerate(range(0, size, _BYTES_PER_PART), 1):
                end = min(start + _BYTES_PER_PART, size)
                written = write_part(bucket, key, upload, number, start, end)
                parts.append(PartInfo(number, written.etag))
            bucket.complete_multipart_upload(key, upload, parts)

        self._call(path, request)

    def remove(self, path: str) -> None:
        self._call(path, lambda bucket, key: bucket.delete_object(key))


class _OssUpload(io.RawIOBase):
    """Gathers a file on the local disk, and sends it when it is closed."""

    def __init__(self, store: OssStore, path: str) -> None:
        self._store, self._path = store, path
        self._file = tempfile.TemporaryFile()  # noqa: SIM115

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._file.tell()

    def write(self, data: ReadableBuffer) -> int:
        with naming(tempfile.gettempdir()):
            return self._file.write(data)

    def close(self) -> None:
        if not self.closed:
            super().close()
            with self._file:
                self._store.send_file(self._path, self._file)
