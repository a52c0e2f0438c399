"""The SavedModel: its endpoints, and the check that they compute what the trained model does.

serve              takes and gives what the model does, for Python
serving_default    takes and gives named tensors, for TensorFlow Serving and the like
serve_examples     with --label: takes serialized Examples, and gives the same named tensors
"""

from __future__ import annotations

import keyword
import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from readers.errors import DataprepError
from trainer.data.batches import Spec, Tensors, count_examples, slice_rows
from trainer.model.predictor import infer
from trainer.outputs import Predicted
from trainer.private.keras import layers_of, without_training_state
from trainer.usercode import blame

_UNNAMED = re.compile(r"(input_layer|keras_tensor)(_\d+)?")
# Shares of an output's largest value. Graph optimizers reorder sums and move roundings, which
# shows most in half precision, and on GPUs, which multiply float32 in about half precision.
_TOLERANCE = 1e-4
_COARSE_TOLERANCE = 2e-2
_CALLS_TO_SHOW_RANDOMNESS = 20


class ExampleEndpoint(NamedTuple):
    """What the endpoint `serve_examples` is made from and checked on.

    Attributes:
        parse: Turns serialized Examples into features.
        records: A real batch of serialized Examples.
        features: The features that the training pipeline made of `records`.
    """

    parse: Callable[[tf.Tensor], Tensors]
    records: tf.Tensor
    features: Tensors


def export(model: keras.Model, spec: Spec, examples: ExampleEndpoint | None, folder: Path) -> None:
    """Write the model to `folder` as a SavedModel, for batches of features of `spec`."""
    inputs = _NamedInputs(model, spec)
    endpoints = {
        "serve": (lambda features: infer(model, features), [inputs.named_spec]),
        "serving_default": (
            lambda *tensors: _named(infer(model, inputs.features(tensors))),
            inputs.tensor_specs,
        ),
    }
    if examples is not None:
        endpoints["serve_examples"] = (
            lambda records: _named(infer(model, examples.parse(records))),
            [tf.TensorSpec([None], tf.string, "examples")],
        )
    with blame("The model can't be exported as a SavedModel"), without_training_state(model):
        archive = keras.export.ExportArchive()
        archive.track(model)
        for name, (function, signature) in endpoints.items():
            graph = tf.function(function, input_signature=signature, autograph=False)
            _check_needs_no_python(graph.get_concrete_function().graph.as_graph_def())
            archive.add_endpoint(name, graph)
        archive.write_out(str(folder), verbose=False)


def _check_needs_no_python(graph: tf.compat.v1.GraphDef) -> None:
    """Refuse a graph that calls Python, which would run in this process and in no other."""
    nodes = [*graph.node, *(node for one in graph.library.function for node in one.node_def)]
    if any("PyFunc" in node.op for node in nodes):
        raise ValueError("it calls Python through tf.py_function or tf.numpy_function.")


def check_export(
    folder: Path,
    model: keras.Model,
    spec: Spec,
    features: Tensors,
    examples: ExampleEndpoint | None,
) -> None:
    """Load the SavedModel, and compare each endpoint, and a row alone, with `model` on a batch."""
    with blame("The SavedModel doesn't load or run, so nothing was exported"):
        loaded = tf.saved_model.load(str(folder))
        tensors = _NamedInputs(model, spec).tensors(features)
        answers = [
            ("serve", features, _named(loaded.serve(features))),
            ("serving_default", features, loaded.signatures["serving_default"](**tensors)),
        ]
        if examples is not None:
            parsed = loaded.signatures["serve_examples"](examples=examples.records)
            answers.append(("serve_examples", examples.features, parsed))
    for endpoint, batch, served in answers:
        expected = _named(infer(model, batch))
        if (name := _first_difference(served, expected, model)) is None:
            continue
        if _is_random(model, batch):
            logging.getLogger("dataprep").warning(
                "The model's outputs are random even with training=False, so its SavedModel can't "
                "be compared with it. If that is not meant, pass `training` on to every layer."
            )
            return
        raise DataprepError(
            f"The SavedModel's {endpoint} gives another {name!r} than the trained model, so "
            "nothing was exported. Look for Python state that `call` reads and tf.function would "
            "freeze. With --no-saved-model, the same command writes model.keras alone."
        )
    rows = {row: slice_rows(features, row, row + 1) for row in (0, count_examples(features) - 1)}
    if name := depends_on_neighbours(model, features, rows):
        raise DataprepError(
            f"The model gives a row another {name!r} alone than in a batch, so a server's answers "
            "would depend on its traffic, and nothing was exported. Look for an operation across "
            "axis 0, or a layer called with training=True. With --no-saved-model, the same command "
            "writes model.keras alone."
        )


def depends_on_neighbours(
    model: keras.Model, batch: Tensors, alone: Mapping[int, Tensors]
) -> str | None:
    """Return the name of an output that differs between a row in `batch` and that row `alone`."""
    with blame("The model failed on a batch of its data"):
        together = _named(infer(model, batch))
    for row, features in alone.items():
        try:
            found = _named(infer(model, features))
        except (ValueError, tf.errors.InvalidArgumentError):
            return None  # A model that needs a certain batch size fails aloud wherever it is used.
        expected = {
            name: _cropped(slice_rows(output, row, row + 1), found[name])
            for name, output in together.items()
            if output.shape[:1] == [count_examples(batch)]
        }
        if name := _first_difference(found, expected, model):
            return None if _is_random(model, batch) else name
    return None


