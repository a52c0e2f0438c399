"""Renders statistics as one HTML page that loads no other file and runs no script."""

from __future__ import annotations

import base64
from collections.abc import Iterator
from importlib import resources
from typing import TYPE_CHECKING

from dataprep.display import printable
from jobs.report.charts import Bar, bars, columns, histogram, legend, side_by_side
from jobs.report.markup import Child, Markup, tag
from jobs.report.phrases import (
    check_text,
    facts,
    is_notable,
    one_line,
    repeated_values,
    short_names,
    span_and_mean,
    value_text,
    verdict,
)
from readers.datasets.origin import describe_origin
from readers.wording import byte_size, counted, figure, share

if TYPE_CHECKING:
    from dataprep.statistics.comparison import Comparison
    from dataprep.statistics.results import Distribution, FeatureStats, Stats
    from dataprep.statistics.thumbnails import Thumbnail

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_TITLE_END = " · dataprep report"
_MAX_BARS = 20
_MAX_COLUMNS = 120
_VALUES_SHOWN = 6
_SMALL_IMAGE = 64
_ERROR_CHARACTERS = 4000
_ORIGINS_SHOWN = 10


def is_report(content: bytes) -> bool:
    """Return True if a page is one that `render` wrote, which a new report may replace."""
    return f"{_TITLE_END}</title>".encode() in content


def render(title: str, stats: Stats, comparison: Comparison | None = None) -> str:
    """Return the report's HTML.

    With a `comparison`, `stats` must describe its data. The page then lists the checks, and draws
    each feature for both the baseline and the data.
    """
    title = one_line(title)
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", title + _TITLE_END),
        tag("style", Markup((resources.files(__package__) / "style.css").read_text("utf-8"))),
    )
    body = tag(
        "body",
        tag("header", tag("h1", tag("bdi", title)), tag("p", "dataprep report")),
        tag("div.tiles", _summary_tiles(stats)),
        (tag("p.note", one_line(note)) for note in stats.notes),
        _comparison_section(comparison) if comparison else None,
        _samples_section(stats.thumbnails),
        tag("div.pair", _classes_section(stats), _shards_section(stats)),
        _features_section(stats, comparison),
        _rejected_section(stats),
        _origins_section(stats),
    )
    return "<!doctype html>\n" + tag("html", head, body, lang="en")


def _section(name: str, heading: str, aside: str, *content: Child) -> Markup:
    """Build a section with the id `name`, whose heading is followed by `aside` in small type."""
    return tag("section", tag("h2", heading, tag("small", aside)), *content, id=name)


def _summary_tiles(stats: Stats) -> Iterator[Markup]:
    sizes = [shard.size for shard in stats.shards if shard.size is not None]
    tiles = [
        ("records", f"{stats.records:,}"),
        *((one_line(name, 30), f"{count:,}") for name, count in stats.splits.items()),
        ("features", stats.features and f"{len(stats.features):,}"),
        ("classes", stats.classes and f"{len(stats.classes):,}"),
        ("shards", f"{len(stats.shards):,}"),
        ("stored", sizes and byte_size(sum(sizes))),
    ]
    yield from (tag("div", tag("b", text), tag("bdi", name)) for name, text in tiles if text)
    if stats.rejected:
        yield tag("a.bad", tag("b", f"{stats.rejected:,}"), "rejected", href="#rejected")


def _comparison_section(comparison: Comparison) -> Markup:
    checks = [check for check in comparison.checks if check.failed or is_notable(check)]
    rows = [
        tag(
            "tr.failed" if check.failed else "tr",
            tag("td", tag("bdi", one_line(check.feature))),
            tag("td", "failed" if check.failed else "passed"),
            tag("td", tag("bdi", check_text(check))),
        )
        for check in sorted(checks, key=lambda check: not check.failed)
    ]
    return _section(
        "comparison",
        "Against the baseline",
        counted(comparison.baseline.records, "record"),
        tag("p" if comparison.ok else "p.failed", tag("bdi", verdict(comparison))),
        tag("table", rows) if rows else None,
        (tag("p.aside", one_line(note)) for note in comparison.notes),
    )


def _samples_section(thumbnails: list[Thumbnail]) -> Markup | None:
    if not thumbnails:
        return None
    aside = f"{counted(len(thumbnails), 'record')}, spread over the data"
    grid = "div.samples" + ".large" * any(thumbnail.boxes for thumbnail in thumbnails)
    return _section("samples", "Samples", aside, tag(grid, map(_sample_figure, thumbnails)))


