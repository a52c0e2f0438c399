"""The workers' part of a scan, which reads a group of tasks and summarizes their records."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias, TypeVar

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

# Serialized records, or the rows of a table.
_Batch: TypeAlias = pa.Array | pa.RecordBatch
_Key = TypeVar("_Key")
_Summary = TypeVar("_Summary", "FeatureTotals", Frequencies)


@dataclass(frozen=True)
class ScanPlan:
    """The settings of a scan, which are sent to every worker.

    Attributes:
        reader: The data to scan.
        label: The feature whose classes are counted, if the user named one.
        key: The feature whose values are digested, to find the records that two datasets share.
        capacity: The number of distinct texts or integers to count for each feature.
        access: The settings for reaching object stores, which travel to the workers with the plan.
    """

    reader: Reader
    label: str | None = None
    key: str | None = None
    capacity: int = DISTINCT_VALUES
    access: list[Access] = field(default_factory=live)

    @functools.cached_property
    def schema(self) -> Schema | None:
        """The reader's schema, or None if it has to be inferred from the records."""
        return self.reader.metadata.schema

    @property
    def label_name(self) -> str:
        return "label" if self.label is None else self.label


@dataclass
class FeatureTotals:
    """A mergeable summary of one feature.

    Attributes:
        lengths: The number of values in each record that has the feature.
        values: The number of values in all, including null items.
        null_items: The number of nulls inside lists.
        long_values: The number of values that are too long to be counted in `frequencies`.
        numbers: The values, if they are numbers or times.
        sizes: The values' sizes in bytes, if they are text or bytes.
        frequencies: The counts of the most common values.
    """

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
    """A mergeable summary of some records.

    Attributes:
        records: The number of records.
        opaque: The number of records in batches that could not be parsed as Examples.
        sizes: The sizes of the serialized records.
        schema: The records' features, or None if none were parsed.
        features: The summary of each feature.
        labels: The counts of the label's values in each split.
        thumbnails: The pictures of the sampled records.
        keys: The digests of the key's values, in one array for each batch.
    """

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
            _check_feature_count(self.schema)
        _merge_by_key(self.features, other.features)
        _merge_by_key(self.labels, other.labels)


def scan_group(plan: ScanPlan, item: tuple[TaskGroup, list[int]]) -> Totals:
    """Summarize the records of a group of tasks.

    `item` holds the group, and the ascending numbers of the records to make thumbnails of, counted
    from the start of the group.
    """
    group, samples = item
    totals = Totals()
    for task in group.tasks:
        position = task.start
        for batch in _even_batches(plan, task):
            done = totals.records
            first, end = (bisect.bisect_left(samples, n) for n in (done, done + len(batch)))
            rows = [number - done for number in samples[first:end]]
            try:
                totals.add(_summarize_batch(plan, batch, group.split, rows))
            except RowError as error:
                raise at_record(task, position, error) from None
            position += len(batch)
    return totals


