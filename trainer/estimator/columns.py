"""Picks features and labels out of a table's batch or a shard, as a chunk of numpy arrays."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from readers.errors import DataprepError
from readers.tables.base import check_columns
from trainer.estimator.chunks import Chunk, map_arrays, row_count

if TYPE_CHECKING:
    import pandas as pd

Names = str | Sequence[str] | None
_LISTS = pa.ListType | pa.LargeListType | pa.FixedSizeListType


@dataclass(frozen=True)
class ColumnChoice:
    """The `feature_cols` and `label_cols` of a call.

    They make chunks of the form `(x, y)`, `(x, y, weights)` or, when predicting, `(x,)`. From named
    columns, `x` and `y` are each one array, or with several names a tuple of arrays.
    """

    features: tuple[str, ...]
    labels: tuple[str, ...]
    predicting: bool = False

    @classmethod
    def of(cls, features: Names, labels: Names, *, predicting: bool = False) -> ColumnChoice:
        features, labels = (
            (names,) if isinstance(names, str) else tuple(() if names is None else names)
            for names in (features, labels)
        )
        return cls(features, labels, predicting)

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(self.features + self.labels))

    def check(self, available: Iterable[str]) -> None:
        """Refuse a choice that a table with these columns can't serve."""
        available = list(map(str, available))
        if not self.features or not (self.labels or self.predicting):
            missing = "label_cols" if self.features else "feature_cols"
            raise DataprepError(
                f"Name the columns to use in {missing}. The data has: {', '.join(available)}."
            )
        check_columns(self.names, available)

    def of_batch(self, batch: pa.RecordBatch) -> Chunk:
        return self._arrange({name: _from_arrow(name, batch[name]) for name in self.names})

    def of_shard(self, shard: Any) -> Chunk:
        if is_pandas(shard):
            self.check(shard.columns)
            return self._arrange({name: _from_pandas(name, shard[name]) for name in self.names})
        if not isinstance(shard, Mapping):
            raise DataprepError(
                "A shard must be a pandas DataFrame or a dict of numpy arrays, and this is a "
                f'{type(shard).__name__}. Use transform_shard to make it {{"x": ..., "y": ...}}.'
            )
        keys = ("x",) if self.predicting else ("x", "y")
        if self.names or not all(key in shard for key in keys):
            self.check(shard)
            chunk = self._arrange(shard)
        else:
            chunk = tuple(shard[key] for key in keys)
        if "sample_weight" in shard and not self.predicting:
            chunk = (*chunk, shard["sample_weight"])
        row_count(chunk)
        return map_arrays(_from_numpy, chunk)

    def _arrange(self, columns: Mapping[str, Chunk]) -> Chunk:
        return tuple(
            columns[names[0]] if len(names) == 1 else tuple(columns[name] for name in names)
            for names in (self.features, self.labels)
            if names
        )


def is_pandas(shard: object) -> bool:
    """Return True for a pandas DataFrame, without importing pandas."""
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(shard, pandas.DataFrame)


def _from_pandas(name: str, column: pd.Series) -> np.ndarray:
    try:
        if len(column) and isinstance(column.iloc[0], np.ndarray):  # Arrow takes only vectors.
            return _from_numpy(np.stack(column.tolist()))
        values = pa.array(column)
    except (pa.ArrowException, ValueError) as error:
        raise DataprepError(
            f"Column {name!r} must hold values of one type and shape: {error}."
        ) from None
    is_chunked = isinstance(values, pa.ChunkedArray)
    return _from_arrow(name, values.combine_chunks() if is_chunked else values)


def _from_numpy(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind in "SU":
        return array.astype(object)
    is_text = array.dtype == object and all(isinstance(one, str | bytes) for one in array.flat)
    if np.ma.is_masked(array) or not (array.dtype.kind in "biuf" or is_text):
        raise DataprepError(
            f"A shard holds an array of {array.dtype} that is not all numbers or all text. "
            "Fill what is missing, and pad lists to one length."
        )
    return array


def _from_arrow(name: str, column: pa.Array) -> np.ndarray:
    kind = column.type
    if pa.types.is_dictionary(kind):
        return _from_arrow(name, column.dictionary_decode())
    if column.null_count:
        raise DataprepError(
            f"Column {name!r} has nulls, which a model can't take. Fill them or drop their rows."
        )
    if isinstance(kind, pa.FixedShapeTensorType):
        return _from_arrow(name, column.storage).reshape(len(column), *kind.shape)
    if isinstance(kind, _LISTS):
        lengths = pc.unique(pc.list_value_length(column)).to_pylist() or [0]
        if len(lengths) > 1:
            raise DataprepError(
                f"Column {name!r} has lists of {lengths[0]} and of {lengths[1]} values. "
                "Pad them to one length."
            )
        values = _from_arrow(name, column.flatten())
        return values.reshape(len(column), lengths[0], *values.shape[1:])
    if pa.types.is_decimal(kind):
        column = column.cast(pa.float64())
    if pa.types.is_temporal(kind) or pa.types.is_nested(kind):
        raise DataprepError(
            f"Column {name!r} is {kind}, which a model can't take. Turn it into numbers or text."
        )
    return column.to_numpy(zero_copy_only=False)