def _sample_figure(thumbnail: Thumbnail) -> Markup:
    name = one_line(thumbnail.filename or thumbnail.feature)
    if thumbnail.png is None:
        picture = tag("div.broken", "can't be decoded")
    else:
        small = max(thumbnail.width, thumbnail.height) <= _SMALL_IMAGE
        source = "data:image/png;base64," + base64.b64encode(thumbnail.png).decode()
        picture = tag("img.small" if small else "img", src=source, alt=name)
        picture = (
            tag("div.framed", picture, _box_overlay(thumbnail)) if thumbnail.boxes else picture
        )
    labels = dict.fromkeys([thumbnail.label, *(box.label for box in thumbnail.boxes)])
    label = ", ".join(value_text(one, 60) for one in labels if one is not None)
    caption = tag(
        "figcaption",
        tag("bdi.label", label) if label else None,
        tag("bdi", name.rpartition("/")[2]) if thumbnail.filename else None,
    )
    return tag("figure", picture, caption, title=f"{name}, {thumbnail.width} x {thumbnail.height}")


def _box_overlay(thumbnail: Thumbnail) -> Markup:
    """Draw the boxes as an SVG with the image's proportions, so the browser scales both alike."""
    width, height = thumbnail.width, thumbnail.height
    rectangles = (
        tag(
            "rect",
            None if box.label is None else tag("title", value_text(box.label, 60)),
            x=f"{box.left * width:.1f}",
            y=f"{box.top * height:.1f}",
            width=f"{max(box.right - box.left, 0) * width:.1f}",
            height=f"{max(box.bottom - box.top, 0) * height:.1f}",
        )
        for box in thumbnail.boxes
    )
    return tag("svg", rectangles, viewBox=f"0 0 {width} {height}")


