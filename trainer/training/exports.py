"""Puts the trained model into the output folder, as `model.keras` and as a SavedModel."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import keras
import tensorflow as tf

from readers.base import Reader
from readers.errors import DataprepError
from trainer.data.batches import Spec, Tensors, features_of
from trainer.data.columns import LabelPipeline
from trainer.data.pipeline import Pipeline, read_tasks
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


def check_padding(model: keras.Model, pipeline: Pipeline) -> None:
    """Refuse a model whose scores depend on how far `--label` pads the lists of a batch."""
    if not isinstance(pipeline, LabelPipeline):
        return
    for column, records in pipeline.uneven_lists():
        batch, alone = (features_of(pipeline.parse(some)) for some in (records, records[:1]))
        if serving.depends_on_neighbours(model, batch, {0: alone}):
            raise DataprepError(
                f"The lists in {column!r} are padded with zeros to the longest in their batch, and "
                "the model doesn't ignore the padding, so a row's score would depend on its "
                "neighbours. Give its keras.Input ragged=True or a fixed length, or, if no real ID "
                "is 0, give its Embedding mask_zero=True."
            )


def export(
    model: keras.Model,
    store: CheckpointStore,
    write_saved_model: Callable[[Path], str | None] | None,
) -> None:
    """Replace the earlier exports once both new ones are made.

    `write_saved_model` is given the local folder that holds the new `model.keras`. If it returns a
    reason why there can be no SavedModel, `model.keras` is kept, and the reason raised.
    """
    with transfer.local_draft(store.output) as (draft, folder):
        # The optimizer's state is in the checkpoints. Left out here, it can't triple the file's
        # size, nor make it need the user's classes to load.
        with blame(f"The model can't be saved as {MODEL}"), without_training_state(model):
            model.save(folder / MODEL)
        obstacle = write_saved_model(folder) if write_saved_model else None
        publish_models(store, draft, folder, served=bool(write_saved_model) and not obstacle)
    if obstacle:
        raise DataprepError(
            f"The model can't be a SavedModel: {obstacle} {MODEL} is written. If that is enough, "
            "repeat the command with --no-saved-model, which trains no further."
        )


def write_saved_model(
    assembly: Assembly, data: Reader, spec: Spec, features: Tensors, draft: Path, *, rebuild: bool
) -> str | None:
    """Write the SavedModel into `draft`, and check it on `features`, a real batch of `spec`.

    `rebuild` exports a copy of the model, for variables that live on other machines. Return the
    reason if the model can't be a SavedModel. One whose SavedModel differs is an error.
    """
    trained = assembly.model
    if rebuild:
        assembly.rebuild()
        assembly.load(str(draft / MODEL), features)
    examples = _examples(assembly, data)
    try:
        serving.export(assembly.model, spec, examples, draft / SAVED_MODEL)
    except DataprepError as error:
        return " ".join(str(error.__cause__ or error).split())[:600]
    serving.check_export(draft / SAVED_MODEL, trained, spec, features, examples)
    return None


def _examples(assembly: Assembly, data: Reader) -> serving.ExampleEndpoint | None:
    """Return what the endpoint `serve_examples` needs, or None for a run without `--label`."""
    training, prediction = (assembly.pipeline(data, m) for m in (Mode.TRAINING, Mode.PREDICTION))
    if not (isinstance(training, LabelPipeline) and isinstance(prediction, LabelPipeline)):
        return None
    batches = map(training.labelled, read_tasks(training.reader, training.reader.tasks()))
    records = tf.constant(next(filter(len, batches))[:_CHECKED_EXAMPLES].to_pylist())
    return serving.ExampleEndpoint(prediction.parse, records, training.parse(records)[0])
