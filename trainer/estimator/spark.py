"""Finds the Spark cluster of an Estimator, and predicts on DataFrames and `XShards`."""

from __future__ import annotations

import pickle
import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from dataprep.runtime.worker import dumps
from readers.errors import DataprepError
from trainer.estimator import chunks
from trainer.estimator.call import EstimatorCall
from trainer.estimator.chunks import Chunk
from trainer.estimator.columns import ColumnChoice, is_pandas
from trainer.estimator.xshards import XShards
from trainer.randomness import preserving_random_state

if TYPE_CHECKING:
    from pyspark import SparkContext
    from pyspark.sql import Column, DataFrame

    from dataprep.spark.backend import Backend, Shared
    from trainer.estimator.models import ChunkPredictor

PREDICTION = "prediction"


def holds(data: object) -> bool:
    """Return True if `data` lives on Spark, without importing Spark."""
    sql = sys.modules.get("pyspark.sql")
    return isinstance(data, XShards) or (sql is not None and isinstance(data, sql.DataFrame))


def backend_of(source: DataFrame | XShards) -> Backend:
    """Return the backend of the Spark that holds `source`."""
    from dataprep.spark import backend

    if isinstance(source, XShards):
        from dataprep.spark.classic import ClassicBackend

        return ClassicBackend(source.rdd.context)
    return backend.backend_of(source.sparkSession)


def find_cluster() -> SparkContext | None:
    """Return the running SparkContext if it has a cluster; else None."""
    if "pyspark" not in sys.modules:
        return None
    from dataprep.spark import private

    if (context := private.active_context()) is None:
        return None
    from dataprep.spark.context import is_local

    return None if is_local(context) else context


def count_nodes() -> int:
    """Count the cluster's executors, or return 1 with no cluster, or with Spark Connect."""
    if (context := find_cluster()) is None:
        return 1
    from dataprep.spark.context import wait_for_executors

    return wait_for_executors(context)


def as_struct(frame: DataFrame, columns: ColumnChoice) -> Column:
    """Select the columns as one struct, since `mapInArrow` fails on a name with a dot.

    ML vectors become arrays.
    """
    from pyspark.sql import functions

    from dataprep.spark.columns import plain_column

    selected = (plain_column(frame.schema[name]).alias(name) for name in columns.names)
    return functions.struct(*selected).alias("row")


def struct_to_chunk(rows: pa.StructArray, columns: ColumnChoice) -> Chunk:
    return columns.of_batch(pa.RecordBatch.from_struct_array(rows))


def predict(
    call: EstimatorCall, source: DataFrame | XShards, columns: ColumnChoice
) -> DataFrame | XShards:
    """Add the model's outputs to each row of `source`, lazily and in the rows' own partitions."""
    sent = backend_of(source).share(dumps(call))
    if isinstance(source, XShards):
        return XShards(source.rdd.mapPartitions(lambda s: _predict_shards(sent, columns, s)))
    return _predict_frame(sent, columns, source)


def _predictor(call: Shared) -> ChunkPredictor:
    with preserving_random_state():  # Spark will reuse this process for the user's own functions.
        from trainer.estimator.models import ChunkPredictor

        return ChunkPredictor(pickle.loads(call.value))


def _predict_shards(
    call: Shared, columns: ColumnChoice, shards: Iterable[dict[str, Chunk]]
) -> Iterator[dict[str, Chunk]]:
    predictor = None
    for shard in shards:
        chunk = columns.of_shard(shard)
        _refuse_second_prediction(shard)
        if is_pandas(shard):
            if not len(shard):
                continue  # Its columns of lists have no shape from which to make a stand-in row.
            shard = {name: np.asarray(column) for name, column in shard.items()}
        predictor = predictor or _predictor(call)
        rows = chunks.row_count(chunk)
        # A stand-in row gives an empty shard's prediction its shape and type.
        outputs = predictor(chunk if rows else chunks.map_arrays(_blank, chunk), columns)
        yield {**shard, PREDICTION: chunks.take(outputs, slice(rows))}


def _blank(array: np.ndarray) -> np.ndarray:
    return np.full((1, *array.shape[1:]), "" if array.dtype == object else 0, array.dtype)


def _predict_frame(call: Shared, columns: ColumnChoice, frame: DataFrame) -> DataFrame:
    from pyspark.ml.functions import array_to_vector
    from pyspark.sql import types

    from dataprep.spark import private

    def outputs(batches: Iterator[pa.Array]) -> Iterator[pa.Array]:
        predictor = None
        for batch in batches:
            predictor = predictor or _predictor(call)
            yield _to_arrow(predictor(struct_to_chunk(batch, columns), columns))

    def output_types(batches: Iterable[pa.RecordBatch]) -> list[pa.DataType]:
        return [array.type for array in outputs(batch[0] for batch in batches)]

    _refuse_second_prediction(frame.columns)
    features = as_struct(frame, columns)
    # Spark wants a column's type before its values, and only running the model tells.
    probed = backend_of(frame).map_frame(frame.select(features).limit(1), output_types)
    found = [kind for _, kinds in probed for kind in kinds]
    kind: types.DataType = types.ArrayType(types.FloatType())
    if found:
        kind = private.from_arrow_schema(pa.schema({PREDICTION: found[0]}))[0].dataType
    frame = private.with_arrow_column(frame, PREDICTION, outputs, features, kind)
    if isinstance(getattr(kind, "elementType", None), types.FractionalType):
        return frame.withColumn(PREDICTION, array_to_vector(frame[PREDICTION]))
    return frame


def _refuse_second_prediction(names: Iterable[object]) -> None:
    if any(str(name).lower() == PREDICTION for name in names):
        raise DataprepError(f"The data already has {PREDICTION!r}. Rename it or drop it first.")


def _to_arrow(outputs: Chunk) -> pa.Array:
    if isinstance(outputs, tuple | list):
        outputs = {f"output_{number}": part for number, part in enumerate(outputs)}
    if isinstance(outputs, dict):
        return pa.StructArray.from_arrays(list(map(_to_arrow, outputs.values())), list(outputs))
    # Spark has no unsigned integers.
    values = pa.array(outputs.ravel(), pa.int64() if outputs.dtype.kind == "u" else None)
    for size in reversed(outputs.shape[1:]):
        values = pa.ListArray.from_arrays(
            np.arange(0, len(values) + 1, size, dtype=np.int32), values
        )
    return values
