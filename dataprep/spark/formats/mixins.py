"""What `register_spark_formats` adds to Spark's own reader and writer, classic or Connect.

Every call still reaches Spark's class, so other formats behave as they did.
"""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any, Self

from dataprep.spark.formats import options, writer
from dataprep.spark.paths import DefaultFileSystem
from readers.errors import DataprepError

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession
    from pyspark.sql import DataFrameReader as _Reader
    from pyspark.sql import DataFrameWriter as _Writer
else:
    _Reader = _Writer = object


class FormatReader(_Reader):
    """Tells our data sources the default file system, since they run without a session."""

    _dataprep_owner: SparkSession
    __format = ""

    def format(self, source: str) -> Self:
        super().format(source)
        self.__format = str(source)
        return self

    def load(
        self, path: Any = None, format: str | None = None, schema: Any = None, **settings: Any
    ) -> DataFrame:
        if (format or self.__format).lower() in options.SHARD_FORMATS:
            self.option(options.FILE_SYSTEM, json.dumps(DefaultFileSystem.of(self._dataprep_owner)))
        return super().load(path, format, schema, **settings)


class FormatWriter(_Writer):
    """Notes a write's settings, and saves our formats itself."""

    _dataprep_owner: DataFrame
    __format, __mode, __is_grouped = "", "error", False
    __options: tuple[tuple[str, Any], ...] = ()
    __partition_by: tuple[str, ...] = ()

    def format(self, source: str) -> Self:
        super().format(source)
        self.__format = str(source)
        return self

    def mode(self, saveMode: str | None) -> Self:
        super().mode(saveMode)
        self.__mode = saveMode or self.__mode
        return self

    def option(self, key: str, value: Any) -> Self:
        super().option(key, value)
        self.__options += ((key, value),)
        return self

    def options(self, **options: Any) -> Self:
        super().options(**options)
        self.__options += tuple(options.items())
        return self

    def partitionBy(self, *cols: Any) -> Self:
        super().partitionBy(*cols)
        self.__partition_by = tuple(cols[0] if cols and isinstance(cols[0], list | tuple) else cols)
        return self

    def bucketBy(self, *arguments: Any, **keywords: Any) -> Self:
        super().bucketBy(*arguments, **keywords)
        self.__is_grouped = True
        return self

    def sortBy(self, *arguments: Any, **keywords: Any) -> Self:
        super().sortBy(*arguments, **keywords)
        self.__is_grouped = True
        return self

    def saveAsTable(
        self, name: str, format: str | None = None, *rest: Any, **settings: Any
    ) -> None:
        if (ours := (format or self.__format).lower()) in options.SHARD_FORMATS:
            raise DataprepError(f"The {ours} format writes no tables. Call save() with a path.")
        super().saveAsTable(name, format, *rest, **settings)

    def save(
        self,
        path: str | None = None,
        format: str | None = None,
        mode: str | None = None,
        partitionBy: Any = None,
        **settings: Any,
    ) -> None:
        name = (format or self.__format).lower()
        if name not in options.SHARD_FORMATS:
            return super().save(path, format, mode, partitionBy, **settings)
        self.format(name).mode(mode).options(**settings)
        if partitionBy is not None:
            self.partitionBy(partitionBy)
        if self.__is_grouped:
            raise DataprepError(f"The {name} format has no buckets. Leave bucketBy and sortBy out.")
        texts = {key.lower(): str(value) for key, value in self.__options if value is not None}
        if not (path := path or texts.get("path")):
            raise DataprepError(f"The {name} format needs a path in save().")
        given = options.parse(name, texts, options.WRITE)
        mode, keys = options.parse_mode(self.__mode), list(self.__partition_by)
        return writer.save(self._dataprep_owner, path, name, mode, keys, given)
