"""The model file's contract: finding its functions, calling them, and checking what they give."""

from __future__ import annotations

import contextlib
import inspect
import re
from collections.abc import Callable
from types import ModuleType
from typing import Any

import keras
import tensorflow as tf

from dataprep.runtime.userfile.errors import hide_in_errors
from dataprep.statistics.fitted import FittedStats
from readers.errors import DataprepError
from readers.redaction import is_public
from readers.schema import Schema
from trainer.model.objective import compile_model
from trainer.options import ModelOptions, flag
from trainer.private.keras import layers_of, weigh_compiled_metrics
from trainer.usercode import blame, required_parameters

_ACTIVATIONS = ("relu", "relu6", "elu", "selu", "sigmoid", "tanh", "softplus", "softsign")


class ModelFile:
    """A loaded model file, whose functions are found by their roles or by the options' names."""

    def __init__(self, module: ModuleType, options: ModelOptions) -> None:
        self._module, self._options = module, options
        self._path = options.model
        self.dataset_fn = self._find("dataset_fn", "feed")

    def model(self, schema: Schema | None, stats: FittedStats | None) -> keras.Model:
        """Call `custom_model`, with `schema` and the statistics if it has such parameters."""
        make = self._find("custom_model", "CustomModel")
        if make is None:
            raise self._missing("custom_model", "returns a Keras model")
        params = self._options.params
        parameters = inspect.signature(make).parameters
        for name, value in {"schema": schema, "stats": stats}.items():
            if name in parameters and value is not None:
                params.setdefault(name, value)
        if "stats" in required_parameters(make) and "stats" not in params:
            raise DataprepError(
                f"custom_model in {self._path} takes `stats`, and there are none. A trained model "
                "has them in the output folder of `train`: give that folder. For a training, "
                "define custom_model in the file or in a sibling of it."
            )
        hide_in_errors(self._options.params)
        given = ", ".join(self._options.params)
        with blame("custom_model failed" + (f" with --model-params {given}" if given else "")):
            model = self._expect("custom_model", make(**params), keras.Model)
        _use_keras_activations(model)
        return model

    def storable_params(self, model: keras.Model) -> dict[str, Any]:
        """Return the parameters that can't be secrets.

        Those are numbers and booleans, and text that the saved model holds in any case, as a
        setting of one of Keras's own layers, such as an activation's name.
        """
        params, settings = self._options.params, set[str]()
        for layer in layers_of(model) if str in map(type, params.values()) else ():
            if type(layer).__module__.startswith("keras.src.layers."):
                with contextlib.suppress(NotImplementedError):  # It wraps a layer of the user's.
                    settings.update(v for v in layer.get_config().values() if type(v) is str)
        return {
            name: value
            for name, value in params.items()
            if (is_public(value) and not re.search("inf|nan", repr(value)))  # No literals.
            or (type(value) is str and value in settings)
        }

    def compile(self, model: keras.Model, *, training: bool) -> None:
        """Give the model this file's optimizer, loss and metrics.

        What the file lacks may come from a `compile` inside `custom_model`.
        """
        optimizer = self._optimizer() if training else None
        loss = self._loss()
        own_loss = any(overrides(model, name) for name in ("compute_loss", "train_step"))
        if loss is None and not (model.compiled or own_loss):
            raise self._missing("loss", "takes (labels, predictions)")
        if training and optimizer is None and getattr(model, "optimizer", None) is None:
            raise self._missing("optimizer", "returns a Keras optimizer")
        with blame("The model can't be compiled"):
            if getattr(self._options, "weight", None) and model.compiled:
                weigh_compiled_metrics(model)
            compile_model(model, optimizer, loss, self._find("eval_metrics_fn"))

    def callbacks(self) -> list[keras.callbacks.Callback]:
        made = self._made("callbacks") or []
        return [
            self._expect("callbacks", one, keras.callbacks.Callback)
            for one in tf.nest.flatten(made)
        ]

    def _optimizer(self) -> keras.Optimizer | None:
        made = self._made("optimizer")
        if made is None:
            return None
        if isinstance(made, str):
            with blame("optimizer failed"):
                made = keras.optimizers.get(made)
        return self._expect("optimizer", made, keras.Optimizer)

    def _loss(self) -> Callable[..., Any] | None:
        loss = self._find("loss")
        with blame("loss failed"):
            if inspect.isclass(loss) or (
                inspect.isfunction(loss) and not loss.__code__.co_argcount
            ):
                loss = loss()
            if isinstance(loss, str):
                loss = keras.losses.get(loss)
        if loss is not None and not callable(loss):
            raise DataprepError(
                f"loss in {self._path} must be a function of (labels, predictions) or a Keras "
                f"Loss; got a {type(loss).__name__}. With several outputs, add their losses up."
            )
        return loss

    def _made(self, role: str) -> Any:
        """Call the file's function for `role`. The file may hold the object itself instead."""
        found = self._find(role)
        with blame(f"{role} failed"):
            return found() if callable(found) else found

    def _find(self, role: str, *other_names: str) -> Any:
        """Return the file's object for `role`, under the name that the options give, or None."""
        chosen = getattr(self._options, role, None)
        if chosen:
            if not hasattr(self._module, chosen):
                raise DataprepError(f"{self._path} has no {chosen!r}. Check {flag(role)}.")
            return getattr(self._module, chosen)
        found = (getattr(self._module, name, None) for name in (role, *other_names))
        # `from keras import callbacks` leaves a module of that name in the file.
        return next((one for one in found if one is not None and not inspect.ismodule(one)), None)

    def _missing(self, role: str, purpose: str) -> DataprepError:
        return DataprepError(f"{self._path} has no `{role}`. Define that function: it {purpose}.")

    def _expect(self, role: str, value: Any, kind: type) -> Any:
        if not isinstance(value, kind):
            raise DataprepError(
                f"{role} in {self._path} must give a {kind.__name__.removesuffix('V2')}; "
                f"it gave a {type(value).__name__}."
            )
        return value


def _use_keras_activations(model: keras.Model) -> None:
    """Replace ElasticDL's `tf.nn.relu` and the like, with which a saved model won't load."""
    for layer in layers_of(model):
        for name in _ACTIVATIONS:
            if getattr(layer, "activation", None) is getattr(tf.nn, name):
                layer.activation = keras.activations.get(name)


def overrides(model: keras.Model, method: str) -> bool:
    """Return True if the model has its own version of a method of `keras.Model`."""
    return method in vars(model) or getattr(type(model), method) is not getattr(keras.Model, method)
