"""A Spark job that does nothing on two cores: what any job pays to start and stop."""

from pyspark import SparkContext

with SparkContext() as context:
    context.parallelize([0, 1], 2).map(abs).collect()