def _cropped(padded: Tensors, alone: Tensors) -> Tensors:
    """Cut the padding off an output that has a value for each item of a list."""
    is_dense = isinstance(padded, tf.Tensor) and padded.shape.rank == alone.shape.rank
    return padded[tuple(map(slice, alone.shape))] if is_dense else padded


def _is_random(model: keras.Model, batch: Tensors) -> bool:
    first = _named(infer(model, batch))
    repeats = (_named(infer(model, batch)) for _ in range(_CALLS_TO_SHOW_RANDOMNESS))
    return any(_first_difference(again, first, model) for again in repeats)


def _first_difference(
    found: Mapping[str, Tensors], expected: Mapping[str, Tensors], model: keras.Model
) -> str | None:
    """Return the name of the first output that differs by more than rounding, or None."""
    half = any(layer.compute_dtype in ("float16", "bfloat16") for layer in layers_of(model))
    coarse = half or tf.config.get_visible_devices("GPU")
    tolerance = _COARSE_TOLERANCE if coarse else _TOLERANCE
    for name in expected:
        both = (tf.nest.flatten(side[name], expand_composites=True) for side in (found, expected))
        if not all(_agree(ours, theirs, tolerance) for ours, theirs in zip(*both, strict=True)):
            return name
    return None


def _agree(found: tf.Tensor, expected: tf.Tensor, tolerance: float) -> bool:
    if found.shape != expected.shape or not expected.dtype.is_floating:
        return np.array_equal(found, expected)
    ours, theirs = found.numpy().astype(float), expected.numpy().astype(float)
    largest = np.abs(theirs[np.isfinite(theirs)]).max(initial=1)
    return np.allclose(ours, theirs, rtol=0, atol=largest * tolerance, equal_nan=True)


def _named(outputs: Tensors) -> dict[str, tf.Tensor]:
    """Key the outputs by the names of the columns that `predict` writes."""
    tensors = tf.nest.flatten(outputs)
    places = tf.nest.pack_sequence_as(outputs, list(np.arange(len(tensors))[:, None]))
    return {name: tensors[place[0]] for name, place in Predicted(places).named_arrays()}


class _NamedInputs:
    """A model's features as a flat list of dense tensors, each with a name."""

    def __init__(self, model: keras.Model, spec: Spec) -> None:
        self._spec = spec
        self.tensor_specs: list[tf.TensorSpec] = []
        named = []
        for name, one in zip(_names(model, spec), tf.nest.flatten(spec), strict=True):
            components = tf.nest.flatten(one, expand_composites=True)
            for suffix, component in zip(_suffixes(one), components, strict=True):
                self.tensor_specs.append(
                    tf.TensorSpec(component.shape, component.dtype, self._unique(name + suffix))
                )
            named.append(self.tensor_specs[-1] if isinstance(one, tf.TensorSpec) else one)
        self.named_spec = tf.nest.pack_sequence_as(spec, named)

    def features(self, tensors: Sequence[tf.Tensor]) -> Tensors:
        return tf.nest.pack_sequence_as(self._spec, list(tensors), expand_composites=True)

    def tensors(self, features: Tensors) -> dict[str, tf.Tensor]:
        values = tf.nest.flatten(features, expand_composites=True)
        return {spec.name: value for spec, value in zip(self.tensor_specs, values, strict=True)}

    def _unique(self, name: str) -> str:
        """Make `name` a Python identifier that no other input has in any letter case."""
        name = re.sub(r"\W", "_", name, flags=re.ASCII)
        name = name if name[:1].isalpha() else f"input_{name}"
        taken = {spec.name.lower() for spec in self.tensor_specs}
        while keyword.iskeyword(name) or name.lower() in taken:
            name += "_"
        return name


def _names(model: keras.Model, spec: Spec) -> list[str]:
    """Name each feature by its key, or else by its `keras.Input`, or else by its place."""
    by_path = list(_paths(spec, ()))
    declared = [one.name for one in getattr(model, "inputs", None) or ()]
    if isinstance(spec, Mapping) or len(declared) != len(by_path):
        return by_path
    return [
        path if _UNNAMED.fullmatch(name) else name
        for name, path in zip(declared, by_path, strict=True)
    ]


def _paths(spec: Spec, path: tuple[str, ...]) -> Iterator[str]:
    """Yield the path of each leaf of `spec` as a name, in the order of `tf.nest.flatten`."""
    if isinstance(spec, Mapping):
        for key in sorted(spec):
            yield from _paths(spec[key], (*path, str(key)))
    elif isinstance(spec, tuple | list):
        for place, one in enumerate(spec):
            yield from _paths(one, (*(path or ["features"]), str(place)))
    else:
        yield "_".join(path) or "features"


def _suffixes(spec: Spec) -> list[str]:
    if isinstance(spec, tf.SparseTensorSpec):
        return ["_indices", "_values", "_dense_shape"]
    if isinstance(spec, tf.RaggedTensorSpec) and spec.ragged_rank:
        return ["_values", "_row_splits", *(f"_row_splits_{n}" for n in range(1, spec.ragged_rank))]
    return [""]
