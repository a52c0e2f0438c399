"""Whole files that are compressed: read from the start, or entered in the middle."""

from __future__ import annotations

import bisect
import bz2
import importlib
import io
import lzma
import re
import sys
import threading
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

from zlib_ng import gzip_ng, zlib_ng

from readers.errors import DataprepError, corrupt
from readers.io import storage
from readers.io.limits import INFLATION_ALLOWANCE_BYTES, MAX_INFLATION_RATIO

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

# A zstd file may open with a skippable frame, as those of pzstd do.
_MAGIC = re.compile(
    rb"(?P<gzip>\x1f\x8b\x08)|(?P<bz2>BZh[1-9](1AY&SY|\x17rE8P))|(?P<xz>\xfd7zXZ\0)"
    rb"|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)"
)
_ZSTD = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
_GZIP_OR_ZLIB = 47
_STEP_BYTES = 1 << 20
_STORED_STEP_BYTES = 64 << 10  # What is left of a step is copied at the end of every frame.
_MARK_BYTES = 4 << 20


class Entry(NamedTuple):
    """A place where inflating can begin: the start of a zstd frame, or of a bzip2 or xz stream."""

    inflated: int
    stored: int


START = Entry(0, 0)


def compression_of(head: bytes) -> str | None:
    """Recognise gzip, bz2, xz or zstd by a file's first ten bytes, or return None."""
    match = _MAGIC.match(head)
    return match.lastgroup if match else None


def inflate_head(head: bytes, size: int) -> bytes:
    """Inflate the first `size` bytes of a gzip or zlib stream. Other bytes give nothing."""
    try:
        return zlib_ng.decompressobj(_GZIP_OR_ZLIB).decompress(head, size)
    except zlib_ng.error:
        return b""


def check_inflation(path: str, stored: int, inflated: int) -> None:
    """Refuse a file whose first `stored` bytes have inflated past the limit."""
    if inflated > max(INFLATION_ALLOWANCE_BYTES, MAX_INFLATION_RATIO * stored):
        raise DataprepError(
            f"{path} inflates to over {MAX_INFLATION_RATIO} times its size, as a decompression "
            "bomb does. If it is what you expect, decompress it yourself and give the result."
        )


def inflate(
    file: BinaryIO, name: str, start: Entry = START, entries: list[Entry] | None = None
) -> BinaryIO:
    """Wrap an open file so that it is inflated if compressed. Closing the result closes `file`.

    If `entries` is given as `[START]`, reading adds places that can be a later call's `start`.
    """
    compression = compression_of(storage.read_at(file, 0, 10))
    file.seek(start.stored)
    if compression is None:
        return file
    if compression == "gzip":
        return io.BufferedReader(_Inflating(gzip_ng.open(file), file, name))
    streams = _Streams(file, compression, start, entries)
    return io.BufferedReader(_Inflating(streams, file, name, start.inflated))


class _Inflating(io.RawIOBase):
    """Reads `stream`, which inflates `file`, and names the place of any damage."""

    def __init__(
        self, stream: BinaryIO | _Streams, file: BinaryIO, name: str, position: int = 0
    ) -> None:
        self._stream, self._file, self._name, self._position = stream, file, name, position

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: WriteableBuffer) -> int:
        view = memoryview(buffer).cast("B")
        try:
            data = self._stream.read(min(len(view), _STEP_BYTES))
        except (EOFError, OSError, zlib_ng.error) as error:
            if getattr(error, "errno", None):
                raise
            problem = f"the compressed stream is cut or damaged by here ({error})"
            is_cut = isinstance(error, EOFError) or "Truncated" in str(error)  # As Arrow has it.
            raise corrupt(self._name, self._file.tell(), problem, is_cut=is_cut) from None
        self._position += len(data)
        check_inflation(self._name, self._file.tell(), self._position)
        view[: len(data)] = data
        return len(data)

    def tell(self) -> int:
        return self._position

    def close(self) -> None:
        self._file.close()
        super().close()


def new_inflater(compression: str) -> tuple[Any, type[Exception]]:
    """Make a decompressor for one bzip2, xz or zstd stream, and name its error for damage."""
    if compression == "bz2":
        return bz2.BZ2Decompressor(), OSError
    if compression == "xz":
        return lzma.LZMADecompressor(), lzma.LZMAError
    zstd = importlib.import_module(_ZSTD)
    # `zstd --long` writes windows of up to 2 GiB, which a decompressor has to allow.
    longest = zstd.DecompressionParameter.window_log_max
    return zstd.ZstdDecompressor(options={longest: longest.bounds()[1]}), zstd.ZstdError


