"""A task's inputs, one by one or as batches, with their names and splits."""

from __future__ import annotations

import io
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from dataprep.conversion.tasks.splitting import Splitter
from readers.arrow.buffers import number_array
from readers.errors import DataprepError
from readers.inventory.samples import Item
from readers.schema import Schema

if TYPE_CHECKING:
    import numpy as np
    import pyarrow as pa


@dataclass(slots=True)
class File:
    """A file or a sample, loaded. Its `number` is its place among the task's inputs."""

    number: int
    item: Item
    data: bytes | dict[str, Any]
    split: str | None


def hook_arguments(item: Item, data: bytes | dict[str, Any]) -> tuple[Any, ...]:
    """Return the arguments for `prepare_data` of a loaded file or sample."""
    return (data,) if isinstance(data, dict) else (io.BytesIO(data), item.name)


@dataclass(frozen=True)
class FileBatch:
    """Files of one split, with the rows that they would be without a hook."""

    files: list[File]
    rows: list[dict[str, Any]]
    split: str | None

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, part: slice) -> FileBatch:
        return FileBatch(self.files[part], self.rows[part], self.split)

    @property
    def name(self) -> str:
        first, last = self.files[0].item.name, self.files[-1].item.name
        return first if len(self) == 1 else f"the {len(self):,} files from {first} to {last}"

    @property
    def numbers(self) -> Sequence[int]:
        return [file.number for file in self.files]

    def where(self, chosen: np.ndarray, split: str | None) -> FileBatch:
        files, rows = itertools.compress(self.files, chosen), itertools.compress(self.rows, chosen)
        return FileBatch(list(files), list(rows), split)

    def table(self) -> pa.RecordBatch:
        import pyarrow as pa

        names = dict.fromkeys(name for row in self.rows for name in row)
        try:
            return pa.record_batch(
                {n: _column(n, [row.get(n) for row in self.rows]) for n in names}
            )
        except UnicodeEncodeError:
            raise DataprepError(
                "A name is not UTF-8, which a batch needs. Rename the file, or use prepare_data."
            ) from None


def _column(name: str, values: list[Any]) -> pa.Array:
    import pyarrow as pa

    if any(type(value) is bytes for value in values):
        return pa.array(values, pa.large_binary())
    if name == "label" and all(value is None for value in values):
        return pa.nulls(len(values), pa.int64())
    return pa.array([v.tolist() if getattr(v, "ndim", 0) > 1 else v for v in values])


@dataclass(frozen=True)
class RowBatch:
    """Rows of a table, or records of a dataset, from one of the source's shards.

    numbers: each one's place among the task's inputs.
    offset: what to add to that to get its place in the shard.
    schema: the features of the records, where they are known.
    """

    values: pa.RecordBatch | pa.Array
    shard: str
    numbers: np.ndarray
    offset: int
    split: str | None = None
    schema: Schema | None = None

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, part: slice) -> RowBatch:
        return replace(self, values=self.values[part], numbers=self.numbers[part])

    @property
    def are_records(self) -> bool:
        return not hasattr(self.values, "schema")

    @property
    def noun(self) -> str:
        return "record" if self.are_records else "row"

    @property
    def name(self) -> str:
        first, last = self.numbers[0] + self.offset, self.numbers[-1] + self.offset
        places = f"{self.noun} {first}" if len(self) == 1 else f"{self.noun}s {first} to {last}"
        return f"{self.shard} {places}"

    def table(self) -> pa.RecordBatch:
        if not self.are_records:
            return self.values
        from readers.examples import decode_batch, infer_schema

        schema = infer_schema(self.values) if self.schema is None else self.schema
        return decode_batch(self.values, schema)

    def where(self, chosen: np.ndarray, split: str | None) -> RowBatch:
        """Return the inputs in the mask `chosen`, as inputs of `split`."""
        values = self.values.take(number_array(chosen.nonzero()[0]))
        return replace(self, values=values, numbers=self.numbers[chosen], split=split)


def numbered(
    batches: Iterable[pa.RecordBatch | pa.Array], shard: str, first: int, offset: int
) -> Iterator[RowBatch]:
    """Yield the batches that aren't empty, with their inputs numbered from `first`."""
    import numpy as np

    for values in batches:
        if len(values):
            yield RowBatch(values, shard, np.arange(first, first + len(values)), offset)
            first += len(values)


def resized(batches: Iterable[RowBatch], size: int | None) -> Iterator[RowBatch]:
    """Yield batches of `size` inputs, but for the last of each shard."""
    if size is None:
        yield from batches
        return
    waiting: list[RowBatch] = []
    for batch in batches:
        if waiting and not _can_follow(waiting[-1], batch):
            yield _joined(waiting)
            waiting = []
        while len(batch) >= (room := size - sum(map(len, waiting))):
            yield _joined([*waiting, batch[:room]])
            waiting, batch = [], batch[room:]
        waiting += [batch] if len(batch) else []
    if waiting:
        yield _joined(waiting)


def _can_follow(before: RowBatch, batch: RowBatch) -> bool:
    is_adjacent = (before.shard, before.offset) == (batch.shard, batch.offset)
    return is_adjacent and (batch.are_records or before.values.schema == batch.values.schema)


def _joined(batches: list[RowBatch]) -> RowBatch:
    import numpy as np
    import pyarrow as pa

    if len(batches) == 1:
        return batches[0]
    join = pa.concat_arrays if batches[0].are_records else pa.concat_batches
    numbers = np.concatenate([batch.numbers for batch in batches])
    return replace(batches[0], values=join([batch.values for batch in batches]), numbers=numbers)


def by_split(batches: Iterable[RowBatch], splitter: Splitter | None) -> Iterator[RowBatch]:
    """Divide each batch by `--split`, so that a hook never mixes the inputs of two splits."""
    for batch in batches:
        if splitter is None or batch.split is not None:
            yield batch
            continue
        places = splitter.of_batch(batch.values)
        for place, split in enumerate(splitter.names):
            if (chosen := places == place).any():
                yield batch.where(chosen, split)
