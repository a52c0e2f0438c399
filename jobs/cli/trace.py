"""`dataprep trace`."""

from __future__ import annotations

import click

from jobs.cli.command import Result, reported

_MOST_SHOWN = 10


@click.command()
@click.argument("data")
@click.argument("number", metavar="N", type=click.IntRange(0))
@reported
def trace(data: str, number: int) -> Result:
    """Name the input that record N of a dataset came from. Records are counted from 0."""
    from dataprep.history import trace as tracing
    from readers.datasets.dataset import DatasetReader
    from readers.datasets.origin import describe_origin

    found = tracing.trace(DatasetReader(data), number)
    names = [
        f"row {one.row} of {one.source}" if one.name is None else f"{one.name} in {one.source}"
        for one in found.inputs[:_MOST_SHOWN]
    ]
    if found.input_count > _MOST_SHOWN:
        names.append(f"and {found.input_count - _MOST_SHOWN:,} more")
    lines = [
        ("record", f"{number}, which is number {found.number_in_shard} of {found.shard}"),
        ("input" if found.input_count == 1 else "from among", f"\n{'':17}".join(names)),
        *describe_origin(found.origin),
    ]
    fields = {"record": number, **found._asdict(), "inputs": [i._asdict() for i in found.inputs]}
    return Result(fields, "\n".join(f"{label + ':':17}{text}" for label, text in lines))
