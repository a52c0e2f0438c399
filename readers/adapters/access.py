"""Any reader's records by number: a Grain source, and a PyTorch map-style dataset."""

from __future__ import annotations

import bisect
import copy
import itertools
import operator
from collections.abc import Iterable, Iterator
from typing import Any, SupportsIndex

from readers.base import Task, check_count
from readers.registry import Source, open_reader

# Records this close are read together, since they nearly always share a block.
_NEIGHBOURS = 8


class RandomAccess:
    """`len(records)` and `records[i]`, counting through the shards in order.

    decode: give each record as a dict of numpy values, instead of as bytes or Python values.
    Other keywords go to `open_reader`. This pickles, and threads may share it.
    """

    def __init__(self, source: Source, *, decode: bool = False, **options: Any) -> None:
        self.reader = open_reader(source, **options)
        self._decode = decode
        shards = [(name, *span) for name, span in self.reader.create_shards().items() if span[1]]
        self._shards = [(name, first) for name, first, _ in shards]
        self._starts = [0, *itertools.accumulate(count for _, _, count in shards)]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: SupportsIndex) -> Any:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Iterable[SupportsIndex]) -> list[Any]:
        """Several records, read and decoded together. A PyTorch `DataLoader` calls this."""
        numbers = [self._number(index) for index in indices]
        wanted = sorted(set(numbers))
        records = self._read(wanted) if wanted else []
        by_number = dict(zip(wanted, records, strict=True))
        unused = dict(by_number)
        # A repeat is a copy, since transforms often change a record in place.
        return [unused.pop(n) if n in unused else copy.deepcopy(by_number[n]) for n in numbers]

    _getitems = __getitems__  # Grain's name for it.

    def __iter__(self) -> Iterator[Any]:
        for start in range(0, len(self), 256):
            yield from self._read(list(range(start, min(start + 256, len(self)))))

    def __repr__(self) -> str:
        # Grain compares this text before it restores a checkpoint.
        return f"RandomAccess({len(self)} records, fingerprint {self.reader.fingerprint()})"

    def _number(self, index: SupportsIndex) -> int:
        number = operator.index(index)
        if not -len(self) <= number < len(self):
            raise IndexError(f"There are {len(self)} records, so none has the number {number}.")
        return number % len(self)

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

    def _read(self, numbers: list[int]) -> list[Any]:
        from readers.adapters.decoding import decode_examples, decode_rows

        reader = self.reader
        is_table = reader.metadata.arrow_schema is not None
        is_vector = getattr(reader, "as_vector", False)
        records = []
        for task, places in self._runs(numbers):
            if self._decode and is_table and not is_vector:
                run = [row for batch in reader.read_batches(task) for row in decode_rows(batch)]
            else:
                run = list(reader.read_records(task))
            check_count(task, len(run))
            records += [run[place] for place in places]
        if self._decode and isinstance(records[0], bytes):
            return decode_examples(records, reader.metadata.schema)
        return records
