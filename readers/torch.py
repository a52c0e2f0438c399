"""Any reader as a PyTorch `IterableDataset`, divided among ranks and loader workers.

An epoch is a sequence of positions that depends only on the seed and the epoch: tasks in random
order, cut into one share per rank, and shuffled within windows. What a rank has left is a few
ranges of positions, which is all the saved state, and which any number of workers can divide.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from readers.adapters.access import RandomAccess
from readers.adapters.positions import check_state, new_state, permutation
from readers.errors import DataprepError, require
from readers.options import check_integer
from readers.registry import Source

if TYPE_CHECKING:
    import torch
else:
    torch = require("torch", "torch")

__all__ = ["TaskDataset"]

log = logging.getLogger("dataprep")

Ranges = list[list[int]]

# Slots of the tensor that a dataset shares with its copies in loader workers.
_EPOCH, _LOADS, _WORKER_PASSES = range(3)


class TaskDataset(torch.utils.data.IterableDataset):
    """This rank's share of a source's records. docs/frameworks.md describes the options."""

    def __init__(
        self,
        source: Source,
        *,
        decode: bool = False,
        transform: Callable[[Any], Any] | None = None,
        shuffle: bool = False,
        seed: int = 0,
        records_per_task: int = 64,
        shuffle_window: int = 2048,
        uneven: str = "pad",
        rank: int | None = None,
        world_size: int | None = None,
        **options: Any,
    ) -> None:
        check_integer("records_per_task", records_per_task, least=1)
        check_integer("shuffle_window", shuffle_window, least=1)
        if uneven not in ("pad", "drop", "keep"):
            raise DataprepError(f"uneven must be 'pad', 'drop' or 'keep', got {uneven!r}.")
        self._rank, self._world_size = _place(rank, world_size)
        self._records = RandomAccess(source, decode=decode, **options)
        self._transform = transform
        self._shuffle, self._seed, self._uneven = shuffle, seed, uneven
        self._task_size, self._window = records_per_task, shuffle_window
        self._fingerprint = self._records.reader.fingerprint()
        self._shared = torch.zeros(3, dtype=torch.int64).share_memory_()
        self._loads = 0
        # The epoch that `_left` belongs to, and whether the next pass starts there or afresh.
        self._left: Ranges = [[0, len(self)]]
        self._left_epoch, self._resuming, self._divided = 0, False, False
        self._tracked_pass = 0
        if count := len(self.padded) + len(self.dropped):
            log.warning(
                "%d records don't divide among %d ranks, so each epoch %s %d of them. "
                "uneven='keep' gives each record exactly once, in shares that differ by one.",
                *(len(self._records), self._world_size),
                *("repeats" if uneven == "pad" else "leaves out", count),
            )

    @property
    def epoch(self) -> int:
        return int(self._shared[_EPOCH])

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's order. A restored position in that same epoch is kept."""
        check_integer("epoch", epoch)
        if epoch != self.epoch:
            self._shared[_EPOCH], self._shared[_WORKER_PASSES] = epoch, 0
            self._tracked_pass = 0

    @property
    def padded(self) -> list[int]:
        """The numbers of the records that this epoch repeats, over all ranks."""
        return self._numbers(self._order(), len(self._records), self._total()).tolist()

    @property
    def dropped(self) -> list[int]:
        """The numbers of the records that this epoch leaves out, over all ranks."""
        return self._numbers(self._order(), self._total(), len(self._records)).tolist()

    def __len__(self) -> int:
        start, end = self._share()
        return end - start

    def __iter__(self) -> Iterator[Any]:
        worker = torch.utils.data.get_worker_info()
        left, divided = self._begin()
        if worker:
            if worker.id == 0:
                self._shared[_WORKER_PASSES] += 1
            self._left = left if divided else _divide(left, worker.num_workers)[worker.id]
        self._divided = bool(worker)
        return self._serve(self._left, self.epoch)

    def track(self, loader: torch.utils.data.DataLoader) -> Iterator[Any]:
        """The batches of a loader over this dataset, counted so that `state_dict` is exact.

        Workers read ahead in other processes, so only this one can know what was really used.
        """
        if loader.dataset is not self or not getattr(loader, "in_order", True):
            raise DataprepError("track() takes a DataLoader of this dataset, with in_order=True.")
        if not loader.num_workers:
            yield from loader
            return
        self._tracked_pass = int(self._shared[_WORKER_PASSES]) + 1
        batches = iter(loader)
        lanes = _divide(self._begin()[0], loader.num_workers)
        size, turn = loader.batch_size or 1, -1
        for batch in batches:
            # A loader asks its workers in turn, and passes over those that have run out.
            least = size if loader.drop_last else 1
            turns = (n % len(lanes) for n in range(turn + 1, turn + 1 + len(lanes)))
            turn = next(n for n in turns if _count(lanes[n]) >= least)
            lanes[turn] = _cut(lanes[turn], size, _count(lanes[turn]))
            self._left = [span for lane in lanes for span in lane]
            yield batch
        self._left = []

    def state_dict(self) -> dict[str, Any]:
        """The position in the epoch, as a small dict of JSON values."""
        in_worker = torch.utils.data.get_worker_info() is not None
        is_current = self._left_epoch == self.epoch
        if self._shared[_WORKER_PASSES] > self._tracked_pass and not in_worker:
            raise DataprepError(
                "Loader workers read this dataset, so this process doesn't know how far training "
                "came. Loop over dataset.track(loader) instead of over the loader."
            )
        left = self._left if is_current else [[0, len(self)]]
        return new_state(
            "TaskDataset",
            self._settings(),
            epoch=self.epoch,
            left=[list(span) for span in left if span[0] < span[1]],
            divided=is_current and self._divided,
        )

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from a saved position."""
        # Once an epoch is over, nothing depends on how it was ordered or shared.
        is_over = isinstance(state, Mapping) and state.get("left") == []
        check_state(state, "TaskDataset", {} if is_over else self._settings())
        if torch.utils.data.get_worker_info() is None:
            self._loads += 1
            self._shared[:] = torch.tensor([state["epoch"], self._loads, 0])
        elif state["epoch"] != self.epoch and not is_over:
            raise DataprepError(f"The state is from epoch {state['epoch']}: set_epoch() to that.")
        self._left, self._left_epoch = [list(span) for span in state["left"]], state["epoch"]
        self._resuming, self._divided, self._tracked_pass = True, state["divided"], 0

    def _settings(self) -> dict[str, Any]:
        order = [self._seed, self._task_size, self._window] if self._shuffle else None
        return {
            "data fingerprint": self._fingerprint,
            "shuffle (seed, records_per_task, shuffle_window)": order,
            "world_size": self._world_size,
            "uneven": self._uneven,
            # Ranks with equal shares are at equal positions, so one's state serves them all.
            "rank": self._rank if self._uneven == "keep" else None,
        }

    def _begin(self) -> tuple[Ranges, bool]:
        """Start a pass: what it is to give, and whether that is one worker's part already."""
        if not (self._resuming and self._left_epoch == self.epoch):
            self._left, self._left_epoch, self._divided = [[0, len(self)]], self.epoch, False
        self._resuming = False
        return self._left, self._divided

    def _total(self) -> int:
        count, ranks = len(self._records), self._world_size
        return count + {"pad": -count % ranks, "drop": -(count % ranks), "keep": 0}[self._uneven]

    def _share(self) -> tuple[int, int]:
        total, ranks = self._total(), self._world_size
        return total * self._rank // ranks, total * (self._rank + 1) // ranks

    def _order(self) -> np.ndarray | None:
        """The order of this epoch's tasks."""
        tasks = -(-len(self._records) // self._task_size)
        return permutation(tasks, self._seed, self.epoch) if self._shuffle else None

    def _numbers(self, order: np.ndarray | None, start: int, end: int) -> np.ndarray:
        """The records at some of the epoch's positions. Padding starts again from the first."""
        count, size = len(self._records), self._task_size
        positions = np.arange(start, end) % max(count, 1)
        if order is None or not len(positions):
            return positions
        # The last task is short, so the positions after it skip the records that it lacks.
        lacking = len(order) * size - count
        after_short = (int(order.argmax()) + 1) * size - lacking
        tasks, places = np.divmod(positions + lacking * (positions >= after_short), size)
        return order[tasks] * size + places

    def _serve(self, left: Ranges, epoch: int) -> Iterator[Any]:
        # Here and not in __iter__, where an error would end a persistent worker unexplained.
        if self._loads != self._shared[_LOADS]:
            raise DataprepError(
                "load_state_dict() came after the loader's persistent workers had started, so "
                "they can't see it. Make a new DataLoader."
            )
        order, (first, last) = self._order(), self._share()
        for span in left:
            while span[0] < span[1]:
                window, offset = divmod(span[0], self._window)
                start = first + window * self._window
                numbers = self._numbers(order, start, min(start + self._window, last))
                if self._shuffle:
                    numbers = numbers[permutation(len(numbers), self._seed, epoch, start)]
                wanted = numbers[offset : offset + span[1] - span[0]].tolist()
                for record in self._records.__getitems__(wanted):
                    item = self._transform(record) if self._transform else record
                    span[0] += 1
                    yield item


def _place(rank: int | None, world_size: int | None) -> tuple[int, int]:
    if rank is None and world_size is None:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            return torch.distributed.get_rank(), torch.distributed.get_world_size()
        # torchrun sets these, and without them every rank would read everything.
        return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if rank is None or world_size is None or not 0 <= rank < world_size:
        raise DataprepError(
            f"Give both rank and world_size, with 0 <= rank < world_size; got {rank}, {world_size}."
        )
    return rank, world_size


def _count(ranges: Ranges) -> int:
    return sum(end - start for start, end in ranges)


def _cut(ranges: Ranges, skip: int, stop: int) -> Ranges:
    """The positions number `skip` up to `stop` among those in `ranges`."""
    kept, passed = [], 0
    for start, end in ranges:
        span = [start + max(skip - passed, 0), min(end, start + stop - passed)]
        kept += [span] if span[0] < span[1] else []
        passed += end - start
    return kept


def _divide(ranges: Ranges, parts: int) -> list[Ranges]:
    count = _count(ranges)
    return [_cut(ranges, count * n // parts, count * (n + 1) // parts) for n in range(parts)]
