"""`dataprep.stats`, and the scan that it shares with `compare` and with a model's statistics."""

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
from readers.registry import Source, open_reader
from readers.schema import Schema
from readers.tables.base import check_columns
from readers.wording import first_few

_REJECTED_INPUTS_KEPT = 200


def stats(
    data: Source,
    *,
    label: str | None = None,
    thumbnails: int = 0,
    workers: int | None = None,
    reader_options: Mapping[str, Any] | None = None,
    progress: OnProgress | None = None,
    engine: str = "local",
    master: str | None = None,
) -> Stats:
    r"""Read every record, and describe each feature, the class balance and the shards.

    The result depends neither on the engine nor on the number of workers.

    Args:
        data: A dataset or any source that `readers.open_reader` opens: a path, a glob, a URL, a
            list of those, or a reader.
        label: The feature whose classes are counted. By default it is "label", if there is one.
        thumbnails: The number of records, spread over the data, to look for images in.
        workers: The number of worker processes. The local default is one for each core.
        reader_options: Keywords for `readers.open_reader`, such as `split` or `columns`.
        progress: A function that is called with a `Progress` as the records are read.
        engine: "local" or "spark".
        master: The URL of the Spark master or Spark Connect server, for the Spark engine.

    Returns:
        The statistics, whose fields are also the keys of `dataprep stats --json`.

    Raises:
        DataprepError: An option is invalid, the data can't be read, `label` names no feature, or
            there are more than 10,000 features.

    Example:
        >>> import pathlib, dataprep
        >>> _ = pathlib.Path("pets.csv").write_text("label,kg\ncat,4\ndog,21\ncat,5\n")
        >>> found = dataprep.stats("pets.csv")
        >>> found.records, found.features["kg"].values.max
        (3, 21)
    """
    with Runner(engine, workers, master) as runner:
        plan = ScanPlan(with_folder_keys(open_reader(data, **(reader_options or {}))), label)
        return build_stats(plan, scan(plan, runner, progress, thumbnails))


def scan(
    plan: ScanPlan,
    runner: Runner,
    progress: OnProgress | None,
    thumbnails: int = 0,
    on_keys: Callable[[np.ndarray], None] | None = None,
) -> Totals:
    """Summarize all the records of `plan.reader` on the runner's workers, and add up the results.

    The digests of the feature `plan.key` are passed to `on_keys` as they arrive, and not kept.
    """
    check_integer("thumbnails", thumbnails)
    groups = group_tasks(plan.reader)
    _check_label_and_key(plan, plan.schema)
    bounds = [0, *itertools.accumulate(group.records for group in groups)]
    samples = _sample_positions(bounds[-1], thumbnails)
    items = []
    for group, (start, end) in zip(groups, itertools.pairwise(bounds), strict=True):
        own = samples[bisect.bisect_left(samples, start) : bisect.bisect_left(samples, end)]
        items.append((group, [number - start for number in own]))
    totals = Totals()
    runner.check_paths(plan.reader)
    for part in runner.in_order(scan_group, plan, items):
        while on_keys and part.keys:
            on_keys(part.keys.pop())
        totals.add(part)
        if progress:
            progress(Progress("Reading", totals.records, bounds[-1]))
    _check_label_and_key(plan, totals.schema)
    if totals.schema is not None and plan.schema is None and isinstance(plan.reader, DatasetReader):
        check_columns(plan.reader.columns or (), list(totals.schema))
    return totals


def build_stats(plan: ScanPlan, totals: Totals) -> Stats:
    """Combine a scan's totals with what the reader knows of shards, rejected inputs and origins."""
    reader, schema = plan.reader, totals.schema or {}
    names = (reader.metadata.class_names or []) if plan.label_name == "label" else []
    classes = results.class_stats(totals, names)
    rejected = reader.rejected() if isinstance(reader, DatasetReader) else iter(())
    kept = list(itertools.islice(rejected, _REJECTED_INPUTS_KEPT))
    shards = _shard_stats(reader)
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
    """Replace the class numbers of a thumbnail and of its boxes with the classes' names."""

    def name(label: object) -> str | None:
        return None if label is None else results.class_name(label, names)

    boxes = tuple(box._replace(label=name(box.label)) for box in thumbnail.boxes)
    return replace(thumbnail, label=name(thumbnail.label), boxes=boxes)


def _check_label_and_key(plan: ScanPlan, schema: Schema | None) -> None:
    """Refuse a label or a key that is not in `schema`. Do nothing while the schema is unknown."""
    for role, name in (("label", plan.label), ("key", plan.key)):
        if name is not None and schema is not None and name not in schema:
            known = first_few(list(schema), most=50)
            raise DataprepError(
                f"There is no feature {name!r} to be the {role}. There are: {known}."
            )


def _shard_stats(reader: Reader) -> list[ShardStats]:
    if isinstance(reader, DatasetReader):
        return [ShardStats(s.path, s.records, s.size, s.split) for s in reader.shards]
    return [ShardStats(name, n, None, None) for name, (_, n) in reader.create_shards().items()]


def _sample_positions(total: int, count: int) -> list[int]:
    """Pick a record number at random from each of `count` equal ranges of `total` records.

    Even steps could hit the same class every time. The seed is fixed, so the choice is repeatable.
    """
    count, chance = min(count, total), random.Random(0)
    return [chance.randrange(total * i // count, total * (i + 1) // count) for i in range(count)]
