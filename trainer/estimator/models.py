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
from trainer.data.batches import Spec, Tensors
from trainer.data.matching import inputs_of, match, outputs_of
from trainer.estimator import chunks
from trainer.estimator.call import EstimatorCall, ModelMaker
from trainer.estimator.chunks import Chunk
from trainer.estimator.columns import ColumnChoice
from trainer.estimator.state import EstimatorState
from trainer.model import variables
from trainer.model.modelfile import overrides
from trainer.model.predictor import Predictor
from trainer.model.weights import restore_weights
from trainer.randomness import preserving_random_state
from trainer.training.loop import Learner
from trainer.usercode import blame


def new_model(maker: ModelMaker) -> keras.Model:
    # Thus an untrained model is the same in every process, and in every call.
    keras.utils.set_random_seed(maker.seed)
    with blame("model_creator failed"):
        model = maker.model_creator(dict(maker.config))
    if not isinstance(model, keras.Model):
        raise DataprepError(f"model_creator must give a Keras model; it gave {model!r:.80}.")
    if maker.compile_args_creator:
        with blame("The model can't be compiled with what compile_args_creator gives"):
            model.compile(**maker.compile_args_creator(dict(maker.config)))
    return model


def build(model: keras.Model, features: Tensors, maker: ModelMaker) -> None:
    """Make the weights of a model that would otherwise wait for its first batch."""
    if not model.built and overrides(model, "call"):
        random.seed(maker.seed)  # Keras's initializers take their seeds from this.
        variables.build_weights(model, features)


def restored_model(maker: ModelMaker, *, with_optimizer: bool = False) -> keras.Model:
    """Make the model with the Estimator's weights, and optionally with its optimizer's state."""
    model = new_model(maker)
    if maker.state is None:
        return model
    build(model, _zeros(maker.state.features), maker)
    with maker.state.folder() as folder:
        restore_weights(model, folder)
        if with_optimizer and variables.build_optimizer(model):
            variables.restore_optimizer(model, folder)
    return model


class ChunkPredictor:
    """Gives the outputs of an Estimator's model for chunks, in the tasks of a Spark job."""

    def __init__(self, call: EstimatorCall) -> None:
        self._call, self._model = call, restored_model(call.maker)
        self._predictor = Predictor(self._model)

    def __call__(self, chunk: Chunk, columns: ColumnChoice) -> Chunk:
        """Return the outputs for a chunk that has at least one row."""
        (features,) = arrange(chunk, columns, self._model)
        batches = [tensors(one) for one in chunks.cut(features, self._call.batch_size)]
        if not self._model.built:
            with preserving_random_state():
                build(self._model, batches[0], self._call.maker)
        return chunks.concatenate(list(self._predictor.run(spec_of(features), batches)))


def state_of(learner: Learner, epochs: int, features: Tensors) -> EstimatorState:
    with tempfile.TemporaryDirectory(prefix="dataprep-") as folder:
        learner.save(Path(folder))
        files = {file.name: file.read_bytes() for file in Path(folder).iterdir()}
    return EstimatorState(epochs, _describe(features), files)


def _describe(features: Tensors) -> Any:
    """Describe the structure, types and shapes of a batch of features as JSON."""
    if isinstance(features, dict):
        return {"dict": {name: _describe(part) for name, part in features.items()}}
    if isinstance(features, tuple | list):
        return [_describe(part) for part in features]
    return {"dtype": features.dtype.name, "shape": [size or 1 for size in features.shape[1:]]}


def _zeros(described: Any) -> Tensors:
    """Make a batch of one example of zeros from the result of `_describe`."""
    if isinstance(described, list):
        return tuple(map(_zeros, described))
    if "dict" in described:
        return {name: _zeros(part) for name, part in described["dict"].items()}
    return tf.zeros([1, *described["shape"]], described["dtype"])


def arrange(chunk: Chunk, columns: ColumnChoice, model: keras.Model) -> Chunk:
    """Arrange named features as the model's inputs take them, and labels as its outputs do."""

    def matched(part: Chunk, names: Sequence[str], targets: Any) -> Chunk:
        arrays = dict(zip(names, part if len(names) > 1 else [part], strict=True))
        return tf.nest.map_structure(np.asarray, match(arrays, targets))

    if not columns.features:
        return chunk
    features = matched(chunk[0], columns.features, inputs_of(model))
    if columns.predicting:
        return (features,)
    return (features, matched(chunk[1], columns.labels, outputs_of(model)), *chunk[2:])


def spec_of(chunk: Chunk) -> Spec:
    def spec(array: np.ndarray) -> tf.TensorSpec:
        return tf.TensorSpec((None, *array.shape[1:]), tf.as_dtype(array.dtype))

    return tf.nest.map_structure(spec, chunk)


def tensors(chunk: Chunk) -> Tensors:
    return tf.nest.map_structure(tf.convert_to_tensor, chunk)
