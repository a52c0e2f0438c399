"""Checks of the saved states of `TaskDataset` and `TaskQueue`."""

from __future__ import annotations

from collections.abc import Mapping

from readers.errors import DataprepError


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
