"""The Estimator on Spark. Rows move between executors only: the driver sees just the model."""

from __future__ import annotations

import pickle
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from dataprep.runtime.engines import Host
from dataprep.runtime.supervisor import with_restarts
from dataprep.runtime.worker import dumps
from readers.errors import DataprepError
from trainer.distribute.launch import DEFAULT_TIMEOUT, run_ranks
from trainer.estimator import chunks
from trainer.estimator.chunks import Chunk
from trainer.estimator.columns import Columns
from trainer.estimator.plan import (
    RESTARTS,
    Outcome,
    Packed,
    Plan,
    SparkData,
    Spool,
)
from trainer.estimator.running import work
from trainer.estimator.xshards import XShards
from trainer.mode import Mode
from trainer.randomness import preserving_random_state

PREDICTION = "prediction"
# The number of the piece that holds only a partition's first row, and goes to every worker.
_SAMPLE = -1


def holds(data: Any) -> bool:
    sql = sys.modules.get("pyspark.sql")
    return isinstance(data, XShards) or (sql is not None and isinstance(data, sql.DataFrame))


def check_columns(data: Any, columns: Columns) -> None:
    if not isinstance(data, XShards):
        columns.check(data.columns)


def context_for(data: list[Any]) -> Any:
    """The SparkContext to train on: that of the data, or a running one that has a cluster."""
    context = None
    if "pyspark" in sys.modules:
        from dataprep.spark import context as contexts
        from dataprep.spark import private

        context = private.active_context()
    if data and not context:
        raise DataprepError(
            "Training on Spark's data needs a running SparkContext. Spark Connect has none: "
            "use spark-submit or a classic session."
        )
    return context if context and (data or not contexts.is_local(context)) else None


def count_nodes(context: Any) -> int:
    from dataprep.spark.context import wait_for_executors

    return wait_for_executors(context)


def run(context: Any, plan: Plan, sources: Mapping[Mode, Any], workers: int) -> Outcome:
    """Deal the rows evenly to the workers, whatever their partitions, and carry out the plan."""
    from dataprep.spark.engine import run_barrier, scratch_folder

    pieces = context.emptyRDD()
    for mode, source in sources.items():
        data = plan.data[mode]
        assert isinstance(data, SparkData)
        pieces = pieces.union(_pieces(source, data.columns, str(mode), workers))
    shares = pieces.partitionBy(workers, lambda key: key[0])
    modes = [str(mode) for mode in sources]
    packed = context.broadcast(plan.pack())

    def train(host: Host, share: Iterable[tuple[Any, bytes]]) -> Outcome:
        with tempfile.NamedTemporaryFile(prefix="dataprep-", dir=scratch_folder()) as file:
            job = dumps((work, (packed.value, _spool(share, modes, file))))
            return run_ranks(job, workers, DEFAULT_TIMEOUT, host)[0]

    try:
        return with_restarts(lambda: run_barrier(shares, train)[0], RESTARTS)
    finally:
        packed.destroy()


