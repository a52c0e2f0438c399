"""The Estimator on Spark. Rows move between executors only: the driver sees just the model."""

from __future__ import annotations

import json
import os
import pickle
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from readers.errors import DataprepError
from trainer.distribute.launch.spark import run_rank, wait_for_slots, with_restarts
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
    as_a_guest,
    work,
)
from trainer.estimator.xshards import XShards
from trainer.mode import Mode

T = TypeVar("T")

PREDICTION = "prediction"
# The number of the piece that holds only a partition's first row, and goes to every worker.
_SAMPLE = -1
_SECONDS_FOR_MORE_EXECUTORS = 3
_OUR_ERROR = re.compile(r"\.(?:Dataprep|UserCode)Error: (.+?)(?:\n\n|\n\tat |\Z)", re.DOTALL)


def holds(data: Any) -> bool:
    sql = sys.modules.get("pyspark.sql")
    return isinstance(data, XShards) or (sql is not None and isinstance(data, sql.DataFrame))


def check_columns(data: Any, columns: Columns) -> None:
    if not isinstance(data, XShards):
        columns.check(data.columns)


def context_for(data: list[Any]) -> Any:
    """The SparkContext to train on: that of the data, or a running one that has a cluster."""
    pyspark = sys.modules.get("pyspark")
    context = pyspark and pyspark.SparkContext._active_spark_context
    if data and not context:
        raise DataprepError(
            "Training on Spark's data needs a running SparkContext. Spark Connect has none: "
            "use spark-submit or a classic session."
        )
    return context if context and (data or not _is_local(context)) else None


def _is_local(context: Any) -> bool:
    return bool(re.fullmatch(r"local(\[.*\])?", context.master))


def count_nodes(context: Any) -> int:
    if _is_local(context):
        return 1
    if instances := int(context.getConf().get("spark.executor.instances", "0")):
        return instances
    # Nothing says how many executors a standalone cluster will give; they register together.
    wait_for_slots(context, 1)
    count = 0
    while count != (count := context._jsc.sc().getExecutorIds().size()):
        time.sleep(_SECONDS_FOR_MORE_EXECUTORS)
    return count


def run(context: Any, plan: Plan, sources: Mapping[Mode, Any], workers: int) -> Outcome:
    """Deal the rows evenly to the workers, whatever their partitions, and carry out the plan."""
    pieces = context.emptyRDD()
    for mode, source in sources.items():
        data = plan.data[mode]
        assert isinstance(data, SparkData)
        pieces = pieces.union(_pieces(source, data.columns, str(mode), workers))
    shares = pieces.partitionBy(workers, lambda key: key[0])
    modes = [str(mode) for mode in sources]
    packed = context.broadcast(plan.pack())

    def train(share: Iterable[tuple[Any, bytes]]) -> list[Outcome]:
        # The file goes where Spark's own spills do, as /tmp may be small.
        spill = os.environ.get("SPARK_LOCAL_DIRS", "").partition(",")[0] or None
        with tempfile.NamedTemporaryFile(prefix="dataprep-", dir=spill) as file:
            return [run_rank(work, (packed.value, _spool(share, modes, file)))]

    def attempt() -> Outcome:
        wait_for_slots(context, workers)
        return _plainly(shares.barrier().mapPartitions(train).collect)[0]

    try:
        return with_restarts(attempt, RESTARTS)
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
        selected = source.select(_as_struct(source, columns))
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

    selected = []
    for name in columns.names:
        column = frame[f"`{name.replace('`', '``')}`"]
        if frame.schema[name].dataType.simpleString() == "vector":
            from pyspark.ml.functions import vector_to_array

            column = functions.when(column.isNotNull(), vector_to_array(column))
        selected.append(column.alias(name))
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
    with as_a_guest():  # Spark will reuse this process for the user's own functions.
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
    from pyspark.sql import functions, types
    from pyspark.sql.pandas.types import from_arrow_type

    def outputs(batches: Iterator[pa.Array]) -> Iterator[pa.Array]:
        predictor = None
        for batch in batches:
            predictor = predictor or _predictor(packed.value)
            yield _to_arrow(predictor.on_chunk(_chunk(batch, columns), columns))

    def output_type(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for array in outputs(batch[0] for batch in batches):
            yield pa.record_batch([[from_arrow_type(array.type).json()]], names=["type"])

    _refuse_second_prediction(frame.columns)
    features = _as_struct(frame, columns)
    # Spark wants a column's type before its values, and only running the model tells.
    found = _plainly(frame.select(features).limit(1).mapInArrow(output_type, "type string").collect)
    kind: Any = types.ArrayType(types.FloatType())
    if found:
        field = {"name": "", "type": json.loads(found[0][0]), "nullable": True, "metadata": {}}
        kind = types.StructField.fromJson(field).dataType
    column = functions.arrow_udf(outputs, kind)(features)  # type: ignore[call-overload]
    is_vector = isinstance(getattr(kind, "elementType", None), types.FractionalType)
    return frame.withColumn(PREDICTION, array_to_vector(column) if is_vector else column)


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


def _plainly(action: Callable[[], T]) -> T:
    """Run a Spark action, and take our own error out of the stack trace that a task's comes in."""
    from py4j.protocol import Py4JJavaError
    from pyspark.errors import PySparkException

    try:
        return action()
    except (Py4JJavaError, PySparkException) as error:
        if ours := _OUR_ERROR.search(str(error)):
            raise DataprepError(ours[1].strip()) from None
        raise
