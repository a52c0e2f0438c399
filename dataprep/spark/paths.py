"""Resolves a path that has no scheme as Spark does: on the session's `fs.defaultFS`."""

from __future__ import annotations

import os
import re
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import urlsplit

from pyspark.errors import PySparkException

from dataprep.spark import private
from dataprep.spark.backend import is_connect
from readers.errors import DataprepError

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

_SCHEME = re.compile(r"[a-z][a-z0-9+.:-]*:/", re.IGNORECASE)


class DefaultFileSystem(NamedTuple):
    """A session's default file system.

    Attributes:
        url: The value of `fs.defaultFS`, or None if a Connect server doesn't tell it.
        working_folder: Where relative paths begin, or None if that is unknown, as on Connect.
    """

    url: str | None
    working_folder: str | None

    @classmethod
    def of(cls, spark: SparkSession) -> DefaultFileSystem:
        if not is_connect(spark):
            url, folder = private.hadoop_file_system(spark)
            # The JVM stays in the folder where it began, and all else in dataprep follows Python.
            return cls(url, os.getcwd() if url.startswith("file:") else folder)
        try:  # Unlike `spark.conf`, this command also looks in core-site.xml.
            url = spark.sql("SET fs.defaultFS").collect()[0][1]
        except PySparkException:
            return cls(None, None)
        return cls(url if _SCHEME.match(url) else None, None)

    def resolve(self, path: str) -> str:
        """Return `path` as a URL, or as an absolute path if it is on the local disk."""
        if _SCHEME.match(path):
            return path
        if self.url is None:
            raise DataprepError(
                f"{path} has no scheme, and the Spark server doesn't tell its fs.defaultFS. "
                "Give a URL, such as s3://bucket/folder or file:///folder."
            )
        is_local = self.url.startswith("file:")
        path = os.path.expanduser(path) if is_local else path
        if not path.startswith("/"):
            if self.working_folder is None:
                raise DataprepError(
                    f"{path} is relative, and this Spark session doesn't tell its working folder. "
                    "Give an absolute path or a URL."
                )
            path = os.path.join(self.working_folder, path)
        path, place = os.path.normpath(path), urlsplit(self.url)
        if is_local:
            return path
        return f"{place.scheme}:{place.netloc and '//'}{place.netloc}{path}"


def resolve(spark: SparkSession, path: str | os.PathLike[str]) -> str:
    """Return the place that `path` means to the session's own readers and writers."""
    text = os.fspath(path)
    return text if _SCHEME.match(text) else DefaultFileSystem.of(spark).resolve(text)
