"""The parent's handle on a worker process.

`multiprocessing` won't do. Its workers import the caller's script again, and when one dies its
pools hang or can't tell which task it had.
"""

from __future__ import annotations

import contextlib
import logging
import math
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Mapping
from multiprocessing.connection import Pipe
from pathlib import Path
from typing import Any, NamedTuple

from dataprep.progress import Progress
from dataprep.runtime import breadcrumb, guard, output
from dataprep.runtime.worker import Failure, Reply
from readers.errors import DataprepError

_SECONDS_TO_EXIT = 10
# Our root goes last on the path, for a checkout that was never installed. The worker turns the
# garbage collector on again after its imports, which make no garbage.
_LAUNCH = (
    "import gc, importlib, sys; gc.disable(); _, root, name, *arguments = sys.argv; "
    "sys.path.append(root); importlib.import_module(name).main(*arguments)"
)


class Call(NamedTuple):
    """A request to run `function(shared, item)`. A worker gets the pickled `shared` only once."""

    function: Callable[[Any, Any], Any]
    shared: bytes
    item: Any


class Crash(NamedTuple):
    """How a worker ended, such as "was ended by SIGSEGV", and the place of the input it was on."""

    how: str
    place: int | None
    timed_out: bool = False


class Worker:
    """One worker process. It and all processes that it starts end when this process does.

    Args:
        name: Goes before each line that the worker prints.
        environment: Variables to add. By default they keep numeric libraries to one thread.
        timeout: The seconds without a heartbeat after which the worker counts as frozen.
        preload: Modules that the worker imports while it waits for its first call.
    """

    def __init__(
        self,
        name: str = "",
        environment: Mapping[str, str] | None = None,
        timeout: float = math.inf,
        preload: tuple[str, ...] = (),
    ) -> None:
        self.name, self._timeout, self._preload = name, timeout, preload
        one_thread = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1")}
        self._environment = one_thread if environment is None else environment
        self._lock = threading.RLock()
        self._killed = False
        self._memory = tempfile.TemporaryFile()  # noqa: SIM115
        self._journal = tempfile.TemporaryFile()  # noqa: SIM115
        self._start()

    def _start(self) -> None:
        self.connection, theirs = Pipe()
        self._shared: bytes | None = None
        mark = f"DATAPREP_WORKER_{uuid.uuid4().hex}"
        descriptors = (theirs.fileno(), self._memory.fileno(), self._journal.fileno())
        breadcrumb.clear(self._memory.fileno())
        root = str(Path(__file__).resolve().parents[2])
        # -P keeps the working folder, with its own `trainer.py` or `jobs/`, off the path.
        command = [sys.executable, "-P", "-c", _LAUNCH, root, "dataprep.runtime.worker"]
        with theirs:
            self._process = subprocess.Popen(
                [*command, *map(str, descriptors), *self._preload],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=descriptors,
                env={**output.quiet_settings(), **os.environ, **self._environment, mark: "1"},
                process_group=0,  # Ctrl-C goes to the parent alone, which then ends the worker.
            )
        assert self._process.stdout is not None
        self._guard = subprocess.Popen(
            guard.command(self._process.pid, mark),
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
            # If we die, a pipe with no reader would end the hook's subprocess before the worker.
            pass_fds=[self._process.stdout.fileno()],
        )
        self._relay = threading.Thread(target=self._relay_output, daemon=True)
        self._relay.start()
        if self.name:
            log = logging.getLogger("dataprep")
            log.info("Started %s as process %d.", self.name, self._process.pid)

    def _relay_output(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as lines:
            output.relay(lines, f"[{self.name}] " if self.name else "")

    def send(self, call: Call, *, again: bool = False) -> None:
        """Start `call` in the worker. With `again`, it repeats a crashed call from a `journal`."""
        if not again:
            self._journal.truncate(0)
        path = [os.path.abspath(folder) for folder in sys.path]
        shared = None if call.shared == self._shared else call.shared
        message = (path, shared, pickle.dumps((call.function, call.item)), again)
        self._shared = call.shared
        breadcrumb.clear(self._memory.fileno())
        self._place: int | None = None
        self._seconds_on_input, self._checked = 0.0, time.monotonic()
        with contextlib.suppress(OSError):  # `check` reports its death.
            self.connection.send(message)

    def check(self) -> Reply | Failure | Progress | Crash | None:
        """Return the running call's next message without waiting. A `Crash` ends the process."""
        # A process that the worker forked may keep the pipe open, so its end is not the only sign.
        ended = self._process.poll() is not None
        try:
            message = self.connection.recv_bytes() if self.connection.poll() else None
        except (EOFError, OSError):
            message, ended = None, True
        if message is not None:
            news = pickle.loads(message)
            if isinstance(news, Failure):
                self._shared = None  # Perhaps that is what failed.
            return news
        crash = self._death() if ended else self._overdue()
        if crash is not None:
            self._end()
        return crash

    def _death(self) -> Crash:
        status = self._wait()
        if status >= 0:
            how = f"exited with status {status}"
        else:
            hint = ", perhaps for lack of memory" if -status == signal.SIGKILL else ""
            how = f"was ended by {signal.Signals(-status).name}{hint}"
        return Crash(how, breadcrumb.read(self._memory.fileno()).place)

    def _overdue(self) -> Crash | None:
        crumb, now = breadcrumb.read(self._memory.fileno()), time.monotonic()
        elapsed, self._checked = now - self._checked, now
        if now - crumb.heartbeat > self._timeout:
            return Crash(f"has been frozen for {self._timeout:g} seconds (--worker-timeout)", None)
        if crumb.place is None:
            return None
        same = crumb.place == self._place
        self._place = crumb.place
        self._seconds_on_input = self._seconds_on_input + elapsed if same else 0
        if 0 < crumb.limit < self._seconds_on_input:
            return Crash(
                f"took over {crumb.limit:g} s (--input-timeout)", crumb.place, timed_out=True
            )
        return None

    @property
    def input_in_hand(self) -> str:
        return breadcrumb.read(self._memory.fileno()).name

    def restart(self) -> None:
        with self._lock:
            if self._killed:
                raise DataprepError("The job was stopped.")
            self._end()
            self.connection.close()
            self._start()

    def kill(self) -> None:
        """End the worker at once, and forbid a restart. Any thread may call this."""
        with self._lock:
            self._killed = True
            self._end()

    def close(self) -> None:
        """Let the process end by itself, which runs the hook's exit handlers."""
        self.connection.close()
        self._wait()
        self.kill()
        self._memory.close()
        self._journal.close()

    def _wait(self) -> int:
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self._process.wait(_SECONDS_TO_EXIT)
        self._process.kill()
        return self._process.wait()

    def _end(self) -> None:
        """Kill the worker and all that it started, and relay their last lines of output."""
        with self._lock:
            if self._guard.returncode is None:
                self._guard.communicate(b"\n")
                self._process.kill()
                self._process.wait()
                self._relay.join(_SECONDS_TO_EXIT)


def usable_cores() -> int:
    """Count the cores that this process may run on, within its container's CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([cores or 1, *cpu_quotas(Path("/sys/fs/cgroup"), Path("/proc/self/cgroup"))])


def cpu_quotas(root: Path, membership: Path) -> list[int]:
    """Return the CPU limits, in whole cores, of this process's control group and its parents."""
    own = Path()
    with contextlib.suppress(OSError):
        own = Path(membership.read_text().partition("0::/")[2].partition("\n")[0])
    places = [[root / group / "cpu.max"] for group in (own, *own.parents)]
    places.append([root / "cpu" / f"cpu.cfs_{name}_us" for name in ("quota", "period")])  # v1
    quotas = []
    for files in places:
        with contextlib.suppress(OSError, ValueError):  # No such controller, or "max".
            quota, period = map(int, " ".join(file.read_text() for file in files).split())
            quotas.append(math.ceil(quota / period))
    return [quota for quota in quotas if quota > 0]