def _even_batches(plan: ScanPlan, task: Task) -> Iterator[_Batch]:
    """Yield a task's records in batches of similar size, to bound both overhead and memory."""
    most = MAX_FREE_CELLS // 8 // max(len(plan.schema or ()), 32)
    for batch in _join_small_batches(plan.reader.read_batches(task)):
        step = max(min(most, len(batch) * 2 * _BATCH_BYTES // max(batch.nbytes, 1)), 1)
        yield from (batch.slice(start, step) for start in range(0, len(batch), step))


def _join_small_batches(batches: Iterable[_Batch]) -> Iterator[_Batch]:
    """Concatenate arrays of records up to `_BATCH_BYTES`. Pass a table's batches on unchanged."""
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


def _summarize_batch(
    plan: ScanPlan, batch: _Batch, split: str | None, samples: list[int]
) -> Totals:
    """Summarize one batch of records or rows, with thumbnails of those at the indexes `samples`."""
    totals, schema, records = Totals(len(batch)), plan.schema, batch
    if isinstance(batch, pa.RecordBatch):
        # Through the encoder, a source's columns get the names that they will have in a dataset.
        records, schema = encode_batch(batch, exact=batch.schema.names)
    else:
        totals.sizes = Numbers.of(np.diff(bytes_of(records)[1]))
    if schema is None:
        try:
            schema = chosen_features(plan.reader, infer_schema(records))
        except MalformedExample:
            totals.opaque = len(records)
            ones = np.ones(len(records), np.int64)
            whole = {"": Stored(ones > 0, ones, records)}
            totals.thumbnails = thumbnails_of(
                samples, {"": Feature("bytes")}, whole, plan.label_name
            )
            return totals
    _check_feature_count(schema)
    totals.schema = schema
    step = MAX_FREE_CELLS // max(len(schema), 1)
    masks = _mask_names(schema)
    for start in range(0, len(records), step):
        stored = _decode_features(schema, records, start, step)
        for name, feature in schema.items():
            if feature.path[-1:] == (MASK,):
                continue
            values = _drop_null_items(stored[name], stored[masks[name]] if name in masks else None)
            _merge_by_key(
                totals.features, {name: _summarize_feature(stored[name], values, plan.capacity)}
            )
            if name == plan.label_name and feature.kind and not pa.types.is_floating(values.type):
                _merge_by_key(
                    totals.labels, {split: Frequencies(_countable_values(values), MANY_VALUES)}
                )
        if plan.key in stored:
            totals.keys.append(key_digests(stored[plan.key]))
        rows = [row - start for row in samples if start <= row < start + step]
        totals.thumbnails += thumbnails_of(rows, schema, stored, plan.label_name)
    return totals


def _decode_features(
    schema: Schema, records: pa.Array, start: int, count: int
) -> dict[str, Stored]:
    """Decode `count` records from `start` on, and restore each feature's declared type."""
    try:
        stored = read_features(records.slice(start, count), schema)
        return {n: part._replace(values=restore(n, schema[n], part)) for n, part in stored.items()}
    except RowError as error:
        error.row += start
        raise


def _summarize_feature(part: Stored, values: pa.Array, capacity: int) -> FeatureTotals:
    """Summarize one feature of a batch. `values` are those of `part` without the null items."""
    lengths = Numbers.of(part.counts[part.present])
    totals = FeatureTotals(lengths, len(part.values), len(part.values) - len(values))
    if values.type in (pa.large_binary(), pa.large_string()):
        totals.sizes = Numbers.of(np.diff(bytes_of(values)[1]))
    elif (numbers := _to_numbers(values)) is not None:
        totals.numbers = Numbers.of(numbers)
    if values.type != pa.null():
        countable = _countable_values(values)
        totals.long_values = len(values) - len(countable)
        is_float = pa.types.is_floating(values.type)
        totals.frequencies = Frequencies(countable, DISTINCT_VALUES if is_float else capacity)
    return totals


def _mask_names(schema: Schema) -> dict[str, str]:
    """Map the name of each feature that has a mask of nulls to the name of that mask."""
    by_path = {f.path[:-1]: name for name, f in schema.items() if f.path[-1:] == (MASK,)}
    masks = {}
    for name, feature in schema.items() if by_path else ():
        path = feature.path or (name,) + (LIST,) * (not feature.fixed)
        if (path := path + (ARRAY,) * bool(feature.block)) in by_path:
            masks[name] = by_path[path]
    return masks


def _drop_null_items(part: Stored, mask: Stored | None) -> pa.Array:
    """Return a feature's values without the fillers that keep the places of nulls in lists."""
    if mask is None or not len(mask.values):
        return part.values
    masked = mask.present & (mask.counts == part.counts)
    real = np.ones(len(part.values), bool)
    marks = numbers_of(mask.values.cast(pa.int64()), np.int64)
    real[masked.repeat(part.counts)] = marks[masked.repeat(mask.counts)]
    return part.values.filter(number_array(real))


def _to_numbers(values: pa.Array) -> np.ndarray | None:
    """Return numbers, decimals, booleans or times as a numpy array, or None for other types."""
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


def _countable_values(values: pa.Array) -> pa.Array:
    """Drop the values that are too long to count, such as images and documents."""
    if pa.types.is_fixed_size_binary(values.type):
        values = values.cast(pa.large_binary())
    if values.type in (pa.large_binary(), pa.large_string()):
        short = np.diff(bytes_of(values)[1]) <= MAX_COUNTED_BYTES
        return values if short.all() else values.filter(number_array(short))
    return values.cast(pa.float32()) if values.type == pa.float16() else values


def _merge_by_key(totals: dict[_Key, _Summary], parts: Mapping[_Key, _Summary]) -> None:
    """Add each summary in `parts` to the summary with the same key in `totals`."""
    for key, part in parts.items():
        if key in totals:
            totals[key].add(part)
        else:
            totals[key] = part


def _check_feature_count(schema: Schema) -> None:
    if len(schema) > MAX_FEATURES:
        raise DataprepError(
            f"The records have more than {MAX_FEATURES:,} different features, which is too many "
            "to describe. If feature names hold data, store that data as a feature's values."
        )
