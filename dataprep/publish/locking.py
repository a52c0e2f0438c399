"""One job at a time in an output: a file lock on local disks, a lease on object stores."""

from __future__ import annotations

import contextlib
import fcntl
import json
import logging
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator

from readers.datasets.manifest import STAGING
from readers.errors import DataprepError
from readers.io import storage

_SECONDS_PER_BEAT = 3
_SECONDS_TO_EXPIRE = 20


def _busy(output: str) -> DataprepError:
    return DataprepError(f"Another job is writing to {output}. Wait for it to end, or stop it.")


@contextlib.contextmanager
def locked(output: str) -> Iterator[Callable[[], None]]:
    """Hold the output. Gives a check to call before each change, which raises if it was lost."""
    folder = storage.join(output, STAGING)
    with (_lease if storage.is_remote(output) else _file_lock)(folder, output) as check:
        yield check


@contextlib.contextmanager
def _file_lock(folder: str, output: str) -> Iterator[Callable[[], None]]:
    path, existed = storage.join(folder, "lock"), os.path.isdir(output)
    os.makedirs(folder, exist_ok=True)
    with open(path, "ab") as file:

        def check() -> None:
            # A job that was just ending may have deleted the file that we then locked.
            if not (
                os.path.exists(path) and os.path.samestat(os.stat(path), os.fstat(file.fileno()))
            ):
                raise _busy(output)

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise _busy(output) from None
        check()
        try:
            yield check
        finally:
            with contextlib.suppress(OSError, DataprepError):  # Folders go only if they are empty.
                check()
                os.unlink(path)
                os.rmdir(folder)
                if not existed:
                    os.rmdir(output)


@contextlib.contextmanager
def _lease(folder: str, output: str) -> Iterator[Callable[[], None]]:
    """Leases are numbered, and creating the next one, which only one job can, takes over."""
    fs, inner = storage.filesystem(folder)
    numbers = [
        int(n[6:]) for n in storage.names_in(folder) if n[:6] == "lease-" and n[6:].isdigit()
    ]
    if numbers and _is_held(f"{folder}/lease-{max(numbers)}"):
        raise _busy(output)
    mine = max(numbers, default=0) + 1
    path, job = f"{folder}/lease-{mine}", os.urandom(8).hex()

    def content() -> bytes:
        holder = {"job": job, "machine": _machine(), "pid": os.getpid(), "time": time.time()}
        return json.dumps(holder).encode()

    try:
        fs.pipe_file(f"{inner}/lease-{mine}", content(), mode="create")
    except FileExistsError:
        raise _busy(output) from None

    def check() -> None:
        if storage.is_file(f"{folder}/lease-{mine + 1}") or _holder(path).get("job") != job:
            raise _busy(output)

    def beat() -> None:
        while not ended.wait(_SECONDS_PER_BEAT):
            with contextlib.suppress(OSError, DataprepError):
                check()
                storage.write_atomically(path, content())

    ended = threading.Event()
    heart = threading.Thread(target=beat, daemon=True)
    heart.start()
    try:
        yield check
    finally:
        ended.set()
        heart.join()
        with contextlib.suppress(OSError, DataprepError):
            check()
            for number in (*sorted(numbers), mine):
                storage.remove(f"{folder}/lease-{number}")


def _holder(path: str) -> dict[str, object]:
    try:
        return json.loads(storage.read_bytes(path))
    except (FileNotFoundError, ValueError):
        return {}


def _machine() -> str:
    """Names the set of processes that share our process ids: containers may share a host name."""
    space = os.readlink("/proc/self/ns/pid") if os.path.exists("/proc/self/ns/pid") else ""
    return f"{socket.gethostname()} {space}"


def _is_held(path: str) -> bool:
    holder = _holder(path)
    if holder.get("machine") == _machine() and isinstance(pid := holder["pid"], int):
        try:
            os.kill(pid, 0)
        except ProcessLookupError:
            return False
        except PermissionError:
            pass
    logging.getLogger("dataprep").info("Waiting to see whether the output's last job still runs.")
    for _ in range(_SECONDS_TO_EXPIRE):
        if (now := _holder(path)) != holder or not now:
            return bool(now)
        time.sleep(1)
    return False
