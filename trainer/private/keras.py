"""Keras's private names: the parts of `fit` that a training loop needs, and its global seeds."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from trainer.private import member

if TYPE_CHECKING:
    import keras

_member = functools.partial(member, "keras")
_GLOBAL_STATE = "keras.src.backend.common.global_state"
_SEED_GENERATOR = "keras.src.random.seed_generator"


def layers_of(model: keras.Model) -> list[keras.Layer]:
    """Return the model and every layer in it, at any depth, each once."""
    return _member(model, "_flatten_layers")()


def own_variables(layer: keras.Layer) -> list[keras.Variable]:
    """Return a layer's weights without those of the layers in it, whether or not it is frozen."""
    return [*_member(layer, "_trainable_variables"), *_member(layer, "_non_trainable_variables")]


def saved_layers(model: keras.Model) -> dict[str, keras.Layer]:
    """Return the model and its layers by the paths under which a Keras file keeps them."""
    children = _member("keras.src.saving.saving_lib", "_walk_saveable")
    snake_case = _member("keras.src.utils.naming", "to_snake_case")
    every = {id(layer): layer for layer in layers_of(model)}
    found: dict[str, keras.Layer] = {}
    entered: dict[int, object] = {}

    def visit(item: Any, path: str) -> None:
        if every.pop(id(item), None) is not None:
            found[path.lstrip("/")] = item
            for name, child in children(item):
                visit(child, f"{path}/{name}")
        elif isinstance(item, list | tuple | dict) and id(item) not in entered:
            entered[id(item)] = item
            counts: collections.Counter[str] = collections.Counter()
            for child in item.values() if isinstance(item, dict) else item:
                is_nested = isinstance(child, list | tuple | dict)
                if is_nested or hasattr(child, "save_own_variables"):
                    name = "container" if is_nested else snake_case(type(child).__name__)
                    visit(child, f"{path}/{name}" + f"_{counts[name]}" * bool(counts[name]))
                    counts[name] += 1

    visit(model, "")
    visit(list(every.values()), "unsaved")  # Checkpoints hold these too.
    return found


def source_of(tensor: keras.KerasTensor) -> str:
    """Return the name of the layer or operation that made a symbolic tensor."""
    return _member(tensor, "_keras_history").operation.name


def sources_in(model: keras.Model) -> dict[keras.Operation, list[str]]:
    """Return each operation of a functional model, with the sources of its arguments."""
    own = {id(node) for nodes in _member(model, "_nodes_by_depth").values() for node in nodes}
    return {
        operation: [
            source_of(tensor)
            for node in _member(operation, "_inbound_nodes")
            if id(node) in own
            for tensor in node.arguments.keras_tensors
        ]
        for operation in model.operations
    }


def optimizer_slots(optimizer: keras.Optimizer) -> dict[int, tuple[str, keras.Variable]]:
    """Return, by the id of each slot of a built optimizer, its kind and the weight that it is for.

    An optimizer keeps each kind of slot in a list, with an entry for each trainable weight.
    """
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    weights = _member(optimizer, "_trainable_variables")
    return {
        id(slot): (name, weight)
        for name, slots in vars(optimizer).items()
        if name != "_variables" and isinstance(slots, list) and len(slots) == len(weights)
        for slot, weight in zip(slots, weights, strict=True)
    }


def weigh_compiled_metrics(model: keras.Model) -> None:
    """Treat the `metrics` of `compile` as `weighted_metrics`, unless it was given those too."""
    compiled = _member(model, "_compile_metrics")
    if compiled is not None and not _member(compiled, "_user_weighted_metrics"):
        vars(compiled).update(
            _user_metrics=None, _user_weighted_metrics=_member(compiled, "_user_metrics")
        )


def compute_loss(
    model: keras.Model,
    features: Any,
    labels: Any,
    predictions: Any,
    weights: Any,
    *,
    training: bool,
) -> Any:
    """Call the model's `compute_loss`, whether or not that has a `training` parameter."""
    return _member(model, "_compute_loss")(features, labels, predictions, weights, training)


