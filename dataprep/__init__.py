"""Turns any reader's records into a sharded dataset.

This package owns hooks, Example encoding, planning, the engines, shard writing, the commit,
verification and statistics. It never imports TensorFlow, and imports pyspark only under
`dataprep.spark`. The public names are those below; other modules are internal.
"""

from typing import TYPE_CHECKING

from readers.errors import DataprepError
from readers.lazy import lazy_exports

if TYPE_CHECKING:
    from dataprep.api import convert
    from dataprep.exporting.api import ExportResult, export
    from dataprep.spark.formats import register_spark_formats
    from dataprep.spark.scan import read_dataframe
    from dataprep.statistics.api import stats
    from dataprep.statistics.comparison import Check, Comparison, compare
    from dataprep.statistics.fitted import FittedFeature, FittedStats
    from dataprep.statistics.results import (
        ClassStats,
        Distribution,
        FeatureStats,
        ShardStats,
        Stats,
    )
    from dataprep.summary import ConvertResult
    from dataprep.verification import VerifyResult, verify
    from dataprep.versioning import DatasetVersion, VersionsResult, restore, versions

__all__ = [
    "Check",
    "ClassStats",
    "Comparison",
    "ConvertResult",
    "DataprepError",
    "DatasetVersion",
    "Distribution",
    "ExportResult",
    "FeatureStats",
    "FittedFeature",
    "FittedStats",
    "ShardStats",
    "Stats",
    "VerifyResult",
    "VersionsResult",
    "compare",
    "convert",
    "export",
    "read_dataframe",
    "register_spark_formats",
    "restore",
    "stats",
    "verify",
    "versions",
]

__getattr__ = lazy_exports(
    __name__,
    {
        "ConvertResult": "summary",
        "Check": "statistics.comparison",
        "ClassStats": "statistics.results",
        "Distribution": "statistics.results",
        "FeatureStats": "statistics.results",
        "FittedFeature": "statistics.fitted",
        "FittedStats": "statistics.fitted",
        "ShardStats": "statistics.results",
        "Stats": "statistics.results",
        "Comparison": "statistics.comparison",
        "ExportResult": "exporting.api",
        "compare": "statistics.comparison",
        "convert": "api",
        "export": "exporting.api",
        "read_dataframe": "spark.scan",
        "register_spark_formats": "spark.formats",
        "stats": "statistics.api",
        "VerifyResult": "verification",
        "verify": "verification",
        "DatasetVersion": "versioning",
        "VersionsResult": "versioning",
        "restore": "versioning",
        "versions": "versioning",
    },
)
