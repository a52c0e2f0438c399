"""Lets one job at a time write to an output, by a lease in its staging folder.

A file lock alone won't do. Stores have none, and a FUSE or network mount may grant one that other
machines never see, with no way to tell. So every job takes the lease. Where there are file locks it
takes one too, which settles at once what a lease takes seconds to show: whether a job of the same
machine still runs.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import logging
import os
import re
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from readers.datasets.manifest import STAGING
from readers.errors import DataprepError, OutputExistsError
from readers.io import owned, storage

_SECONDS_PER_BEAT = 3
_SECONDS_TO_EXPIRE = 20
_LOCK = "lock"
_LEASE = re.compile(r"lease-([0-9]+)(-[0-9a-f]+)?")
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")

_log = logging.getLogger("dataprep")


class BusyError(DataprepError):
    """Another job holds the output."""

    kind = "busy"


def _busy(output: str) -> BusyError:
    return BusyError(f"Another job is writing to {output}. Wait for it to end, or stop it.")


@contextlib.contextmanager
def locked(output: str) -> Iterator[Callable[[], None]]:
    """Hold the output for the block, or raise `BusyError`.

    Yields a function to call before each change, which raises if another job has taken over.
    """
    owned.check_inside(output, [f"{STAGING}/{_LOCK}"])
    folder = storage.join(output, STAGING)
    is_new = not (storage.is_remote(output) or os.path.isdir(output))
    storage.make_folder(folder)
    try:
        with _file_lock(folder, output) as lock, _lease(folder, output, lock) as check:
            yield check
    finally:
        storage.remove_empty_folder(folder)
        if is_new:
            storage.remove_empty_folder(output)


@contextlib.contextmanager
def _file_lock(folder: str, output: str) -> Iterator[str | None]:
    """Take the folder's file lock and yield a name for it, or None where there are no locks."""
    if storage.is_remote(folder):
        yield None
        return
    path = storage.join(folder, _LOCK)
    if os.path.islink(path) or (os.path.exists(path) and os.path.getsize(path)):
        raise OutputExistsError(f"{path} is not dataprep's, which needs that name. Move it away.")
    with open(path, "ab") as file:
        name = None
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            status = os.fstat(file.fileno())
            kernel = _BOOT_ID.read_text().strip() if _BOOT_ID.exists() else socket.gethostname()
            name = f"{kernel} {status.st_dev} {status.st_ino}"
        except BlockingIOError:
            raise _busy(output) from None
        except OSError:
            pass  # The mount has no locks.
        try:
            yield name
        finally:
            with contextlib.suppress(OSError):
                file.close()  # NFS and FUSE would keep an open file under another name.
                owned.remove_files(folder, [_LOCK])


@contextlib.contextmanager
def _lease(folder: str, output: str, lock: str | None) -> Iterator[Callable[[], None]]:
    """Keep rewriting a lease file for the block. `lock` names the file lock that this job holds.

    A lease needs no exclusive create, which some stores lack. Each job writes its own lease and
    then looks for others. Of two that start together, at least one sees the other, and gives up. A
    job that takes over from a silent one has a higher number.
    """

    def list_leases() -> dict[str, int]:
        matches = map(_LEASE.fullmatch, storage.names_in(folder))
        return {match[0]: int(match[1]) for match in matches if match}

    earlier = list_leases()
    if _any_is_held([storage.join(folder, name) for name in earlier], lock):
        raise _busy(output)
    number = max(earlier.values(), default=0) + 1
    name = f"lease-{number}-{os.urandom(8).hex()}"

    def renew() -> None:
        holder = {"machine": _machine(), "pid": os.getpid(), "lock": lock, "time": time.time()}
        storage.write_bytes(storage.join(folder, name), json.dumps(holder).encode())

    def check() -> None:
        now = list_leases()
        if name not in now or max(now.values()) > number:
            raise _busy(output)

    def beat() -> None:
        while not ended.wait(_SECONDS_PER_BEAT):
            with contextlib.suppress(OSError, DataprepError):
                check()
                renew()

    ended = threading.Event()
    heart = threading.Thread(target=beat, daemon=True)
    try:
        renew()
        if list_leases().keys() - {name, *earlier}:
            raise _busy(output)
        owned.remove_files(folder, earlier)
        heart.start()
        yield check
    finally:
        ended.set()
        if heart.is_alive():
            heart.join()
        with contextlib.suppress(OSError):
            owned.remove_files(folder, [name])


def _read_lease(path: str) -> bytes | None:
    try:
        return storage.read_bytes(path)
    except FileNotFoundError:
        return None


def _machine() -> str:
    """Name the set of processes that share our process ids: containers may share a host name."""
    space = os.readlink("/proc/self/ns/pid") if os.path.exists("/proc/self/ns/pid") else ""
    return f"{socket.gethostname()} {space}"


def _has_ended(lease: bytes, lock: str | None) -> bool:
    """Return True if a lease's job held the file lock that we now hold, or its process is gone."""
    try:
        holder = json.loads(lease)
        if lock is not None and holder.get("lock") == lock:
            return True
        if holder["machine"] == _machine():
            os.kill(holder["pid"], 0)
    except ProcessLookupError:
        return True
    except (ValueError, KeyError, PermissionError):  # It is being written, or is another user's.
        pass
    return False


def _any_is_held(paths: Iterable[str], lock: str | None) -> bool:
    """Watch the leases until one is renewed, or all have been silent for too long."""
    leases = {path: text for path in paths if (text := _read_lease(path)) is not None}
    seen = {path: text for path, text in leases.items() if not _has_ended(text, lock)}
    if seen:
        _log.info("Waiting to see whether the output's last job still runs.")
    for _ in range(_SECONDS_TO_EXPIRE):
        now = {path: text for path in seen if (text := _read_lease(path)) is not None}
        if not now or not now.items() <= seen.items():
            return bool(now)
        time.sleep(1)
    return False
