"""Describes a model's layers in terms that hold from one build of the model to the next.

Keras's automatic names depend on what else the process has built, and its files address a layer by
kind and position. So a layer is known here by the names that the user gave, and by its inputs.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import keras

from trainer.layers.embedding import Embedding
from trainer.private.keras import layers_of, own_variables, saved_layers, source_of, sources_in

Shape = tuple[int, ...]
Feeds = tuple[str, ...]
# For each operation by name, from the inputs on: its class, and the operations that it takes its
# arguments from. An input has its key or name there.
Graph = dict[str, tuple[str, list[str]]]

_AUTOMATIC_INPUT = re.compile(r"(input_layer|keras_tensor)(_\d+)?")
_ORDERLESS = {"Add", "Average", "Dot", "Maximum", "Minimum", "Multiply"}


class LayerEntry(NamedTuple):
    """One layer of a model or of a file of weights.

    Attributes:
        place: Where a Keras file keeps the layer, such as "layers/dense_1".
        steps: For each enclosing layer and then this one, its given name, or else "<its kind>".
        shapes: The shapes of the layer's own weights.
        feeds: The model's inputs that reach the layer, in the order in which they are joined. In
            a subclassed model, the attribute that holds the layer. Empty if unknown.
    """

    place: str
    steps: tuple[str, ...]
    shapes: tuple[Shape, ...]
    feeds: Feeds

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(step for step in self.steps if not step.startswith("<"))

    @property
    def is_named(self) -> bool:
        return bool(self.steps) and not self.steps[-1].startswith("<")

    def __str__(self) -> str:
        name = "/".join(self.names) if self.is_named else self.place.replace("layers/", "")
        return f"{name or 'the model'} {self.shapes[0] if self.shapes else ()}"

    @classmethod
    def from_json(cls, stored: list[Any]) -> LayerEntry:
        place, steps, shapes, feeds = stored
        return cls(place, tuple(steps), tuple(map(tuple, shapes)), tuple(feeds))


def describe_layers(model: keras.Model) -> dict[keras.Layer, LayerEntry]:
    """Return an entry for the model and for each layer in it."""
    layers = saved_layers(model)
    names = {place: layer.name for place, layer in layers.items()}
    steps = steps_of(names, kinds_of(model))
    feeds = (
        feeds_of(graph_of(model), names) if hasattr(model, "operations") else _attributes(layers)
    )
    return {
        layer: LayerEntry(place, steps[place], _shapes(layer), feeds.get(place, ()))
        for place, layer in layers.items()
    }


def weighted_layers(model: keras.Model) -> dict[keras.Layer, LayerEntry]:
    """Return an entry for each layer that has weights of its own."""
    return {layer: entry for layer, entry in describe_layers(model).items() if entry.shapes}


def kinds_of(model: keras.Model) -> set[str]:
    return {_kind(type(layer).__name__) for layer in layers_of(model)}


def steps_of(names: Mapping[str, str], kinds: Collection[str]) -> dict[str, tuple[str, ...]]:
    """Return `LayerEntry.steps` by place, from the layers' `names` by place.

    A file doesn't say which class an attribute holds, so there any of `kinds` is an automatic name.
    """
    steps: dict[str, tuple[str, ...]] = {"": ()}
    automatic = {"": names.get("", "") if _kind(names.get("", "")) in kinds else ""}
    for place in sorted(filter(None, names), key=len):
        parent = next(one for one in _parents(place) if one in steps)
        slot = re.sub(r"_\d+$", "", place.removeprefix(parent).strip("/"))
        kind = _kind(re.sub("^(for|back)ward_", "", name := names[place]))
        if not name or (kind == _kind(slot.rpartition("/")[2]) if "/" in slot else kind in kinds):
            steps[place], automatic[place] = (*steps[parent], f"<{slot}>"), name
        else:
            # Layers often name their parts after themselves.
            given = name.removeprefix(automatic[parent]) or name
            steps[place], automatic[place] = (*steps[parent], given), automatic[parent]
    return steps


def feeds_of(graph: Graph, names: Mapping[str, str]) -> dict[str, Feeds]:
    """Return `LayerEntry.feeds` by place, from a functional model's graph and layers' `names`."""
    by_name: dict[str, Feeds] = {}
    for name, (kind, sources) in graph.items():
        if kind == "InputLayer":
            by_name[name] = () if _AUTOMATIC_INPUT.fullmatch(sources[0]) else (sources[0],)
        else:
            joined = dict.fromkeys(feed for one in sources for feed in by_name.get(one, ()))
            by_name[name] = tuple(sorted(joined) if kind in _ORDERLESS else joined)
    outermost = {place: "/".join(place.split("/")[:2]) for place in names}
    return {place: by_name.get(names.get(top, ""), ()) for place, top in outermost.items()}


def graph_of(model: keras.Model) -> Graph:
    """Return the graph of a functional model. Serializing it would copy every vocabulary."""
    inputs = model.input if isinstance(model.input, dict) else {}
    keys = {source_of(one): key for key, one in inputs.items() if not keras.tree.is_nested(one)}
    return _graph(
        {one.name: (type(one).__name__, found) for one, found in sources_in(model).items()}, keys
    )


def stored_graph(config: Mapping[str, Any]) -> Graph:
    """Return the graph in a .keras file's config.json, which is empty unless it is functional."""
    if "input_layers" not in (model := config.get("config") or {}):
        return {}
    inputs = model["input_layers"] if isinstance(model["input_layers"], dict) else {}
    keys = {str(one[0]): key for key, one in inputs.items() if isinstance(one, list)}
    operations = {
        one["name"]: (one["class_name"], list(_sources(one["inbound_nodes"])))
        for one in model["layers"]
    }
    return _graph(operations, keys)


