"""A read-only S3 server on loopback that delays each request, and notes what it sends."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit
from xml.sax.saxutils import escape

_DATE = "2024-01-01T00:00:00.000Z"


class Request(NamedTuple):
    path: str
    size: int
    headers: Message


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


class Handler(BaseHTTPRequestHandler):
    server: Server
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        time.sleep(self.server.delay)
        url = urlsplit(self.path)
        path = self.server.root / unquote(url.path).lstrip("/")
        if "list-type" in url.query:
            self._reply(200, _listing(path, parse_qs(url.query)))
        elif path.is_file():
            self._send_file(path)
        else:
            self._reply(404, b"<Error><Code>NoSuchKey</Code></Error>")

    do_HEAD = do_GET

    def _send_file(self, path: Path) -> None:
        size = path.stat().st_size
        first, _, last = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")
        start, end = int(first), min(int(last or size) + 1, size)
        headers = {"ETag": _etag(path), "Last-Modified": "Mon, 01 Jan 2024 00:00:00 GMT"}
        if is_partial := "Range" in self.headers:
            if start >= size:
                self._reply(416, b"<Error><Code>InvalidRange</Code></Error>")
                return
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{size}"
        if self._start(206 if is_partial else 200, end - start, headers):
            with path.open("rb") as file:
                self.connection.sendfile(file, start, end - start)

    def _reply(self, status: int, body: bytes) -> None:
        if self._start(status, len(body), {}):
            self.wfile.write(body)

    def _start(self, status: int, size: int, headers: dict[str, str]) -> bool:
        """Send the headers, and say whether a body follows."""
        sent = size if self.command == "GET" else 0
        self.server.requests.append(Request(urlsplit(self.path).path, sent, self.headers))
        self.send_response(status)
        for name, value in {**headers, "Content-Length": str(size)}.items():
            self.send_header(name, value)
        self.end_headers()
        return sent > 0

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):  # A client may hang up at any time.
            super().handle()

    def log_message(self, *_: object) -> None:
        pass


def _etag(path: Path) -> str:
    return f'"{path.stat().st_mtime_ns:x}"'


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
                    f"<ETag>{_etag(path)}</ETag><LastModified>{_DATE}</LastModified></Contents>"
                )
    head = f"<IsTruncated>false</IsTruncated><KeyCount>{len(entries)}</KeyCount>"
    return f"<ListBucketResult>{head}{''.join(entries.values())}</ListBucketResult>".encode()
