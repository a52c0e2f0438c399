"""The phrases that the terminal's text and the HTML page share, so that both read alike."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from dataprep.display import printable
from readers.wording import byte_size, counted, figure

if TYPE_CHECKING:
    from dataprep.statistics.comparison import Check, Comparison
    from dataprep.statistics.plain import PlainValue
    from dataprep.statistics.results import Distribution, FeatureStats, ShardStats


def one_line(text: str, width: int = 200) -> str:
    """Escape the control characters and line breaks in a user's text, and cut it to `width`."""
    text = printable(text[: width + 1]).replace("\n", r"\n").replace("\t", r"\t")
    return text if len(text) <= width else text[: width - 1] + "…"


def value_text(value: object, width: int) -> str:
    """Format a value on one line, in quotes if it is empty or begins or ends with a space."""
    text = str(value)
    return one_line(text if text and text == text.strip() else f'"{text}"', width)


def span(values: Distribution, format_value: Callable[[Any], str] = figure) -> str:
    """Format a distribution's range as "3 to 7", or as "3" if all its values are equal."""
    if values.min == values.max:
        return format_value(values.min)
    return f"{format_value(values.min)} to {format_value(values.max)}"


def span_and_mean(values: Distribution, format_value: Callable[[Any], str] = figure) -> str:
    """Format a distribution's range, followed by the mean unless all its values are equal."""
    return span(values, format_value) + (
        "" if values.min == values.max else f", mean {format_value(values.mean)}"
    )


def _format_for(values: Distribution) -> Callable[[Any], str]:
    """Return a format with enough digits to tell close floats apart, such as GPS positions."""
    low, high = values.min, values.max
    if isinstance(low, float) and isinstance(high, float) and 0 < high - low < abs(high) / 100:
        digits = min(17, 2 + math.ceil(math.log10(abs(high) / (high - low))))
        if abs(high) < 10**digits:
            return lambda value: f"{value:,.{digits}g}"
    return figure


def facts(feature: FeatureStats) -> dict[str, str]:
    """Return a feature's lengths, range, mean, sizes and counts as text, each under its label."""
    found = {}
    if feature.lengths:
        found["length"] = span_and_mean(feature.lengths)
    if feature.values:
        format_value = _format_for(feature.values)
        found["range"] = span(feature.values, format_value)
        found["mean"] = format_value(feature.values.mean)
        if not isinstance(feature.values.mean, str):
            found["std"] = figure(feature.values.std)
        if feature.values.min != feature.values.max:
            about = "about " if feature.values.quantile_error else ""
            found["quartiles"] = about + " / ".join(
                format_value(feature.values.quantiles[share]) for share in ("25%", "50%", "75%")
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


def repeated_values(feature: FeatureStats) -> list[tuple[PlainValue, int]]:
    """Return a feature's most common values, or [] if it has many and each occurs only once."""
    return feature.top if feature.top and (feature.top[0][1] > 1 or len(feature.top) < 6) else []


def check_text(check: Check) -> str:
    """Format what a check found, followed by its value and its threshold."""
    sign = ">" if check.failed else "<="
    measured = f"{check.check} {check.value:.3g} {sign} {check.threshold:.3g}"
    return f"{one_line(check.text, 500)} ({measured})"


def is_notable(check: Check) -> bool:
    """Return True if a check that passed still found a difference that the user should see."""
    if check.check == "new_values":  # Of a feature that identifies records, all values are new.
        return check.threshold < 1
    return check.check in ("schema", "missing", "range", "shared")


def verdict(comparison: Comparison) -> str:
    """Return one sentence that says whether the comparison passed, or which features failed."""
    if comparison.ok:
        return f"Passed: {counted(len({c.feature for c in comparison.checks}), 'feature')} checked."
    names = ", ".join(one_line(name) for name in comparison.failed)
    return f"Failed for {counted(len(comparison.failed), 'feature')}: {names}."


def short_names(shards: Sequence[ShardStats]) -> list[str]:
    """Return the shards' paths without the leading folders that all of them share."""
    paths = [shard.path.split("/") for shard in shards]
    shared = len(os.path.commonprefix([path[:-1] for path in paths]))  # noqa: RUF071 (of lists)
    return ["/".join(path[shared:]) for path in paths]
