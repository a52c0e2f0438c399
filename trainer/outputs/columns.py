"""A model's outputs and the keys that go with them, as columns."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from readers.errors import DataprepError

PREDICTION = "prediction"
CLASS_NAME = "class_name"

Outputs: TypeAlias = "np.ndarray | Mapping[str, Outputs] | list[Outputs] | tuple[Outputs, ...]"


class Predicted(NamedTuple):
    """Some rows' outputs (an array, or a dict or list of arrays), with their keys and classes."""

    values: Outputs
    keys: pa.RecordBatch | None = None
    class_names: pa.Array | None = None

    def named_arrays(self) -> list[tuple[str, np.ndarray]]:
        """List each output with the name of its column."""
        return list(_named_arrays(self.values, None))

    def to_batch(self) -> pa.RecordBatch:
        """Join the keys, each output and the class. An output with many values is a list column."""
        columns = [(name, _column(array)) for name, array in self.named_arrays()]
        if self.keys is not None:
            columns = [*zip(self.keys.schema.names, self.keys.columns, strict=True), *columns]
        if self.class_names is not None:
            columns.append((CLASS_NAME, self.class_names))
        if len({len(column) for _, column in columns}) > 1:
            lengths = ", ".join(f"{name} has {len(column)}" for name, column in columns)
            raise DataprepError(
                f"Keys and outputs differ in their number of rows ({lengths}). When predicting, "
                "dataset_fn and the model must give one row for each record."
            )
        return batch_of(columns)


def class_names_of(names: Sequence[str], is_probability: bool, outputs: Outputs) -> pa.Array:
    """Name each row's likeliest class, or give null if a score is NaN or the class has no name.

    `is_probability` says that a single score is the probability of the second of two classes.
    """
    arrays = [array for _, array in _named_arrays(outputs, None)]
    shapes = [array.shape[1:] for array in arrays]
    if len(arrays) == 1 and is_probability and len(names) == 2 and math.prod(shapes[0]) == 1:
        arrays = [np.stack([1 - arrays[0].ravel(), arrays[0].ravel()], 1)]
    fitting = [one for one in arrays if one.ndim == 2 and one.shape[1] >= max(len(names), 2)]
    exact = [one for one in fitting if one.shape[1] == len(names)] or fitting
    if len(exact) != 1:
        raise DataprepError(
            f"--class-names needs one output with a score for each of the {len(names)} classes, "
            f"or for two classes a last layer with a sigmoid. The outputs' shapes are {shapes}."
        )
    best = exact[0].argmax(1)
    unnamed = (best >= len(names)) | np.isnan(exact[0]).any(1)
    return pa.array(names, pa.string()).take(pa.array(best, mask=unnamed))


def batch_of(columns: Sequence[tuple[str, pa.Array]]) -> pa.RecordBatch:
    """Make a batch of named columns, and refuse a name that is used twice."""
    for name, count in Counter(name for name, _ in columns).items():
        if count > 1:
            raise DataprepError(
                f"Two columns of the predictions would be named {name!r}. "
                "Name a key once, or have the model return a dict with other names."
            )
    return pa.record_batch(dict(columns))


def _named_arrays(values: Outputs, name: str | None) -> Iterator[tuple[str, np.ndarray]]:
    if isinstance(values, Mapping):
        for key, value in values.items():
            yield from _named_arrays(value, f"{name}.{key}" if name else str(key))
    elif isinstance(values, list | tuple):
        for index, value in enumerate(values):
            numbered = f"{name or PREDICTION}_{index}"
            yield from _named_arrays(value, numbered if len(values) > 1 else name)
    else:
        array = np.asarray(values)
        if array.ndim == 0:
            raise DataprepError(
                f"The output {name or PREDICTION!r} is one value for a whole batch. "
                "The model must give one row for each record."
            )
        yield name or PREDICTION, array


def _column(array: np.ndarray) -> pa.Array:
    column = pa.array(array.reshape(-1))
    if math.prod(array.shape[1:]) != 1:
        for size in reversed(array.shape[1:]):
            column = pa.FixedSizeListArray.from_arrays(column, size)
    return column
