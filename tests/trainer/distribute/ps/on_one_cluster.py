"""Checks of the learner on real servers and workers that are threads of this process.

TensorFlow can't leave a cluster, so `test_learner` runs this file in a pytest of its own.
"""

import os
import threading

import keras
import numpy as np
import pytest
import tensorflow as tf

from readers.errors import DataprepError
from trainer.data.feeds import PlainFeed
from trainer.distribute.allreduce import AllReduceLearner
from trainer.distribute.cluster import Cluster
from trainer.distribute.launch.process import free_addresses
from trainer.distribute.network.confine import PrivatePort
from trainer.distribute.ps.dispatch import Dispatcher
from trainer.distribute.ps.learner import ServerLearner, make_evaluator
from trainer.distribute.ps.placement import Placement
from trainer.group import Group
from trainer.layers import Embedding
from trainer.options import TrainOptions
from trainer.training.scoring import Evaluator


@pytest.fixture(scope="module")
def coordinator():
    os.environ["TF_NUM_INTEROP_THREADS"] = "16"  # The servers share them.
    chief, *others = free_addresses(5)
    addresses = {"chief": [chief], "ps": others[:2], "worker": others[2:]}
    spec, servers = tf.train.ClusterSpec(addresses), []
    for role, number in [("ps", 0), ("ps", 1), ("worker", 0), ("worker", 1)]:
        with PrivatePort(Cluster(addresses, role, number).port).opening():
            servers.append(tf.distribute.Server(spec, job_name=role, task_index=number))
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(spec, rpc_layer="grpc")
    with PrivatePort(Cluster(addresses, "chief", 0).port).opening():
        strategy = tf.distribute.ParameterServerStrategy(resolver)
    yield tf.distribute.coordinator.ClusterCoordinator(strategy)


def options(**settings):
    return TrainOptions(model=__file__, output="unused", strategy="ps", **settings)


def feed_of(data):
    return PlainFeed(data.element_spec, next(iter(data)), lambda _: data)


def on_servers(coordinator, build, data, **settings):
    keras.utils.set_random_seed(0)
    feed = feed_of(data)
    with Placement(coordinator.strategy).scope():
        return ServerLearner(coordinator, options(**settings), build(), Group(), feed)


def run_epoch(learner):
    learner.begin_epoch(0, None)
    records = 0
    while learner.has_step():
        records += learner.step()
    return records, learner.results()


@pytest.mark.parametrize("grads_to_wait", [1, 3])
def test_a_model_with_a_bit_of_everything_equals_one_process(coordinator, grads_to_wait):
    def build():
        inputs = {
            "ragged": keras.Input((None,), dtype="int64", ragged=True),
            "sparse": keras.Input((None,), dtype="int64", sparse=True),
            "word": keras.Input((), dtype="string"),
        }
        shared = Embedding(3, combiner="sqrtn", name="shared")
        word = keras.layers.StringLookup(vocabulary=["a", "b"])(inputs["word"])
        rows = [shared(inputs["ragged"]), shared(inputs["sparse"])]
        hidden = keras.ops.concatenate([*rows, keras.layers.Embedding(3, 2)(word)], axis=1)
        hidden = keras.layers.Dense(8, kernel_regularizer="l2")(hidden)
        if grads_to_wait == 1:  # Each microbatch has its own statistics.
            hidden = keras.layers.BatchNormalization(momentum=0.5)(hidden)
        model = keras.Model(inputs, keras.layers.Dense(1)(hidden))
        rate = keras.optimizers.schedules.ExponentialDecay(0.1, 2, 0.5)
        optimizer = keras.optimizers.SGD(rate, 0.9, global_clipnorm=0.5, weight_decay=0.1)
        model.compile(optimizer, "mse", metrics=["mae"], jit_compile=False)
        return model

    random = np.random.default_rng(0)
    lengths = random.integers(0, 4, 23)
    ragged = tf.RaggedTensor.from_row_lengths(random.integers(-9, 9, lengths.sum()), lengths)
    words = random.choice(["a", "b", "c"], 23)
    features = {"ragged": ragged, "sparse": (ragged * 2).to_sparse(), "word": words}
    labels, weights = random.random((23, 1), "float32"), random.random(23, "float32")
    data = tf.data.Dataset.from_tensor_slices((features, labels, weights)).batch(7)
    data = data.map(lambda x, y, w: ({**x, "ragged": tf.cast(x["ragged"], tf.int64)}, y, w))
    ours = on_servers(coordinator, build, data, grads_to_wait=grads_to_wait)
    keras.utils.set_random_seed(0)
    alone = AllReduceLearner(build(), Group(), feed_of(data))

    records, metrics = run_epoch(alone)
    assert run_epoch(ours) == (records, pytest.approx(metrics, abs=1e-5))
    for one, other in zip(ours.model.variables, alone.model.variables, strict=True):
        np.testing.assert_allclose(one.numpy(), other.numpy(), atol=1e-5)
    tables = [one.model.get_layer("shared") for one in (ours, alone)]
    np.testing.assert_allclose(*(table(np.arange(-20, 20)) for table in tables), atol=1e-5)
    described = Group(), data.element_spec, next(iter(data))
    scores = make_evaluator(coordinator, options(), ours.model, *described).run(data)
    assert scores == (23, pytest.approx(Evaluator(alone.model, *described).run(data).metrics, 1e-4))
    kernels = [one for one in ours.model.weights if one.name in ("kernel", "embeddings")]
    assert len({one.value.device for one in kernels}) == 2


