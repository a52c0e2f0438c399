"""Builds a model and its input pipelines from the user's file, in a worker."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from dataprep.runtime.userfile import Bundle
from readers.base import Reader
from readers.errors import DataprepError
from readers.schema import Schema
from trainer.data.columns import LabelPipeline, feature_columns
from trainer.data.pipeline import Pipeline, UserPipeline
from trainer.mode import Mode
from trainer.model import exports, variables
from trainer.model.card import Card
from trainer.model.modelfile import ModelFile, overrides
from trainer.training.job import Assignment


class Assembly:
    """A model and its input pipelines, from the user's file."""

    def __init__(self, job: Any, *earlier: Any) -> None:
        if earlier:
            job = Assignment(earlier[0], earlier[1], card=earlier[2], bundle=Bundle.of(job))
        options, data, card = job.options, job.data, job.card
        self.path = job.bundle.path if earlier else job.model_file()
        if keras.backend.backend() != "tensorflow":
            raise DataprepError("Keras must run on TensorFlow. Set KERAS_BACKEND=tensorflow.")
        self.file = ModelFile(self.path, options)
        self._options, self._inputs = options, card.inputs
        if self.file.dataset_fn is None and not options.label:
            raise DataprepError(
                f"{options.model} has no dataset_fn. Define one, or name the column to learn "
                "with --label."
            )
        if self.file.dataset_fn is not None and options.label:
            raise DataprepError(
                f"{options.model} has a dataset_fn, which chooses the labels. Leave out --label."
            )
        self.columns: Schema | None = card.columns
        if options.label and self.columns is None:
            self.columns = feature_columns(data, options.label)
        self.model = self.file.model(self.columns)

    def pipeline(self, reader: Reader, mode: Mode) -> Pipeline:
        label, fill_nulls = self._options.label, self._options.fill_nulls
        if label and self.columns is not None:
            return LabelPipeline(
                reader, mode, self.model, self.columns, label=label, fill_nulls=fill_nulls
            )
        return UserPipeline(reader, mode, self.file.dataset_fn, self._inputs, fill_nulls)

    def load(self, weights: Path, features: Any) -> None:
        if not self.model.built or overrides(self.model, "call"):
            variables.build_weights(self.model, features)
        exports.load_weights(self.model, weights)

    def card(self, data: Reader, features_spec: Any) -> Card:
        """What a later job needs to assemble this model again. `data` is the training data."""
        return Card(
            custom_model=self._options.custom_model,
            model_params=self._options.model_params,  # type: ignore[arg-type]
            label=self._options.label,
            fill_nulls=self._options.fill_nulls,
            columns=self.columns,
            class_names=data.metadata.class_names,
            inputs=len(tf.nest.flatten(features_spec)),
        )
