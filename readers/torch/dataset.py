"""Any reader as a PyTorch `IterableDataset`, divided among ranks and loader workers."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from readers.errors import UsageError
from readers.loading.access import open_records
from readers.loading.epochs import Epochs
from readers.loading.lanes import Batching
from readers.loading.ranks import given_placement
from readers.options import check_integer
from readers.registry import Source
from readers.torch import private
from readers.torch.cursor import EpochCursor


class TaskDataset(torch.utils.data.IterableDataset):
    """Streams this rank's share of a source's records, divided among the loader's workers.

    Each pass over it is the next epoch, unless `set_epoch` chooses another.

    Args:
        source: A path, a URL, a list of those, or an open reader. With `weights`, a list of
            such sources.
        weights: Mix the sources in these proportions.
        decode: Give each record as a dict of numpy values, instead of as bytes or Python values.
        transform: A function that is applied to each record or batch, in the worker.
        batch_size: Give dicts of arrays of this many records, for `TaskLoader` or
            `DataLoader(batch_size=None)`.
        drop_last: Leave out a last batch that has fewer than `batch_size` records.
        bucket_by: With `batch_size`, batch records in which this feature has a similar length.
            Arrays are decoded and padded with zeros, and `FEATURE.length` has their lengths.
        shuffle: Give each epoch a random order.
        seed: Chooses that order. All ranks need the same seed.
        records_per_task: How many adjacent records are read together. By default a dataset's
            block, or a small part of the window.
        shuffle_window: How many records a worker holds and shuffles at a time. By default
            about 32 MiB of them.
        uneven: What to do if the records don't divide evenly among the ranks: "pad" repeats a
            few, "drop" leaves out a few, and "keep" lets the shares differ by one.
        rank, world_size: This process's rank, and the number of ranks. By default they are
            found when a pass starts, from `torch.distributed` or the launcher's variables.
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
        bucket_by: str | None = None,
        shuffle: bool = False,
        seed: int = 0,
        records_per_task: int | None = None,
        shuffle_window: int | None = None,
        uneven: str = "pad",
        rank: int | None = None,
        world_size: int | None = None,
        **options: Any,
    ) -> None:
        if batch_size is None and (drop_last or bucket_by is not None):
            name = "drop_last" if drop_last else "bucket_by"
            raise UsageError(f"{name} needs batch_size, given to the TaskDataset too.")
        if weights is not None and not isinstance(source, list | tuple):
            raise UsageError(
                "With weights, give a list of sources: TaskDataset([a, b], weights=[3, 1])."
            )
        batching = Batching(_positive("batch_size", batch_size), drop_last, bucket_by)
        given = given_placement(rank, world_size)
        plan_epochs = functools.partial(
            Epochs,
            weights=weights,
            shuffle=shuffle,
            seed=seed,
            records_per_task=_positive("records_per_task", records_per_task),
            shuffle_window=_positive("shuffle_window", shuffle_window),
            uneven=uneven,
            bucket_by=bucket_by,
            batch_size=batching.records,
        )
        decode = decode or bucket_by is not None
        named: Any = [source] if weights is None else source
        sources = [open_records("TaskDataset", one, decode, options) for one in named]
        self._cursor = EpochCursor(sources, plan_epochs, batching, transform, given)

    @property
    def epoch(self) -> int:
        """The epoch that `set_epoch` or a state chose, or else that of the latest pass, from 0."""
        return self._cursor.epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's order. A restored position in that same epoch is kept.

        Args:
            epoch: The number of the epoch, from 0.
        """
        check_integer("epoch", epoch)
        self._cursor.set_epoch(epoch)

    @property
    def padded(self) -> list[int]:
        """The numbers of the records that this epoch repeats, over all ranks."""
        return self._cursor.spare("pad")

    @property
    def dropped(self) -> list[int]:
        """The numbers of the records that this epoch leaves out, over all ranks."""
        return self._cursor.spare("drop")

    def __len__(self) -> int:
        """Count the records in this rank's share of an epoch or, with `batch_size`, the batches.

        Under Accelerate this counts the whole epoch, since Accelerate divides the length itself.
        """
        return self._cursor.length()

    def __iter__(self) -> Iterator[Any]:
        return self._cursor.begin_pass(is_wrapped=private.is_wrapper(sys._getframe(1)))

    def track(self, loader: torch.utils.data.DataLoader) -> Iterator[Any]:
        """Iterate over a loader of this dataset, and count its batches for `state_dict`.

        This does for any loader, such as one that Accelerate prepared, what `TaskLoader` does.

        Args:
            loader: A `DataLoader` of this dataset.

        Yields:
            The loader's batches.

        Raises:
            DataprepError: If the loader has another dataset, or `in_order=False`.
        """
        if private.dataset_of(loader) is not self:
            raise UsageError("track() takes a DataLoader of this very dataset, with no wrapper.")
        private.check_trackable(loader)
        if getattr(loader, "_cursor", None) is self._cursor:  # A TaskLoader counts by itself.
            yield from loader
            return
        consumer = private.describe_loader(loader)
        tracker = self._cursor.begin_tracking(loader, consumer)
        yield from self._cursor.follow(tracker, consumer, loader.__iter__)

    def state_dict(self) -> dict[str, Any]:
        """Save the position in the epoch.

        Returns:
            A small dict of JSON values. If all ranks have taken the same number of batches, rank
            0's state serves them all.

        Raises:
            DataprepError: If loader workers, Accelerate or a wrapper have read ahead, without a
                `TaskLoader` or `track` to count what was consumed.
        """
        return self._cursor.save_followed()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass give exactly the records that were left when a state was saved.

        With the same ranks, workers and batch size, the batches are the same too. If a dataset has
        been updated meanwhile, this object goes back to the version that the state was saved with.

        Args:
            state: What `state_dict` returned, in this release or an earlier one.

        Raises:
            DataprepError: If the state is from the middle of an epoch, and the data, `shuffle`,
                `seed`, `weights`, `uneven` or `bucket_by` have changed. Also if that version was
                pruned.
        """
        self._cursor.load(state)


def _positive(name: str, value: int | None) -> int | None:
    return None if value is None else check_integer(name, value, least=1)
