"""A dataset's records by number, straight from its blocks.

A window's blocks are read once, into one buffer, and checked there. Shuffling reorders only the
records' places in it, and each value is copied when it is served. From a store, the next window is
fetched while this one is served.
"""

from __future__ import annotations

import bisect
import contextlib
import functools
import itertools
import logging
import mmap
from array import array
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from readers.arrow.buffers import bytes_of, gather
from readers.datasets.dataset import DatasetReader
from readers.errors import CorruptDataError
from readers.examples.ordered import PADDING
from readers.formats.blocks import BLOCK_BYTES, Block, Buffer, Frames, Spans
from readers.formats.lookup import Held, OpenShard
from readers.formats.shard import BYTES_PER_REQUEST, ShardFile, runs_of
from readers.io import storage
from readers.io.ahead import STREAM_REQUESTS_AT_ONCE, map_ahead
from readers.loading.decoding import step_of
from readers.loading.order import RECORDS_PER_TASK, WINDOW_RECORDS, Tasks
from readers.loading.records import Records, Window

log = logging.getLogger("dataprep")

# These five decide the order of a shuffled epoch, so saved states rely on them.
_SHUFFLED_BY_RECORDS_BYTES = 2 << 20
_TASK_BYTES = 1 << 20
_FEWEST_TASKS = 64
_WINDOW_BYTES = 32 << 20
_FEWEST_TASKS_IN_WINDOW = 8

_UNSHUFFLED_LOCAL_BYTES = 4 << 20
# A dataset up to this size is kept in memory once read, by lookups and by a pass from a store.
_HELD_BYTES = 16 << 20
_SHARDS_KEPT_OPEN = 128


class _Wanted(NamedTuple):
    """Some records of one block, by their ascending numbers in it. None stands for all."""

    shard: int
    file: ShardFile
    block: Block
    rows: np.ndarray | None


# By shard and block offset: the request that brings a block, and the block's place in it.
_Requests = dict[tuple[int, int], tuple[Future[Sequence[Buffer]], int]]


