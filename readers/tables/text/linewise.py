"""What the readers with a row on each line share: cutting at lines, and setting bad ones aside."""

from __future__ import annotations

import bisect
import codecs
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import BinaryIO, TypeVar

from xxhash import xxh3_128_intdigest

from readers.base import Task
from readers.tables.files import FileTableReader
from readers.tables.text.blocks import BadText, TextBlock, TextFile, cut_blocks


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

    def cut_lines(self, stream: BinaryIO) -> Iterator[TextBlock]:
        """Cut the file's text, after any byte-order mark, into blocks of whole lines."""
        head = stream.read(len(codecs.BOM_UTF8))
        if head == codecs.BOM_UTF8:
            self.offsets[0], head = len(head), b""
        return cut_blocks(self.info.path, stream, TextBlock(head, 1), _line_end)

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


def _line_end(data: bytes, at_least: int) -> int | None:
    return data.find(b"\n", at_least) + 1 or None
