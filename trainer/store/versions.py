"""Keeps a run on the version of its data that it began with."""

from __future__ import annotations

import logging
from typing import Any

from readers.base import Reader
from readers.datasets.dataset import DatasetReader
from readers.errors import ChangedError, PrunedError
from readers.io import storage
from readers.loading.states import as_saved, saved_versions
from readers.migrations import upgrade_versions
from trainer.store.card import UNCHECKED, Card
from trainer.store.checkpoints import MODEL, CheckpointStore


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
        PrunedError: If it has not finished, and its version is gone.
    """
    if (state := CheckpointStore(output).latest_state()) is None:
        return data, eval_data
    identity, progress = state["identity"], state["progress"]
    reached_end = progress["stopped"] or progress["epoch"] >= identity.get("epochs", 0)
    has_failed = Card.of_run(output).rejection not in (None, UNCHECKED)
    is_finished = reached_end and (has_failed or storage.is_file(storage.join(output, MODEL)))
    way_on = f"To train on the new data, choose another --output and add --continue-from {output}."
    if has_failed:
        way_on = "It failed its gate, so to train on the new data, choose another --output."
    saved = identity.get("data version")
    try:
        if is_finished:
            _check_unchanged(output, data, saved, way_on)
            return data, eval_data
        data = as_saved(data, upgrade_versions(saved))
    except PrunedError as error:
        problem = "has finished" if is_finished else "can't be resumed"
        raise PrunedError(f"The run in {output} {problem}. {error} {way_on}") from None
    try:
        return data, eval_data and as_saved(eval_data, identity.get("evaluation data version", ()))
    except PrunedError as error:  # A resumed run may be given any evaluation data.
        logging.getLogger("dataprep").warning("%s Evaluating on the newest.", error)
        return data, eval_data


def _check_unchanged(output: str, data: Reader, saved: Any, way_on: str) -> None:
    """Refuse a later version of a finished run's dataset, if the run would get other records."""
    if not isinstance(data, DatasetReader):
        return
    then = data.at_versions(upgrade_versions(saved))
    if then.fingerprint() != data.fingerprint():
        names = (f"{root}@{one.number}" for root, one in then.manifests.items())
        raise ChangedError(
            f"The run in {output} has finished, and its data has changed since. {way_on} To go on "
            f"with the data that it had, name {' and '.join(names)}."
        )
