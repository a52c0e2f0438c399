"""Tells the Estimator's kinds of data apart, in the caller's process."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

from readers.errors import DataprepError
from trainer.data.sources import column_names, open_data, open_for_scoring
from trainer.estimator import spark
from trainer.estimator.call import Config, CreatorData, Data, ReaderData, SparkData
from trainer.estimator.columns import ColumnChoice
from trainer.estimator.xshards import XShards
from trainer.mode import Mode

if TYPE_CHECKING:
    import tensorflow as tf

# A path, a URL, a reader, a data_creator, a Spark DataFrame or XShards.
UserData: TypeAlias = Any
DatasetFn: TypeAlias = "Callable[..., tf.data.Dataset]"


def open_source(
    source: UserData,
    mode: Mode,
    config: Config,
    columns: ColumnChoice,
    dataset_fn: DatasetFn | None,
) -> Data:
    """Check one of a call's sources, and describe it for the workers."""
    if spark.holds(source):
        if not isinstance(source, XShards):
            columns.check(source.columns)
        return SparkData(columns)
    if callable(source):
        return CreatorData(source, config)
    if not is_stored(source):
        raise DataprepError(
            f"Data can't be a {type(source).__name__}. Give a path, a reader, a function that "
            "makes a tf.data.Dataset, a Spark DataFrame, or XShards.partition(arrays)."
        )
    reader = open_for_scoring(source) if mode == Mode.EVALUATION else open_data(source)
    if dataset_fn is None:
        columns.check(column_names(reader))
    return ReaderData(reader, columns, dataset_fn)


def is_stored(source: UserData) -> bool:
    paths = source if isinstance(source, list | tuple) else [source]
    is_reader = callable(getattr(source, "read_records", None))  # Not a DataFrame's column.
    return is_reader or all(isinstance(p, str | os.PathLike) for p in paths)
