"""From a reader's records to batches, through the model file's `dataset_fn`."""

from __future__ import annotations

import contextlib
import inspect
import logging
import random
import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from dataprep.runtime.userfile import UserCodeError
from readers.base import Reader, Task, check_count
from readers.errors import DataprepError
from readers.io.allocator import keep_freed_memory
from readers.tensorflow import Batch, from_batches
from trainer.compat.rows import string_rows
from trainer.data.batches import Spec, Tensors
from trainer.data.matching import MATRIX, inputs_of
from trainer.data.views import ReaderView
from trainer.mode import Mode
from trainer.private import tensorflow as private_tf
from trainer.usercode import blame, required_parameters

Chunks = Callable[[], Iterator[Batch]]  # Gives Arrow batches, as `Reader.read_batches` does.


def read_tasks(reader: Reader, tasks: Iterable[Task]) -> Iterator[Batch]:
    """Yield the batches of the tasks in order, and refuse a read that is short or long."""
    for task in tasks:
        count = 0
        for batch in reader.read_batches(task):
            count += len(batch)
            yield batch
        check_count(task, count)


class Batches:
    """One pass over a pipeline. It starts to fill as soon as it is made."""

    def __init__(
        self,
        chunks: Chunks,
        build: Callable[[Chunks], tf.data.Dataset],
        explain: Callable[[str, Chunks], str],
    ) -> None:
        # TensorFlow would turn a reader's error into text, and `ignore_errors` would drop it.
        failures: list[Exception] = []

        def guarded() -> Iterator[Batch]:
            keep_freed_memory()
            try:
                yield from chunks()
            except Exception as error:
                failures.append(error)
                raise

        dataset = build(guarded).prefetch(tf.data.AUTOTUNE)
        self.spec = dataset.element_spec
        self._iterator, self._failures = iter(dataset), failures
        self._explain = lambda problem: explain(problem, chunks)

    def __iter__(self) -> Iterator[Tensors]:
        try:
            yield from self._iterator
        except tf.errors.OpError as error:
            if not self._failures:
                raise DataprepError(self._explain(_gist(error.message))) from error
        if self._failures:
            raise self._failures[0]
        # tf.data's autotuner often misses its iterator's end, and freeing that iterator then waits
        # for the tuner's next round: as long again as the pass took, up to a minute.
        spent, self._iterator = [self._iterator], iter(())
        threading.Thread(target=spent.clear, name="iterator's end").start()


class Pipeline(ABC):
    """Turns a reader's records into batches of tensors.

    Attributes:
        reader: The reader whose records are parsed, which may be a view of `source`.
        source: The reader that the user named.
        map_batches: If it is set, a function that changes each batch as the last stage.
    """

    map_batches: Callable[..., Tensors] | None = None

    def __init__(self, reader: Reader, mode: Mode) -> None:
        self.reader, self.mode = reader, mode
        self.source = reader.origin if isinstance(reader, ReaderView) else reader

    def batches(self, chunks: Chunks, size: int, *, skip: int = 0, seed: int = 0) -> Batches:
        """Start a pass over `chunks`, less the first `skip` examples. `seed` fixes its order."""
        random.seed(seed)
        np.random.seed(seed)
        private_tf.set_eager_seed(seed)

        def build(guarded: Chunks) -> tf.data.Dataset:
            dataset = self._dataset(guarded, size, skip)
            return dataset.map(self.map_batches) if self.map_batches else dataset

        return Batches(lambda: self._prepared(chunks()), build, self._explain)

    def in_order(self, tasks: list[Task], size: int) -> Batches:
        return self.batches(lambda: read_tasks(self.reader, tasks), size)

    def parsable(self, batch: Batch) -> Batch:
        """Convert a batch of `source` into the batch that `reader` would give."""
        return self.reader.convert(batch) if isinstance(self.reader, ReaderView) else batch

    def sample(self, size: int) -> tuple[Spec, Tensors]:
        """Return the spec that describes all the batches, and the first batch."""
        shards = self.reader.create_shards().items()
        batches = self.in_order([Task(name, at, at + n) for name, (at, n) in shards if n], size)
        for batch in batches:
            return batches.spec, batch
        raise DataprepError(
            f"The {self.mode} data gives no examples: dataset_fn filters every record out, or "
            "every label is null."
        )

    def _prepared(self, batches: Iterator[Batch]) -> Iterator[Any]:
        """Process the records in Python before `tf.data`, which would turn errors into text."""
        return batches

    @abstractmethod
    def _dataset(self, chunks: Chunks, size: int, skip: int) -> tf.data.Dataset: ...

    @abstractmethod
    def _explain(self, problem: str, chunks: Chunks) -> str:
        """Return the message for TensorFlow's `problem` with one of the records of `chunks`."""


