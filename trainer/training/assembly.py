"""Builds a model and its input pipelines from the user's file, in a worker."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from contextlib import nullcontext

import keras
import tensorflow as tf

from dataprep.runtime.userfile import load_user_file
from dataprep.runtime.userfile.elasticdl import elasticdl_imports
from readers.base import Reader
from readers.datasets.origin import data_origin
from readers.errors import DataprepError
from readers.schema import Schema
from trainer.data.batches import Spec, Tensors
from trainer.data.columns import LabelPipeline, feature_columns
from trainer.data.pipeline import Pipeline, UserPipeline
from trainer.mode import Mode
from trainer.model import preprocessing, variables
from trainer.model.modelfile import ModelFile
from trainer.model.weights import load_weights
from trainer.options import ModelOptions
from trainer.store.card import Card
from trainer.training.job import ModelJob


class Assembly:
    """The model and the input pipelines that a job's model file, at `path`, describes."""

    def __init__(self, job: ModelJob[ModelOptions]) -> None:
        if keras.backend.backend() != "tensorflow":
            raise DataprepError("Keras must run on TensorFlow. Set KERAS_BACKEND=tensorflow.")
        self._options = options = job.options
        self._card, self.path = job.card, job.model_file()
        self._record = preprocessing.UsageRecord(os.path.dirname(self.path), job.card)
        with self._record.recording():
            zoo = options.model_zoo if self.path == options.model else None
            self.file = ModelFile(
                load_user_file(self.path, str(zoo) if zoo else None), options, job.card.stats
            )
        if self.file.dataset_fn is None and not options.label:
            raise DataprepError(
                f"{options.model} has no dataset_fn. Define one, or name the column to learn "
                "with --label."
            )
        if self.file.dataset_fn is not None and options.label:
            raise DataprepError(
                f"{options.model} has a dataset_fn, which chooses the labels. Leave out --label."
            )
        self.columns: Schema | None = job.card.columns
        if options.label and self.columns is None:
            self.columns = feature_columns(job.data, options.label)
        self.rebuild()

    def rebuild(self) -> None:
        """Make `model` anew from the file, and check its preprocessing against the card."""
        with elasticdl_imports(), self._record.recording():
            self.model = self.file.model(self.columns)
        self._digests = preprocessing.check_layers(self.model, self._card)

    def pipeline(self, reader: Reader, mode: Mode) -> Pipeline:
        label, fill_nulls = self._options.label, self._options.fill_nulls
        if label and self.columns is not None:
            return LabelPipeline(
                reader, mode, self.model, self.columns, label=label, fill_nulls=fill_nulls
            )
        dataset_fn = self._recorded(self.file.dataset_fn)
        return UserPipeline(reader, mode, dataset_fn, self.model, self._card.inputs, fill_nulls)

    def load(self, weights: str, features: Tensors) -> None:
        """Load the stored `weights`, after building the model on a batch of `features`."""
        variables.build_if_lazy(self.model, features)
        load_weights(self.model, weights)

    def card(self, data: Reader, features_spec: Spec) -> Card:
        """Describe the model, which trains on `data`, so that a later job can assemble it again.

        The chief calls this once with the model built, so warnings about the model are given here.
        """
        preprocessing.warn_of_unadapted(self.model)
        params = self.file.storable_params(self.model)
        return Card(
            custom_model=self._options.custom_model,
            model_params=params,
            withheld_params=sorted(self._options.params.keys() - params.keys()),
            label=self._options.label,
            fill_nulls=self._options.fill_nulls,
            columns=self.columns,
            class_names=data.metadata.class_names,
            inputs=len(tf.nest.flatten(features_spec)),
            origin=data_origin(data),
            used=self._card.used | self._record.used,
            preprocessing=self._digests,
            stats=self._card.stats,
        )

    def _recorded(
        self, dataset_fn: Callable[..., tf.data.Dataset]
    ) -> Callable[..., tf.data.Dataset]:
        """Wrap `dataset_fn` to record what its first call reads. Later windows read the same."""
        is_first = True

        @functools.wraps(dataset_fn)
        def recorded(*arguments: object) -> tf.data.Dataset:
            nonlocal is_first
            with elasticdl_imports(), self._record.recording() if is_first else nullcontext():
                examples = dataset_fn(*arguments)
            is_first = False
            return examples

        return recorded
