"""Makes sure that trained weights meet the preprocessing that they were trained with.

The model is built anew from its file for each job, and a vocabulary in another order would give
wrong results without an error. So a training records what the file read and what its
preprocessing layers hold, and every later job compares.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import os
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from dataprep.hooks import usage
from readers.base import digest
from readers.errors import ChangedError
from trainer.private.keras import layers_of
from trainer.store.card import MODEL, NAME, Card

_LOOKUPS = (keras.layers.StringLookup, keras.layers.IntegerLookup)
# These read in C++, where Python raises no audit event. Each takes the path first.
_NATIVE_READERS = (
    (tf.lookup.TextFileInitializer, "__init__", "filename"),
    (tf.io.gfile.GFile, "__init__", "name"),
    (tf.io, "read_file", "filename"),
)
_REMEDY = f"Put it back as it was, use {MODEL} or saved_model as they are, or train anew."
log = logging.getLogger("dataprep")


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
        change = f"The {usage.describe(key)}, which the model file reads, changed since training"
        if key.startswith(("module:", "variable:")):
            log.warning("%s. The results are wrong if that changes the model's inputs.", change)
        else:
            raise ChangedError(
                f"{change}. {_REMEDY} If the change is harmless, delete its line in {NAME}."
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


def check_layers(model: keras.Model, trained: Card) -> list[str]:
    """Return a digest of each preprocessing layer, and refuse one that changed since training."""
    layers = [(layer, _constants(layer)) for layer in layers_of(model)]
    found = [(layer, digest(constants)) for layer, constants in layers if constants is not None]
    for (layer, now), then in zip(found, trained.preprocessing, strict=False):
        if now != then:
            what = "another vocabulary" if isinstance(layer, _LOOKUPS) else "other constants"
            raise ChangedError(
                f"The model file gives the {type(layer).__name__} layer {layer.name!r} {what} "
                f"than it was trained with. {_REMEDY}"
            )
    return [now for _, now in found]


def _constants(layer: keras.Layer) -> Any:
    """Return what a preprocessing layer holds outside its weights, or None for another layer."""
    if isinstance(layer, _LOOKUPS):
        keys, indices = (one.numpy() for one in layer.lookup_table.export())
        return keys[np.argsort(indices)].tolist()
    if isinstance(layer, keras.layers.Normalization):
        return [np.asarray(one).tolist() for one in (layer.input_mean, layer.input_variance)]
    if isinstance(layer, keras.layers.Discretization):
        return [np.asarray(layer.bin_boundaries).tolist()]
    return None


def warn_of_unadapted(model: keras.Model) -> None:
    """Warn of each lookup or Normalization layer of a built model that was never adapted."""
    for layer in layers_of(model):
        if isinstance(layer, _LOOKUPS) and not _constants(layer):
            effect, arguments = "all values are unknown to it", "vocabulary=stats[NAME].vocabulary"
        elif isinstance(layer, keras.layers.Normalization) and _is_identity(layer):
            effect = "it changes nothing"
            arguments = "axis=None, mean=stats[NAME].mean, variance=stats[NAME].variance"
        else:
            continue
        log.warning(
            "The %s layer %r was never adapted, so %s. Give custom_model a parameter `stats`, "
            "and the layer %s.",
            *(type(layer).__name__, layer.name, effect, arguments),
        )


def _is_identity(layer: keras.layers.Normalization) -> bool:
    if layer.input_mean is not None or not layer.built:
        return False
    return not np.any(layer.adapt_mean.numpy()) and bool(np.all(layer.adapt_variance.numpy() == 1))
