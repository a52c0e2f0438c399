"""Upgrades what earlier releases stored, so that no other module asks which release wrote it."""

from __future__ import annotations

import ast
from typing import Any

from readers.migrations import upgrade_origins
from readers.redaction import conceal, new_salt


def upgrade_card(stored: dict[str, Any]) -> None:
    """Bring the parsed JSON of a `model.json` up to date in place, and remove its version."""
    if stored.pop("version") < 3:
        for dataset in stored.get("origin", ()):
            upgrade_origins(dataset["conversions"])


def upgrade_model_params(stored: dict[str, Any] | str | None) -> dict[str, Any] | None:
    """Return the model's parameters in a checkpoint as `conceal` gives them, or None if unknown.

    Checkpoints of version 1 held them as Python source, and only if all were literals.
    """
    return conceal(ast.literal_eval(stored), new_salt()) if isinstance(stored, str) else stored
