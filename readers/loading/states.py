"""Saves and checks the states of loaders and queues, and finds the data that they were saved on."""

from __future__ import annotations

import copy
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from readers.base import Reader
from readers.datasets.dataset import DatasetReader
from readers.datasets.versions import SavedVersion
from readers.errors import DataprepError
from readers.loading.access import open_records
from readers.loading.epochs import EpochProgress, Epochs, cut, size_of
from readers.loading.ranks import RankPlace
from readers.loading.records import ReaderRecords
from readers.migrations import (
    DATASET_STATE_VERSION,
    upgrade_dataset_state,
    upgrade_settings,
    upgrade_source_versions,
)


def save_progress(epochs: Epochs, progress: EpochProgress) -> dict[str, Any]:
    """Return the state of a `TaskDataset`, as JSON values."""
    return {
        "kind": "TaskDataset",
        "version": DATASET_STATE_VERSION,
        "settings": dict(epochs.settings),
        "data versions": [saved_versions(source.reader) for source in epochs.sources],
        **vars(progress),
        "left": [cut(lane, 0, size_of(lane)) for lane in progress.left],
    }


def restore_progress(
    state: Mapping[str, Any],
    epochs: Epochs,
    plan_epochs: Callable[[Sequence[ReaderRecords]], Epochs],
    placement: RankPlace,
) -> tuple[Epochs, EpochProgress]:
    """Check a `TaskDataset` state. Return the epochs of the data it was saved on, and its progress.

    `plan_epochs` is called if a source has to go back to an earlier version.
    """
    check_kind(state, "TaskDataset")
    sources = list(epochs.sources)
    saved = upgrade_source_versions(state, len(sources))
    for at, (source, versions) in enumerate(zip(sources, saved, strict=False)):
        if (reader := as_saved(source.reader, versions)) is not source.reader:
            sources[at] = open_records("TaskDataset", reader, source.decodes, {})
    epochs = epochs if sources == epochs.sources else plan_epochs(sources)
    state = upgrade_dataset_state(state, sources, *placement)
    if any(state["left"]):  # Once an epoch is over, nothing depends on how it was ordered.
        readers = [source.reader for source in sources]
        check_settings(upgrade_settings(state["settings"], readers), epochs.settings)
    fields = {name: state[name] for name in EpochProgress.__dataclass_fields__ if name in state}
    return epochs, EpochProgress(**copy.deepcopy(fields))


def saved_versions(reader: Reader) -> list[list[int | str]]:
    """Return, as JSON, the version of each dataset that a reader serves."""
    manifests = reader.manifests.values() if isinstance(reader, DatasetReader) else ()
    return [[manifest.number, manifest.fingerprint()] for manifest in manifests]


def as_saved(reader: Reader, saved: Iterable[SavedVersion]) -> Reader:
    """Return `reader`, or a reader of the earlier versions that `saved_versions` gave.

    Raises:
        PrunedError: If one of those versions is gone.
    """
    if not isinstance(reader, DatasetReader):
        return reader
    earlier = reader.at_versions(saved)
    for root, then, now in zip(reader.manifests, earlier.versions, reader.versions, strict=True):
        if then != now:
            logging.getLogger("dataprep").warning(
                "Resuming on version %d of %s. Its newest is %d.", then, root, now
            )
    return earlier


def check_kind(state: object, kind: str) -> None:
    """Refuse anything but a state that the class named `kind` saved."""
    if not isinstance(state, Mapping) or state.get("kind") != kind:
        raise DataprepError(f"This isn't the state of a {kind}. Pass what its state_dict() gave.")


def check_settings(saved: Mapping[str, object], current: Mapping[str, object]) -> None:
    """Refuse a state whose positions refer to another order of records than the current one."""
    for name, value in current.items():
        if saved.get(name) != value:
            raise DataprepError(
                f"The state was saved with {name} {saved.get(name)!r}, and now it is {value!r}, so "
                "records would be lost or repeated. Go back to that, or start without the state."
            )
