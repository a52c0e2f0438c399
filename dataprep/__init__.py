"""Turns any reader's records into a sharded dataset.

This package owns hooks, Example encoding, planning, the engines, shard writing, the commit,
verification and statistics. It never imports TensorFlow, and imports pyspark only under
`dataprep.spark`. The public names are those below; other modules are internal.
"""

from readers.errors import DataprepError
from readers.lazy import lazy_exports

__all__ = [
    "Comparison",
    "ConvertResult",
    "DataprepError",
    "ExportResult",
    "Stats",
    "compare",
    "convert",
    "export",
    "read_dataframe",
    "register_spark_formats",
    "stats",
    "verify",
]

__getattr__ = lazy_exports(
    __name__,
    {
        "ConvertResult": "summary",
        "Stats": "statistics.results",
        "Comparison": "statistics.comparison",
        "ExportResult": "exporting.api",
        "compare": "statistics.comparison",
        "convert": "api",
        "export": "exporting.api",
        "read_dataframe": "spark.scan",
        "register_spark_formats": "spark.formats",
        "stats": "statistics.api",
        "verify": "verification",
    },
)
