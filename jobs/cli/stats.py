"""The commands that decode every record: `dataprep stats`, `compare`, `report` and `export`."""

from __future__ import annotations

import dataclasses
from typing import Any

import click

from dataprep.display import show_progress
from dataprep.runtime.engines import ENGINES
from jobs.cli.command import (
    Result,
    key_values,
    reported,
    stacked,
    with_reader_options,
    with_workers,
)
from readers.errors import DataprepError, OutputExistsError
from readers.io import storage
from readers.wording import byte_size, counted

_HTML = (".html", ".htm")

_data = click.argument("data", nargs=-1, required=True)
_label = click.option(
    "--label", metavar="NAME", help="The feature whose classes are counted.  [default: label]"
)
_pass_options = stacked(
    with_workers,
    click.option(
        "--engine",
        type=click.Choice(list(ENGINES)),
        default="local",
        show_default=True,
        help="Where the workers run.",
    ),
    click.option("--master", metavar="URL", help="The Spark master, for --engine spark."),
    with_reader_options,
)
_check_options = stacked(
    click.option(
        "--key",
        metavar="FEATURE",
        help="A feature that identifies a record. It is a failure if both datasets share a value.",
    ),
    click.option(
        "--ignore",
        metavar="A,B",
        multiple=True,
        callback=lambda _, __, given: [name.strip() for one in given for name in one.split(",")],
        help="Leave these features unchecked.",
    ),
    click.option(
        "--threshold",
        "thresholds",
        metavar="[FEATURE:]CHECK=VALUE",
        multiple=True,
        callback=key_values,
        help="Set a check's limit, as in jensen_shannon=0.1 or price:range=0.01. Repeatable.",
    ),
)


@click.command()
@stacked(_data, _label, _pass_options)
@reported
def stats(data: tuple[str, ...], **options: Any) -> Result:
    """Describe each feature, the class balance and the shards.

    DATA is a dataset or a source. Every record is read.
    """
    from dataprep.statistics import api
    from jobs.report.text import describe

    with show_progress() as progress:
        found = api.stats(list(data), progress=progress, **options)
    fields = dataclasses.asdict(found)
    del fields["thumbnails"]
    return Result(fields, describe(found))


@click.command()
@click.argument("baseline")
@stacked(_data, _check_options, _label, _pass_options)
@reported
def compare(baseline: str, data: tuple[str, ...], **options: Any) -> Result:
    """Check new data against a baseline that you trust.

    The checks cover each feature's type, presence, range, categories and drift. If DATA fails one,
    the command names the features and exits with 1.
    """
    from dataprep.statistics import comparison
    from jobs.report.text import describe_comparison

    with show_progress() as progress:
        found = comparison.compare(baseline, list(data), progress=progress, **options)
    fields = {
        "ok": found.ok,
        "failed": found.failed,
        "records": found.data.records,
        "baseline_records": found.baseline.records,
        "shared": found.shared and vars(found.shared),
        "checks": [vars(check) for check in found.checks],
        "notes": found.notes,
    }
    return Result(fields, describe_comparison(found), failed=not found.ok)


@click.command()
@click.option(
    "-o",
    "--output",
    metavar="FILE",
    default="report.html",
    show_default=True,
    help="The HTML file to write.",
)
@click.option(
    "--thumbnails",
    type=click.IntRange(0, 1000),
    default=24,
    show_default=True,
    help="The number of records whose images are shown.",
)
@click.option(
    "--baseline", metavar="DATA", help="Also compare the data with this baseline, and draw both."
)
@stacked(_data, _check_options, _label, _pass_options)
@reported
def report(data: tuple[str, ...], output: str, baseline: str | None, **options: Any) -> Result:
    """Write an HTML page of statistics, sample images and rejected inputs."""
    from dataprep.exporting.destination import OutputFile
    from dataprep.statistics import api, comparison
    from jobs.report.page import is_report, render
    from jobs.report.phrases import verdict

    checks = {name: options.pop(name) for name in ("key", "ignore", "thresholds")}
    if baseline is None and any(checks.values()):
        raise click.UsageError("--key, --ignore and --threshold need --baseline.")
    path = storage.normalize(output)
    # Checked first: the scan may take long, and a slip of the hand must not overwrite data.
    if not path.lower().endswith(_HTML):
        raise DataprepError(f"The report's name must end in .html, got {output!r}.")
    path = OutputFile(path, overwrite=True).path
    if storage.is_file(path) and (old := storage.read_bytes(path)) and not is_report(old):
        raise OutputExistsError(f"{path} exists, and is no report. Name another file with -o.")
    storage.make_folder(storage.parent(path))
    with show_progress() as progress:
        if baseline is None:
            compared, found = None, api.stats(list(data), progress=progress, **options)
        else:
            compared = comparison.compare(
                baseline, list(data), progress=progress, **checks, **options
            )
            found = compared.data
    title = ", ".join(storage.basename(storage.normalize(source)) for source in data)
    storage.write_atomically(path, render(title, found, compared).encode(), durable=False)
    fields = {"report": path, "records": found.records, "rejected": found.rejected}
    text = f"Wrote {output}: {counted(found.records, 'record')} described."
    if compared:
        fields |= {"ok": compared.ok, "failed": compared.failed}
        text += f" {verdict(compared)}"
    return Result(fields, text)


@click.command()
@_data
@click.argument("dest")
@click.option(
    "--format",
    type=click.Choice(["parquet", "jsonl"]),
    help="[default: by DEST's suffix; for a folder, parquet]",
)
@click.option("--overwrite", is_flag=True, help="Replace an earlier export.")
@_pass_options
@reported
def export(data: tuple[str, ...], dest: str, **options: Any) -> Result:
    """Write the records as Parquet or JSON Lines, with their types and nesting.

    A DEST that ends in .parquet or .jsonl is one file. Any other is a folder of them.
    """
    from dataprep.exporting import api

    with show_progress() as progress:
        done = api.export(list(data), dest, progress=progress, **options)
    written = f"{counted(done.records, 'record')} in {counted(len(done.files), 'file')}"
    return Result(vars(done), f"Wrote {done.path}: {written}, {byte_size(done.bytes)}.")
