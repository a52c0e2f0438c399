"""Decides which columns a model takes under `--label`, and gives each its input's form."""

from __future__ import annotations

import itertools
import math

import keras
import tensorflow as tf

from readers.errors import DataprepError
from readers.schema import Feature, Schema
from readers.tables.base import check_columns
from trainer.data import stored
from trainer.data.batches import Tensors
from trainer.data.matching import inputs_of, match, names_of

MISSING = "_missing"
FILE_NAMES = ("filename", "__key__")
TOO_LONG = "has a list that is longer than its input"


class InputColumns:
    """Decides which columns a model takes, and in what form.

    Inputs named after columns get those columns. A single input of another name gets all the
    columns side by side, as does a Sequential model, or the column of image files if it takes
    images. A subclassed model gets a dict of all the columns.

    Attributes:
        columns: The columns to parse.
        masked: The columns for which the model has an input that marks the nulls.
        images: For each column of image files, the input that takes their pixels.
        wide: The columns that go to an input of float64 or of integers.
        floats: The columns that go to an input of floats.
        padded: The lists that are padded to the longest in their batch.
    """

    def __init__(self, model: keras.Model, schema: Schema, label: str) -> None:
        self._schema = schema
        self._targets = inputs_of(model)
        known = {label, *schema, *(name + MISSING for name in schema)}
        self._names = list(schema)
        self.images: dict[str, keras.KerasTensor] = {}
        self.wide: set[str] = set()
        self.floats: set[str] = set()
        self.padded: list[str] = []
        outputs = keras.tree.flatten(getattr(model, "outputs", None) or [])
        self._is_wide = "float64" in (model.compute_dtype, *(output.dtype for output in outputs))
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
            pairs = list(zip(names, itertools.cycle(targets)))
            lists = [(n, one) for n, one in pairs if n in schema and not schema[n].fixed]
            for name, one in lists:
                _check_rows_stay_whole(name, schema[name], one)
            self.padded = [name for name, one in lists if _is_padded_to_batch(one)]
            self.wide = {name for name, one in pairs if one.dtype.endswith(("64", "int32"))}
            self.floats = {name for name, one in pairs if "float" in one.dtype}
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
        files = [n for n, f in features if stored.may_be_image(f) and n not in FILE_NAMES]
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

    def dtype(self, feature: Feature) -> tf.DType:
        """Return the type of a column's tensor where no `keras.Input` declares one."""
        return tf.float64 if self._is_wide and feature.has_rest else stored.model_dtype(feature)

    def as_trained(self, values: Tensors, trained: Feature) -> Tensors:
        return values if values.dtype == tf.string else tf.cast(values, self.dtype(trained))

    def arrange(self, values: dict[str, Tensors]) -> Tensors:
        columns = {name: values[name] for name in self._names}
        columns |= {n: stored.decode_images(columns[n], one) for n, one in self.images.items()}
        if self._targets is None:
            return {name: self.as_trained(one, self._schema[name]) for name, one in columns.items()}
        return match(columns, self._targets, _fitted)


def _check_rows_stay_whole(name: str, feature: Feature, target: keras.KerasTensor) -> None:
    """Refuse arrays whose rows vary in length, which are parsed flat and would be cut anew."""
    stored_axes = [size for size in feature.shape if size != 1]
    input_axes = [size for size in target.shape[1:] if size != 1]
    rows_vary = feature.shaped and None in stored_axes[1:]
    if rows_vary and len(input_axes) >= len(stored_axes) and not getattr(target, "ragged", False):
        raise DataprepError(
            f"The arrays in {name!r} are {feature.type_text}, and only their first axis can be "
            f"padded to fit the input {target.name!r}. Pad, resize or transpose them in a hook."
        )


def _is_padded_to_batch(target: keras.KerasTensor) -> bool:
    return not getattr(target, "ragged", False) and None in target.shape[1:]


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
        if None not in shape:
            return tf.reshape(_padded(values, math.prod(shape), target.name), [-1, *shape])
        padded = values.to_tensor()
        if shape[1:] and shape[0] is None and None not in shape[1:]:
            rows = tf.shape(padded)[1] // math.prod(shape[1:])
            return tf.reshape(padded, [tf.shape(padded)[0], rows, *shape[1:]])
        return padded
    if None in (*shape, *values.shape[1:]):
        return values
    if math.prod(shape) != math.prod(values.shape[1:]):
        raise DataprepError(
            f"The input {target.name!r} has the shape {shape}, and its column "
            f"{tuple(values.shape[1:])}. Give both the same number of values."
        )
    return tf.reshape(values, [-1, *shape])


def _padded(lists: tf.RaggedTensor, length: int, name: str) -> tf.Tensor:
    fits = tf.reduce_all(lists.row_lengths() <= length)
    with tf.control_dependencies([tf.debugging.Assert(fits, [f"<{name}> {TOO_LONG}"])]):
        return tf.identity(lists.to_tensor(shape=[None, length]))
