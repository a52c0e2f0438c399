"""What a checkpoint was trained on and with, and whether a new run may go on from it."""

from __future__ import annotations

import ast
import logging
from pathlib import Path
from typing import Any

import keras

from readers.base import Reader, digest
from readers.errors import DataprepError
from readers.redaction import are_same, conceal
from trainer.migrations import upgrade_model_params
from trainer.options import TrainOptions
from trainer.private.keras import layers_of

_MUST_MATCH = {
    "data": "other data",
    "label": "another --label",
    "model_params": "other --model-params",
    "architecture": "another model",
    "optimizer": "another kind of optimizer",
}


def identify(model: keras.Model, path: str, data: Reader, options: TrainOptions) -> dict[str, Any]:
    """Describe what is being trained: the data, the built `model`, and its file at `path`."""
    layers = [(type(layer).__name__, _settings(layer)) for layer in layers_of(model)]
    weights = [(tuple(one.shape), one.dtype, one.trainable) for one in model.weights]
    data_digest = digest([data.fingerprint(), list(data.create_shards().values())])
    return {
        "data": data_digest,
        "label": options.label,
        # Every worker must arrive at the same digests, so the salt is not a random one.
        "model_params": conceal(options.params, data_digest),
        "architecture": digest([layers, weights]),
        "optimizer": type(model.optimizer).__name__,
        "code": digest(ast.unparse(ast.parse(Path(path).read_bytes()))),
    }


def check_same(
    stored: dict[str, Any], current: dict[str, Any], options: TrainOptions, output: str
) -> None:
    """Refuse to resume from a checkpoint whose `stored` identity is that of another run."""
    params = upgrade_model_params(stored["model_params"])
    if params is None or are_same(params, options.params):
        stored = stored | {"model_params": current["model_params"]}
    for key, difference in _MUST_MATCH.items():
        if stored[key] != current[key]:
            raise DataprepError(
                f"{output} has checkpoints of a run with {difference}, which can't be resumed. "
                f"Choose another --output; to start from these weights, add --init-from {output}."
            )
    if stored["code"] != current["code"]:
        logging.getLogger("dataprep").warning(
            "The model file has changed since the checkpoint. The optimizer's state and rate come "
            "from the checkpoint. If dataset_fn now orders or filters records differently, the "
            "epoch that was under way will repeat or miss some."
        )


def _settings(layer: keras.Layer) -> list[Any]:
    """Return the settings that change a Keras layer's function and not its weights' shapes.

    They are listed by name, so that a setting which a later Keras adds refuses no old checkpoint.
    """
    values = (getattr(layer, name, None) for name in ("activation", "strides", "padding", "axis"))
    return [
        value.__name__ if callable(value) and hasattr(value, "__name__") else value
        for value in values
        if isinstance(value, str | int | tuple) or hasattr(value, "__name__")
    ]
