"""One job at a time in an output: a file lock on local disks, a lease everywhere else."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import json
import logging
import os
import re
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator

from readers.datasets.manifest import STAGING
from readers.errors import DataprepError
from readers.io import storage

_SECONDS_PER_BEAT = 3
_SECONDS_TO_EXPIRE = 20
_LEASE = re.compile(r"lease-([0-9]+)(-[0-9a-f]+)?")
# What mounts that have no locks answer.
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EINVAL)

_log = logging.getLogger("dataprep")


class BusyError(DataprepError):
    """Another job holds the output."""

    kind = "busy"


def _busy(output: str) -> BusyError:
    return BusyError(f"Another job is writing to {output}. Wait for it to end, or stop it.")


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

        held: contextlib.AbstractContextManager[Callable[[], None]] = contextlib.nullcontext(check)
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise _busy(output) from None
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            held = _lease(folder, output)
        check()
        try:
            with held as check_held:
                yield check_held
        finally:
            with contextlib.suppress(OSError, DataprepError):  # Folders go only if they are empty.
                check()
                os.unlink(path)
                os.rmdir(folder)
                if not existed:
                    os.rmdir(output)


@contextlib.contextmanager
def _lease(folder: str, output: str) -> Iterator[Callable[[], None]]:
    """A file that its job keeps rewriting. It needs no exclusive create, which some stores lack.

    Each job writes its own lease and then looks for others. Of two that start together, at least
    one sees the other, and gives up. A job that takes over from a silent one has a higher number.
    """

    def leases() -> dict[str, int]:
        matches = map(_LEASE.fullmatch, storage.names_in(folder))
        return {storage.join(folder, match[0]): int(match[1]) for match in matches if match}

    earlier = leases()
    if _any_is_held(earlier):
        raise _busy(output)
    number = max(earlier.values(), default=0) + 1
    path = storage.join(folder, f"lease-{number}-{os.urandom(8).hex()}")

    def renew() -> None:
        holder = {"machine": _machine(), "pid": os.getpid(), "time": time.time()}
        storage.write_bytes(path, json.dumps(holder).encode())

    storage.make_folder(folder)
    renew()
    if leases().keys() - {path, *earlier}:
        storage.remove(path)
        raise _busy(output)
    for silent in earlier:
        storage.remove(silent)

    def check() -> None:
        now = leases()
        if path not in now or max(now.values()) > number:
            raise _busy(output)

    def beat() -> None:
        while not ended.wait(_SECONDS_PER_BEAT):
            with contextlib.suppress(OSError, DataprepError):
                check()
                renew()

    ended = threading.Event()
    heart = threading.Thread(target=beat, daemon=True)
    heart.start()
    try:
        yield check
    finally:
        ended.set()
        heart.join()
        with contextlib.suppress(OSError):
            storage.remove(path)


def _content(path: str) -> bytes | None:
    try:
        return storage.read_bytes(path)
    except FileNotFoundError:
        return None


def _machine() -> str:
    """Names the set of processes that share our process ids: containers may share a host name."""
    space = os.readlink("/proc/self/ns/pid") if os.path.exists("/proc/self/ns/pid") else ""
    return f"{socket.gethostname()} {space}"


def _has_ended(content: bytes) -> bool:
    """Whether a lease is that of a process of this machine that is gone."""
    try:
        holder = json.loads(content)
        if holder["machine"] == _machine():
            os.kill(holder["pid"], 0)
    except ProcessLookupError:
        return True
    except (ValueError, PermissionError):  # It is being written, or is another user's.
        pass
    return False


def _any_is_held(leases: Iterable[str]) -> bool:
    """Watch the leases until one is renewed, or all have been silent for too long."""
    seen = {path: _content(path) for path in leases}
    seen = {path: text for path, text in seen.items() if text is not None and not _has_ended(text)}
    if seen:
        _log.info("Waiting to see whether the output's last job still runs.")
    for _ in range(_SECONDS_TO_EXPIRE):
        now = {path: text for path in seen if (text := _content(path)) is not None}
        if not now or not now.items() <= seen.items():
            return bool(now)
        time.sleep(1)
    return False
