"""Benchmark rows as a table and a chart."""

from __future__ import annotations

import re

from benchmarks.harness import ROOT, Row

_PAGE = ROOT / "docs" / "performance.md"
_TABLE = re.compile(r"(?<=<!-- table -->\n).*?(?=<!-- end of table -->)", re.DOTALL)
# The chart shows the rows beside other tools, and leaves out those beside floors and ourselves.
_OTHER_TOOL = re.compile(
    r"WebDataset|LitData|ArrayRecord|datasets\.|tfx-bsl|protobuf|tfrecord package|TFRecordDataset"
    r"|plain Spark|`fit`|strategy\.run"
)


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def table(rows: list[Row]) -> str:
    lines = ["| work | beside | dataprep | peer | ratio |", "|---|---|--:|--:|--:|"]
    for row in rows:
        figures = (f"{_figure(value)} {row.unit}" for value in (row.ours, row.theirs))
        lines.append(f"| {' | '.join([row.work, row.peer, *figures])} | {row.advantage:.2f} |")
    return "\n".join(lines) + "\n"


def publish(rows: list[Row]) -> None:
    _PAGE.write_text(_TABLE.sub(lambda _: table(rows), _PAGE.read_text()))
    _chart([row for row in rows if _OTHER_TOOL.search(row.peer)])


def _chart(rows: list[Row]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 1 + 0.42 * len(rows)), layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel="ratio: right of 1, dataprep wins")
    colours = ["#2a7f62" if row.advantage >= 1 else "#c8553d" for row in rows]
    places = range(len(rows))
    axes.barh(places, [row.advantage - 1 for row in rows], left=1, color=colours, height=0.6)
    for place, row in enumerate(rows):
        edge = max(row.advantage, 1)
        axes.annotate(f"{row.advantage:.2f}", (edge, place), (6, -3), textcoords="offset points")
    axes.set_yticks(
        places, [f"{row.work}\nbeside {row.peer}".replace("`", "") for row in rows], size=8
    )
    axes.xaxis.set_major_formatter("{x:g}")
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.margins(x=0.12, y=0.01)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(_PAGE.with_suffix(".png"), dpi=90, metadata={"Software": None})