def _pieces(source: Any, columns: Columns, mode: str, workers: int) -> Any:
    """An RDD of `((worker, mode, partition, number), pickled chunk)`."""

    def deal(parts: Iterable[Chunk]) -> Iterator[tuple[int, int, int, bytes]]:
        from pyspark import TaskContext

        partition = TaskContext.get().partitionId()  # type: ignore[union-attr]
        dealt = partition  # Thus many one-row partitions don't all go to the first worker.
        small = (one for part in parts for one in chunks.cut(part, chunks.CHUNK_BYTES * workers))
        for number, chunk in enumerate(small):
            rows = chunks.row_count(chunk)
            if number == 0:
                sample = pickle.dumps(chunks.take(chunk, slice(1)))
                yield from ((worker, partition, _SAMPLE, sample) for worker in range(workers))
            for first in range(min(workers, rows)):
                piece = chunks.take(chunk, slice(first, None, workers))
                yield (dealt + first) % workers, partition, number, pickle.dumps(piece)
            dealt += rows

    def deal_batches(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for row in deal(_chunk(batch[0], columns) for batch in batches if len(batch)):
            yield pa.record_batch([[value] for value in row], names=["w", "p", "n", "chunk"])

    if isinstance(source, XShards):
        rows = source.rdd.mapPartitions(lambda shards: deal(map(columns.of_shard, shards)))
    else:
        from dataprep.spark.private import without_pandas_warning

        selected = source.select(_as_struct(source, columns))
        with without_pandas_warning():
            rows = selected.mapInArrow(deal_batches, "w long, p long, n long, chunk binary").rdd
    return rows.map(lambda row: ((row[0], mode, row[1], row[2]), bytes(row[3])))


def _spool(share: Iterable[tuple[Any, bytes]], modes: list[str], file: Any) -> dict[str, Spool]:
    places: dict[str, list[tuple[int, int, int]]] = {mode: [] for mode in modes}
    samples: dict[str, tuple[int, bytes]] = {}
    for (_, mode, partition, number), content in share:
        if number == _SAMPLE:
            samples[mode] = min(samples.get(mode, (partition, content)), (partition, content))
        else:
            places[mode].append((partition, number, file.tell()))
            file.write(content)
    file.flush()
    return {
        # A shuffle delivers in any order, and a seed should fix the batches.
        mode: Spool(
            file.name,
            [offset for *_, offset in sorted(places[mode])],
            pickle.loads(samples[mode][1]) if mode in samples else None,
        )
        for mode in modes
    }


def _as_struct(frame: Any, columns: Columns) -> Any:
    """The columns as one, with ML vectors as arrays. `mapInArrow` fails on a name with a dot."""
    from pyspark.sql import functions

    from dataprep.spark.columns import plain_column

    selected = (plain_column(frame.schema[name]).alias(name) for name in columns.names)
    return functions.struct(*selected).alias("row")


def _chunk(rows: pa.StructArray, columns: Columns) -> Chunk:
    return columns.of_batch(pa.RecordBatch.from_struct_array(rows))


def predict(plan: Plan, source: Any, columns: Columns) -> Any:
    packed = context_for([source]).broadcast(plan.pack())
    if isinstance(source, XShards):
        return XShards(
            source.rdd.mapPartitions(lambda s: _predict_shards(packed.value, columns, s))
        )
    return _predict_frame(packed, columns, source)


def _predictor(packed: Packed) -> Any:
    with preserving_random_state():  # Spark will reuse this process for the user's own functions.
        from trainer.estimator.predictor import Predictor

        return Predictor(packed.unpack())


def _predict_shards(packed: Packed, columns: Columns, shards: Iterable[Any]) -> Iterator[Any]:
    predictor = None
    for shard in shards:
        chunk = columns.of_shard(shard)
        _refuse_second_prediction(shard)
        predictor = predictor or _predictor(packed)
        rows = chunks.row_count(chunk)
        # A stand-in row gives an empty shard's prediction its shape and type.
        outputs = predictor.on_chunk(chunk if rows else chunks.map_arrays(_blank, chunk), columns)
        yield {**shard, PREDICTION: chunks.take(outputs, slice(rows))}


def _blank(array: np.ndarray) -> np.ndarray:
    return np.full((1, *array.shape[1:]), "" if array.dtype == object else 0, array.dtype)


def _predict_frame(packed: Any, columns: Columns, frame: Any) -> Any:
    from pyspark.ml.functions import array_to_vector
    from pyspark.sql import types

    from dataprep.spark import private
    from dataprep.spark.actions import map_frame

    def outputs(batches: Iterator[pa.Array]) -> Iterator[pa.Array]:
        predictor = None
        for batch in batches:
            predictor = predictor or _predictor(packed.value)
            yield _to_arrow(predictor.on_chunk(_chunk(batch, columns), columns))

    def output_types(batches: Iterable[pa.RecordBatch]) -> list[pa.DataType]:
        return [array.type for array in outputs(batch[0] for batch in batches)]

    _refuse_second_prediction(frame.columns)
    features = _as_struct(frame, columns)
    # Spark wants a column's type before its values, and only running the model tells.
    probed = map_frame(frame.select(features).limit(1), output_types)
    found = [kind for _, kinds in probed for kind in kinds]
    kind: Any = types.ArrayType(types.FloatType())
    if found:
        kind = private.from_arrow_schema(pa.schema({PREDICTION: found[0]}))[0].dataType
    frame = private.with_arrow_column(frame, PREDICTION, outputs, features, kind)
    if isinstance(getattr(kind, "elementType", None), types.FractionalType):
        return frame.withColumn(PREDICTION, array_to_vector(frame[PREDICTION]))
    return frame


def _refuse_second_prediction(names: Iterable[Any]) -> None:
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
