"""What a checkpoint was trained on and with, and whether a new run may go on from it."""

from __future__ import annotations

import ast
import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras

from readers.base import Reader, digest
from readers.errors import ChangedError, DataprepError
from readers.redaction import are_same, conceal
from trainer.migrations import upgrade_model_params
from trainer.model.weights.carrying import describe_slots, layers_in
from trainer.model.weights.files import checkpoint_layers
from trainer.options import TrainOptions
from trainer.private.keras import layers_of

_MUST_MATCH = {
    "data": "other data",
    "label": "another --label",
    "weight": "another --weight",
    "model_params": "other --model-params",
    "architecture": "another model",
    "optimizer": "another kind of optimizer",
}
log = logging.getLogger("dataprep")


def identify(model: keras.Model, path: str, data: Reader, options: TrainOptions) -> dict[str, Any]:
    """Describe what is being trained: the data, the built `model`, and its file at `path`."""
    layers = [(type(layer).__name__, _settings(layer)) for layer in layers_of(model)]
    weights = [(tuple(one.shape), one.dtype, one.trainable) for one in model.weights]
    data_digest = digest([data.fingerprint(), list(data.create_shards().values())])
    code, rate = ast.parse(Path(path).read_bytes()), model.optimizer.learning_rate
    return {
        "data": data_digest,
        "label": options.label,
        # Every worker must arrive at the same digests, so the salt is not a random one.
        "model_params": conceal(options.params, data_digest),
        "architecture": digest([layers, weights]),
        "optimizer": type(model.optimizer).__name__,
        "weight": options.weight,
        "code": digest(ast.unparse(code)),
        "dataset_fn": digest(_statements_of(code, [options.dataset_fn or "dataset_fn", "feed"])),
        "rate": float(rate) if isinstance(rate, keras.Variable) else None,
        **json.loads(
            json.dumps({"layers": checkpoint_layers(model), "slots": describe_slots(model)})
        ),
    }


def check_same(
    stored: dict[str, Any],
    current: dict[str, Any],
    model: keras.Model,
    options: TrainOptions,
    *,
    is_inside_epoch: bool,
    is_accepted: bool,
) -> None:
    """Refuse to resume from a checkpoint whose `stored` identity is that of another run.

    `is_accepted` is False for a run that has not passed its gate, which no new run may start from.
    """
    output, pairs = options.output, None
    if stored["architecture"] == current["architecture"]:
        pairs = layers_in(stored, model)
    if pairs is None or any(ours.arrays != theirs.arrays for ours, theirs in pairs):
        stored = stored | {"architecture": None}
    params = upgrade_model_params(stored["model_params"])
    if params is None or are_same(params, options.params):
        stored = stored | {"model_params": current["model_params"]}
    for key, difference in _MUST_MATCH.items():
        if stored[key] != current[key]:
            warm_start = f"; to start from these weights, add --init-from {output}"
            if key == "data":
                warm_start += ", or --continue-from to keep the optimizer too"
            raise DataprepError(
                f"{output} has checkpoints of a run with {difference}, which can't be resumed. "
                f"Choose another --output{warm_start if is_accepted else ''}."
            )
    if not is_inside_epoch or options.label or stored["code"] == current["code"]:
        return
    if stored["dataset_fn"] is None:
        log.warning(
            "The model file has changed, and this checkpoint has no digest of its dataset_fn. If "
            "that now orders or filters records differently, this epoch repeats or misses some."
        )
    elif stored["dataset_fn"] != current["dataset_fn"]:
        warm_start = f" and add --init-from {output}" if is_accepted else ""
        raise ChangedError(
            f"dataset_fn, or code that it uses, has changed since the last checkpoint in {output}. "
            "That lies inside an epoch, which could now repeat or miss records. Put the code back "
            f"until the epoch ends, or choose another --output{warm_start}."
        )


def adopt_edited_rate(
    model: keras.Model, stored: Mapping[str, Any] | None, current: Mapping[str, Any] | None
) -> None:
    """Replace the restored learning rate with the model file's, if the file's was changed."""
    then, now = ((identity or {}).get("rate") for identity in (stored, current))
    if None not in (then, now) and then != now:
        log.info("The model file's learning rate has changed from %.4g to %.4g.", then, now)
        model.optimizer.learning_rate = now


def _statements_of(code: ast.Module, names: list[str]) -> list[str]:
    """Return the source of the file's statements that define `names`, or what those use."""
    defined = [_defined_by(statement) for statement in code.body]
    wanted, chosen = set(names), set[int]()
    while new := {n for n, found in enumerate(defined) if found & wanted} - chosen:
        chosen |= new
        nodes = (node for number in new for node in ast.walk(code.body[number]))
        wanted.update(node.id for node in nodes if isinstance(node, ast.Name))
    return [ast.unparse(code.body[number]) for number in sorted(chosen)]


def _defined_by(statement: ast.stmt) -> set[str]:
    """Return the global names that a top-level statement binds or may change."""
    nodes = list(ast.walk(statement))
    names = {name for node in nodes if isinstance(node, ast.Global) for name in node.names}
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return {statement.name, *names}
    is_call = isinstance(statement, ast.Expr)  # Such as COLUMNS.append("x").
    for node in nodes:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.Attribute | ast.Subscript):
            is_changed = is_call or isinstance(node.ctx, ast.Store)
            if is_changed and isinstance(node.value, ast.Name):
                names.add(node.value.id)
    return names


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
