"""`dataprep.compare`, which checks new data against a baseline, feature by feature."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from dataprep.passes import Runner
from dataprep.progress import OnProgress
from dataprep.statistics import drift
from dataprep.statistics.api import build_stats, scan
from dataprep.statistics.drift import Categories, Measure
from dataprep.statistics.overlap import Overlap, key_buckets, overlap
from dataprep.statistics.plain import PlainValue
from dataprep.statistics.results import Distribution, Stats, distribution
from dataprep.statistics.scan import MANY_VALUES, FeatureTotals, ScanPlan, Totals
from dataprep.statistics.sketches import Numbers
from readers.datasets.folder_keys import with_folder_keys
from readers.errors import DataprepError
from readers.examples.values import value_type
from readers.options import parse_list
from readers.registry import Source, open_reader
from readers.schema import Feature
from readers.wording import counted, first_few, share

THRESHOLDS = {
    "type": 0.0,
    "classes": 0.0,
    "schema": 0.001,
    "missing": 0.001,
    "presence": 0.05,
    "range": 0.001,
    "new_values": 0.001,
    "l_infinity": 0.05,
    "jensen_shannon": 0.05,
    "length": 0.05,
    "size": 0.05,
    "shared": 0.0,
}
_VALUES_DRAWN = 6


@dataclass(frozen=True)
class Check:
    """The outcome of one check of one feature.

    Attributes:
        feature: The feature's name.
        check: The check's name, such as "range" or "jensen_shannon".
        value: The size of the change, from 0 to 1.
        threshold: The largest value that passes.
        failed: Whether `value` is above `threshold`.
        text: What was found, in words.
    """

    feature: str
    check: str
    value: float
    threshold: float
    failed: bool
    text: str


@dataclass(frozen=True)
class Shares:
    """How one feature's values are distributed in the baseline and in the data, for a chart.

    Attributes:
        baseline: The share of the baseline's values in each bin, or for each category.
        data: The same shares for the data.
        histogram: For numbers and sizes, the distribution of both together, which defines the bins.
        values: For categories, the values that the shares belong to.
    """

    baseline: list[float]
    data: list[float]
    histogram: Distribution | None = None
    values: list[PlainValue] | None = None


@dataclass(frozen=True)
class Comparison:
    r"""The result of `dataprep.compare`.

    Attributes:
        ok: Whether every check passed.
        failed: The names of the features that failed a check.
        checks: Every check that was made, whether it passed or failed.
        shared: How many records share a key with the baseline. None if no `key` was given.
        notes: Sentences that say what could not be checked.
        baseline: The baseline's statistics.
        data: The data's statistics.
        shares: Each feature's distribution in both, which the report draws.

    Example:
        >>> import pathlib, dataprep
        >>> _ = pathlib.Path("train.csv").write_text("id,kg\n1,4\n2,5\n")
        >>> _ = pathlib.Path("val.csv").write_text("id,kg\n2,5\n3,4\n")
        >>> found = dataprep.compare("train.csv", "val.csv", key="id")
        >>> [(check.feature, check.check) for check in found.checks if check.failed]
        [('id', 'shared')]
        >>> found.shared.records
        1
    """

    ok: bool
    failed: list[str]
    checks: list[Check]
    shared: Overlap | None
    notes: list[str]
    baseline: Stats = field(repr=False)
    data: Stats = field(repr=False)
    shares: dict[str, Shares] = field(repr=False)


def compare(
    baseline: Source,
    data: Source,
    *,
    key: str | None = None,
    ignore: str | Iterable[str] = (),
    thresholds: Mapping[str, float | str] | None = None,
    label: str | None = None,
    thumbnails: int = 0,
    reader_options: Mapping[str, Any] | None = None,
    engine: str = "local",
    workers: int | None = None,
    master: str | None = None,
    progress: OnProgress | None = None,
) -> Comparison:
    r"""Check the types, presence, ranges, categories and drift of `data` against `baseline`.

    Args:
        baseline: The data that you trust: a dataset, or any source that `stats` takes.
        data: The data to check, given in the same way.
        key: A feature that identifies a record. The check "shared" fails if one of its values is in
            both `baseline` and `data`.
        ignore: The features to leave unchecked, such as a date that is meant to change.
        thresholds: Limits from 0 to 1, under the key "CHECK" for all features or "FEATURE:CHECK"
            for one. A limit that you give is used as it is, while a default is raised to what
            chance would explain in a sample of this size.
        label: The feature whose classes are counted. By default it is "label", if there is one.
        thumbnails: The number of records of `data` to look for images in.
        reader_options: Keywords for `readers.open_reader`, which apply to both sources.
        engine: "local" or "spark".
        workers: The number of worker processes. The local default is one for each core.
        master: The URL of the Spark master, for the Spark engine.
        progress: A function that is called with a `Progress` as the records are read.

    Returns:
        The outcome of every check. A failed check raises nothing, so test the result's `ok`.

    Raises:
        DataprepError: A source can't be read, is empty or holds records that aren't Examples, or an
            option is invalid or names an unknown feature or check.

    Example:
        >>> import pathlib, dataprep
        >>> _ = pathlib.Path("march.csv").write_text("kind,mass\n" + "cat,4\ndog,21\n" * 50)
        >>> _ = pathlib.Path("april.csv").write_text("kind,mass\n" + "cat,4000\ndog,21000\n" * 50)
        >>> dataprep.compare("march.csv", "april.csv").failed
        ['mass']
        >>> dataprep.compare("march.csv", "april.csv", ignore=["mass"]).ok
        True
    """
    limits, ignored = _parse_thresholds(thresholds or {}), set(parse_list(ignore))
    with (
        Runner(engine, workers, master) as runner,
        key_buckets() as old_keys,
        key_buckets() as new_keys,
    ):
        readers = [open_reader(one, **(reader_options or {})) for one in (baseline, data)]
        plans = [ScanPlan(with_folder_keys(reader), label, key, MANY_VALUES) for reader in readers]
        old = _require_examples("baseline", scan(plans[0], runner, progress, 0, old_keys.add))
        new = _require_examples("data", scan(plans[1], runner, progress, thumbnails, new_keys.add))
        shared = None if key is None else overlap(key, old_keys, new_keys)
    names = list(old.features | new.features)
    _require_features([*ignored, *(feature for feature, _ in limits if feature)], names)
    found = [
        (name, measure)
        for name in names
        if name not in ignored
        for measure in _measure_feature(name, old, new, plans[0])
    ]
    if plans[0].label_name == "label" and "label" not in ignored:
        found += _class_changes(*(reader.metadata.class_names for reader in readers))
    if shared:
        found.append((shared.key, _measure_shared_keys(shared, old, new)))
    checks = [_apply_threshold(name, measure, limits) for name, measure in found]
    failed = list(dict.fromkeys(check.feature for check in checks if check.failed))
    notes = list(_unchecked_notes(old, new, ignored | {key}))
    for side, totals, buckets in zip(
        ("baseline", "data"), (old, new), (old_keys, new_keys), strict=True
    ):
        if key is not None and (without := totals.records - buckets.count):
            notes.append(f"The key is missing from {counted(without, 'record')} of the {side}.")
    shares = {name: _chart_shares(name, old, new) for name in names}
    return Comparison(
        ok=not failed,
        failed=failed,
        checks=checks,
        shared=shared,
        notes=notes,
        baseline=build_stats(plans[0], old),
        data=build_stats(plans[1], new),
        shares={name: pair for name, pair in shares.items() if pair},
    )


def _parse_thresholds(given: Mapping[str, float | str]) -> dict[tuple[str, str], float]:
    """Return the thresholds by feature and check. The feature "" stands for all features."""
    limits = {}
    for name, text in given.items():
        feature, _, check = name.rpartition(":")
        check = check.replace("-", "_")
        if check not in THRESHOLDS:
            raise DataprepError(
                f"There is no check {check!r} to set a threshold for. Write CHECK=VALUE or "
                f"FEATURE:CHECK=VALUE, with one of: {', '.join(THRESHOLDS)}."
            )
        try:
            limit = float(text)
        except ValueError:
            limit = math.nan
        if not 0 <= limit <= 1:
            raise DataprepError(f"The threshold {name} must be from 0 to 1; got {text!r}.")
        limits[feature, check] = limit
    return limits


def _require_examples(side: str, totals: Totals) -> Totals:
    """Return `totals`, or refuse data that is empty or is not all Examples with features."""
    if not totals.records:
        raise DataprepError(f"The {side} has no records, so nothing can be compared.")
    if totals.opaque or not totals.features:
        raise DataprepError(
            f"The {side}'s records are not all tf.train.Examples with features, so they can't be "
            "compared. Convert them with a hook that returns their features."
        )
    return totals


def _require_features(wanted: list[str], known: list[str]) -> None:
    for name in wanted:
        if name not in known:
            raise DataprepError(
                f"Neither has a feature {name!r}. There are: {first_few(known, most=50)}."
            )


def _apply_threshold(name: str, measure: Measure, limits: Mapping[tuple[str, str], float]) -> Check:
    """Judge a measure by the user's threshold for the feature, for the check, or by the default."""
    check, value, chance, text = measure
    default = min(max(THRESHOLDS[check], chance), 1.0)
    limit = limits.get((name, check), limits.get(("", check), default))
    return Check(name, check, value, limit, value > limit, text)


