"""Lists the layers in a Keras file or a checkpoint, each with a function that loads it."""

from __future__ import annotations

import contextlib
import functools
import json
import re
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import keras
import numpy as np
import tensorflow as tf

from readers.errors import CorruptDataError, DataprepError
from readers.io import storage
from trainer.layers import rowfile
from trainer.layers.embedding import Embedding
from trainer.layers.rows import RowTrainer, row_file
from trainer.model import variables
from trainer.model.layout import (
    LayerEntry,
    feeds_of,
    kinds_of,
    steps_of,
    stored_graph,
    weighted_layers,
)
from trainer.private.keras import own_variables
from trainer.store.checkpoints import INDEX, MODEL
from trainer.store.transfer import local_copy, scratch_folder

Loader = Callable[[keras.Layer], None]


class StoredLayers(NamedTuple):
    """The layers of a file.

    Attributes:
        loaders: For each layer, the function that puts its weights into a layer of a model.
        required: The layers that a model must have if it is to be the stored one.
        has_names: False for a checkpoint that lists no layers, whose entries are the model's own.
    """

    loaders: dict[LayerEntry, Loader]
    required: list[LayerEntry]
    has_names: bool = True


class CheckpointLayer(NamedTuple):
    """A layer in a checkpoint, with the numbers of its arrays and of its file of Embedding rows."""

    entry: LayerEntry
    arrays: list[int]
    rows: int | None


def checkpoint_layers(model: keras.Model) -> list[CheckpointLayer]:
    """Return where a checkpoint of `model` keeps each of its layers."""
    numbers = {id(variable): number for number, variable in enumerate(model.variables)}
    tables = {layer: number for number, layer in enumerate(RowTrainer(model).layers)}
    return [
        CheckpointLayer(entry, [numbers[id(v)] for v in own_variables(layer)], tables.get(layer))
        for layer, entry in weighted_layers(model).items()
    ]


def listed_layers(identity: Mapping[str, Any]) -> list[CheckpointLayer] | None:
    """Return the `checkpoint_layers` that a checkpoint's identity lists, if it does."""
    if (listed := identity.get("layers")) is None:
        return None
    return [CheckpointLayer(LayerEntry.from_json(entry), *rest) for entry, *rest in listed]


@contextlib.contextmanager
def local_weights(path: str) -> Iterator[Path]:
    """Provide a local copy of a file or a checkpoint that may be in a store."""
    if not (storage.is_file(path) or storage.is_folder(path)):
        raise DataprepError(
            f"This worker can't see {path}. Keep it in a store such as s3://, or on a file system "
            "that every machine mounts."
        )
    with local_copy(path) as local:
        yield local


@contextlib.contextmanager
def open_layers(
    local: Path, model: keras.Model, feeds: Mapping[str, list[str]]
) -> Iterator[StoredLayers]:
    """Open stored weights for `model`. `feeds` is what the run's card says of its model.keras."""
    if local.is_dir():
        yield _in_checkpoint(local, model)
        return
    if not local.name.endswith((".keras", ".weights.h5")):
        raise DataprepError(
            f"{local.name} is neither a .keras nor a .weights.h5 file. Load it with Keras, and "
            "save it as one."
        )
    with contextlib.ExitStack() as stack:
        try:
            arrays, config = str(local), {}
            if local.suffix == ".keras":
                with zipfile.ZipFile(local) as archive:
                    config = json.loads(archive.read("config.json"))
                    # HDF5 seeks, and each backward seek in a zip file reads it from the start.
                    scratch = stack.enter_context(scratch_folder())
                    arrays = archive.extract("model.weights.h5", scratch)
            file = stack.enter_context(h5py.File(arrays))
            stored = _in_keras_file(file, config, model, feeds if local.name == MODEL else {})
        except (OSError, zipfile.BadZipFile, LookupError, ValueError) as error:
            raise CorruptDataError(
                f"{local.name} can't be read as Keras weights ({error}). Restore it from a copy."
            ) from None
        yield stored


def _in_keras_file(
    file: h5py.File, config: Mapping[str, Any], model: keras.Model, known: Mapping[str, list[str]]
) -> StoredLayers:
    names: dict[str, str] = {}
    stores: dict[str, dict[str, h5py.Dataset]] = {}

    def visit(path: str, found: h5py.HLObject) -> None:
        parent, _, last = path.rpartition("/")
        if isinstance(found, h5py.Group) and last == "vars":
            names[parent] = found.attrs.get("name", "")
        elif isinstance(found, h5py.Dataset) and "optimizer" not in path.split("/"):
            stores.setdefault(parent.rpartition("/")[0], {})[last] = found

    file.visititems(visit)
    steps, feeds = steps_of(names, kinds_of(model)), known or feeds_of(stored_graph(config), names)
    widths = [layer.output_dim for layer in RowTrainer(model).layers]
    loaders: dict[LayerEntry, Loader] = {}
    for place, store in stores.items():
        shapes = tuple(store[key].shape for key in sorted(store))
        if "row_seed" in store:  # An Embedding that was never trained has no rows, and no width.
            shapes = (store["rows_1"].shape[1:] if "rows_1" in store else tuple(widths[:1]),)
        entry = LayerEntry(place, steps[place], shapes, tuple(feeds.get(place, ())))
        loaders[entry] = functools.partial(_load_from_file, store)
    # Other places may hold the state of metrics.
    required = [one for one in loaders if re.fullmatch("(layers/[^/]+/?)+", one.place)]
    return StoredLayers(loaders, required)


class _LazyStore(dict[str, Any]):
    """Reads each array when it is asked for, since an Embedding's may not fit in memory at once."""

    def __getitem__(self, key: str) -> np.ndarray:
        array = np.asarray(stored := super().__getitem__(key))
        is_bfloat = stored.attrs.get("dtype") == "bfloat16"
        return array.view(tf.bfloat16.as_numpy_dtype) if is_bfloat else array


def _load_from_file(store: Mapping[str, h5py.Dataset], layer: keras.Layer) -> None:
    layer.load_own_variables(_LazyStore(store))


def _in_checkpoint(folder: Path, model: keras.Model) -> StoredLayers:
    arrays = variables.load_arrays(folder / variables.MODEL_FILE)
    listed = listed_layers(json.loads((folder / INDEX).read_bytes())["state"]["identity"])
    layers = _leading_layers(model, arrays) if listed is None else listed

    def load(stored: CheckpointLayer, layer: keras.Layer) -> None:
        variables.assign(own_variables(layer), [arrays[number] for number in stored.arrays])
        if isinstance(layer, keras.layers.Normalization):
            layer.finalize_state()  # It computes with copies of its weights.
        if isinstance(layer, Embedding) and stored.rows is not None:
            rowfile.read(folder / row_file(stored.rows), layer.table, layer.name)

    loaders: dict[LayerEntry, Loader] = {one.entry: functools.partial(load, one) for one in layers}
    required = list(loaders)
    if listed is None and len(arrays) > len(model.variables):
        required.append(LayerEntry("a further layer", (), (arrays[-1].shape,), ()))
    return StoredLayers(loaders, required, has_names=listed is not None)


def _leading_layers(model: keras.Model, arrays: list[np.ndarray]) -> list[CheckpointLayer]:
    """Return the model's layers up to the first that doesn't fit the unnamed `arrays` in order."""
    pairs = zip(model.variables, arrays, strict=False)
    fits = [tuple(variable.shape) == array.shape for variable, array in pairs]
    end = [*fits, False].index(False)
    return [one for one in checkpoint_layers(model) if all(number < end for number in one.arrays)]
