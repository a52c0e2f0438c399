"""What every subcommand shares: `--json`, `--debug`, reader options, logs and failures."""

from __future__ import annotations

import contextlib
import errno
import functools
import gc
import itertools
import json
import logging
import math
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import MISSING
from typing import Any, NamedTuple

import click

from dataprep.display import StderrHandler, printable
from dataprep.runtime.output import set_debug
from readers.errors import DataprepError
from readers.options import Declaration, declarations
from readers.redaction import without_logins

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


class Result(NamedTuple):
    """A command's outcome: `fields` for `--json`, `text` for people."""

    fields: dict[str, Any]
    text: str
    failed: bool = False


def reported(run: Callable[..., Result]) -> Callable[..., None]:
    """Turn a function that returns a `Result` into a command's body. Goes below its options."""

    @click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object.")
    @click.option("--debug", is_flag=True, help="Show the whole traceback of a failure.")
    @functools.wraps(run)
    def command(as_json: bool, debug: bool, **options: Any) -> None:
        _log_to_stderr()
        set_debug(debug)
        # Listing files, importing TensorFlow and tracing a model make many objects, few in cycles.
        gc.set_threshold(50_000)
        started = time.monotonic()
        try:
            # What the user's code prints must not get between the result and its reader.
            with contextlib.redirect_stdout(sys.stderr):
                result = run(**options)
        except click.ClickException as error:
            _report_usage(error, as_json)
            raise
        except (Exception, KeyboardInterrupt) as error:
            if debug:
                raise
            message = _explain(error)
            click.echo(f"Error: {printable(message)}", err=True)
            if as_json:
                click.echo(json.dumps({"error": message, "kind": _kind(error)}))
            sys.exit(130 if isinstance(error, KeyboardInterrupt) else 1)
        fields = {**result.fields, "duration_seconds": round(time.monotonic() - started, 3)}
        if result.failed:
            fields.setdefault("kind", "check_failed")
        click.echo(json.dumps(_finite(fields)) if as_json else printable(result.text))
        if result.failed:
            sys.exit(1)

    return command


class JsonGroup(click.Group):
    """A group whose commands answer `--json` even when their arguments can't be parsed."""

    def invoke(self, ctx: click.Context) -> Any:
        as_json = "--json" in itertools.takewhile("--".__ne__, ctx.args)
        try:
            return super().invoke(ctx)
        except click.ClickException as error:
            _report_usage(error, as_json)
            raise


def _report_usage(error: click.ClickException, as_json: bool) -> None:
    """Print a usage error's JSON object once, however many groups the error passes through."""
    if as_json and not hasattr(error, "reported"):
        error.reported = True  # type: ignore[attr-defined]
        click.echo(json.dumps({"error": error.format_message(), "kind": "usage"}))


def _kind(error: BaseException) -> str:
    """Return an error's kind. Schedulers branch on the kinds, so they never change."""
    if isinstance(error, DataprepError):
        return error.kind
    if isinstance(error, KeyboardInterrupt):
        return "interrupted"
    return "io" if isinstance(error, OSError) else "unexpected"


def _explain(error: BaseException) -> str:
    notes = "".join(f"\n{note}" for note in getattr(error, "__notes__", ()))
    if isinstance(error, KeyboardInterrupt):
        return f"Interrupted.{notes}"
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return f"{error}. Make room there, or write to another disk.{notes}"
    if isinstance(error, DataprepError | OSError):
        return f"{error}{notes}"
    return without_logins(f"{type(error).__name__}: {error}{notes}\nRun with --debug to see where.")


def _finite(value: Any) -> Any:
    """Replace each NaN and infinity, which JSON lacks, with text."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _log_to_stderr() -> None:
    logger = logging.getLogger("dataprep")
    logger.handlers = [StderrHandler()]
    logger.setLevel(logging.INFO)
    logger.propagate = False


def key_values(ctx: click.Context, option: click.Parameter, pairs: Iterable[str]) -> dict[str, str]:
    """Parse a repeatable KEY=VALUE option, as its click callback."""
    values = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not equals:
            raise click.BadParameter("write it as KEY=VALUE")  # It may be a password.
        values[key.strip()] = value
    return values


def stacked(*options: Decorator) -> Decorator:
    """Combine click decorators into one, which lists the options in the order given."""

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


with_workers = click.option(
    "--workers",
    type=click.IntRange(1),
    help="The number of worker processes.  [default: one per core]",
)


def with_declared_options(options: type) -> Decorator:
    """Add a flag for each option that a dataclass declares. One that isn't given is None."""
    return stacked(*itertools.starmap(_declared_option, declarations(options).items()))


def _declared_option(name: str, declared: Declaration) -> Decorator:
    flag, text, default = name.replace("_", "-"), declared.help, declared.default
    settings: dict[str, Any] = {"required": True} if default is MISSING else {}
    if declared.type is bool:
        settings = {"is_flag": True, "default": None}
        flag += "" if default is False else f"/--no-{flag}"
    else:
        choice = declared.choices and click.Choice(declared.choices, case_sensitive=False)
        settings |= {"type": choice or declared.type, "multiple": declared.is_repeatable}
        if isinstance(default, str | int | float) and "[default" not in text:
            text += f"  [default: {default}]"
    spellings = (f"--{flag}", *declared.aliases)
    return click.option(*spellings, name, metavar=declared.metavar, help=text, **settings)


def with_reader_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add `--reader`, `--reader-option` and `--columns`. Goes above `reported`.

    The command gets them as one dict, `reader_options`, for `open_reader(uri, **reader_options)`.
    """

    @click.option("--reader", metavar="NAME", help="The reader, where the source doesn't tell.")
    @click.option(
        "--reader-option",
        "reader_options",
        metavar="KEY=VALUE",
        multiple=True,
        callback=key_values,
        help="An option for the reader. Repeatable.",
    )
    @click.option("--columns", metavar="A,B", help="Read only these columns of a table.")
    @functools.wraps(command)
    def gather(
        reader: str | None, reader_options: dict[str, Any], columns: str | None, **rest: Any
    ) -> Any:
        options = {key.replace("-", "_"): value for key, value in reader_options.items()}
        if reader:
            options["reader"] = reader
        if columns:
            options["columns"] = [name.strip() for name in columns.split(",")]
        return command(reader_options=options, **rest)

    return gather
