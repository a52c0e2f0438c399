"""A model's outputs and the keys that go with them, as columns."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from readers.errors import DataprepError

PREDICTION = "prediction"


class Predicted(NamedTuple):
    """Some rows' outputs (an array, or a dict or list of arrays), with those rows' keys."""

    values: Any
    keys: pa.RecordBatch | None = None

    def named_arrays(self) -> list[tuple[str, np.ndarray]]:
        return list(_named_arrays(self.values, None))

    def to_batch(self) -> pa.RecordBatch:
        """The keys, then a column for each output. An output with many values is a list."""
        columns = [(name, _column(array)) for name, array in self.named_arrays()]
        if self.keys is not None:
            columns = [*zip(self.keys.schema.names, self.keys.columns, strict=True), *columns]
        if len({len(column) for _, column in columns}) > 1:
            lengths = ", ".join(f"{name} has {len(column)}" for name, column in columns)
            raise DataprepError(
                f"Keys and outputs differ in their number of rows ({lengths}). When predicting, "
                "dataset_fn and the model must give one row for each record."
            )
        return batch_of(columns)


def batch_of(columns: Sequence[tuple[str, pa.Array]]) -> pa.RecordBatch:
    for name, count in Counter(name for name, _ in columns).items():
        if count > 1:
            raise DataprepError(
                f"Two columns of the predictions would be named {name!r}. "
                "Name a key once, or have the model return a dict with other names."
            )
    return pa.record_batch(dict(columns))


def spread(name: str, column: pa.Array) -> list[tuple[str, pa.Array]]:
    """A column of equally long lists as `name_0`, `name_1`...; any other column as it is."""
    if not pa.types.is_fixed_size_list(column.type):
        return [(name, column)]
    places = range(column.type.list_size)
    return [pair for i in places for pair in spread(f"{name}_{i}", pc.list_element(column, i))]


def _named_arrays(values: Any, name: str | None) -> Iterator[tuple[str, np.ndarray]]:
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
