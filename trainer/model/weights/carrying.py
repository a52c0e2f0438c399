"""Rearranges an earlier run's checkpoint into one that a continued run's learner can restore."""

from __future__ import annotations

import collections
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np

from readers.errors import DataprepError
from trainer.layers.rows import row_file
from trainer.migrations import upgrade_optimizer_state
from trainer.model import variables
from trainer.model.weights.files import CheckpointLayer, checkpoint_layers, listed_layers
from trainer.model.weights.growth import Growth
from trainer.model.weights.pairing import pair_layers
from trainer.private.keras import optimizer_slots

# What an optimizer's variable is called, and the number of the model's variable that it is for.
Slot = tuple[str, int | None]


def describe_slots(model: keras.Model) -> list[Slot]:
    """Say what each variable of the model's built optimizer is."""
    numbers = {id(variable): number for number, variable in enumerate(model.variables)}
    owners = optimizer_slots(model.optimizer)
    seen: collections.Counter[str] = collections.Counter()
    slots: list[Slot] = []
    for variable in variables.optimizer_variables(model):
        if id(variable) in owners:
            name, owner = owners[id(variable)]
            slots.append((name, numbers[id(owner)]))
        else:
            seen[name := "slot" if len(variable.shape) else variable.name] += 1
            slots.append((f"{name} {seen[name]}", None))
    return slots


def layers_in(
    identity: Mapping[str, Any], model: keras.Model
) -> list[tuple[CheckpointLayer, CheckpointLayer]] | None:
    """Pair each of the model's layers with the checkpoint's, or return None if one has none."""
    ours = {one.entry: one for one in checkpoint_layers(model)}
    stored = {one.entry: one for one in listed_layers(identity) or ours.values()}
    pairs = pair_layers(list(ours), list(stored), is_same_model=True)
    is_whole = len(pairs) == len(ours) == len(stored)
    return [(ours[one], stored[other]) for one, other in pairs.items()] if is_whole else None


def rearrange(source: Path, identity: Mapping[str, Any], growth: Growth, target: Path) -> None:
    """Write into `target` the model's weights, and the rest of the checkpoint in `source`."""
    model, pairs = growth.model, layers_in(identity, growth.earlier)
    if pairs is None:
        raise DataprepError("The run's last checkpoint is of another model. Use --init-from.")
    numbers = {
        a: b for ours, theirs in pairs for a, b in zip(ours.arrays, theirs.arrays, strict=True)
    }
    for ours, theirs in pairs:
        for part in ("rows", "optimizer") if ours.rows is not None else ():
            (target / row_file(ours.rows, part)).symlink_to(
                source.absolute() / row_file(theirs.rows, part)
            )

    # The other variables are the layers' random states.
    arrays = variables.read(model.variables)
    stored = variables.load_arrays(source / variables.MODEL_FILE)
    used = set(numbers.values())
    seeds = (array for number, array in enumerate(stored) if number not in used)
    for number in range(len(arrays)):
        if number not in numbers:
            arrays[number] = next(seeds, arrays[number])
    variables.save_arrays(target / variables.MODEL_FILE, arrays)
    state = _optimizer_state(source, identity, growth, numbers)
    variables.save_arrays(target / variables.OPTIMIZER_FILE, state)


def _optimizer_state(
    source: Path, identity: Mapping[str, Any], growth: Growth, numbers: Mapping[int, int]
) -> list[np.ndarray]:
    """Return the stored optimizer's variables in the order and the sizes of the model's.

    `numbers` maps the number of each of the model's weights to its number in the checkpoint.
    """
    model = growth.model
    slots = describe_slots(model)
    if ("slot 1", None) in slots and any(ours != theirs for ours, theirs in numbers.items()):
        raise DataprepError(
            "The layers have changed places, and this optimizer doesn't tell which of its "
            "variables is for which weight. Build the layers in the earlier order."
        )
    state = variables.load_arrays(source / variables.OPTIMIZER_FILE)
    if "slots" not in identity:
        state = upgrade_optimizer_state(state, model.optimizer)
    if len(listed := identity.get("slots", slots)) != len(state):
        raise DataprepError("The run had an optimizer with other settings. Use --init-from.")
    by_slot = dict(zip(map(tuple, listed), state, strict=True))
    carried, weights = variables.read(variables.optimizer_variables(model)), model.variables
    for place, (name, owner) in enumerate(slots):
        found = by_slot.get((name, None if owner is None else numbers[owner]))
        if found is not None and owner is not None:
            # A moving average of the weights starts at the weights.
            weight = weights[owner]
            fresh = np.asarray(weight.numpy()) if name.endswith("average") else carried[place]
            found = growth.spread(found, weight, fresh)
        carried[place] = carried[place] if found is None else found
    return carried
