"""A read-only S3 server on loopback that delays each request, and notes what it sends."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from http import HTTPStatus
from http.server import ThreadingHTTPServer
from pathlib import Path
from socketserver import StreamRequestHandler
from typing import BinaryIO, NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit
from xml.sax.saxutils import escape

_DATE = "2024-01-01T00:00:00.000Z"


class Request(NamedTuple):
    path: str
    size: int
    headers: dict[str, str]  # By their names in lower case.


class Server(ThreadingHTTPServer):
    """Serves the folders in `root` as buckets."""

    request_queue_size = 128

    def __init__(self, root: Path, delay: float) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.root, self.delay = root, delay
        self.requests: list[Request] = []
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.environment = {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": "test-key",
            "AWS_SECRET_ACCESS_KEY": "test-secret",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ALLOW_HTTP": "true",
        }

    def take_requests(self) -> list[Request]:
        """Those since the last call."""
        taken, self.requests = self.requests, []
        return taken


@contextlib.contextmanager
def serving(root: Path, delay: float = 0) -> Iterator[Server]:
    with Server(root, delay) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class Handler(StreamRequestHandler):
    """Speaks just enough HTTP. It shares the contestants' cores, and `http.server` is slower."""

    server: Server
    disable_nagle_algorithm = True

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):  # A client may hang up at any time.
            while line := self.rfile.readline():
                self.command, target, _ = line.decode().split()
                self.url, self.headers = urlsplit(target), {}
                while header := self.rfile.readline().decode().strip():
                    name, _, value = header.partition(": ")
                    self.headers[name.lower()] = value
                self.answer()

    def answer(self) -> None:
        time.sleep(self.server.delay)
        path = f"{self.server.root}{unquote(self.url.path)}"
        if self.command not in ("GET", "HEAD"):
            self.reply(405, b"<Error><Code>MethodNotAllowed</Code></Error>")
            raise ConnectionAbortedError  # The request's body is still unread.
        if "list-type" in self.url.query:
            self.reply(200, _listing(Path(path), parse_qs(self.url.query)))
        elif os.path.isfile(path):
            with open(path, "rb", buffering=0) as file:
                self._send_file(file)
        else:
            self.reply(404, b"<Error><Code>NoSuchKey</Code></Error>")

    def _send_file(self, file: BinaryIO) -> None:
        size = (status := os.fstat(file.fileno())).st_size
        first, _, last = self.headers.get("range", "bytes=0-").removeprefix("bytes=").partition("-")
        start, end = int(first), min(int(last or size) + 1, size)
        headers = {"ETag": _etag(status), "Last-Modified": "Mon, 01 Jan 2024 00:00:00 GMT"}
        if is_partial := "range" in self.headers:
            if start >= size:
                self.reply(416, b"<Error><Code>InvalidRange</Code></Error>")
                return
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{size}"
        if self.start(206 if is_partial else 200, end - start, headers):
            self.connection.sendfile(file, start, end - start)

    def reply(self, status: int, body: bytes) -> None:
        if self.start(status, len(body), {}):
            self.wfile.write(body)

    def start(self, status: int, size: int, headers: dict[str, str]) -> bool:
        """Send the headers, and say whether a body follows."""
        sent = size if self.command == "GET" else 0
        self.server.requests.append(Request(self.url.path, sent, self.headers))
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        first = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\n"
        self.wfile.write(f"{first}{lines}Content-Length: {size}\r\n\r\n".encode())
        return sent > 0


def _etag(status: os.stat_result) -> str:
    return f'"{status.st_mtime_ns:x}"'


def _listing(bucket: Path, query: dict[str, list[str]]) -> bytes:
    prefix, entries = query.get("prefix", [""])[0], {}
    for path in sorted(bucket.rglob("*")):
        key = path.relative_to(bucket).as_posix()
        if path.is_file() and key.startswith(prefix):
            folder, slash, _ = key.removeprefix(prefix).partition("/")
            if slash and "delimiter" in query:
                name = escape(f"{prefix}{folder}/")
                entries[name] = f"<CommonPrefixes><Prefix>{name}</Prefix></CommonPrefixes>"
            else:
                entries[key] = (
                    f"<Contents><Key>{escape(key)}</Key><Size>{path.stat().st_size}</Size>"
                    f"<ETag>{_etag(path.stat())}</ETag><LastModified>{_DATE}</LastModified></Contents>"
                )
    head = f"<IsTruncated>false</IsTruncated><KeyCount>{len(entries)}</KeyCount>"
    return f"<ListBucketResult>{head}{''.join(entries.values())}</ListBucketResult>".encode()
