"""Cheap ranges of streams that only read from their start: row groups and compressed text.

A read that follows an earlier one carries on from where that one stopped, so a process that takes
tasks in order decodes each stream once. A stream that is asked for out of order is decoded once
more, into a nameless temporary file, and served from there.
"""

from __future__ import annotations

import bisect
import collections
import functools
import logging
import os
import shutil
import tempfile
import threading
import uuid
import weakref
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import IO, NamedTuple, TypeAlias

import pyarrow as pa
import pyarrow.compute as pc

log = logging.getLogger("dataprep")

_IDLE_CURSORS = 2
_RESTARTS_BEFORE_SPILL = 2
_SPILLED_PIECE_BYTES = 256 << 10

# A stream comes in pieces of one of these types, and its positions count bytes or rows to match.
Piece: TypeAlias = bytes | pa.RecordBatch
Pieces = Callable[[], Iterator[Piece]]


@dataclass(eq=False)
class _Cursor:
    """A paused read of a stream: the current `piece`, which begins at `start`, and the `rest`."""

    key: Hashable
    rest: Iterator[Piece]
    piece: Piece = b""
    start: int = 0


class _Spilled(NamedTuple):
    """A piece in the temporary file: its position in the stream, and where its lz4 bytes lie."""

    start: int
    offset: int
    stored_size: int
    size: int
    is_rows: bool


class Replay:
    """Serves ranges of streams by key. Threads may share one, and a pickled copy starts empty."""

    def __init__(self, token: str | None = None) -> None:
        self._token = token or uuid.uuid4().hex
        self._reset()

    def _reset(self) -> None:
        self._process = os.getpid()
        self._lock = threading.Lock()
        self._idle: collections.deque[_Cursor] = collections.deque(maxlen=_IDLE_CURSORS)
        self._restarts: collections.Counter[Hashable] = collections.Counter()
        self._spilled: dict[Hashable, list[_Spilled]] = {}
        self._file: IO[bytes] | None = None
        self._has_room = True
        # Also at exit, while the modules that a suspended generator uses are still whole.
        weakref.finalize(self, self._idle.clear)

    def __reduce__(self) -> tuple[Callable[[str], Replay], tuple[str]]:
        return _replay_of_process, (self._token,)

    def read(self, key: Hashable, pieces: Pieces, start: int, end: int) -> Iterator[Piece]:
        """Yield the positions from `start` up to `end` of the stream that `pieces()` decodes."""
        if self._process != os.getpid():  # A forked child would share file positions.
            self._reset()
        with self._lock:
            cursor = None if key in self._spilled else self._take_cursor(key, pieces, start)
        if cursor is None:
            yield from self._read_spilled(self._spilled[key], start, end)
            return
        while start < end:
            if start < cursor.start + len(cursor.piece):
                part = cursor.piece[start - cursor.start : end - cursor.start]
                start += len(part)
                if start == end:  # Before the yield, since a caller may never come back.
                    with self._lock:
                        self._idle.append(cursor)
                yield part
            else:
                cursor.start += len(cursor.piece)
                if (piece := next(cursor.rest, None)) is None:
                    return
                cursor.piece = piece

    def _take_cursor(self, key: Hashable, pieces: Pieces, start: int) -> _Cursor | None:
        """Return a cursor at or before `start`, or None if the stream has now been spilled."""
        behind = [cursor for cursor in self._idle if cursor.key == key and cursor.start <= start]
        if behind:
            nearest = max(behind, key=lambda cursor: cursor.start)
            self._idle.remove(nearest)
            return nearest
        if start:
            self._restarts[key] += 1
            if self._restarts[key] > _RESTARTS_BEFORE_SPILL and self._spill(key, pieces):
                return None
        return _Cursor(key, pieces())

    def _spill(self, key: Hashable, pieces: Pieces) -> bool:
        """Decode a whole stream into the temporary file. Return False if the disk lacks room."""
        if not self._has_room:
            return False
        if self._file is None:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        file = self._file
        began, start, index = file.tell(), 0, []
        for piece in _split_pieces(pieces()):
            # Relative to what is free now, so that many processes together can't fill the disk.
            if file.tell() > shutil.disk_usage(tempfile.gettempdir()).free // 4:
                log.warning(
                    "%s has too little room for a decoded copy of the table, so reading it out "
                    "of order is slow. Convert the table first, or set TMPDIR to a larger disk.",
                    tempfile.gettempdir(),
                )
                file.truncate(began)
                self._has_room = False
                return False
            is_rows = isinstance(piece, pa.RecordBatch)
            data = _serialize_batch(piece) if is_rows else piece
            stored = pa.compress(data, "lz4")
            index.append(_Spilled(start, file.tell(), len(stored), len(data), is_rows))
            file.write(stored)
            start += len(piece)
        file.flush()
        self._spilled[key] = index
        return True

    def _read_spilled(self, index: list[_Spilled], start: int, end: int) -> Iterator[Piece]:
        assert self._file
        first = bisect.bisect_right(index, start, key=lambda entry: entry.start) - 1
        last = bisect.bisect_left(index, end, key=lambda entry: entry.start)
        for entry in index[first:last]:
            stored = os.pread(self._file.fileno(), entry.stored_size, entry.offset)
            piece = pa.decompress(stored, entry.size, "lz4", asbytes=not entry.is_rows)
            if entry.is_rows:
                piece = pa.ipc.open_stream(piece).read_next_batch()
            yield piece[max(start - entry.start, 0) : end - entry.start]


@functools.lru_cache(maxsize=4)
def _replay_of_process(token: str) -> Replay:
    """Return the `Replay` that all unpickled copies of a reader share in this process.

    Spark unpickles the reader for every task, and each copy would otherwise start its streams
    again.
    """
    return Replay(token)


def _split_pieces(pieces: Iterator[Piece]) -> Iterator[Piece]:
    """Slice pieces to about `_SPILLED_PIECE_BYTES` each, so that a short range reads little."""
    for piece in pieces:
        if isinstance(piece, bytes):
            size = len(piece)
        else:
            size = sum(_prune_dictionary(column).nbytes for column in piece.columns)
        step = max(1, len(piece) * _SPILLED_PIECE_BYTES // max(size, 1))
        for start in range(0, len(piece), step):
            yield piece[start : start + step]


def _prune_dictionary(column: pa.Array) -> pa.Array:
    """Drop a dictionary column's unused entries, which every spilled piece would store again."""
    if not pa.types.is_dictionary(column.type):
        return column
    used = column.indices.unique().drop_null().sort()
    indices = pc.index_in(column.indices, used).cast(used.type)
    return pa.DictionaryArray.from_arrays(
        indices, column.dictionary.take(used), ordered=column.type.ordered
    )


def _serialize_batch(batch: pa.RecordBatch) -> pa.Buffer:
    for index, field in enumerate(batch.schema):
        if pa.types.is_dictionary(field.type):
            batch = batch.set_column(index, field, _prune_dictionary(batch.column(index)))
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)
    return sink.getvalue()
