"""What `dataprep.stats` returns, made from the scan's totals."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from dataprep.statistics.plain import plain_values, time_text
from dataprep.statistics.scan import MANY_VALUES, MAX_COUNTED_BYTES, FeatureTotals, Totals
from dataprep.statistics.sketches import Numbers, values_at
from dataprep.statistics.thumbnails import Thumbnail
from readers.examples.values import value_type
from readers.schema import Feature
from readers.wording import counted

_TOP_VALUES = 10
_PERCENTS = (1, 5, 25, 50, 75, 95, 99)


@dataclass(frozen=True)
class Distribution:
    """A summary of the finite values.

    Bin `i` counts those from `edges[i]` up to, not including, `edges[i + 1]`.
    `quantiles["25%"]` is the least value that a quarter of all are at or below. That share may be
    off by up to `quantile_error`, which is 0 when the quantiles are exact.

    For times, `std` and `edges` are in the type's ticks, and the other values are text.
    """

    count: int
    min: Any
    max: Any
    mean: Any
    std: float
    edges: list[float]
    bins: list[int]
    quantiles: dict[str, Any] = field(default_factory=dict)
    quantile_error: float = 0.0


@dataclass(frozen=True)
class FeatureStats:
    """One feature. A field is None where it doesn't apply.

    present: the records that have the feature.
    lengths: values per record, unless that is always one. sizes: bytes per text or binary value.
    distinct: the number of different values; None when there were too many, or too long, to count.
    top: the commonest values and their counts, each of which may be short by up to `top_error`.
    """

    type: str
    present: int
    lengths: Distribution | None
    values: Distribution | None
    sizes: Distribution | None
    null_items: int
    nan: int
    infinite: int
    distinct: int | None
    top: list[tuple[Any, int]]
    top_error: int


@dataclass(frozen=True)
class ClassStats:
    value: Any
    name: str
    count: int
    splits: dict[str, int]


@dataclass(frozen=True)
class ShardStats:
    """`size` is None for a source that isn't made of shard files."""

    path: str
    records: int
    size: int | None
    split: str | None


@dataclass(frozen=True)
class Stats:
    """A dataset's description. `notes` says what it leaves out or only estimates.

    rejected: the number of rejected inputs, of which `rejected_inputs` has the first few hundred.
    origins: what each conversion that wrote the data was made from.
    """

    records: int
    features: dict[str, FeatureStats]
    label: str | None
    classes: list[ClassStats]
    record_sizes: Distribution | None
    shards: list[ShardStats]
    splits: dict[str, int]
    rejected: int
    rejected_inputs: list[dict[str, str]]
    notes: list[str]
    thumbnails: list[Thumbnail] = field(default_factory=list, repr=False)
    origins: list[dict[str, Any]] = field(default_factory=list, repr=False)


def distribution(numbers: Numbers, kind: pa.DataType | None = None) -> Distribution | None:
    if not numbers.count:
        return None
    quantiles = values_at(*numbers.quantiles.points(), [percent / 100 for percent in _PERCENTS])
    values = [numbers.low, numbers.high, numbers.bounded_mean, *quantiles.tolist()]
    if kind is not None and pa.types.is_temporal(kind):
        values = [time_text(round(ticks), kind) for ticks in values]
    low, high, mean, *at_percents = values
    return Distribution(
        *(numbers.count, low, high, mean, math.sqrt(numbers.variance)),
        edges=numbers.edges().tolist(),
        bins=numbers.bins.tolist(),
        quantiles={f"{p}%": value for p, value in zip(_PERCENTS, at_percents, strict=True)},
        quantile_error=numbers.quantiles.error / numbers.count,
    )


def feature_stats(feature: Feature, totals: FeatureTotals) -> FeatureStats:
    top: list[tuple[Any, int]] = []
    distinct, error = None, 0
    if frequencies := totals.frequencies:
        values, counts = frequencies.commonest(_TOP_VALUES)
        error = frequencies.error
        # A count within the error says nothing: any value may be as common.
        top = [pair for pair in zip(plain_values(values), counts, strict=True) if pair[1] > error]
        distinct = None if error or totals.long_values else len(frequencies.counts)
    return FeatureStats(
        type=feature.type_text,
        present=totals.lengths.count,
        lengths=distribution(totals.lengths) if feature.shape else None,
        values=distribution(totals.numbers, value_type(feature.kind, feature.dtype)),
        sizes=distribution(totals.sizes),
        null_items=totals.null_items,
        nan=totals.numbers.nan,
        infinite=totals.numbers.infinite,
        distinct=distinct,
        top=top,
        top_error=error,
    )


def class_name(value: Any, names: list[str]) -> str:
    return names[value] if type(value) is int and 0 <= value < len(names) else str(value)


def class_stats(totals: Totals, names: list[str]) -> list[ClassStats]:
    """In the order of their values. A named class that no record has is listed too."""
    if not totals.labels or any(one.error for one in totals.labels.values()):
        return []
    by_split = {
        split: Counter(dict(zip(plain_values(c.values), c.counts.tolist(), strict=True)))
        for split, c in totals.labels.items()
    }
    values = {value for counts in by_split.values() for value in counts}
    if all(type(value) is int for value in values):
        values.update(range(len(names)))
    return [
        ClassStats(
            value,
            class_name(value, names),
            sum(counts[value] for counts in by_split.values()),
            {split: counts[value] for split, counts in by_split.items() if split is not None},
        )
        for value in sorted(values)
    ]


def notes_on(totals: Totals) -> list[str]:
    notes = []
    if totals.opaque == totals.records > 0:
        notes.append("These records are not all tf.train.Examples, so only their sizes are given.")
    elif totals.opaque:
        notes.append(
            f"The features leave out {counted(totals.opaque, 'record')}, read together with "
            "some that are not tf.train.Examples."
        )
    if any(one.error for one in totals.labels.values()):
        notes.append(f"The label has over {MANY_VALUES:,} values, too many for classes.")
    if any(f.long_values and f.long_values < f.sizes.count for f in totals.features.values()):
        notes.append(f"Top values leave out those longer than {MAX_COUNTED_BYTES} bytes.")
    return notes
