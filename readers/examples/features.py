"""Finds the features in a batch of Examples, and collects each one's stored values."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from readers.arrow.buffers import (
    binary_array,
    bytes_of,
    gather,
    number_array,
    numbers_of,
    offsets_from,
    ranges,
    row_at,
)
from readers.examples.errors import MalformedExample, RowError, malformed, misfit
from readers.examples.record import FIRST, LIST_TAGS, SECOND, THIRD, UNPACKED_TAGS, feature_name
from readers.examples.wire import Batch, Fields, unpack_varints
from readers.schema import Feature, Schema

Records: TypeAlias = pa.Array | pa.ChunkedArray | Iterable[bytes]

_KINDS = {tag: kind for kind, tag in LIST_TAGS.items()}
_INFERRED_DTYPES = {"int64": "int64", "float": "float"}


class Stored(NamedTuple):
    """One feature in a batch: which records have it, how many values each has, and the values.

    The values are int64, float32 or large_binary, and never null. Joining the feature's annexes
    makes floats float64, and adds the `shapes` of arrays whose shape the schema doesn't tell.
    """

    present: np.ndarray
    counts: np.ndarray
    values: pa.Array
    shapes: Stored | None = None


class ParsedExamples:
    """A parsed batch of Examples.

    An *entry* is one feature of one record, and an *item* is one field of an entry's list.
    """

    def __init__(self, records: Records) -> None:
        self._batch = batch = Batch(*bytes_of(as_array(records)))
        self.count = len(batch.offsets) - 1
        top = batch.fields(batch.offsets[:-1], batch.offsets[1:])
        self.sequences = int(_last_of_run(top.tagged(SECOND).owner).sum())
        maps = top.tagged(FIRST)
        entries = batch.fields(maps.start, maps.end).tagged(FIRST)
        self._rows = maps.owner.take(entries.owner)
        keys, values = batch.keys_and_values(entries.start, entries.end)
        self.names, self._name_of = self._read_names(entries, keys)
        self._kind_of, self._items = self._read_lists(values)
        # Arrays by entry have a last place for the entry -1, which stands for an absent feature.
        self._item_counts = np.bincount(self._items.owner, minlength=len(self._rows) + 1)
        self._ranges = ranges(batch.data, self._items.start, self._items.end)
        self._first_items = offsets_from(self._item_counts)

    def _read_names(self, entries: Fields, keys: Fields) -> tuple[list[str], np.ndarray]:
        """Return the distinct feature names, and for each entry the index of its name."""
        start, end = keys.start, keys.end
        if not np.array_equal(keys.owner, np.arange(len(entries.owner))):
            # The last key counts, and a missing one is empty.
            keys = keys.where(_last_of_run(keys.owner))
            start, end = entries.start.copy(), entries.start.copy()
            start[keys.owner], end[keys.owner] = keys.start, keys.end
        coded = gather(self._batch.data, start, end).dictionary_encode()
        name_of = numbers_of(coded.indices, np.int32)
        names: list[str] = []
        try:
            names.extend(map(feature_name, coded.dictionary.to_pylist()))
        except MalformedExample as error:
            error.row = int(self._rows[(name_of == len(names)).argmax()])
            raise
        return names, name_of

    def _read_lists(self, features: Fields) -> tuple[np.ndarray, Fields]:
        """Return each entry's list tag (0 without a list), and the items, owned by entries."""
        lists = self._batch.fields(features.start, features.end)
        lists = lists.where((lists.tag == FIRST) | (lists.tag == SECOND) | (lists.tag == THIRD))
        lists = lists._replace(owner=features.owner.take(lists.owner))
        last = _last_of_run(lists.owner)
        if not last.all():
            # Lists of one kind add up, and a list of another kind replaces those before it.
            run = offsets_from(last | _last_of_run(lists.tag))[:-1]
            lists = lists.where(np.isin(run, run[last]))
        kind_of = np.zeros(len(self._rows) + 1, np.uint8)
        kind_of[lists.owner] = lists.tag
        items = self._batch.fields(lists.start, lists.end)
        items = items._replace(owner=lists.owner.take(items.owner))
        known = items.tag == FIRST
        if not known.all():
            for kind, tag in UNPACKED_TAGS.items():
                known |= (items.tag == tag) & (kind_of.take(items.owner) == kind)
        return kind_of, items.where(known)

    def read(self, schema: Mapping[str, Feature]) -> dict[str, Stored]:
        """Collect the values of the schema's features, and ignore all other features."""
        by_kind = {
            kind: [name for name, feature in schema.items() if feature.kind == kind]
            for kind in (*LIST_TAGS, None)
        }
        place = {name: i for i, name in enumerate(n for names in by_kind.values() for n in names)}
        places = np.array([place.get(name, len(place)) for name in self.names], np.int64)
        # Of repeated keys the last counts, and the last line of the table takes unwanted names.
        table = np.full((len(place) + 1, self.count), -1)
        cells = (places * self.count).take(self._name_of) + self._rows
        np.maximum.at(table.ravel(), cells, np.arange(len(cells)))
        stored = {}
        for kind, names in by_kind.items():
            if names:
                entries = table[place[names[0]] :][: len(names)]
                stored.update(self._read_kind(kind, {n: schema[n] for n in names}, entries))
        return {name: stored[name] for name in schema}

    def _read_kind(
        self, kind: str | None, schema: Schema, entries: np.ndarray
    ) -> dict[str, Stored]:
        tags = self._kind_of.take(entries)
        typed = tags != 0
        wrong = typed & (tags != LIST_TAGS.get(kind or "", 0))
        if wrong.any():
            line, row = np.argwhere(wrong)[0]
            problem = f"it holds {_KINDS[tags[line, row]]} values, not {kind or 'no'} values"
            raise misfit(list(schema)[line], problem, row)
        values, offsets = self._values(kind, entries.ravel())
        counts = np.diff(offsets).reshape(entries.shape)
        bounds = offsets[np.arange(len(schema) + 1) * self.count].tolist()
        return {
            # A feature with no list is how some writers say null, and how we say an untyped [].
            name: Stored(
                entries[i] >= 0 if None in feature.shape else typed[i],
                counts[i],
                values.slice(bounds[i], bounds[i + 1] - bounds[i]),
            )
            for i, (name, feature) in enumerate(schema.items())
        }

    def _values(self, kind: str | None, entries: np.ndarray) -> tuple[pa.Array, np.ndarray]:
        """Return the entries' values end to end, and each entry's offset among them."""
        items = self._items
        counts = self._item_counts.take(entries)
        offsets = offsets_from(counts)
        order = self._first_items.take(entries)
        if counts.max(initial=0) <= 1:
            order = order[counts > 0]
        else:
            order = (order - offsets[:-1]).repeat(counts) + np.arange(offsets[-1])
        packed = self._ranges.take(number_array(2 * order))
        if kind not in ("int64", "float"):
            return packed, offsets
        try:
            numbers, bounds = unpack_numbers(kind, packed)
        except MalformedExample as error:
            error.row = row_at(self._batch.offsets, items.start[order[error.row]])
            raise
        return number_array(numbers), bounds.take(offsets)

    def infer(self) -> Schema:
        """Infer the narrowest schema of the batch, with features in order of appearance."""
        cells = (self._name_of.astype(np.int64) * self.count + self._rows)[::-1]
        entries = len(cells) - 1 - np.unique(cells, return_index=True)[1]
        entries = entries[self._kind_of[entries] != 0]
        tags, name_of = self._kind_of[entries], self._name_of[entries]
        mixed = (name_of[1:] == name_of[:-1]) & (tags[1:] != tags[:-1])
        if mixed.any():
            at = mixed.argmax()
            raise RowError(
                f"Feature {self.names[name_of[at]]!r} is {_KINDS[tags[at]]} in one record and "
                f"{_KINDS[tags[at + 1]]} in another. Convert it to one type with a hook.",
                self._rows[entries[at + 1]],
            )
        counts = np.zeros(len(entries), np.int64)
        for tag, kind in _KINDS.items():
            counts[tags == tag] = np.diff(self._values(kind, entries[tags == tag])[1])
        schema = dict.fromkeys(self.names, Feature(None, nullable=True))
        ends = np.flatnonzero(_last_of_run(name_of)) + 1
        for start, end in zip([0, *ends], ends, strict=False):
            kind, most = _KINDS[tags[start]], int(counts[start:end].max())
            fixed = counts[start:end].min() == most > 0
            shape = (None,) if not fixed else () if most == 1 else (most,)
            feature = Feature(
                kind, _INFERRED_DTYPES.get(kind), shape, bool(end - start < self.count)
            )
            schema[self.names[name_of[start]]] = feature
        return schema


