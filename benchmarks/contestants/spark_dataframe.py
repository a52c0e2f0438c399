"""Our conversion of a DataFrame, with the defaults."""

import sys

from pyspark.sql import SparkSession

import dataprep

parquet, out = sys.argv[1:]
with SparkSession.builder.getOrCreate() as spark:
    dataprep.convert(spark.read.parquet(parquet), out)
