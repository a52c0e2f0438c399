"""Starts a classic Spark context, spark-submit's or our own, and waits for its executors."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import sys
import time
from collections.abc import Iterator

from pyspark import SparkConf, SparkContext

from dataprep.spark import private
from readers.errors import DataprepError

_SECONDS_FOR_EXECUTORS = 120
_SECONDS_FOR_ONE_MORE = 5


@contextlib.contextmanager
def new_context(master: str | None, workers: int | None) -> Iterator[SparkContext]:
    """Start a context, without Spark SQL's seconds of start-up, and stop it after the block.

    With no `master`, and none from spark-submit or Spark's configuration, it is `local[workers]`.
    """
    _check_java()
    os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
    private.start_jvm()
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


def is_local(context: SparkContext) -> bool:
    return bool(re.fullmatch(r"local(\[.*\])?", context.master or ""))


def wait_for_slots(context: SparkContext, wanted: int) -> int:
    """Wait until Spark can run `wanted` tasks at once, and return how many it can."""
    deadline = time.monotonic() + (0 if is_local(context) else _SECONDS_FOR_EXECUTORS)
    while (slots := private.count_slots(context)) < wanted:
        if time.monotonic() >= deadline:
            raise DataprepError(
                f"All {wanted} workers must run at once, and {context.master} has room for "
                f"{slots} tasks. Lower --workers, or give Spark more executors, with dynamic "
                "allocation off."
            )
        time.sleep(0.5)
    return slots


def wait_for_executors(context: SparkContext) -> int:
    """Wait for the executors that the job asked for, or until no more come. Return their number."""
    if is_local(context):
        return 1
    wait_for_slots(context, 1)
    # A standalone cluster that is given no number starts all the executors it has room for.
    asked = int(context.getConf().get("spark.executor.instances", "0"))
    count, deadline = 0, 0.0
    while True:
        if count != (count := private.count_executors(context)):
            patience = _SECONDS_FOR_EXECUTORS if asked else _SECONDS_FOR_ONE_MORE
            deadline = time.monotonic() + patience
        if 0 < asked <= count or time.monotonic() > deadline:
            return count
        time.sleep(0.5)


def _check_java() -> None:
    home = os.environ.get("JAVA_HOME")
    if not shutil.which(os.path.join(home, "bin", "java") if home else "java"):
        raise DataprepError(
            "Spark needs Java 17 or newer, and none was found. Install it (on Debian or Ubuntu: "
            "apt-get install openjdk-17-jre-headless) or set JAVA_HOME, or use --engine local."
        )
