"""`model.json`: what evaluation and prediction need to build a trained model again."""

from __future__ import annotations

import ast
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from readers.base import Reader
from readers.errors import CorruptDataError, DataprepError, check_version
from readers.io import storage
from readers.schema import Schema, schema_from_json, schema_to_json
from trainer.training import checkpoints

NAME = "model.json"
MODEL = "model.keras"


@dataclass(frozen=True, kw_only=True)
class Card:
    """columns: with a label, the other columns. inputs: how many tensors the model takes."""

    custom_model: str | None = None
    model_params: dict[str, Any] | None = None
    label: str | None = None
    fill_nulls: bool = False
    columns: Schema | None = None
    class_names: list[str] | None = None
    inputs: int | None = None

    def write(self, folder: Path) -> None:
        stored = {
            "version": checkpoints.VERSION,
            **vars(self),
            "model_params": as_literal(self.model_params),
            "columns": schema_to_json(self.columns),
        }
        storage.write_atomically(str(folder / NAME), json.dumps(stored, indent=1).encode())

    @classmethod
    def beside(cls, weights: Path) -> Card:
        """The card of an output folder, a file in it or one of its checkpoints; else a blank."""
        is_checkpoint = weights.parent.name == checkpoints.FOLDER
        folder = weights.parent.parent if is_checkpoint else weights
        path = (folder if folder.is_dir() else folder.parent) / NAME
        if not path.is_file():
            return cls()
        try:
            stored = json.loads(path.read_bytes())
            check_version(path, stored.pop("version"), checkpoints.VERSION)
            stored["model_params"] = ast.literal_eval(stored["model_params"] or "None")
            stored["columns"] = schema_from_json(stored["columns"])
            return cls(**stored)
        except (ValueError, SyntaxError, LookupError, TypeError, AttributeError) as error:
            raise CorruptDataError(
                f"{path} can't be read ({error}). Restore it, or remove it and give the "
                "--model-params and --label of the training again."
            ) from None


def as_literal(params: Any) -> str | None:
    """Model parameters as Python source, which keeps tuples apart from lists.

    None if they hold other objects than literals; the caller then has to pass them each time.
    """
    text = repr(dict(sorted((params or {}).items())))
    try:
        ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return None
    return text


def find_weights(path: Path) -> Path:
    """The Keras file or the checkpoint folder that holds the weights that `path` names."""
    if path.is_file():
        return path
    if (path / checkpoints.INDEX).exists():
        return checkpoints.read_checkpoint(path).folder
    if (path / MODEL).is_file():
        return path / MODEL
    if (latest := checkpoints.CheckpointStore(path).latest()) is not None:
        return latest.folder
    raise DataprepError(
        f"{path} holds no trained model. Give the --output of `dataprep train`, one of its "
        "checkpoint folders, or a .keras or .weights.h5 file."
    )


def check_classes(trained: list[str] | None, reader: Reader) -> None:
    """Labels number the folders of each source, so a missing folder shifts all that follow it."""
    found = reader.metadata.class_names
    if trained and found and found != trained[: len(found)]:
        number = next(i for i, name in enumerate(found) if trained[i : i + 1] != [name])
        was = repr(trained[number]) if number < len(trained) else "no class"
        raise DataprepError(
            f"Label {number} stands for {was} in the training data and for {found[number]!r} "
            "here. Give both sources the same class folders, or set `label` in a hook."
        )
