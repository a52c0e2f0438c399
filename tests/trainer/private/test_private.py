"""What the trainer takes TensorFlow's and Keras's private names to mean."""

import random

import numpy as np
import pytest

from readers.errors import DataprepError
from trainer.private import keras as private_keras
from trainer.private import member
from trainer.private import tensorflow as private_tf
from trainer.randomness import preserving_random_state

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True, scope="module")
def _frameworks():
    global tf, keras
    import keras
    import tensorflow as tf


@pytest.fixture
def model():
    inner = keras.Sequential([keras.layers.Dropout(0.5), keras.layers.Dense(1, use_bias=False)])
    model = keras.Sequential([keras.Input((1,)), inner])
    model.compile(keras.optimizers.SGD(0.5, gradient_accumulation_steps=2), "mse")
    return model


def test_a_name_that_is_gone_fails_before_it_is_set(model):
    del vars(model)["_compile_loss"]
    with pytest.raises(DataprepError, match=r"keras 3.* no Sequential._compile_loss.*Upgrade"):
        private_keras.set_compiled_loss(model, print)
    with pytest.raises(DataprepError, match=r"no Dense\._moments"):
        private_keras.replacing_moments(keras.layers.Dense(1), print)
    with pytest.raises(DataprepError, match=r"no tensorflow\.python\.gone\.context"):
        member("tensorflow", "tensorflow.python.gone", "context")


def test_layers_are_found_at_any_depth(model):
    kinds = [type(layer).__name__ for layer in private_keras.layers_of(model)]
    assert sorted(kinds) == ["Dense", "Dropout", "InputLayer", "InputLayer", *["Sequential"] * 2]


def test_keras_uses_the_loss_and_metrics_that_we_set(model):
    from trainer.model.objective import compile_model

    def loss(labels, predictions):
        return labels * 3

    compile_model(model, None, loss, lambda: {"label": lambda labels, predictions: labels})
    ones = tf.ones((2, 1))
    assert private_keras.compute_loss(model, ones, ones, ones, None, training=False) == 3
    assert model.test_step((ones, ones * 2)) == {"loss": 6, "label": 2}
    assert private_keras.loss_tracker(model).result() == 6


def test_a_model_saves_without_its_training_state(model):
    with private_keras.without_training_state(model):
        assert not keras.saving.serialize_keras_object(model).get("compile_config")
    assert keras.saving.serialize_keras_object(model)["compile_config"]["loss"] == "mse"


def test_batch_normalization_takes_the_moments_that_we_give():
    layer, inputs = keras.layers.BatchNormalization(epsilon=0.0), tf.constant([[1.0], [3.0]])
    with private_keras.replacing_moments(layer, lambda *_: (tf.zeros(1), tf.ones(1) / 4)):
        np.testing.assert_allclose(layer(inputs, training=True), [[2], [6]], rtol=1e-6)
    np.testing.assert_allclose(layer(inputs, training=True), [[-1], [1]], rtol=1e-6)


def test_a_layer_can_get_its_inputs_unconverted():
    class Echo(keras.Layer):
        def call(self, inputs):
            self.seen = repr(inputs)
            return tf.zeros(1)

    private_keras.pass_inputs_unconverted(layer := Echo())
    for inputs in ([1, 2], np.array([0.5])):
        layer(inputs)
        assert layer.seen == repr(inputs)


def test_the_optimizer_counts_and_steps_as_we_take_it_to(model):
    optimizer, steps = model.optimizer, []
    with private_keras.replacing_method(optimizer, "update_step", lambda *s: steps.append(s)):
        for _ in range(3):
            optimizer.apply([tf.ones((1, 1))], model.trainable_variables)
    assert [(float(gradient[0, 0]), float(rate)) for gradient, _, rate in steps] == [(1, 0.5)]
    assert (int(private_keras.applied_gradients(optimizer)), int(optimizer.iterations)) == (3, 1)
    with private_keras.assuming_applied_gradients(optimizer, tf.constant(8)):
        assert int(optimizer.iterations) == 4


