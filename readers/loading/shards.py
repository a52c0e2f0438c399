"""A dataset's records by number, straight from its blocks.

A window's blocks are read once, into one buffer, and checked there. Shuffling reorders only the
records' places in it, and each value is copied when it is served. `direct` saves that copy for
large values. From a store, the next window is fetched while this one is served, in requests that
also bring the adjacent blocks of later windows.
"""

from __future__ import annotations

import bisect
import collections
import contextlib
import functools
import itertools
import logging
import sys
from array import array
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

from readers.arrow.buffers import bytes_of, gather, offsets_from
from readers.datasets.dataset import DatasetReader
from readers.errors import CorruptDataError
from readers.formats.blocks import BLOCK_BYTES, Block, Buffer, Frames, Spans
from readers.formats.lookup import Held, OpenShard
from readers.formats.shard import BYTES_PER_REQUEST, ShardFile, runs_of
from readers.io import storage
from readers.io.ahead import STREAM_REQUESTS_AT_ONCE, map_ahead
from readers.io.allocator import keep_freed_memory
from readers.loading import direct
from readers.loading.decoding import step_of
from readers.loading.order import ADJACENT_TASKS, TaskCut
from readers.loading.records import WINDOW_BYTES, LoadedWindow, ReaderRecords, task_length
from readers.loading.window_buffer import WantedBlock, WindowBuffer

log = logging.getLogger("dataprep")

Read = TypeVar("Read")

# A window holds at least this many blocks, however large another tool made them.
_FEWEST_BLOCKS_IN_WINDOW = 8
_UNSHUFFLED_LOCAL_BYTES = 4 << 20
# From a store: this window, the next, and all that may hold a block adjacent to one of theirs.
_WINDOWS_PLANNED = ADJACENT_TASKS + 3
# A dataset up to this size is kept in memory once lookups have read it.
_HELD_BYTES = 16 << 20
_SHARDS_KEPT_OPEN = 128


# By shard and block offset: the request that brings a block, and the block's place in it.
_Requests = dict[tuple[int, int], tuple[Future[Sequence[Buffer]], int]]


