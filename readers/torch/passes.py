"""Counts a dataset's passes, so that each is the next epoch, in all of a loader's workers.

A plain `DataLoader` iterates only its workers' copies of a dataset, and tells the original nothing.
The copies therefore count in shared memory. A *choice* (`set_epoch`, or loading a state) fixes the
epoch of the next pass, and passes are counted from there.
"""

from __future__ import annotations

import multiprocessing
import os
import re
import weakref
from typing import Any

import torch

from readers.errors import DataprepError

# The slots of the shared memory. Each of the latest choices has a tally of its own, so that a
# worker that starts late can't disturb the count of a later choice.
_CHOICE, _FIRST_EPOCH, _RESUMES, _OVERTAKEN, _TALLIES = range(5)
_KEPT_TALLIES = 8
# A tally is one integer, so that it is read and written whole, with no lock. It holds the number of
# passes, and which crews of workers began the last two. Crew 0 is the loader's own process.
_CREW_BITS = 18
_CREWS = 1 << _CREW_BITS


class PassCounter:
    """The passes that one rank has made over a dataset. A worker's copy shares the count."""

    def __init__(self) -> None:
        self._choice = self._first_epoch = 0
        # In a worker: the number of its last pass since the choice, and a pass that doesn't count.
        self._last: int | None = None
        self._is_uncounted = False
        self._share(torch.zeros(_TALLIES + _KEPT_TALLIES, dtype=torch.int64))

    def __getstate__(self) -> dict[str, Any]:
        self.claim()
        return {name: value for name, value in vars(self).items() if name != "_view"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _view=state["_memory"].numpy())
        _COUNTERS.add(self)

    def claim(self) -> None:
        """Take memory of its own in a rank that inherited the dataset, or in a plain copy."""
        is_own = self._owner == os.getpid() and self._memory.is_shared()
        if not is_own and torch.utils.data.get_worker_info() is None:
            self._share(self._memory.clone())
            self._view[self._slot] = _pack(self.passes)

    def _share(self, memory: torch.Tensor) -> None:
        self._memory, self._owner = memory.share_memory_(), os.getpid()
        self._view = self._memory.numpy()
        _COUNTERS.add(self)

    @property
    def _slot(self) -> int:
        return _TALLIES + self._choice % _KEPT_TALLIES

    @property
    def tally(self) -> int:
        """A value that changes whenever a pass begins."""
        return int(self._view[self._slot])

    @property
    def passes(self) -> int:
        """The number of passes that have begun since the last choice."""
        return _unpack(self.tally)[0]

    @property
    def epoch(self) -> int:
        """The epoch that was chosen, or else that of the latest pass."""
        return self._first_epoch + (max(self.passes - 1, 0) if self._last is None else self._last)

    def next_epoch(self, least: int = 0) -> int:
        """Return the epoch of the next pass. `least` applies only if no choice was ever made."""
        return self._first_epoch + self.passes if self._choice else max(self.passes, least)

    def choose(self, epoch: int, *, resumes: bool) -> None:
        """Set the next pass's epoch. `resumes` says that the pass starts from a loaded state."""
        self.claim()
        self._choice, self._first_epoch = self._choice + 1, epoch
        self._view[[self._slot, _FIRST_EPOCH, _RESUMES]] = 0, epoch, resumes
        self._view[_CHOICE] = self._choice

    def count(self, epoch: int) -> None:
        """Count a pass that the loader's own process begins."""
        self.claim()
        if epoch >= self.next_epoch():
            self._view[self._slot] = _pack(epoch - self._first_epoch + 1)

    def choose_in_worker(self, epoch: int, *, counts: bool = True) -> None:
        """Set the epoch of this worker's next pass alone."""
        self._choice, self._first_epoch = self._view[[_CHOICE, _FIRST_EPOCH]].tolist()
        self._last, self._is_uncounted = epoch - self._first_epoch - 1, not counts

    def begin_in_worker(
        self, worker: int, *, is_counted: bool, is_directed: bool, least: int
    ) -> tuple[int, bool]:
        """Count a worker's pass. Return its epoch, and whether the worker missed a loaded state.

        Args:
            worker: The worker's number in its loader.
            is_counted: Whether the loader's process chose and counted the worker's first pass.
            is_directed: Whether it does so for every pass.
            least: As for `next_epoch`.
        """
        # Processes are numbered as they are made, and a loader makes its workers in a row.
        made = re.findall(r"\d+$", multiprocessing.current_process().name)
        crew, missed = (int(made[0]) - worker - 1) % (_CREWS - 1) + 1, False
        if self._last is None:
            number = 0 if is_counted else max(self._join(crew), 0 if self._choice else least)
        elif is_directed or self._view[_CHOICE] != self._choice:
            self._choice, self._first_epoch, missed = self._view[:_OVERTAKEN].tolist()
            number = 0
        else:
            number = self._last + 1
        passes, last_crew, _ = _unpack(self.tally)
        if self._is_uncounted:
            self._is_uncounted = False
        else:
            self._last = number
            if number >= passes:
                self._view[self._slot] = _pack(number + 1, crew, last_crew)
        return self._first_epoch + number, missed

    def _join(self, crew: int) -> int:
        """Return the number of a crew's first pass, which any of its workers may have counted."""
        passes, last, previous = _unpack(self.tally)
        if crew in (last, previous):
            return passes - 1 - (crew != last)
        if 0 < last - crew < _CREWS // 2:
            self._view[_OVERTAKEN] = 1
        return passes

    def check_order(self) -> None:
        """Raise `DataprepError` if passes were counted in another order than they were started."""
        if self._view[_OVERTAKEN]:
            raise DataprepError(
                "Two passes over this dataset started at once, so its ranks may disagree on the "
                "epoch. Use readers.torch.TaskLoader in place of DataLoader."
            )


def _pack(passes: int, last_crew: int = 0, previous_crew: int = 0) -> int:
    return (passes * _CREWS + last_crew) * _CREWS + previous_crew


def _unpack(tally: int) -> tuple[int, int, int]:
    return tally >> 2 * _CREW_BITS, (tally >> _CREW_BITS) % _CREWS, tally % _CREWS


def _claim_all() -> None:
    for counter in list(_COUNTERS):
        counter.claim()


_COUNTERS: weakref.WeakSet[PassCounter] = weakref.WeakSet()
# A forked rank may never touch the dataset before it forks its workers.
os.register_at_fork(before=_claim_all)
