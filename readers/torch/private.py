"""What other libraries know and don't tell, found in the call stack and their private names.

A `TaskLoader` tells its dataset how it reads. The stack serves the loaders that we don't build: a
plain `DataLoader`, and the one that Accelerate or Trainer puts in the place of the user's.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, IterableDataset

from readers.errors import DataprepError, UsageError


class Consumer(NamedTuple):
    """How a loader reads a dataset.

    Attributes:
        batch_size: How many items a worker puts into one batch. `len(loader)` is right, and
            Lightning reaches the last record, only if the workers' lanes are whole batches.
        batches_per_step: How many of those batches the loader takes for each that it gives.
        is_measured: Whether training may take its number of steps from `len(dataset)`.
        is_accelerate: Whether Accelerate reads, and so is given the whole epoch.
        is_divided: Whether it divides what it reads among several processes.
        is_stateful: Whether the loader saves and loads the dataset's state.
        is_directing: Whether the loader chooses the epoch before each pass.
        least_epoch: The trainer's epoch, which a new dataset in a resumed run has yet to reach.
    """

    batch_size: int = 1
    batches_per_step: int = 1
    is_measured: bool = True
    is_accelerate: bool = False
    is_divided: bool = False
    is_stateful: bool = False
    is_directing: bool = False
    least_epoch: int = 0


def describe_loader(loader: DataLoader) -> Consumer:
    """Say how a loader reads its dataset, also if Accelerate has prepared it."""
    size = getattr(loader, "batch_size", None) or 1
    if _is_accelerates(getattr(loader, "dataset", None)):
        return _by_accelerate(Consumer(size * loader.dataset.num_processes))
    if not _is_accelerates(loader):
        return Consumer(size, is_stateful=hasattr(loader, "load_state_dict"))
    takes_one = getattr(loader, "split_batches", True) or loader.submesh_tp
    return _by_accelerate(Consumer(size, 1 if takes_one else accelerate_processes()))


def dataset_of(loader: DataLoader) -> object:
    """Return a loader's dataset, from inside the wrapper that Accelerate may have put around it."""
    return loader.dataset.dataset if _is_accelerates(loader.dataset) else loader.dataset


def find_consumer() -> Consumer:
    """Describe the loader whose method led to this call. A forked worker has its parent's stack."""
    owners = list(_owners())
    loader = next((owner for owner in owners if issubclass(type(owner), DataLoader)), None)
    found = Consumer(is_measured=False)
    if loader is not None:
        found = describe_loader(loader)._replace(
            is_measured=not any(map(_only_skips, owners)), least_epoch=_find_trainers_epoch()
        )
    return _by_accelerate(found) if any(map(_is_accelerates, owners)) else found


def is_wrapper(frame: FrameType) -> bool:
    """Return True if the code in `frame` passes records on, and so may hold some back."""
    code = frame.f_code
    is_generator = code.co_flags & inspect.CO_GENERATOR and code.co_name != "<genexpr>"
    return bool(is_generator) or issubclass(type(_owner(frame)), IterableDataset)


def accelerate_processes() -> int:
    """Return the number of processes that Accelerate has been set up with, or else 1."""
    state = sys.modules.get("accelerate.state")
    return state.PartialState._shared_state.get("num_processes", 1) if state else 1


def stop_workers(loader: DataLoader) -> None:
    """Let go of a loader's persistent workers, so that its next pass starts new ones."""
    loader._iterator = None


def move_lightning(
    count_batches: Callable[[], tuple[int, int]], has_other_ranks: Callable[[], bool]
) -> None:
    """Correct Lightning's count of this epoch's batches, if Lightning is restoring a loader.

    Lightning ends an epoch when its restored count reaches the loader's new length. With more ranks
    or larger batches than were saved, that is before the last record. `count_batches` gives the
    batches of a whole epoch, and those that are left.
    """
    if (loop := _find_fit_loop()) is None:
        return
    if len(loop._combined_loader.flattened) > 1:
        if has_other_ranks():
            raise DataprepError(
                "Lightning can't finish an epoch of several loaders on another number of ranks. "
                "Finish it on as many as before, or mix the sources with TaskDataset's weights."
            )
        return
    counts = loop.epoch_loop.batch_progress.current
    (whole, left), (limit,) = count_batches(), loop._combined_loader.limits
    # Under `limit_train_batches`, an unfinished epoch must stay short of the limit.
    shift = min(whole - left, limit - (left > 0)) - counts.processed
    for name in ("ready", "started", "processed", "completed"):
        setattr(counts, name, getattr(counts, name) + shift)


def count_lightnings_epoch() -> None:
    """Count the epoch for which Lightning is fetching a batch as begun, if Lightning hasn't.

    It omits that after a resume from an epoch's last step. It then takes each later checkpoint for
    the end of an epoch, and a resume from one would repeat the epoch's batches.
    """
    if (loop := _find_fit_loop()) is None or not any(o is loop.epoch_loop for o in _owners()):
        return
    epochs = loop.epoch_progress
    if epochs.current.ready == epochs.current.processed:
        epochs.increment_ready()
        epochs.increment_started()


def is_lightning_in_step() -> bool:
    """Return True if Lightning is saving, as after an exception, a step that it will repeat."""
    if (loop := _find_fit_loop()) is None:
        return False
    counts = loop.epoch_loop.batch_progress.current
    return counts.ready > counts.processed


def has_lightning_ended_epoch() -> bool:
    """Return True if Lightning will take no more batches, as at `limit_train_batches`."""
    loop = _find_fit_loop()
    return loop is not None and loop.epoch_loop.batch_progress.is_last_batch


def _find_trainers_epoch() -> int:
    """Return the epoch of the Lightning or Hugging Face trainer that led to this call, or 0."""
    if (loop := _find_fit_loop()) is not None:
        return loop.epoch_progress.current.processed
    trainer = getattr(sys.modules.get("transformers.trainer"), "Trainer", ())
    return next((int(o.state.epoch or 0) for o in _owners() if issubclass(type(o), trainer)), 0)


def _find_fit_loop() -> Any:
    return next((owner for owner in _owners() if type(owner).__name__ == "_FitLoop"), None)


def check_trackable(loader: DataLoader) -> None:
    """Raise `UsageError` for a loader whose batches don't follow from their number."""
    if not getattr(loader, "in_order", True) or getattr(loader, "skip_batches", None):
        raise UsageError(
            "A loader that skips batches, or has in_order=False, can't tell what was consumed."
        )


def _by_accelerate(consumer: Consumer) -> Consumer:
    return consumer._replace(is_accelerate=True, is_divided=accelerate_processes() > 1)


def _is_accelerates(value: object) -> bool:
    return type(value).__module__ == "accelerate.data_loader" and not _only_skips(value)


def _only_skips(value: object) -> bool:
    """Return True for an unprepared loader after `skip_first_batches`. It divides nothing."""
    return type(value).__name__ == "SkipDataLoader"


def _owner(frame: FrameType) -> Any:
    return frame.f_locals.get("self") if frame.f_code.co_varnames[:1] == ("self",) else None


def _owners() -> Iterator[Any]:
    """Yield the objects whose methods led to this call, innermost first."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield _owner(frame)
