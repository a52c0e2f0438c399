"""Shares the `tf.data.Dataset` of a `data_creator` among the workers.

Every worker makes the same dataset from the same seed. Then each reads its own files, or where
that can't be done, reads everything and keeps its own rows of each batch.
"""

from __future__ import annotations

import inspect
import logging
import random
import re
from collections.abc import Callable, Iterator

import keras
import numpy as np
import tensorflow as tf

from readers.errors import DataprepError
from trainer.data import classweights
from trainer.data.batches import Tensors, count_rows, slice_rows
from trainer.data.feeds import PlainFeed
from trainer.estimator.call import CreatorData, EstimatorCall
from trainer.group import Group
from trainer.mode import Mode
from trainer.private import tensorflow as private_tf
from trainer.usercode import blame, required_parameters

# These go by a record's place, which differs once a worker sees only some of the files:
# `take` and `skip` would let validation records into training.
_BY_POSITION = ("TakeDataset", "TakeWhileDataset", "SkipDataset", "ShardDataset", "ZipDataset")
_FILE_READER = re.compile("(TFRecord|TextLine|FixedLengthRecord|CSV|Csv)Dataset")

log = logging.getLogger("dataprep")


class CreatorFeed(PlainFeed):
    """A creator's batches. `steps` is the number in one pass, if TensorFlow can tell it."""

    steps: int | None = None


def creator_feed(
    call: EstimatorCall, data: CreatorData, mode: Mode, model: keras.Model, group: Group
) -> CreatorFeed:
    seed = (call.maker.seed + call.maker.epochs_done) % 2**31

    def create() -> tf.data.Dataset:
        # A shuffle with no seed of its own takes one from this.
        keras.utils.set_random_seed(seed)
        with blame("The data_creator failed"):
            dataset = data.creator(dict(data.config), *_batch_size_for(data.creator, call))
        if not isinstance(dataset, tf.data.Dataset):
            raise DataprepError(f"A data_creator must give a Dataset; it gave {dataset!r:.80}.")
        return dataset if _is_batched(dataset, model) else dataset.batch(call.batch_size)

    whole = create()
    if call.steps[mode] is None and whole.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise DataprepError(
            f"The {mode} dataset repeats without end. Remove repeat(), or give the number of steps."
        )
    mine = whole
    if group.size > 1:
        by_file = None
        # Trying moves a shuffle on, and not equally on all workers, so it is done on a copy.
        if _can_go_by_file(whole):
            by_file = _own_files(create(), group)
        mine = _own_rows(whole, group) if by_file is None else by_file
        tf.random.set_seed(seed + 1 + group.rank)
    sample = next(_read(whole), None)
    if sample is None:
        raise DataprepError(f"The {mode} dataset is empty. Check the data_creator.")
    if call.class_weight and mode == Mode.TRAINING:
        classweights.check_labels(sample)
        weigh = classweights.weigher(call.class_weight)
        whole, mine, sample = whole.map(weigh), mine.map(weigh), weigh(*sample)
    mine = mine.prefetch(tf.data.AUTOTUNE)

    def make_batches(epoch: int) -> Iterator[Tensors]:
        # For generators that shuffle in Python.
        random.seed(seed + epoch)
        np.random.seed(seed + epoch)
        return _read(mine)

    spec = tf.nest.map_structure(private_tf.any_batch_size, whole.element_spec)
    feed = CreatorFeed(spec, sample, make_batches)
    feed.steps = max(int(whole.cardinality()), 0) or None
    return feed


def _batch_size_for(creator: Callable[..., tf.data.Dataset], call: EstimatorCall) -> list[int]:
    """Return the batch size if the creator takes one after the config, and else nothing."""
    second = list(inspect.signature(creator).parameters.values())[1:2]
    is_named = any(one.name == "batch_size" and one.kind != one.KEYWORD_ONLY for one in second)
    return [call.batch_size] if is_named or len(required_parameters(creator)) > 1 else []


def _read(dataset: tf.data.Dataset) -> Iterator[Tensors]:
    with blame("The data_creator's dataset failed"):
        yield from dataset


def _is_batched(dataset: tf.data.Dataset, model: keras.Model) -> bool:
    shapes = [spec.shape for spec in tf.nest.flatten(dataset.element_spec)]
    if any(shape.rank == 0 for shape in shapes):
        return False
    if any(kind.endswith("BatchDataset") for kind in _kinds(dataset)):
        return True
    inputs = getattr(model, "inputs", None) or ()
    return not inputs or shapes[0].rank != len(inputs[0].shape) - 1 or shapes[0][0] is None


def _kinds(dataset: tf.data.Dataset) -> Iterator[str]:
    return map(private_tf.stage_kind, private_tf.stages(dataset))


def _can_go_by_file(dataset: tf.data.Dataset) -> bool:
    """Return True if the dataset reads files, and selects no record by its position."""
    if any(kind.endswith(_BY_POSITION) for kind in _kinds(dataset)):
        return False
    names = list(_kinds(dataset))
    for stage in private_tf.stages(dataset):
        for graph in private_tf.stage_graphs(stage):  # `interleave` and `flat_map` open files.
            names += [node.op for node in graph.node]
            names += [node.op for inner in graph.library.function for node in inner.node_def]
    return any(map(_FILE_READER.search, names))


def _own_files(whole: tf.data.Dataset, group: Group) -> tf.data.Dataset | None:
    """Return this worker's files of the dataset, or None if any worker can't have its own."""
    try:
        mine = tf.data.experimental.from_variant(
            tf.raw_ops.AutoShardDataset(
                input_dataset=tf.data.experimental.to_variant(whole),
                num_workers=group.size,
                index=group.rank,
                auto_shard_policy=tf.data.experimental.AutoShardPolicy.FILE,
                **private_tf.flat_structure(whole),
            ),
            whole.element_spec,
        )
        next(iter(mine), None)  # Only reading shows that there are fewer files than workers.
    except tf.errors.OpError:
        mine = None
    if group.sum([int(mine is None)]) != [0]:
        return None
    log.info("Each worker reads its own files.")
    # The creator's batches are those of all workers together.
    parts = tf.data.Dataset.range(group.size)
    return mine.flat_map(lambda *batch: parts.map(lambda n: _part(batch, n, group.size)))


def _own_rows(whole: tf.data.Dataset, group: Group) -> tf.data.Dataset:
    log.info("The dataset can't be shared by file, so each worker reads all of it.")
    options = tf.data.Options()
    options.deterministic = True
    return whole.with_options(options).map(lambda *batch: _part(batch, group.rank, group.size))


def _part(batch: tuple[Tensors, ...], number: int | tf.Tensor, parts: int) -> Tensors:
    """Return one of `parts` equal parts of a batch, which comes as `Dataset.map` passes it."""
    count = count_rows(batch)
    start, stop = count * number // parts, count * (number + 1) // parts
    return slice_rows(batch if len(batch) > 1 else batch[0], start, stop)