class _Streams:
    """bzip2, xz or zstd streams end to end. `bz2.open` and `lzma.open` would take a damaged later
    stream for trailing garbage, and end there without an error."""

    def __init__(
        self, file: BinaryIO, compression: str, start: Entry, entries: list[Entry] | None
    ) -> None:
        self._file, self._compression, self._entries = file, compression, entries
        self._inflater, self._damage = new_inflater(compression)
        self._inflated = start.inflated

    def read(self, size: int) -> bytes:
        while True:
            stored = b""
            if self._inflater.eof:
                if not (stored := self._next_stream()):
                    return b""
            elif self._inflater.needs_input and not (stored := self._file.read(_STORED_STEP_BYTES)):
                raise EOFError("it has no end marker")
            try:
                data = self._inflater.decompress(stored, size)
            except self._damage as error:
                raise OSError(str(error)) from None
            if data:
                self._inflated += len(data)
                return data

    def _next_stream(self) -> bytes:
        """Step over padding, and return the next stream's first bytes, if there is one."""
        stored = self._inflater.unused_data.lstrip(b"\0")
        while not stored:
            if not (stored := self._file.read(_STORED_STEP_BYTES)):
                return b""
            stored = stored.lstrip(b"\0")
        self._inflater, _ = new_inflater(self._compression)
        entries = self._entries
        if entries and self._inflated - entries[-1].inflated >= _MARK_BYTES:
            entries.append(Entry(self._inflated, self._file.tell() - len(stored)))
        return stored


class _Mark(NamedTuple):
    """An inflater, as it was after taking `stored` bytes and giving `inflated`."""

    inflated: int
    stored: int
    inflater: Any


class DeflatedFile:
    """Reads a gzip or zlib file at any inflated offset.

    It keeps copies of the inflater's state as it goes, so a read starts from a mark near it.
    The marks don't pickle: another process makes its own on its first pass.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        self._marks = [_Mark(0, 0, zlib_ng.decompressobj(_GZIP_OR_ZLIB))]
        self._latest = self._marks[0]
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type[DeflatedFile], tuple[str]]:
        return DeflatedFile, (self._path,)

    def read_at(self, file: BinaryIO, offset: int, size: int) -> bytes:
        """Read `size` inflated bytes from `offset`. Fewer come back only at the end."""
        with self._lock:
            mark = self._marks[bisect.bisect(self._marks, offset, key=lambda m: m.inflated) - 1]
            if mark.inflated < self._latest.inflated <= offset:
                mark = self._latest
            while mark.inflated < offset:
                mark, data = self._advance(file, mark, offset - mark.inflated)
                if not data:
                    return b""
            self._latest = mark
            pieces = []
            while size:
                mark, data = self._advance(file, mark, size)
                if not data:
                    break
                pieces.append(data)
                size -= len(data)
            return b"".join(pieces)

    def _advance(self, file: BinaryIO, mark: _Mark, most: int) -> tuple[_Mark, bytes]:
        position, inflater, data = mark.stored, mark.inflater.copy(), b""
        while not data:
            file.seek(position)
            stored = file.read(_STEP_BYTES // 32)
            if inflater.eof:
                if not stored:
                    break
                inflater = zlib_ng.decompressobj(_GZIP_OR_ZLIB)
            try:
                data = inflater.decompress(stored, min(most, _STEP_BYTES))
            except zlib_ng.error as error:
                problem = f"the compressed stream is damaged from here on ({error})"
                raise corrupt(self._path, position, problem) from None
            if not (stored or data or inflater.eof):
                raise corrupt(
                    self._path, position, "the compressed stream is cut here", is_cut=True
                )
            left = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
            position += len(stored) - len(left)
        mark = _Mark(mark.inflated + len(data), position, inflater)
        check_inflation(self._path, position, mark.inflated)
        # Marks thin out as the file goes on, since each holds a 32 KiB window.
        if mark.inflated - self._marks[-1].inflated >= max(_MARK_BYTES, mark.inflated // 16):
            self._marks.append(mark)
        return mark, data
