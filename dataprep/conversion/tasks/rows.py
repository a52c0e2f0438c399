"""Feeds rows and records to a hook: one by one, in batches or as a stream."""

from __future__ import annotations

import functools
import itertools
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from dataprep.conversion.job import TaskResult
from dataprep.conversion.tasks.conversion import Conversion
from dataprep.conversion.tasks.inputs import RowBatch, by_split, numbered, resized
from dataprep.conversion.tasks.labels import LABEL
from dataprep.conversion.tasks.splitting import ABSENT, MissingSplitError, decode_feature
from dataprep.conversion.tasks.stream import Input, Stream, add_streams
from dataprep.conversion.tasks.task import InputIdentities
from dataprep.history.ledger import InputRun, Page
from dataprep.history.log import InputLog
from dataprep.units import unit_name
from readers.base import Reader, Task, Unit, check_count, digest
from readers.errors import DataprepError

if TYPE_CHECKING:
    import pyarrow as pa


@dataclass(frozen=True)
class RangeFeed:
    """The `InputFeed` of a reader's ranges.

    Attributes:
        shard_splits: The split of each of the reader's shards, where the source says it.
        edits: Functions of a shard's name and a batch of its records, which are applied in turn.
    """

    reader: Reader
    shard_splits: Mapping[str, str] = field(default_factory=dict)
    edits: Sequence[Callable[[str, pa.Array], pa.Array]] = ()

    def convert(self, conversion: Conversion, content: list[Task]) -> TaskResult:
        classes = self.reader.metadata.class_names
        add_rows(conversion, self._read(content, conversion), classes)
        return conversion.finish(classes)

    def _read(self, ranges: list[Task], conversion: Conversion) -> Iterator[RowBatch]:
        import numpy as np

        from dataprep.history.rows import RowHasher

        first = 0
        for task in ranges:
            name, count, hasher = task.shard_name, 0, RowHasher()
            bad = self._reject_bad_lines(conversion, task, first - task.start)
            for batch in numbered(self.reader.read_batches(task), name, first, task.start - first):
                hasher.add(values := batch.values)
                for edit in self.edits:
                    values = edit(name, values)
                schema = self.reader.metadata.schema if batch.are_records else None
                count += len(batch)
                split = self.shard_splits.get(name)
                batch = replace(batch, values=values, schema=schema, split=split)
                if bad:
                    batch = batch.where(~np.isin(batch.numbers, bad), split)
                if len(batch):
                    yield batch
            check_count(task, count)
            conversion.log.range_digests.append(hasher.digest())
            first += count

    def _reject_bad_lines(self, conversion: Conversion, task: Task, offset: int) -> list[int]:
        """Reject the rows of a text file that can't be read, and return their input numbers."""
        bad = self.reader.bad_rows(task) if hasattr(self.reader, "bad_rows") else []
        for row, fault in bad:
            error = DataprepError(f"{task.shard_name}, {fault}")
            conversion.reject(row + offset, f"{task.shard_name} row {row}", error)
        return [row + offset for row, _ in bad]

    def identify(self, content: list[Task], log: InputLog) -> InputIdentities:
        runs = [_as_run(*pair) for pair in zip(content, log.range_digests, strict=True)]
        return InputIdentities(runs, [], array("Q"), array("Q"), array("Q"))

    def find_change(self, content: list[Task], page: Page) -> str | None:
        from dataprep.history.rows import range_digest

        for run, rows in zip(page.runs, content, strict=False):
            if run != _as_run(rows, range_digest(self.reader, rows)):
                return run.unit
        return None

    def select(self, content: list[Task], numbers: list[int]) -> list[Task]:
        rows, first = [], 0
        for one in content:
            offset, first = one.start - first, first + one.end - one.start
            places = (number + offset for number in numbers)
            rows += [Task(one.shard_name, at, at + 1) for at in places if one.start <= at < one.end]
        return rows


def stamp_ranges(ranges: list[Task], units: Mapping[str, Unit]) -> str:
    """Return the `ConvertTask.stamp` of a task that has these ranges."""
    names = dict.fromkeys(task.shard_name for task in ranges)
    stamps = [units[name].stamp if name in units else "" for name in names]
    return digest([stamps, ranges]) if all(stamps) else ""


def _as_run(rows: Task, rows_digest: str) -> InputRun:
    return InputRun(unit_name(rows.shard_name), rows.end - rows.start, rows.start, rows_digest)


def add_rows(
    conversion: Conversion, batches: Iterator[RowBatch], classes: list[str] | None = None
) -> None:
    """Convert the batches. `classes` are the source's names for its labels."""
    if (first := next(batches, None)) is None:
        return
    form = conversion.load_hook("records" if first.are_records else "rows", classes)
    conversion.takes_annotations(are_given=False)
    size = conversion.job.options.batch_size if form == "batch" else None
    batches = by_split(resized(itertools.chain([first], batches), size), conversion.splitter)
    if form == "stream":
        _add_row_streams(conversion, batches)
    elif form == "data":
        for batch in batches:
            labels = _labels_of(batch) if conversion.output.trace else itertools.repeat(ABSENT)
            for (number, name, value, split), label in zip(conversion.each_row(batch), labels):  # noqa: B905
                conversion.output.given_label = label
                conversion.add_input(number, name, (value,), split)
    else:
        from dataprep.conversion.tasks.batches import add_batch

        for batch in batches:
            add_batch(conversion, batch)


def _labels_of(batch: RowBatch) -> Iterable[object]:
    table = decode_feature(batch.values, LABEL, batch.schema) if batch.are_records else batch.values
    return table[LABEL].to_pylist() if LABEL in table.schema.names else itertools.repeat(None)


def _add_row_streams(conversion: Conversion, batches: Iterable[RowBatch]) -> None:
    """Run the hook on each split, holding the batches only if they may be needed twice."""

    def read(mine: Iterable[RowBatch], start: int, end: int) -> Iterator[Input]:
        for batch in mine:
            first, last = batch.numbers.searchsorted([start, end])
            if first < last:
                yield from conversion.each_row(batch[first:last])

    def streams(batches: Iterable[RowBatch]) -> list[Stream]:
        splits: dict[object, list[RowBatch]] = {}
        for batch in batches:
            splits.setdefault(batch.split or conversion.unsplit, []).append(batch)
        return [Stream(functools.partial(read, mine), split) for split, mine in splits.items()]

    job = conversion.job
    if job.splits == [None] and not (conversion.policy.skips or job.options.split_by):
        add_streams(conversion, [Stream(functools.partial(read, batches), None)])
        return
    batches = list(batches)
    try:
        add_streams(conversion, streams(batches))
    except MissingSplitError:
        from dataprep.conversion.tasks.batches import divided

        if job.options.split_by not in batches[0].table().schema.names:
            raise
        conversion.restart()
        add_streams(conversion, streams(part for b in batches for part in divided(conversion, b)))
