"""The input pipeline of `--label`: Examples or table rows, parsed a batch at a time.

Rows are first encoded as Examples, so a table and the dataset converted from it give the model
the very same tensors. `stored` decodes what they hold as bytes.
"""

from __future__ import annotations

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
from readers.base import Metadata, Reader, Task
from readers.errors import DataprepError
from readers.examples import decode_batch
from readers.schema import REST, Feature, Schema
from readers.tables.base import check_columns
from readers.tensorflow import Batch, from_batches
from trainer.data import stored
from trainer.data.batches import Tensors
from trainer.data.matching import inputs_of, match, names_of
from trainer.data.pipeline import Chunks, Pipeline
from trainer.data.sources import columns_of, schema_of_reader
from trainer.mode import Mode

MISSING = "_missing"
_DTYPES = {"int64": tf.int64, "float": tf.float32, "bytes": tf.string}
_ZEROS = {"int64": 0, "float": 0.0, "bytes": b""}
# What a null is parsed as, before its mask is taken. A stored NaN counts as missing too.
_MARKS = {"int64": -0x7FFF_5EED_D1CE_0B0E, "float": math.nan, "bytes": b"\xff\x00null\x00\xfe"}
_FILE_NAMES = ("filename", "__key__")


def feature_columns(reader: Reader, label: str) -> Schema:
    """Return the features of the reader's data that a model may take: all but the label."""
    schema = schema_of_reader(reader)
    return {name: feature for name, feature in schema.items() if name != label and feature.kind}


class _ExampleReader(Reader):
    """Serves another reader's records as Examples with at least the features of `schema`."""

    def __init__(self, source: Reader, schema: Schema) -> None:
        self._source, self._schema, self._columns = source, schema, columns_of(schema)

    @property
    def metadata(self) -> Metadata:
        return Metadata(schema=self._schema)

    def create_shards(self) -> dict[str, tuple[int, int]]:
        return self._source.create_shards()

    def encode(self, batch: Batch) -> pa.Array:
        if isinstance(batch, pa.RecordBatch):
            return encode_batch(batch.select(self._columns)).records
        return batch

    def read_batches(self, task: Task) -> Iterator[pa.Array]:
        return map(self.encode, self._source.read_batches(task))

    def read_records(self, task: Task) -> Iterator[bytes]:
        for batch in self.read_batches(task):
            yield from batch.to_pylist()


class LabelPipeline(Pipeline):
    """Parses Examples into the model's inputs and the label. `columns` are the training data's."""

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
        self._inputs = _InputColumns(model, columns, label)
        names = [*self._inputs.columns, *([self._label] if self._label else [])]
        check_columns(names, list(found))
        self._schema = {name: _agreed(name, found[name], columns.get(name)) for name in names}
        # Keras rounds to float32 whatever goes to any other model or input, so rests aren't parsed.
        outputs = keras.tree.flatten(getattr(model, "outputs", None) or [])
        is_wide = "float64" in (model.compute_dtype, *(output.dtype for output in outputs))
        self._exact = [
            name
            for name, feature in self._schema.items()
            if feature.has_rest and (is_wide or name in self._inputs.wide)
        ]
        self._reported_nulls = False
        # An image that can't be decoded is reported by its file's name.
        self._file_names = {n: found[n] for n in _FILE_NAMES if n in found and self._inputs.images}
        super().__init__(source, _ExampleReader(source, self._file_names | self._schema), mode)

    def parsable(self, batch: Batch) -> pa.Array:
        return self.reader.encode(batch)

    def _dataset(self, chunks: Chunks, size: int, skip: int) -> tf.data.Dataset:
        def wanted() -> Iterator[pa.Array]:
            left = skip
            for chunk in map(self.labelled, chunks()):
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
        """Parse serialized Examples into features, with the labels unless predicting."""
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
        return features, _as_trained(values[self._label], self._schema[self._label])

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
        for records in map(self.labelled, chunks()):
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


def _as_stored(feature: Feature) -> Feature:
    return Feature("bytes") if feature.raw else feature


def _agreed(name: str, found: Feature, trained: Feature | None) -> Feature:
    """Return the feature to parse a column as, unless its type clashes with the training's."""
    if trained is None:
        return found
    if found.kind is None:
        return trained
    now, then = stored.kind_of(found), stored.kind_of(trained)
    if (now == "bytes") != (then == "bytes"):
        raise DataprepError(
            f"The column {name!r} was {trained.dtype or trained.kind} in the training data and is "
            f"{found.dtype or found.kind} here. Read both with the same types."
        )
    if (now, then) == ("float", "int64"):
        raise DataprepError(
            f"The column {name!r} held integers in the training data and holds floats here, "
            "which would be rounded. Read both with the same types."
        )
    return found if trained.fixed else replace(found, shape=trained.shape)


