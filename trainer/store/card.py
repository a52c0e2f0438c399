"""`model.json` and `stats.json`: what a trained model was made from, and how to build it again."""

from __future__ import annotations

import ast
import json
import os
from dataclasses import dataclass, field
from typing import Any

from dataprep.statistics.fitted import FittedStats
from readers.base import Reader
from readers.errors import CorruptDataError, DataprepError, check_version
from readers.io import storage
from readers.schema import Schema, schema_from_json, schema_to_json
from trainer.migrations import upgrade_card
from trainer.requirements import RequirementError
from trainer.store.checkpoints import FOLDER, MODEL

VERSION = 3
NAME = "model.json"
STATS = "stats.json"
UNCHECKED = "it ended before --require was checked"


@dataclass(frozen=True, kw_only=True)
class Card:
    """The content of `model.json`.

    Attributes:
        model_params: The parameters of `custom_model` that may be stored.
        withheld_params: The names of the other parameters.
        columns: The type, unit and shape of each feature of the training data, if it has a schema.
        is_table: Whether that data was rows rather than Examples, or None if it is not known.
        inputs: The number of tensors that the model takes.
        origin: The datasets that the model was trained on, and what each was made from.
        used: A digest of each file, module and variable that the model file read.
        preprocessing: For each preprocessing layer, what tells it from the others (`layer`), and
            the `size` and `digest` of its vocabulary or constants.
        feeds: For each layer of `model.keras`, by its place, the inputs that reach it.
        continued_from: The run that this one continues.
        is_finished: Whether the run's last command has exported its model.
        rejection: Why the run has not passed `--require`, if it has not.
        stats: The statistics that `custom_model` got.
    """

    custom_model: str | None = None
    model_params: dict[str, Any] | None = None
    withheld_params: list[str] = field(default_factory=list)
    label: str | None = None
    weight: str | None = None
    fill_nulls: bool = False
    columns: Schema | None = None
    is_table: bool | None = None
    class_names: list[str] | None = None
    inputs: int | None = None
    origin: list[dict[str, Any]] = field(default_factory=list)
    used: dict[str, str] = field(default_factory=dict)
    preprocessing: list[dict[str, Any]] = field(default_factory=list)
    feeds: dict[str, list[str]] = field(default_factory=dict)
    continued_from: str | None = None
    is_finished: bool = True
    rejection: str | None = None
    stats: FittedStats | None = None

    def write(self, folder: str | os.PathLike[str]) -> None:
        if self.stats is not None:
            stats = json.dumps(self.stats.to_json()).encode()
            storage.write_atomically(storage.join(os.fspath(folder), STATS), stats)
        stored = {
            "version": VERSION,
            **vars(self),
            "model_params": repr(self.model_params),  # JSON would turn tuples into lists.
            "columns": schema_to_json(self.columns),
            "stats": self.stats is not None,
        }
        text = json.dumps(stored, indent=1)
        storage.write_atomically(storage.join(os.fspath(folder), NAME), text.encode())

    def check_accepted(self, path: str) -> None:
        """Refuse the run or the checkpoint at `path` unless the run has passed its `--require`.

        A Keras file that is named outright passes, since a run that fails exports none.
        """
        if self.rejection and not storage.is_file(path):
            remedy = "to accept this one, repeat its command without that --require"
            if self.rejection == UNCHECKED:
                remedy = "to finish this one, repeat its command"
            raise RequirementError(
                f"{path} is of a run that has not passed its gate: {self.rejection}. Use another "
                f"run or, {remedy}."
            )

    @classmethod
    def beside(cls, weights: str) -> Card:
        """Read the card of the run that wrote `weights`, or return a blank one if it has none."""
        folder = storage.parent(weights)
        if storage.basename(folder) == FOLDER:
            folder = storage.parent(folder)
        return cls.of_run(folder)

    @classmethod
    def of_run(cls, folder: str) -> Card:
        """Read the card in a run's output, or return a blank one if it has none."""
        if not storage.is_file(path := storage.join(folder, NAME)):
            return cls()
        try:
            stored = json.loads(storage.read_bytes(path))
            check_version(path, stored["version"], VERSION)
            upgrade_card(stored)
            stored["model_params"] = ast.literal_eval(stored["model_params"])
            stored["columns"] = schema_from_json(stored["columns"])
            stats = _read_stats(storage.join(folder, STATS)) if stored.pop("stats") else None
            return cls(**stored, stats=stats)
        except (ValueError, SyntaxError, LookupError, TypeError, AttributeError) as error:
            raise CorruptDataError(
                f"{path} can't be read ({error}). Restore it, or remove it and give the "
                "--model-params and --label of the training again."
            ) from None


def _read_stats(path: str) -> FittedStats:
    try:
        return FittedStats.from_json(json.loads(storage.read_bytes(path)), path)
    except (FileNotFoundError, ValueError):
        raise CorruptDataError(
            f"{path} is missing or damaged, and the model can't be built without it. "
            f"Restore it from a copy, or load {MODEL} with Keras."
        ) from None


def check_classes(trained: list[str] | None, reader: Reader) -> None:
    """Refuse data whose labels stand for other classes than the `trained` ones.

    Labels number the folders of each source, so a missing folder shifts all that follow it.
    """
    found = reader.metadata.class_names
    if trained and found and found != trained[: len(found)]:
        number = next(i for i, name in enumerate(found) if trained[i : i + 1] != [name])
        was = repr(trained[number]) if number < len(trained) else "no class"
        raise DataprepError(
            f"Label {number} stands for {was} in the training data and for {found[number]!r} "
            "here. Give both sources the same class folders, or set `label` in a hook."
        )
