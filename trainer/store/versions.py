"""Keeps a run on the version of its data that it began with."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from readers.base import Reader
from readers.datasets.dataset import DatasetReader
from readers.datasets.versions import SavedVersion
from readers.errors import ChangedError, PrunedError
from readers.io import storage
from readers.loading.states import as_saved, saved_versions
from trainer.migrations import upgrade_data_versions
from trainer.store.card import UNCHECKED, Card
from trainer.store.checkpoints import FOLDER, MODEL, CheckpointStore


def describe_versions(data: Reader, eval_data: Reader | None, epochs: int) -> dict[str, Any]:
    """Return what `resumed_data` needs a checkpoint's identity to hold."""
    return {
        "data version": saved_versions(data),
        "evaluation data version": saved_versions(eval_data) if eval_data else [],
        "epochs": epochs,
    }


def resumed_data(
    output: str, data: Reader, eval_data: Reader | None
) -> tuple[Reader, Reader | None]:
    """Return the training and evaluation data at the versions that the run in `output` began with.

    Raises:
        ChangedError: If that run has finished, and its dataset has other records now.
        PrunedError: If it has not finished, and its version of either data is gone.
    """
    if (state := CheckpointStore(output).latest_state()) is None:
        return data, eval_data
    identity, progress = upgrade_data_versions(state["identity"]), state["progress"]
    reached_end = progress["stopped"] or progress["epoch"] >= identity["epochs"]
    card = Card.of_run(output)
    has_failed = card.rejection not in (None, UNCHECKED)
    is_finished = reached_end and (has_failed or storage.is_file(storage.join(output, MODEL)))
    way_on = _way_on(output, card)
    try:
        if is_finished:
            _check_unchanged(output, data, identity["data version"], way_on)
            return data, eval_data
        data = as_saved(data, identity["data version"])
    except PrunedError as error:
        problem = "has finished" if is_finished else "can't be resumed"
        raise PrunedError(f"The run in {output} {problem}. {error} {way_on}") from None
    try:
        return data, eval_data and as_saved(eval_data, identity["evaluation data version"])
    except PrunedError as error:
        # Callbacks such as EarlyStopping would compare scores on the new data with the old best.
        raise PrunedError(
            f"The run in {output} can't be resumed with this evaluation data. {error} To evaluate "
            "on another version from here on, name it: --eval-data DATASET@NUMBER."
        ) from None


def _way_on(output: str, card: Card) -> str:
    """Say how to train on the new data, in a way that `find_start` accepts for this run."""
    if card.rejection == UNCHECKED:
        return "To train on the new data, choose another --output."
    if card.rejection:
        return "It failed its gate, so to train on the new data, choose another --output."
    start = output if card.is_finished else f"with a checkpoint in {storage.join(output, FOLDER)}"
    return f"To train on the new data, choose another --output and add --continue-from {start}."


def _check_unchanged(output: str, data: Reader, saved: Iterable[SavedVersion], way_on: str) -> None:
    """Refuse a later version of a finished run's dataset, if the run would get other records."""
    if not isinstance(data, DatasetReader):
        return
    then = data.at_versions(saved)
    if then.fingerprint() != data.fingerprint():
        names = (f"{root}@{one.number}" for root, one in then.manifests.items())
        raise ChangedError(
            f"The run in {output} has finished, and its data has changed since. {way_on} To go on "
            f"with the data that it had, name {' and '.join(names)}."
        )