def as_array(records: Records) -> pa.Array:
    """Convert records to one `large_binary` array, and refuse a null record."""
    if isinstance(records, pa.ChunkedArray):
        records = records.cast(pa.large_binary()).combine_chunks()
    if not isinstance(records, pa.Array):
        records = list(records)
        sizes = np.fromiter(map(len, records), np.int64, len(records))
        return binary_array(np.frombuffer(b"".join(records), np.uint8), offsets_from(sizes))
    if records.null_count:
        raise malformed("it is null", records.is_null().index(True).as_py())
    return records if records.type == pa.large_binary() else records.cast(pa.large_binary())


def _last_of_run(values: np.ndarray) -> np.ndarray:
    """Flag each value that differs from the next one."""
    last = np.ones(len(values), bool)
    np.not_equal(values[1:], values[:-1], out=last[:-1])
    return last


def unpack_numbers(kind: str | None, packed: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Decode packed runs of numbers, and return the numbers with each run's offset among them.

    An error's `row` is the index of the run.
    """
    data, offsets = bytes_of(packed)
    if kind == "int64":
        return unpack_varints(data, offsets)
    cut = offsets[1:] & 3 != 0
    if cut.any():
        raise malformed("a list of floats is cut short", int(cut.argmax()))
    return data.view("<f4"), offsets >> 2
