"""Formats statistics and comparisons for a terminal."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from jobs.report.phrases import (
    check_text,
    facts,
    is_notable,
    one_line,
    repeated_values,
    span_and_mean,
    value_text,
    verdict,
)
from readers.wording import byte_size, counted, share

if TYPE_CHECKING:
    from dataprep.statistics.comparison import Comparison
    from dataprep.statistics.results import FeatureStats, Stats

_CLASSES_SHOWN = 20
_VALUES_SHOWN = 5
_NAME_WIDTH = 40
_BAR_WIDTH = 30


def describe(stats: Stats) -> str:
    """Format the overview, the features, the class balance and the notes of `stats`."""
    return _join_sections(
        _overview_lines(stats),
        _feature_lines(stats),
        _class_lines(stats),
        map(one_line, stats.notes),
    )


def describe_comparison(comparison: Comparison) -> str:
    """Format the notable changes that passed, then the failed checks, and then the verdict."""
    data, baseline = (counted(s.records, "record") for s in (comparison.data, comparison.baseline))
    sections = [[f"{data}, against a baseline of {baseline}"]]
    passed = [check for check in comparison.checks if not check.failed and is_notable(check)]
    failed = [check for check in comparison.checks if check.failed]
    for heading, checks in (("within the thresholds:", passed), ("failed:", failed)):
        lines = [f"    {one_line(check.feature)}: {check_text(check)}" for check in checks]
        sections.append([heading, *lines] if lines else [])
    return _join_sections(*sections, map(one_line, comparison.notes), [verdict(comparison)])


def _join_sections(*sections: Iterable[str]) -> str:
    return "\n\n".join(filter(None, ("\n".join(section) for section in sections)))


def _overview_lines(stats: Stats) -> Iterator[str]:
    yield f"{counted(stats.records, 'record')} in {counted(len(stats.shards), 'shard')}"
    if stats.splits:
        splits = (f"{one_line(name)} {count:,}" for name, count in stats.splits.items())
        yield f"splits:       {', '.join(splits)}"
    if stats.shards:
        records = [shard.records for shard in stats.shards]
        text = f"{min(records):,} to " * (min(records) < max(records))
        text += counted(max(records), "record")
        if sizes := [shard.size for shard in stats.shards if shard.size is not None]:
            text += ", " + f"{byte_size(min(sizes))} to " * (min(sizes) < max(sizes))
            text += f"{byte_size(max(sizes))} ({byte_size(sum(sizes))} in all)"
        yield f"shard size:   {text}"
    if stats.record_sizes:
        yield f"record size:  {span_and_mean(stats.record_sizes, byte_size)}"
    if stats.rejected:
        yield f"rejected:     {counted(stats.rejected, 'input')}"


def _feature_lines(stats: Stats) -> Iterator[str]:
    for name, feature in stats.features.items():
        presence = f"in {share(feature.present, stats.records)} of records"
        if feature.present < stats.records:
            presence += f" (absent from {stats.records - feature.present:,})"
        yield f"{one_line(name)}: {one_line(feature.type)}, {presence}"
        if found := facts(feature):
            yield "    " + "; ".join(f"{fact} {text}" for fact, text in found.items())
        if name != stats.label and repeated_values(feature):
            yield f"    {_top_values_line(feature)}"


def _top_values_line(feature: FeatureStats) -> str:
    top = ", ".join(f"{value_text(v, 24)} ({n:,})" for v, n in feature.top[:_VALUES_SHOWN])
    estimate = f" (counts may be up to {feature.top_error:,} short)" if feature.top_error else ""
    return f"top{estimate}: {top}"


def _class_lines(stats: Stats) -> Iterator[str]:
    classes = stats.classes
    if not classes:
        return
    counts = [one.count for one in classes]
    heading = f"classes of {one_line(str(stats.label))}: {len(classes):,}"
    if len(classes) > _CLASSES_SHOWN:
        classes = sorted(classes, key=lambda one: -one.count)[:_CLASSES_SHOWN]
        heading += f", the smallest with {min(counts):,}; the {_CLASSES_SHOWN} largest:"
    yield heading
    names = [value_text(one.name, _NAME_WIDTH) for one in classes]
    width, digits = max(map(len, names)), len(f"{max(counts):,}")
    for name, one in zip(names, classes, strict=True):
        bar = "#" * -(-_BAR_WIDTH * one.count // max(*counts, 1))
        splits = ", ".join(f"{one_line(split)} {count:,}" for split, count in one.splits.items())
        figures = f"{one.count:{digits},}  {share(one.count, sum(counts)):>6}"
        yield f"    {name:{width}}  {figures}  {bar:{_BAR_WIDTH}}  {splits}".rstrip()
