"""`dataprep stats` and `report`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from jobs.cli.command import Result, reported, with_reader_options
from jobs.display import show_progress
from readers.errors import DataprepError
from readers.io import storage
from readers.wording import counted

if TYPE_CHECKING:
    from dataprep.statistics.results import Stats

_HTML = (".html", ".htm")


def _scan_options(command: Callable[..., Any]) -> Callable[..., Any]:
    options: list[Callable[..., Any]] = [
        click.argument("data", nargs=-1, required=True),
        click.option("--label", metavar="NAME", help="The classes' feature.  [default: label]"),
        click.option(
            "--workers", type=click.IntRange(1), help="Processes.  [default: one per core]"
        ),
        with_reader_options,
    ]
    for option in reversed(options):
        command = option(command)
    return command


def _scan(data: tuple[str, ...], options: dict[str, Any]) -> Stats:
    from dataprep.statistics import api

    with show_progress() as progress:
        return api.stats(list(data), progress=progress, **options)


@click.command()
@_scan_options
@reported
def stats(data: tuple[str, ...], **options: Any) -> Result:
    """Describe each feature, the class balance and the shards, from all the records."""
    from jobs.report.text import describe

    found = _scan(data, options)
    fields = dataclasses.asdict(found)
    del fields["thumbnails"]
    return Result(fields, describe(found))


@click.command()
@click.option("-o", "--output", metavar="FILE", default="report.html", show_default=True)
@click.option(
    "--thumbnails",
    type=click.IntRange(0, 1000),
    default=24,
    show_default=True,
    help="How many records to show the images of.",
)
@_scan_options
@reported
def report(data: tuple[str, ...], output: str, **options: Any) -> Result:
    """Write the statistics, sample images and rejected inputs as one HTML page."""
    from jobs.report.page import render

    path = storage.normalize(output)
    # Checked first: the scan may take long, and a slip of the hand must not overwrite data.
    if not path.lower().endswith(_HTML):
        raise DataprepError(f"The report's name must end in .html, got {output!r}.")
    storage.make_folder(storage.parent(path))
    found = _scan(data, options)
    title = ", ".join(storage.basename(storage.normalize(source)) for source in data)
    storage.write_atomically(path, render(title, found).encode(), durable=False)
    fields = {"report": path, "records": found.records, "rejected": found.rejected}
    return Result(fields, f"Wrote {output}: {counted(found.records, 'record')} described.")
