"""What `custom_model(stats)` gets: each feature's vocabulary, mean, variance and quantiles."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from dataprep.passes import Runner
from dataprep.progress import OnProgress
from dataprep.statistics.api import scan
from dataprep.statistics.scan import MANY_VALUES, MAX_COUNTED_BYTES, FeatureTotals, ScanPlan
from dataprep.statistics.sketches import values_at
from readers.base import Reader
from readers.errors import CorruptDataError, DataprepError, check_version
from readers.options import check_integer

VERSION = 1


class NoSuchFeature(DataprepError, KeyError):
    __str__ = Exception.__str__  # KeyError's would put the message in quotes.


@dataclass(frozen=True, repr=False)
class FittedFeature:
    """One feature of the training data. Figures are over its values, or its lists' items.

    Nulls, NaN and infinite values are left out. Times count in ticks, and booleans as 0 and 1.
    """

    name: str
    # `values` and `counts`, commonest first, the counts' `error`, and how many were `too_long`.
    _frequencies: dict[str, Any] | None = None
    # `count`, `min`, `max`, `mean` and `variance`, and ascending `points` with their `weights`.
    _numbers: dict[str, Any] | None = None

    def __repr__(self) -> str:
        return f"<statistics of {self.name!r}>"

    @property
    def vocabulary(self) -> list[Any]:
        """The distinct texts or integers, commonest first. Equally common ones are sorted."""
        return self.most_common()

    def most_common(self, limit: int | None = None, min_count: int = 1) -> list[Any]:
        """The vocabulary, cut to `limit` values and to those that occur `min_count` times."""
        if limit is not None:
            check_integer("limit", limit, least=1)
        check_integer("min_count", min_count)
        if (known := self._frequencies) is None:
            raise DataprepError(
                f"Feature {self.name!r} has no vocabulary, because it has no text or integers. "
                "To put floats in buckets, use quantiles(n)."
            )
        kept = sum(count >= min_count for count in known["counts"][:limit])
        # Values that the scan lost sight of occur at most `error` times.
        rarest = known["counts"][kept - 1] if kept == limit else max(min_count, 1)
        if rarest <= known["error"]:
            _warn(self.name, f"has over {MANY_VALUES:,} values, so its vocabulary lacks rare ones")
        if known["too_long"]:
            _warn(self.name, f"has values over {MAX_COUNTED_BYTES} bytes, which are left out")
        return [_from_text(value) for value in known["values"][:kept]]

    @property
    def count(self) -> int:
        return self._figure("count")

    @property
    def min(self) -> float:
        return self._figure("min")

    @property
    def max(self) -> float:
        return self._figure("max")

    @property
    def mean(self) -> float:
        return self._figure("mean")

    @property
    def variance(self) -> float:
        """The population variance, as `Normalization.adapt` computes it."""
        return self._figure("variance")

    def quantiles(self, n: int) -> list[float]:
        """The `n - 1` boundaries of `n` equally full buckets, less any that would be repeated."""
        check_integer("The number of buckets", n, least=1)
        points, weights = (np.array(self._figure(name), float) for name in ("points", "weights"))
        return np.unique(values_at(points, weights, np.arange(1, n) / n)).tolist()

    def _figure(self, name: str) -> Any:
        if self._numbers is None:
            raise DataprepError(
                f"Feature {self.name!r} has no numbers in the training data, so it has no mean, "
                "variance or quantiles. For text, use its vocabulary."
            )
        return self._numbers[name]


class FittedStats(Mapping[str, FittedFeature]):
    """The features of the training data's `records` records, by name."""

    def __init__(self, records: int, features: dict[str, FittedFeature]) -> None:
        self.records, self._features = records, features

    def __getitem__(self, name: str) -> FittedFeature:
        if name not in self._features:
            known = ", ".join(itertools.islice(self._features, 50)) or "none"
            raise NoSuchFeature(f"The training data has no feature {name!r}. It has: {known}.")
        return self._features[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._features)

    def __len__(self) -> int:
        return len(self._features)

    def to_json(self) -> dict[str, Any]:
        features = {
            name: {"frequencies": feature._frequencies, "numbers": feature._numbers}
            for name, feature in self.items()
        }
        return {"version": VERSION, "records": self.records, "features": features}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any], where: str = "The statistics") -> FittedStats:
        try:
            check_version(where, stored["version"], VERSION)
            features = {
                name: FittedFeature(name, feature["frequencies"], feature["numbers"])
                for name, feature in stored["features"].items()
            }
            return cls(stored["records"], features)
        except (LookupError, TypeError, AttributeError):
            raise CorruptDataError(
                f"{where} is damaged. Restore it from a copy, or train again."
            ) from None


def fit_stats(
    reader: Reader,
    *,
    engine: str = "local",
    workers: int | None = None,
    master: str | None = None,
    progress: OnProgress | None = None,
) -> FittedStats:
    """Scan all of the reader's records. Neither the engine nor the workers change the result."""
    with Runner(engine, workers, master) as runner:
        totals = scan(ScanPlan(reader, capacity=MANY_VALUES), runner, progress)
    features = {
        name: FittedFeature(name, _frequencies(feature), _numbers(feature))
        for name, feature in totals.features.items()
    }
    return FittedStats(totals.records, features)


def _frequencies(feature: FeatureTotals) -> dict[str, Any] | None:
    found = feature.frequencies
    if found is None or pa.types.is_floating(kind := found.values.type):
        return None
    values = found.values
    if pa.types.is_temporal(kind):
        values = values.view(f"int{kind.bit_width}")
    elif pa.types.is_boolean(kind):
        values = values.cast(pa.int8())
    elif pa.types.is_decimal(kind):
        values = values.cast(pa.string())
    pairs = sorted(zip((-found.counts).tolist(), map(_to_text, values.to_pylist()), strict=True))
    return {
        "values": [value for _, value in pairs],
        "counts": [-count for count, _ in pairs],
        "error": found.error,
        "too_long": feature.long_values,
    }


def _numbers(feature: FeatureTotals) -> dict[str, Any] | None:
    numbers = feature.numbers
    if not numbers.count:
        return None
    points, weights = numbers.quantiles.points()
    return {
        "count": numbers.count,
        "min": float(numbers.low),
        "max": float(numbers.high),
        "mean": numbers.bounded_mean,
        "variance": numbers.variance,
        "points": points.tolist(),
        "weights": weights.tolist(),
    }


def _to_text(value: Any) -> Any:
    """Bytes as text that JSON can hold. Those that aren't UTF-8 become lone surrogates."""
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else value


def _from_text(value: Any) -> Any:
    try:
        return value.encode().decode() if isinstance(value, str) else value
    except UnicodeEncodeError:
        return value.encode(errors="surrogateescape")


def _warn(name: str, problem: str) -> None:
    logging.getLogger("dataprep").warning(
        "Feature %r %s. To keep all its values apart, hash them instead.", name, problem
    )
