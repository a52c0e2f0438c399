"""Moves weights into a model whose vocabularies have taken in new values.

New rows don't always belong at a table's end: one table may serve several columns, and one-hot
columns may be joined before a Dense layer. So the model is run on an old and on a new value of each
vocabulary, to see where the new one arrives. Afterwards the grown model must compute on old values
what the earlier model does.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from readers.errors import DataprepError
from trainer.data.batches import Tensors
from trainer.layers.embedding import Embedding
from trainer.model import variables
from trainer.model.preprocessing import is_lookup, vocabulary_of
from trainer.private.keras import layers_of, own_variables, replacing_method

_REMEDY = "To keep a vocabulary as it is, cut it to its earlier length: stats[NAME].vocabulary[:N]."


class _Calls(NamedTuple):
    """The first argument and the first result of each call of a layer."""

    inputs: list[np.ndarray]
    outputs: list[np.ndarray]


class _Vocabulary(NamedTuple):
    lookup: keras.Layer
    values: list[Any]
    earlier_size: int

    @property
    def added(self) -> int:
        return len(self.values) - self.earlier_size


class Growth:
    """Relates a model to `earlier`, which the same code built from the earlier statistics.

    Attributes:
        earlier, model: The two models. They are one if no statistics have changed.
        counterparts: For each layer of `earlier`, that of the model.
    """

    def __init__(self, earlier: keras.Model, model: keras.Model) -> None:
        self.earlier, self.model = earlier, model
        before, now = layers_of(earlier), layers_of(model)
        if [type(one).__name__ for one in before] != [type(one).__name__ for one in now]:
            raise DataprepError(f"custom_model makes other layers for the new values. {_REMEDY}")
        self.counterparts = dict(zip(before, now, strict=True))
        # By a variable's id, and an axis's earlier and present size: where its entries now are.
        self._places: dict[int, dict[tuple[int, int], np.ndarray]] = {}

    def move_weights(self, features: Tensors) -> None:
        """Give the model the earlier one's weights. `features` is any batch of its inputs."""
        if self.earlier is self.model:
            return
        vocabularies = self._vocabularies()
        grown = [one for one in vocabularies.values() if one.added]
        old = {one.lookup: one.values[one.earlier_size - 1] for one in vocabularies.values()}
        base = _trace(self.model, features, old) if grown else {}
        probes = [
            (one.added, _trace(self.model, features, old | {one.lookup: one.values[-1]}))
            for one in grown
        ]
        for before, layer in self.counterparts.items():
            arrivals = [(added, base.get(layer), probe.get(layer)) for added, probe in probes]
            for then, now in zip(own_variables(before), own_variables(layer), strict=True):
                self._places[id(now)] = _places(
                    layer, tuple(then.shape), tuple(now.shape), arrivals
                )
        for then, now in zip(self.earlier.variables, self.model.variables, strict=True):
            now.assign(self.spread(np.asarray(then.numpy()), now, np.asarray(now.numpy())))
        for layer in self.counterparts.values():
            if isinstance(layer, keras.layers.Normalization):
                layer.finalize_state()
        if grown:
            self._check_unchanged(features, vocabularies)

    def spread(self, stored: np.ndarray, owner: keras.Variable, fresh: np.ndarray) -> np.ndarray:
        """Put the earlier entries of a weight, or of its optimizer's slot, into `fresh`."""
        if stored.shape == fresh.shape:
            return stored
        known = self._places.get(id(owner), {})
        sizes = list(zip(stored.shape, fresh.shape, strict=False))
        if stored.ndim != fresh.ndim or not all(a == b or (a, b) in known for a, b in sizes):
            raise DataprepError(
                f"{owner.path} needs {fresh.shape} values, and {stored.shape} are stored. Use the "
                "model and the optimizer that it was trained with."
            )
        axes = [np.arange(now) if then == now else known[then, now] for then, now in sizes]
        result = fresh.copy()
        result[np.ix_(*axes)] = stored.view(fresh.dtype) if stored.dtype.kind == "V" else stored
        return result

    def _vocabularies(self) -> dict[keras.Layer, _Vocabulary]:
        """Return the present vocabulary for each lookup layer of the earlier model."""
        found = {}
        for before, layer in self.counterparts.items():
            if is_lookup(layer) and not layer.invert and (then := vocabulary_of(before)):
                found[before] = _Vocabulary(layer, now := vocabulary_of(layer), len(then))
                if now[: len(then)] != then:
                    raise DataprepError(
                        f"The lookup layer {layer.name!r} gives old values new numbers. Pass it "
                        "the vocabulary in the order that `stats` gives, with the new values last."
                    )
        return found

    def _check_unchanged(
        self, features: Tensors, vocabularies: Mapping[keras.Layer, _Vocabulary]
    ) -> None:
        for end in (0, -1):
            values = {k: one.values[: one.earlier_size][end] for k, one in vocabularies.items()}
            then = _trace(self.earlier, features, values)
            now = _trace(self.model, features, {self.counterparts[k]: values[k] for k in values})
            for before, calls in then.items():
                layer = self.counterparts[before]
                # The rows of our Embedding aren't loaded yet, so its IDs are compared.
                side = 0 if isinstance(layer, Embedding) else 1
                if not all(map(_is_kept, calls[side], now[layer][side])):
                    raise DataprepError(
                        f"With the new values in its vocabularies, the layer {layer.name!r} treats "
                        "old values differently. Look for offsets or factors that are computed "
                        f"from a vocabulary's size. {_REMEDY}"
                    )


