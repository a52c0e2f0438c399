"""What each worker does: it reads tasks, and sums up what their records hold."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from dataprep.encoding.columns import encode_batch
from dataprep.passes import TaskGroup
from dataprep.statistics.overlap import key_digests
from dataprep.statistics.sketches import Frequencies, Numbers
from dataprep.statistics.thumbnails import Thumbnail, thumbnails_of
from readers.arrow.buffers import bytes_of, number_array, numbers_of
from readers.base import Reader, Task
from readers.errors import DataprepError
from readers.examples.batches import MAX_FREE_CELLS, read_features
from readers.examples.errors import MalformedExample, RowError
from readers.examples.features import Stored
from readers.examples.sequences import infer_schema
from readers.examples.values import restore
from readers.io.access import Access, live
from readers.loading.arrow import at_record, chosen_features
from readers.schema import ARRAY, LIST, MASK, Feature, Schema, merge_schemas

MAX_FEATURES = 10_000
MAX_COUNTED_BYTES = 128
DISTINCT_VALUES = 5_000
MANY_VALUES = 100_000
_BATCH_BYTES = 8 << 20


@dataclass(frozen=True)
class ScanPlan:
    """What all workers share.

    label: the feature to count classes of, if not `label`. key: one to take digests of.
    capacity: how many distinct texts or integers to count for each feature.
    """

    reader: Reader
    label: str | None = None
    key: str | None = None
    capacity: int = DISTINCT_VALUES
    access: list[Access] = field(default_factory=live)

    @functools.cached_property
    def schema(self) -> Schema | None:
        """None where the records must tell it."""
        return self.reader.metadata.schema

    @property
    def label_name(self) -> str:
        return "label" if self.label is None else self.label


@dataclass
class FeatureTotals:
    """`values` counts all values, and `lengths` those in each record that has the feature."""

    lengths: Numbers
    values: int = 0
    null_items: int = 0
    long_values: int = 0
    numbers: Numbers = field(default_factory=Numbers)
    sizes: Numbers = field(default_factory=Numbers)
    frequencies: Frequencies | None = None

    def add(self, other: FeatureTotals) -> None:
        self.lengths.add(other.lengths)
        self.values += other.values
        self.null_items += other.null_items
        self.long_values += other.long_values
        self.numbers.add(other.numbers)
        self.sizes.add(other.sizes)
        if self.frequencies and other.frequencies:
            self.frequencies.add(other.frequencies)
        self.frequencies = self.frequencies or other.frequencies


@dataclass
class Totals:
    """`opaque` counts the records of batches that didn't parse as Examples."""

    records: int = 0
    opaque: int = 0
    sizes: Numbers = field(default_factory=Numbers)
    schema: Schema | None = None
    features: dict[str, FeatureTotals] = field(default_factory=dict)
    labels: dict[str | None, Frequencies] = field(default_factory=dict)
    thumbnails: list[Thumbnail] = field(default_factory=list)
    keys: list[np.ndarray] = field(default_factory=list)

    def add(self, other: Totals) -> None:
        self.records += other.records
        self.opaque += other.opaque
        self.keys += other.keys
        self.sizes.add(other.sizes)
        self.thumbnails += other.thumbnails
        if other.schema is not None:
            known = self.schema
            self.schema = other.schema if known is None else merge_schemas(known, other.schema)
            _check_width(self.schema)
        _add_each(self.features, other.features)
        _add_each(self.labels, other.labels)


def scan_group(scan: ScanPlan, item: tuple[TaskGroup, list[int]]) -> Totals:
    """Sum up a group of tasks, with thumbnails of the numbered records, counted from its start."""
    group, samples = item
    totals = Totals()
    for task in group.tasks:
        position = task.start
        for batch in _batches(scan, task):
            done = totals.records
            first, end = (bisect.bisect_left(samples, n) for n in (done, done + len(batch)))
            rows = [number - done for number in samples[first:end]]
            try:
                totals.add(_sum_batch(scan, batch, group.split, rows))
            except RowError as error:
                raise at_record(task, position, error) from None
            position += len(batch)
    return totals