class Sum(keras.Model):
    """Its output is a weight plus a row, and its loss the output, or half its square."""

    def __init__(self, squared=False):
        super().__init__()
        self.weight = self.add_weight((), "ones")
        self.rows = Embedding(1, embeddings_initializer="zeros")
        self.compile(keras.optimizers.SGD(0.1), lambda _, y: y**2 / 2 if squared else y)

    def call(self, ids):
        return self.weight + self.rows(ids)


def ones_by_one(count):
    return tf.data.Dataset.range(count).batch(1).map(lambda ids: (ids, tf.zeros([1, 1])))


def watch_reports(learner):
    reports, gather = [], learner._pacer.gather

    def watched():
        gathered = gather()
        reports.extend(gathered)
        return gathered

    learner._pacer.gather = watched
    return reports


def test_the_rate_is_divided_by_the_staleness(coordinator):
    settings = {"use_async": True, "lr_staleness_modulation": True, "get_model_steps": 4}
    learner = on_servers(coordinator, Sum, ones_by_one(24), **settings)
    reports = watch_reports(learner)
    run_epoch(learner)
    ages = {report.microbatch.number: step - report.version for step, report in enumerate(reports)}
    moves = np.array([-0.1 / max(ages[number], 1) for number in range(24)])
    assert max(ages.values()) >= 3
    np.testing.assert_allclose(learner.model.rows(np.arange(24))[:, 0], moves, atol=1e-6)
    np.testing.assert_allclose(learner.model.weight.numpy(), 1 + moves.sum(), atol=1e-5)


def test_workers_keep_their_copy_of_the_model_for_get_model_steps(coordinator):
    data = ones_by_one(12)
    learner = on_servers(coordinator, lambda: Sum(True), data, use_async=True, get_model_steps=4)
    run_epoch(learner)
    # A fresh row moves by a tenth of the weight that its worker saw.
    seen = np.unique(learner.model.rows(np.arange(12)))
    assert 2 <= len(seen) <= 4


def test_an_update_during_a_forward_pass_is_not_taken_for_its_own_change(coordinator):
    class Overtaken(Sum):
        def __init__(self):
            super().__init__()
            self.seen = self.add_weight((), "zeros", "int64", trainable=False, aggregation="sum")
            self.on_server = self.seen.value

        def call(self, ids, training=False):
            if training:
                self.seen.assign_add(1)
                with tf.control_dependencies([tf.convert_to_tensor(self.seen)]):
                    self.on_server.assign_add(1000)  # As another microbatch's update would.
            return super().call(ids)

    learner = on_servers(coordinator, Overtaken, ones_by_one(6), grads_to_wait=1)
    before = learner.model.seen.numpy()
    run_epoch(learner)
    assert learner.model.seen.numpy() - before == 6006


def test_each_microbatch_has_its_own_dropout_mask(coordinator):
    def build():
        ids = keras.Input((), dtype="int64")
        rows = Embedding(32, embeddings_initializer="zeros", name="rows")(ids)
        model = keras.Model(ids, keras.layers.Dropout(0.5)(rows))
        model.compile("sgd", lambda _, outputs: outputs)
        return model

    data = tf.data.Dataset.range(6).batch(2).map(lambda ids: (ids, tf.zeros([2, 1])))
    learner = on_servers(coordinator, build, data)
    run_epoch(learner)
    masks = learner.model.get_layer("rows")(np.arange(6)).numpy() != 0
    assert len(np.unique(masks, axis=0)) == 6


def test_the_work_of_a_frozen_worker_is_handed_out_again_and_reported_once(coordinator):
    calls, thaw = [], threading.Event()

    def freeze_once(batch):
        calls.append(batch)
        if len(calls) == 1:
            thaw.wait()
        return np.float64(batch)

    def work(order):
        return order.version, tf.numpy_function(freeze_once, [order.batch], tf.float64)

    dispatcher = Dispatcher(
        coordinator, work, tf.TensorSpec([None], tf.int32), microbatches=1, timeout=4
    )
    dispatcher.send(dispatcher.cut(tf.constant([7]), 0)[0], 0)
    assert dispatcher.receive().counts.tolist() == [7] and len(calls) >= 2
    thaw.set()
    coordinator.join()
    dispatcher.send(dispatcher.cut(tf.constant([8]), 1)[0], 1)
    assert dispatcher.receive().counts.tolist() == [8] and len(dispatcher) == 0


def test_a_failure_on_a_worker_reaches_the_user(coordinator):
    data = tf.data.Dataset.from_tensors(([2.0**30], [[0.0]]))
    sample = tf.constant([1.0]), tf.zeros([1, 1])
    feed = PlainFeed(data.element_spec, sample, lambda _: data)
    with Placement(coordinator.strategy).scope():
        learner = ServerLearner(coordinator, options(), Sum(), Group(), feed)
    with pytest.raises(DataprepError, match="may have been rounded"):
        run_epoch(learner)
