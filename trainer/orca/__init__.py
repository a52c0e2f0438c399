"""Orca's contexts, as names for an ordinary Spark session. There is no Ray."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING

from readers.errors import DataprepError, require
from trainer.estimator import spark

if TYPE_CHECKING:
    from pyspark import SparkContext
    from pyspark.sql import SparkSession

__all__ = ["OrcaContext", "RayContext", "init_nncontext", "init_orca_context", "stop_orca_context"]


def init_orca_context(
    cluster_mode: str | None = None,
    cores: int | str = 2,
    memory: str = "2g",
    *_: object,
    conf: Mapping[str, str] | None = None,
    **ignored: object,
) -> SparkContext:
    """Start Spark, or find the session that is running.

    Args:
        cluster_mode: `"local"`, or `"spark-submit"` for the master and the resources of that
            command. The default is the second under `spark-submit`, and else the first.
        cores: The tasks that a local Spark runs at once, or `"*"`. Each worker needs one.
        memory: The memory of a local Spark's driver.
        conf: Spark's settings.
        **ignored: Orca's settings for Ray, and for the clusters that it starts itself.

    Returns:
        The session's context.

    Raises:
        DataprepError: `cluster_mode` asks to start a cluster.

    Example:
        >>> from trainer.orca import init_orca_context
        >>> init_orca_context("local", cores=2).range(5).sum()
        10
    """
    is_submitted = "PYSPARK_GATEWAY_PORT" in os.environ
    mode = (cluster_mode or ("spark-submit" if is_submitted else "local")).lower()
    if mode not in ("local", "spark-submit"):
        raise DataprepError(
            f"init_orca_context can't start a {cluster_mode!r} cluster. Run the program with "
            'spark-submit, give that the master and the resources, and use "spark-submit" here.'
        )
    os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
    builder = require("pyspark.sql", "spark").SparkSession.builder
    from dataprep.spark.private import active_connect_session

    if "SPARK_REMOTE" in os.environ or active_connect_session():
        raise DataprepError(
            "Orca's contexts need a SparkContext, and Spark Connect has none. Leave this call out "
            "and give the Estimator a DataFrame, or unset SPARK_REMOTE and use spark-submit."
        )
    if mode == "local":
        builder = builder.master(f"local[{cores}]").config("spark.driver.memory", memory)
    return builder.config(map=dict(conf or {})).getOrCreate().sparkContext


def init_nncontext(conf: Mapping[str, str] | None = None) -> SparkContext:
    """Return the running Spark context, or start one as Spark's own configuration says.

    Args:
        conf: Spark's settings.

    Example:
        >>> from trainer.orca import init_nncontext
        >>> init_nncontext() is init_nncontext()
        True
    """
    return init_orca_context("spark-submit", conf=conf)


def stop_orca_context() -> None:
    """Stop Spark, if it is running.

    Example:
        >>> from trainer.orca import stop_orca_context
        >>> stop_orca_context()
    """
    from dataprep.spark.private import active_context

    if active_context():
        OrcaContext.get_spark_session().stop()


class OrcaContext:
    """Gives the running Spark, and starts one if there is none.

    Example:
        >>> from trainer.orca import OrcaContext
        >>> OrcaContext.get_spark_session().sparkContext is OrcaContext.get_spark_context()
        True
    """

    @staticmethod
    def get_spark_context() -> SparkContext:
        """Return the Spark context."""
        return init_nncontext()

    @staticmethod
    def get_spark_session() -> SparkSession:
        """Return the Spark session."""
        init_nncontext()
        return require("pyspark.sql", "spark").SparkSession.builder.getOrCreate()


class RayContext:
    """Gives the number of nodes, by which Orca's programs scale the batch size and the rate.

    Example:
        >>> from trainer.orca import RayContext
        >>> RayContext.get().num_ray_nodes
        1
    """

    @classmethod
    def get(cls) -> RayContext:
        """Return a `RayContext`."""
        return cls()

    @property
    def num_ray_nodes(self) -> int:
        """The number of the Spark cluster's executors, or 1 if there is no cluster."""
        return spark.count_nodes()
