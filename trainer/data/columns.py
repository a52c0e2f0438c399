"""The input pipeline of `--label`: Examples or table rows, parsed a batch at a time.

Rows are first encoded as Examples, so a table and the dataset converted from it give the model
the very same tensors.
"""

from __future__ import annotations

import logging
import math
import re
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import pyarrow as pa
import tensorflow as tf

from dataprep.encoding.columns import encode_batch
from readers.base import Metadata, Reader, Task
from readers.errors import DataprepError
from readers.examples import decode_batch
from readers.schema import Feature, Schema
from readers.tables.base import check_columns
from readers.tensorflow import from_batches
from trainer.data.matching import inputs_of, match, names_of
from trainer.data.pipeline import Chunks, Pipeline
from trainer.data.sources import columns_of, schema_of_reader
from trainer.mode import Mode

MISSING = "_missing"
_DTYPES = {"int64": tf.int64, "float": tf.float32, "bytes": tf.string}
_ZEROS = {"int64": 0, "float": 0.0, "bytes": b""}
# What a null is parsed as, before its mask is taken. A stored NaN counts as missing too.
_MARKS = {"int64": -0x7FFF_5EED_D1CE_0B0E, "float": math.nan, "bytes": b"\xff\x00null\x00\xfe"}
_EXACT = {"double": tf.float64, "uint64": tf.uint64}


def feature_columns(reader: Reader, label: str) -> Schema:
    schema = schema_of_reader(reader)
    return {name: feature for name, feature in schema.items() if name != label and feature.kind}


class _ExampleReader(Reader):
    """A reader's records as Examples that hold at least the features of `schema`."""

    def __init__(self, source: Reader, schema: Schema) -> None:
        self._source, self._schema, self._columns = source, schema, columns_of(schema)

    @property
    def metadata(self) -> Metadata:
        return Metadata(schema=self._schema)

    def create_shards(self) -> dict[str, tuple[int, int]]:
        return self._source.create_shards()

    def encode(self, batch: Any) -> pa.Array:
        if isinstance(batch, pa.RecordBatch):
            return encode_batch(batch.select(self._columns)).records
        return batch

    def read_batches(self, task: Task) -> Iterator[pa.Array]:
        return map(self.encode, self._source.read_batches(task))

    def read_records(self, task: Task) -> Iterator[bytes]:
        for batch in self.read_batches(task):
            yield from batch.to_pylist()


class LabelPipeline(Pipeline):
    """`columns` are those that the training data had, beside the label."""

    reader: _ExampleReader

    def __init__(
        self,
        source: Reader,
        mode: Mode,
        model: keras.Model,
        columns: Schema,
        *,
        label: str,
        fill_nulls: bool,
    ) -> None:
        self._label = None if mode == Mode.PREDICTION else label
        self._fill_nulls = fill_nulls
        found = schema_of_reader(source)
        check_columns([self._label] if self._label else [], list(found))
        self._inputs = _Inputs(model, columns, label)
        names = [*self._inputs.columns, *([self._label] if self._label else [])]
        check_columns(names, list(found))
        self._schema = {name: _agreed(name, found[name], columns.get(name)) for name in names}
        self._reported_nulls = False
        super().__init__(source, _ExampleReader(source, self._schema), mode)

    def parsable(self, batch: Any) -> Any:
        return self.reader.encode(batch)

    def _dataset(self, chunks: Chunks, size: int, skip: int) -> tf.data.Dataset:
        def wanted() -> Iterator[pa.Array]:
            left = skip
            for chunk in map(self.labelled, chunks()):
                yield chunk.slice(min(left, len(chunk)))
                left -= min(left, len(chunk))

        parse = tf.autograph.experimental.do_not_convert(lambda records: self.parse(records))
        return from_batches(wanted, self.reader, size).map(parse)

    def labelled(self, records: pa.Array) -> pa.Array:
        if self._label is None or not self._schema[self._label].nullable:
            return records
        labels = decode_batch(records, {self._label: self._schema[self._label]}).column(0)
        if not labels.null_count:
            return records
        if not self._reported_nulls:
            self._reported_nulls = True
            logging.getLogger("dataprep").warning(
                "Records whose %r is null are left out of the %s data.", self._label, self.mode
            )
        return records.filter(labels.is_valid())

    def parse(self, records: tf.Tensor) -> Any:
        """The features of a batch of serialized Examples, with the labels unless predicting."""
        specs = {name: self._spec(name, feature) for name, feature in self._schema.items()}
        values = tf.io.parse_example(records, specs)
        for name, feature in self._schema.items():
            if name in self._inputs.masked:
                values[name], values[name + MISSING] = _unmark(values[name], feature)
            if feature.kind == "bytes" and feature.dtype in _EXACT and feature.fixed:
                exact = _EXACT[feature.dtype]
                raw = tf.io.decode_raw(values[name], tf.uint8, fixed_length=8)
                values[name] = tf.bitcast(raw, exact)
        features = self._inputs.arrange(values)
        return features if self._label is None else (features, values[self._label])

    def _spec(self, name: str, feature: Feature) -> Any:
        kind = feature.kind or "float"
        if not feature.fixed:
            return tf.io.RaggedFeature(_DTYPES[kind])
        default = None
        if name in self._inputs.masked or (self._fill_nulls and name != self._label):
            value = (_MARKS if name in self._inputs.masked else _ZEROS)[kind]
            default = np.full(feature.block, value, _DTYPES[kind].as_numpy_dtype)
        return tf.io.FixedLenFeature(feature.block, _DTYPES[kind], default)

    def _explain(self, problem: str) -> str:
        if null := re.search(r"Feature: (.*) \(data type: \w+\) is required", problem):
            return (
                f"The column {null[1]!r} has nulls in the {self.mode} data. Give the model an "
                f"input named {null[1] + MISSING!r}, which tells it where they are, or pass "
                "--fill-nulls to read them as 0 or ''."
            )
        return f"The {self.mode} data doesn't parse as its schema says: {problem}"


