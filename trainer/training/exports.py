"""Puts the trained model into the output folder, as `model.keras` and as a SavedModel."""

from __future__ import annotations

import logging
from collections.abc import Callable
from pathlib import Path

import keras
import tensorflow as tf

from readers.base import Reader
from readers.errors import DataprepError
from trainer.data.batches import Spec, Tensors
from trainer.data.columns import LabelPipeline
from trainer.data.pipeline import read_tasks
from trainer.mode import Mode
from trainer.model import serving
from trainer.private.keras import without_training_state
from trainer.store import transfer
from trainer.store.checkpoints import MODEL, CheckpointStore
from trainer.store.run_folder import SAVED_MODEL, publish_models
from trainer.training.assembly import Assembly
from trainer.usercode import blame

_CHECKED_EXAMPLES = 32


def check_saveable(model: keras.Model) -> None:
    """Refuse, before the training, a model that could not be saved after it."""
    with blame(f"The model can't be saved as {MODEL}"), without_training_state(model):
        keras.saving.serialize_keras_object(model)


def export(
    model: keras.Model, store: CheckpointStore, write_saved_model: Callable[[Path], bool] | None
) -> bool:
    """Replace the earlier exports once both new ones are made. Return True if one is a SavedModel.

    `write_saved_model` is given the local folder that holds the new `model.keras`.
    """
    with transfer.local_draft(store.output) as (draft, folder):
        # The optimizer's state is in the checkpoints. Left out here, it can't triple the file's
        # size, nor make it need the user's classes to load.
        with blame(f"The model can't be saved as {MODEL}"), without_training_state(model):
            model.save(folder / MODEL)
        served = write_saved_model is not None and write_saved_model(folder)
        publish_models(store, draft, folder, served=served)
    return served


def write_saved_model(
    assembly: Assembly, data: Reader, spec: Spec, features: Tensors, draft: Path, *, rebuild: bool
) -> bool:
    """Write the SavedModel into `draft`, and check it on `features`, a real batch of `spec`.

    `rebuild` exports a copy of the model, for variables that live on other machines. A model that
    can't be a SavedModel gets a warning and False. One whose SavedModel differs is an error.
    """
    trained = assembly.model
    if rebuild:
        assembly.rebuild()
        assembly.load(str(draft / MODEL), features)
    examples = _examples(assembly, data)
    try:
        serving.export(assembly.model, spec, examples, draft / SAVED_MODEL)
    except DataprepError as error:
        logging.getLogger("dataprep").warning(
            "Only %s is written, as the model can't be a SavedModel: %s",
            MODEL,
            " ".join(str(error.__cause__ or error).split())[:600],
        )
        return False
    serving.check_export(draft / SAVED_MODEL, trained, spec, features, examples)
    return True


def _examples(assembly: Assembly, data: Reader) -> serving.ExampleEndpoint | None:
    """Return what the endpoint `serve_examples` needs, or None for a run without `--label`."""
    training, prediction = (assembly.pipeline(data, m) for m in (Mode.TRAINING, Mode.PREDICTION))
    if not (isinstance(training, LabelPipeline) and isinstance(prediction, LabelPipeline)):
        return None
    batches = map(training.labelled, read_tasks(training.reader, training.reader.tasks()))
    records = tf.constant(next(filter(len, batches))[:_CHECKED_EXAMPLES].to_pylist())
    return serving.ExampleEndpoint(prediction.parse, records, training.parse(records)[0])
