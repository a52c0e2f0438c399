"""Finds the input that a record came from."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from dataprep.history.ledger import Ledger, Page
from dataprep.history.log import record_hashes
from readers.base import Task
from readers.datasets.dataset import DatasetReader
from readers.datasets.manifest import Manifest
from readers.errors import DataprepError, UsageError
from readers.io import storage
from readers.wording import counted

_MOST_LISTED = 1000


class Input(NamedTuple):
    """A file's `name`, or the number of a `row` or record, in its archive, folder or table."""

    source: str
    name: str | None
    row: int | None


class Trace(NamedTuple):
    """Where a record lies, and what it was made from.

    Attributes:
        inputs: More than one if the hook made the record of several, or if it has equals.
        origin: The origin of the conversion that made the record.
    """

    shard: str
    number_in_shard: int
    inputs: list[Input]
    input_count: int
    origin: dict[str, Any]


def trace(reader: DatasetReader, number: int) -> Trace:
    """Find the inputs of record `number`, counted from 0 in the reader's order."""
    offset = number
    for shard in reader.shards:
        if 0 <= offset < shard.records:
            break
        offset -= shard.records
    else:
        total = counted(sum(shard.records for shard in reader.shards), "record")
        raise UsageError(f"There is no record {number:,}. The data has {total}, counted from 0.")
    root, entry, position = _place(reader.manifests, shard.path, offset)
    ledger, split = Ledger.read(root, entry), shard.split or ""
    page = next(page for page in ledger.pages if page.records.get(split))
    if page.columns().hashes[split]:  # A stage moved the records.
        (wanted,) = record_hashes(list(reader.read_records(Task(shard.path, offset, offset + 1))))
        found = list(_with_hash(ledger, split, wanted))
        found = found[:1] if ledger.recipe["options"]["dedup"] else found
    else:
        found = list(_at_position(ledger, split, position))
    inputs = [one for page, record in found for one in _inputs(page, split, record)]
    return Trace(shard.path, offset, inputs[:_MOST_LISTED], len(inputs), entry["origin"])


def _place(
    manifests: Mapping[str, Manifest], path: str, offset: int
) -> tuple[str, dict[str, Any], int]:
    """Return a record's dataset, its conversion, and its number in that one's split."""
    for root, manifest in manifests.items():
        for entry, cuts in zip(manifest.conversions, manifest.slices_by_conversion(), strict=True):
            before = Counter[str | None]()
            for shard, start, end in cuts if "ledger" in entry else ():
                if storage.join(root, shard.path) == path and start <= offset < end:
                    return root, entry, before[shard.split] + offset - start
                before[shard.split] += end - start
    raise DataprepError(
        f"{path} has no ledger of inputs: it was written by another tool, by an earlier dataprep, "
        "with --flat or from a DataFrame. Convert its source again to get one."
    )


def _at_position(ledger: Ledger, split: str, position: int) -> Iterator[tuple[Page, int]]:
    for page in ledger.pages:
        if 0 <= position < page.records.get(split, 0):
            yield page, position
        position -= page.records.get(split, 0)


def _with_hash(ledger: Ledger, split: str, wanted: int) -> Iterator[tuple[Page, int]]:
    for page in ledger.pages:
        if page.records.get(split):
            hashes = np.asarray(page.columns().hashes[split])
            yield from ((page, int(at)) for at in np.flatnonzero(hashes == np.uint64(wanted)))


def _inputs(page: Page, split: str, record: int) -> Iterator[Input]:
    columns = page.columns()
    first = columns.first[split][record]
    groups = columns.groups.get(split, ())
    last = next((last for at, count, last in groups if at <= record < at + count), first)
    for run, start, end in page.spans():
        for number in range(max(start, first), min(end, last + 1)):
            if columns.states[number]:
                continue
            if run.start is None:
                yield Input(run.unit, columns.names[number], None)
            else:
                yield Input(run.unit, None, run.start + number - start)
