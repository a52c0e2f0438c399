"""`dataprep convert`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

import dataprep
from dataprep.runtime.engines import ENGINES
from jobs.cli.command import Result, reported, with_reader_options
from jobs.display import show_progress
from readers.formats.table import DEFAULT_FORMAT, FORMATS
from readers.wording import byte_size, counted

if TYPE_CHECKING:
    from dataprep.summary import ConvertResult


def _choice(*names: str) -> click.Choice[str]:
    return click.Choice(names, case_sensitive=False)


@click.command()
@click.argument("paths", nargs=-1, required=True, metavar="SOURCE... OUT")
@click.option("--hook", metavar="FILE", help="A Python file with prepare_data, _batch or _stream.")
@click.option("--hook-params", metavar="K=V;...", help="Keyword arguments for the hook.")
@click.option("--batch-size", type=int, metavar="N", help="Inputs in each call of prepare_batch.")
@click.option(
    "--input-timeout",
    type=float,
    metavar="SECONDS",
    help="The longest that a hook may take on one input.",
)
@click.option("--format", type=_choice(*FORMATS), help=f"[default: {DEFAULT_FORMAT}]")
@click.option(
    "--compression",
    type=_choice(*dict.fromkeys(one for row in FORMATS.values() for one in row.compressions)),
    help="auto, the default, is Snappy where it gains for RecordIO, and none for TFRecord.",
)
@click.option("--records-per-file", type=int, metavar="N", help="Records in each shard.")
@click.option("--shard-size", metavar="SIZE", help="The most in a shard.  [default: 128MB]")
@click.option("--workers", type=int, metavar="N", help="Processes.  [default: one per core]")
@click.option("--engine", type=_choice(*ENGINES), help="[default: local]")
@click.option("--master", metavar="URL", help="The Spark master.")
@click.option("--overwrite", is_flag=True, help="Replace the dataset in OUT.")
@click.option("--append", is_flag=True, help="Add to the dataset in OUT.")
@click.option("--update", is_flag=True, help="Bring OUT up to date, redoing only what changed.")
@click.option("--dry-run", is_flag=True, help="Print what would be done, and change nothing.")
@click.option("--flat", is_flag=True, help="Write only shards, straight into OUT.")
@click.option("--sync/--no-sync", default=True, help="Wait until the disk has it.  [default: sync]")
@click.option("--on-error", type=_choice("fail", "skip"), default="fail", show_default=True)
@click.option("--max-errors", type=int, metavar="N", help="Stop after skipping more than N inputs.")
@click.option("--shuffle", is_flag=True, help="Put the records in random order.")
@click.option("--seed", type=int, default=0, metavar="N", help="The shuffle's seed.  [default: 0]")
@click.option("--shuffle-memory", metavar="SIZE", help="For each worker.  [default: 128MB]")
@click.option("--split", metavar="NAME=SHARE,...", help="Such as train=0.9,val=0.1; or folders.")
@click.option("--split-key", metavar="COLUMN", help="What decides the split of a table's row.")
@click.option("--split-by", metavar="COLUMN", help="The column that names each record's split.")
@click.option("--dedup", metavar="FEATURE", help="Keep only the first record of each value.")
@click.option("--raw-arrays", is_flag=True, help="Store numeric arrays as their bytes.")
@click.option("--random-access", is_flag=True, help="Index every record, for fast lookups.")
@click.option("--exact", metavar="A,B", help="Store these float64 or uint64 features as bytes.")
@click.option("--group-by-key", is_flag=True, help="Take x.jpg and x.cls as one sample.")
@click.option("--nested", is_flag=True, help="Read archives inside archives as folders.")
@click.option("--annotations", metavar="FILE", help="A table or COCO file to join to the files.")
@click.option("--classes", metavar="FROM", help="Class numbers: a dataset, a text file or A,B.")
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
    describe = _describe_plan if result.dry_run else _describe
    return Result(vars(result), describe(result))


def _describe_plan(result: ConvertResult) -> str:
    output, inputs = result.output, counted(result.changes.get("added", 0), "input")
    lines = [
        {
            "create": f"Would create {output}",
            "overwrite": f"Would replace all of {output}",
            "append": f"Would append to {output}",
            "update": f"Would update {output}, removing {counted(result.removed, 'record')}",
            "nothing": f"Would leave {output} as it is",
        }[result.action],
        *(f"  because {reason}" for reason in result.reasons),
        _changes(result) if "unchanged" in result.changes else f"{inputs} to convert",
    ]
    return "\n".join([*lines, f"The source is read as {result.read_as}."])


def _changes(result: ConvertResult) -> str:
    kinds = ("added", "changed", "retried", "removed")
    some = [f"{count:,} {kind}" for kind in kinds if (count := result.changes.get(kind))]
    return "Inputs: " + ", ".join([*some, f"{result.changes['unchanged']:,} unchanged"])


def _describe(result: ConvertResult) -> str:
    if result.action == "nothing":
        return f"Nothing to do: {result.output} has it all already.\n{_changes(result)}"
    size = byte_size(result.bytes)
    shards = counted(result.shards, "shard")
    lines = [
        f"Wrote {counted(result.records, 'record')} in {shards} ({size}) to {result.output}",
        *(f"  {name}: {counted(records, 'record')}" for name, records in result.splits.items()),
    ]
    if result.action == "update":
        lines += [f"Removed {counted(result.removed, 'record')}", _changes(result)]
    if result.read_as:
        lines.append(f"The source was read as {result.read_as}.")
    lines += [
        f"{counted(result.inputs, 'input')} = {result.converted:,} converted + "
        f"{result.dropped:,} dropped by the hook + {result.rejected:,} rejected + "
        f"{result.skipped:,} skipped",
        *(f"  skipped: {count:,} {reason}" for reason, count in result.skipped_reasons.items()),
    ]
    if result.rejected:
        lines.append(f"  rejected: see {result.output}/rejected.jsonl")
    if result.duplicates:
        made = counted(result.records + result.duplicates, "record")
        removed = counted(result.duplicates, "duplicate")
        lines.append(f"{made} made = {result.records:,} written + {removed} removed")
    lines += [
        f"Annotations: {kind}: {count:,}" for kind, count in result.unmatched.items() if count
    ]
    if result.resumed:
        lines.append(f"An earlier run had finished {result.resumed:,} of the inputs.")
    return "\n".join(lines)
