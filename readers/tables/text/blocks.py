"""Cuts a text table into blocks of whole records, and later reads those blocks by offset."""

from __future__ import annotations

import bisect
import collections
import contextlib
import functools
import io
import itertools
from array import array
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import BinaryIO, NamedTuple, Self, TypeVar, cast

import numpy as np
import pyarrow as pa

from readers.arrow.buffers import binary_array
from readers.errors import DataprepError
from readers.inventory.contents import HashingStream
from readers.inventory.stored import StoredFile
from readers.io.compressed import START, Entry, compression_of, inflate
from readers.tables import files
from readers.tables.files import TableFile
from readers.tables.replay import Replay

BLOCK_BYTES = 256 << 10
BLOCKS_PER_BATCH = 16
MAX_RECORD_BYTES = 256 << 20

S = TypeVar("S")
T = TypeVar("T")


class TextBlock(NamedTuple):
    """The text of some whole records, and the number of the line on which it starts."""

    data: bytes
    line: int

    def line_at(self, offset: int) -> int:
        """Return the file's line number at an offset in this block."""
        return self.line + count_lines(self.data[:offset])


class SurveyedBatch(NamedTuple):
    """The text of a batch of blocks, and the table that the survey parsed it into, if it did."""

    blocks: list[bytes]
    table: pa.Table | None = None


class BadText(Exception):
    """A fault at an offset in some text, raised where the file and line number aren't known."""

    def __init__(self, offset: int, problem: str) -> None:
        self.offset, self.problem = offset, problem

    def located(self, path: str, block: TextBlock) -> DataprepError:
        """Build the user's error, with the file and the line of the fault within `block`."""
        return DataprepError(f"{path}, line {block.line_at(self.offset)}: {self.problem}")


