"""The input pipeline of `--label`: Examples or table rows, parsed a batch at a time.

Rows are first encoded as Examples, so a table and the dataset converted from it give the model
the very same tensors. `stored` decodes what they hold as bytes.
"""

from __future__ import annotations

import functools
import itertools
import logging
import math
import re
from collections.abc import Iterator
from dataclasses import replace

import keras
import numpy as np
import pyarrow as pa
import tensorflow as tf

from dataprep.encoding.columns import encode_batch
from readers.base import Metadata, Reader
from readers.errors import DataprepError
from readers.examples import decode_batch
from readers.examples.batches import read_features
from readers.schema import REST, Feature, Schema
from readers.tables.base import check_columns
from readers.tensorflow import Batch, from_batches
from trainer.data import stored
from trainer.data.batches import Tensors
from trainer.data.model_inputs import FILE_NAMES, MISSING, TOO_LONG, InputColumns
from trainer.data.pipeline import Chunks, Pipeline, read_tasks
from trainer.data.sources import columns_of, schema_of_reader
from trainer.data.views import ReaderView, declared_schema, in_trained_types, time_kind
from trainer.mode import Mode

_DTYPES = {"int64": tf.int64, "float": tf.float32, "bytes": tf.string}
_ZEROS = {"int64": 0, "float": 0.0, "bytes": b""}
# What a null is parsed as, before its mask is taken. A stored NaN counts as missing too.
_MARKS = {"int64": -0x7FFF_5EED_D1CE_0B0E, "float": math.nan, "bytes": b"\xff\x00null\x00\xfe"}
_CHUNKS_SEARCHED = 16


class LabelPipeline(Pipeline):
    """Parses Examples into the model's inputs, the label and the sample weight.

    `trained` has all the features of the training data, and `columns` those that may be inputs.
    Evaluation data that lacks the column `weight` counts each record once.
    """

    def __init__(
        self,
        source: Reader,
        mode: Mode,
        model: keras.Model,
        columns: Schema,
        *,
        label: str,
        fill_nulls: bool,
        weight: str | None = None,
        trained: Schema | None = None,
    ) -> None:
        found = schema_of_reader(source)
        self._label = None if mode == Mode.PREDICTION else label
        is_weighted = mode == Mode.TRAINING or (mode == Mode.EVALUATION and weight in found)
        self._weight, self._fill_nulls = weight if is_weighted else None, fill_nulls
        targets = [name for name in (self._label, self._weight) if name]
        check_columns(targets, list(found))
        self._inputs = InputColumns(model, columns, label)
        check_columns(names := [*self._inputs.columns, *targets], list(found))
        # An image that can't be decoded is reported by its file's name.
        self._file_names = {n: found[n] for n in FILE_NAMES if n in found and self._inputs.images}
        # Labels and weights may be numbers of any type. Only a label that is a time has a unit.
        times = {n: f for n, f in (trained or {}).items() if n == label and time_kind(f)}
        trained = columns | times
        # An input of floats takes fractions, even if the training's values were all whole.
        for name in self._inputs.floats.intersection(self._inputs.columns):
            then, now = trained[name], found[name]
            if (then.kind, now.kind) == ("int64", "float") and not time_kind(then):
                trained[name] = replace(then, kind=now.kind, dtype=now.dtype)
        converted = in_trained_types(source, trained, names=[*names, *self._file_names])
        found = found | (declared_schema(converted) or {})  # The first is the reader's own.
        self._schema = {name: _agreed(name, found[name], trained.get(name)) for name in names}
        # Keras rounds to float32 whatever goes to any other model or input, so rests aren't parsed.
        self._exact = [
            name
            for name, feature in self._schema.items()
            if feature.has_rest
            if name in self._inputs.wide
            or self._inputs.dtype(trained.get(name, feature)) == tf.float64
        ]
        self._reported_nulls = False
        schema = self._file_names | self._schema
        encode = functools.partial(_encoded, columns_of(schema))
        super().__init__(ReaderView(converted, Metadata(schema=schema), encode), mode)

    def uneven_lists(self) -> Iterator[tuple[str, tf.Tensor]]:
        """Yield each padded column with two records: one with a short list, one with a long one."""
        left = list(self._inputs.padded)
        chunks = map(self.labelled, read_tasks(self.reader, self.reader.tasks()))
        for records in itertools.islice(filter(len, chunks), _CHUNKS_SEARCHED if left else 0):
            for name in list(left):
                lengths = read_features(records, {name: self._schema[name]})[name].counts
                short = np.where(lengths > 0, lengths, lengths.max()).argmin()
                if lengths[short] < lengths.max():
                    left.remove(name)
                    yield name, tf.constant(records.take([short, lengths.argmax()]).to_pylist())
            if not left:
                return

    def _prepared(self, batches: Iterator[Batch]) -> Iterator[pa.Array]:
        for records in map(self.labelled, batches):
            if self._weight:
                self._check_weights(self._weight, records)
            yield records

    def _check_weights(self, name: str, records: pa.Array) -> None:
        column = decode_batch(records, {name: self._schema[name]}).column(0)
        weights = column.to_numpy(zero_copy_only=False)
        if weights.dtype.kind not in "biuf":
            wrong = [None] if column.null_count else column[:1].to_pylist()
        else:
            wrong = column.filter(~(np.isfinite(weights) & (weights >= 0))).to_pylist()
        if wrong:
            raise DataprepError(
                f"The column {name!r} of the {self.mode} data has the weight {wrong[0]!r:.40}. "
                "A weight is one finite number, 0 or more."
            )

    def _dataset(self, chunks: Chunks, size: int, skip: int) -> tf.data.Dataset:
        def wanted() -> Iterator[pa.Array]:
            left = skip
            for chunk in chunks():
                yield chunk.slice(min(left, len(chunk)))
                left -= min(left, len(chunk))

        parse = tf.autograph.experimental.do_not_convert(lambda records: self.parse(records))
        threads = tf.data.AUTOTUNE if self._inputs.images else None
        return from_batches(wanted, self.reader, size).map(parse, threads)

    def labelled(self, records: pa.Array) -> pa.Array:
        """Leave out the records whose label is null, with a warning the first time."""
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

    def parse(self, records: tf.Tensor) -> Tensors:
        """Parse serialized Examples into features, with labels and weights unless predicting."""
        specs = {name: self._spec(name, feature) for name, feature in self._schema.items()}
        specs |= {name + REST: tf.io.FixedLenFeature((), tf.string, b"") for name in self._exact}
        values = tf.io.parse_example(records, specs)
        for name in self._exact:
            values[name] = stored.with_rests(values[name], values.pop(name + REST))
        for name, feature in self._schema.items():
            if name in self._inputs.masked:
                values[name], values[name + MISSING] = _unmark(values[name], _as_stored(feature))
            values[name] = stored.numbers(values[name], feature)
        features = self._inputs.arrange(values)
        if self._label is None:
            return features
        labels = self._inputs.as_trained(values[self._label], self._schema[self._label])
        if self._weight is None:
            return features, labels
        return features, labels, tf.cast(values[self._weight], keras.config.floatx())

    def _spec(self, name: str, feature: Feature) -> tf.io.FixedLenFeature | tf.io.RaggedFeature:
        if feature.raw and not feature.fixed:
            return tf.io.FixedLenFeature((), tf.string, b"")
        kind, feature, default = feature.kind or "float", _as_stored(feature), None
        if not feature.fixed:
            return tf.io.RaggedFeature(_DTYPES[kind])
        if name in self._inputs.masked or (self._fill_nulls and name != self._label):
            value = (_MARKS if name in self._inputs.masked else _ZEROS)[kind]
            default = np.full(feature.block, value, _DTYPES[kind].as_numpy_dtype)
        return tf.io.FixedLenFeature(feature.block, _DTYPES[kind], default)

    def _explain(self, problem: str, chunks: Chunks) -> str:
        if null := re.search(r"Feature: (.*) \(data type: \w+\) is required", problem):
            return (
                f"The column {null[1]!r} has nulls in the {self.mode} data. Give the model an "
                f"input named {null[1] + MISSING!r}, which tells it where they are, or pass "
                "--fill-nulls to read them as 0 or ''."
            )
        if long := re.search(f"<(.*)> {TOO_LONG}", problem):
            return (
                f"The {self.mode} data {TOO_LONG} {long[1]!r}. Cut the lists in a hook, or give "
                "keras.Input a greater length."
            )
        if self._inputs.images and (fault := self._first_bad_image(chunks)):
            return fault
        if self._inputs.images and "Incompatible shapes" in problem:
            return (
                f"The images of the {self.mode} data differ in size. Give keras.Input a height "
                "and a width, and they are resized to it."
            )
        return f"The {self.mode} data doesn't parse as its schema says: {problem}"

    def _first_bad_image(self, chunks: Chunks) -> str | None:
        """Decode the images one by one to name the bad one, which TensorFlow's error doesn't."""
        images = self._inputs.images
        schema = self._file_names | {name: self._schema[name] for name in images}
        for records in chunks():
            for row in decode_batch(records, schema).to_pylist():
                for name, target in images.items():
                    try:
                        stored.decode_image(row[name] or b"", target)
                    except tf.errors.OpError:
                        what = next((row[one] for one in self._file_names), "A record")
                        return (
                            f"{what} in the {self.mode} data has no whole PNG, JPEG, GIF or BMP "
                            f"image in its column {name!r}. Remove it, or convert the data with "
                            "a hook that leaves it out."
                        )
        return None


