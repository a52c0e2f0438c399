"""Deals Spark's rows evenly to the workers, whatever their partitions. The driver sees none.

A Spark shuffle brings each worker its share. The worker's task writes that share to an Arrow file
on local disk, the spool, which the worker then reads like any other table.
"""

from __future__ import annotations

import functools
import itertools
import math
import os
import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from dataprep.runtime.engines import Host
from readers.base import Reader
from readers.errors import DataprepError
from readers.registry import open_reader
from trainer.estimator import chunks, spark
from trainer.estimator.chunks import Chunk
from trainer.estimator.columns import ColumnChoice
from trainer.estimator.xshards import XShards
from trainer.mode import Mode

if TYPE_CHECKING:
    from pyspark import RDD
    from pyspark.sql import DataFrame

    from dataprep.spark.actions import Results

Value = TypeVar("Value")

PIECE_BYTES = 1 << 20
_FOLDER_VARIABLE = "DATAPREP_SPOOL"


class _PieceKey(NamedTuple):
    """The address of a pickled chunk. A worker gets its pieces in this order, samples first."""

    worker: int
    mode: str
    is_share: bool
    partition: int
    number: int


_PIECE_SCHEMA = pa.schema(
    zip(
        (*_PieceKey._fields, "chunk"),
        (pa.int32(), pa.string(), pa.bool_(), pa.int32(), pa.int64(), pa.binary()),
        strict=True,
    )
)


def deal(
    sources: Mapping[Mode, DataFrame | XShards], columns: ColumnChoice, workers: int
) -> Callable[[Callable[[Host], Value]], list[Value]]:
    """Return a function that runs `function(host)` on Spark, in a task that holds each spool."""
    from dataprep.spark.backend import is_connect
    from dataprep.spark.engine import run_barrier, scratch_folder

    first = next(iter(sources.values()))
    backend = spark.backend_of(first)
    stage = (_frame_stage if is_connect(first) else _rdd_stage)(sources, columns, workers)

    def run_together(function: Callable[[Host], Value]) -> list[Value]:
        def task(host: Host, share: Iterable[tuple[_PieceKey, bytes]]) -> Value:
            with tempfile.TemporaryDirectory(prefix="dataprep-", dir=scratch_folder()) as folder:
                write_spools(share, folder)
                environment = {**host.environment, _FOLDER_VARIABLE: folder}
                return function(host._replace(environment=environment))

        return run_barrier(backend, workers, stage, task)

    return run_together


def _rdd_stage(
    sources: Mapping[Mode, Any], columns: ColumnChoice, workers: int
) -> Callable[..., Results]:
    """Shuffle the pieces of DataFrames and `XShards` to their workers, in a classic session."""
    from dataprep.spark.classic import ClassicBackend

    first, *others = (_pieces(one, columns, str(mode), workers) for mode, one in sources.items())
    pieces = first.context.union([first, *others])
    # A shuffle delivers in any order, and a seed should fix the batches.
    shares = pieces.repartitionAndSortWithinPartitions(workers, lambda key: key.worker)
    return functools.partial(ClassicBackend(first.context).map_rdd, shares)


def _frame_stage(
    sources: Mapping[Mode, Any], columns: ColumnChoice, workers: int
) -> Callable[..., Results]:
    """Do as `_rdd_stage` does on Spark Connect, which has only DataFrames."""
    frames = [_piece_frame(one, columns, str(mode), workers) for mode, one in sources.items()]
    pieces = functools.reduce(lambda one, other: one.union(other), frames)
    if not hasattr(pieces, "repartitionById"):
        raise DataprepError(
            "Training on a DataFrame of Spark Connect needs Spark 4.1. Upgrade it, or convert the "
            "DataFrame with dataprep.convert and train on that dataset."
        )
    shares = pieces.repartitionById(workers, "worker").sortWithinPartitions(*_PieceKey._fields)

    def stage(function: Callable[[Any], Any], *, together: bool) -> Results:
        def on_batches(batches: Iterable[pa.RecordBatch]) -> Any:
            return function(_piece_of(row.values()) for one in batches for row in one.to_pylist())

        results = list(spark.backend_of(shares).map_frame(shares, on_batches, together=together))
        if not results:  # Spark calls no function on an empty partition.
            raise DataprepError("The data has no rows. Check its filters.")
        return iter(results)

    return stage


