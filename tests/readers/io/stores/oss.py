"""A loopback server for the real oss2 client, with the part of OSS's API that we call."""

import hashlib
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, unquote, urlsplit
from xml.etree import ElementTree

ACCESS_ID = "test-key"


class OssServer(ThreadingHTTPServer):
    """`objects` maps each "bucket/key" to its bytes. The next `failures` requests get a 503."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.objects, self.uploads, self.failures = {}, {}, 0

    def handle_error(self, *_):
        """Clients get killed."""


def _etag(data):
    return f'"{hashlib.md5(data).hexdigest().upper()}"'


def _span(header):
    first, last = map(int, header.removeprefix("bytes=").split("-"))
    return slice(first, last + 1)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def _reply(self, status=200, body=b"", **headers):
        body = body.encode() if isinstance(body, str) else body
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, str(value))
        self.send_header("x-oss-request-id", "1")
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def _error(self, status, code):
        self._reply(status, f"<Error><Code>{code}</Code><Message>{code}</Message></Error>")

    def _handle(self):
        url, size = urlsplit(self.path), int(self.headers.get("Content-Length", 0))
        self.query = {k: v[0] for k, v in parse_qs(url.query, keep_blank_values=True).items()}
        self.name, self.body = unquote(url.path[1:]), self.rfile.read(size)
        if len(self.body) < size:
            return
        if not self.headers.get("Authorization", "").startswith(f"OSS {ACCESS_ID}:"):
            self._error(403, "AccessDenied")
        elif self.server.failures:
            self.server.failures -= 1
            self._error(503, "ServiceUnavailable")
        else:
            try:
                getattr(self, f"_{self.command.lower()}")(self.server.objects)
            except KeyError:
                self._error(404, "NoSuchKey")

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _handle

    def _get(self, objects):
        if "max-keys" in self.query:
            return self._list(objects)
        data = objects[self.name]
        if "Range" in self.headers:
            span = _span(self.headers["Range"])
            if span.stop <= len(data) or self.headers["x-oss-range-behavior"] == "standard":
                return self._reply(206, data[span], ETag=_etag(data))
        return self._reply(200, data, ETag=_etag(data))

    _head = _get

    def _list(self, objects):
        prefix, delimiter = self.query["prefix"], self.query["delimiter"]
        entries = {}
        for name, data in sorted(objects.copy().items()):
            if name.startswith(self.name + prefix):
                rest = name.removeprefix(self.name + prefix)
                folder, slash, _ = rest.partition("/") if delimiter else (rest, "", "")
                entries[prefix + folder + slash] = None if slash else data
        keys = [key for key in entries if key > self.query["marker"]]
        page = keys[: min(int(self.query["max-keys"]), 100)]
        body = "".join(
            f"<CommonPrefixes><Prefix>{quote(key)}</Prefix></CommonPrefixes>"
            if (data := entries[key]) is None
            else f"<Contents><Key>{quote(key)}</Key><Size>{len(data)}</Size><Type>Normal</Type>"
            f"<ETag>{_etag(data)}</ETag><StorageClass>Standard</StorageClass>"
            "<LastModified>2020-01-01T00:00:00.000Z</LastModified></Contents>"
            for key in page
        )
        more = len(page) < len(keys)
        body += f"<NextMarker>{quote(page[-1])}</NextMarker>" if more else ""
        head = f"<EncodingType>url</EncodingType><IsTruncated>{str(more).lower()}</IsTruncated>"
        self._reply(200, f"<ListBucketResult>{head}{body}</ListBucketResult>")

    def _put(self, objects):
        data = self.body
        if source := self.headers["x-oss-copy-source"]:
            data = objects[unquote(source[1:])]
            if span := self.headers["x-oss-copy-source-range"]:
                data = data[_span(span)]
        if "uploadId" in self.query:
            self.server.uploads[self.name][int(self.query["partNumber"])] = data
        else:
            objects[self.name] = data
        self._reply(ETag=_etag(data))

    def _post(self, objects):
        if "uploads" in self.query:
            self.server.uploads[self.name] = {}
            self._reply(200, "<Result><UploadId>1</UploadId></Result>")
        elif "uploadId" in self.query:
            parts = self.server.uploads.pop(self.name)
            numbers = re.findall(rb"<PartNumber>(\d+)", self.body)
            objects[self.name] = b"".join(parts[int(number)] for number in numbers)
            self._reply(ETag=_etag(objects[self.name]))
        else:
            for key in ElementTree.fromstring(self.body).iter("Key"):
                objects.pop(self.name + key.text, None)
            self._reply(200, "<DeleteResult></DeleteResult>")

    def _delete(self, objects):
        objects.pop(self.name, None)
        self._reply(204)
