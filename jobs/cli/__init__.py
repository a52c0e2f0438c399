"""The `dataprep` command. Each subcommand's module imports what it runs only when it runs."""

from __future__ import annotations

import gc
import pkgutil
import sys
from typing import Any

import click

from jobs.cli.command import JsonGroup

_COMMANDS = {
    "convert": "jobs.cli.convert:convert",
    "inspect": "jobs.cli.datasets:inspect",
    "head": "jobs.cli.datasets:head",
    "verify": "jobs.cli.datasets:verify",
    "trace": "jobs.cli.trace:trace",
    "versions": "jobs.cli.versions:versions",
    "restore": "jobs.cli.versions:restore",
    "stats": "jobs.cli.stats:stats",
    "report": "jobs.cli.stats:report",
    "compare": "jobs.cli.stats:compare",
    "export": "jobs.cli.stats:export",
    "train": "jobs.cli.train:train",
    "evaluate": "jobs.cli.train:evaluate",
    "predict": "jobs.cli.train:predict",
    "k8s": "jobs.cli.k8s:k8s",
    "job-path": "jobs.cli.job_path:job_path",
}


class _Commands(JsonGroup):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().__call__(*args, **kwargs)
        finally:
            # Collecting garbage at exit takes a tenth of a short command. Only training needs it,
            # since a model's code runs in this process and may leave files unclosed.
            if "tensorflow" not in sys.modules:
                gc.freeze()

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return pkgutil.resolve_name(_COMMANDS[cmd_name]) if cmd_name in _COMMANDS else None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="dataprep-recordio")
def main() -> None:
    """Turn tarballs and tables into sharded RecordIO or TFRecord, and train on them."""
