"""Decides where each pass over a dataset starts, and follows how far it has come."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from readers.errors import DataprepError, UsageError
from readers.loading.epochs import EpochProgress, Epochs
from readers.loading.lanes import Batching, LaneTracker, serve_lane
from readers.loading.ranks import RankPlace, launched_placement
from readers.loading.records import ReaderRecords
from readers.loading.states import restore_progress, save_progress
from readers.torch import private
from readers.torch.passes import PassCounter
from readers.torch.private import Consumer

_END = object()
_UNTRACKED = (
    "{}, so this dataset doesn't know how far training came. Use readers.torch.TaskLoader and save "
    "its state, or loop over dataset.track(loader). bucket_by and transform replace most wrappers."
)


class EpochCursor:
    """The epoch and the position of one `TaskDataset`, which its `TaskLoader` shares.

    Args:
        plan_epochs: Makes the epochs of `sources`, or of earlier versions of them.
        given: The rank that the user gave, if any.
    """

    def __init__(
        self,
        sources: Sequence[ReaderRecords],
        plan_epochs: Callable[[Sequence[ReaderRecords]], Epochs],
        batching: Batching,
        transform: Callable[[Any], Any] | None,
        given: RankPlace | None,
    ) -> None:
        self._plan_epochs, self._epochs = plan_epochs, plan_epochs(sources)
        self.batching, self._transform, self._given = batching, transform, given
        self._counter = PassCounter()
        # A loaded state, and whether `set_epoch` made the last choice.
        self._saved: EpochProgress | None = None
        self._epoch_was_set = False
        # The latest pass that this process follows, its tally, and why its state would be wrong.
        self._followed: tuple[EpochProgress, int, str] | None = None
        # Set while a loader that counts its batches starts its workers, which inherit it.
        self._consumer: Consumer | None = None
        # What the parent of a spawned worker knew, and the process that it was told to.
        self._inherited: tuple[Consumer, RankPlace | None] = Consumer(), None
        self._heir = 0
        self._gave_whole_length = False

    def __getstate__(self) -> dict[str, Any]:
        placement = None
        with contextlib.suppress(UsageError):  # It is raised again when a pass starts.
            placement = self.placement()
        return vars(self) | {"_inherited": (self._find_consumer(), placement)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _heir=os.getpid())

    @property
    def epoch(self) -> int:
        """The epoch that was chosen, or else that of the latest pass."""
        return self._counter.epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch, keeping a loaded state."""
        if _in_worker():
            self._counter.choose_in_worker(epoch)
        elif self._consumer is None:  # Accelerate sets its own count as a tracked pass starts.
            self.choose(epoch, self.pending())
            self._epoch_was_set = True

    def length(self) -> int:
        """Count this rank's items in an epoch, or under Accelerate those of all ranks."""
        if self._given is None and private.accelerate_processes() > 1:
            self._gave_whole_length = True
            return self.count_items(RankPlace(0, 1))
        return self.count_items(self.placement())

    def begin_pass(self, *, is_wrapped: bool) -> Iterator[Any]:
        """Return the items of the next pass that this process serves."""
        consumer, worker = self._find_consumer(), torch.utils.data.get_worker_info()
        doubt = "Accelerate reads ahead" if consumer.is_accelerate else ""
        doubt = "" if consumer.is_stateful else doubt
        if is_wrapped:
            doubt = "A wrapper reads this dataset, and may hold records back"
        try:
            placement = self._place_consumer(consumer)
            if worker is None:
                progress = self.upcoming(placement, consumer)
            else:
                progress = self._begin_in_worker(worker.id, placement, consumer)
        except DataprepError as error:
            if worker is None:
                raise
            return _fail(error)  # Raised here, it would end a persistent worker unexplained.
        epochs = self._epochs_at(placement)
        if worker is None or worker.id == 0:
            epochs.announce_spare(progress)
        workers = 1 if worker is None or progress.divided else worker.num_workers
        lanes = self.batching.divide(progress.left, workers, consumer.batch_size)
        progress.left = [lanes[worker.id if worker and workers > 1 else 0]]
        progress.divided = worker is not None
        self._followed = progress, self._counter.tally, doubt
        return self._serve(epochs, progress, doubt)

    def save_followed(self) -> dict[str, Any]:
        """Return the state of the latest pass, or raise if this process couldn't follow it."""
        counter = self._counter
        if self._followed is None and not counter.passes:
            return self.save(self.upcoming(self.placement()))
        if self._followed is None or not (_in_worker() or self._followed[1] == counter.tally):
            raise DataprepError(_UNTRACKED.format("Loader workers read ahead"))
        progress, _, doubt = self._followed
        if doubt:
            raise DataprepError(_UNTRACKED.format(doubt))
        return self.save(progress)

    def load(self, state: Mapping[str, Any]) -> None:
        """Restore a state, for the user or for a `StatefulDataLoader` in any of its processes."""
        saved, counter = self.restore(state), self._counter
        # A StatefulDataLoader loads as its pass starts, when the next epoch may be set already.
        by_loader = self._find_consumer().is_stateful
        is_set = by_loader and self._epoch_was_set and not counter.passes
        if is_set and saved.epoch != counter.epoch:
            if any(saved.left) and _in_worker():
                raise DataprepError(f"The state is from epoch {saved.epoch}: set_epoch() to that.")
            if not any(saved.left):
                if _in_worker():  # The loader may discard these workers, and start others.
                    counter.choose_in_worker(counter.epoch, counts=False)
                return
        if _in_worker():
            self._saved = saved
            counter.choose_in_worker(saved.epoch)
        else:
            self.choose(saved.epoch + (by_loader and saved.finished), saved)

    def _find_consumer(self) -> Consumer:
        if self._consumer is not None:
            return self._consumer
        return self._inherited[0] if self._is_spawned_worker() else private.find_consumer()

    def _is_spawned_worker(self) -> bool:
        return _in_worker() and self._heir == os.getpid()

    def placement(self) -> RankPlace:
        """Return this process's rank as it is now. Lightning starts its ranks inside `fit`."""
        if self._given is not None:
            return self._given
        if self._is_spawned_worker() and self._inherited[1] is not None:
            return self._inherited[1]
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            return RankPlace(torch.distributed.get_rank(), torch.distributed.get_world_size())
        return launched_placement(os.environ)

    def _place_consumer(self, consumer: Consumer) -> RankPlace:
        """Return the placement by which a pass is divided, so that it is divided exactly once."""
        if consumer.is_accelerate and self._given is None:
            self._gave_whole_length = False
            return RankPlace(0, 1)
        placement = self.placement()
        if consumer.is_divided and placement.world_size > 1:
            raise UsageError(
                "Accelerate divides a prepared loader among the ranks, so rank and world_size "
                "would divide it twice. Leave them out, or don't prepare the loader."
            )
        if self._gave_whole_length and consumer.is_measured and not consumer.is_directing:
            raise UsageError(
                "len() counted the whole epoch, as Accelerate expects, but this loader wasn't "
                "prepared and gives only this rank's share. Pass it to accelerator.prepare(), or "
                "use readers.torch.TaskLoader."
            )
        return placement

    def _epochs_at(self, placement: RankPlace) -> Epochs:
        return self._epochs.for_rank(placement.known_rank(), placement.world_size)

    def count_items(self, placement: RankPlace) -> int:
        """Count the items in one rank's share of a whole epoch."""
        if self._epochs.uneven != "keep":  # All shares are equal, so the rank needn't be known.
            placement = placement._replace(rank=0)
        return self.batching.count_items(self._epochs_at(placement).share)

    def count_left(self, saved: EpochProgress) -> int:
        """Count the items that a state leaves for this rank."""
        epochs = self._epochs_at(self.placement())
        progress = epochs.adopt(saved)
        return self.batching.count_items(sum(epochs.count(progress, one) for one in progress.left))

    def spare(self, uneven: str) -> list[int]:
        """List the records that this epoch repeats ("pad") or leaves out ("drop")."""
        placement = self.placement()
        if self._followed is not None and self._followed[0].epoch == self.epoch:
            progress = self._followed[0]
        else:
            progress = self._plan(self.epoch, self.pending(), placement)
        epochs = self._epochs.for_rank(0, progress.world_size)
        epochs.announce_spare(progress)
        return epochs.spare(progress, uneven)

    def pending(self) -> EpochProgress | None:
        """Return the loaded state, unless a pass has begun since."""
        return None if self._counter.passes else self._saved

    def is_chosen(self) -> bool:
        """Return True if `set_epoch` or a state has chosen the epoch of the next pass."""
        return not self._counter.passes and (self._epoch_was_set or self._saved is not None)

    def choose(self, epoch: int, saved: EpochProgress | None = None) -> None:
        """Make the next pass serve `epoch`, from `saved` if that is a state of this epoch."""
        followed, counter = self._followed, self._counter
        goes_on = followed and saved is None and followed[1] == counter.tally
        self._saved, self._epoch_was_set = saved, False
        counter.choose(epoch, resumes=saved is not None and saved.epoch == epoch)
        # Setting the epoch that is under way doesn't lose its position.
        self._followed = None
        if followed and goes_on and followed[0].epoch == epoch:
            self._followed = followed[0], counter.tally, followed[2]

    def _plan(self, epoch: int, saved: EpochProgress | None, placement: RankPlace) -> EpochProgress:
        epochs = self._epochs.for_rank(placement.rank or 0, placement.world_size)
        return epochs.adopt(saved) if saved and saved.epoch == epoch else epochs.start(epoch)

    def upcoming(self, placement: RankPlace, consumer: Consumer | None = None) -> EpochProgress:
        """Return the progress with which this process's next pass starts."""
        if self._consumer is not None:  # `begin_tracking` has counted the pass already.
            return self._plan(self.epoch, self._saved, placement)
        epoch, saved = (
            self._counter.next_epoch(consumer.least_epoch if consumer else 0),
            self.pending(),
        )
        _check_resume(epoch, saved, consumer)
        return self._plan(epoch, saved, placement)

    def _begin_in_worker(
        self, worker: int, placement: RankPlace, consumer: Consumer
    ) -> EpochProgress:
        saved, self._saved = self._saved, None
        epoch, missed = self._counter.begin_in_worker(
            worker,
            is_counted=self._consumer is not None,
            is_directed=consumer.is_directing,
            least=consumer.least_epoch,
        )
        if missed:
            raise DataprepError(
                "load_state_dict() came after the loader's persistent workers had started, so "
                "they can't see it. Make a new DataLoader, or use readers.torch.TaskLoader."
            )
        if self._counter.passes == 1 and self._consumer is None:
            _check_resume(epoch, saved, consumer)
        return self._plan(epoch, saved, placement)

    def _serve(self, epochs: Epochs, progress: EpochProgress, doubt: str) -> Iterator[Any]:
        # Counted at the first record, since frameworks make iterators that they never use.
        if not _in_worker():
            self._counter.count(progress.epoch)
            self._followed = progress, self._counter.tally, doubt
        check = self._counter.check_order
        yield from serve_lane(epochs, progress, self.batching, self._transform, check)

    def begin_tracking(
        self, loader: torch.utils.data.DataLoader, consumer: Consumer
    ) -> LaneTracker:
        """Count a loader's pass as begun, and return the tracker of its progress."""
        placement = self._place_consumer(consumer)
        epochs, progress = self._epochs_at(placement), self.upcoming(placement)
        epochs.announce_spare(progress)
        self.choose(progress.epoch, self.pending())
        self._counter.count(progress.epoch)
        self._followed = progress, self._counter.tally, ""
        return LaneTracker(
            epochs,
            progress,
            self.batching,
            workers=loader.num_workers or 1,
            items=consumer.batch_size,
            drop_last=loader.drop_last,
        )

    def follow(
        self, tracker: LaneTracker, consumer: Consumer, start: Callable[[], Iterator[Any]]
    ) -> Iterator[Any]:
        """Yield the batches of the iterator that `start` makes, and count each in `tracker`."""
        followed, self._consumer = self._followed, consumer
        try:
            # Accelerate fails on an empty pass, which a state from after the last batch leaves.
            batches = start() if any(tracker.progress.left) else iter(())
            batch = next(batches, _END)  # Accelerate starts its workers only now.
        finally:
            self._followed, self._consumer = followed, None
        while batch is not _END:
            tracker.advance(consumer.batches_per_step)
            yield batch
            batch = next(batches, _END)
        tracker.progress.left, tracker.progress.finished = [[]], True

    def save(self, progress: EpochProgress) -> dict[str, Any]:
        """Return `progress` as a state."""
        return save_progress(self._epochs, progress)

    def restore(self, state: Mapping[str, Any]) -> EpochProgress:
        """Check a state, go back to the data that it was saved on, and return its progress."""
        self._epochs, saved = restore_progress(
            state, self._epochs, self._plan_epochs, self.placement()
        )
        return saved


def _check_resume(epoch: int, saved: EpochProgress | None, consumer: Consumer | None) -> None:
    if consumer and consumer.is_accelerate and saved and any(saved.left) and saved.epoch != epoch:
        raise UsageError(
            f"The loaded state is from epoch {saved.epoch}, and Accelerate has set epoch {epoch}. "
            "Loop over dataset.track(loader)."
        )


def _in_worker() -> bool:
    return torch.utils.data.get_worker_info() is not None


def _fail(error: Exception) -> Iterator[Any]:
    yield from ()
    raise error
