"""`df.write` as a conversion.

Spark plans, writes and commits in separate processes, so no lock spans the job. The output's job
file names the one job that may commit; a job that starts later takes that right away.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
from pyspark.sql.datasource import DataSourceArrowWriter, WriterCommitMessage
from pyspark.sql.types import StructType

from dataprep.execute.hooks import HookSource
from dataprep.options import ConvertOptions
from dataprep.plan.job import Job, TaskResult
from dataprep.publish import commit
from dataprep.publish.locking import locked
from dataprep.publish.staging import begin, staged
from dataprep.runtime.engines import start_engine
from dataprep.spark import dataframe
from readers.base import digest
from readers.datasets.manifest import JOB_FILE
from readers.errors import DataprepError
from readers.io import storage


@dataclass
class _Written(WriterCommitMessage):
    outcome: tuple[int, TaskResult]


class Sink(DataSourceArrowWriter):
    def __init__(
        self, output: str, options: ConvertOptions, hook: HookSource | None, schema: StructType
    ) -> None:
        for field in filter(dataframe.is_vector, schema):
            raise DataprepError(
                f"Column {field.name!r} holds ML vectors. Pass it through "
                "pyspark.ml.functions.vector_to_array, or use dataprep.convert, which does."
            )
        self._output, self._identity = output, dataframe.new_identity()
        self._declared = dataframe.declared_schema(schema, options, hook)
        with staged(output, options, self._identity) as staging:
            self._job, self._job_id = Job(options, staging.folder, hook), staging.job_id

    def write(self, iterator: Iterator[pa.RecordBatch]) -> WriterCommitMessage:
        return _Written(dataframe.convert_partition(self._job, iterator))

    def commit(self, messages: Sequence[Any]) -> None:
        options = self._job.options
        with locked(self._output) as check_lock:
            if not self._is_current():
                raise DataprepError(
                    f"Another job began to write to {self._output} during this one, so this one's "
                    "records were not added. Write again when the other has ended."
                )
            staging = begin(self._output, options, self._identity, check_lock)
            outcomes = [message.outcome for message in messages]
            with start_engine("local", options.workers, None) as engine:
                dataframe.commit_partitions(self._job, staging, engine, outcomes, self._declared)

    def abort(self, messages: Sequence[Any]) -> None:
        # If the output is busy, the job that holds it has cleared ours away.
        with contextlib.suppress(DataprepError), locked(self._output):
            if self._is_current() and not commit.is_pending(self._output):
                commit.clear_staging(self._output)

    def _is_current(self) -> bool:
        try:
            job = json.loads(storage.read_bytes(storage.join(self._output, JOB_FILE)))
        except FileNotFoundError:
            return False
        return digest(job).startswith(self._job_id)
