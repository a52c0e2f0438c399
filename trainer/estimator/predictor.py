"""Runs an Estimator's model on features. It needs no other process, so Spark's tasks call it."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any

import keras

from readers.errors import DataprepError
from trainer.estimator import chunks
from trainer.estimator.chunks import Chunk
from trainer.estimator.columns import Columns
from trainer.estimator.feeds import one_pass, open_feed, reader_pipeline
from trainer.estimator.models import arrange, build, restored_model, spec_of, tensors
from trainer.estimator.plan import Plan, ReaderData
from trainer.group import Group
from trainer.mode import Mode
from trainer.model import predictor as shared
from trainer.randomness import preserving_random_state


class Predictor:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.model = restored_model(plan)
        self._by_spec: dict[str, shared.Predictor] = {}

    def on_chunk(self, chunk: Chunk, columns: Columns) -> Chunk:
        """The outputs for a chunk that has at least one row."""
        (features,) = arrange(chunk, columns, self.model)
        batches = chunks.batches([features], self._plan.batch_size)
        return self.on_batches(spec_of(features), map(tensors, batches))

    def on_batches(self, spec: Any, batches: Iterable[Any]) -> Chunk:
        outputs, key = [], repr(spec)
        for batch in batches:
            if key not in self._by_spec:
                with preserving_random_state():
                    build(self.model, batch, self._plan)
                self._by_spec[key] = shared.Predictor(self.model, spec)
            outputs.append(self._by_spec[key](batch))
        if not outputs:
            raise DataprepError("The prediction data gives no examples. Check its filters.")
        return chunks.concatenate(outputs)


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
