"""`dataprep.stats`."""

from __future__ import annotations

import bisect
import itertools
import random
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from dataprep.progress import OnProgress, Progress
from dataprep.runtime.engines import run_tasks
from dataprep.statistics import results
from dataprep.statistics.results import ShardStats, Stats
from dataprep.statistics.scan import ScanPlan, Stretch, Totals, scan_stretches
from readers.base import Reader, Task
from readers.datasets.dataset import DatasetReader
from readers.errors import DataprepError
from readers.formats.table import FORMATS
from readers.options import check_integer
from readers.registry import open_reader

_BYTES_PER_JOB = 32 << 20
_REJECTED_INPUTS_KEPT = 200


def stats(
    data: Any,
    *,
    label: str | None = None,
    thumbnails: int = 0,
    workers: int | None = None,
    reader_options: Mapping[str, Any] | None = None,
    progress: OnProgress | None = None,
) -> Stats:
    """Describe every record of a dataset, or of any source that `convert` takes.

    `label` names the feature whose class balance is wanted; by default it is `label`, if there is
    one. `thumbnails` is the number of records, spread over the data, to look for images in.
    The result doesn't depend on the number of workers.
    """
    check_integer("thumbnails", thumbnails)
    if workers is not None:
        check_integer("workers", workers, least=1)
    reader = open_reader(data, **(reader_options or {}))
    shards = _shards(reader)
    jobs = _plan(reader, shards, thumbnails)
    metadata = reader.metadata
    _check_label(label, metadata.schema)
    scan = ScanPlan(reader, metadata.schema, "label" if label is None else label)
    total, totals = sum(shard.records for shard in shards), Totals()
    for part in _in_order(scan, jobs, workers):
        totals.add(part)
        if progress:
            progress(Progress("Reading", totals.records, total))
    schema, names = totals.schema or {}, metadata.class_names or []
    _check_label(label, totals.schema)
    names = names if scan.label == "label" else []
    classes = results.class_stats(totals, names)
    rejected = reader.rejected() if isinstance(reader, DatasetReader) else iter(())
    kept = list(itertools.islice(rejected, _REJECTED_INPUTS_KEPT))
    splits = dict.fromkeys(getattr(reader, "splits", ()), 0)
    for shard in shards:
        if shard.split is not None:
            splits[shard.split] = splits.get(shard.split, 0) + shard.records
    return Stats(
        records=totals.records,
        features={n: results.feature_stats(schema[n], f) for n, f in totals.features.items()},
        label=scan.label if classes else None,
        classes=classes,
        record_sizes=results.distribution(totals.sizes),
        shards=shards,
        splits=splits,
        rejected=len(kept) + sum(1 for _ in rejected),
        rejected_inputs=kept,
        notes=results.notes_on(totals)
        + [f"Not read ({reason}): {count:,}." for reason, count in reader.skipped.items()],
        thumbnails=[
            t if t.label is None else replace(t, label=results.class_name(t.label, names))
            for t in totals.thumbnails
        ],
    )


def _check_label(label: str | None, schema: Mapping[str, Any] | None) -> None:
    if label is not None and schema is not None and label not in schema:
        known = ", ".join(itertools.islice(schema, 50))
        raise DataprepError(f"There is no feature {label!r} to be the label. There are: {known}.")


def _shards(reader: Reader) -> list[ShardStats]:
    if isinstance(reader, DatasetReader):
        return [ShardStats(s.path, s.records, s.size, s.split) for s in reader.shards]
    return [ShardStats(name, n, None, None) for name, (_, n) in reader.create_shards().items()]


def _plan(reader: Reader, shards: list[ShardStats], thumbnails: int) -> list[list[Stretch]]:
    """Jobs of about one size: large shards are cut, and small ones go together."""
    samples = _spread(sum(shard.records for shard in shards), thumbnails)
    splits = {shard.path: shard.split for shard in shards}
    jobs: list[list[Stretch]] = []
    done, room = 0, 0.0
    for task, size in _tasks(reader):
        count = task.end - task.start
        first, end = (bisect.bisect_left(samples, n) for n in (done, done + count))
        if size > room:
            jobs.append([])
            room = _BYTES_PER_JOB
        own = [number - done for number in samples[first:end]]
        jobs[-1].append(Stretch(task, splits[task.shard_name], own))
        done, room = done + count, room - size
    return jobs


def _tasks(reader: Reader) -> Iterator[tuple[Task, float]]:
    """Tasks and their sizes in bytes."""
    if not isinstance(reader, DatasetReader):
        yield from ((task, _BYTES_PER_JOB) for task in reader.tasks())
        return
    indexed = reader.manifest is not None
    for shard in reader.shards:
        # Another tool's file may be one compressed stream, which can't be entered.
        splittable = indexed or not FORMATS[shard.format].stream_suffixes
        cuts = -(-shard.size // _BYTES_PER_JOB) if splittable else 1
        bounds = sorted({shard.records * cut // cuts for cut in range(cuts + 1)} if cuts else ())
        for start, end in itertools.pairwise(bounds):
            yield Task(shard.path, start, end), shard.size / cuts


def _spread(total: int, count: int) -> list[int]:
    """One record from each of `count` equal stretches. Even steps could fall in with a cycle."""
    count, chance = min(count, total), random.Random(0)
    return [chance.randrange(total * i // count, total * (i + 1) // count) for i in range(count)]


def _in_order(scan: ScanPlan, jobs: list[list[Stretch]], workers: int | None) -> Iterator[Totals]:
    """Rounding and the rarest counts depend on the order in which totals are added."""
    if len(jobs) <= 1 or workers == 1:
        yield from (scan_stretches(scan, job) for job in jobs)
        return
    early: dict[int, Totals] = {}
    turn = 0
    for index, totals in run_tasks(scan_stretches, scan, jobs, workers=workers):
        early[index] = totals
        while turn in early:
            yield early.pop(turn)
            turn += 1
