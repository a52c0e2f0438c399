"""`dataprep convert`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

import dataprep
from dataprep.display import show_progress
from dataprep.options import ConvertOptions
from jobs.cli.command import Result, reported, with_declared_options, with_reader_options
from readers.wording import byte_size, counted

if TYPE_CHECKING:
    from dataprep.summary import ConvertResult


@click.command()
@click.argument("paths", nargs=-1, required=True, metavar="SOURCE... OUT")
@click.option("--hook", metavar="FILE", help="A Python file with prepare_data, _batch or _stream.")
@with_declared_options(ConvertOptions)
@click.option("--group-by-key", is_flag=True, help="Take files with one stem as one sample.")
@click.option("--nested", is_flag=True, help="Read archives inside archives as folders.")
@click.option("--annotations", metavar="FILE", help="A table or COCO file to join to the files.")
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
    if result.action == "nothing" and result.rejected:
        rejected = counted(result.rejected, "input was", "inputs were")
        return f"Nothing was added to {result.output}: {rejected} rejected.\n{_changes(result)}"
    if result.action == "nothing":
        return f"Nothing to do: {result.output} has it all already.\n{_changes(result)}"
    size = byte_size(result.bytes)
    shards = counted(result.shards, "shard")
    lines = [
        f"Wrote {counted(result.records, 'record')} in {shards} ({size}) to {result.output}",
        *(f"  {name}: {counted(records, 'record')}" for name, records in result.splits.items()),
    ]
    if result.action == "update" or result.removed:
        lines += [f"Removed {counted(result.removed, 'record')}", _changes(result)]
    elif result.action == "append" and result.changes.get("unchanged"):
        lines.append(_changes(result))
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
    if result.version and result.version > 1:
        total = counted(result.total_records, "record")
        lines.append(f"The dataset is at version {result.version}, with {total}.")
    if result.old_versions:
        held = counted(result.old_versions, "old version holds", "old versions hold")
        lines.append(f"{held} {byte_size(result.old_bytes)}.")
    return "\n".join(lines)
