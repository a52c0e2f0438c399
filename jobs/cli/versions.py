"""`dataprep versions` and `dataprep restore`."""

from __future__ import annotations

from dataclasses import asdict
from typing import TYPE_CHECKING

import click

import dataprep
from jobs.cli.command import Result, reported
from readers.io import storage
from readers.wording import byte_size, counted

if TYPE_CHECKING:
    from dataprep.versioning import DatasetVersion

_HEADINGS = ("version", "time", "records", "changes", "hook", "kept until")

_keep_days = click.option(
    "--keep-days", type=int, metavar="N", help="How long all replaced versions stay. 0 keeps none."
)


@click.command()
@click.argument("dataset", metavar="OUT")
@click.option("--prune", is_flag=True, help="First remove the versions that are past their time.")
@_keep_days
@reported
def versions(dataset: str, prune: bool, keep_days: int | None) -> Result:
    """List a dataset's versions. OUT@N names version N wherever a dataset is read."""
    result = dataprep.versions(dataset, prune=prune, keep_days=keep_days)
    rows = [_HEADINGS, *map(_cells, result.versions)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    if prune:
        pruned = counted(len(result.pruned), "version")
        lines.append(f"Pruned {pruned}, which freed {byte_size(result.freed_bytes)}.")
    lines.append(f"Old versions hold {byte_size(result.old_bytes)}.")
    return Result(asdict(result), "\n".join(lines))


def _cells(one: DatasetVersion) -> tuple[str, ...]:
    action = f"restore of {one.restored}" if one.restored else one.action
    return (
        str(one.number),
        one.time or "unknown",
        f"{one.records:,}",
        f"{action}: +{one.added:,} -{one.removed:,}",
        f"{one.hook} ({(one.hook_digest or '')[:12]})" if one.hook else "none",
        one.kept_until or "the newest",
    )


@click.command()
@click.argument("dataset", metavar="OUT")
@click.argument("number", metavar="[N]", type=click.IntRange(1), required=False)
@_keep_days
@reported
def restore(dataset: str, number: int | None, keep_days: int | None) -> Result:
    """Commit version N of a dataset again, as its newest. OUT@N names it too."""
    from readers.datasets.versions import parse_version

    newest = dataprep.restore(dataset, number, keep_days=keep_days)
    records = counted(newest.records, "record")
    if named := parse_version(storage.normalize(dataset)):
        dataset, number = dataset.rpartition("@")[0], named.number
    text = f"{dataset} is at version {newest.number}, with the {records} of version {number}."
    fields = {**asdict(newest), "version": newest.number, "total_records": newest.records}
    return Result(fields, text)
