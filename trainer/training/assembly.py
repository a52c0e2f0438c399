"""Builds a model and its input pipelines from the user's file, in a worker."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Callable
from contextlib import nullcontext

import keras
import tensorflow as tf

from dataprep.runtime.userfile import load_user_file
from dataprep.runtime.userfile.elasticdl import elasticdl_imports
from dataprep.statistics.fitted import FittedStats
from readers.base import Reader
from readers.datasets.origin import data_origin
from readers.errors import DataprepError, UsageError
from readers.schema import Schema
from trainer.data.batches import Spec, Tensors
from trainer.data.columns import LabelPipeline
from trainer.data.pipeline import Pipeline, UserPipeline
from trainer.data.sources import schema_of_reader
from trainer.data.views import in_trained_types
from trainer.mode import Mode
from trainer.model import preprocessing, variables
from trainer.model.layout import weighted_layers
from trainer.model.modelfile import ModelFile
from trainer.model.starting import WarmStart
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
            self.file = ModelFile(load_user_file(self.path, str(zoo) if zoo else None), options)
        if self.file.dataset_fn is None and not options.label:
            raise DataprepError(
                f"{options.model} has no dataset_fn. Define one, or name the column to learn "
                "with --label."
            )
        if self.file.dataset_fn is not None and options.label:
            raise DataprepError(
                f"{options.model} has a dataset_fn, which chooses the labels. Leave out --label."
            )
        self._weight: str | None = getattr(options, "weight", None)
        if self._weight and self._weight == (options.label or self._weight):
            raise UsageError(
                "--weight names a column other than that of --label. A dataset_fn gives weights "
                "itself, as (features, labels, weights)."
            )
        self.columns: Schema | None = None
        if options.label:
            every = job.card.columns or schema_of_reader(job.data)
            targets = (options.label, self._weight, job.card.weight)
            self.columns = {n: f for n, f in every.items() if f.kind and n not in targets}
        self.rebuild()

    def rebuild(self) -> None:
        """Make `model` anew from the file, and check its preprocessing against the card."""
        self.model = self._build(self._card.stats)
        preprocessing.check_constants(self.model, self._card)
        self._constants = list(preprocessing.describe_constants(self.model).values())

    def pipeline(self, reader: Reader, mode: Mode) -> Pipeline:
        card, label, fill_nulls = self._card, self._options.label, self._options.fill_nulls
        if label and self.columns is not None:
            return LabelPipeline(
                reader,
                mode,
                self.model,
                self.columns,
                trained=card.columns,
                label=label,
                weight=self._weight,
                fill_nulls=fill_nulls,
            )
        view = in_trained_types(reader, card.columns, as_table=card.is_table)
        dataset_fn = self._recorded(self.file.dataset_fn)
        return UserPipeline(view, mode, dataset_fn, self.model, card.inputs, fill_nulls)

    def load(self, weights: str, features: Tensors) -> None:
        """Load the stored `weights`, after building the model on a batch of `features`."""
        variables.build_if_lazy(self.model, features)
        load_weights(self.model, weights, self._card.feeds)

    def earlier_model(self, start: WarmStart, features: Tensors) -> keras.Model:
        """Build the model with the vocabularies that the weights of `start` were trained with."""
        stats = self._card.stats
        model = self._build(stats.earlier) if stats and stats.earlier else self.model
        partly = start.checkpoint is None
        preprocessing.check_constants(model, start.card, may_grow=True, partly=partly)
        variables.build_if_lazy(model, features)
        return model

    def card(self, data: Reader, features_spec: Spec) -> Card:
        """Describe the built model, which trains on `data`, so that a later job can assemble it."""
        params = self.file.storable_params(self.model)
        layers = weighted_layers(self.model).values()
        return dataclasses.replace(
            self._card,
            custom_model=self._options.custom_model,
            model_params=params,
            withheld_params=sorted(self._options.params.keys() - params.keys()),
            label=self._options.label,
            weight=self._weight,
            fill_nulls=self._options.fill_nulls,
            class_names=self._card.class_names or data.metadata.class_names,
            inputs=len(tf.nest.flatten(features_spec)),
            origin=data_origin(data),
            used=self._card.used | self._record.used,
            preprocessing=self._constants,
            feeds={entry.place: list(entry.feeds) for entry in layers if entry.feeds},
            is_finished=False,
        )

    def _build(self, stats: FittedStats | None) -> keras.Model:
        with elasticdl_imports(), self._record.recording():
            return self.file.model(self.columns, stats)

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
