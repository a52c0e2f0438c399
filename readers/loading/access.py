"""Any reader's records by number: a Grain source, and a PyTorch map-style dataset."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, SupportsIndex

import numpy as np

from readers.datasets.dataset import DatasetReader
from readers.datasets.folder_keys import with_folder_keys
from readers.inventory.split_folders import check_one_split
from readers.loading.records import ReaderRecords
from readers.loading.shards import ShardRecords
from readers.loading.stream import rows_of
from readers.registry import Source, open_reader


def open_records(
    adapter: str, source: Source, decode: bool, options: dict[str, Any]
) -> ReaderRecords:
    """Open a source's records for the class named `adapter`."""
    if options.get("split", "") is None:
        options = {name: value for name, value in options.items() if name != "split"}
    reader = open_reader(source, **options)
    check_one_split(reader, adapter)
    reader = with_folder_keys(reader) if decode else reader
    # A subclass may serve other records than its shards hold.
    if isinstance(reader, DatasetReader) and all(
        getattr(type(reader), name) is getattr(DatasetReader, name)
        for name in ("create_shards", "read_records", "read_batches")
    ):
        return ShardRecords(reader, decode)
    return ReaderRecords(reader, decode)


class RandomAccess:
    """A source's records by number: a Grain source, and a PyTorch map-style dataset.

    Numbers count through the shards in order. An instance pickles, and threads may share it.

    Args:
        source: A path, a URL, a list of those, or an open reader.
        decode: Give each record as a dict of numpy values, instead of as bytes or Python values.
        transform: A function that is applied to each record.
        **options: Options of `open_reader`, such as `split`.

    Attributes:
        reader: The reader of the source.

    Raises:
        DataprepError: If the source can't be opened.

    Example:
        >>> from pathlib import Path
        >>> _ = Path("points.csv").write_text("id,x\\n1,0.5\\n2,1.5\\n3,2.5\\n")
        >>> records = RandomAccess("points.csv")
        >>> len(records), records[1]
        (3, {'id': 2, 'x': 1.5})
    """

    def __init__(
        self,
        source: Source,
        *,
        decode: bool = False,
        transform: Callable[[Any], Any] | None = None,
        **options: Any,
    ) -> None:
        self._records = open_records("RandomAccess", source, decode, options)
        self.reader, self._count = self._records.reader, self._records.count
        self._transform = transform
        if isinstance(self._records, ShardRecords):
            self._records.suggest_index()

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: SupportsIndex) -> Any:
        record = self._records.one(self._number(index))
        return self._transform(record) if self._transform else record

    def __getitems__(self, indices: Iterable[SupportsIndex]) -> list[Any]:
        """Read and decode several records together. A PyTorch `DataLoader` calls this."""
        records = self._records.many([self._number(index) for index in indices])
        return list(map(self._transform, records)) if self._transform else records

    _getitems = __getitems__  # Grain's name for it.

    def __iter__(self) -> Iterator[Any]:
        size = self._records.cut(False, None, None).window
        numbers = (np.arange(at, min(at + size, len(self))) for at in range(0, len(self), size))
        records = rows_of(self._records.windows(numbers))
        return map(self._transform, records) if self._transform else records

    def __repr__(self) -> str:
        # Grain compares this text before it restores a checkpoint.
        return f"RandomAccess({len(self)} records, fingerprint {self.reader.fingerprint()})"

    def _number(self, index: SupportsIndex) -> int:
        number = operator.index(index)
        if not -self._count <= number < self._count:
            raise IndexError(f"There are {self._count} records, so none has the number {number}.")
        return number % self._count
