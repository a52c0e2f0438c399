"""Charts made of styled elements, so that the page needs no script."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from jobs.report.markup import Markup, tag
from jobs.report.wording import figure, share

if TYPE_CHECKING:
    from dataprep.statistics.results import Distribution

COLOURS = 5


class Bar(NamedTuple):
    """`parts` are drawn one after another, each in its own colour."""

    name: str
    parts: Sequence[float]
    text: str
    hint: str = ""


def bars(rows: Sequence[Bar]) -> Markup:
    """Horizontal bars, each between its name and its figure."""
    longest = max(sum(row.parts) for row in rows) or 1
    return tag(
        "div.bars",
        (
            (
                tag("bdi.name", row.name, title=row.name),
                tag("span.track", _parts(row.parts, longest, "width"), title=row.hint),
                tag("span.count", row.text),
            )
            for row in rows
        ),
    )


def columns(rows: Sequence[Bar], left: str, middle: str, right: str) -> Markup:
    """Upright bars over an axis with three captions. A bar's name and figure show on hover."""
    tallest = max(sum(row.parts) for row in rows) or 1
    drawn = (
        tag("span", _parts(row.parts, tallest, "height"), title=f"{row.name}: {row.text}")
        for row in rows
    )
    return tag(
        "div.chart",
        tag("div.columns", drawn, role="img", aria_label=f"{middle} from {left} to {right}"),
        tag("div.axis", (tag("bdi", text) for text in (left, middle, right))),
    )


def histogram(values: Distribution, caption: str, word: Callable[[Any], str] = figure) -> Markup:
    rows = []
    for (start, end), count in zip(itertools.pairwise(values.edges), values.bins, strict=True):
        name = f"{word(start)} to under {word(end)}"
        if isinstance(values.min, str):
            name = "count"
        elif isinstance(values.min, int) and end - start == 1:
            name = word(int(start))
        rows.append(Bar(name, [count], f"{count:,} ({share(count, values.count)})"))
    return columns(rows, word(values.min), caption, word(values.max))


def legend(names: Sequence[str]) -> Markup:
    keys = (tag("span", tag(f"i.c{n % COLOURS}"), tag("bdi", name)) for n, name in enumerate(names))
    return tag("div.legend", keys)


def _parts(parts: Sequence[float], full: float, side: str) -> list[Markup]:
    return [
        tag(f"i.c{number % COLOURS}", style=f"{side}:{100 * part / full:.2f}%")
        for number, part in enumerate(parts)
        if part
    ]
