"""The statistics that `custom_model(stats)` gets: vocabularies, means, variances and quantiles.

They are saved with the model as `stats.json`, whose format has the version `VERSION`.
"""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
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
from readers.wording import first_few

VERSION = 2


class NoSuchFeature(DataprepError, KeyError):
    """The training data has no feature of the name that the model asked for."""

    __str__ = Exception.__str__  # KeyError's would put the message in quotes.


@dataclass(frozen=True, repr=False)
class FittedFeature:
    r"""The statistics of one feature of the training data.

    For a feature of lists, the figures are those of the items. Nulls, NaN and infinite values are
    left out. Times count as their ticks, and booleans as 0 and 1. Asking for a figure that the
    feature can't have, such as the mean of text, raises `DataprepError`.

    Example:
        >>> import pathlib, readers
        >>> _ = pathlib.Path("pets.csv").write_text("kind,kg\ncat,3\ndog,22\ncat,5\n")
        >>> kg = fit_stats(readers.open_reader("pets.csv"))["kg"]
        >>> kg.count, kg.min, kg.max, round(kg.mean, 6)
        (3, 3.0, 22.0, 10.0)
    """

    name: str
    # `values` and `counts`, commonest first, the counts' `error`, and how many were `too_long`.
    _frequencies: dict[str, Any] | None = None
    # `count`, `min`, `max`, `mean` and `variance`, and ascending `points` with their `weights`.
    _numbers: dict[str, Any] | None = None
    # The vocabularies of earlier runs, by the arguments of `most_common`. Those that the model asks
    # for are copied here from `_earlier`, which isn't saved.
    _kept: dict[str, list[Any]] = field(default_factory=dict)
    _earlier: FittedFeature | None = None

    def __repr__(self) -> str:
        return f"<statistics of {self.name!r}>"

    @property
    def vocabulary(self) -> list[str | bytes | int]:
        """The distinct texts or integers, most common first. Equally common ones are sorted."""
        return self.most_common()

    def most_common(self, limit: int | None = None, min_count: int = 1) -> list[str | bytes | int]:
        r"""Return the most common texts or integers, as a vocabulary for a lookup layer.

        In a run that starts from an earlier one, the vocabulary begins with the earlier run's. The
        arguments then choose among the values of the new data, and those that are new follow.

        Args:
            limit: The greatest number of values to return. By default there is no limit.
            min_count: The number of times that a value must occur to be returned.

        Returns:
            The values, most common first. Equally common ones are sorted.

        Raises:
            DataprepError: The feature has no text or integers, or an argument is out of range.

        Example:
            >>> import pathlib, readers
            >>> _ = pathlib.Path("pets.csv").write_text("kind,kg\ncat,3\ndog,22\ncat,5\n")
            >>> fit_stats(readers.open_reader("pets.csv"))["kind"].most_common(min_count=2)
            ['cat']
        """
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
            _warn_incomplete_vocabulary(
                self.name, f"has over {MANY_VALUES:,} values, so its vocabulary lacks rare ones"
            )
        if known["too_long"]:
            _warn_incomplete_vocabulary(
                self.name, f"has values over {MAX_COUNTED_BYTES} bytes, which are left out"
            )
        arguments = f"{limit},{min_count}"
        if self._earlier is not None and arguments not in self._kept:
            earlier = self._earlier.most_common(limit, min_count)
            self._kept[arguments] = list(map(_bytes_to_json, earlier))
        values = dict.fromkeys([*self._kept.get(arguments, ()), *known["values"][:kept]])
        return list(map(_bytes_from_json, values))

    @property
    def count(self) -> int:
        """The number of finite values."""
        return self._number_field("count")

    @property
    def min(self) -> float:
        """The smallest finite value."""
        return self._number_field("min")

    @property
    def max(self) -> float:
        """The largest finite value."""
        return self._number_field("max")

    @property
    def mean(self) -> float:
        """The mean of the finite values."""
        return self._number_field("mean")

    @property
    def variance(self) -> float:
        """The population variance, as Keras's `Normalization.adapt` computes it."""
        return self._number_field("variance")

    def quantiles(self, n: int) -> list[float]:
        r"""Return the boundaries that divide the values into `n` equally full buckets.

        Args:
            n: The number of buckets.

        Returns:
            The `n - 1` boundaries in ascending order, or fewer if some would be equal.

        Raises:
            DataprepError: The feature has no numbers, or `n` is not a positive integer.

        Example:
            >>> import pathlib, readers
            >>> _ = pathlib.Path("pets.csv").write_text("kg\n3\n4\n5\n22\n")
            >>> fit_stats(readers.open_reader("pets.csv"))["kg"].quantiles(4)
            [3.0, 4.0, 5.0]
        """
        check_integer("The number of buckets", n, least=1)
        points, weights = (
            np.array(self._number_field(name), float) for name in ("points", "weights")
        )
        return np.unique(values_at(points, weights, np.arange(1, n) / n)).tolist()

    def _number_field(self, name: str) -> Any:
        if self._numbers is None:
            raise DataprepError(
                f"Feature {self.name!r} has no numbers in the training data, so it has no mean, "
                "variance or quantiles. For text, use its vocabulary."
            )
        return self._numbers[name]