def _stored_feature(totals: Totals, name: str) -> Feature:
    return (totals.schema or {})[name]


def _comparable_totals(
    name: str, old: Totals, new: Totals
) -> tuple[FeatureTotals, FeatureTotals] | None:
    """Return a feature's totals in both datasets, or None if its values can't be compared.

    They can't be if one dataset lacks the feature, if one has text where the other has numbers, or
    if times have different types.
    """
    if name not in old.features or name not in new.features:
        return None
    a, b = old.features[name], new.features[name]
    kinds = [
        value_type(f.kind, f.dtype)
        for f in (_stored_feature(old, name), _stored_feature(new, name))
    ]
    same_unit = kinds[0] == kinds[1] or not any(map(pa.types.is_temporal, kinds))
    alike = same_unit and not (a.values and b.values and bool(a.sizes.count) != bool(b.sizes.count))
    return (a, b) if alike and a.lengths.count and b.lengths.count else None


def _measure_feature(name: str, old: Totals, new: Totals, plan: ScanPlan) -> Iterator[Measure]:
    """Yield the measures of one feature: its presence, its type, and then its values."""
    present = [t.features[name].lengths.count if name in t.features else 0 for t in (old, new)]
    yield from drift.presence(present[0], old.records, present[1], new.records)
    if not all(present):
        return
    before, now = _stored_feature(old, name), _stored_feature(new, name)
    # A length that varies in one and not in the other is for the check of lengths.
    if not before.fixed or not now.fixed:
        flat = (None,) if before.shape and now.shape else None
        before, now = (dataclasses.replace(f, shape=flat or f.shape) for f in (before, now))
    if before.kind and now.kind and before.type_text != now.type_text:
        yield Measure("type", 1, 0, f"{now.type_text}, and {before.type_text} in the baseline")
    # A key's values are meant to differ.
    if name != plan.key and (pair := _comparable_totals(name, old, new)):
        kind = value_type(now.kind, now.dtype)
        yield from drift.measures(*pair, kind, name == plan.label_name)