def loss_tracker(model: keras.Model) -> keras.Metric:
    """Return the metric that a compiled model reports as "loss"."""
    return _member(model, "_loss_tracker")


def compiled_loss(model: keras.Model) -> Any:
    """Return the loss that `compute_loss` calls with (labels, predictions, weights), or None."""
    return _member(model, "_compile_loss")


def set_compiled_loss(model: keras.Model, loss: Any) -> None:
    compiled_loss(model)
    model._compile_loss = loss


def set_compiled_metrics(model: keras.Model, metrics: Any) -> None:
    _member(model, "_compile_metrics")
    model._compile_metrics = metrics


def without_training_state(model: keras.Model) -> contextlib.AbstractContextManager[None]:
    """Make the model save and load as if it had never been compiled, within the block."""
    _member(model, "compiled")
    return _shadowing(model, optimizer=None, compiled=False)


def replacing_method(
    owner: object, name: str, function: Callable[..., Any]
) -> contextlib.AbstractContextManager[None]:
    """Replace a method of one layer or optimizer with `function`, within the block."""
    _member(owner, name)
    return _shadowing(owner, **{name: function})


def replacing_moments(
    layer: keras.Layer, moments: Callable[[Any, Any], Any]
) -> contextlib.AbstractContextManager[None]:
    """Make a BatchNormalization use the mean and variance from `moments(inputs, mask)`."""
    return replacing_method(layer, "_moments", moments)


def pass_inputs_unconverted(layer: keras.Layer) -> None:
    """Make the layer's `call` get lists and NumPy arrays as they were given."""
    settings = {"_convert_input_args": False, "_allow_non_tensor_positional_args": True}
    for name, value in settings.items():
        _member(layer, name)
        setattr(layer, name, value)


def applied_gradients(optimizer: keras.Optimizer) -> keras.Variable:
    """Return the count of calls to `apply`, which exceeds `iterations` under accumulation."""
    return _member(optimizer, "_iterations")


def assuming_applied_gradients(
    optimizer: keras.Optimizer, count: Any
) -> contextlib.AbstractContextManager[None]:
    """Make the optimizer use the tensor `count` in place of its own variable, within the block."""
    applied_gradients(optimizer)
    return _shadowing(optimizer, _iterations=count)


def uses_weight_decay(optimizer: keras.Optimizer, variable: keras.Variable) -> bool:
    return _member(optimizer, "_use_weight_decay")(variable)


def ema_swap_state(callback: keras.callbacks.SwapEMAWeights) -> dict[str, bool]:
    """Return the attribute that tells a SwapEMAWeights whether the model holds the averages."""
    return {"_ema_weights_in_model": _member(callback, "_ema_weights_in_model")}


def global_seed_generator() -> keras.random.SeedGenerator:
    """Return the generator of the `keras.random` calls that are given no seed."""
    return _member(_SEED_GENERATOR, "global_seed_generator")()


def get_seed_state() -> dict[str, Any]:
    """Return the state that `keras.utils.set_random_seed` replaces in Keras itself."""
    names = (
        _member("keras.src.utils.rng_utils", "GLOBAL_RANDOM_SEED"),
        _member(_SEED_GENERATOR, "GLOBAL_SEED_GENERATOR"),
    )
    return {name: _member(_GLOBAL_STATE, "get_global_attribute")(name) for name in names}


def set_seed_state(state: dict[str, Any]) -> None:
    """Restore a result of `get_seed_state`. Names that `state` lacks become unset."""
    for name in get_seed_state():
        _member(_GLOBAL_STATE, "set_global_attribute")(name, state.get(name))


@contextlib.contextmanager
def _shadowing(owner: object, **attributes: Any) -> Iterator[None]:
    """Set attributes within the block, unseen by the tracking in Keras's `__setattr__`."""
    fields = vars(owner)
    held = {name: fields[name] for name in attributes if name in fields}
    fields.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del fields[name]
        fields.update(held)
