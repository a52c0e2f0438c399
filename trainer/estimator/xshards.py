"""Data as a Spark RDD of shards."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from readers.errors import DataprepError, require
from readers.options import check_integer
from trainer.estimator.chunks import row_count, take

if TYPE_CHECKING:
    from pyspark import RDD


class XShards:
    """An RDD whose every element is a shard: for an `Estimator`, a dict of numpy arrays.

    Shards may differ in size, and may be empty.
    """

    def __init__(self, rdd: RDD[Any]) -> None:
        self.rdd = rdd

    @classmethod
    def partition(cls, data: Any, num_shards: int | None = None) -> XShards:
        """Cut numpy arrays, alone or in dicts, tuples and lists, by rows and in order.

        By default there is a shard for each of the running Spark session's cores.
        """
        context = require("pyspark", "spark").SparkContext._active_spark_context
        if context is None:
            raise DataprepError(
                "XShards live in Spark, and no session is running. Start one first: "
                "pyspark.sql.SparkSession.builder.getOrCreate()"
            )
        if num_shards is not None:
            check_integer("num_shards", num_shards, least=1)
        rows = row_count(data)
        count = num_shards or min(context.defaultParallelism, max(rows, 1))
        bounds = pairwise(rows * number // count for number in range(count + 1))
        return cls(context.parallelize([take(data, slice(*pair)) for pair in bounds], count))

    def transform_shard(self, function: Callable[..., Any], *args: Any) -> XShards:
        """The shards `function(shard, *args)`, computed each time they are used."""
        return XShards(self.rdd.map(lambda shard: function(shard, *args)))

    def collect(self) -> list[Any]:
        """All the shards, in order, in this process."""
        return self.rdd.collect()

    def num_partitions(self) -> int:
        return self.rdd.getNumPartitions()

    def cache(self) -> XShards:
        """Have Spark keep the shards once they are computed."""
        self.rdd.cache()
        return self
