"""S3, through s3fs, with a short way for the many ranges that are read from one file.

Building a request takes s3fs and botocore longer than receiving its megabyte. So they build only
the first request for a file, and its signature leaves out the `Range` header, as S3 allows. Later
ranges send that same request again. The address, the credentials and every option are therefore
s3fs's own, and whatever goes wrong is left to s3fs, which retries it or reports it.

A client in Rust, such as obstore, is no faster than this, and hangs in a forked loader worker.
"""

from __future__ import annotations

import contextvars
import errno
import os
import ssl
import threading
import time
from typing import Any

from readers.io.ahead import STREAM_REQUESTS_AT_ONCE
from readers.io.stores.objects import ObjectStore
from readers.io.stores.ranges import Connections

# S3 accepts a signature for 15 minutes, and botocore renews credentials 10 before their end.
_SECONDS_REPEATED = 240
_FILES_REMEMBERED = 4096


class S3Store(ObjectStore):
    client = ("s3fs", "s3")

    def default_options(self) -> dict[str, Any]:
        """Allow enough connections for a stream. The client's own limit is 10."""
        import fsspec

        configured = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        return {"config_kwargs": {"max_pool_connections": STREAM_REQUESTS_AT_ONCE, **configured}}

    def read_bytes(self, path: str) -> bytes:
        """Read a file in one request. Unless it is given a range, s3fs asks for the size first."""
        fs, inner = self.filesystem(path)
        try:
            return fs.cat_file(inner, start=0)
        except OSError as error:
            if error.errno != errno.EINVAL:  # An empty file has no range.
                raise
        return fs.cat_file(inner)

    def read_range(self, path: str, offset: int, size: int) -> bytes:
        import fsspec.asyn

        fs, inner = self.filesystem(path)
        # They live and die with the client, which fsspec makes anew for other options or a fork.
        buckets, bucket = vars(fs).setdefault("dataprep_buckets", {}), fs.split_path(inner)[0]
        if bucket not in buckets:
            fsspec.asyn.sync(fs.loop, _add_repeater, fs, bucket, buckets)
        return buckets[bucket].read(fs, inner, offset, size)


class _FirstRequest:
    """The request that s3fs makes for a file. `signed` is None if it has failed."""

    def __init__(self) -> None:
        self.range, self.is_settled = "", threading.Event()
        self.signed: tuple[str, dict[str, str]] | None = None  # The address and the headers.


_awaited: contextvars.ContextVar[_FirstRequest] = contextvars.ContextVar("awaited")


async def _add_repeater(fs: Any, bucket: str, buckets: dict[str, _Repeater]) -> None:
    """Make a bucket's botocore client fill in any `_awaited` request. This runs in its thread."""
    await fs.set_session()
    client = await fs.get_s3(bucket)
    for event, handler in (("before-sign", _hide_range), ("before-send", _keep_request)):
        client.meta.events.register_last(f"{event}.s3.GetObject", handler, f"dataprep-{event}")
    if bucket not in buckets:
        buckets[bucket] = _Repeater(fs, client)


def _hide_range(request: Any, **_: Any) -> None:
    if first := _awaited.get(None):
        first.range = request.headers["Range"]
        del request.headers["Range"]


def _keep_request(request: Any, **_: Any) -> None:
    if first := _awaited.get(None):
        first.signed = request.url, dict(request.headers)
        request.headers["Range"] = first.range
        first.is_settled.set()


class _Repeater:
    """Reads ranges of one bucket's files, by repeating the first request for each file."""

    def __init__(self, fs: Any, client: Any) -> None:
        self._connections = _connections_like(fs, client)
        self._firsts: dict[str, _FirstRequest] = {}
        self._expiry = 0.0

    def read(self, fs: Any, inner: str, offset: int, size: int) -> bytes:
        if self._connections is None:
            return fs.cat_file(inner, start=offset, end=offset + size)
        if time.time() > self._expiry or len(self._firsts) > _FILES_REMEMBERED:
            self._firsts, self._expiry = {}, time.time() + _SECONDS_REPEATED
        first = self._firsts.setdefault(inner, own := _FirstRequest())
        if first is not own:
            first.is_settled.wait()
            if first.signed and (data := self._connections.read(*first.signed, offset, size)):
                return data
            self._firsts[inner] = own
        token = _awaited.set(own)
        try:
            return fs.cat_file(inner, start=offset, end=offset + size)
        except BaseException:
            own.signed = None
            raise
        finally:
            _awaited.reset(token)
            own.is_settled.set()


def _connections_like(fs: Any, client: Any) -> Connections | None:
    """Make connections with a client's certificates and timeouts.

    Return None if the client goes through a proxy, or the user has changed how it connects.
    """
    from aiobotocore.httpsession import AIOHTTPSession
    from botocore.utils import get_environ_proxies

    config, url = client.meta.config, client.meta.endpoint_url
    proxies = get_environ_proxies(url) if config.proxies is None else config.proxies
    if (
        proxies.keys() & {"http", "https"}
        or config.connector_args.keys() - {"keepalive_timeout"}
        or getattr(config, "http_session_cls", AIOHTTPSession) is not AIOHTTPSession
    ):
        return None
    context = None if url.startswith("http:") else _tls_like(fs, config)
    timeouts = config.connect_timeout, config.read_timeout
    return Connections(context, timeouts, config.max_pool_connections)


def _tls_like(fs: Any, config: Any) -> ssl.SSLContext:
    """Trust the certificates that a client does, taking the settings in botocore's order."""
    from botocore.httpsession import create_urllib3_context, get_cert_path

    settings = (
        fs.client_kwargs.get("verify"),
        fs.session.get_config_variable("ca_bundle"),
        os.environ.get("REQUESTS_CA_BUNDLE", True),
    )
    context = create_urllib3_context()
    verify = next(setting for setting in settings if setting is not None)
    context.check_hostname = bool(verify)
    if verify:
        context.load_verify_locations(get_cert_path(verify))
    else:
        context.verify_mode = ssl.CERT_NONE
    if certificate := config.client_cert:
        context.load_cert_chain(*[certificate] if isinstance(certificate, str) else certificate)
    return context