@dataclass
class TextFile(TableFile):
    """A surveyed text file, in which each part is one block.

    Attributes:
        offsets: The start of each block and the end of the last, in the inflated UTF-8 text.
        seekable: Whether those offsets are also offsets in the stored file.
        entries: The places where inflating can begin, in a compressed file of several frames.
    """

    offsets: array[int] = field(default_factory=lambda: array("q", [0]))
    encoding: str = "utf-8"
    seekable: bool = True
    entries: list[Entry] = field(default_factory=lambda: [START])

    @classmethod
    def begin(cls, info: StoredFile, encoding: str) -> Self:
        """Start the survey of a file, with no blocks yet."""
        with info.open(buffered=False, seeks=False) as file:
            seekable = encoding == "utf-8" and not (info.is_stream or compression_of(file.read(10)))
        rows, sizes = array("q", [0]), array("q")
        return cls(info, pa.schema([]), rows, sizes, encoding=encoding, seekable=seekable)

    @property
    def is_rewritten(self) -> bool:
        """Whether the text that is parsed differs from the file's inflated bytes."""
        return self.encoding != "utf-8"

    def parsing(self) -> object:
        """Return all that decides how the file's text becomes rows, beside its `schema`."""
        return None

    @contextlib.contextmanager
    def first_pass(self) -> Iterator[BinaryIO]:
        """Open the text at its start for the survey, and record `entries` and `content`."""
        can_enter = self.encoding == "utf-8" and not self.info.is_stream
        with self._open(START, self.entries if can_enter else None) as stream:
            yield cast(BinaryIO, hashing := HashingStream(stream, self.info.path))
        if hashing.is_at_end and not self.is_rewritten:
            self.content = hashing.content()
        self.is_stream = not self.seekable and len(self.entries) == 1

    def has_rows(self, limit: int | None) -> bool:
        """Return True if a survey for `limit` rows may stop here.

        It asks only after a whole batch of blocks, since more values show the types better.
        """
        return limit is not None and self.first_rows[-1] >= limit

    def add_block(self, size: int, rows: int) -> None:
        self.offsets.append(self.offsets[-1] + size)
        self.first_rows.append(self.first_rows[-1] + rows)
        self.sizes.append(size)

    def read(
        self,
        start: int,
        end: int,
        replay: Replay,
        parse: Callable[[list[bytes]], Iterable[pa.Table]],
    ) -> Iterator[pa.Table]:
        """Yield the rows from `start` up to `end`, by calling `parse` on their blocks."""
        self.info.check_unchanged()
        parts = self.parts(start, end)
        for first in parts[::BLOCKS_PER_BATCH]:
            after, at = min(first + BLOCKS_PER_BATCH, parts.stop), self.first_rows[first]
            for table in parse(self._read_blocks(self.offsets[first : after + 1], replay)):
                base, at = at, at + table.num_rows
                if at <= self.first_rows[after]:
                    yield table[max(start - base, 0) : max(end - base, 0)].combine_chunks()
            if at != self.first_rows[after]:
                raise DataprepError(
                    f"{self.info.path} was changed during the job. "
                    "Run the job again once the file is finished."
                )

    def _read_blocks(self, edges: array[int], replay: Replay) -> list[bytes]:
        """Return the text of the blocks between consecutive offsets in `edges`."""
        if not self.seekable:
            return [
                b"".join(self._read_inflated(*pair, replay)) for pair in itertools.pairwise(edges)
            ]
        with self.info.open(buffered=False) as file:
            file.seek(begin := edges[0])
            data = file.read(edges[-1] - begin)
        return [data[a - begin : b - begin] for a, b in itertools.pairwise(edges)]

    def _read_inflated(self, begin: int, end: int, replay: Replay) -> Iterator[bytes]:
        """Yield the inflated text from `begin` to `end`, starting at the nearest of `entries`."""
        number = bisect.bisect_right(self.entries, begin, key=lambda entry: entry.inflated) - 1
        while begin < end:
            entry, number = self.entries[number], number + 1
            last = self.entries[number].inflated if number < len(self.entries) else self.offsets[-1]
            pieces, stop = functools.partial(self._pieces, entry, last), min(end, last)
            yield from replay.read(
                (self.info, entry), pieces, begin - entry.inflated, stop - entry.inflated
            )
            begin = stop

    def _pieces(self, entry: Entry, last: int) -> Iterator[bytes]:
        """Yield the text from `entry` up to the offset `last`, block by block."""
        # Pieces end where blocks do, so the next task finds its first block still at hand.
        inside = slice(
            bisect.bisect(self.offsets, entry.inflated), bisect.bisect(self.offsets, last)
        )
        with self._open(entry, None) as stream:
            for start, end in itertools.pairwise([entry.inflated, *self.offsets[inside], last]):
                yield stream.read(end - start)

    @contextlib.contextmanager
    def _open(self, start: Entry, entries: list[Entry] | None) -> Iterator[BinaryIO]:
        """Open the file at `start` as inflated UTF-8. Record each new frame in `entries`."""
        with inflate(self.info.open(seeks=False), self.info.path, start, entries) as file:
            if self.encoding == "utf-8":
                yield file
                return
            source = pa.PythonFile(file, "r")
            try:
                yield pa.transcoding_input_stream(source, self.encoding, "utf-8")
            except UnicodeError as error:
                raise DataprepError(
                    f"{self.info.path} isn't {self.encoding} text: {error}. "
                    "Check the reader option `encoding`."
                ) from None


def check_utf8(data: bytes) -> None:
    """Raise `BadText` at the first byte that isn't UTF-8."""
    try:
        if not data.isascii() and not _is_utf8(data):
            data.decode()
    except UnicodeDecodeError as error:
        raise BadText(
            error.start,
            f"byte {data[error.start]:#04x} isn't UTF-8. Save the file as UTF-8, or name its "
            "encoding with the reader option encoding=cp1252, encoding=utf-16 or the like.",
        ) from None


def _is_utf8(data: bytes) -> bool:
    """Check UTF-8 with Arrow, which is several times as fast as Python but gives no offset."""
    try:
        binary_array(data, np.array([0, len(data)])).cast(pa.large_string())
    except pa.ArrowInvalid:
        return False
    return True


