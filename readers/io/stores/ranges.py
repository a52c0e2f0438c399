"""Sends a GET that another client has signed once more, for another range of the same file.

This is `http.client` with a pool, since urllib3 takes twice its time for a request, and loads the
certificates again for each connection. It neither retries nor explains: the caller falls back.
"""

from __future__ import annotations

import collections
import contextlib
import http.client
import ssl
import threading
import time
from collections.abc import Mapping
from urllib.parse import urlsplit

# Servers and gateways drop a connection that has been idle, some of them without a word.
_SECONDS_KEPT_IDLE = 10


class Connections:
    """Up to `most` connections at once. `timeouts` are the seconds to connect and to receive."""

    def __init__(
        self, context: ssl.SSLContext | None, timeouts: tuple[float, float], most: int
    ) -> None:
        self._context, self._timeouts, self._free = context, timeouts, threading.Semaphore(most)
        self._idle: dict[str, list[tuple[http.client.HTTPConnection, float]]]
        self._idle = collections.defaultdict(list)

    def read(self, url: str, headers: Mapping[str, str], offset: int, size: int) -> bytes | None:
        """Return a range, which the file's end may cut short, or None on any other answer."""
        scheme, host, *_ = urlsplit(url)
        origin, end = f"{scheme}://{host}", offset + size
        headers = {**headers, "Range": f"bytes={offset}-{end - 1}"}
        with self._free, contextlib.ExitStack() as closing:
            try:
                connection = self._take(origin) or self._connect(scheme, host)
                closing.callback(connection.close)
                connection.request("GET", url.removeprefix(origin), headers=headers)
                response = closing.enter_context(connection.getresponse())
                span, _, total = response.getheader("Content-Range", "").partition("/")
                end = min(end, int(total))
                if response.status != 206 or span != f"bytes {offset}-{end - 1}":
                    return None
                data = response.read()
            except (OSError, ValueError, http.client.HTTPException):
                return None
            if not response.will_close:
                closing.pop_all()
                self._idle[origin].append((connection, time.monotonic()))
        return data if len(data) == end - offset else None

    def _take(self, origin: str) -> http.client.HTTPConnection | None:
        with contextlib.suppress(IndexError):
            while True:
                connection, since = self._idle[origin].pop()
                if time.monotonic() - since < _SECONDS_KEPT_IDLE:
                    return connection
                connection.close()
        return None

    def _connect(self, scheme: str, host: str) -> http.client.HTTPConnection:
        to_connect, to_receive = self._timeouts
        connection = (
            http.client.HTTPConnection(host, timeout=to_connect)
            if scheme == "http"
            else http.client.HTTPSConnection(host, timeout=to_connect, context=self._context)
        )
        connection.connect()
        connection.sock.settimeout(to_receive)
        return connection

    def __del__(self) -> None:
        for idle in self._idle.values():
            for connection, _ in idle:
                connection.close()