class ShardRecords(Records):
    reader: DatasetReader

    def __init__(self, reader: DatasetReader, decode: bool) -> None:
        super().__init__(reader, decode)
        self._size = sum(shard.size for shard in reader.shards)
        self.is_remote = any(storage.is_remote(shard.path) for shard in reader.shards)

    @functools.cached_property
    def _open(self) -> dict[int, OpenShard]:
        return {}

    @functools.cached_property
    def _held(self) -> Held:
        return Held(4 * _HELD_BYTES if self._size <= _HELD_BYTES else 0, _HELD_BYTES)

    def suggest_index(self) -> None:
        """Say, once for a dataset, if its lookups would be much faster with `--random-access`."""
        is_indexed = all(s.random_access for m in self.reader.manifests.values() for s in m.shards)
        reads_much_more = self._size > BLOCK_BYTES > 2 * self._size / max(self.count, 1)
        if reads_much_more and not (is_indexed and self.reader.manifests):
            _suggest_index(storage.parent(self._shards[0][0]))

    def one(self, number: int) -> Any:
        return self.decoder.record(self._bytes(number)) if self._decode else self._bytes(number)

    def _bytes(self, number: int) -> bytes:
        shard = bisect.bisect_right(self._starts, number) - 1
        try:
            opened = self._open.get(shard) or self._open_shard(shard)
            return opened.record(number - self._starts[shard])
        except (CorruptDataError, FileNotFoundError):
            with self.reader.noticing_changes(self._shards[shard][0]):
                raise

    def _read(self, numbers: list[int]) -> list[bytes]:
        if not self.is_remote:
            return list(map(self._bytes, numbers))
        if len(numbers) > 1 and numbers[-1] - numbers[0] < 2 * len(numbers):
            return super()._read(numbers)
        return list(map_ahead(self._bytes, numbers))

    def _open_shard(self, shard: int) -> OpenShard:
        if len(self._open) >= _SHARDS_KEPT_OPEN:
            with contextlib.suppress(KeyError):  # Another thread has made room.
                self._open.popitem()
        opened = self._open[shard] = OpenShard(self._file(shard), self._held)
        return opened

    def _file(self, shard: int) -> ShardFile:
        return self.reader.shard_file(self._shards[shard][0])

    def _files(self, shards: Sequence[int]) -> Iterator[ShardFile]:
        return map_ahead(self._file, shards) if self.is_remote else map(self._file, shards)

    def tasks(self, shuffle: bool, records_per_task: int, window: int) -> Tasks:
        if window < WINDOW_RECORDS or not self.count:
            return Tasks(self.count, records_per_task, window)
        if not shuffle:  # The order is the same for any window, so a sample of blocks will do.
            blocks = self._file(int(np.diff(self._starts).argmax())).blocks
            size = _WINDOW_BYTES if self.is_remote else _UNSHUFFLED_LOCAL_BYTES
            window = size * sum(b.records for b in blocks) // sum(map(_weight, blocks)) + 1
        if not shuffle or records_per_task != RECORDS_PER_TASK:
            return Tasks(self.count, records_per_task, window)
        if self._size <= _SHUFFLED_BY_RECORDS_BYTES:
            return Tasks(self.count, records_per_task, window)
        return self._tasks_of_blocks(window)

    def _tasks_of_blocks(self, window: int) -> Tasks:
        """Tasks of whole blocks, so that an epoch reads each block once."""
        task_bytes = min(self._size // _FEWEST_TASKS, _TASK_BYTES)
        starts, total = [], 0
        for first, file in zip(self._starts, self._files(range(len(self._shards))), strict=False):
            size = task_bytes
            for block, start in zip(file.blocks, file.firsts, strict=False):
                if size >= task_bytes:
                    starts.append(first + start)
                    size = 0
                size, total = size + _weight(block), total + _weight(block)
        least = max(
            self.count * _WINDOW_BYTES // total,
            self.count * _FEWEST_TASKS_IN_WINDOW // len(starts),
        )
        window = least if window == WINDOW_RECORDS else max(window, least)
        return Tasks(self.count, np.array(starts), window)

    def windows(self, wanted: Iterable[np.ndarray]) -> Generator[Window]:
        buffer = _WindowBuffer()
        requests: _Requests = {}
        threads = ThreadPoolExecutor(STREAM_REQUESTS_AT_ONCE)
        try:
            plans = itertools.chain(map(self._plan, wanted), [None])
            for plan, following in itertools.pairwise(plans):
                assert plan is not None
                blocks, order = plan
                if self.is_remote:
                    needed = [blocks, following[0] if following else []]
                    requests = self._request(needed, requests, threads.submit)
                buffer.clear()
                for one in blocks:
                    try:
                        self._load(one, requests, buffer)
                    except (CorruptDataError, FileNotFoundError):
                        with self.reader.noticing_changes(one.file.path):
                            raise
                yield self._window_of(buffer.spans(order))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def _window_of(self, spans: Spans) -> Window:
        rows, columns = functools.partial(self.decoder.rows, spans), self.decoder.columns
        return Window(len(spans.starts), step_of(spans), rows, lambda at: columns(spans.part(at)))

    def _plan(self, numbers: np.ndarray) -> tuple[list[_Wanted], np.ndarray]:
        """The blocks that hold these records, and each record's place among their wanted rows."""
        numbers, order = np.unique(numbers, return_inverse=True)
        shards = list(_groups(numbers.tolist(), self._starts))
        files = self._files([shard for shard, _, _ in shards])
        plan = []
        for (shard, start, end), file in zip(shards, files, strict=True):
            in_shard = numbers[start:end] - self._starts[shard]
            for place, first, last in _groups(in_shard.tolist(), file.firsts):
                block = file.blocks[place]
                is_whole = last - first == block.records
                rows = None if is_whole else in_shard[first:last] - file.firsts[place]
                plan.append(_Wanted(shard, file, block, rows))
        return plan, order

    def _request(
        self, windows: list[list[_Wanted]], earlier: _Requests, submit: Callable[..., Any]
    ) -> _Requests:
        """The requests for these windows' blocks. Those not among the earlier ones are started."""
        requests = dict(earlier) if self._size <= _HELD_BYTES else {}
        for window in windows:
            for (shard, file), group in itertools.groupby(window, lambda one: one[:2]):
                blocks = {(shard, one.block.offset): one.block for one in group if file.is_remote}
                requests |= {key: earlier[key] for key in blocks if key in earlier}
                missing = [block for key, block in blocks.items() if key not in requests]
                for run in runs_of(missing, BYTES_PER_REQUEST):
                    request = submit(file.fetch, run)
                    requests |= {(shard, b.offset): (request, n) for n, b in enumerate(run)}
        return requests

    def _load(self, wanted: _Wanted, requests: _Requests, buffer: _WindowBuffer) -> None:
        shard, file, block, rows = wanted
        room = buffer.room(block.size)
        if file.is_remote:
            request, place = requests[shard, block.offset]
            stored = request.result()[place]
        else:
            stored = (self._open.get(shard) or self._open_shard(shard)).block(block, room)
        frames = file.locate(stored, block)
        if rows is not None:  # Don't hold a block for the sake of a few records.
            data, starts, ends = frames.spans()
            data, offsets = bytes_of(gather(data, starts[rows], ends[rows]))
            frames = Frames(data, array("q", offsets.tobytes()), 0, 0)
        buffer.add(frames, is_in_place=frames.data is room)


class _WindowBuffer:
    """Memory for one window after another. Its pages cost nothing until they are written to."""

    def __init__(self) -> None:
        self._memory = _allocate(2 * _WINDOW_BYTES)
        self.clear()

    def clear(self) -> None:
        self._size = 0
        self._bounds = array("q")
        # For each block: its place here, its framing, and how many of the bounds are its own.
        self._blocks: list[tuple[int, int, int, int]] = []

    def room(self, size: int) -> memoryview:
        """Where the next `size` bytes go."""
        if (needed := self._size + size + PADDING) > len(self._memory):
            used, self._memory = memoryview(self._memory)[: self._size], _allocate(2 * needed)
            self._memory[: self._size] = used
        return memoryview(self._memory)[self._size : self._size + size]

    def add(self, frames: Frames, is_in_place: bool) -> None:
        data, bounds, before, after = frames
        if not is_in_place:
            self.room(len(data))[:] = data
        self._bounds += bounds
        self._blocks.append((self._size, before, after, len(bounds)))
        self._size += len(data)

    def spans(self, order: np.ndarray) -> Spans:
        """The records that were added, each given by its place among them."""
        place, before, after, counts = np.array(self._blocks, np.int64).reshape(-1, 4).T
        block = np.arange(len(counts)).repeat(counts - 1)[order]
        bounds, first = np.array(self._bounds, np.int64), order + block
        starts = bounds[first] + (place + before)[block]
        return Spans(self._memory, starts, bounds[first + 1] + (place - after)[block])


def _allocate(size: int) -> mmap.mmap:
    # Unlike a bytearray's or an array's, the slices of a map are bytes: one copy makes a value.
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):  # Only Linux has them, and not always.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def _weight(block: Block) -> int:
    """About the memory that a block takes, compressed or not."""
    return max(block.size, BLOCK_BYTES)


def _groups(numbers: list[int], firsts: list[int]) -> Iterator[tuple[int, int, int]]:
    """Each range between `firsts` that holds some of the sorted `numbers`, and their slice."""
    at = 0
    while at < len(numbers):
        which = bisect.bisect_right(firsts, numbers[at]) - 1
        after = bisect.bisect_left(numbers, firsts[which + 1], at)
        yield which, at, after
        at = after


@functools.cache
def _suggest_index(folder: str) -> None:
    log.warning(
        "Each lookup in %s reads a whole block of records. A copy made with `dataprep convert "
        "SOURCE OUT --random-access` reads only the record, which is many times faster.",
        folder,
    )