class ShardRecords(ReaderRecords):
    """A dataset's records by number, read from its blocks without Arrow."""

    reader: DatasetReader

    def __init__(self, reader: DatasetReader, decode: bool) -> None:
        super().__init__(reader, decode)
        self._starts, self._tries_direct = self._map.starts, True
        self.stored_bytes = sum(shard.size for shard in reader.shards)
        self.is_remote = any(storage.is_remote(shard.path) for shard in reader.shards)

    @functools.cached_property
    def _open(self) -> dict[int, OpenShard]:
        return {}

    @functools.cached_property
    def _held(self) -> Held:
        return Held(4 * _HELD_BYTES if self.stored_bytes <= _HELD_BYTES else 0, _HELD_BYTES)

    def suggest_index(self) -> None:
        """Warn, once for a dataset, if `--random-access` would make its lookups much faster."""
        is_indexed = all(s.random_access for m in self.reader.manifests.values() for s in m.shards)
        reads_much_more = (
            self.stored_bytes > BLOCK_BYTES > 2 * self.stored_bytes / max(self.count, 1)
        )
        if reads_much_more and not (is_indexed and self.reader.manifests):
            _suggest_index(storage.parent(self._map.names[0]))

    def one(self, number: int) -> Any:
        return self.decoder.record(self._bytes(number)) if self.decodes else self._bytes(number)

    def _bytes(self, number: int) -> bytes:
        shard = bisect.bisect_right(self._starts, number) - 1
        try:
            opened = self._open.get(shard) or self._open_shard(shard)
            return opened.record(number - self._starts[shard])
        except (CorruptDataError, OSError):
            number -= self._starts[shard]
            return self._reopened(shard, lambda opened: opened.record(number))

    def _reopened(self, shard: int, read: Callable[[OpenShard], Read]) -> Read:
        """Repeat a failed read, on a shard that a commit may have moved aside."""
        return self.reader.with_shard(
            self._map.names[shard], lambda file: read(self._open_shard(shard, file))
        )

    def _read(self, numbers: list[int], gap: int) -> list[bytes]:
        if not self.is_remote:
            return list(map(self._bytes, numbers))
        if len(numbers) > 1 and numbers[-1] - numbers[0] < 2 * len(numbers):
            return super()._read(numbers, gap)
        return list(map_ahead(self._bytes, numbers))

    def _opened(self, shard: int) -> OpenShard:
        return self._open.get(shard) or self._open_shard(shard)

    def _open_shard(self, shard: int, file: ShardFile | None = None) -> OpenShard:
        if len(self._open) >= _SHARDS_KEPT_OPEN:
            with contextlib.suppress(KeyError):  # Another thread has made room.
                self._open.popitem()
        opened = self._open[shard] = OpenShard(file or self._file(shard), self._held)
        return opened

    def _file(self, shard: int) -> ShardFile:
        return self.reader.shard_file(self._map.names[shard])

    def _files(self, shards: Sequence[int]) -> Iterator[ShardFile]:
        return self.reader.shard_files([self._map.names[shard] for shard in shards])

    def cut(self, shuffle: bool, records_per_task: int | None, window: int | None) -> TaskCut:
        """Make a task of each block where that mixes well, so that no block is read often."""
        if not self.count:
            return TaskCut(0, 1, 1)
        if not shuffle:  # The order is the same for any window, so one shard's blocks will do.
            blocks = self._file(int(np.diff(self._starts).argmax())).blocks
            size = WINDOW_BYTES if self.is_remote else _UNSHUFFLED_LOCAL_BYTES
            fitting = size * sum(b.records for b in blocks) // sum(map(_weight, blocks)) + 1
            return TaskCut(self.count, self.count, window or fitting)
        sizes = ((b.records, _weight(b)) for blocks in self.blocks() for b in blocks)
        counts, weights = np.fromiter(sizes, (np.int64, 2)).T
        self.block_firsts = offsets_from(counts)[:-1]
        least = self.count * _FEWEST_BLOCKS_IN_WINDOW // len(counts)
        window = window or max(self.count * WINDOW_BYTES // int(weights.sum()), least)
        if records_per_task is None and least <= window < self.count:
            return TaskCut(self.count, self.block_firsts, window)
        length = task_length(self.reader, self.count, window, records_per_task)
        return TaskCut(self.count, length, window)

    def blocks(self) -> Iterator[Sequence[Block]]:
        return (file.blocks for file in self._files(range(len(self._map.names))))

    def windows(self, wanted: Iterable[np.ndarray]) -> Generator[LoadedWindow]:
        keep_freed_memory()
        buffer, is_exiting = WindowBuffer(), sys.is_finalizing
        loader = direct.DirectLoader(
            self.decoder, buffer, self._opened, lambda one: self._load(one, requests, buffer)
        )
        requests: _Requests = {}
        threads = ThreadPoolExecutor(STREAM_REQUESTS_AT_ONCE)
        plans = map(self._plan, wanted)
        coming = collections.deque(
            itertools.islice(plans, _WINDOWS_PLANNED if self.is_remote else 1)
        )
        try:
            while coming:
                if self.is_remote:
                    requests = self._request([plan[0] for plan in coming], requests, threads)
                blocks, order = coming.popleft()
                if not (window := self._read_directly(loader, blocks, order)):
                    buffer.clear()
                    for one in blocks:
                        self._load(one, requests, buffer)
                    window = self._window_of(buffer.spans(order))
                yield window
                coming.extend(itertools.islice(plans, 1))
        finally:
            if not is_exiting():  # By then the threads have ended, and their modules may be gone.
                threads.shutdown(wait=False, cancel_futures=True)

    def _read_directly(
        self, loader: direct.DirectLoader, blocks: list[WantedBlock], order: np.ndarray
    ) -> LoadedWindow | None:
        """Try the way with one copy. After a failure the usual way reads, and reports any fault."""
        if not (self._tries_direct and self.decoder.has_payloads):
            return None
        window = None
        with contextlib.suppress(CorruptDataError, OSError):
            if not loader.suits(blocks):
                return None
            window = loader.window(blocks, order)
        self._tries_direct = window is not None
        return window

    def _window_of(self, spans: Spans) -> LoadedWindow:
        rows = functools.partial(self.decoder.rows, spans)
        parts = functools.cache(lambda: self.decoder.parts(spans))
        return LoadedWindow(len(spans.starts), step_of(spans), rows, lambda at: parts()(at))

    def _plan(self, numbers: np.ndarray) -> tuple[list[WantedBlock], np.ndarray]:
        """Find the blocks that hold `numbers`, and each record's place among the wanted rows."""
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
                plan.append(WantedBlock(shard, file, block, rows))
        return plan, order

    def _request(
        self, windows: list[list[WantedBlock]], earlier: _Requests, threads: ThreadPoolExecutor
    ) -> _Requests:
        """Request the blocks of the first two windows, with adjacent blocks of the later ones.

        The result holds the new requests, and the `earlier` ones that these windows still need.
        """
        needed = {(one.shard, one.block.offset): one for window in windows for one in window}
        requests = {key: earlier[key] for key in earlier if key in needed}
        soon = {(one.shard, one.block.offset): 1 for one in itertools.chain(*windows[1:2])}
        soon |= {(one.shard, one.block.offset): 0 for one in windows[0]}
        missing = (needed[key] for key in sorted(needed.keys() - requests.keys()))
        runs = [
            (min(soon.get((shard, block.offset), 2) for block in run), shard, file, run)
            for (shard, file), group in itertools.groupby(missing, lambda one: one[:2])
            if file.is_remote
            for run in runs_of((one.block for one in group), BYTES_PER_REQUEST)
        ]
        for window, shard, file, run in sorted(runs, key=lambda one: one[0]):
            if window < 2:
                request = threads.submit(file.fetch, run)
                requests |= {(shard, block.offset): (request, n) for n, block in enumerate(run)}
        return requests

    def _load(self, wanted: WantedBlock, requests: _Requests, buffer: WindowBuffer) -> None:
        shard, file, block, rows = wanted
        room = buffer.room(block.size)
        try:
            if file.is_remote:
                request, place = requests[shard, block.offset]
                stored = request.result()[place]
            else:
                stored = self._opened(shard).block(block, room)
        except (CorruptDataError, OSError):
            stored = self._reopened(shard, lambda opened: opened.block(block, room))
        frames = file.locate(stored, block)
        if rows is not None:  # Don't hold a block for the sake of a few records.
            data, starts, ends = frames.spans()
            data, offsets = bytes_of(gather(data, starts[rows], ends[rows]))
            frames = Frames(data, array("q", offsets.tobytes()), 0, 0)
        buffer.add(frames, is_in_place=frames.data is room)


def _weight(block: Block) -> int:
    """Estimate the memory that a block takes once it is decompressed."""
    return max(block.size, BLOCK_BYTES)


def _groups(numbers: list[int], firsts: list[int]) -> Iterator[tuple[int, int, int]]:
    """Yield each range between `firsts` that holds sorted `numbers`, with those numbers' slice."""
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
