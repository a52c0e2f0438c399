"""`dataprep job-path`."""

from __future__ import annotations

from pathlib import Path

import click

from jobs.cli.command import Result, reported


@click.command("job-path")
@click.argument("job", type=click.Choice(["convert", "train"]))
@reported
def job_path(job: str) -> Result:
    """Print where a spark-submit script is installed."""
    path = str(Path(__file__).resolve().parent.parent / f"{job}.py")
    return Result({"path": path}, path)
