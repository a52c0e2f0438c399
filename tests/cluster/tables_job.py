"""A driver's script: converts a DataFrame and an ODPS table on Spark, and both locally too."""

import os

import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import SparkSession

import dataprep
from tests.odps.projects import LoopbackProject
from tests.odps.server import ACCESS_ID, SECRET

ROWS = 3000
OPTIONS = {"hook": "row_hook.py", "records_per_file": 700}

table = pa.table({"id": range(ROWS), "name": [f"row {number}" for number in range(ROWS)]})
pq.write_table(table, "rows.parquet")
project = LoopbackProject(host=os.environ["SPARK_LOCAL_IP"])
url = project.create({"id": "bigint", "name": "string"}, table)
os.environ.update(
    ODPS_ENDPOINT=f"{project.url}/api",
    ODPS_TUNNEL_ENDPOINT=project.url,
    ODPS_ACCESS_ID=ACCESS_ID,
    ODPS_ACCESS_KEY=SECRET,
)
dataprep.convert("rows.parquet", "frame", workers=1, **OPTIONS)
dataprep.convert(url, "table", workers=1, **OPTIONS)

spark = SparkSession.builder.getOrCreate()
frame = spark.range(ROWS, numPartitions=4).selectExpr("id", "concat('row ', id) as name")
dataprep.convert(frame, "s3://bucket/frame", **OPTIONS)
dataprep.convert(url, "s3://bucket/table", engine="spark", **OPTIONS)
read = dataprep.read_dataframe(spark, "s3://bucket/table")
assert sorted(row.twice for row in read.collect()) == list(range(0, 2 * ROWS, 2))
