"""A reader's records by number, counting through its shards: one at a time, or window by window.

A *window* is a run of records that are in memory together, in the order in which they are served.
"""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from readers.arrow.buffers import offsets_from
from readers.base import Reader, Task, check_count
from readers.datasets.dataset import DatasetReader
from readers.examples.ordered import PADDING
from readers.files.base import FileReader
from readers.formats.blocks import Block, Spans
from readers.loading import decoding
from readers.loading.columns import Columns, concatenate, objects, take
from readers.loading.order import TaskCut

# Records this close are read together, since they nearly always share a block.
_NEIGHBOURS = 8
WINDOW_BYTES = 32 << 20
# A row of Python objects takes far more memory than its values do in Arrow.
_MAX_WINDOW_ROWS = 1 << 16
_PROBED_RECORDS = 32
# Any range of records or files is cheap to read. A table pays for each start, so it gets few.
_TASKS_PER_WINDOW = {True: 256, False: 32}
_MAX_TASKS = 1 << 22


def record_bytes(reader: Reader) -> float:
    """Estimate the size of a record in memory from the start of a few shards."""
    shards = [(name, span) for name, span in reader.create_shards().items() if span[1]]
    probed = dict(shards[:1] + shards[len(shards) // 2 :][:1] + shards[-1:])
    tasks = [Task(name, at, at + min(n, _PROBED_RECORDS)) for name, (at, n) in probed.items()]
    batches = [batch for task in tasks for batch in reader.read_batches(task)]
    return max(sum(batch.nbytes for batch in batches) / max(sum(map(len, batches)), 1), 1)


def task_length(reader: Reader, records: int, window: int, asked: int | None) -> int:
    """Choose the number of records in a task, unless the user `asked` for one."""
    tasks = _TASKS_PER_WINDOW[isinstance(reader, DatasetReader | FileReader)]
    chosen = asked or (1 if records <= window else window // tasks)
    return max(chosen, records // _MAX_TASKS + 1)


class ShardMap:
    """Finds records in a reader's shards by their numbers, which count through all the shards."""

    def __init__(self, shards: Mapping[str, tuple[int, int]]) -> None:
        filled = {name: span for name, span in shards.items() if span[1]}
        self.names, self._firsts = list(filled), [first for first, _ in filled.values()]
        self.starts = [0, *itertools.accumulate(count for _, count in filled.values())]
        self._starts = np.array(self.starts)

    def tasks(self, numbers: np.ndarray, gap: int = 1) -> Iterator[tuple[Task, np.ndarray]]:
        """Yield tasks that hold the ascending `numbers`, each with those records' places in it.

        Records of one shard that are at most `gap` apart share a task.
        """
        shards = self._starts.searchsorted(numbers, "right") - 1
        breaks = np.flatnonzero((np.diff(numbers) > gap) | (np.diff(shards) > 0)) + 1
        for at, after in itertools.pairwise([0, *breaks.tolist(), len(numbers)]):
            shard, places = shards[at], numbers[at:after] - numbers[at]
            start = self._firsts[shard] + int(numbers[at]) - self.starts[shard]
            yield Task(self.names[shard], start, start + int(places[-1]) + 1), places


class LoadedWindow(NamedTuple):
    """Records that are in memory together. The functions are valid until the next window loads.

    Attributes:
        size: The number of records.
        step: How many records are best decoded together.
        rows: Gives all the records, one at a time.
        columns: Gives a slice of the records as a batch.
    """

    size: int
    step: int
    rows: Callable[[], Iterable[Any]]
    columns: Callable[[slice], Columns]


class ReaderRecords:
    """Any reader's records by number. `ShardRecords` is the faster way for datasets."""

    def __init__(self, reader: Reader, decode: bool) -> None:
        self.reader, self.decodes = reader, decode
        self._map = ShardMap(reader.create_shards())
        self.count, self.stored_bytes = self._map.starts[-1], 0
        self._window_records = 1

    def __getstate__(self) -> dict[str, Any]:
        """Leave out what `cached_property` holds, such as open files, but for the costly index."""
        cached = vars(ReaderRecords).keys() | vars(type(self)).keys()
        return {name: vars(self)[name] for name in vars(self).keys() - (cached - {"block_firsts"})}

    @functools.cached_property
    def decoder(self) -> decoding.Decoder:
        """The decoder of records that are bytes."""
        schema = self.reader.metadata.schema
        if not self.decodes:
            return decoding.Decoder()
        return decoding.SchemalessDecoder() if schema is None else decoding.ExampleDecoder(schema)

    def one(self, number: int) -> Any:
        """Read one record."""
        return self.many([number])[0]

    def many(self, numbers: list[int], gap: int = _NEIGHBOURS) -> list[Any]:
        """Read records in any order. A repeat is a copy, since transforms often change theirs."""
        wanted = sorted(set(numbers))
        by_number = dict(zip(wanted, self._ascending(wanted, gap) if wanted else [], strict=True))
        unused = dict(by_number)
        return [unused.pop(n) if n in unused else copy.deepcopy(by_number[n]) for n in numbers]

    def cut(self, shuffle: bool, records_per_task: int | None, window: int | None) -> TaskCut:
        """Cut the records for streaming. An option that is None is chosen from their size."""
        if window is None:
            # A copy does the reading, or forked loader workers would share what it opens.
            size = record_bytes(copy.deepcopy(self.reader))
            window = min(int(WINDOW_BYTES / size) + 1, _MAX_WINDOW_ROWS)
        self._window_records = min(window, self.count)
        length = task_length(self.reader, self.count, window, records_per_task)
        return TaskCut(self.count, length, window)

    def blocks(self) -> Iterator[Sequence[Block]]:
        """Yield each shard's blocks. Only a dataset has any."""
        return iter(())

    @functools.cached_property
    def block_firsts(self) -> np.ndarray:
        """The number of each block's first record."""
        counts = (block.records for blocks in self.blocks() for block in blocks)
        return offsets_from(np.fromiter(counts, np.int64))[:-1]

    def windows(self, wanted: Iterable[np.ndarray]) -> Generator[LoadedWindow]:
        """Load a window for each array of record numbers. Arrays may be taken ahead of need."""
        for numbers in wanted:
            yield self._window(numbers)

    def _window(self, numbers: np.ndarray) -> LoadedWindow:
        # A worker that has only part of a window has a thin sample of each task's records.
        gap = _NEIGHBOURS * max(self._window_records // max(len(numbers), 1), 1)
        columns = functools.cache(lambda: self._columns(numbers, gap))
        rows = functools.partial(self.many, numbers.tolist(), gap)
        return LoadedWindow(len(numbers), len(numbers), rows, lambda part: take(columns(), part))

    @property
    def _decodes_table(self) -> bool:
        is_table = self.reader.metadata.arrow_schema is not None
        return self.decodes and is_table and not getattr(self.reader, "as_vector", False)

    def _ascending(self, numbers: list[int], gap: int) -> list[Any]:
        records = self._read(numbers, gap)
        return self.decoder.records(records) if isinstance(records[0], bytes) else records

    def _read(self, numbers: list[int], gap: int) -> list[Any]:
        records = []
        for task, places in self._map.tasks(np.array(numbers), gap):
            if self._decodes_table:
                batches = self.reader.read_batches(task)
                run = [row for batch in batches for row in decoding.table_rows(batch)]
            else:
                run = list(self.reader.read_records(task))
            check_count(task, len(run))
            records += [run[place] for place in places.tolist()]
        return records

    def _columns(self, numbers: np.ndarray, gap: int) -> Columns:
        wanted, order = np.unique(numbers, return_inverse=True)
        if self._decodes_table:
            runs = [(self._table_run(*run), len(run[1])) for run in self._map.tasks(wanted, gap)]
            return take(concatenate(runs), order)
        records = self._read(wanted.tolist(), gap)
        if isinstance(records[0], bytes):
            bounds = offsets_from(np.fromiter(map(len, records), np.int64))
            data = b"".join([*records, bytes(PADDING)])
            return self.decoder.columns(Spans(data, bounds[order], bounds[order + 1]))
        is_vector = getattr(self.reader, "as_vector", False)
        return (np.stack(records) if is_vector else objects(records))[order]

    def _table_run(self, task: Task, places: np.ndarray) -> Columns:
        batches = [(decoding.table_columns(b), len(b)) for b in self.reader.read_batches(task)]
        check_count(task, sum(count for _, count in batches))
        return take(concatenate(batches), places)
