"""Data as a Spark RDD of shards."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from readers.errors import DataprepError
from readers.options import check_integer
from trainer.estimator.chunks import Chunk, row_count, take

if TYPE_CHECKING:
    from pyspark import RDD


class XShards:
    """A Spark RDD whose every element is a shard of the data.

    An `Estimator` takes dicts of NumPy arrays, and pandas DataFrames. Shards may differ in size,
    and may be empty.

    Args:
        rdd: The RDD of shards. It stays available as the attribute `rdd`.

    Example:
        >>> import numpy as np
        >>> from pyspark.sql import SparkSession
        >>> from trainer import XShards
        >>> spark = SparkSession.builder.getOrCreate()
        >>> shards = XShards.partition({"x": np.arange(4)}, num_shards=2)
        >>> scaled = shards.transform_shard(lambda shard, factor: shard["x"] * factor, 10)
        >>> scaled.num_partitions(), scaled.cache().collect()
        (2, [array([ 0, 10]), array([20, 30])])
        >>> spark.stop()
    """

    def __init__(self, rdd: RDD[Any]) -> None:
        self.rdd = rdd

    @classmethod
    def partition(cls, data: Chunk, num_shards: int | None = None) -> XShards:
        """Cut arrays into shards by rows, in order.

        Args:
            data: NumPy arrays with the same number of rows, alone or in dicts, tuples and lists.
            num_shards: The number of shards. The default is one for each of Spark's cores.

        Returns:
            Shards with the structure of `data`, one in each partition.

        Raises:
            DataprepError: No Spark session is running, or the arrays differ in length.
        """
        from dataprep.spark.private import active_context

        context = active_context()
        if context is None:
            raise DataprepError(
                "XShards live in a classic Spark session, and no session is running. Start one "
                "with pyspark.sql.SparkSession.builder.getOrCreate(). Spark Connect has only "
                "DataFrames."
            )
        if num_shards is not None:
            check_integer("num_shards", num_shards, least=1)
        rows = row_count(data)
        count = num_shards or min(context.defaultParallelism, max(rows, 1))
        bounds = pairwise(rows * number // count for number in range(count + 1))
        return cls(context.parallelize([take(data, slice(*pair)) for pair in bounds], count))

    def transform_shard(self, function: Callable[..., Any], *args: Any) -> XShards:
        """Map each shard, lazily.

        Args:
            function: Called as `function(shard, *args)` each time a shard is used.
            *args: Further arguments for `function`.

        Returns:
            New `XShards` of the function's results.
        """
        return XShards(self.rdd.map(lambda shard: function(shard, *args)))

    def collect(self) -> list[Any]:
        """Return all the shards, in order, as a list in this process."""
        return self.rdd.collect()

    def num_partitions(self) -> int:
        """Return the number of the RDD's partitions."""
        return self.rdd.getNumPartitions()

    def cache(self) -> XShards:
        """Have Spark keep the shards once they are computed, and return these `XShards`."""
        self.rdd.cache()
        return self
