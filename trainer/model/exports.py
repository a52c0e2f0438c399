"""The trained model on disk: `model.keras` and a SavedModel, and loading weights back."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any

import keras

from readers.errors import DataprepError
from readers.io import storage
from trainer.layers.rows import RowTrainer
from trainer.model import card, variables
from trainer.model.modelfile import blame
from trainer.private.keras import without_training_state

SAVED_MODEL = "saved_model"


def check_saveable(model: keras.Model) -> None:
    """Finds before the training what would otherwise fail after it."""
    with blame("The model can't be saved as model.keras"), without_training_state(model):
        keras.saving.serialize_keras_object(model)


def save_keras(model: keras.Model, output: Path) -> None:
    """The optimizer's state is in the checkpoints. Left out here, it can't triple the file's size,
    nor make it need the user's classes to load."""
    draft = output / f".partial-{card.MODEL}"
    with blame("The model can't be saved as model.keras"), without_training_state(model):
        model.save(draft)
    storage.sync(str(draft))
    draft.replace(output / card.MODEL)
    storage.sync(str(output))


def save_for_serving(model: keras.Model, features_spec: Any, output: Path) -> bool:
    """Writes the SavedModel. A model that can't be one is still trained, so that only warns."""
    draft = output / f".partial-{SAVED_MODEL}"
    storage.remove_tree(str(draft))
    try:
        with blame("The model can't be exported as a SavedModel"), without_training_state(model):
            model.export(str(draft), input_signature=[features_spec], verbose=False)
    except DataprepError as error:
        storage.remove_tree(str(draft))
        logging.getLogger("dataprep").warning("%s", error)
        return False
    draft.rename(output / SAVED_MODEL)
    return True


def load_weights(model: keras.Model, path: Path) -> None:
    """`path` is what `card.find_weights` gave, and `model` is built."""
    if not path.exists():
        raise DataprepError(
            f"This worker can't see {path}. Keep it on a file system that every machine mounts."
        )
    if path.is_dir():
        variables.assign(model.variables, variables.load_arrays(path / variables.MODEL_FILE))
        RowTrainer(model).restore(path, with_optimizer=False)
        return
    try:
        with without_training_state(model):
            model.load_weights(path)
    except Exception as error:
        problem = " ".join(str(error).split())[:400]
        raise DataprepError(
            f"The weights in {path} don't load into this model: {problem} "
            "Use the model file and --model-params that it was trained with."
        ) from error