def _batches(scan: ScanPlan, task: Task) -> Iterator[pa.Array | pa.RecordBatch]:
    """Batches of about one size: small ones cost time, and large ones memory."""
    most = MAX_FREE_CELLS // 8 // max(len(scan.schema or ()), 32)
    for batch in _joined(scan.reader.read_batches(task)):
        step = max(min(most, len(batch) * 2 * _BATCH_BYTES // max(batch.nbytes, 1)), 1)
        yield from (batch.slice(start, step) for start in range(0, len(batch), step))


def _joined(batches: Iterable[Any]) -> Iterator[Any]:
    waiting: list[pa.Array] = []
    size = 0
    for batch in batches:
        if isinstance(batch, pa.RecordBatch):
            yield batch
            continue
        waiting.append(batch)
        size += batch.nbytes
        if size >= _BATCH_BYTES:
            yield pa.concat_arrays(waiting)
            waiting, size = [], 0
    if waiting:
        yield pa.concat_arrays(waiting)


def _sum_batch(scan: ScanPlan, batch: Any, split: str | None, samples: list[int]) -> Totals:
    totals, schema, records = Totals(len(batch)), scan.schema, batch
    if isinstance(batch, pa.RecordBatch):
        # Through the encoder, a source's columns get the names that they will have in a dataset.
        records, schema = encode_batch(batch, exact=batch.schema.names)
    else:
        totals.sizes = Numbers.of(np.diff(bytes_of(records)[1]))
    if schema is None:
        try:
            schema = chosen_features(scan.reader, infer_schema(records))
        except MalformedExample:
            totals.opaque = len(records)
            ones = np.ones(len(records), np.int64)
            whole = {"": Stored(ones > 0, ones, records)}
            totals.thumbnails = thumbnails_of(
                samples, {"": Feature("bytes")}, whole, scan.label_name
            )
            return totals
    _check_width(schema)
    totals.schema = schema
    step = MAX_FREE_CELLS // max(len(schema), 1)
    masks = _masks(schema)
    for start in range(0, len(records), step):
        stored = _restored(schema, records, start, step)
        for name, feature in schema.items():
            if feature.path[-1:] == (MASK,):
                continue
            values = _without_fillers(stored[name], stored[masks[name]] if name in masks else None)
            _add_each(totals.features, {name: _sum_feature(stored[name], values, scan.capacity)})
            if name == scan.label_name and feature.kind and not pa.types.is_floating(values.type):
                _add_each(totals.labels, {split: Frequencies(_countable(values), MANY_VALUES)})
        if scan.key in stored:
            totals.keys.append(key_digests(stored[scan.key]))
        rows = [row - start for row in samples if start <= row < start + step]
        totals.thumbnails += thumbnails_of(rows, schema, stored, scan.label_name)
    return totals


def _restored(schema: Schema, records: pa.Array, start: int, count: int) -> dict[str, Stored]:
    try:
        stored = read_features(records.slice(start, count), schema)
        return {n: part._replace(values=restore(n, schema[n], part)) for n, part in stored.items()}
    except RowError as error:
        error.row += start
        raise


def _sum_feature(part: Stored, values: pa.Array, capacity: int) -> FeatureTotals:
    lengths = Numbers.of(part.counts[part.present])
    totals = FeatureTotals(lengths, len(part.values), len(part.values) - len(values))
    if values.type in (pa.large_binary(), pa.large_string()):
        totals.sizes = Numbers.of(np.diff(bytes_of(values)[1]))
    elif (numbers := _numbers(values)) is not None:
        totals.numbers = Numbers.of(numbers)
    if values.type != pa.null():
        countable = _countable(values)
        totals.long_values = len(values) - len(countable)
        is_float = pa.types.is_floating(values.type)
        totals.frequencies = Frequencies(countable, DISTINCT_VALUES if is_float else capacity)
    return totals


def _masks(schema: Schema) -> dict[str, str]:
    """The names of the features whose values have a mask, and the masks' names."""
    by_path = {f.path[:-1]: name for name, f in schema.items() if f.path[-1:] == (MASK,)}
    masks = {}
    for name, feature in schema.items() if by_path else ():
        path = feature.path or (name,) + (LIST,) * (not feature.fixed)
        if (path := path + (ARRAY,) * bool(feature.block)) in by_path:
            masks[name] = by_path[path]
    return masks


def _without_fillers(part: Stored, mask: Stored | None) -> pa.Array:
    """The values, without those that only keep the place of a null in a list."""
    if mask is None or not len(mask.values):
        return part.values
    masked = mask.present & (mask.counts == part.counts)
    real = np.ones(len(part.values), bool)
    marks = numbers_of(mask.values.cast(pa.int64()), np.int64)
    real[masked.repeat(part.counts)] = marks[masked.repeat(mask.counts)]
    return part.values.filter(number_array(real))


def _numbers(values: pa.Array) -> np.ndarray | None:
    kind = values.type
    if pa.types.is_temporal(kind):
        return numbers_of(values, f"i{kind.byte_width}")
    if pa.types.is_floating(kind) or pa.types.is_decimal(kind):
        return numbers_of(values.cast(pa.float64()), np.float64)
    if kind == pa.uint64():
        return numbers_of(values, np.uint64)
    if pa.types.is_integer(kind) or kind == pa.bool_():
        return numbers_of(values.cast(pa.int64()), np.int64)
    return None


def _countable(values: pa.Array) -> pa.Array:
    """Images and documents are neither worth counting nor small enough to keep."""
    if pa.types.is_fixed_size_binary(values.type):
        values = values.cast(pa.large_binary())
    if values.type in (pa.large_binary(), pa.large_string()):
        short = np.diff(bytes_of(values)[1]) <= MAX_COUNTED_BYTES
        return values if short.all() else values.filter(number_array(short))
    return values.cast(pa.float32()) if values.type == pa.float16() else values


def _add_each(totals: dict[Any, Any], parts: Mapping[Any, Any]) -> None:
    for key, part in parts.items():
        if key in totals:
            totals[key].add(part)
        else:
            totals[key] = part


def _check_width(schema: Schema) -> None:
    if len(schema) > MAX_FEATURES:
        raise DataprepError(
            f"The records have more than {MAX_FEATURES:,} different features, which is too many "
            "to describe. If feature names hold data, store that data as a feature's values."
        )
