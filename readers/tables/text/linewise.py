"""What the readers with a row on each line share: cutting at lines, and setting bad ones aside."""

from __future__ import annotations

import bisect
import codecs
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import BinaryIO, NamedTuple, TypeVar

import numpy as np
from xxhash import xxh3_128_intdigest

from readers.base import Task
from readers.errors import DataprepError
from readers.tables.files import FileTableReader
from readers.tables.text import blocks
from readers.tables.text.blocks import (
    MAX_RECORD_BYTES,
    BadText,
    TextBlock,
    TextFile,
    end_line,
    in_batches,
    line_starts,
)


class LineBatch(NamedTuple):
    """The text of a batch of blocks, and the number of its first line.

    Attributes:
        edges: The offset of each block, and then the end of the last.
        starts: The same for the lines, as `line_starts` gives them.
    """

    data: bytes
    line: int
    edges: list[int]
    starts: np.ndarray

    def first_lines(self) -> np.ndarray:
        """Count the lines before each block, and then all of them."""
        return self.starts.searchsorted(self.edges)

    def blocks(self) -> list[TextBlock]:
        lines, spans = (self.line + self.first_lines()).tolist(), itertools.pairwise(self.edges)
        return [TextBlock(self.data[a:b], line) for (a, b), line in zip(spans, lines, strict=False)]


@dataclass
class LineFile(TextFile):
    """A surveyed file with a row on each line.

    A bad line keeps its row number, so that a ledger can name it and an update can try it again.

    Attributes:
        bad_rows: The number and the fault of each row that can't be read, in order.
        bad_lines: The hashes of those rows' lines.
    """

    bad_rows: list[tuple[int, str]] = field(default_factory=list)
    bad_lines: set[int] = field(default_factory=set)

    def cut_lines(self, stream: BinaryIO) -> Iterator[LineBatch]:
        """Cut the file's text, after any byte-order mark, into batches of whole lines."""
        head, line = stream.read(len(codecs.BOM_UTF8)), 1
        if head == codecs.BOM_UTF8:
            self.offsets[0], head = len(head), b""
        for cut in in_batches(_cut_blocks(stream, head), _size_of):
            data = b"".join(itertools.chain(*cut))
            edges = [0, *itertools.accumulate(map(_size_of, cut))]
            starts = line_starts(end_line(data))
            if edges[-1] - starts[-2] > MAX_RECORD_BYTES:
                raise DataprepError(
                    f"{self.info.path}, line {line + len(starts) - 2}: the record that starts here "
                    f"never ends within {MAX_RECORD_BYTES >> 20} MiB. Check that its quotes are "
                    "closed and that the file isn't cut short."
                )
            yield LineBatch(data, line, edges, starts)
            line += len(starts) - 1

    def note_bad_lines(
        self, block: TextBlock, check: Callable[[bytes], object], *, has_blank_rows: bool = False
    ) -> None:
        """Record the lines of the file's next block for which `check` raises `BadText`."""
        row = self.first_rows[-1]
        for number, line in enumerate(block.data.split(b"\n"), block.line):
            if has_blank_rows or line.strip():
                try:
                    check(line)
                except BadText as fault:
                    self.bad_rows.append((row, f"line {number}: {fault.problem}"))
                    self.bad_lines.add(xxh3_128_intdigest(line))
                row += 1

    def replace_bad_lines(self, data: bytes, stand_in: bytes) -> bytes:
        """Return whole lines of text with `stand_in` for each of the bad ones."""
        if not self.bad_lines:
            return data
        lines = data.removesuffix(b"\n").split(b"\n")
        is_bad = (xxh3_128_intdigest(line) in self.bad_lines for line in lines)
        kept = (stand_in if bad else line for line, bad in zip(lines, is_bad, strict=True))
        return b"\n".join(kept) + b"\n"


L = TypeVar("L", bound=LineFile)


class LinewiseReader(FileTableReader[L]):
    """A reader of a table whose lines can each be read without the others.

    Attributes:
        skips_bad_lines: Whether the survey goes on past a bad line, which is then served as an
            empty row. Whoever sets this must leave out the rows that `bad_rows` lists.
    """

    skips_bad_lines = False

    def bad_rows(self, task: Task) -> list[tuple[int, str]]:
        """Return the number and the fault of each of a task's rows that can't be read."""
        rows = self._plan.files[task.shard_name].bad_rows
        return rows[bisect.bisect(rows, (task.start,)) : bisect.bisect(rows, (task.end,))]


def _cut_blocks(stream: BinaryIO, data: bytes) -> Iterator[list[memoryview]]:
    """Yield the pieces of each block of `data` and the rest of `stream`, with no copy.

    A block ends with the line that takes it past `BLOCK_BYTES`. A line that is too long ends all.
    """
    pieces: list[memoryview] = []
    at = size = 0
    while size <= blocks.BLOCK_BYTES + MAX_RECORD_BYTES:
        end = data.find(b"\n", at + max(blocks.BLOCK_BYTES - size, 0)) + 1
        pieces.append(memoryview(data)[at : end or None])
        size += len(pieces[-1])
        if end:
            yield pieces
            pieces, at, size = [], end, 0
        elif data := stream.read(blocks.BLOCK_BYTES):
            at = 0
        else:
            break
    if size:
        yield pieces


def _size_of(pieces: list[memoryview]) -> int:
    return sum(map(len, pieces))