def build_grown(model: keras.Model, features: Tensors) -> None:
    """Build a model whose vocabularies may have grown, and refuse a table that is too small."""
    _trace(model, features, {})


def _is_kept(then: np.ndarray, now: np.ndarray) -> bool:
    """Return True if a result is as it was. One that grew is judged by the layers after it."""
    if then.shape != now.shape:
        return True
    if then.dtype.kind in "iubOS":
        return np.array_equal(then, now)
    tolerance = 1e-4 if then.dtype.itemsize > 2 else 2e-2
    return np.allclose(then.astype(float), now.astype(float), tolerance, tolerance, equal_nan=True)


def _places(
    layer: keras.Layer,
    then: tuple[int, ...],
    now: tuple[int, ...],
    arrivals: list[tuple[int, _Calls | None, _Calls | None]],
) -> dict[tuple[int, int], np.ndarray]:
    """Return where the earlier entries lie along each axis of a weight that has grown.

    `arrivals` has, for each grown vocabulary, the number of its new values and the layer's calls
    for its last old value and for its last new one.
    """
    is_table, places = isinstance(layer, keras.layers.Embedding), {}
    for axis, (before, size) in enumerate(zip(then, now, strict=True)):
        if before == size:
            continue
        new: set[int] = set()
        for added, base, probe in arrivals:
            for old, other in zip(base.inputs, probe.inputs, strict=True) if base and probe else ():
                lasts = []
                if is_table and axis == 0:
                    lasts = np.unique(other[old != other]).astype(int).tolist()
                elif other.shape[-1:] == (size,):  # One-hot columns change in pairs.
                    changed = (old != other).reshape(-1, size).any(0)
                    lasts = np.flatnonzero(changed)[1::2].tolist()
                new.update(*(range(last - added + 1, last + 1) for last in lasts))
        has_a_unit_for_each = any(added == size - before for added, _, _ in arrivals)
        if not new and not is_table and axis == len(now) - 1 and has_a_unit_for_each:
            new = set(range(before, size))
        places[before, size] = kept = np.setdiff1d(np.arange(size), list(new))
        if len(kept) != before:
            raise DataprepError(
                f"A weight of the layer {layer.name!r} grows from {then} to {now}, and no lookup "
                "layer shows where its new entries belong. Look the values up with StringLookup "
                f"or IntegerLookup, and let only their tables depend on their size. {_REMEDY}"
            )
    return places


def _trace(
    model: keras.Model, features: Tensors, values: Mapping[keras.Layer, Any]
) -> dict[keras.Layer, _Calls]:
    """Run the model with one value for all that each lookup gets, and record its layers' calls."""
    calls: dict[keras.Layer, _Calls] = {}
    outgrown: list[str] = []  # Keras would bury an error's message in its own.

    def look_up(call: Callable[..., Tensors], value: Any, inputs: Tensors) -> Tensors:
        return call(_filled(inputs, value))

    def record(layer: keras.Layer, call: Callable[..., Tensors], *given: Any, **named: Any) -> Any:
        inputs, outputs = calls.setdefault(layer, _Calls([], []))
        inputs.append(first := _first_array([given, named]))
        if isinstance(layer, keras.layers.Embedding) and first.max(initial=0) >= layer.input_dim:
            outgrown.append(
                f"The vocabulary has outgrown the {layer.input_dim:,} rows of the layer "
                f"{layer.name!r}. Make it Embedding(lookup.vocabulary_size(), ...), and it grows "
                "with the vocabulary. Or cut that to fit: stats[NAME].most_common(N)[:N]."
            )
            raise IndexError
        outputs.append(_first_array(result := call(*given, **named)))
        return result

    with contextlib.ExitStack() as stack:
        for layer in layers_of(model):
            if layer in values:
                replacement = functools.partial(look_up, layer.call, values[layer])
            elif own_variables(layer) or isinstance(layer, keras.layers.Embedding):
                replacement = functools.partial(record, layer, layer.call)
            else:
                continue
            stack.enter_context(replacing_method(layer, "call", replacement))
        try:
            variables.build_weights(model, features)
        except DataprepError as error:
            raise DataprepError(outgrown[0]) if outgrown else error from None
    return calls


def _filled(inputs: Tensors, value: Any) -> Tensors:
    if isinstance(inputs, tf.RaggedTensor | tf.SparseTensor):
        return inputs.with_values(_filled(inputs.values, value))
    return tf.fill(tf.shape(inputs), tf.constant(value, tf.int64 if type(value) is int else None))


def _first_array(tensors: Tensors) -> np.ndarray:
    first = tf.nest.flatten(tensors)[0]
    if isinstance(first, tf.SparseTensor):
        first = tf.sparse.to_dense(tf.sparse.reorder(first))
    return np.asarray(getattr(first, "flat_values", first))
