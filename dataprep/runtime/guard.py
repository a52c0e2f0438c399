"""Ends a worker and every process that it started, also when its parent was killed.

A worker that is stuck in C code can't notice that its parent has gone. So beside each worker a
shell waits for a line from the parent or for its pipe to close, and then runs this file.

The worker must die first. If a hook's subprocess died before it, the hook would take the cut output
for a result, and the worker would save that task as finished.
"""

import contextlib
import os
import signal
import sys


def command(worker: int, mark: str) -> list[str]:
    """Return the guard's command for a process group's leader that has the variable `mark`."""
    script = [sys.executable, "-I", "-S", __file__, str(worker), mark]
    return ["/bin/sh", "-c", 'read _; exec "$@"', "dataprep-guard", *script]


def _kill_family(worker: int, mark: str) -> None:
    """Kill the worker, then its process group and, on Linux, the processes that left the group."""
    # They are found first, since the worker's death cuts the line of descent.
    family, killed = [worker, -worker, *_marked(mark)], set[int]()
    while family:
        for pid in family:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signal.SIGKILL)
        killed.update(family)
        family = [*_marked(mark) - killed]  # Some may have forked meanwhile.


def _marked(mark: str) -> set[int]:
    """Find the processes that inherited the variable `mark`, and their descendants."""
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
