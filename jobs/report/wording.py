"""Figures and users' text, worded alike for the terminal and the page."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from jobs.display import printable
from readers.wording import byte_size

if TYPE_CHECKING:
    from dataprep.statistics.results import Distribution, FeatureStats, ShardStats


def one_line(text: str, width: int = 200) -> str:
    text = printable(text[: width + 1]).replace("\n", r"\n").replace("\t", r"\t")
    return text if len(text) <= width else text[: width - 1] + "…"


def figure(value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, int | float):
        return str(value)
    if isinstance(value, int) or 1000 <= abs(value) < 1e15:
        return f"{round(value):,}"
    return f"{value:.4g}"


def value_text(value: Any, width: int) -> str:
    """Text is quoted where its ends wouldn't show."""
    text = str(value)
    return one_line(text if text and text == text.strip() else f'"{text}"', width)


def share(count: int, total: int) -> str:
    """Only all is 100%, and only none is 0%."""
    if count in (0, total):
        return "100%" if count else "0%"
    percent = 100 * count / total
    return "<0.1%" if percent < 0.1 else ">99.9%" if percent > 99.9 else f"{percent:.1f}%"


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


def short_names(shards: Sequence[ShardStats]) -> list[str]:
    """Paths without the folders that all share, which tell of the machine and not of the data."""
    paths = [shard.path.split("/") for shard in shards]
    shared = len(os.path.commonprefix([path[:-1] for path in paths]))  # noqa: RUF071 (of lists)
    return ["/".join(path[shared:]) for path in paths]
