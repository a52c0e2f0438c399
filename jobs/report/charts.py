"""Draws charts with styled HTML elements, so that the page needs no script."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from jobs.report.markup import Markup, tag
from jobs.report.phrases import value_text
from readers.wording import figure, share

if TYPE_CHECKING:
    from dataprep.statistics.comparison import Shares
    from dataprep.statistics.results import Distribution

COLOURS = 5


class Bar(NamedTuple):
    """One bar of a chart.

    Attributes:
        name: The bar's label.
        parts: The lengths of the bar's coloured parts. They are stacked, or drawn side by side in a
            paired chart.
        text: The figure that is shown for the bar.
        hint: The tooltip of a horizontal bar.
    """

    name: str
    parts: Sequence[float]
    text: str
    hint: str = ""


def bars(rows: Sequence[Bar], *, paired: bool = False) -> Markup:
    """Draw horizontal bars, each with its name on the left and its figure on the right."""
    longest = _longest_bar(rows, paired)
    return tag(
        "div.bars" + ".paired" * paired,
        (
            (
                tag("bdi.name", row.name, title=row.name),
                tag("span.track", _draw_parts(row.parts, longest, "width"), title=row.hint),
                tag("span.count", row.text),
            )
            for row in rows
        ),
    )


def columns(
    rows: Sequence[Bar], left: str, middle: str, right: str, *, paired: bool = False
) -> Markup:
    """Draw upright bars over an axis with three captions. A bar's name and figure are a tooltip."""
    tallest = _longest_bar(rows, paired)
    drawn = (
        tag("span", _draw_parts(row.parts, tallest, "height"), title=f"{row.name}: {row.text}")
        for row in rows
    )
    return tag(
        "div.chart" + ".paired" * paired,
        tag("div.columns", drawn, role="img", aria_label=f"{middle} from {left} to {right}"),
        tag("div.axis", (tag("bdi", text) for text in (left, middle, right))),
    )


def histogram(
    values: Distribution, caption: str, format_value: Callable[[Any], str] = figure
) -> Markup:
    """Draw a distribution's histogram. `format_value` formats the numbers on the axis."""
    rows = [
        Bar(name, [count], f"{count:,} ({share(count, values.count)})")
        for name, count in zip(_bin_names(values, format_value), values.bins, strict=True)
    ]
    return columns(rows, format_value(values.min), caption, format_value(values.max))


def _bin_names(values: Distribution, format_value: Callable[[Any], str]) -> Iterator[str]:
    for start, end in itertools.pairwise(values.edges):
        if isinstance(values.min, str):
            yield "values"
        elif isinstance(values.min, int) and end - start == 1:
            yield format_value(int(start))
        else:
            yield f"{format_value(start)} to under {format_value(end)}"


def side_by_side(
    shares: Shares, caption: str, format_value: Callable[[Any], str] = figure
) -> Markup:
    """Draw the baseline's share and the data's as a pair of bars for each bin or category."""
    whole = shares.histogram
    names = (
        _bin_names(whole, format_value)
        if whole
        else (value_text(v, 130) for v in shares.values or ())
    )
    rows = [
        Bar(name, pair, " → ".join(f"{part:.1%}" for part in pair))
        for name, *pair in zip(names, shares.baseline, shares.data, strict=True)
    ]
    if whole:
        return columns(rows, format_value(whole.min), caption, format_value(whole.max), paired=True)
    return bars(rows, paired=True)


def legend(names: Sequence[str]) -> Markup:
    """Draw a legend that gives `names` the colours of a bar's parts, in order."""
    keys = (tag("span", tag(f"i.c{n % COLOURS}"), tag("bdi", name)) for n, name in enumerate(names))
    return tag("div.legend", keys)


def _longest_bar(rows: Sequence[Bar], paired: bool) -> float:
    """Return the length of the longest bar, or 1 if all are empty."""
    return max(max(row.parts) if paired else sum(row.parts) for row in rows) or 1


def _draw_parts(parts: Sequence[float], full: float, side: str) -> list[Markup]:
    """Draw one bar's parts. `side` is "width" or "height", and `full` is the length of 100%."""
    return [
        tag(f"i.c{number % COLOURS}", style=f"{side}:{100 * part / full:.2f}%")
        for number, part in enumerate(parts)
        if part
    ]
