"""All the code that needs pyspark: the context, the engine, DataFrames and the data sources.

Importing this package without pyspark raises an error that names the extra to install.
"""

from readers.errors import require

require("pyspark", "spark")
