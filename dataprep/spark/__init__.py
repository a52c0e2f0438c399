"""All that needs pyspark: the context, the engine, DataFrames and the data sources."""

from readers.errors import require

require("pyspark", "spark")
