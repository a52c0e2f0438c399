"""The files that a training run keeps beside its checkpoints, and the record of them."""

from __future__ import annotations

import os
from pathlib import Path

from readers.errors import OutputExistsError
from readers.io import owned, storage
from readers.io.drafts import Draft
from trainer import migrations
from trainer.store import card, transfer
from trainer.store.checkpoints import MODEL, CheckpointStore

SAVED_MODEL = "saved_model"
HISTORY = "history.json"
HISTORY_PLOT = "history.png"
_FILES = (MODEL, card.NAME, card.STATS, HISTORY, HISTORY_PLOT)
_RUN_RECORD = ".dataprep-run"
_SAVED_MODEL_RECORD = ".dataprep-model"
_GRAPH_FILE = "saved_model.pb"


def claim_run_folder(output: str) -> None:
    """Record the names that a run writes in `output`, and refuse if a user's file has one."""
    saved_model = storage.join(output, SAVED_MODEL)
    owned.check_inside(output, [f"{SAVED_MODEL}/{_GRAPH_FILE}"])
    recorded = owned.read_record(output, _RUN_RECORD)
    if recorded is None and migrations.is_unrecorded_run(storage.join(output, card.NAME)):
        recorded = list(_FILES)
        if files := migrations.saved_model_files(saved_model):
            owned.write_record(saved_model, _SAVED_MODEL_RECORD, files)
    ours = {name for name in recorded or () if not os.path.islink(storage.join(output, name))}
    owned.check_free(output, set(_FILES) - ours)
    is_ours = owned.read_record(saved_model, _SAVED_MODEL_RECORD) is not None
    if storage.is_file(saved_model) or (
        not is_ours and storage.is_file(storage.join(saved_model, _GRAPH_FILE))
    ):
        raise OutputExistsError(
            f"{saved_model} is not this run's, and would be replaced. Move it away, or choose "
            "another --output."
        )
    owned.write_record(output, _RUN_RECORD, _FILES)


def publish_models(store: CheckpointStore, draft: Draft, folder: Path, *, served: bool) -> None:
    """Replace the run's models with the Keras file in `folder` and, if `served`, its SavedModel."""
    target = storage.join(store.output, SAVED_MODEL)
    store.check_lock()
    # The old SavedModel goes first, so that it never stands beside a newer Keras file.
    if earlier := owned.read_record(target, _SAVED_MODEL_RECORD):
        owned.remove_published(target, _SAVED_MODEL_RECORD, earlier, marker=_GRAPH_FILE)
    store.check_lock()
    draft.publish_file(str(folder / MODEL), storage.join(store.output, MODEL))
    if served:
        draft.publish_folder(
            transfer.files_in(folder / SAVED_MODEL),
            target,
            marker=_GRAPH_FILE,
            record=_SAVED_MODEL_RECORD,
            check=store.check_lock,
        )
