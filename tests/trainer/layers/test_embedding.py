"""trainer.layers.Embedding in one process. Keras's own layer and optimizers are the reference."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from readers.errors import DataprepError

pytestmark = pytest.mark.slow

FIXTURE = Path(__file__).parents[2] / "fixtures" / "embedding-v1"
IDS = np.array([-(2**63), -1, 0, 7, 2**53, 2**53 + 1, 2**63 - 1])


@pytest.fixture(autouse=True, scope="module")
def _frameworks():
    global tf, keras, Embedding, RowTrainer
    import keras
    import tensorflow as tf

    from trainer.layers import Embedding
    from trainer.layers.rows import RowTrainer


def stepper(model, optimizer):
    """Return a function that trains `model` on one batch, and its RowTrainer."""
    variables = model.trainable_variables
    optimizer.build(variables)
    rows = RowTrainer(model, optimizer)

    def step(ids, labels):
        with tf.GradientTape() as tape, rows.recording(tape) as lookups:
            loss = tf.reduce_mean(tf.square(model(ids, training=True) - labels))
        dense, sparse = rows.gradients(tape, loss, variables, lookups)
        # Keras squares the gradients of a repeated ID apart, unless they are summed first.
        dense = [tf.convert_to_tensor(gradient) for gradient in dense]
        optimizer.apply(rows.apply(dense, sparse), variables)

    return step, rows


def two_lookups(layer):
    ids = keras.Input((4,), dtype="int64")
    both = keras.ops.concatenate([layer(ids[:, :2]), layer(ids[:, 2:])], axis=1)
    head = keras.layers.Dense(1, kernel_initializer=keras.initializers.RandomNormal(0, 1, seed=1))
    return keras.Model(ids, head(keras.layers.Flatten()(both)))


def trained(steps=2):
    layer = Embedding(3, seed=5)
    model, optimizer = two_lookups(layer), keras.optimizers.Adam(0.1)
    step, rows = stepper(model, optimizer)
    for _ in range(steps):
        step(IDS[None, :4], 1.0)
    return layer, model, rows


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.9}),
        ("SGD", {"momentum": 0.9, "nesterov": True, "clipvalue": 0.05}),
        ("SGD", {"clipnorm": 0.1}),
        ("SGD", {"global_clipnorm": 0.1, "loss_scale_factor": 4.0}),
        ("Adagrad", {}),
        ("Adam", {}),
        ("Adam", {"amsgrad": True, "beta_2": 0.5}),
        ("AdamW", {"weight_decay": 0.3}),
    ],
)
def test_rows_follow_keras_when_every_row_is_touched(name, settings):
    ours = Embedding(3)
    first = ours(IDS).numpy()
    theirs = keras.layers.Embedding(len(IDS), 3, weights=first)
    models = [two_lookups(ours), two_lookups(theirs)]
    rate = keras.optimizers.schedules.ExponentialDecay(0.1, 2, 0.8)
    steps = [stepper(one, getattr(keras.optimizers, name)(rate, **settings))[0] for one in models]
    random = np.random.default_rng(0)
    for _ in range(6):
        places = random.permutation(np.arange(12) % len(IDS)).reshape(3, 4)
        labels = random.normal(size=(3, 1)).astype("float32")
        steps[0](IDS[places], labels)
        steps[1](places, labels)
    assert np.abs(theirs.embeddings.numpy() - first).max() > 5e-3
    np.testing.assert_allclose(ours(IDS), theirs.embeddings.numpy(), atol=1e-5)
    np.testing.assert_allclose(*(one.layers[-1].kernel.numpy() for one in models), atol=1e-5)


def test_a_step_leaves_untouched_rows_alone_and_evaluation_adds_none():
    layer = Embedding(3)
    model = two_lookups(layer)
    step = tf.function(stepper(model, keras.optimizers.Adam(0.1))[0])
    step(np.array([[1, 2, 3, 4]]), 1.0)
    before = layer([1, 2, 3, 4]).numpy()
    step(np.array([[3, 4, 5, 5]]), 1.0)
    assert (layer([1, 2, 3, 4]).numpy() != before).any(axis=1).tolist() == [0, 0, 1, 1]
    model.predict(np.arange(100, 140).reshape(10, 4), verbose=0)
    assert layer.row_count == 5


def test_a_frozen_layer_keeps_its_rows():
    layer = Embedding(3, trainable=False)
    stepper(two_lookups(layer), keras.optimizers.RMSprop())[0](IDS[None, :4], 1.0)
    assert layer.row_count == 0


@pytest.mark.parametrize(
    "initializer", ["uniform", "random_normal", "truncated_normal", "zeros", "ones"]
)
def test_first_values_are_distributed_as_keras_draws_them(initializer):
    ours = Embedding(8, embeddings_initializer=initializer, seed=0)(np.arange(20_000) << 20).numpy()
    theirs = keras.initializers.get(initializer)((20_000, 8)).numpy()
    cuts = [0.01, 0.1, 0.5, 0.9, 0.99]
    np.testing.assert_allclose(np.quantile(ours, cuts), np.quantile(theirs, cuts), atol=4e-3)
    if ours.std():
        assert np.abs(np.corrcoef(ours.T) - np.eye(8)).max() < 0.04


def test_first_values_depend_on_the_seed_and_the_id_alone():
    rows = Embedding(4, seed=1)(IDS).numpy()
    assert len(np.unique(rows, axis=0)) == len(IDS)
    np.testing.assert_array_equal(Embedding(4, seed=1)(IDS[::-1]), rows[::-1])
    layer = Embedding(4, seed=1)
    np.testing.assert_array_equal(tf.function(layer)(IDS), rows)
    assert not np.array_equal(Embedding(4)(IDS), Embedding(4)(IDS))


def test_round_ids_spread_evenly_over_shards():
    from trainer.layers.initial import shard_of

    for stride in (1, 6, 1000, 2**32):
        counts = np.bincount(shard_of(tf.range(-3000, 3000, dtype=tf.int64) * stride, 3))
        assert len(counts) == 3 and counts.min() > 1800


@pytest.mark.parametrize("combiner", ["sum", "mean", "sqrtn"])
def test_combiners_match_tensorflow_on_dense_ragged_and_sparse_input(combiner):
    ragged = tf.ragged.constant([[3, 1, 3], [], [2], []], tf.int64)
    table = Embedding(2, seed=1)(np.arange(4))
    expected = tf.nn.safe_embedding_lookup_sparse(table, ragged.to_sparse(), combiner=combiner)
    layer = Embedding(2, seed=1, combiner=combiner, mask_zero=True)
    padded = ragged.to_tensor()
    for ids, kind in [
        (padded, {}),
        (ragged, {"ragged": True}),
        (tf.RaggedTensor.from_tensor(padded), {"ragged": True}),
        (ragged.to_sparse(), {"sparse": True}),
    ]:
        source = keras.Input((None,), dtype="int64", **kind)
        model = keras.Model(source, layer(source))
        assert model.output.shape == (None, 2)
        np.testing.assert_allclose(tf.function(model)(ids), expected, atol=1e-7)
    nested = tf.RaggedTensor.from_row_lengths(ragged, [2, 2])
    np.testing.assert_allclose(layer(nested).values, expected, atol=1e-7)
    for ids in (nested.to_sparse(), nested.to_tensor()):
        np.testing.assert_allclose(layer(ids), tf.reshape(expected, (2, 2, 2)), atol=1e-7)
    np.testing.assert_allclose(layer([3, 0]), [table[3], [0, 0]])


def test_without_a_combiner_the_output_keeps_the_shape_and_masks_zero():
    layer = Embedding(2, mask_zero=True)
    ragged = tf.ragged.constant([[3, 1], [2]], tf.int64)
    assert layer(ragged).to_list() == [layer([3, 1]).numpy().tolist(), layer([2]).numpy().tolist()]
    np.testing.assert_array_equal(layer(ragged.to_sparse()), layer(ragged).to_tensor())
    source = keras.Input((None,), dtype="int64")
    model = keras.Model(source, keras.layers.GlobalAveragePooling1D()(layer(source)))
    np.testing.assert_allclose(model(np.array([[2, 0, 0]])), layer([2]))


def test_what_would_train_wrongly_is_refused():
    layer, model, rows = trained()
    with pytest.raises(tf.errors.InvalidArgumentError, match="may have been rounded"):
        layer(np.float32([2**24 + 1]))
    np.testing.assert_array_equal(layer(np.float32([7])), layer([7]))
    with pytest.raises(DataprepError, match="Hash text first"):
        layer(tf.constant(["a"]))
    with pytest.raises(DataprepError, match="GlorotUniform"):
        Embedding(2, embeddings_initializer="glorot_uniform")
    with pytest.raises(DataprepError, match="'max'"):
        Embedding(2, combiner="max")
    with pytest.raises(DataprepError, match="RMSprop"):
        RowTrainer(model, keras.optimizers.RMSprop())
    with pytest.raises(DataprepError, match="use_ema"):
        RowTrainer(model, keras.optimizers.Adam(use_ema=True))
    with pytest.raises(DataprepError, match="restore_best_weights"):
        rows.check_callbacks([keras.callbacks.EarlyStopping(restore_best_weights=True)])
    with (
        pytest.raises(DataprepError, match="no gradient"),
        tf.GradientTape() as tape,
        rows.recording(tape),
    ):
        tf.function(layer)(IDS)
    model.compile("sgd", "mse", jit_compile=False)
    with pytest.raises(DataprepError, match="leave them untrained"):
        model.fit(IDS[None, :4], np.ones(1), verbose=0)


def test_a_checkpoint_holds_rows_and_optimizer_state_in_many_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr("trainer.layers.table._CHUNK_BYTES", 50)
    layer, _, rows = trained()
    rows.save(tmp_path)
    names = sorted(path.name for path in tmp_path.iterdir())
    assert names == ["embedding-0-optimizer.arrow", "embedding-0-rows.arrow"]
    other, _, other_rows = trained(steps=1)
    other.table.write(np.array([99]), np.ones((1, 3)))
    other_rows.restore(tmp_path)
    assert other.row_count == 4
    np.testing.assert_array_equal(other(IDS), layer(IDS))
    np.testing.assert_array_equal(other_rows._state[other].read(IDS), rows._state[layer].read(IDS))
    with pytest.raises(DataprepError, match="3 values for each ID"):
        RowTrainer(two_lookups(Embedding(2))).restore(tmp_path)
    monkeypatch.setattr("trainer.layers.rowfile.VERSION", 0)
    with pytest.raises(DataprepError, match="newer dataprep"):
        rows.restore(tmp_path)


def test_files_of_the_first_format_still_open():
    expected = np.load(FIXTURE / "expected.npy")
    layer, _, rows = trained(steps=0)
    rows.restore(FIXTURE)
    np.testing.assert_allclose(layer(IDS), expected, atol=1e-8)
    saved = keras.saving.load_model(FIXTURE / "model.keras")
    np.testing.assert_allclose(RowTrainer(saved).layers[0](IDS), expected, atol=1e-8)


@pytest.mark.system
def test_the_model_saves_loads_and_serves_without_us(tmp_path):
    _, model, _ = trained()
    ids = np.array([IDS[:4], IDS[3:]])
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_array_equal(loaded(ids), model(ids))
    loaded.export(tmp_path / "export", verbose=False)
    script = (
        "import sys; sys.modules.update(trainer=None, readers=None, dataprep=None)\n"
        "import numpy as np, tensorflow as tf\n"
        "model = tf.saved_model.load('export')\n"
        f"np.save('served.npy', model.serve(np.array({ids.tolist()})))"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, timeout=200)
    np.testing.assert_allclose(np.load(tmp_path / "served.npy"), model(ids), atol=1e-6)
