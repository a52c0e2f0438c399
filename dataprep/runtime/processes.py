"""Starts our own modules in fresh Python processes."""

from __future__ import annotations

import os
import signal
import sys
from pathlib import Path

# -P keeps the working folder, with its own `trainer.py` or `jobs/`, off the child's path. Our
# root goes last, for a checkout that was never installed.
_LAUNCH = (
    "import runpy, sys; sys.path.append(sys.argv.pop(1)); "
    "runpy.run_module(sys.argv.pop(1), run_name='__main__', alter_sys=True)"
)


def module_command(module: str, *arguments: str) -> list[str]:
    """The command line that runs `module` of this very installation as a script."""
    root = str(Path(__file__).resolve().parents[2])
    return [sys.executable, "-P", "-c", _LAUNCH, root, module, *arguments]


def describe_exit(status: int) -> str:
    """A `Popen.returncode` in words."""
    if status >= 0:
        return f"exited with status {status}"
    hint = ", perhaps for lack of memory" if -status == signal.SIGKILL else ""
    return f"was ended by {signal.Signals(-status).name}{hint}"


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
