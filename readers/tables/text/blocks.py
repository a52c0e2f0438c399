"""Text tables as blocks of whole records: cut once, then read by their offsets."""

from __future__ import annotations

import collections
import contextlib
import itertools
from array import array
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import pyarrow as pa

from readers.errors import DataprepError
from readers.files.stored import StoredFile
from readers.io.compressed import compression_of
from readers.tables.files import TableFile
from readers.tables.replay import Replay

BLOCK_BYTES = 256 << 10
BLOCKS_PER_BATCH = 16
MAX_RECORD_BYTES = 256 << 20

T = TypeVar("T")


class Block(NamedTuple):
    """Whole records, and the number of the line that they start on."""

    data: bytes
    line: int

    def line_at(self, offset: int) -> int:
        return self.line + _count_lines(self.data[:offset])


class BadText(Exception):
    """A fault at an offset in some text. Whoever knows the file and the line reports it."""

    def __init__(self, offset: int, problem: str) -> None:
        self.offset, self.problem = offset, problem

    def located(self, path: str, block: Block) -> DataprepError:
        return DataprepError(f"{path}, line {block.line_at(self.offset)}: {self.problem}")


@dataclass
class TextFile(TableFile):
    """A part is a block. `offsets` are the blocks' edges in the file's inflated UTF-8 text."""

    offsets: array[int] = field(default_factory=lambda: array("q", [0]))
    encoding: str = "utf-8"
    seekable: bool = True

    @classmethod
    def begin(cls, info: StoredFile, encoding: str) -> Any:
        """A file with no blocks yet."""
        with info.open(buffered=False, seeks=False) as file:
            seekable = encoding == "utf-8" and not (info.is_stream or compression_of(file.read(10)))
        rows, sizes = array("q", [0]), array("q")
        return cls(info, pa.schema([]), rows, sizes, encoding=encoding, seekable=seekable)

    def add_block(self, size: int, rows: int) -> None:
        self.offsets.append(self.offsets[-1] + size)
        self.first_rows.append(self.first_rows[-1] + rows)
        self.sizes.append(size)

    def read(
        self, start: int, end: int, replay: Replay, parse: Callable[[list[bytes]], pa.Table]
    ) -> Iterator[pa.Table]:
        """Rows `start` up to `end`, from `parse` of the blocks that hold them."""
        self.info.check_unchanged()
        parts = self.parts(start, end)
        for first in parts[::BLOCKS_PER_BATCH]:
            after = min(first + BLOCKS_PER_BATCH, parts.stop)
            table = parse(self._blocks(self.offsets[first : after + 1], replay))
            base = self.first_rows[first]
            if table.num_rows != self.first_rows[after] - base:
                raise DataprepError(
                    f"{self.info.path} was changed during the job. "
                    "Run the job again once the file is finished."
                )
            yield table[max(start - base, 0) : end - base].combine_chunks()

    def _blocks(self, edges: array[int], replay: Replay) -> list[bytes]:
        begin, end = edges[0], edges[-1]
        if self.seekable:
            with self.info.open(buffered=False) as file:
                file.seek(begin)
                data = file.read(end - begin)
        else:
            data = b"".join(replay.read(self.info, self._pieces, begin, end))
        return [data[a - begin : b - begin] for a, b in itertools.pairwise(edges)]

    def _pieces(self) -> Iterator[bytes]:
        # Pieces end where blocks do, so the next task finds its first block still at hand.
        with self.open() as stream:
            for start, end in itertools.pairwise([0, *self.offsets]):
                yield stream.read(end - start)

    @contextlib.contextmanager
    def open(self) -> Iterator[Any]:
        """The inflated text as UTF-8, from its start."""
        with self.info.open_inflated() as file:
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
    try:
        if not data.isascii():
            data.decode()
    except UnicodeDecodeError as error:
        raise BadText(
            error.start,
            f"byte {data[error.start]:#04x} isn't UTF-8. Save the file as UTF-8, or name its "
            "encoding with the reader option encoding=cp1252, encoding=utf-16 or the like.",
        ) from None


def end_line(data: bytes) -> bytes:
    return data if data.endswith(b"\n") else data + b"\n"


def cut_blocks(
    path: str, stream: Any, start: Block, record_end: Callable[[bytes, int], int | None]
) -> Iterator[Block]:
    """Cut `start` and the rest of `stream` into blocks.

    `record_end(data, at_least)` is the first end of a record past `at_least`, if `data` has one.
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
            raise fault.located(path, Block(data, line)) from None
        if end is None:
            wanted = 2 * len(data)
            continue
        block = Block(data[:end], line)
        yield block
        data, line = data[end:], line + _count_lines(block.data)
        wanted = BLOCK_BYTES + BLOCK_BYTES // 8


def _last_record_start(data: bytes, record_end: Callable[[bytes, int], int | None]) -> int:
    low, high = 0, min(len(data), BLOCK_BYTES)
    while low < high:
        middle = (low + high) // 2
        end = record_end(data, middle)
        low, high = (low, middle) if end is None else (end, high)
    return low


def _count_lines(data: bytes) -> int:
    return data.count(b"\n") or data.count(b"\r")


def parse_ahead(
    path: str, blocks: Iterable[Block], parse: Callable[[bytes], T]
) -> Iterator[tuple[Block, T]]:
    """Each block with its parsed form, in order. Arrow parses a few ahead, on threads."""
    threads = min(pa.cpu_count(), 8)
    pending: collections.deque[tuple[Block, Future[T]]] = collections.deque()

    def oldest() -> tuple[Block, T]:
        block, future = pending.popleft()
        try:
            return block, future.result()
        except BadText as fault:
            raise fault.located(path, block) from None

    with ThreadPoolExecutor(threads) as pool:
        for block in blocks:
            pending.append((block, pool.submit(parse, block.data)))
            if len(pending) > BLOCKS_PER_BATCH:
                yield oldest()
        while pending:
            yield oldest()
