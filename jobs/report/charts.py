"""Charts made of styled elements, so that the page needs no script."""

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
    """`parts` are drawn one after another, or side by side if paired, each in its colour."""

    name: str
    parts: Sequence[float]
    text: str
    hint: str = ""


def bars(rows: Sequence[Bar], *, paired: bool = False) -> Markup:
    """Horizontal bars, each between its name and its figure."""
    longest = _full(rows, paired)
    return tag(
        "div.bars" + ".paired" * paired,
        (
            (
                tag("bdi.name", row.name, title=row.name),
                tag("span.track", _parts(row.parts, longest, "width"), title=row.hint),
                tag("span.count", row.text),
            )
            for row in rows
        ),
    )


def columns(
    rows: Sequence[Bar], left: str, middle: str, right: str, *, paired: bool = False
) -> Markup:
    """Upright bars over an axis with three captions. A bar's name and figure show on hover."""
    tallest = _full(rows, paired)
    drawn = (
        tag("span", _parts(row.parts, tallest, "height"), title=f"{row.name}: {row.text}")
        for row in rows
    )
    return tag(
        "div.chart" + ".paired" * paired,
        tag("div.columns", drawn, role="img", aria_label=f"{middle} from {left} to {right}"),
        tag("div.axis", (tag("bdi", text) for text in (left, middle, right))),
    )


def histogram(values: Distribution, caption: str, word: Callable[[Any], str] = figure) -> Markup:
    rows = [
        Bar(name, [count], f"{count:,} ({share(count, values.count)})")
        for name, count in zip(_bin_names(values, word), values.bins, strict=True)
    ]
    return columns(rows, word(values.min), caption, word(values.max))


def _bin_names(values: Distribution, word: Callable[[Any], str]) -> Iterator[str]:
    for start, end in itertools.pairwise(values.edges):
        if isinstance(values.min, str):
            yield "values"
        elif isinstance(values.min, int) and end - start == 1:
            yield word(int(start))
        else:
            yield f"{word(start)} to under {word(end)}"


def side_by_side(shares: Shares, caption: str, word: Callable[[Any], str] = figure) -> Markup:
    """The baseline's share and the data's, as a pair of bars for each bin or value."""
    whole = shares.histogram
    names = _bin_names(whole, word) if whole else (value_text(v, 130) for v in shares.values or ())
    rows = [
        Bar(name, pair, " → ".join(f"{part:.1%}" for part in pair))
        for name, *pair in zip(names, shares.baseline, shares.data, strict=True)
    ]
    if whole:
        return columns(rows, word(whole.min), caption, word(whole.max), paired=True)
    return bars(rows, paired=True)


def legend(names: Sequence[str]) -> Markup:
    keys = (tag("span", tag(f"i.c{n % COLOURS}"), tag("bdi", name)) for n, name in enumerate(names))
    return tag("div.legend", keys)


def _full(rows: Sequence[Bar], paired: bool) -> float:
    return max(max(row.parts) if paired else sum(row.parts) for row in rows) or 1


def _parts(parts: Sequence[float], full: float, side: str) -> list[Markup]:
    return [
        tag(f"i.c{number % COLOURS}", style=f"{side}:{100 * part / full:.2f}%")
        for number, part in enumerate(parts)
        if part
    ]
