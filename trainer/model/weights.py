"""Loads stored weights into a built model: all of them, or as many as fit for `--init-from`."""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import keras

from readers.errors import DataprepError
from readers.io import storage
from readers.wording import counted
from trainer.layers.rows import RowTrainer
from trainer.model import variables
from trainer.private.keras import layers_of, replacing_method, without_training_state
from trainer.store.transfer import local_copy


def load_weights(model: keras.Model, path: str) -> None:
    """Load all the weights from `path`, which `checkpoints.find_weights` gave."""
    with _visible(path) as local:
        _load_all(model, local, path)


def load_fitting_weights(model: keras.Model, path: str) -> None:
    """Load the layers that the stored model has in the same place and shape, and list the rest."""
    first = variables.read(model.variables)
    with _visible(path) as local:
        try:
            _load_all(model, local, path)
            return
        except DataprepError as error:
            variables.assign(model.variables, first)
            loaded = (_from_checkpoint if local.is_dir() else _from_keras_file)(model, local)
            if not loaded & set(map(id, model.weights)):
                raise DataprepError(f"No layer fits --init-from. {error}") from error
    left_out = _by_layer([weight for weight in model.weights if id(weight) not in loaded])
    logging.getLogger("dataprep").warning(
        "--init-from loaded %s, and left out %s for which %s has no weights that fit: %s.",
        counted(len(_by_layer(model.weights)) - len(left_out), "layer"),
        len(left_out),
        path,
        ", ".join(f"{_layer_path(own[0])} {tuple(own[0].shape)}" for own in left_out),
    )


def restore_weights(model: keras.Model, folder: Path) -> None:
    """Load the variables and Embedding rows of a local checkpoint, without the optimizer's."""
    variables.assign(model.variables, variables.load_arrays(folder / variables.MODEL_FILE))
    RowTrainer(model).restore(folder, with_optimizer=False)


@contextlib.contextmanager
def _visible(path: str) -> Iterator[Path]:
    if not (storage.is_file(path) or storage.is_folder(path)):
        raise DataprepError(
            f"This worker can't see {path}. Keep it in a store such as s3://, or on a file system "
            "that every machine mounts."
        )
    with local_copy(path) as local:
        yield local


def _load_all(model: keras.Model, local: Path, path: str) -> None:
    if local.is_dir():
        restore_weights(model, local)
        return
    try:
        with without_training_state(model):
            model.load_weights(local)
    except Exception as error:
        problem = " ".join(str(error).split())[:400]
        raise DataprepError(
            f"The weights in {path} don't load into this model: {problem} "
            "Use the model file and --model-params that it was trained with."
        ) from error


def _from_checkpoint(model: keras.Model, folder: Path) -> set[int]:
    """Load the layers that fit from a checkpoint, and return the `id` of each loaded variable.

    A checkpoint's arrays have no names, so they go in order up to the first layer that doesn't fit.
    """
    arrays = iter(variables.load_arrays(folder / variables.MODEL_FILE))
    loaded: set[int] = set()
    for own in _by_layer(model.variables):
        stored = list(itertools.islice(arrays, len(own)))
        if [array.shape for array in stored] != [tuple(one.shape) for one in own]:
            break
        variables.assign(own, stored)
        loaded.update(map(id, own))
    RowTrainer(model).restore(folder, with_optimizer=False)
    return loaded


def _from_keras_file(model: keras.Model, file: Path) -> set[int]:
    """Load the layers that fit from a Keras file, and return the `id` of each loaded variable.

    The file may hold the whole model or a backbone inside it. The reading that fills more wins.
    """
    first = variables.read(model.variables)

    def filled(target: keras.Model) -> int:
        loaded = _load_layers(target, file)
        variables.assign(model.variables, first)
        return sum(a.size for a, v in zip(first, model.variables, strict=True) if id(v) in loaded)

    targets = [layer for layer in layers_of(model) if isinstance(layer, keras.Model)]
    return _load_layers(max(targets, key=filled), file)


def _load_layers(model: keras.Model, file: Path) -> set[int]:
    """Load with Keras's `skip_mismatch`, but undo half-loaded layers and report the loaded ones."""
    loaded: set[int] = set()

    def load(layer: keras.Layer, load_own_variables: Callable[[Any], None], store: Any) -> None:
        inner = {id(one) for sublayer in layers_of(layer)[1:] for one in sublayer.weights}
        own = [weight for weight in layer.weights if id(weight) not in inner]
        first = variables.read(own)
        try:
            load_own_variables(store)
        except Exception:
            variables.assign(own, first)
            raise
        loaded.update(map(id, own))

    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(without_training_state(model))
        for layer in layers_of(model):
            watched = functools.partial(load, layer, layer.load_own_variables)
            stack.enter_context(replacing_method(layer, "load_own_variables", watched))
        # A file that can't be read loads nothing, and the caller has the reason already.
        with contextlib.suppress(Exception):
            model.load_weights(file, skip_mismatch=True)
            return loaded
    return set()


def _by_layer(weights: Sequence[keras.Variable]) -> list[list[keras.Variable]]:
    return [list(own) for _, own in itertools.groupby(weights, _layer_path)]


def _layer_path(weight: keras.Variable) -> str:
    return weight.path.rpartition("/")[0] or weight.path
