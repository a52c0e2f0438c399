"""Any reader as a PyTorch `IterableDataset`, divided among ranks and loader workers.

`loading.epochs` decides which records a worker serves. This module has what belongs to PyTorch:
keeping a dataset and its copies in a loader's workers in step.
"""

from __future__ import annotations

import copy
import functools
import inspect
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from readers.errors import DataprepError, UsageError, require
from readers.loading.access import open_records
from readers.loading.epochs import EpochProgress, Epochs, Ranges, cut, divide, size_of
from readers.loading.records import ReaderRecords
from readers.loading.states import as_saved, check_kind, check_settings, saved_versions
from readers.loading.stream import batches_of, rows_of, windows_of
from readers.migrations import (
    DATASET_STATE_VERSION,
    upgrade_dataset_state,
    upgrade_settings,
    upgrade_versions,
)
from readers.options import check_integer
from readers.registry import Source

if TYPE_CHECKING:
    import torch
else:
    torch = require("torch", "torch")

__all__ = ["TaskDataset"]

# Slots of the tensor that a dataset shares with its copies in loader workers.
_EPOCH, _LOADS, _WORKER_PASSES, _EPOCH_WAS_SET = range(4)


class TaskDataset(torch.utils.data.IterableDataset):
    """Streams this rank's share of a source's records, divided among the loader's workers.

    Args:
        source: A path, a URL, a list of those, or an open reader. With `weights`, a list of
            such sources.
        weights: Mix the sources in these proportions.
        decode: Give each record as a dict of numpy values, instead of as bytes or Python values.
        transform: A function that is applied to each record or batch, in the worker.
        batch_size: Give dicts of arrays of this many records, for `DataLoader(batch_size=None)`.
        drop_last: Leave out a last batch that has fewer than `batch_size` records.
        shuffle: Give each epoch a random order. `set_epoch` chooses the epoch.
        seed: Chooses that order. All ranks need the same seed.
        records_per_task: How many adjacent records are read together. By default a dataset's
            block, or a small part of the window.
        shuffle_window: How many records a worker holds and shuffles at a time. By default
            about 32 MiB of them.
        uneven: What to do if the records don't divide evenly among the ranks: "pad" repeats a
            few, "drop" leaves out a few, and "keep" lets the shares differ by one.
        rank, world_size: This process's rank, and the number of ranks. By default those of
            `torch.distributed`, or else the variables `RANK` and `WORLD_SIZE`.
        **options: Options of `open_reader`, such as `split`.

    Raises:
        DataprepError: If a source can't be opened, or the options don't go together.

    Example:
        >>> from pathlib import Path
        >>> _ = Path("points.csv").write_text("id,x\\n1,0.5\\n2,1.5\\n3,2.5\\n")
        >>> dataset = TaskDataset("points.csv", transform=lambda row: row["id"])
        >>> next(iter(dataset))
        1
        >>> resumed = TaskDataset("points.csv", transform=lambda row: row["id"])
        >>> resumed.load_state_dict(dataset.state_dict())
        >>> list(resumed)
        [2, 3]
    """

    def __init__(
        self,
        source: Source | Sequence[Source],
        *,
        weights: Sequence[float] | None = None,
        decode: bool = False,
        transform: Callable[[Any], Any] | None = None,
        batch_size: int | None = None,
        drop_last: bool = False,
        shuffle: bool = False,
        seed: int = 0,
        records_per_task: int | None = None,
        shuffle_window: int | None = None,
        uneven: str = "pad",
        rank: int | None = None,
        world_size: int | None = None,
        **options: Any,
    ) -> None:
        if drop_last and batch_size is None:
            raise UsageError("drop_last needs batch_size. Otherwise give it to the DataLoader.")
        if weights is not None and not isinstance(source, list | tuple):
            raise UsageError(
                "With weights, give a list of sources: TaskDataset([a, b], weights=[3, 1])."
            )
        self._is_batched, self._drop_last = batch_size is not None, drop_last
        self._batch_size = _positive("batch_size", batch_size) or 1
        self._transform = transform
        rank, world_size = _place(rank, world_size)
        sources: Any = [source] if weights is None else source
        self._sources = [open_records("TaskDataset", one, decode, options) for one in sources]
        self._decode = decode
        self._plan_epochs = functools.partial(
            Epochs,
            weights=weights,
            shuffle=shuffle,
            seed=seed,
            records_per_task=_positive("records_per_task", records_per_task),
            shuffle_window=_positive("shuffle_window", shuffle_window),
            uneven=uneven,
            rank=rank,
            world_size=world_size,
        )
        self._epochs = self._plan_epochs(self._sources)
        self._shared = torch.zeros(4, dtype=torch.int64).share_memory_()
        self._loads = self._tracked_pass = 0
        self._loader_batch_size = 1
        # Whether the next pass goes on from `_progress`, or starts afresh.
        self._progress, self._resuming = self._epochs.start(0), False

    @property
    def epoch(self) -> int:
        """The epoch of the next pass, from 0."""
        return int(self._shared[_EPOCH])

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's order. A restored position in that same epoch is kept.

        Args:
            epoch: The number of the epoch, from 0.
        """
        check_integer("epoch", epoch)
        self._shared[_EPOCH_WAS_SET] = 1
        if epoch != self.epoch:
            self._shared[_EPOCH], self._shared[_WORKER_PASSES] = epoch, 0
            self._tracked_pass = 0

    @property
    def padded(self) -> list[int]:
        """The numbers of the records that this epoch repeats, over all ranks."""
        return self._epochs.spare(self._current(), "pad")

    @property
    def dropped(self) -> list[int]:
        """The numbers of the records that this epoch leaves out, over all ranks."""
        return self._epochs.spare(self._current(), "drop")

    def __len__(self) -> int:
        """Count the records in this rank's share of an epoch or, with `batch_size`, the batches."""
        whole, rest = divmod(self._epochs.share, self._batch_size)
        return whole + (rest > 0 and not self._drop_last)

    def __iter__(self) -> Iterator[Any]:
        worker = torch.utils.data.get_worker_info()
        if worker is None:
            self._begin(1)
        else:
            if worker.id == 0:
                self._shared[_WORKER_PASSES] += 1
            self._notice_loader()
            lanes = self._begin(worker.num_workers)
            self._progress.left = [lanes[0 if self._progress.divided else worker.id]]
        self._progress.divided = worker is not None
        return self._serve(self._progress)

    def __getstate__(self) -> dict[str, Any]:
        self._notice_loader()  # A worker that is spawned has no other way to learn of it.
        return self.__dict__

    def track(self, loader: torch.utils.data.DataLoader) -> Iterator[Any]:
        """Iterate over a loader of this dataset, and count its batches for `state_dict`.

        Workers read ahead in other processes, so only this one can know what was really used.

        Args:
            loader: A `DataLoader` of this dataset.

        Yields:
            The loader's batches.

        Raises:
            DataprepError: If the loader has another dataset, or `in_order=False`.
        """
        if loader.dataset is not self or not getattr(loader, "in_order", True):
            raise UsageError("track() takes a DataLoader of this dataset, with in_order=True.")
        if not loader.num_workers:
            yield from loader
            return
        self._tracked_pass = int(self._shared[_WORKER_PASSES]) + 1
        self._loader_batch_size = loader.batch_size or 1
        batches = iter(loader)
        lanes, progress = self._begin(loader.num_workers), self._progress
        size = self._batch_size * self._loader_batch_size
        # The fewest records of which a worker makes one more of the loader's batches.
        least = size - self._batch_size if loader.drop_last else 0
        least += self._batch_size if self._drop_last else 1
        for batch in batches:
            # A loader asks its workers in turn, and passes over those that have run out.
            counts = (self._epochs.count(progress, lane) for lane in lanes)
            turn = next(worker for worker, count in enumerate(counts) if count >= least)
            lanes[turn] = cut(lanes[turn], size, size_of(lanes[turn]))
            progress.left = lanes = lanes[turn + 1 :] + lanes[: turn + 1]
            yield batch
        progress.left = [[]]

    def state_dict(self) -> dict[str, Any]:
        """Save the position in the epoch.

        Returns:
            A small dict of JSON values. If all ranks have taken the same number of batches, rank
            0's state serves them all.

        Raises:
            DataprepError: If loader workers have read the dataset without `track`.
        """
        in_worker = torch.utils.data.get_worker_info() is not None
        if not in_worker and self._shared[_WORKER_PASSES] > self._tracked_pass:
            raise DataprepError(
                "Loader workers read this dataset, so this process doesn't know how far training "
                "came. Loop over dataset.track(loader) instead of over the loader, or use "
                "torchdata's StatefulDataLoader and save the loader's state."
            )
        progress = self._progress if in_worker else self._current()
        return {
            "kind": "TaskDataset",
            "version": DATASET_STATE_VERSION,
            "settings": dict(self._epochs.settings),
            "data versions": [saved_versions(source.reader) for source in self._sources],
            **vars(progress),
            "left": [cut(lane, 0, size_of(lane)) for lane in progress.left],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass give exactly the records that were left when a state was saved.

        With the same ranks, workers and batch size, the batches are the same too. If a dataset has
        been updated meanwhile, this object goes back to the version that the state was saved with.

        Args:
            state: What `state_dict` returned, in this release or an earlier one.

        Raises:
            DataprepError: If the state is from the middle of an epoch, and the data, `shuffle`,
                `seed`, `weights` or `uneven` have changed. Also if that version was pruned.
        """
        check_kind(state, "TaskDataset")
        sources = self._sources_as_saved(state)
        epochs = self._epochs if sources == self._sources else self._plan_epochs(sources)
        state = upgrade_dataset_state(state, sources, epochs.rank, epochs.world_size)
        # Once an epoch is over, nothing depends on how it was ordered or shared.
        if not (is_over := not any(state["left"])):
            readers = [source.reader for source in sources]
            check_settings(upgrade_settings(state["settings"], readers), epochs.settings)
        self._sources, self._epochs = sources, epochs
        epoch, epoch_was_set = state["epoch"], bool(self._shared[_EPOCH_WAS_SET])
        if torch.utils.data.get_worker_info() is None:
            # A StatefulDataLoader loads as its pass starts, when the next epoch may be set already.
            if not (is_over and epoch_was_set and self._calling_loader() is not None):
                self._shared[_EPOCH] = epoch
            self._loads += 1
            self._shared[_LOADS], self._shared[_WORKER_PASSES] = self._loads, 0
        elif not epoch_was_set:
            self._shared[_EPOCH] = epoch
        elif epoch != self.epoch and not is_over:
            raise DataprepError(f"The state is from epoch {epoch}: set_epoch() to that.")
        left = copy.deepcopy(state["left"])
        self._progress = epochs.adopt(
            EpochProgress(
                epoch, state["order"], state["pool"], state["world_size"], left, state["divided"]
            )
        )
        self._resuming, self._tracked_pass = True, 0

    def _sources_as_saved(self, state: Mapping[str, Any]) -> list[ReaderRecords]:
        """Return the sources, each at the version that `state` was saved with."""
        sources = list(self._sources)
        saved = state.get("data versions") or [None] * len(sources) * any(state["left"])
        for at, (source, versions) in enumerate(zip(sources, saved, strict=False)):
            if (reader := as_saved(source.reader, upgrade_versions(versions))) is not source.reader:
                sources[at] = open_records("TaskDataset", reader, self._decode, {})
        return sources

    def _current(self) -> EpochProgress:
        is_current = self._progress.epoch == self.epoch
        return self._progress if is_current else self._epochs.start(self.epoch)

    def _begin(self, workers: int) -> list[Ranges]:
        """Start a pass, and return each worker's lane."""
        progress = self._current() if self._resuming else self._epochs.start(self.epoch)
        self._progress, self._resuming = progress, False
        workers = 1 if progress.divided else workers
        lanes = divide(progress.left, workers, self._batch_size * self._loader_batch_size)
        whole = self._batch_size if self._drop_last else 1
        progress.left = [cut(lane, 0, size_of(lane) // whole * whole) for lane in lanes]
        return progress.left

    def _serve(self, progress: EpochProgress) -> Iterator[Any]:
        # Here and not in __iter__, where an error would end a persistent worker unexplained.
        if self._loads != self._shared[_LOADS]:
            raise DataprepError(
                "load_state_dict() came after the loader's persistent workers had started, so "
                "they can't see it. Make a new DataLoader."
            )
        (lane,), size, transform = progress.left, self._batch_size, self._transform
        windows = windows_of(self._sources, self._epochs.windows(progress, lane))
        if self._is_batched:
            for batch, count in batches_of(windows, size):
                if count == size or not self._drop_last:
                    item = transform(batch) if transform else batch
                    lane[:] = cut(lane, size, size_of(lane))
                    yield item
        else:
            records = rows_of(windows)
            for span in lane:
                for done, record in zip(range(span[0] + 1, span[1] + 1), records, strict=False):
                    item = transform(record) if transform else record
                    span[0] = done
                    yield item
        lane.clear()

    def _notice_loader(self) -> None:
        if (loader := self._calling_loader()) is not None:
            self._loader_batch_size = loader.batch_size or 1

    def _calling_loader(self) -> torch.utils.data.DataLoader | None:
        """Find the loader of this dataset whose method led to this call, here or before a fork.

        PyTorch tells a dataset nothing about its loader, yet `len(loader)` is right only if the
        workers' lanes are whole batches. A forked worker still has its parent's call stack.
        """
        frame = inspect.currentframe()
        while frame := frame and frame.f_back:
            if frame.f_code.co_varnames[:1] == ("self",):
                caller = frame.f_locals.get("self")
                is_loader = isinstance(caller, torch.utils.data.DataLoader)
                if is_loader and getattr(caller, "dataset", None) is self:
                    return caller
        return None


def _positive(name: str, value: int | None) -> int | None:
    return None if value is None else check_integer(name, value, least=1)


def _place(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """Return the rank and the world size, from the arguments or else from the launcher."""
    if rank is None and world_size is None:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            return torch.distributed.get_rank(), torch.distributed.get_world_size()
        # torchrun sets these, and without them every rank would read everything.
        return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if rank is None or world_size is None or not 0 <= rank < world_size:
        raise UsageError(
            f"Give both rank and world_size, with 0 <= rank < world_size; got {rank}, {world_size}."
        )
    return rank, world_size
