"""Loads stored weights into a built model, by the names of its layers.

files       lists the layers in a Keras file or a checkpoint, as `layout` describes a model's
pairing     decides which stored layer is which, and stops where two could be confused
growth      moves weights into a model whose vocabularies have taken in new values
carrying    rearranges a checkpoint, with its optimizer's state, for `--continue-from`
"""

from __future__ import annotations

import logging
from collections.abc import Mapping
from pathlib import Path

import keras

from readers.errors import DataprepError
from readers.wording import counted, first_few
from trainer.data.batches import Tensors
from trainer.layers.rows import RowTrainer
from trainer.model import variables
from trainer.model.layout import weighted_layers
from trainer.model.weights.files import Loader, StoredLayers, local_weights, open_layers
from trainer.model.weights.growth import Growth
from trainer.model.weights.pairing import check_distinct, pair_layers
from trainer.private.keras import layers_of


def load_weights(
    model: keras.Model,
    path: str,
    feeds: Mapping[str, list[str]] | None = None,
    *,
    partly: bool = False,
    in_order: bool = False,
    earlier: keras.Model | None = None,
    features: Tensors = None,
) -> Growth:
    """Load the weights at `path`, which `checkpoints.find_weights` gave.

    Args:
        model: A built model.
        path: A Keras file or a checkpoint.
        feeds: What the run's card records of the inputs that reach each layer.
        partly: Load the layers that fit and list the rest, instead of requiring the stored model.
        in_order: Also require each layer in its stored position.
        earlier: The model as the stored statistics build it, if the vocabularies have grown since.
        features: With `earlier`, a batch of the model's inputs.

    Returns:
        Where the stored entries of each weight have gone.
    """
    fitted = earlier or model
    growth = Growth(fitted, model)
    with local_weights(path) as local, open_layers(local, fitted, feeds or {}) as stored:
        loaders = _fitting(fitted, stored, path) if partly else _all(fitted, stored, path, in_order)
        # The rows of these may be too many to hold twice, so they go straight into the model.
        tables = {
            layer: loaders.pop(layer) for layer in RowTrainer(fitted).layers if layer in loaders
        }
        for layer, load in loaders.items():
            load(layer)
        growth.move_weights(features)
        for layer, load in tables.items():
            load(growth.counterparts[layer])
    return growth


def restore_weights(model: keras.Model, folder: Path) -> None:
    """Load the variables and Embedding rows that a learner of this very model saved."""
    variables.assign(model.variables, variables.load_arrays(folder / variables.MODEL_FILE))
    RowTrainer(model).restore(folder, with_optimizer=False)


def _all(
    model: keras.Model, stored: StoredLayers, path: str, in_order: bool
) -> dict[keras.Layer, Loader]:
    """Return a loader for every layer, and refuse a model that isn't the stored one."""
    ours = weighted_layers(model)
    pairs = pair_layers(list(ours.values()), list(stored.loaders), is_same_model=True)
    missing = [str(entry) for entry in ours.values() if entry not in pairs]
    unused = list(map(str, sorted(set(stored.required) - set(pairs.values()))))
    if missing or unused:
        raise DataprepError(
            f"The weights in {path} don't load into this model. "
            + f"They have nothing that fits {first_few(missing)}. " * bool(missing)
            + f"The model has no place for {first_few(unused)}. " * bool(unused)
            + "Use the model file and --model-params that it was trained with. To train a changed "
            "model from these weights, use --init-from."
        )
    if in_order and (moved := [str(one) for one in pairs if one.place != pairs[one].place]):
        raise DataprepError(
            f"The layers {first_few(moved)} have changed places, and the checkpoints beside {path} "
            "don't record names. Build the layers in the earlier order for this run."
        )
    return {layer: stored.loaders[pairs[entry]] for layer, entry in ours.items()}


def _fitting(model: keras.Model, stored: StoredLayers, path: str) -> dict[keras.Layer, Loader]:
    """Return a loader for each layer that fits, and log the others.

    The file may hold the whole model or a backbone inside it. The reading that fills most wins.
    """
    if not stored.has_names:
        check_distinct(stored.loaders, by_name=True)
    parts = [layer for layer in layers_of(model) if isinstance(layer, keras.Model)]
    readings = []
    for part in parts if stored.has_names else [model]:
        ours = weighted_layers(part)
        pairs = pair_layers(list(ours.values()), list(stored.loaders), is_same_model=False)
        readings.append({k: stored.loaders[pairs[one]] for k, one in ours.items() if one in pairs})
        if part is model and set(stored.required) <= set(pairs.values()) and pairs:
            break
    loaders, *others = sorted(readings, key=_size, reverse=True)
    if not loaders:
        raise DataprepError(
            f"No layer fits --init-from: {path} has {first_few(list(map(str, stored.loaders)))}. "
            "Give the layers that should start from it the same names and shapes."
        )
    if any(_size(other) == _size(loaders) and other.keys() != loaders.keys() for other in others):
        raise DataprepError(
            f"Several parts of the model could be confused as the one in {path}. Load the weights "
            "in custom_model, with the `load_weights` of each part that should have them."
        )
    if left_out := [str(one) for k, one in weighted_layers(model).items() if k not in loaders]:
        logging.getLogger("dataprep").warning(
            "--init-from loaded %s, and left out %s for which %s has no weights that fit: %s.",
            *(counted(len(loaders), "layer"), len(left_out), path, ", ".join(left_out)),
        )
    return loaders


def _size(loaders: Mapping[keras.Layer, Loader]) -> int:
    return sum(layer.count_params() for layer in loaders)
