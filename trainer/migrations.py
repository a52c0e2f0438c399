"""Upgrades what earlier releases stored, so that no other module asks which release wrote it."""

from __future__ import annotations

import ast
import hashlib
import itertools
import json
import os
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from dataprep.runtime.userfile import Bundle
from readers.base import Reader, digest
from readers.io import owned, storage
from readers.migrations import released_fingerprint, upgrade_origins, upgrade_versions
from readers.redaction import conceal, new_salt

if TYPE_CHECKING:
    import keras


def upgrade_card(stored: dict[str, Any]) -> None:
    """Bring the parsed JSON of a `model.json` up to date in place, and remove its version."""
    if stored.pop("version") < 3:
        stored.setdefault("stats", False)
        stored["model_params"] = stored["model_params"] or "None"
        digests = stored.get("preprocessing", ())
        stored["preprocessing"] = [{"layer": None, "size": None, "digest": d} for d in digests]
        for dataset in stored.get("origin", ()):
            upgrade_origins(dataset["conversions"])


def upgrade_model_params(stored: dict[str, Any] | str | None) -> dict[str, Any] | None:
    """Return the model's parameters in a checkpoint as `conceal` gives them, or None if unknown.

    Checkpoints of version 1 held them as Python source, and only if all were literals.
    """
    return conceal(ast.literal_eval(stored), new_salt()) if isinstance(stored, str) else stored


class ReleasedOrder:
    """The order of an epoch that a checkpoint of version 1 left unfinished.

    Each shard was cut into tasks, which were shuffled without strata, laid end to end and cut into
    windows of `window_records`. The methods are those of `readers.loading.order.EpochOrder`.
    """

    def __init__(self, counts: list[int], layout: Mapping[str, int], epoch: int) -> None:
        self._layout, self._epoch = layout, epoch
        shards = itertools.pairwise([0, *itertools.accumulate(counts)])
        firsts = np.concatenate([np.arange(*span, layout["task_records"]) for span in shards])
        order = self._permutation(len(firsts), 0)
        self._ends = np.diff(firsts, append=sum(counts))[order].cumsum()
        self._shifts = np.append(firsts[1:], sum(counts))[order] - self._ends
        self.windows = -(-sum(counts) // layout["window_records"])

    def window(self, index: int) -> np.ndarray:
        """Return the numbers of one window's records, in the order in which they are served."""
        size = self._layout["window_records"]
        positions = np.arange(index * size, min((index + 1) * size, self._ends[-1]))
        numbers = np.sort(positions + self._shifts[self._ends.searchsorted(positions, "right")])
        return numbers[self._permutation(len(numbers), 1, index)]

    def _permutation(self, count: int, *purpose: int) -> np.ndarray:
        if not self._layout["shuffle"]:
            return np.arange(count)
        seeds = np.random.SeedSequence(self._layout["seed"], spawn_key=(self._epoch, *purpose))
        return np.argsort(np.random.PCG64(seeds).random_raw(count), kind="stable")


def released_order(
    shards: Mapping[str, tuple[int, int]], layout: Mapping[str, int], epoch: int
) -> ReleasedOrder | None:
    """Return the epoch's order if its `layout` began in a checkpoint of version 1, else None."""
    if "window_records" not in layout:
        return None
    return ReleasedOrder([count for _, count in shards.values()], layout, epoch)


def upgrade_identity(
    stored: dict[str, Any], optimizer: keras.Optimizer, data: Reader
) -> dict[str, Any]:
    """Return a checkpoint's identity as this release would have written it for `optimizer`.

    The first release had no class weights, and no loss scaling for a model file's optimizer.
    Neither release listed layers, the first learning rate or a digest of `dataset_fn`.
    Archives and folders had another fingerprint, also inside a model file's own reader.
    """
    counts, released = list(data.create_shards().values()), released_fingerprint(data)
    if isinstance(inner := getattr(getattr(data, "made", None), "inner", None), Reader):
        released = digest([data.create_shards(), released_fingerprint(inner)])
    if stored["data"] == digest([released, counts]):
        stored = stored | {"data": digest([data.fingerprint(), counts])}
    if stored["optimizer"] == type(getattr(optimizer, "inner_optimizer", None)).__name__:
        stored = stored | {"optimizer": type(optimizer).__name__}
    return dict.fromkeys(("class_weights", "weight", "rate", "dataset_fn")) | stored


def upgrade_data_versions(identity: dict[str, Any]) -> dict[str, Any]:
    """Add the keys of `describe_versions` to the identity of a checkpoint of version 1.

    Such a run counts as finished if it has exported a model, and takes any evaluation data.
    """
    released = {"data version": upgrade_versions(None), "evaluation data version": [], "epochs": 0}
    return released | identity


def upgrade_optimizer_state(
    stored: list[np.ndarray], optimizer: keras.Optimizer
) -> list[np.ndarray]:
    """Put the first values of a loss scale before arrays that were stored without loss scaling."""
    inner = getattr(optimizer, "inner_optimizer", None)
    if inner is None or len(stored) != len(inner.variables):
        return stored
    return [*(np.asarray(one.numpy()) for one in optimizer.variables[: -len(stored)]), *stored]


def is_unrecorded_run(card_path: str) -> bool:
    """Return True if this `model.json` is ours, which proves a run that 0.1 left no record of."""
    try:
        return {"version", "custom_model", "model_params"} <= json.loads(
            storage.read_bytes(card_path)
        ).keys()
    except (*storage.NO_SUCH_FILE, ValueError, AttributeError):
        return False


def saved_model_files(folder: str) -> list[str]:
    """List TensorFlow's own files in a SavedModel that 0.1 wrote, with no record."""
    own = r"(saved_model|fingerprint)\.pb|assets/[^/]+|variables/variables\.(index|data-\d+-of-\d+)"
    return [name for name in owned.list_entries(folder) if re.fullmatch(own, name)]


def checkpoint_files(index_path: str) -> list[str]:
    """List the files of a checkpoint that 0.1 wrote, as its index does. Others give none."""
    try:
        index = json.loads(storage.read_bytes(index_path))
        is_ours = {"digest", "state"} <= index.keys()
        return [storage.basename(index_path), *index["files"]] if is_ours else []
    except (*storage.NO_SUCH_FILE, ValueError, LookupError, TypeError, AttributeError):
        return []


def released_hook_digest(hook: object) -> str | None:
    """Return the digest that 0.1 recorded for a hook file, which covered its comments too."""
    if not isinstance(hook, str | os.PathLike):
        return None
    return hashlib.sha256(b"\0".join(Bundle.of(hook).code.values())).hexdigest()[:32]
