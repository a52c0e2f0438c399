"""Converts rows that can be read only once, such as a DataFrame's partition.

A hook runs in a worker process, on a local copy of the rows: after a crash the task starts again.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import IO

import pyarrow as pa

from dataprep.conversion.job import ConvertTask, Job, TaskResult
from dataprep.conversion.tasks.conversion import Conversion
from dataprep.conversion.tasks.inputs import numbered
from dataprep.conversion.tasks.rejection import after_crash
from dataprep.conversion.tasks.rows import add_rows
from dataprep.hooks import usage
from dataprep.runtime.processes import Call, Worker
from dataprep.runtime.supervisor import run_task
from dataprep.runtime.worker import dumps


def convert_here(job: Job, task: ConvertTask, batches: Iterable[pa.RecordBatch]) -> TaskResult:
    """Convert the rows in this process."""
    with Conversion(job, task) as conversion:
        add_rows(conversion, numbered(batches, f"partition {task.number}", 0, 0))
        return conversion.finish()


def convert_in_worker(
    job: Job, task: ConvertTask, batches: Iterable[pa.RecordBatch], worker: Worker, file: IO[bytes]
) -> TaskResult:
    """Copy the rows to `file`, an empty temporary file with a name, and convert them there."""
    batches = iter(batches)
    if (first := next(batches, None)) is None:
        return convert_here(job, task, [])
    with pa.ipc.new_stream(file, first.schema) as writer:
        for batch in itertools.chain([first], batches):
            writer.write_batch(batch)
    file.flush()
    call = Call(partial(_convert_file, file.name), dumps(job), task)
    return run_task(worker, call, after_crash)


def _convert_file(path: str, job: Job, task: ConvertTask) -> TaskResult:
    with pa.OSFile(path) as file, usage.missed_variables() as missed:
        return replace(convert_here(job, task, pa.ipc.open_stream(file)), usage=missed)
