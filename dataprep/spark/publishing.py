"""Stages and commits what a DataFrame's partitions wrote."""

from __future__ import annotations

import contextlib
import uuid
from collections.abc import Callable

from dataprep.conversion.job import Job, TaskResult
from dataprep.conversion.publishing import commit
from dataprep.conversion.publishing.driver import Driver
from dataprep.conversion.publishing.locking import BusyError
from dataprep.conversion.publishing.staging import staged
from dataprep.hooks.loading import HookSource
from dataprep.options import ConvertOptions
from dataprep.progress import OnProgress
from dataprep.runtime.engines import Engine
from dataprep.summary import ConvertResult
from readers.schema import Schema


def publish(
    output: str,
    options: ConvertOptions,
    hook: HookSource | None,
    declared: Schema | None,
    convert: Callable[[Job], list[TaskResult]],
    engine: Engine,
    progress: OnProgress,
    *,
    allow_repeat: bool = False,
) -> ConvertResult:
    """A whole conversion under the output's lock. `declared` is the schema if no row comes.

    With `allow_repeat`, an append adds rows that an earlier one added, as Spark's appends do.
    """
    # Nothing tells whether a DataFrame has the rows that it had before, so each job is new.
    with staged(output, options, {"inputs": uuid.uuid4().hex, "hook": None}) as staging:
        job = Job(options, staging.folder, hook)
        try:
            results = convert(job)
            with contextlib.closing(Driver(job, staging, engine, progress, {})) as driver:
                return driver.commit(results, {}, None, declared, allow_repeat=allow_repeat)
        except BaseException:
            if not commit.is_pending(output):  # No later job could resume from these parts.
                with contextlib.suppress(BusyError):
                    staging.clear()
            raise
