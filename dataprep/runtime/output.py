"""Passes on what workers print, and keeps libraries' start-up lines out unless `--debug` is on."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import tempfile
from collections.abc import Iterable
from types import ModuleType

from readers.errors import require

_DEBUG = "DATAPREP_DEBUG"
# TensorFlow prints these before it reads its log level.
_START_UP_LINE = re.compile(
    rb"WARNING: All log messages before absl::InitializeLog"
    rb"|I\d{4} [\d:.]+ +\d+ (port|cudart_stub|cpu_feature_guard)\.cc:"
)


def set_debug(debug: bool) -> None:
    """Show libraries' start-up lines, here and in child processes, if `debug` is true."""
    if debug:
        os.environ[_DEBUG] = "1"


def is_debug() -> bool:
    return bool(os.environ.get(_DEBUG))


def quiet_settings() -> dict[str, str]:
    """Return the environment variables that silence TensorFlow's own log.

    That log calls a missing GPU an error, and real errors arrive as exceptions.
    """
    level = "TF_CPP_MIN_LOG_LEVEL"
    return {} if is_debug() or level in os.environ else {level: "3"}


def relay(lines: Iterable[bytes], prefix: str = "") -> None:
    """Copy output to stderr: what a worker prints is a log, not the result."""
    for line in lines:
        if is_debug() or not _START_UP_LINE.match(line):
            with contextlib.suppress(OSError, ValueError):  # stderr may be closed.
                sys.stderr.write(f"{prefix}{line.decode(errors='replace').rstrip()}\n")
                sys.stderr.flush()


def import_quietly(module: str, extra: str) -> ModuleType:
    """Import `module` as `require` does, hiding the lines that TensorFlow's C++ writes."""
    if module in sys.modules or is_debug():
        return require(module, extra)
    settings, stderr = quiet_settings(), os.dup(2)
    with tempfile.TemporaryFile() as caught:
        os.environ.update(settings)
        os.dup2(caught.fileno(), 2)
        try:
            return require(module, extra)
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
            for name in settings:
                del os.environ[name]
            caught.seek(0)
            relay(caught)