def _unmark(values: tf.Tensor, feature: Feature) -> tuple[tf.Tensor, tf.Tensor]:
    """Replace the marks of nulls with zeros, and return the values with a mask of the nulls."""
    kind = feature.kind or "float"
    absent = tf.math.is_nan(values) if kind == "float" else tf.equal(values, _MARKS[kind])
    filled = tf.where(absent, tf.constant(_ZEROS[kind], values.dtype), values)
    if feature.block:
        absent = tf.reduce_any(absent, list(range(1, len(feature.block) + 1)))
    return filled, tf.cast(absent, tf.float32)


class _InputColumns:
    """Decides which columns a model takes, and in what form.

    Inputs named after columns get those columns. A single input of another name gets all the
    columns side by side, as does a Sequential model, or the column of image files if it takes
    images. A subclassed model gets a dict of all the columns.

    Attributes:
        columns: The columns to parse.
        masked: The columns for which the model has an input that marks the nulls.
        images: For each column of image files, the input that takes their pixels.
        wide: The columns that go to an input of float64 or of integers.
    """

    def __init__(self, model: keras.Model, schema: Schema, label: str) -> None:
        self._schema = schema
        self._targets = inputs_of(model)
        known = {label, *schema, *(name + MISSING for name in schema)}
        self._names = list(schema)
        self.images: dict[str, keras.KerasTensor] = {}
        self.wide: set[str] = set()
        if self._targets is not None:
            names = keras.tree.flatten(names_of(self._targets, known))
            if label in names:
                raise DataprepError(
                    f"The label {label!r} is also an input of the model. Remove it."
                )
            targets = keras.tree.flatten(self._targets)
            if len(names) == 1 and names[0] not in schema:
                names = self._for_one_input(targets[0])
            self._names = names
            pairs = zip(names, itertools.cycle(targets))
            self.wide = {name for name, one in pairs if one.dtype.endswith(("64", "int32"))}
            self.images = {
                name: target
                for name, target in zip(names, targets, strict=False)
                if name in schema and stored.may_be_image(schema[name])
                if stored.takes_images(target)
            }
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

    def _for_one_input(self, target: keras.KerasTensor) -> list[str]:
        features = self._schema.items()
        files = [n for n, f in features if stored.may_be_image(f) and n not in _FILE_NAMES]
        if len(files) == 1 and stored.takes_images(target):
            return files
        others = [n for n, f in features if not f.fixed or stored.kind_of(f) == "bytes"]
        if others and len(self._schema) > 1:
            raise DataprepError(
                "The model's one input is named after no column, so it gets them all as a vector, "
                f"and these are not numbers of a fixed size: {', '.join(others)}. Name the inputs "
                "after columns, choose columns with --columns, or define dataset_fn."
                + " For images, begin the model with keras.Input((HEIGHT, WIDTH, 3))."
                * bool(files)
            )
        return list(self._schema)

    def arrange(self, values: dict[str, Tensors]) -> Tensors:
        columns = {name: values[name] for name in self._names}
        columns |= {n: stored.decode_images(columns[n], one) for n, one in self.images.items()}
        if self._targets is None:
            return {name: _as_trained(one, self._schema[name]) for name, one in columns.items()}
        return match(columns, self._targets, _fitted)


def _as_trained(values: Tensors, trained: Feature) -> Tensors:
    if values.dtype in (tf.string, tf.float64):
        return values
    return tf.cast(values, stored.model_dtype(trained))


def _fitted(values: Tensors, target: keras.KerasTensor) -> Tensors:
    """Convert a column to the type and shape of the `keras.Input` that takes it."""
    if (values.dtype == tf.string) != (target.dtype == "string"):
        raise DataprepError(
            f"The input {target.name!r} is {target.dtype}, and its column is {values.dtype.name}. "
            "Give keras.Input the column's dtype."
        )
    values = tf.cast(values, target.dtype)
    shape = target.shape[1:]
    if isinstance(values, tf.RaggedTensor):
        if getattr(target, "ragged", False):
            return values
        padded = values.to_tensor()
        if shape[1:] and shape[0] is None and None not in shape[1:]:
            rows = tf.shape(padded)[1] // math.prod(shape[1:])
            return tf.reshape(padded, [tf.shape(padded)[0], rows, *shape[1:]])
        return padded
    if None not in (*shape, *values.shape[1:]) and math.prod(shape) == math.prod(values.shape[1:]):
        return tf.reshape(values, [-1, *shape])
    return values
