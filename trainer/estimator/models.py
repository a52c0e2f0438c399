"""Makes the user's model, gives it an Estimator's state, and fits columns to its inputs."""

from __future__ import annotations

import random
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from readers.errors import DataprepError
from trainer.data.matching import inputs_of, match, outputs_of
from trainer.distribute.allreduce import AllReduceLearner
from trainer.estimator.chunks import Chunk
from trainer.estimator.columns import Columns
from trainer.estimator.plan import Plan
from trainer.estimator.state import State
from trainer.layers.rows import RowTrainer
from trainer.model import variables
from trainer.model.modelfile import overrides
from trainer.usercode import blame


def new_model(plan: Plan) -> keras.Model:
    # Thus an untrained model is the same in every process, and in every call.
    keras.utils.set_random_seed(plan.seed)
    with blame("model_creator failed"):
        model = plan.model_creator(dict(plan.config))
    if not isinstance(model, keras.Model):
        raise DataprepError(f"model_creator must give a Keras model; it gave {model!r:.80}.")
    if plan.compile_args_creator:
        with blame("The model can't be compiled with what compile_args_creator gives"):
            model.compile(**plan.compile_args_creator(dict(plan.config)))
    return model


def build(model: keras.Model, features: Any, plan: Plan) -> None:
    """Make the weights of a model that waits for its first batch to do so."""
    if not model.built and overrides(model, "call"):
        random.seed(plan.seed)  # Keras's initializers take their seeds from this.
        variables.build_weights(model, features)


def restored_model(plan: Plan, *, with_optimizer: bool = False) -> keras.Model:
    model = new_model(plan)
    if plan.state is None:
        return model
    build(model, _zeros(plan.state.features), plan)
    optimizer = getattr(model, "optimizer", None) if with_optimizer else None
    with plan.state.folder() as folder:
        variables.assign(model.variables, variables.load_arrays(folder / variables.MODEL_FILE))
        if optimizer is not None:
            if not optimizer.built:
                optimizer.build(model.trainable_variables)
            stored = variables.load_arrays(folder / variables.OPTIMIZER_FILE)
            variables.assign(variables.optimizer_variables(model), stored)
        RowTrainer(model).restore(folder, with_optimizer=False)
    return model


def state_of(learner: AllReduceLearner, epochs: int, features: Any) -> State:
    with tempfile.TemporaryDirectory(prefix="dataprep-") as folder:
        learner.save(Path(folder))
        files = {file.name: file.read_bytes() for file in Path(folder).iterdir()}
    return State(epochs, _describe(features), files)


def _describe(features: Any) -> Any:
    if isinstance(features, dict):
        return {"dict": {name: _describe(part) for name, part in features.items()}}
    if isinstance(features, tuple | list):
        return [_describe(part) for part in features]
    return {"dtype": features.dtype.name, "shape": [size or 1 for size in features.shape[1:]]}


def _zeros(described: Any) -> Any:
    if isinstance(described, list):
        return tuple(map(_zeros, described))
    if "dict" in described:
        return {name: _zeros(part) for name, part in described["dict"].items()}
    return tf.zeros([1, *described["shape"]], described["dtype"])


def arrange(chunk: Chunk, columns: Columns, model: keras.Model) -> Chunk:
    """Named features as the model's inputs take them, and labels as its outputs do."""

    def matched(part: Chunk, names: Sequence[str], targets: Any) -> Chunk:
        arrays = dict(zip(names, part if len(names) > 1 else [part], strict=True))
        return tf.nest.map_structure(np.asarray, match(arrays, targets))

    if not columns.features:
        return chunk
    features = matched(chunk[0], columns.features, inputs_of(model))
    if columns.predicting:
        return (features,)
    return (features, matched(chunk[1], columns.labels, outputs_of(model)), *chunk[2:])


def spec_of(chunk: Chunk) -> Any:
    def spec(array: np.ndarray) -> tf.TensorSpec:
        return tf.TensorSpec((None, *array.shape[1:]), tf.as_dtype(array.dtype))

    return tf.nest.map_structure(spec, chunk)


def tensors(chunk: Chunk) -> Any:
    return tf.nest.map_structure(tf.convert_to_tensor, chunk)
