"""What the user's function has returned in a task, kept in a file that outlives the worker.

It is kept only once a task has lost a worker. The next worker takes those results from here, so
the first call that it really makes is the one that crashed. A function that leaks memory thus gets
further each time, and an input is blamed only if it also crashes a fresh process.
"""

from __future__ import annotations

import io
import itertools
import os
import pickle
import struct
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from readers.errors import DataprepError

_HEADER = struct.Struct("=qq")  # The call's place in its task, and the size of its entry.


class UsageLog(Protocol):
    """The record of what user code has read. A call that is replayed must still add to it."""

    def so_far(self) -> dict[str, str]:
        """Return all entries, in the order of first use."""

    def adopt(self, used: Mapping[str, str]) -> None:
        """Add the entries of another process."""


class Journal:
    """The results of one task's calls, in the open file `descriptor`."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._end, self._usage_kept = descriptor, 0, 0
        self._entries: dict[int, tuple[int, int]] = {}
        total = os.fstat(descriptor).st_size
        while len(header := os.pread(descriptor, _HEADER.size, self._end)) == _HEADER.size:
            place, size = _HEADER.unpack(header)
            if self._end + _HEADER.size + size > total:  # The worker died while it wrote this.
                break
            self._entries[place] = size, self._end + _HEADER.size
            self._end += _HEADER.size + size
        os.ftruncate(descriptor, self._end)

    def call(self, place: int, function: Callable[[], Any], given: Any, usage: UsageLog) -> Any:
        """Call `function`, whose input is `given`, or replay what an earlier worker recorded."""
        # A row's value keeps its column's type only if the very object comes back.
        own = given if type(given) is dict else {}
        if place in self._entries:
            entry = os.pread(self._descriptor, *self._entries[place])
            result, used = _Unpickler(entry, own).load()
            usage.adopt(used)
        else:
            names = {id(v): name for name, v in own.items() if not isinstance(v, list | dict)}
            result = _outcome(function)
            self._add(place, result, names, usage.so_far())
        if isinstance(result, DataprepError):
            raise result
        return result

    def _add(self, place: int, result: Any, names: dict[int, str], used: dict[str, str]) -> None:
        used = dict(itertools.islice(used.items(), self._usage_kept, None))
        try:
            _Pickler(entry := io.BytesIO(), names).dump((result, used))
        except (pickle.PicklingError, TypeError, AttributeError):
            return  # It will be called again.
        data = _HEADER.pack(place, entry.tell()) + entry.getvalue()
        with open(self._descriptor, "r+b", closefd=False) as file:
            file.seek(self._end)
            self._end += file.write(data)
        self._usage_kept += len(used)


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, names: dict[int, str]) -> None:
        super().__init__(file)
        self._names = names

    def persistent_id(self, value: Any) -> str | None:
        return self._names.get(id(value))


class _Unpickler(pickle.Unpickler):
    def __init__(self, entry: bytes, row: dict[str, Any]) -> None:
        super().__init__(io.BytesIO(entry))
        self._row = row

    def persistent_load(self, name: str) -> Any:
        return self._row[name]


def _outcome(function: Callable[[], Any]) -> Any:
    try:
        return function()
    except DataprepError as error:
        return error


# In a worker that runs a task again.
current: Journal | None = None