class UserPipeline(Pipeline):
    """Applies a `dataset_fn`. `inputs` is the number of tensors that the model took in training."""

    def __init__(
        self,
        reader: Reader,
        mode: Mode,
        dataset_fn: Callable[..., tf.data.Dataset],
        model: keras.Model,
        inputs: int | None = None,
        fill_nulls: bool = False,
    ) -> None:
        super().__init__(reader, mode)
        self._dataset_fn, self._fill_nulls = dataset_fn, fill_nulls
        self._targets = inputs_of(model)
        self._inputs = inputs or len(getattr(model, "inputs", None) or ())
        parameters = inspect.signature(dataset_fn).parameters
        named = "metadata" in parameters or len(required_parameters(dataset_fn)) > 2
        self._arguments = [mode, reader.metadata] if named else [mode]
        # ElasticDL's first files take the dataset alone.
        if list(parameters) == required_parameters(dataset_fn) and len(parameters) == 1:
            self._arguments = []
        self._as_strings = False

    def _examples(self, chunks: Chunks) -> tf.data.Dataset:
        """Apply `dataset_fn` to rows as dicts or, if that fails, as ElasticDL's string vectors."""
        if self._as_strings:
            return self._apply(string_rows(chunks, self.reader))
        records = from_batches(chunks, self.reader, fill_nulls=self._fill_nulls)
        try:
            return self._apply(records)
        except UserCodeError:
            if isinstance(records.element_spec, dict):
                with contextlib.suppress(UserCodeError):
                    examples = self._apply(string_rows(chunks, self.reader))
                    self._as_strings = True
                    logging.getLogger("dataprep").info(
                        "dataset_fn takes the %s rows as vectors, and gets strings. "
                        "For floats, add --reader-option as_vector=true.",
                        self.mode,
                    )
                    return examples
            raise

    def _apply(self, records: tf.data.Dataset) -> tf.data.Dataset:
        with blame(f"dataset_fn failed in {self.mode} mode"):
            examples = self._dataset_fn(records, *self._arguments)
        if not isinstance(examples, tf.data.Dataset):
            raise DataprepError(f"dataset_fn must give a Dataset; it gave {examples!r:.80}.")
        _check_stages(examples, records, self.mode)
        return examples

    def _dataset(self, chunks: Chunks, size: int, skip: int) -> tf.data.Dataset:
        examples = self._examples(chunks)
        spec = examples.element_spec
        is_pair = isinstance(spec, tuple) and len(spec) > 1
        if self.mode != Mode.PREDICTION and is_pair and len(spec) > 3:
            raise DataprepError(
                f"dataset_fn gives {len(spec)} values for each example. Give (features, labels) "
                "or (features, labels, weights), with several features in a dict or a tuple."
            )
        batches = (examples.skip(skip) if skip else examples).batch(size)
        if self.mode == Mode.PREDICTION and is_pair:
            if len(tf.nest.flatten(spec[0])) != self._inputs:
                return batches
            batches, spec, is_pair = batches.map(lambda features, *_: features), spec[0], False
        if (key := self._unknown_key(spec[0] if is_pair else spec)) is not None:
            return batches.map(lambda x, *rest: (x[key], *rest) if rest else x[key])
        return batches

    def _unknown_key(self, features: Spec) -> str | None:
        """Return the key of a dict of one feature that the model's only input doesn't match.

        Keras 2, for which ElasticDL's files were written, gave the input that value all the same.
        """
        target = self._targets
        target = target[0] if isinstance(target, list) and len(target) == 1 else target
        is_one = isinstance(target, keras.KerasTensor) and target is not MATRIX
        if is_one and isinstance(features, dict) and len(features) == 1:
            return next((key for key in features if key != target.name), None)
        return None

    def _explain(self, problem: str, chunks: Chunks) -> str:
        if "Cannot batch" in problem or "Cannot add tensor to the batch" in problem:
            problem += " Pad the examples to one shape in dataset_fn, or make them ragged."
        return f"dataset_fn failed on a record of the {self.mode} data: {problem}"


def _check_stages(examples: tf.data.Dataset, records: tf.data.Dataset, mode: Mode) -> None:
    """Refuse the stages that would lose, repeat or reorder records unnoticed."""
    if examples.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise DataprepError("dataset_fn repeats without end. Remove repeat(), and use --epochs.")
    unordered = examples.options().deterministic is False
    for stage in private_tf.stages(examples, records):
        unordered |= private_tf.is_unordered(stage)
        if "Shuffle" in private_tf.stage_kind(stage) and mode == Mode.PREDICTION:
            raise DataprepError(
                "dataset_fn shuffles when predicting, so the predictions would not be in the "
                'order of the input. Shuffle only `if mode == "training"`.'
            )
        if private_tf.cache_file(stage):
            raise DataprepError(
                "dataset_fn caches to a file, which would serve the same records in place of "
                "every other window of the data. Remove cache()."
            )
    if unordered and mode != Mode.EVALUATION:
        raise DataprepError(
            "dataset_fn sets deterministic=False. Resuming and predicting need the same order "
            "each time: remove that argument."
        )


def _gist(message: str) -> str:
    """Remove the names of TensorFlow's own functions and nodes from its message."""
    noise = (
        r"\{\{function_node [^}]*\}\}|\[\[[^\n]*?\]\]|\[Op:\w+\]( name:)?|Error in user-[^\n]*?: "
    )
    return " ".join(re.sub(noise, "", message).split())
