"""What the PyTorch dataset and the task queue share: seeded orders, and checks of saved state."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from readers.errors import DataprepError, check_version

STATE_VERSION = 1


def permutation(count: int, *seeds: int) -> np.ndarray:
    """An order that depends only on its arguments, in every release."""
    # Saved positions rely on it, and numpy freezes the stream of RandomState alone.
    words = [part for seed in seeds for part in divmod(seed % 2**64, 2**32)]
    return np.random.RandomState(words).permutation(count)


def new_state(kind: str, settings: Mapping[str, Any], **position: Any) -> dict[str, Any]:
    return {"kind": kind, "version": STATE_VERSION, "settings": dict(settings), **position}


def check_state(
    state: Mapping[str, Any], kind: str, settings: Mapping[str, Any], newest: int = STATE_VERSION
) -> None:
    """Refuse state that would put a position in another order of records."""
    if not isinstance(state, Mapping) or state.get("kind") != kind:
        raise DataprepError(f"This isn't the state of a {kind}. Pass what its state_dict() gave.")
    check_version(f"This {kind} state", state["version"], newest)
    for name, value in settings.items():
        if (saved := state["settings"].get(name)) != value:
            raise DataprepError(
                f"The state was saved with {name} {saved!r}, and now it is {value!r}, so records "
                "would be lost or repeated. Go back to that, or start without the state."
            )
