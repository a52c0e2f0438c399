"""Packs the small shards that updates and appends leave behind.

Only neighbours in a split are joined, so the records keep their order and the ledgers stay true. A
shard is copied only together with at least its own weight of others, so each record is copied a
number of times that grows with the logarithm of the number of commits.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from dataprep.conversion.job import Job, TaskResult
from dataprep.conversion.parts import PartWriter
from dataprep.conversion.runner import TaskRunner
from dataprep.options import ConvertOptions
from readers.base import digest
from readers.datasets.manifest import Manifest, Shard

# Fewer small neighbours than this cost readers too little to be worth copying.
_FEWEST_NEIGHBOURS = 8
# Copying less than this costs no more than opening a file does.
_LEAST_WEIGHT = 1 << 18
_SHAPING_OPTIONS = ("records_per_file", "shard_size", "random_access")


def pack_small_shards(shards: list[Shard], old: Manifest, runner: TaskRunner) -> list[Shard]:
    """Return the new version's `shards`, with long runs of small ones joined in staging."""
    staging, options = runner.staging, runner.job.options
    groups = list(plan_groups(shards, options, _cut_by_other_options(old, options)))
    tasks = [_JoinShards(staging.output, group) for group in groups]
    results = runner.run_stage("Tidying", tasks, sum(task.inputs for task in tasks))
    joined: dict[str, list[Shard]] = {shard.path: [] for group in groups for shard in group}
    for group, result in zip(groups, results, strict=True):
        joined[group[0].path] = [part.shard.under(staging.inside) for part in result.parts]
    return [one for shard in shards for one in joined.get(shard.path, [shard])]


def _cut_by_other_options(old: Manifest, options: ConvertOptions) -> set[str]:
    """Return the paths of the shards that may be small on purpose, as another append asked."""
    typed = options.as_typed()
    return {
        shard.path
        for entry, slices in zip(old.conversions, old.slices_by_conversion(), strict=True)
        if "origin" not in entry
        or any(entry["origin"]["options"].get(name) != typed.get(name) for name in _SHAPING_OPTIONS)
        for shard, _, _ in slices
    }


def plan_groups(
    shards: list[Shard], options: ConvertOptions, fixed: set[str]
) -> Iterator[list[Shard]]:
    """Yield the neighbours that become one shard each. Those whose paths are `fixed` stay."""

    def fits(size: int, records: int) -> bool:
        return size <= (options.shard_size or size) and records <= (
            options.records_per_file or records
        )

    def is_small(shard: Shard) -> bool:
        return shard.path not in fixed and fits(2 * shard.size, 2 * shard.records)

    by_split = defaultdict(list)
    for shard in shards:
        by_split[shard.split].append(shard)
    for in_split in by_split.values():
        runs = (list(run) for small, run in itertools.groupby(in_split, is_small) if small)
        for run in (run for run in runs if len(run) >= _FEWEST_NEIGHBOURS):
            groups: list[list[Shard]] = [[]]
            size = records = 0
            for shard in run:
                size, records = size + shard.size, records + shard.records
                if not fits(size, records):
                    groups.append([])
                    size, records = shard.size, shard.records
                groups[-1].append(shard)
            for group in groups:
                yield from _worth_joining(group)


def _worth_joining(group: list[Shard]) -> Iterator[list[Shard]]:
    """Yield the group, or the runs beside a shard that outweighs all the others together."""
    if len(group) < 2:
        return
    weights = [max(shard.size, _LEAST_WEIGHT) for shard in group]
    if 2 * max(weights) <= sum(weights):
        yield group
        return
    heaviest = weights.index(max(weights))
    yield from _worth_joining(group[:heaviest])
    yield from _worth_joining(group[heaviest + 1 :])


class _JoinShards(NamedTuple):
    """A task that writes shards end to end. Their paths are from `root`."""

    root: str
    shards: list[Shard]

    @property
    def name(self) -> str:
        return f"join-{digest([(shard.path, shard.size, shard.crc32) for shard in self.shards])}"

    @property
    def inputs(self) -> int:
        return sum(shard.records for shard in self.shards)

    def run(self, job: Job) -> TaskResult:
        with PartWriter(job, name := self.name, self.shards[0].split) as writer:
            for shard in self.shards:
                file = shard.open(self.root, job.options.format, job.options.compression)
                for records in file.read(0, shard.records):
                    writer.write_batch(records)
            return TaskResult(name, writer.finish())
