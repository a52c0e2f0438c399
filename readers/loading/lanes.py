"""Serves a worker's lane as records or batches, and follows the lanes of a loader's workers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from readers.loading.buckets import pad_batches
from readers.loading.epochs import EpochProgress, Epochs, Ranges, cut, divide, size_of
from readers.loading.records import LoadedWindow
from readers.loading.stream import batches_of, rows_of


class Batching(NamedTuple):
    """What a dataset's *items* are: batches of `size` records, or with None single records."""

    size: int | None
    drop_last: bool
    bucket_by: str | None

    @property
    def records(self) -> int:
        """The number of records in a whole item."""
        return self.size or 1

    def count_items(self, records: int) -> int:
        """Count the items that so many records make."""
        whole, rest = divmod(records, self.records)
        return whole + (rest > 0 and not self.drop_last)

    def divide(self, left: list[Ranges], workers: int, items: int) -> list[Ranges]:
        """Divide what is left among workers that each put so many `items` into a batch."""
        whole = self.records if self.drop_last else 1
        lanes = divide(left, workers, self.records * items)
        return [cut(lane, 0, size_of(lane) // whole * whole) for lane in lanes]


def serve_lane(
    epochs: Epochs,
    progress: EpochProgress,
    batching: Batching,
    transform: Callable[[Any], Any] | None,
    check: Callable[[], None],
) -> Iterator[Any]:
    """Yield the items of the one lane in `progress`, and remove each from that lane as it goes.

    `check` is called after each window.
    """
    (lane,), size = progress.left, batching.size

    def windows() -> Iterator[LoadedWindow]:
        for window in epochs.windows(progress, lane):
            yield window
            check()

    if size is None:
        records = rows_of(windows())
        for span in lane:
            for done, record in zip(range(span[0] + 1, span[1] + 1), records, strict=False):
                item = transform(record) if transform else record
                span[0] = done
                yield item
    else:
        batches = batches_of(windows(), size)
        if batching.bucket_by is not None:
            batches = pad_batches(batches, batching.bucket_by)
        for batch, count in batches:
            if count == size or not batching.drop_last:
                item = transform(batch) if transform else batch
                lane[:] = cut(lane, size, size_of(lane))
                yield item
    check()
    lane.clear()
    progress.finished = True


class LaneTracker:
    """Keeps `progress` in step with the batches that a loader gives.

    Workers read ahead in other processes, so only the loader's own process knows what was used.
    A loader asks its workers in turn, and passes over those that have run out.

    Args:
        items: How many of the dataset's items a worker puts into one batch.
        drop_last: Whether a worker leaves out a last batch that has fewer.
    """

    def __init__(
        self,
        epochs: Epochs,
        progress: EpochProgress,
        batching: Batching,
        *,
        workers: int,
        items: int,
        drop_last: bool,
    ) -> None:
        self._epochs, self.progress, self._size = epochs, progress, batching.records * items
        # The fewest records of which a worker makes one more batch.
        self._least = self._size - batching.records if drop_last else 0
        self._least += batching.records if batching.drop_last else 1
        progress.left = self._left_before = batching.divide(progress.left, workers, items)

    def before_last_step(self) -> EpochProgress:
        """Return the progress as it was before the last `advance`."""
        return replace(self.progress, left=self._left_before)

    def advance(self, batches: int) -> None:
        """Take so many batches off the lanes."""
        progress, self._left_before = self.progress, self.progress.left
        lanes = list(progress.left)
        for _ in range(batches):
            counts = (self._epochs.count(progress, lane) for lane in lanes)
            turn = next((at for at, count in enumerate(counts) if count >= self._least), None)
            if turn is not None:
                lanes[turn] = cut(lanes[turn], self._size, size_of(lanes[turn]))
                lanes = lanes[turn + 1 :] + lanes[: turn + 1]
        # Lightning never asks past the last batch, so what `drop_last` drops must not count.
        progress.left = lanes if any(size_of(lane) >= self._least for lane in lanes) else [[]]
