"""Keras's private names: the parts of `fit` that a training loop needs, and its global seeds."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from trainer.private import member

_member = functools.partial(member, "keras")
_GLOBAL_STATE = "keras.src.backend.common.global_state"
_SEED_GENERATOR = "keras.src.random.seed_generator"


def layers_of(model: Any) -> list[Any]:
    """The model and every layer in it, at any depth, each once."""
    return _member(model, "_flatten_layers")()


def compute_loss(
    model: Any, features: Any, labels: Any, predictions: Any, weights: Any, *, training: bool
) -> Any:
    """Calls the model's `compute_loss`, whether or not that has a `training` parameter."""
    return _member(model, "_compute_loss")(features, labels, predictions, weights, training)


def loss_tracker(model: Any) -> Any:
    """The metric that a compiled model reports as "loss"."""
    return _member(model, "_loss_tracker")


def compiled_loss(model: Any) -> Any:
    """What `compute_loss` calls with (labels, predictions, weights), or None."""
    return _member(model, "_compile_loss")


def set_compiled_loss(model: Any, loss: Any) -> None:
    compiled_loss(model)
    model._compile_loss = loss


def set_compiled_metrics(model: Any, metrics: Any) -> None:
    _member(model, "_compile_metrics")
    model._compile_metrics = metrics


def without_training_state(model: Any) -> contextlib.AbstractContextManager[None]:
    """Inside, the model saves and loads as one that was never compiled."""
    _member(model, "compiled")
    return _shadowing(model, optimizer=None, compiled=False)


def replacing_method(
    owner: Any, name: str, function: Callable[..., Any]
) -> contextlib.AbstractContextManager[None]:
    """Inside, Keras calls `function` in place of that method of one layer or optimizer."""
    _member(owner, name)
    return _shadowing(owner, **{name: function})


def replacing_moments(
    layer: Any, moments: Callable[[Any, Any], Any]
) -> contextlib.AbstractContextManager[None]:
    """Inside, a BatchNormalization takes its mean and variance from `moments(inputs, mask)`."""
    return replacing_method(layer, "_moments", moments)


def pass_inputs_unconverted(layer: Any) -> None:
    """Has the layer's `call` get lists and NumPy arrays as they were given."""
    settings = {"_convert_input_args": False, "_allow_non_tensor_positional_args": True}
    for name, value in settings.items():
        _member(layer, name)
        setattr(layer, name, value)


def applied_gradients(optimizer: Any) -> Any:
    """The count of calls to `apply`. With gradient accumulation, `iterations` is lower."""
    return _member(optimizer, "_iterations")


def assuming_applied_gradients(
    optimizer: Any, count: Any
) -> contextlib.AbstractContextManager[None]:
    """Inside, the optimizer uses the tensor `count`, and doesn't read its own variable."""
    applied_gradients(optimizer)
    return _shadowing(optimizer, _iterations=count)


def uses_weight_decay(optimizer: Any, variable: Any) -> bool:
    return _member(optimizer, "_use_weight_decay")(variable)


def ema_swap_state(callback: Any) -> dict[str, bool]:
    """The attribute that tells a SwapEMAWeights whether the model now holds the averages."""
    return {"_ema_weights_in_model": _member(callback, "_ema_weights_in_model")}


def global_seed_generator() -> Any:
    """The generator of the `keras.random` calls that are given no seed."""
    return _member(_SEED_GENERATOR, "global_seed_generator")()


def get_seed_state() -> dict[str, Any]:
    """What `keras.utils.set_random_seed` replaces in Keras itself."""
    names = (
        _member("keras.src.utils.rng_utils", "GLOBAL_RANDOM_SEED"),
        _member(_SEED_GENERATOR, "GLOBAL_SEED_GENERATOR"),
    )
    return {name: _member(_GLOBAL_STATE, "get_global_attribute")(name) for name in names}


def set_seed_state(state: dict[str, Any]) -> None:
    """Names that `state` lacks become unset."""
    for name in get_seed_state():
        _member(_GLOBAL_STATE, "set_global_attribute")(name, state.get(name))


@contextlib.contextmanager
def _shadowing(owner: Any, **attributes: Any) -> Iterator[None]:
    """Sets attributes for a while, unseen by the tracking in Keras's `__setattr__`."""
    fields = vars(owner)
    held = {name: fields[name] for name in attributes if name in fields}
    fields.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del fields[name]
        fields.update(held)
