"""Checks saved states, and finds the version of the data that one was saved with."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Mapping

from readers.base import Reader
from readers.datasets.dataset import DatasetReader
from readers.datasets.versions import SavedVersion
from readers.errors import DataprepError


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