def _agreed(name: str, found: Feature, trained: Feature | None) -> Feature:
    """How to parse a column, given how it was in the training data."""
    if trained is None:
        return found
    if found.kind is None or (found.kind == trained.kind and not trained.fixed):
        return trained
    if (found.kind == "bytes") != (trained.kind == "bytes") and not (
        {found.dtype, trained.dtype} <= set(_EXACT)
    ):
        raise DataprepError(
            f"The column {name!r} was {trained.dtype or trained.kind} in the training data and is "
            f"{found.dtype or found.kind} here. Read both with the same types."
        )
    if (found.kind, trained.kind) == ("float", "int64"):
        raise DataprepError(
            f"The column {name!r} held integers in the training data and holds floats here, "
            "which would be rounded. Read both with the same types."
        )
    return found


def _unmark(values: tf.Tensor, feature: Feature) -> tuple[tf.Tensor, tf.Tensor]:
    kind = feature.kind or "float"
    absent = tf.math.is_nan(values) if kind == "float" else tf.equal(values, _MARKS[kind])
    filled = tf.where(absent, tf.constant(_ZEROS[kind], values.dtype), values)
    if feature.block:
        absent = tf.reduce_any(absent, list(range(1, len(feature.block) + 1)))
    return filled, tf.cast(absent, tf.float32)


class _Inputs:
    """Which columns a model takes, and in what form.

    Inputs named after columns get those. One input of another name gets all the columns side by
    side, as does a Sequential model. A subclassed model gets a dict of all of them.
    """

    def __init__(self, model: keras.Model, schema: Schema, label: str) -> None:
        self._schema = schema
        self._targets = inputs_of(model)
        known = {label, *schema, *(name + MISSING for name in schema)}
        self._names = list(schema)
        if self._targets is not None:
            names = keras.tree.flatten(names_of(self._targets, known))
            if label in names:
                raise DataprepError(
                    f"The label {label!r} is also an input of the model. Remove it."
                )
            if len(names) == 1 and names[0] not in schema:
                self._check_side_by_side()
            else:
                self._names = names
        masks = [name for name in self._names if name not in schema and name.endswith(MISSING)]
        self.masked = [name.removesuffix(MISSING) for name in masks]
        wanted = {*self._names, *self.masked} - set(masks)
        check_columns(sorted(wanted), list(schema))
        self.columns = [name for name in schema if name in wanted]
        for name in self.masked:
            if not schema[name].fixed:
                raise DataprepError(
                    f"{name!r} is a list, which is empty where it is null. "
                    f"Remove the input {name + MISSING!r}."
                )

    def _check_side_by_side(self) -> None:
        others = [
            name
            for name, f in self._schema.items()
            if not f.fixed or (f.kind == "bytes" and f.dtype not in _EXACT)
        ]
        if others and len(self._schema) > 1:
            raise DataprepError(
                "The model's one input is named after no column, so it gets them all as a vector, "
                f"and these are not numbers of a fixed size: {', '.join(others)}. Name the inputs "
                "after columns, choose columns with --columns, or define dataset_fn."
            )

    def arrange(self, values: dict[str, Any]) -> Any:
        columns = {name: values[name] for name in self._names}
        if self._targets is None:
            return {name: _as_trained(one, self._schema[name]) for name, one in columns.items()}
        return match(columns, self._targets, _fitted)


def _as_trained(values: Any, trained: Feature) -> Any:
    return tf.cast(values, tf.float32) if trained.kind == "float" else values


def _fitted(values: Any, target: Any) -> Any:
    """A column in the type and shape of the `keras.Input` that takes it."""
    if (values.dtype == tf.string) != (target.dtype == "string"):
        raise DataprepError(
            f"The input {target.name!r} is {target.dtype}, and its column is {values.dtype.name}. "
            "Give keras.Input the column's dtype."
        )
    values = tf.cast(values, target.dtype)
    if isinstance(values, tf.RaggedTensor):
        return values if getattr(target, "ragged", False) else values.to_tensor()
    shape = target.shape[1:]
    if None not in shape and math.prod(shape) == math.prod(values.shape[1:]):
        return tf.reshape(values, [-1, *shape])
    return values
