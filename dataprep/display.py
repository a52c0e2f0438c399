"""Shows progress on stderr, and escapes users' text so that a terminal can print it safely."""

from __future__ import annotations

import contextlib
import datetime
import logging
import math
import re
import sys
import time
from collections.abc import Iterator

from dataprep.progress import OnProgress, Progress
from readers.wording import counted

_SECONDS_BETWEEN_LINES = 5
# Control characters but tab and newline, direction overrides, and bytes that weren't UTF-8.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Replace the characters that a terminal would act on with their escape sequences."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


class StderrHandler(logging.Handler):
    """Prints log records to the `sys.stderr` of the moment, which a progress bar redirects."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.title()}: " if record.levelno >= logging.WARNING else ""
        print(prefix + printable(record.getMessage()), file=sys.stderr, flush=True)


@contextlib.contextmanager
def show_if_watched(progress: OnProgress | None) -> Iterator[OnProgress | None]:
    """Provide `progress` or, without one, show progress and the log in a terminal or a notebook."""
    if progress is not None or not (sys.stderr.isatty() or "ipykernel" in sys.modules):
        yield progress
        return
    log = logging.getLogger("dataprep")
    with contextlib.ExitStack() as stack:
        if not log.hasHandlers():
            log.addHandler(handler := StderrHandler())
            stack.callback(log.removeHandler, handler)
        if log.level == logging.NOTSET:
            log.setLevel(logging.INFO)
            stack.callback(log.setLevel, logging.NOTSET)
        yield stack.enter_context(show_progress())


class _RateMeter:
    """Measures each stage's rate from its first report on, so resumed work doesn't inflate it."""

    def __init__(self) -> None:
        self._starts: dict[str, tuple[float, int]] = {}

    def describe(self, progress: Progress) -> str:
        """Return text such as "1,200 of 5,000 records, 400/s, 0:00:10 left"."""
        stage, done, total, unit = progress
        since, before = self._starts.setdefault(stage, (time.monotonic(), done))
        noun = unit.removesuffix("s")
        text = counted(done, noun) if total is None else f"{done:,} of {counted(total, noun)}"
        if done > before:
            rate = (done - before) / (time.monotonic() - since)
            text += f", {rate:,.0f}/s"
            if total is not None and done < total:
                text += f", {datetime.timedelta(seconds=round((total - done) / rate))} left"
        return text


@contextlib.contextmanager
def show_progress() -> Iterator[OnProgress]:
    """Provide a progress callback that draws a bar on a terminal, and prints lines elsewhere."""
    if not sys.stderr.isatty():
        with _plain_lines() as update:
            yield update
        return
    from rich import progress as rich
    from rich.console import Console

    pace = _RateMeter()
    columns = (
        rich.TextColumn("{task.description}", markup=False),
        rich.BarColumn(20),
        rich.TextColumn("{task.fields[pace]}", markup=False),
    )
    with rich.Progress(*columns, console=Console(stderr=True), transient=True) as bars:
        bar = bars.add_task("Starting", total=None, pace="")

        def move(progress: Progress) -> None:
            stage, done, total, _ = progress
            text = pace.describe(progress)
            bars.update(bar, description=stage, completed=done, total=total, pace=text)

        yield move


@contextlib.contextmanager
def _plain_lines() -> Iterator[OnProgress]:
    """Provide a callback that prints a line every few seconds, and the last one on success."""
    pace = _RateMeter()
    shown_at, unshown = -math.inf, ""

    def update(progress: Progress) -> None:
        nonlocal shown_at, unshown
        unshown = f"{progress.stage}: {pace.describe(progress)}"
        if time.monotonic() - shown_at >= _SECONDS_BETWEEN_LINES:
            print(unshown, file=sys.stderr, flush=True)
            shown_at, unshown = time.monotonic(), ""

    yield update
    if unshown:
        print(unshown, file=sys.stderr, flush=True)