def test_weight_decay_follows_the_optimizers_exclusions():
    layer, optimizer = keras.layers.Dense(1), keras.optimizers.AdamW()
    layer.build((1, 1))
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    optimizer.build(layer.weights)
    assert [private_keras.uses_weight_decay(optimizer, w) for w in layer.weights] == [True, False]


def test_unseeded_keras_draws_come_from_the_global_generator():
    state = private_keras.global_seed_generator().state
    before = state.numpy()
    first = keras.random.normal((2,))
    state.assign(before)
    np.testing.assert_array_equal(keras.random.normal((2,)), first)


def test_the_stages_of_a_dataset_are_seen(tmp_path):
    source = tf.data.Dataset.range(4)
    dataset = source.shuffle(2).cache().cache(str(tmp_path / "cache"))
    dataset = dataset.map(abs, 2, deterministic=False).map(abs, 2).batch(2, num_parallel_calls=2)
    stages = list(private_tf.stages(dataset, source))[::-1]
    assert "Shuffle" in private_tf.stage_kind(stages[0])
    assert private_tf.stage_kind(stages[5]).endswith("BatchDataset")
    assert [bool(private_tf.cache_file(one)) for one in stages] == [0, 0, 1, 0, 0, 0]
    assert list(map(private_tf.is_unordered, stages)) == [0, 0, 0, 1, 0, 0]
    assert "Abs" in [node.op for node in private_tf.stage_graphs(stages[3])[0].node]
    fed = tf.data.Dataset.from_generator(lambda: [1], output_signature=source.element_spec)
    for ordered in (False, True, None):
        stage = fed.interleave(tf.data.Dataset.range, 2, 1, 2, deterministic=ordered)
        assert private_tf.is_unordered(stage) == (ordered is False)
    files = tf.data.TFRecordDataset(["a", "b"], num_parallel_reads=2)
    assert not any(map(private_tf.is_unordered, private_tf.stages(files)))
    assert private_tf.flat_structure(source) == {"output_shapes": [[]], "output_types": [tf.int64]}
    assert private_tf.any_batch_size(tf.RaggedTensorSpec([3, None])).shape.as_list() == [None, None]


def test_the_eager_seed_acts_as_the_public_one():
    def order():
        return list(tf.data.Dataset.range(20).shuffle(20).as_numpy_iterator())

    tf.random.set_seed(3)
    expected = order()
    private_tf.set_eager_seed(3)
    assert order() == expected != order()


def test_random_numbers_go_on_as_if_nothing_had_been_seeded():
    def draw():
        numbers = random.random(), np.random.rand(), tf.random.uniform(()), keras.random.uniform(())
        return list(map(float, numbers))

    keras.utils.set_random_seed(1)
    expected = [draw(), draw()]
    keras.utils.set_random_seed(1)
    first = draw()
    with preserving_random_state():
        tf.random.uniform(())
        keras.utils.set_random_seed(1)
        draw(), draw()
    assert [first, draw()] == expected


def test_only_a_reused_collective_has_its_key_from_tracing():
    from tensorflow.python.distribute import cross_device_utils

    keys, device = cross_device_utils.CollectiveKeys(), "/device:CPU:0"
    launcher = cross_device_utils.CollectiveReplicaLauncher(
        keys.get_group_key([device]),
        2,
        keys,
        device,
        tf.distribute.experimental.CommunicationOptions(),
    )

    def source_of_key():
        graph = tf.function(lambda: launcher.all_reduce(tf.ones(2))).get_concrete_function().graph
        (collective,) = (op for op in graph.get_operations() if op.type == "CollectiveReduceV2")
        return collective.inputs[3].op.type

    with private_tf.reusing_collectives():
        assert source_of_key() == "Const"
    assert source_of_key() == "Placeholder"
