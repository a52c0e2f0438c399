"""A reader's records by number, counting through its shards: one at a time, or window by window.

A *window* is a run of records that are in memory together, in the order in which they are served.
"""

from __future__ import annotations

import bisect
import copy
import functools
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from readers.arrow.buffers import offsets_from
from readers.base import Reader, Task, check_count
from readers.examples.ordered import PADDING
from readers.formats.blocks import Spans
from readers.loading import decoding
from readers.loading.columns import Columns, concatenate, objects, take
from readers.loading.order import Tasks

# Records this close are read together, since they nearly always share a block.
_NEIGHBOURS = 8


class Window(NamedTuple):
    """`rows` gives all its records, and `columns` a slice of them, best one of `step` records.

    They are valid until the next window is asked for. What they gave stays so.
    """

    size: int
    step: int
    rows: Callable[[], Iterable[Any]]
    columns: Callable[[slice], Columns]


class Records:
    """Works with any reader. `ShardRecords` is the faster way for datasets."""

    def __init__(self, reader: Reader, decode: bool) -> None:
        self.reader, self._decode = reader, decode
        shards = [(name, *span) for name, span in reader.create_shards().items() if span[1]]
        self._shards = [(name, first) for name, first, _ in shards]
        self._starts = [0, *itertools.accumulate(count for _, _, count in shards)]
        self.count, self.is_remote = self._starts[-1], False

    def __getstate__(self) -> dict[str, Any]:
        """Without what `cached_property` holds, such as open files."""
        return {name: value for name, value in vars(self).items() if not hasattr(type(self), name)}

    @functools.cached_property
    def decoder(self) -> decoding.Decoder:
        """For records that are bytes."""
        schema = self.reader.metadata.schema
        if not self._decode:
            return decoding.Decoder()
        return decoding.SchemalessDecoder() if schema is None else decoding.ExampleDecoder(schema)

    def one(self, number: int) -> Any:
        return self.many([number])[0]

    def many(self, numbers: list[int]) -> list[Any]:
        """Records in any order. A repeat is a copy, since transforms often change theirs."""
        wanted = sorted(set(numbers))
        by_number = dict(zip(wanted, self._ascending(wanted) if wanted else [], strict=True))
        unused = dict(by_number)
        return [unused.pop(n) if n in unused else copy.deepcopy(by_number[n]) for n in numbers]

    def tasks(self, shuffle: bool, records_per_task: int, window: int) -> Tasks:
        """How a stream is best cut, given the options that its user chose or left alone."""
        return Tasks(self.count, records_per_task, window)

    def windows(self, wanted: Iterable[np.ndarray]) -> Generator[Window]:
        """A window for each array of numbers. It may ask for the next array ahead of time."""
        for numbers in wanted:
            yield self._window(numbers)

    def _window(self, numbers: np.ndarray) -> Window:
        columns = functools.cache(lambda: self._columns(numbers))
        rows = functools.partial(self.many, numbers.tolist())
        return Window(len(numbers), len(numbers), rows, lambda part: take(columns(), part))

    @property
    def _decodes_table(self) -> bool:
        is_table = self.reader.metadata.arrow_schema is not None
        return self._decode and is_table and not getattr(self.reader, "as_vector", False)

    def _ascending(self, numbers: list[int]) -> list[Any]:
        records = self._read(numbers)
        return self.decoder.records(records) if isinstance(records[0], bytes) else records

    def _read(self, numbers: list[int]) -> list[Any]:
        records = []
        for task, places in self._runs(numbers):
            if self._decodes_table:
                batches = self.reader.read_batches(task)
                run = [row for batch in batches for row in decoding.table_rows(batch)]
            else:
                run = list(self.reader.read_records(task))
            check_count(task, len(run))
            records += [run[place] for place in places]
        return records

    def _columns(self, numbers: np.ndarray) -> Columns:
        wanted, order = np.unique(numbers, return_inverse=True)
        if self._decodes_table:
            runs = [(self._table_run(*run), len(run[1])) for run in self._runs(wanted.tolist())]
            return take(concatenate(runs), order)
        records = self._read(wanted.tolist())
        if isinstance(records[0], bytes):
            bounds = offsets_from(np.fromiter(map(len, records), np.int64))
            data = b"".join([*records, bytes(PADDING)])
            return self.decoder.columns(Spans(data, bounds[order], bounds[order + 1]))
        is_vector = getattr(self.reader, "as_vector", False)
        return (np.stack(records) if is_vector else objects(records))[order]

    def _table_run(self, task: Task, places: list[int]) -> Columns:
        batches = [(decoding.table_columns(b), len(b)) for b in self.reader.read_batches(task)]
        check_count(task, sum(count for _, count in batches))
        return take(concatenate(batches), np.array(places))

    def _runs(self, numbers: list[int]) -> Iterator[tuple[Task, list[int]]]:
        """Tasks that hold the sorted `numbers`, each with their places in it."""
        at = 0
        while at < len(numbers):
            shard = bisect.bisect_right(self._starts, numbers[at]) - 1
            after = at + 1
            while after < len(numbers) and numbers[after] < min(
                numbers[after - 1] + _NEIGHBOURS, self._starts[shard + 1]
            ):
                after += 1
            name, first = self._shards[shard]
            places = [number - numbers[at] for number in numbers[at:after]]
            start = first + numbers[at] - self._starts[shard]
            yield Task(name, start, start + places[-1] + 1), places
            at = after
