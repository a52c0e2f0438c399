"""A `DataLoader` that knows what was consumed, and so can save and restore its position."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from torch.utils.data import DataLoader

from readers.errors import UsageError
from readers.loading.lanes import LaneTracker
from readers.torch import private
from readers.torch.dataset import TaskDataset


class _EpochHint:
    """Receives the calls of `set_epoch` that Lightning makes on a loader's sampler."""

    epoch: int | None = None

    def __call__(self, epoch: int) -> None:
        self.epoch = epoch


class TaskLoader(DataLoader):
    """A `DataLoader` of a `TaskDataset`, with `state_dict` and `load_state_dict`.

    Lightning calls both by itself, so its checkpoints resume in the middle of an epoch.

    Args:
        dataset: The `TaskDataset`. If that makes batches itself, `batch_size` defaults to None.
        *args, **options: The arguments of `DataLoader`, such as `batch_size` and `num_workers`.

    Raises:
        DataprepError: If `dataset` is something else, such as a wrapper, or `in_order` is False.

    Example:
        >>> from pathlib import Path
        >>> _ = Path("points.csv").write_text("id,x\\n1,0.5\\n2,1.5\\n3,2.5\\n")
        >>> loader = TaskLoader(TaskDataset("points.csv"), batch_size=2)
        >>> next(iter(loader))["id"].tolist()
        [1, 2]
        >>> resumed = TaskLoader(TaskDataset("points.csv"), batch_size=2)
        >>> resumed.load_state_dict(loader.state_dict())
        >>> [batch["id"].tolist() for batch in resumed]
        [[3]]
    """

    dataset: TaskDataset

    def __init__(self, dataset: TaskDataset, *args: Any, **options: Any) -> None:
        if getattr(type(dataset), "__iter__", None) is not TaskDataset.__iter__:
            raise UsageError(
                f"TaskLoader can't tell what a {type(dataset).__name__} has consumed. Give it the "
                "TaskDataset itself, with transform or bucket_by in place of a wrapper."
            )
        if dataset._cursor.batching.size and not args:
            options.setdefault("batch_size", None)
        super().__init__(dataset, *args, **options)
        private.check_trackable(self)
        self._cursor = dataset._cursor
        self._hint = self.sampler.set_epoch = _EpochHint()
        # Lightning starts a new epoch after `max_steps` stopped one, and we finish the old one.
        self._ahead_of_hint = 0
        self._tracker: LaneTracker | None = None

    def __len__(self) -> int:
        """Count the batches in this rank's share of a whole epoch."""
        return self._count_batches(self._cursor.count_items(self._cursor.placement()))

    def __iter__(self) -> Iterator[Any]:
        # A generator, since Lightning calls this before it says which epoch it is.
        cursor = self._cursor
        if cursor.pending() is not None:
            private.stop_workers(self)
        self._follow_hint()
        private.count_lightnings_epoch()
        consumer = private.Consumer(self.batch_size or 1, is_directing=True)
        self._tracker = cursor.begin_tracking(self, consumer)
        yield from cursor.follow(self._tracker, consumer, super().__iter__)

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's order, as `TaskDataset.set_epoch` does.

        Args:
            epoch: The number of the epoch, from 0.
        """
        self.dataset.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Save the position after the last batch that this loader gave.

        Returns:
            A small dict of JSON values. If all ranks have taken the same number of batches, rank
            0's state serves them all.
        """
        cursor, tracker = self._cursor, self._tracker
        if tracker is None or (cursor.is_chosen() and cursor.epoch != tracker.progress.epoch):
            return cursor.save(cursor.upcoming(cursor.placement()))
        if private.is_lightning_in_step():
            return cursor.save(tracker.before_last_step())
        if private.has_lightning_ended_epoch():
            return cursor.save(replace(tracker.progress, left=[[]]))
        return cursor.save(cursor.pending() or tracker.progress)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from a saved state, as `TaskDataset.load_state_dict` does.

        A state that was saved after its loop had ended goes on with the next epoch. The state
        serves one pass, so take any look at a first batch before this call.

        Args:
            state: What `state_dict` of a `TaskLoader` or a `TaskDataset` returned.

        Raises:
            DataprepError: If the state is from the middle of an epoch, and the data or the options
                that fix the order have changed.
        """
        cursor = self._cursor
        saved = cursor.restore(state)
        cursor.choose(saved.epoch + saved.finished, saved)
        self._tracker = None
        private.move_lightning(
            lambda: (len(self), self._count_batches(cursor.count_left(saved))),
            lambda: any(saved.left) and saved.world_size != cursor.placement().world_size,
        )

    def _count_batches(self, items: int) -> int:
        whole, rest = divmod(items, self.batch_size or 1)
        return whole + (rest > 0 and not self.drop_last)

    def _follow_hint(self) -> None:
        """Take the epoch from Lightning, unless a state or `set_epoch` has chosen one."""
        cursor, hint, self._hint.epoch = self._cursor, self._hint.epoch, None
        if hint is None:
            return
        if not cursor.is_chosen():
            cursor.choose(max(hint + self._ahead_of_hint, 0))
        elif (saved := cursor.pending()) and not any(saved.left) and saved.epoch != hint:
            cursor.choose(saved.epoch + 1)
        self._ahead_of_hint = cursor.epoch - hint
