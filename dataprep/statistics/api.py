"""`dataprep.stats`, and the scan that `compare` and a model's statistics share with it."""

from __future__ import annotations

import bisect
import itertools
import random
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from dataprep.passes import Runner, group_tasks
from dataprep.progress import OnProgress, Progress
from dataprep.statistics import results
from dataprep.statistics.results import ShardStats, Stats
from dataprep.statistics.scan import ScanPlan, Totals, scan_group
from dataprep.statistics.thumbnails import Thumbnail
from readers.base import Reader
from readers.datasets.dataset import DatasetReader
from readers.datasets.folder_keys import with_folder_keys
from readers.datasets.origin import data_origin
from readers.errors import DataprepError
from readers.options import check_integer
from readers.registry import open_reader
from readers.tables.base import check_columns

_REJECTED_INPUTS_KEPT = 200


def stats(
    data: Any,
    *,
    label: str | None = None,
    thumbnails: int = 0,
    workers: int | None = None,
    reader_options: Mapping[str, Any] | None = None,
    progress: OnProgress | None = None,
    engine: str = "local",
    master: str | None = None,
) -> Stats:
    """Describe every record of a dataset, or of any source that `convert` takes.

    `label` names the feature whose class balance is wanted; by default it is `label`, if there is
    one. `thumbnails` is the number of records, spread over the data, to look for images in.
    The result depends neither on the engine nor on the number of workers.
    """
    with Runner(engine, workers, master) as runner:
        plan = ScanPlan(with_folder_keys(open_reader(data, **(reader_options or {}))), label)
        return describe(plan, scan(plan, runner, progress, thumbnails))


def scan(
    plan: ScanPlan,
    runner: Runner,
    progress: OnProgress | None,
    thumbnails: int = 0,
    on_keys: Callable[[np.ndarray], None] | None = None,
) -> Totals:
    """Sum up all the records. The digests of `plan.key` go to `on_keys`, and aren't kept."""
    check_integer("thumbnails", thumbnails)
    groups = group_tasks(plan.reader)
    _check_names(plan, plan.schema)
    bounds = [0, *itertools.accumulate(group.records for group in groups)]
    samples = _spread(bounds[-1], thumbnails)
    items = []
    for group, (start, end) in zip(groups, itertools.pairwise(bounds), strict=True):
        own = samples[bisect.bisect_left(samples, start) : bisect.bisect_left(samples, end)]
        items.append((group, [number - start for number in own]))
    totals = Totals()
    for part in runner.in_order(scan_group, plan, items):
        while on_keys and part.keys:
            on_keys(part.keys.pop())
        totals.add(part)
        if progress:
            progress(Progress("Reading", totals.records, bounds[-1]))
    _check_names(plan, totals.schema)
    if totals.schema is not None and plan.schema is None and isinstance(plan.reader, DatasetReader):
        check_columns(plan.reader.columns or (), list(totals.schema))
    return totals


def describe(plan: ScanPlan, totals: Totals) -> Stats:
    reader, schema = plan.reader, totals.schema or {}
    names = (reader.metadata.class_names or []) if plan.label_name == "label" else []
    classes = results.class_stats(totals, names)
    rejected = reader.rejected() if isinstance(reader, DatasetReader) else iter(())
    kept = list(itertools.islice(rejected, _REJECTED_INPUTS_KEPT))
    shards = _shards(reader)
    splits = dict.fromkeys(getattr(reader, "splits", ()), 0)
    for shard in shards:
        if shard.split is not None:
            splits[shard.split] = splits.get(shard.split, 0) + shard.records
    return Stats(
        records=totals.records,
        features={n: results.feature_stats(schema[n], f) for n, f in totals.features.items()},
        label=plan.label_name if classes else None,
        classes=classes,
        record_sizes=results.distribution(totals.sizes),
        shards=shards,
        splits=splits,
        rejected=len(kept) + sum(1 for _ in rejected),
        rejected_inputs=kept,
        notes=results.notes_on(totals)
        + [f"Not read ({reason}): {count:,}." for reason, count in reader.skipped.items()],
        origins=[one for entry in data_origin(reader) for one in entry["conversions"]],
        thumbnails=[_with_class_names(thumbnail, names) for thumbnail in totals.thumbnails],
    )


def _with_class_names(thumbnail: Thumbnail, names: list[str]) -> Thumbnail:
    def name(label: Any) -> str | None:
        return None if label is None else results.class_name(label, names)

    boxes = tuple(box._replace(label=name(box.label)) for box in thumbnail.boxes)
    return replace(thumbnail, label=name(thumbnail.label), boxes=boxes)


def _check_names(plan: ScanPlan, schema: Mapping[str, Any] | None) -> None:
    for role, name in (("label", plan.label), ("key", plan.key)):
        if name is not None and schema is not None and name not in schema:
            known = ", ".join(itertools.islice(schema, 50))
            raise DataprepError(
                f"There is no feature {name!r} to be the {role}. There are: {known}."
            )


def _shards(reader: Reader) -> list[ShardStats]:
    if isinstance(reader, DatasetReader):
        return [ShardStats(s.path, s.records, s.size, s.split) for s in reader.shards]
    return [ShardStats(name, n, None, None) for name, (_, n) in reader.create_shards().items()]


def _spread(total: int, count: int) -> list[int]:
    """A random record from each of `count` equal ranges: even steps might always hit one class."""
    count, chance = min(count, total), random.Random(0)
    return [chance.randrange(total * i // count, total * (i + 1) // count) for i in range(count)]
