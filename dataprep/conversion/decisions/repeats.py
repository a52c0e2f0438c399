"""Tells, once a job has run its tasks, whether it only repeats what the dataset has.

The records themselves are compared where the inputs can't tell: for a DataFrame, and for a
conversion that kept no ledger.
"""

from __future__ import annotations

import logging
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from dataprep.conversion.decisions.decision import Decision
from dataprep.conversion.job import Converted, Job
from dataprep.conversion.parts import open_shard
from dataprep.conversion.publishing.appending import read_rejections
from dataprep.conversion.request import Request
from dataprep.conversion.runner import TaskRunner
from dataprep.conversion.sources.base import Source
from dataprep.history.log import record_hashes
from readers.datasets.manifest import ShardSlice

if TYPE_CHECKING:
    import numpy as np


class Repeat(NamedTuple):
    """Whether the dataset has the new records already, and their digest if one was taken."""

    is_known: bool
    digest: str | None = None


def find_repeat(
    converted: Converted, request: Request, source: Source, decision: Decision, runner: TaskRunner
) -> Repeat:
    """Compare what an append converted with its dataset, or see that all retries failed again."""
    if decision.before and 0 < decision.before.retries == len(converted.rejected):
        return Repeat(True)
    if (base := runner.staging.base) is None:
        return Repeat(False)
    output, parts = request.output, [(p.shard, 0, p.shard.records) for p in converted.parts]
    if decision.unchanged and len(converted.rejected) == converted.inputs:
        listed = {tuple(entry.items()) for entry in read_rejections(output, base)}
        if all(tuple(entry.items()) in listed for entry in converted.rejected):
            return Repeat(True)
    if request.options.dedup or not (records := sum(count for _, _, count in parts)):
        return Repeat(False)
    digest = None
    for entry, slices in zip(base.conversions, base.slices_by_conversion(), strict=True):
        if records == entry["records"] and not (source.is_repeatable and "ledger" in entry):
            digest = digest or _digest(runner, runner.job.folder, parts)
            # The manifest keeps each digest, so that none is taken twice.
            entry["digest"] = entry.get("digest") or _digest(runner, output, slices)
            if entry["digest"] == digest and request.allow_repeat:
                logging.getLogger("dataprep").warning(
                    "%s has these very records already, and gets them again.", output
                )
            if entry["digest"] == digest:
                return Repeat(not request.allow_repeat, digest)
    return Repeat(False, digest)


def _digest(runner: TaskRunner, folder: str, shards: list[ShardSlice]) -> str:
    """Return a digest of the records that doesn't depend on their order."""
    return f"{sum(int(one.sum()) for one in hash_slices(runner, folder, shards)) % 2**64:016x}"


def hash_slices(runner: TaskRunner, folder: str, shards: list[ShardSlice]) -> list[np.ndarray]:
    """Return the hashes of the records in each slice of the shards in `folder`."""
    found = dict(
        runner.engine.run(_hash_shard, replace(runner.job, folder=folder, hook=None), shards)
    )
    return [found[number] for number in range(len(shards))]


def _hash_shard(job: Job, cut: ShardSlice) -> np.ndarray:
    import numpy as np

    batches = open_shard(job, cut[0]).read(*cut[1:])
    return np.fromiter((one for batch in batches for one in record_hashes(batch)), np.uint64)