class FittedStats(Mapping[str, FittedFeature]):
    r"""A mapping from the name of each feature of the training data to its `FittedFeature`.

    The trainer passes one to a `custom_model` that has a parameter named `stats`. Looking up an
    unknown name raises an error that is both a `KeyError` and a `DataprepError`.

    Args:
        records: The number of records that were scanned, which is kept as an attribute.
        features: The statistics of each feature, by name.
        earlier: The statistics that the model had before `after` added new values, if it did.

    Example:
        >>> import pathlib, readers
        >>> _ = pathlib.Path("pets.csv").write_text("kind,kg\ncat,3\ndog,22\ncat,5\n")
        >>> stats = fit_stats(readers.open_reader("pets.csv"))
        >>> stats.records, list(stats), stats["kind"].vocabulary
        (3, ['kind', 'kg'], ['cat', 'dog'])
    """

    def __init__(
        self, records: int, features: dict[str, FittedFeature], earlier: FittedStats | None = None
    ) -> None:
        self.records, self._features, self.earlier = records, features, earlier

    def __getitem__(self, name: str) -> FittedFeature:
        if name not in self._features:
            known = first_few(list(self._features), most=50) or "none"
            raise NoSuchFeature(f"The training data has no feature {name!r}. It has: {known}.")
        return self._features[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._features)

    def __len__(self) -> int:
        return len(self._features)

    def integer_features(self) -> list[str]:
        """Return the names of the features that have a vocabulary of integers."""
        counted = {name: one._frequencies for name, one in self.items() if one._frequencies}
        return [name for name, one in counted.items() if str not in map(type, one["values"][:1])]

    def without(self, names: Collection[str]) -> FittedStats:
        """Return the statistics of the features other than `names`."""
        return FittedStats(self.records, {n: one for n, one in self.items() if n not in names})

    def after(self, earlier: FittedStats) -> FittedStats:
        """Return the statistics for a model that was trained with `earlier`, and now on this data.

        Vocabularies take in the new values at their ends. All other figures stay as they were.
        """
        features = {**self, **earlier}
        for name in self.keys() & earlier.keys():
            then, now = earlier[name], self[name]
            features[name] = replace(then, _numbers=then._numbers or now._numbers)
            if now._frequencies is not None:
                inherited = then if then._frequencies is not None else None
                features[name] = FittedFeature(
                    name, now._frequencies, features[name]._numbers, {}, inherited
                )
        return FittedStats(
            self.records, features, FittedStats(earlier.records, {**self, **earlier})
        )

    def to_json(self) -> dict[str, Any]:
        """Return the content of `stats.json`."""
        features = {
            name: {
                "frequencies": feature._frequencies,
                "numbers": feature._numbers,
                "kept": feature._kept,
            }
            for name, feature in self.items()
        }
        return {"version": VERSION, "records": self.records, "features": features}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any], where: str = "The statistics") -> FittedStats:
        """Read the content of `stats.json`. `where` names the file if it is damaged or too new."""
        try:
            check_version(where, stored["version"], VERSION)
            features = {
                name: FittedFeature(
                    name, feature["frequencies"], feature["numbers"], feature.get("kept", {})
                )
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
    """Scan all of a reader's records for the statistics that a model's preprocessing needs.

    The keywords are those of `dataprep.stats`, and none of them changes the result.
    """
    with Runner(engine, workers, master) as runner:
        totals = scan(ScanPlan(reader, capacity=MANY_VALUES), runner, progress)
    features = {
        name: FittedFeature(name, _stored_frequencies(feature), _stored_numbers(feature))
        for name, feature in totals.features.items()
    }
    return FittedStats(totals.records, features)


def _stored_frequencies(feature: FeatureTotals) -> dict[str, Any] | None:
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
    pairs = sorted(
        zip((-found.counts).tolist(), map(_bytes_to_json, values.to_pylist()), strict=True)
    )
    return {
        "values": [value for _, value in pairs],
        "counts": [-count for count, _ in pairs],
        "error": found.error,
        "too_long": feature.long_values,
    }


def _stored_numbers(feature: FeatureTotals) -> dict[str, Any] | None:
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


def _bytes_to_json(value: Any) -> Any:
    """Turn bytes into text that JSON can hold, with a surrogate for each byte that isn't UTF-8."""
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else value


def _bytes_from_json(value: Any) -> Any:
    """Turn text with surrogates back into its bytes. Return any other value unchanged."""
    try:
        return value.encode().decode() if isinstance(value, str) else value
    except UnicodeEncodeError:
        return value.encode(errors="surrogateescape")


def _warn_incomplete_vocabulary(name: str, problem: str) -> None:
    logging.getLogger("dataprep").warning(
        "Feature %r %s. To keep all its values apart, hash them instead.", name, problem
    )
