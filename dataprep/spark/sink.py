"""`df.write` as a conversion."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
from pyspark.sql.datasource import DataSourceArrowWriter, WriterCommitMessage
from pyspark.sql.types import StructType

from dataprep.execute.hooks import HookSource
from dataprep.options import ConvertOptions
from dataprep.plan.job import TaskResult
from dataprep.spark import dataframe
from dataprep.spark.actions import partition_number
from dataprep.spark.publishing import PendingWrite
from readers.errors import DataprepError


@dataclass
class _Written(WriterCommitMessage):
    number: int
    result: TaskResult


class Sink(DataSourceArrowWriter):
    def __init__(
        self, output: str, options: ConvertOptions, hook: HookSource | None, schema: StructType
    ) -> None:
        for field in filter(dataframe.is_vector, schema):
            raise DataprepError(
                f"Column {field.name!r} holds ML vectors. Pass it through "
                "pyspark.ml.functions.vector_to_array, or use dataprep.convert, which does."
            )
        declared = dataframe.declared_schema(schema, options, hook)
        self._pending = PendingWrite(output, options, hook, declared)

    def write(self, iterator: Iterator[pa.RecordBatch]) -> WriterCommitMessage:
        result = dataframe.convert_partition(self._pending.job, iterator)
        return _Written(partition_number(), result)

    def commit(self, messages: Sequence[Any]) -> None:
        self._pending.commit([(message.number, message.result) for message in messages])

    def abort(self, messages: Sequence[Any]) -> None:
        self._pending.abort()
