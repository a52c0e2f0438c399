"""Makes sure that trained weights meet the preprocessing that they were trained with.

The model is built anew from its file for each job, and a vocabulary in another order would give
wrong results without an error. So a training records what the file read and what its
preprocessing layers hold, and every later job compares.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from dataprep.hooks import usage
from readers.base import digest
from readers.errors import ChangedError, DataprepError
from trainer.model.layout import describe_layers
from trainer.private.keras import layers_of
from trainer.store.card import MODEL, NAME, Card

# These read in C++, where Python raises no audit event. Each takes the path first.
_NATIVE_READERS = (
    (tf.lookup.TextFileInitializer, "__init__", "filename"),
    (tf.io.gfile.GFile, "__init__", "name"),
    (tf.io, "read_file", "filename"),
)
_REMEDY = f"Put it back as it was, use {MODEL} or saved_model as they are, or train anew."


class UsageRecord:
    """Records what the model file in `folder` reads, and refuses files changed since training."""

    def __init__(self, folder: str, trained: Card) -> None:
        self._folder, self._trained = folder, trained.used
        self.used: dict[str, str] = {}

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        recorder = usage.start(self._folder)
        try:
            with _noting_native_reads(recorder):
                yield
            used = recorder.collect()
        finally:
            recorder.stop()
        for key, value in used.items():
            # AutoGraph reads the source of the functions that it converts.
            is_source = key.startswith("file:") and key.endswith(".py")
            if value not in (usage.WRITTEN, usage.UNSEEN) and not is_source:
                self._compare(key, value)
                self.used[key] = value

    def _compare(self, key: str, value: str) -> None:
        if value in (self._trained.get(key, value), self.used.get(key)):
            return
        raise ChangedError(
            f"The {usage.describe(key)}, which the model file reads, changed since training. "
            f"{_REMEDY} If the change is harmless, delete its line in {NAME}."
        )


@contextlib.contextmanager
def _noting_native_reads(recorder: usage.Recorder) -> Iterator[None]:
    """Tell `recorder` of the files that TensorFlow's C++ code opens within the block."""

    def noting(read: Callable[..., Any], keyword: str, place: int) -> Callable[..., Any]:
        @tf.autograph.experimental.do_not_convert
        @functools.wraps(read)
        def noted(*arguments: Any, **options: Any) -> Any:
            path = arguments[place] if len(arguments) > place else options.get(keyword)
            if isinstance(path, str | os.PathLike):
                mode = str(options.get("mode", "".join(map(str, arguments[2:3]))))
                writes = keyword == "name" and mode.startswith(("w", "a"))
                recorder.note_event("open", (path, None, os.O_WRONLY * writes))
            return read(*arguments, **options)

        return noted

    with contextlib.ExitStack() as stack:
        for owner, name, keyword in _NATIVE_READERS:
            stack.callback(setattr, owner, name, read := getattr(owner, name))
            setattr(owner, name, noting(read, keyword, int(name == "__init__")))
        yield


def describe_constants(model: keras.Model) -> dict[keras.Layer, dict[str, Any]]:
    """Return what `Card.preprocessing` records of each preprocessing layer."""
    held = {layer: _constants(layer) for layer in layers_of(model)}
    held = {layer: constants for layer, constants in held.items() if constants is not None}
    entries = describe_layers(model) if held else {}
    described = {}
    for layer, constants in held.items():
        entry = entries[layer]
        which = entry.names if entry.is_named else (*entry.names, *sorted(entry.feeds))
        key = " ".join([type(layer).__name__, *which])
        described[layer] = {"layer": key, "size": len(constants), "digest": digest(constants)}
    return described


def check_constants(
    model: keras.Model, trained: Card, *, may_grow: bool = False, partly: bool = False
) -> None:
    """Refuse a preprocessing layer whose vocabulary or constants changed since training.

    `may_grow` lets a vocabulary have new values at its end. `partly` is for a changed model, of
    which only the lookup layers that the trained one had too are compared.
    """
    waiting, found = list(trained.preprocessing), describe_constants(model)
    unmatched = []
    for layer, now in found.items():
        namesakes = [one for one in waiting if one["layer"] == now["layer"]]
        then = now if now in namesakes else next(iter(namesakes), None)
        if then is None:
            unmatched.append(layer)
            continue
        waiting.remove(then)
        size = then["size"] if may_grow and is_lookup(layer) else None
        if digest(_constants(layer)[:size]) != then["digest"] and (is_lookup(layer) or not partly):
            raise _changed(layer, partly)
    # These were renamed, or the card doesn't say which layer is which.
    if partly and (len(waiting) != len(unmatched) or any(one["layer"] for one in waiting)):
        return
    digests = [one["digest"] for one in waiting]
    for layer in unmatched if digests else ():
        if found[layer]["digest"] not in digests and (is_lookup(layer) or not partly):
            raise _changed(layer, partly)


def _changed(layer: keras.Layer, partly: bool) -> ChangedError:
    what = "another vocabulary" if is_lookup(layer) else "other constants"
    afresh = (
        "Keep the earlier values first and in their order, as `stats` does. To start the feature "
        "afresh, give this layer and its table new names."
    )
    return ChangedError(
        f"The model file gives the {type(layer).__name__} layer {layer.name!r} {what} than it was "
        f"trained with. {afresh if partly else _REMEDY}"
    )


def is_lookup(layer: keras.Layer) -> bool:
    return isinstance(layer, keras.layers.StringLookup | keras.layers.IntegerLookup)


def vocabulary_of(lookup: keras.Layer) -> list[Any]:
    """Return the values of a lookup layer in the order of their numbers."""
    keys, indices = (one.numpy() for one in lookup.lookup_table.export())
    return keys[np.argsort(indices)].tolist()


def _constants(layer: keras.Layer) -> Any:
    """Return what a preprocessing layer holds outside its weights, or None for another layer."""
    if is_lookup(layer):
        return vocabulary_of(layer)
    if isinstance(layer, keras.layers.Normalization):
        return [np.asarray(one).tolist() for one in (layer.input_mean, layer.input_variance)]
    if isinstance(layer, keras.layers.Discretization):
        return [np.asarray(layer.bin_boundaries).tolist()]
    return None


def check_adapted(model: keras.Model) -> None:
    """Refuse a lookup or Normalization layer of a built model that was never adapted."""
    for layer in layers_of(model):
        if is_lookup(layer) and not vocabulary_of(layer):
            effect, arguments = "all values are unknown to it", "vocabulary=stats[NAME].vocabulary"
        elif isinstance(layer, keras.layers.Normalization) and _is_identity(layer):
            effect = "it changes nothing. If that is meant, set its `trainable` to False"
            arguments = "axis=None, mean=stats[NAME].mean, variance=stats[NAME].variance"
        else:
            continue
        raise DataprepError(
            f"The {type(layer).__name__} layer {layer.name!r} was never adapted, so {effect}. To "
            f"adapt it, give custom_model a parameter `stats`, and the layer {arguments}."
        )


def _is_identity(layer: keras.layers.Normalization) -> bool:
    if layer.input_mean is not None or not (layer.built and layer.trainable):
        return False
    return not np.any(layer.adapt_mean.numpy()) and bool(np.all(layer.adapt_variance.numpy() == 1))