def _graph(operations: Graph, keys: Mapping[str, str]) -> Graph:
    return {
        name: (kind, [str(keys.get(name, name))] if kind == "InputLayer" else sources)
        for name, (kind, sources) in operations.items()
    }


def _sources(nodes: Any) -> Iterator[str]:
    """Yield the name of the layer that made each tensor in a layer's serialized arguments."""
    if isinstance(nodes, dict) and "keras_history" in nodes:
        yield nodes["keras_history"][0]
    elif isinstance(nodes, dict):
        for key in sorted(nodes):
            yield from _sources(nodes[key])
    elif isinstance(nodes, list | tuple):
        for one in nodes:
            yield from _sources(one)


def _attributes(layers: Mapping[str, keras.Layer]) -> dict[str, Feeds]:
    """Return, by place, the attributes and dict keys through which users' classes hold a layer."""
    paths: dict[int, str] = {}
    for parent in layers.values():
        if type(parent).__module__.startswith("keras."):
            continue
        for name, held in vars(parent).items():
            for key, layer in held.items() if isinstance(held, dict) else [("", held)]:
                if isinstance(layer, keras.Layer):
                    paths.setdefault(id(layer), f"{paths.get(id(parent), '')}.{name}{key!s:.200}")
    found = {place: paths[id(layer)] for place, layer in layers.items() if id(layer) in paths}
    nearest = {p: next((one for one in (p, *_parents(p)) if one in found), None) for p in layers}
    return {place: (found[one],) for place, one in nearest.items() if one is not None}


def _shapes(layer: keras.Layer) -> tuple[Shape, ...]:
    if isinstance(layer, Embedding):
        return ((layer.output_dim,),)  # Its rows are counted in no shape.
    store: dict[str, Any] = {}
    if layer.built or own_variables(layer):
        layer.save_own_variables(store)
    return tuple(tuple(getattr(store[key], "shape", ())) for key in sorted(store))


def _parents(place: str) -> Iterator[str]:
    while place:
        yield (place := place.rpartition("/")[0])


def _kind(name: str) -> str:
    """Reduce a class's name, and each automatic name that Keras makes of it, to the same text."""
    return re.sub(r"_\d+$", "", name).replace("_", "").lower()