def _classes_section(stats: Stats) -> Markup | None:
    """Draw a bar for each class or, for many classes, their sizes by rank and the extremes."""
    if not stats.classes:
        return None
    total, splits = sum(one.count for one in stats.classes), list(stats.splits)
    rows = [
        Bar(
            value_text(one.name, 80),
            [one.splits.get(split, 0) for split in splits] or [one.count],
            f"{one.count:,} · {share(one.count, total)}",
            ", ".join(f"{one_line(split)} {count:,}" for split, count in one.splits.items()),
        )
        for one in stats.classes
    ]
    if len(rows) <= _MAX_BARS:
        charts = [bars(rows)]
    else:
        rows.sort(key=lambda row: -sum(row.parts))
        ranks = [rows[i * (len(rows) - 1) // (_MAX_COLUMNS - 1)] for i in range(_MAX_COLUMNS)]
        ranks = rows if len(rows) <= _MAX_COLUMNS else ranks
        gap = Bar("…", [], f"{len(rows) - 10:,} more")
        charts = [
            columns(ranks, "largest", "classes", "smallest"),
            bars([*rows[:5], gap, *rows[-5:]]),
        ]
    aside = f"by {one_line(str(stats.label), 60)}"
    return _section("classes", "Class balance", aside, charts, _split_legend(stats))


def _split_legend(stats: Stats) -> Markup | None:
    return legend([one_line(name) for name in stats.splits]) if stats.splits else None


def _shards_section(stats: Stats) -> Markup | None:
    if not stats.shards:
        return None
    rows = []
    for name, shard in zip(short_names(stats.shards), stats.shards, strict=True):
        size = shard.records if shard.size is None else shard.size
        text = counted(shard.records, "record")
        text += "" if shard.size is None else f" · {byte_size(shard.size)}"
        parts = [size * (split == shard.split) for split in stats.splits]
        rows.append(Bar(one_line(name), parts if shard.split else [size], text))
    if len(rows) <= _MAX_BARS // 2:
        chart = bars(rows)
    else:
        step = -(-len(rows) // _MAX_COLUMNS)
        caption = "shard sizes" if step == 1 else f"one shard in {step:,}"
        ordered = sorted(rows, key=lambda row: sum(row.parts))
        ends = [ordered[-1]._replace(name="largest"), ordered[0]._replace(name="smallest")]
        chart = tag("div", columns(rows[::step], "first", caption, "last"), bars(ends))
    return _section("shards", "Shards", f"{len(rows):,}", chart, _record_sizes(stats.record_sizes))


def _record_sizes(sizes: Distribution | None) -> Iterator[Markup]:
    if sizes:
        yield tag("h2", "Record sizes", tag("small", span_and_mean(sizes, byte_size)))
    if sizes and sizes.min < sizes.max:
        yield histogram(sizes, "", byte_size)


def _features_section(stats: Stats, comparison: Comparison | None) -> Markup | None:
    if not stats.features:
        return None
    cards = (_feature_card(name, stats, comparison) for name in stats.features)
    heading = tag("h2", "Features", tag("small", f"{len(stats.features):,}"))
    key = tag("div.paired", legend(["baseline", "data"])) if comparison else None
    return tag("div", heading, key, tag("div.cards", cards), id="features")


def _feature_card(name: str, stats: Stats, comparison: Comparison | None) -> Markup:
    feature, found = stats.features[name], _card_facts(name, stats)
    charts: Child = _feature_charts(feature)
    before = {}
    if comparison and name in comparison.baseline.features:
        before = _card_facts(name, comparison.baseline)
    if comparison and (shares := comparison.shares.get(name)):
        of_sizes = feature.values is None
        charts = side_by_side(shares, "size" * of_sizes, byte_size if of_sizes else figure)
    listed = (
        (tag("dt", fact), tag("dd", text, _baseline_note(before.get(fact, text), text)))
        for fact, text in found.items()
    )
    return tag(
        "article.failed" if comparison and name in comparison.failed else "article",
        tag("h3", tag("bdi", one_line(name)), tag("code", one_line(feature.type))),
        tag("dl", listed),
        charts,
    )


def _card_facts(name: str, stats: Stats) -> dict[str, str]:
    feature = stats.features[name]
    presence = share(feature.present, stats.records)
    if feature.present < stats.records:
        presence += f", absent from {stats.records - feature.present:,}"
    return {"present": presence} | facts(feature)


def _baseline_note(before: str, now: str) -> Markup | None:
    """Show a fact's value in the baseline, if it differs from that in the data."""
    return None if before == now else tag("span.was", f"baseline: {before}")


def _feature_charts(feature: FeatureStats) -> Iterator[Markup]:
    """Yield a chart of the feature's values, categories or sizes, and one of varying lengths."""
    values, sizes, lengths = feature.values, feature.sizes, feature.lengths
    top = repeated_values(feature)[:_VALUES_SHOWN]
    if values and values.min != values.max and (not top or len(top) != feature.distinct):
        yield histogram(values, "")
    elif top:
        at_least = "≥ " if feature.top_error else ""
        yield bars([Bar(value_text(v, 130), [count], f"{at_least}{count:,}") for v, count in top])
        if feature.top_error:
            yield tag("p.aside", f"Counts may be up to {feature.top_error:,} short.")
    elif sizes and sizes.min < sizes.max:
        yield histogram(sizes, "size", byte_size)
    if lengths and lengths.min < lengths.max:
        yield histogram(lengths, "length")


def _rejected_section(stats: Stats) -> Markup | None:
    if not stats.rejected:
        return None
    aside = f"{stats.rejected:,}"
    if stats.rejected > len(stats.rejected_inputs):
        aside = f"the first {len(stats.rejected_inputs)} of {aside}"
    rows = (
        tag("tr", tag("td", tag("bdi", one_line(entry["name"], 500))), _error_cell(entry["error"]))
        for entry in stats.rejected_inputs
    )
    table = tag("table", tag("tr", tag("th", "Input"), tag("th", "Error")), rows)
    return _section("rejected", "Rejected inputs", aside, table)


def _origins_section(stats: Stats) -> Markup | None:
    if not stats.origins:
        return None
    shown = stats.origins[-_ORIGINS_SHOWN:]
    aside = counted(len(stats.origins), "conversion")
    aside = f"the last {len(shown)} of {aside}" if len(shown) < len(stats.origins) else aside
    lists = (
        tag("dl", ((tag("dt", label), tag("dd", one_line(text, 1000))) for label, text in lines))
        for lines in map(describe_origin, shown)
    )
    return _section("origin", "Origin", aside, lists)


def _error_cell(text: str) -> Markup:
    """Build a table cell that shows an error's last line, and its traceback when opened."""
    *earlier, last = text.strip().splitlines() or [""]
    summary = tag("bdi", one_line(last, 500))
    if not earlier:
        return tag("td", summary)
    whole = tag("pre", printable(text[-_ERROR_CHARACTERS:]))
    return tag("td", tag("details", tag("summary", summary), whole))