def end_line(data: bytes) -> bytes:
    """Return `data` with a line break at its end."""
    return data if data.endswith(b"\n") else data + b"\n"


def cut_blocks(
    path: str, stream: BinaryIO, start: TextBlock, record_end: Callable[[bytes, int], int | None]
) -> Iterator[TextBlock]:
    """Cut the text of `start`, followed by the rest of `stream`, into blocks.

    `record_end(data, at_least)` returns the first end of a record past the offset `at_least`, or
    None if `data` has none.
    """
    data, line = start
    wanted, at_end = BLOCK_BYTES + BLOCK_BYTES // 8, False
    while True:
        while len(data) < wanted and not at_end:
            more = stream.read(wanted - len(data))
            data, at_end = data + more, not more
        if not data:
            return
        try:
            whole = end_line(data) if at_end else data
            end = record_end(whole, min(BLOCK_BYTES, len(whole) - 1))
            if end is None and (at_end or len(data) > MAX_RECORD_BYTES):
                raise BadText(
                    _last_record_start(whole, record_end),
                    "the record that starts here never ends"
                    + ("" if at_end else f" within {MAX_RECORD_BYTES >> 20} MiB")
                    + ". Check that its quotes are closed and that the file isn't cut short.",
                )
        except BadText as fault:
            raise fault.located(path, TextBlock(data, line)) from None
        if end is None:
            wanted = 2 * len(data)
            continue
        block = TextBlock(data[:end], line)
        yield block
        data, line = data[end:], line + count_lines(block.data)
        wanted = BLOCK_BYTES + BLOCK_BYTES // 8


def _last_record_start(data: bytes, record_end: Callable[[bytes, int], int | None]) -> int:
    """Return the offset of the record in `data` that never ends, by binary search."""
    low, high = 0, min(len(data), BLOCK_BYTES)
    while low < high:
        middle = (low + high) // 2
        end = record_end(data, middle)
        low, high = (low, middle) if end is None else (end, high)
    return low


def line_starts(data: bytes) -> np.ndarray:
    """Return each line's offset, and then the end of the last. `data` ends with a line break."""
    return np.fromiter(itertools.chain([0], map(len, io.BytesIO(data))), np.int64).cumsum()


def count_lines(data: bytes) -> int:
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n"))) or data.count(b"\r")


def in_batches(items: Iterable[T], size_of: Callable[[T], int]) -> Iterator[list[T]]:
    """Group a file's blocks as its default tasks read them, where each task begins a new batch."""
    batch, size = [], 0
    for item in items:
        batch.append(item)
        size += size_of(item)
        if len(batch) == BLOCKS_PER_BATCH or size >= files.TASK_BYTES:
            yield batch
            batch, size = [], size if size < files.TASK_BYTES else 0
    if batch:
        yield batch


def parse_ahead(
    path: str, blocks: Iterable[TextBlock], parse: Callable[[bytes], T]
) -> Iterator[tuple[TextBlock, T]]:
    """Yield each block with the result of `parse`, in order, parsing a few ahead on threads."""

    def parsed(block: TextBlock) -> T:
        try:
            return parse(block.data)
        except BadText as fault:
            raise fault.located(path, block) from None

    return run_ahead(parsed, blocks, BLOCKS_PER_BATCH)


def run_ahead(function: Callable[[S], T], items: Iterable[S], most: int) -> Iterator[tuple[S, T]]:
    """Yield each item with its result, in order, while threads work on at `most` later ones."""
    threads = min(pa.cpu_count(), most, 8)
    if threads <= 1:  # A worker's share of the cores. The item is still in the processor's cache.
        yield from ((item, function(item)) for item in items)
        return
    pending: collections.deque[Future[tuple[S, T]]] = collections.deque()
    with ThreadPoolExecutor(threads) as pool:
        for item in items:
            pending.append(pool.submit(lambda one: (one, function(one)), item))
            if len(pending) > most:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
