"""Our formats under Spark's own API: `datasource` for `spark.read`, and `writer` for `df.write`."""

from __future__ import annotations

from pyspark.sql import SparkSession

from dataprep.spark import private
from dataprep.spark.formats.writer import FormatWriter
from readers.errors import DataprepError


def register_spark_formats(spark: SparkSession) -> None:
    """Make `recordio`, `tfrecord`, `tfrecords` and `odps` known to `spark.read.format` in this
    session, and the first three to `df.write.format` in this process. Needs Spark 4.

    The `odps` format takes its endpoints and credentials from the environment as it is now.
    """
    if spark.version.startswith("3."):
        raise DataprepError(
            f"spark.read.format needs Spark 4 for formats in Python, and this is {spark.version}. "
            "Read with dataprep.read_dataframe(spark, path), and write with "
            "dataprep.convert(df, path)."
        )
    from dataprep.spark.formats.datasource import data_sources

    for source in data_sources():
        spark.dataSource.register(source)
    private.replace_writer(type(spark.range(0)), FormatWriter)
