"""Gets a Spark context: the caller's, spark-submit's, or one of our own."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
from collections.abc import Iterator

from pyspark import SparkConf, SparkContext

from readers.errors import DataprepError


@contextlib.contextmanager
def spark_context(master: str | None = None, workers: int | None = None) -> Iterator[SparkContext]:
    """Use the running context, or start one, without Spark SQL's seconds of start-up, and stop it.

    With no `master`, and none from spark-submit or Spark's configuration, it is `local[workers]`.
    """
    if (running := SparkContext._active_spark_context) is not None:
        if master and master != running.master:
            raise DataprepError(
                f"A Spark session on {running.master} is running, so {master} "
                "can't be used. Leave the master out, or stop that session."
            )
        yield running
        return
    _check_java()

    os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
    SparkContext._ensure_initialized()  # Only then does SparkConf show spark-submit's settings.
    conf = SparkConf()
    if master:
        conf.setMaster(master)
    elif conf.get("spark.master", "local[*]") == "local[*]":
        conf.setMaster(f"local[{workers or '*'}]")
    conf.setIfMissing("spark.ui.showConsoleProgress", "false")
    conf.setIfMissing("spark.log.level", "WARN")
    # Keeps a `trainer.py` or `jobs/` in the working folder from hiding ours on the executors.
    conf.setExecutorEnv("PYTHONSAFEPATH", "1")
    conf.setIfMissing("spark.app.name", "dataprep")
    context = SparkContext(conf=conf)
    try:
        yield context
    finally:
        context.stop()


def _check_java() -> None:
    home = os.environ.get("JAVA_HOME")
    if not shutil.which(os.path.join(home, "bin", "java") if home else "java"):
        raise DataprepError(
            "Spark needs Java 17 or newer, and none was found. Install it (on Debian or Ubuntu: "
            "apt-get install openjdk-17-jre-headless) or set JAVA_HOME, or use --engine local."
        )
