"""What a worker is doing, in shared memory that its parent can read after a crash or a hang."""

from __future__ import annotations

import mmap
import os
import struct
import time
from typing import NamedTuple

_PLACE, _INPUT, _SECONDS = struct.Struct("=q"), struct.Struct("=q256p"), struct.Struct("=d")
_LIMIT_AT, _HEARTBEAT_AT = _INPUT.size, _INPUT.size + _SECONDS.size
_ALL = struct.Struct("=q256pdd")

_memory: bytearray | mmap.mmap = bytearray(_ALL.size)  # Outside a worker, nobody reads it.


class Breadcrumb(NamedTuple):
    """What a worker is doing.

    Attributes:
        place: The number of the hook's current call in its task, or None between calls.
        name: The name of that call's input.
        limit: The seconds that one input may take, or 0 for no limit.
        heartbeat: The worker's latest `time.monotonic()`.
    """

    place: int | None
    name: str
    limit: float
    heartbeat: float


def leave_breadcrumb(place: int | None, name: str = "") -> None:
    """Record which input this process is working on. A `place` of None means none."""
    if place is None:
        _PLACE.pack_into(_memory, 0, -1)
    else:
        _INPUT.pack_into(_memory, 0, place, name.encode("utf-8", "replace"))


def limit_input_time(seconds: float | None) -> None:
    """Ask the parent to kill this process if an input of this task takes over `seconds`."""
    _SECONDS.pack_into(_memory, _LIMIT_AT, seconds or 0)


def beat() -> None:
    _SECONDS.pack_into(_memory, _HEARTBEAT_AT, time.monotonic())


def share(descriptor: int) -> None:
    global _memory
    _memory = mmap.mmap(descriptor, _ALL.size)


def clear(descriptor: int) -> None:
    os.pwrite(descriptor, _ALL.pack(-1, b"", 0, time.monotonic()), 0)


def read(descriptor: int) -> Breadcrumb:
    place, name, *times = _ALL.unpack(os.pread(descriptor, _ALL.size, 0))
    return Breadcrumb(None if place < 0 else place, name.decode(errors="replace"), *times)
