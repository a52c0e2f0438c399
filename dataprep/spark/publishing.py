"""Stages and commits what a DataFrame's partitions wrote."""

from __future__ import annotations

import contextlib
import json
import uuid
from collections.abc import Callable, Iterable
from typing import Any

from dataprep.execute.hooks import HookSource
from dataprep.options import ConvertOptions
from dataprep.plan.job import Job, TaskResult
from dataprep.progress import OnProgress
from dataprep.publish import commit
from dataprep.publish.driver import Driver
from dataprep.publish.locking import locked
from dataprep.publish.staging import Staging, begin, staged
from dataprep.runtime.engines import Engine, start_engine
from dataprep.summary import ConvertResult
from readers.base import digest
from readers.datasets.manifest import JOB_FILE
from readers.errors import DataprepError
from readers.io import storage
from readers.schema import Schema

# Each partition's number, and what the one attempt at it that Spark accepted wrote.
Partitions = Iterable[tuple[int, TaskResult]]


def publish(
    output: str,
    options: ConvertOptions,
    hook: HookSource | None,
    declared: Schema | None,
    convert: Callable[[Job], Partitions],
    engine: Engine,
    progress: OnProgress,
) -> ConvertResult:
    """A whole conversion under the output's lock. `declared` is the schema if no row comes."""
    with staged(output, options, _new_identity()) as staging:
        job = Job(options, staging.folder, hook)
        try:
            return _commit(job, staging, engine, convert(job), declared, progress)
        except BaseException:
            if not commit.is_pending(output):  # No later job could resume from these parts.
                storage.remove_tree(staging.folder)
            raise


class PendingWrite:
    """A conversion whose steps run in separate processes, as those of `df.write` do.

    No lock can span them. The output's job file names the one job that may commit, and a job that
    starts later takes that right away.
    """

    def __init__(
        self, output: str, options: ConvertOptions, hook: HookSource | None, declared: Schema | None
    ) -> None:
        self._output, self._identity, self._declared = output, _new_identity(), declared
        with staged(output, options, self._identity) as staging:
            self.job, self._job_id = Job(options, staging.folder, hook), staging.job_id

    def commit(self, partitions: Partitions) -> None:
        options = self.job.options
        with locked(self._output) as check_lock:
            if not self._is_current():
                raise DataprepError(
                    f"Another job began to write to {self._output} during this one, so this one's "
                    "records were not added. Write again when the other has ended."
                )
            staging = begin(self._output, options, self._identity, check_lock)
            with start_engine("local", options.workers, None) as engine:
                _commit(self.job, staging, engine, partitions, self._declared, lambda _: None)

    def abort(self) -> None:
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


def _new_identity() -> dict[str, Any]:
    """Nothing tells whether a DataFrame has the rows that it had before, so each job is new."""
    return {"inputs": uuid.uuid4().hex, "hook": None}


def _commit(
    job: Job,
    staging: Staging,
    engine: Engine,
    partitions: Partitions,
    declared: Schema | None,
    progress: OnProgress,
) -> ConvertResult:
    results = [result for _, result in sorted(partitions, key=lambda pair: pair[0])]
    with contextlib.closing(Driver(job, staging, engine, progress, {})) as driver:
        return driver.commit(results, {}, None, declared)
