"""`dataprep convert`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

import dataprep
from jobs.cli.command import Result, reported, with_reader_options
from jobs.display import byte_size, show_progress

if TYPE_CHECKING:
    from dataprep.summary import ConvertResult


def _choice(*names: str) -> click.Choice[str]:
    return click.Choice(names, case_sensitive=False)


@click.command()
@click.argument("paths", nargs=-1, required=True, metavar="SOURCE... OUT")
@click.option("--hook", metavar="FILE", help="A Python file with prepare_data or prepare_batch.")
@click.option("--format", type=_choice("recordio", "tfrecord"), help="[default: recordio]")
@click.option(
    "--compression",
    type=_choice("auto", "none", "snappy", "gzip", "zlib"),
    help="auto, the default, is Snappy where it gains for RecordIO, and none for TFRecord.",
)
@click.option("--records-per-file", type=int, metavar="N", help="Records in each shard.")
@click.option("--shard-size", metavar="SIZE", help="The most in a shard.  [default: 128MB]")
@click.option("--workers", type=int, metavar="N", help="Processes.  [default: one per core]")
@click.option("--engine", type=_choice("local", "spark"), help="[default: local]")
@click.option("--master", metavar="URL", help="The Spark master.")
@click.option("--overwrite", is_flag=True, help="Replace the dataset in OUT.")
@click.option("--append", is_flag=True, help="Add to the dataset in OUT.")
@click.option("--flat", is_flag=True, help="Write only shards, straight into OUT.")
@click.option("--sync/--no-sync", default=True, help="Wait until the disk has it.  [default: sync]")
@click.option("--on-error", type=_choice("fail", "skip"), default="fail", show_default=True)
@click.option("--max-errors", type=int, metavar="N", help="Stop after skipping more than N inputs.")
@click.option("--shuffle", is_flag=True, help="Put the records in random order.")
@click.option("--seed", type=int, default=0, metavar="N", help="The shuffle's seed.  [default: 0]")
@click.option("--shuffle-memory", metavar="SIZE", help="For each worker.  [default: 128MB]")
@click.option("--split", metavar="NAME=SHARE,...", help="Such as train=0.9,val=0.1.")
@click.option("--split-key", metavar="COLUMN", help="What decides the split of a table's row.")
@click.option("--exact", metavar="A,B", help="Store these float64 or uint64 features as bytes.")
@click.option("--group-by-key", is_flag=True, help="Take x.jpg and x.cls as one sample.")
@click.option("--limit", type=int, metavar="N", help="Convert only the first N inputs.")
@with_reader_options
@reported
def convert(paths: tuple[str, ...], **options: Any) -> Result:
    """Convert tars, zips, folders, tables or datasets into shards in OUT.

    After a failure or a kill, the same command resumes.
    """
    if len(paths) < 2:
        raise click.UsageError("Give one or more sources, and then the output folder.")
    with show_progress() as progress:
        result = dataprep.convert(list(paths[:-1]), paths[-1], progress=progress, **options)
    return Result(vars(result), _describe(result))


def _describe(result: ConvertResult) -> str:
    size = byte_size(result.bytes)
    shards = f"{result.shards:,} shard{'s' * (result.shards != 1)}"
    lines = [
        f"Wrote {result.records:,} records in {shards} ({size}) to {result.output}",
        *(f"  {name}: {records:,} records" for name, records in result.splits.items()),
        f"{result.inputs:,} inputs = {result.converted:,} converted + {result.dropped:,} dropped "
        f"by the hook + {result.rejected:,} rejected + {result.skipped:,} skipped",
        *(f"  skipped: {count:,} {reason}" for reason, count in result.skipped_reasons.items()),
    ]
    if result.rejected:
        lines.append(f"  rejected: see {result.output}/rejected.jsonl")
    if result.resumed:
        lines.append(f"An earlier run had finished {result.resumed:,} of the inputs.")
    return "\n".join(lines)
