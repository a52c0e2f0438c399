"""Figures and users' text, worded alike for the terminal and the page."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from jobs.display import printable
from readers.wording import byte_size, counted, figure

if TYPE_CHECKING:
    from dataprep.statistics.comparison import Check, Comparison
    from dataprep.statistics.results import Distribution, FeatureStats, ShardStats


def one_line(text: str, width: int = 200) -> str:
    text = printable(text[: width + 1]).replace("\n", r"\n").replace("\t", r"\t")
    return text if len(text) <= width else text[: width - 1] + "…"


def value_text(value: Any, width: int) -> str:
    """Text is quoted where its ends wouldn't show."""
    text = str(value)
    return one_line(text if text and text == text.strip() else f'"{text}"', width)


def span(values: Distribution, word: Any = figure) -> str:
    if values.min == values.max:
        return word(values.min)
    return f"{word(values.min)} to {word(values.max)}"


def span_and_mean(values: Distribution, word: Any = figure) -> str:
    return span(values, word) + ("" if values.min == values.max else f", mean {word(values.mean)}")


def facts(feature: FeatureStats) -> dict[str, str]:
    """What is worth saying about a feature, apart from its type, presence and top values."""
    found = {}
    if feature.lengths:
        found["length"] = span_and_mean(feature.lengths)
    if feature.values:
        found["range"] = span(feature.values)
        found["mean"] = figure(feature.values.mean)
        if not isinstance(feature.values.mean, str):
            found["std"] = figure(feature.values.std)
        if feature.values.min != feature.values.max:
            about = "about " if feature.values.quantile_error else ""
            found["quartiles"] = about + " / ".join(
                figure(feature.values.quantiles[percent]) for percent in ("25%", "50%", "75%")
            )
    if feature.sizes:
        found["size"] = span_and_mean(feature.sizes, byte_size)
    counts = {
        "distinct": feature.distinct,
        "null items": feature.null_items,
        "NaN": feature.nan,
        "infinite": feature.infinite,
    }
    return found | {name: f"{count:,}" for name, count in counts.items() if count}


def repeated_values(feature: FeatureStats) -> list[tuple[Any, int]]:
    """The top values, unless they are merely the first of many that occur once."""
    return feature.top if feature.top and (feature.top[0][1] > 1 or len(feature.top) < 6) else []


def check_text(check: Check) -> str:
    sign = ">" if check.failed else "<="
    measured = f"{check.check} {check.value:.3g} {sign} {check.threshold:.3g}"
    return f"{one_line(check.text, 500)} ({measured})"


def is_news(check: Check) -> bool:
    """Whether a check that passed still saw something that the baseline doesn't have."""
    if check.check == "new_values":  # Of a feature that identifies records, all values are new.
        return check.threshold < 1
    return check.check in ("schema", "missing", "range", "shared")


def verdict(comparison: Comparison) -> str:
    if comparison.ok:
        return f"Passed: {counted(len({c.feature for c in comparison.checks}), 'feature')} checked."
    names = ", ".join(one_line(name) for name in comparison.failed)
    return f"Failed for {counted(len(comparison.failed), 'feature')}: {names}."


def short_names(shards: Sequence[ShardStats]) -> list[str]:
    """Paths without the folders that all share, which tell of the machine and not of the data."""
    paths = [shard.path.split("/") for shard in shards]
    shared = len(os.path.commonprefix([path[:-1] for path in paths]))  # noqa: RUF071 (of lists)
    return ["/".join(path[shared:]) for path in paths]