def open_spool(mode: Mode) -> tuple[Reader, Chunk]:
    """Return this worker's share, which may be empty, and the first example of all the data."""
    path = Path(os.environ[_FOLDER_VARIABLE], mode)
    if not path.with_suffix(".sample").exists():
        raise DataprepError(f"The {mode} data has no rows. Check its filters.")
    sample = pickle.loads(path.with_suffix(".sample").read_bytes())
    return open_reader(path.with_suffix(".arrow")), sample


def to_chunk(sample: Chunk, batch: pa.RecordBatch) -> Chunk:
    """Turn a batch of a spool back into a chunk with the structure and shapes of `sample`."""
    values = (column.flatten().to_numpy(zero_copy_only=False) for column in batch.columns)
    return chunks.map_arrays(lambda one: next(values).reshape(-1, *one.shape[1:]), sample)


def _to_batch(chunk: Chunk) -> pa.RecordBatch:
    def column(array: np.ndarray) -> pa.Array:
        values = pa.array(array.ravel(), pa.large_binary() if array.dtype == object else None)
        return pa.FixedSizeListArray.from_arrays(values, math.prod(array.shape[1:]))

    arrays = enumerate(chunks.arrays_of(chunk))
    return pa.record_batch({f"array_{number}": column(array) for number, array in arrays})


def write_spools(share: Iterable[tuple[_PieceKey, bytes]], folder: str) -> None:
    """Write one worker's sorted pieces into `folder`, as a spool and a sample for each mode."""
    for mode, pieces in itertools.groupby(share, lambda piece: piece[0].mode):
        _, content = next(pieces)
        Path(folder, f"{mode}.sample").write_bytes(content)
        sample = pickle.loads(content)
        with pa.ipc.new_file(f"{folder}/{mode}.arrow", _to_batch(sample).schema) as spool:
            for key, content in pieces:  # noqa: B031
                if key.is_share:
                    spool.write_batch(_to_batch(chunks.conform(pickle.loads(content), sample)))


def cut_into_pieces(
    parts: Iterable[Chunk], mode: str, partition: int, workers: int
) -> Iterator[tuple[_PieceKey, bytes]]:
    """Deal a partition's rows to the workers in turn, and send its first row to all as a sample."""
    dealt = partition  # Thus many one-row partitions don't all go to the first worker.
    size = PIECE_BYTES * workers
    small = (one for part in parts for one in chunks.cut(part, chunks.rows_within(part, size)))
    for number, chunk in enumerate(small):
        rows = chunks.row_count(chunk)
        if number == 0:
            sample = pickle.dumps(chunks.take(chunk, slice(1)))
            yield from ((_PieceKey(w, mode, False, partition, 0), sample) for w in range(workers))
        for first in range(min(workers, rows)):
            key = _PieceKey((dealt + first) % workers, mode, True, partition, number)
            yield key, pickle.dumps(chunks.take(chunk, slice(first, None, workers)))
        dealt += rows


def _pieces(
    source: DataFrame | XShards, columns: ColumnChoice, mode: str, workers: int
) -> RDD[tuple[_PieceKey, bytes]]:
    from dataprep.spark.actions import partition_number

    if not isinstance(source, XShards):
        return _piece_frame(source, columns, mode, workers).rdd.map(_piece_of)
    return source.rdd.mapPartitions(
        lambda own: cut_into_pieces(map(columns.of_shard, own), mode, partition_number(), workers)
    )


def _piece_frame(source: DataFrame, columns: ColumnChoice, mode: str, workers: int) -> DataFrame:
    """Cut a DataFrame into pieces, each as a row of its key's fields and its chunk."""
    from dataprep.spark.actions import partition_number
    from dataprep.spark.columns import spark_schema
    from dataprep.spark.private import without_pandas_warning

    def cut_batches(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        parts = (spark.struct_to_chunk(one[0], columns) for one in batches if len(one))
        for key, chunk in cut_into_pieces(parts, mode, partition_number(), workers):
            yield pa.record_batch([[value] for value in (*key, chunk)], schema=_PIECE_SCHEMA)

    selected = source.select(spark.as_struct(source, columns))
    with without_pandas_warning():
        return selected.mapInArrow(cut_batches, spark_schema(_PIECE_SCHEMA))


def _piece_of(row: Iterable[Any]) -> tuple[_PieceKey, bytes]:
    *key, chunk = row
    return _PieceKey(*key), bytes(chunk)
