"""The feature lists of `tf.train.SequenceExample`s, read a batch at a time.

A feature list has steps, and each step has values, so it is described as a list of lists is: `NAME`
has all the values, and `NAME.row_lengths` the number in each step. `STEPS` in their paths says
that they are found among the feature lists. The context is read as an Example's features are.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from readers.arrow.buffers import (
    binary_array,
    bytes_of,
    fixed_width,
    gather,
    number_array,
    numbers_of,
    offsets_from,
)
from readers.examples.annexes import absorb_annexes
from readers.examples.errors import RowError
from readers.examples.features import ParsedExamples, Records, Stored, as_array
from readers.examples.record import FIRST, SECOND, feature_name
from readers.examples.wire import Batch
from readers.schema import LENGTHS, LIST, STEPS, Feature, Schema

# The column of a feature list that shares its name with a context feature.
_PREFIX = "feature_lists."
_LENGTH_BYTES = 5
_NOTHING = binary_array(b"", [0, 0])[0]


def infer_schema(records: Records) -> Schema:
    """Infer the schema of Examples or SequenceExamples that came without one.

    Args:
        records: Serialized records, as an Arrow binary array or any iterable of bytes.

    Returns:
        The narrowest `Feature` for each name, in the order in which the names appear.

    Raises:
        DataprepError: If a feature has one type in one record and another type in another.
        CorruptDataError: If a record is not an Example.

    Example:
        >>> record = b"\\n\\r\\n\\x0b\\n\\x02id\\x12\\x05\\x1a\\x03\\n\\x01\\x07"  # id: 7
        >>> feature = infer_schema([record])["id"]
        >>> feature.kind, feature.shape
        ('int64', ())
    """
    records = as_array(records)
    examples = ParsedExamples(records)
    schema = absorb_annexes(examples.infer(), examples.read)
    if examples.sequences:
        schema |= _FeatureLists(records).infer(set(schema))
    return schema


def is_feature_list(feature: Feature) -> bool:
    """Return True if the feature is stored among a SequenceExample's feature lists."""
    return feature.path[1:2] == (STEPS,)


def as_feature_lists(schema: Mapping[str, Feature]) -> Schema:
    """Mark a schema's lists of lists as feature lists, which leaves the rest as the context."""
    return {
        name: replace(feature, path=(feature.path[0], STEPS, feature.path[2]))
        if feature.path[1:] in ((LIST, LIST), (LIST, LENGTHS))
        else feature
        for name, feature in schema.items()
    }


def read_feature_lists(records: pa.Array, schema: Mapping[str, Feature]) -> dict[str, Stored]:
    """Collect the stored values of the schema's feature lists."""
    wanted = {name: feature for name, feature in schema.items() if is_feature_list(feature)}
    if not wanted:
        return {}
    lists = _FeatureLists(records)
    kinds = {f.path[0]: f.kind for f in wanted.values() if f.path[-1] == LIST}
    columns = {column: lists.read(column, kinds) for column in {f.path[0] for f in wanted.values()}}
    return {name: columns[f.path[0]][f.path[-1]] for name, f in wanted.items()}


def feature_list_entries(records: pa.Array, columns: Iterable[str]) -> list[list[bytes]]:
    """Return, for each record, the serialized map entries of these columns' feature lists."""
    return _FeatureLists(records).entries(columns)


