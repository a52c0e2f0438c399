"""Offers dataprep's formats through Spark's own API.

`datasource` serves `spark.read.format`, `writer` serves `df.write.format`, and `options` parses the
options of both. `mixins` leads Spark's own reader and writer to them.
"""

from __future__ import annotations

from pyspark.sql import SparkSession

from dataprep.spark import private
from dataprep.spark.formats.mixins import FormatReader, FormatWriter
from dataprep.spark.paths import DefaultFileSystem
from readers.errors import DataprepError


def register_spark_formats(spark: SparkSession) -> None:
    """Make dataprep's formats available to `spark.read.format` and `df.write.format`.

    The session can then read "recordio", "tfrecord", "tfrecords" and "odps", and every DataFrame in
    this process can write the first three with `save`. For that, `spark.read` and `df.write` become
    subclasses of Spark's own, which leave other formats as they are. The "odps" format uses the
    endpoints and the credentials that are in the environment at the time of this call.

    Args:
        spark: A session of Spark 4 or later, classic or Connect.

    Raises:
        DataprepError: The session is of Spark 3, which has no data sources in Python.

    Example:
        >>> import os, dataprep
        >>> from pyspark.sql import SparkSession
        >>> spark = SparkSession.builder.getOrCreate()
        >>> dataprep.register_spark_formats(spark)
        >>> path = os.path.abspath("numbers")
        >>> spark.range(3, numPartitions=1).write.format("tfrecord").save(path)
        >>> spark.read.format("tfrecord").load(path).collect()
        [Row(id=0), Row(id=1), Row(id=2)]
    """
    if spark.version.startswith("3."):
        raise DataprepError(
            f"spark.read.format needs Spark 4 for formats in Python, and this is {spark.version}. "
            "Read with dataprep.read_dataframe(spark, path), and write with "
            "dataprep.convert(df, path)."
        )
    from dataprep.spark.formats.datasource import data_sources

    for source in data_sources(DefaultFileSystem.of(spark)):
        spark.dataSource.register(source)
    private.extend_property(type(spark), "read", FormatReader)
    private.extend_property(type(spark.range(0)), "write", FormatWriter)