def _encoded(columns: list[str], batch: Batch) -> pa.Array:
    is_table = isinstance(batch, pa.RecordBatch)
    return encode_batch(batch.select(columns)).records if is_table else batch


def _as_stored(feature: Feature) -> Feature:
    return Feature("bytes") if feature.raw else feature


def _agreed(name: str, found: Feature, trained: Feature | None) -> Feature:
    """Return the feature to parse a column as, unless its type clashes with the training's."""
    if trained is None:
        return found
    if found.kind is None:
        return trained
    now, then = stored.kind_of(found), stored.kind_of(trained)
    # Times have been converted by now, unless their reader declares no types.
    has_other_unit = found.dtype not in (None, trained.dtype) and time_kind(trained)
    if has_other_unit or (now == "bytes") != (then == "bytes"):
        raise DataprepError(
            f"The column {name!r} was {trained.dtype or trained.kind} in the training data and is "
            f"{found.dtype or found.kind} here. Read both with the same types."
        )
    if (now, then) == ("float", "int64"):
        raise DataprepError(
            f"The column {name!r} held integers in the training data and holds floats here, "
            "which would be rounded. Read both with the same types."
        )
    keeps_shape = trained.fixed and (found.fixed or found.raw or not trained.shape)
    return found if keeps_shape else replace(found, shape=trained.shape)


def _unmark(values: tf.Tensor, feature: Feature) -> tuple[tf.Tensor, tf.Tensor]:
    """Replace the marks of nulls with zeros, and return the values with a mask of the nulls."""
    kind = feature.kind or "float"
    absent = tf.math.is_nan(values) if kind == "float" else tf.equal(values, _MARKS[kind])
    filled = tf.where(absent, tf.constant(_ZEROS[kind], values.dtype), values)
    if feature.block:
        absent = tf.reduce_any(absent, list(range(1, len(feature.block) + 1)))
    return filled, tf.cast(absent, tf.float32)
