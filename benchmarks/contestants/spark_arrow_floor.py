"""A Spark job that hands a DataFrame to Python as Arrow batches, and only counts their rows."""

import sys

import pyarrow as pa
from pyspark.sql import SparkSession


def count(batches):
    yield pa.record_batch({"rows": [sum(map(len, batches))]})


with SparkSession.builder.getOrCreate() as spark:
    spark.read.parquet(sys.argv[1]).mapInArrow(count, "rows long").collect()