def _class_changes(old: list[str] | None, new: list[str] | None) -> Iterator[tuple[str, Measure]]:
    """Yield a failing measure for the first class number that has another name in the data."""
    for number, (before, now) in enumerate(zip(old or (), new or (), strict=False)):
        if before != now:
            text = f"class {number} is {now!r}, and {before!r} in the baseline"
            yield "label", Measure("classes", 1, 0, f"{text}; convert with --classes BASELINE")
            return


def _measure_shared_keys(shared: Overlap, old: Totals, new: Totals) -> Measure:
    """Measure the share of the data's records whose key is also in the baseline."""
    before, now = _stored_feature(old, shared.key), _stored_feature(new, shared.key)
    if "float" in (before.kind, now.kind) and (before.kind, before.dtype) != (now.kind, now.dtype):
        raise DataprepError(
            f"The key {shared.key!r} is rounded to float32 in one dataset and not in the other, so "
            "equal keys can't be found. Choose a key of text or integers."
        )
    text = (
        f"{counted(shared.records, 'record')} ({share(shared.records, new.records)}) with a key "
        f"that the baseline has too, in {counted(shared.baseline_records, 'record')}"
    )
    return Measure("shared", shared.records / new.records, 0, text)


def _unchecked_notes(old: Totals, new: Totals, unchecked: set[str | None]) -> Iterator[str]:
    """Yield a note for each text feature with too many values to look for new ones."""
    for name, feature in old.features.items():
        is_open = feature.sizes.count and feature.frequencies and feature.frequencies.error
        if is_open and name in new.features and name not in unchecked:
            yield f"{name} has over {MANY_VALUES:,} values, so new ones weren't looked for."


def _chart_shares(name: str, old: Totals, new: Totals) -> Shares | None:
    """Return what the report draws for a feature, or None if a chart would show nothing useful."""
    if not (pair := _comparable_totals(name, old, new)) or not all(side.values for side in pair):
        return None
    a, b = pair
    feature = _stored_feature(new, name)
    if a.numbers.count and b.numbers.count:
        return _histogram_shares(a.numbers, b.numbers, value_type(feature.kind, feature.dtype))
    if not (a.frequencies and b.frequencies) or 2 * a.long_values > a.values:
        return (
            _histogram_shares(a.sizes, b.sizes, None) if a.sizes.count and b.sizes.count else None
        )
    both = Categories.of(a.frequencies, b.frequencies)
    shares = [both.baseline / a.values, both.data / b.values]
    # Each dataset's commonest in turn, so that both show when they have no value in common.
    ranked = zip(*(np.argsort(-one, kind="stable")[:_VALUES_DRAWN] for one in shares), strict=True)
    top = np.array(list(dict.fromkeys(itertools.chain(*ranked)))[:_VALUES_DRAWN], np.int64)
    if not len(top) or max(both.baseline.max(), both.data.max()) == 1:
        return None
    return Shares(shares[0][top].tolist(), shares[1][top].tolist(), values=both.plain_at(top))


def _histogram_shares(old: Numbers, new: Numbers, kind: pa.DataType | None) -> Shares:
    """Return the shares of both datasets in the bins of one common histogram."""
    whole = Numbers()
    whole.add(old)
    whole.add(new)
    baseline, data = ((whole.binned(part) / part.count).tolist() for part in (old, new))
    return Shares(baseline, data, histogram=distribution(whole, kind))
