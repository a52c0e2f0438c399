"""Ends a worker and every process that it started, also when its parent was killed.

A worker that is stuck in C code can't notice that its parent has gone. So beside each worker a
shell waits for a line from the parent or for its pipe to close, and then runs this file.
"""

import contextlib
import os
import signal
import sys


def command(worker: int, mark: str) -> list[str]:
    """The guard of a process group's leader, whose environment has the variable `mark`."""
    script = [sys.executable, "-I", "-S", __file__, str(worker), mark]
    return ["/bin/sh", "-c", 'read _; exec "$@"', "dataprep-guard", *script]


def _kill_family(worker: int, mark: str) -> None:
    """Kill the process group and, on Linux, those who left it."""
    family, killed = _marked(mark) | {-worker}, set[int]()
    while family:
        for pid in family:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signal.SIGKILL)
        killed |= family
        family = _marked(mark) - killed  # Some may have forked meanwhile.


def _marked(mark: str) -> set[int]:
    """The processes that inherited the variable, and their descendants."""
    parents, family = {}, set()
    for name in os.listdir("/proc") if os.path.isdir("/proc") else ():
        with contextlib.suppress(OSError, ValueError, IndexError):  # It has ended, or isn't ours.
            with open(f"/proc/{int(name)}/stat", "rb") as file:
                parents[int(name)] = int(file.read().rpartition(b")")[2].split()[1])
            with open(f"/proc/{name}/environ", "rb") as file:
                if f"{mark}=".encode() in file.read():
                    family.add(int(name))
    while children := {pid for pid in parents.keys() - family if parents[pid] in family}:
        family |= children
    return family


if __name__ == "__main__":
    _kill_family(int(sys.argv[1]), sys.argv[2])
