"""Runs an Estimator's model on features. It needs no other process, so Spark's tasks call it."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any

import keras
import tensorflow as tf

from readers.errors import DataprepError
from trainer.distribute.group import Group
from trainer.estimator import chunks
from trainer.estimator.chunks import Chunk
from trainer.estimator.columns import Columns
from trainer.estimator.feeds import one_pass, open_feed, reader_pipeline
from trainer.estimator.models import arrange, build, restored_model, spec_of, tensors
from trainer.estimator.plan import Plan, ReaderData, as_a_guest
from trainer.mode import Mode
from trainer.model.modelfile import blame
from trainer.training.scoring import compiled, count_examples


class Predictor:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.model = restored_model(plan)
        self._steps: dict[str, Any] = {}

    def on_chunk(self, chunk: Chunk, columns: Columns) -> Chunk:
        """The outputs for a chunk that has at least one row."""
        (features,) = arrange(chunk, columns, self.model)
        batches = chunks.batches([features], self._plan.batch_size)
        return self.on_batches(spec_of(features), map(tensors, batches))

    def on_batches(self, spec: Any, batches: Iterable[Any]) -> Chunk:
        parts: list[Chunk] = []
        for batch in batches:
            if not parts:
                step = self._step_for(spec, batch)
            with blame("Prediction failed"):
                outputs = tf.nest.map_structure(_numpy, step(batch))
            rows = count_examples(batch)
            if any(array.shape[:1] != (rows,) for array in chunks.arrays_of(outputs)):
                raise DataprepError(
                    f"The model gave {chunks.map_arrays(lambda array: array.shape, outputs)} for "
                    f"{rows} examples. Each output needs one row for each example."
                )
            parts.append(outputs)
        if not parts:
            raise DataprepError("The prediction data gives no examples. Check its filters.")
        return chunks.concatenate(parts)

    def _step_for(self, spec: Any, batch: Any) -> Any:
        if repr(spec) not in self._steps:
            model = self.model
            with as_a_guest():
                build(model, batch, self._plan)
            step = compiled(model, lambda x: model.predict_step((x,)), spec, xla=False)
            self._steps[repr(spec)] = step
        return self._steps[repr(spec)]


def _numpy(tensor: tf.Tensor) -> Any:
    # Neither Spark nor Arrow has both of the 16-bit floats.
    is_half = tensor.dtype in (tf.float16, tf.bfloat16)
    return (tf.cast(tensor, tf.float32) if is_half else tensor).numpy()


def predict_all(plan: Plan) -> Chunk:
    """The outputs for a reader or a data_creator, in its order."""
    mode, predictor = Mode.PREDICTION, Predictor(plan)
    data, steps = plan.data[mode], plan.steps[mode]
    if isinstance(data, ReaderData):
        pipeline = reader_pipeline(data, mode, predictor.model)
        batches = pipeline.in_order(data.reader.tasks(), plan.batch_size)
        return predictor.on_batches(batches.spec, itertools.islice(batches, steps))
    feed = open_feed(plan, mode, predictor.model, Group())
    return predictor.on_batches(_features(feed.spec), map(_features, one_pass(feed, steps)))


def _features(batch: Any) -> Any:
    """As in Keras, a tuple is `(features, labels)` even when predicting."""
    return keras.utils.unpack_x_y_sample_weight(batch)[0]