class _FeatureLists:
    """A batch's feature lists. An entry is one feature list of one record."""

    def __init__(self, records: pa.Array) -> None:
        self._batch = batch = Batch(*bytes_of(records))
        self._count = len(records)
        maps = batch.fields(batch.offsets[:-1], batch.offsets[1:]).tagged(SECOND)
        self._entries = entries = batch.fields(maps.start, maps.end).tagged(FIRST)
        self._rows = maps.owner.take(entries.owner)
        keys, lists = batch.keys_and_values(entries.start, entries.end)
        start, end = entries.start.copy(), entries.start.copy()  # A missing key is empty.
        start[keys.owner], end[keys.owner] = keys.start, keys.end
        coded = gather(batch.data, start, end).dictionary_encode()
        self._name_of = numbers_of(coded.indices, np.int32)
        self._names = {
            feature_name(key, self._rows[(self._name_of == number).argmax()]): number
            for number, key in enumerate(coded.dictionary.to_pylist())
        }
        steps = batch.fields(lists.start, lists.end).tagged(FIRST)
        self._steps = steps._replace(owner=lists.owner.take(steps.owner))

    def infer(self, context: set[str]) -> Schema:
        schema = {}
        for key in self._names:
            present, rows, steps = self._find(key)
            try:
                step = ParsedExamples(steps).infer().get("", Feature(None))
            except RowError as error:
                raise _about(key, error, rows) from None
            column = _PREFIX + key if key in context else key
            values = Feature(
                step.kind, step.dtype, (None,), not present.all(), (column, STEPS, LIST)
            )
            schema[column] = values
            schema[f"{column}.{LENGTHS}"] = replace(
                values, kind="int64", dtype="int64", path=(column, STEPS, LENGTHS)
            )
        return schema

    def read(self, column: str, kinds: Mapping[str, str | None]) -> dict[str, Stored]:
        """Return a column's values under `LIST`, and the lengths of its steps under `LENGTHS`."""
        key = self._key_of(column)
        present, rows, steps = self._find(key)
        try:
            examples = ParsedExamples(steps)
            kind = (
                kinds[column] if column in kinds else examples.infer().get("", Feature(None)).kind
            )
            _, lengths, values, _ = examples.read({"": Feature(kind, shape=(None,))})[""]
        except RowError as error:
            raise _about(key, error, rows) from None
        step_counts = np.bincount(rows, minlength=self._count)
        value_counts = np.diff(offsets_from(lengths)[offsets_from(step_counts)])
        return {
            LIST: Stored(present, value_counts, values),
            LENGTHS: Stored(present, step_counts, number_array(lengths)),
        }

    def entries(self, columns: Iterable[str]) -> list[list[bytes]]:
        numbers = [self._names.get(self._key_of(column), -1) for column in columns]
        chosen = np.isin(self._name_of, numbers)
        kept = self._entries.where(chosen)
        found: list[list[bytes]] = [[] for _ in range(self._count)]
        for row, start, end in zip(self._rows[chosen], kept.start, kept.end, strict=True):
            found[row].append(self._batch.data[start:end].tobytes())
        return found

    def _key_of(self, column: str) -> str:
        return column if column in self._names else column.removeprefix(_PREFIX)

    def _find(self, key: str) -> tuple[np.ndarray, np.ndarray, pa.Array]:
        """Return which records have the list `key`, each step's record, and steps as Examples."""
        entries = np.flatnonzero(self._name_of == self._names.get(key, -1))
        last = np.full(self._count, -1)  # Of repeated keys the last counts.
        np.maximum.at(last, self._rows[entries], entries)
        chosen = np.zeros(len(self._rows), bool)
        chosen[last[last >= 0]] = True
        steps = self._steps.where(chosen[self._steps.owner])
        features = gather(self._batch.data, steps.start, steps.end)
        return last >= 0, self._rows[steps.owner], _as_examples(features)


def _as_examples(features: pa.Array) -> pa.Array:
    """Wrap each serialized Feature in an Example of its own, under the empty name."""
    if not len(features):
        return features
    sizes = np.diff(bytes_of(features)[1])
    tags = (FIRST, FIRST, SECOND)  # Example.features, its entry, and the entry's value.
    width = 1 + _LENGTH_BYTES  # A varint may be padded, which gives all headers one size.
    headers = np.empty((len(sizes), len(tags), width), np.uint8)
    for level, tag in enumerate(tags):
        length = sizes + (len(tags) - 1 - level) * width
        headers[:, level, 0] = tag
        for byte in range(_LENGTH_BYTES):
            headers[:, level, 1 + byte] = length >> 7 * byte & 0x7F | 0x80
    headers[:, :, -1] &= 0x7F
    return pc.binary_join_element_wise(fixed_width(headers), features, _NOTHING)


def _about(key: str, error: RowError, rows: np.ndarray) -> RowError:
    """Restate an error about a step as an error about its feature list and its record."""
    return type(error)(str(error).replace("Feature ''", f"Feature list {key!r}"), rows[error.row])
