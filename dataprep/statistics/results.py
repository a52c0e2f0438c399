"""The classes that `dataprep.stats` returns, and the functions that build them from a scan."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from dataprep.statistics.plain import PlainValue, plain_values, time_text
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
    """A summary of finite numbers or times.

    For times, `std` and `edges` are in the ticks of the type, and `min`, `max`, `mean` and the
    quantiles are text.

    Attributes:
        count: The number of values.
        min: The smallest value.
        max: The largest value.
        mean: The arithmetic mean.
        std: The population standard deviation.
        edges: The boundaries of the histogram's bins.
        bins: The histogram. `bins[i]` counts the values from `edges[i]` to below `edges[i + 1]`.
        quantiles: The values at "1%", "5%", "25%", "50%", "75%", "95%" and "99%". The one at "25%"
            is the smallest value that at least a quarter of the values don't exceed.
        quantile_error: The most by which a quantile's rank may be off, as a share of the values. It
            is 0 when the quantiles are exact.
    """

    count: int
    min: Any
    max: Any
    mean: Any
    std: float
    edges: list[float]
    bins: list[int]
    quantiles: dict[str, float | str] = field(default_factory=dict)
    quantile_error: float = 0.0


@dataclass(frozen=True)
class FeatureStats:
    """The statistics of one feature. A field is None if it doesn't apply to the feature's type.

    Attributes:
        type: The type and the shape, such as "int64" or "uint8[28, 28]".
        present: The number of records that have the feature.
        lengths: For lists and arrays, the number of values in each record.
        values: For numbers, decimals and times, the finite values.
        sizes: For text and bytes, the size of each value in bytes.
        null_items: The number of nulls inside lists.
        nan: The number of values that are NaN.
        infinite: The number of infinite values.
        distinct: The number of different values. None if they are too many or too long to count.
        top: Up to ten of the most common values, each with its count.
        top_error: The most by which a count in `top` may be too low. It is 0 when they are exact.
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
    top: list[tuple[PlainValue, int]]
    top_error: int


@dataclass(frozen=True)
class ClassStats:
    """How often one class occurs.

    Attributes:
        value: The label as it is stored, such as a class number.
        name: The class's name, or `value` as text if the dataset has no names.
        count: The number of labels with this value.
        splits: That number for each split, by the split's name.
    """

    value: PlainValue
    name: str
    count: int
    splits: dict[str, int]


@dataclass(frozen=True)
class ShardStats:
    """The size of one shard.

    Attributes:
        path: The shard's path, or the name that the reader gives it.
        records: The number of records.
        size: The size in bytes. None for a source that is not made of shard files.
        split: The name of the shard's split, or None.
    """

    path: str
    records: int
    size: int | None
    split: str | None


@dataclass(frozen=True)
class Stats:
    r"""The result of `dataprep.stats`.

    Attributes:
        records: The number of records.
        features: The statistics of each feature, by name.
        label: The name of the feature whose classes were counted, or None if none were.
        classes: The count of each class, in the order of the labels' values.
        record_sizes: The sizes of the serialized records in bytes. None for a table.
        shards: The size of each shard.
        splits: The number of records in each split, by name.
        rejected: The number of inputs that the conversion rejected.
        rejected_inputs: The "name" and the "error" of the first 200 of those inputs.
        notes: Sentences that say what the statistics leave out.
        thumbnails: Small pictures of the images in a few records, if they were asked for.
        origins: What each conversion that wrote the data was made from.

    Example:
        >>> import pathlib, dataprep
        >>> _ = pathlib.Path("pets.csv").write_text("label,kg\ncat,4\ndog,21\ncat,5\n")
        >>> found = dataprep.stats("pets.csv")
        >>> [(one.name, one.count) for one in found.classes]
        [('cat', 2), ('dog', 1)]
        >>> found.features["kg"].values.quantiles["50%"]
        5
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
    """Summarize `numbers`, or return None if there are none. A temporal `kind` makes them times."""
    if not numbers.count:
        return None
    quantiles = values_at(*numbers.quantiles.points(), [percent / 100 for percent in _PERCENTS])
    values = [numbers.low, numbers.high, numbers.bounded_mean, *quantiles.tolist()]
    if kind is not None and pa.types.is_temporal(kind):
        values = [time_text(round(ticks), kind) for ticks in values]
    low, high, mean, *at_percents = values
    return Distribution(
        count=numbers.count,
        min=low,
        max=high,
        mean=mean,
        std=math.sqrt(numbers.variance),
        edges=numbers.edges().tolist(),
        bins=numbers.bins.tolist(),
        quantiles={f"{p}%": value for p, value in zip(_PERCENTS, at_percents, strict=True)},
        quantile_error=numbers.quantiles.error / numbers.count,
    )


def feature_stats(feature: Feature, totals: FeatureTotals) -> FeatureStats:
    """Build a feature's statistics from its entry in the schema and its totals."""
    top: list[tuple[PlainValue, int]] = []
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


def class_name(value: object, names: list[str]) -> str:
    """Return the name of a class number, or the value as text if `names` has none for it."""
    return names[value] if type(value) is int and 0 <= value < len(names) else str(value)


def class_stats(totals: Totals, names: list[str]) -> list[ClassStats]:
    """Count each class, in the order of the values, including named classes with no record.

    Returns [] if there is no label, or if it has too many values to count exactly.
    """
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
    """Return sentences that tell the user what the statistics leave out."""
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
