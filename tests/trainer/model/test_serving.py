"""What a finished run leaves: `predict`, `model.keras` and every endpoint give the same answers."""

import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import trainer
from readers.errors import DataprepError
from tests.trainer.runs import IDS, X, Y, variant, write_shards

pytestmark = pytest.mark.slow

AUGMENTING = """
    def layers():
        return [
            keras.layers.RandomFlip(),
            keras.layers.RandomTranslation(0.3, 0.3),
            keras.layers.Flatten(),
            keras.layers.Dropout(0.5),
            keras.layers.Dense(1),
        ]

    def dataset_fn(dataset, mode):
        image = lambda x: (x[:, None] * tf.range(3.0))[..., None]
        return dataset.map(parse).map(lambda row: (image(row["x"]), row["y"]))
"""
SEQUENTIAL = """
    def custom_model():
        return keras.Sequential([keras.Input((3, 3, 1), name="image"), *layers()])
"""
# Its `call` has no `training`, so Keras's own predict_step would leave the augmentation on.
SUBCLASSED = """
    class custom_model(keras.Model):
        def __init__(self):
            super().__init__()
            self.chain = layers()

        def call(self, x):
            for layer in self.chain:
                x = layer(x)
            return x
"""
TABULAR = """
    del dataset_fn

    def custom_model():
        inputs = {
            "Home Town": keras.Input((1,), dtype="string", name="Home Town"),
            "class": keras.Input((1,), dtype="int64", name="class"),
            "Age": keras.Input((1,), name="Age"),
            "Age_missing": keras.Input((1,), name="Age_missing"),
        }
        town = keras.layers.StringLookup(vocabulary=["a", "b"], output_mode="one_hot")
        kind = keras.layers.IntegerLookup(vocabulary=[1, 2], output_mode="one_hot")
        age = keras.layers.Normalization(mean=1.0, variance=4.0)(inputs["Age"])
        columns = [town(inputs["Home Town"]), kind(inputs["class"]), age, inputs["Age_missing"]]
        row = keras.ops.concatenate([keras.ops.cast(one, "float32") for one in columns], 1)
        return keras.Model(inputs, keras.layers.Dense(1)(row))

    loss = keras.losses.MeanSquaredError()
"""
RAGGED = """
    from trainer.layers import Embedding

    def custom_model():
        ids = keras.Input((None,), dtype="int64", ragged=True, name="ids")
        x = keras.Input((3,), name="x")
        rows = Embedding(1, combiner="sum")(ids)
        return keras.Model([x, ids], {"rows": rows, "sum": rows + keras.layers.Dense(1)(x)})

    def dataset_fn(dataset, mode):
        ids = lambda n: tf.RaggedTensor.from_row_lengths(tf.range(n % 3), [n % 3])
        examples = dataset.map(parse).map(lambda row: (row["x"], ids(row["id"]), row["y"]))
        pair = lambda features, y: features if mode == "prediction" else (features, y)
        return examples.batch(1).map(lambda x, i, y: pair((x, i.merge_dims(0, 1)), y)).unbatch()

    def loss(labels, predictions):
        return tf.square(labels - predictions["sum"])[:, 0]

    del eval_metrics_fn
"""


@pytest.fixture(autouse=True, scope="module")
def _frameworks():
    global tf, keras
    import keras
    import tensorflow as tf


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("serving") / "data")


def train_and_predict(folder, source, data, **options):
    """Return the SavedModel, and what `predict` wrote."""
    model = variant(folder, source)
    result = trainer.train(model, data, folder / "out", **options)
    trainer.predict(model, folder / "out", data, folder / "p.parquet")
    return tf.saved_model.load(result.saved_model), pq.read_table(folder / "p.parquet")


def assert_agree(expected, *answers):
    assert np.std(expected) > 0.01
    for answer in answers:
        np.testing.assert_allclose(np.ravel(answer), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "name"),
    [(SEQUENTIAL, "image"), (SUBCLASSED, "features")],
    ids=["sequential", "subclassed"],
)
def test_an_augmenting_model_is_served_without_its_augmentation(tmp_path, data, kind, name):
    served, table = train_and_predict(tmp_path, AUGMENTING + kind, data)
    images = tf.constant((X[:, :, None] * np.arange(3, dtype="float32"))[..., None])
    named = served.signatures["serving_default"](**{name: images})
    assert list(named) == ["prediction"]
    expected = table["prediction"].to_numpy()
    assert_agree(expected, served.serve(images), served.serve(images), named["prediction"])
    scores = trainer.evaluate(tmp_path / "model.py", tmp_path / "out", data).metrics
    assert scores["error"] == pytest.approx(np.mean(abs(expected - Y)), rel=1e-5)
    if kind is SEQUENTIAL:
        assert_agree(
            expected, keras.saving.load_model(tmp_path / "out/model.keras")(images, training=False)
        )


def test_a_tabular_model_is_served_by_column_and_from_examples(tmp_path):
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

    towns, kinds, known = np.array(["a", "b", "c"])[IDS % 3], IDS % 4, IDS % 5 > 0
    ages = pa.array(X[:, 0], mask=~known)
    labels = pa.array(Y, mask=IDS == 0)
    rows = pa.table({"Home Town": towns, "class": kinds, "Age": ages, "unused": IDS, "y": labels})
    pq.write_table(rows, tmp_path / "rows.parquet")
    served, table = train_and_predict(tmp_path, TABULAR, tmp_path / "rows.parquet", label="y")

    columns = {"Home Town": towns, "class": kinds, "Age": X[:, 0] * known}
    columns["Age_missing"] = np.float32(~known)
    features = {name: tf.constant(column[:, None]) for name, column in columns.items()}
    names = {"Home Town": "Home_Town", "class": "class_"}
    graph = SavedModel.FromString((tmp_path / "out/saved_model/saved_model.pb").read_bytes())
    declared = graph.meta_graphs[0].signature_def["serving_default"]  # What a server offers.
    assert set(declared.inputs) == {names.get(name, name) for name in columns}
    by_name = served.signatures["serving_default"](
        **{names.get(k, k): v for k, v in features.items()}
    )
    examples = []
    for number in IDS:  # As a client writes them: with no label, and no feature for a null.
        feature = (example := tf.train.Example()).features.feature
        feature["Home Town"].bytes_list.value.append(towns[number].encode())
        feature["class"].int64_list.value.append(kinds[number])
        if known[number]:
            feature["Age"].float_list.value.append(X[number, 0])
        examples.append(example.SerializeToString())
    assert_agree(
        table["prediction"].to_numpy(),
        keras.saving.load_model(tmp_path / "out/model.keras")(features),
        served.serve(features),
        by_name["prediction"],
        served.serve_examples(examples)["prediction"],
        served.signatures["serve_examples"](examples=tf.constant(examples))["prediction"],
    )


def test_ragged_inputs_and_several_outputs_are_named(tmp_path, data):
    served, table = train_and_predict(tmp_path, RAGGED, data)
    ids = tf.ragged.range(IDS % 3)
    tensors = {"x": tf.constant(X), "ids_values": ids.values, "ids_row_splits": ids.row_splits}
    named = served.signatures["serving_default"](**tensors)
    assert sorted(named) == sorted(table.column_names) == ["rows", "sum"]
    for name in named:
        assert_agree(table[name].to_numpy(), named[name], served.serve((X, ids))[name])


def test_an_export_that_differs_fails_the_run_and_replaces_nothing(tmp_path, data, caplog):
    source = """
        class Odd(keras.Layer):
            def call(self, x):
                return {}

        def custom_model():
            return keras.Sequential([keras.Input((3,)), keras.layers.Dense(1), Odd()])
    """
    random = variant(tmp_path, source.format("x + tf.random.normal(tf.shape(x))"))
    assert trainer.train(random, data, tmp_path / "out").saved_model
    assert "random even with training=False" in caplog.text
    shutil.copytree(tmp_path / "out", tmp_path / "before")
    frozen = variant(tmp_path, source.format("x + (1 if tf.executing_eagerly() else 0)"))
    with pytest.raises(DataprepError, match="serve gives another 'prediction'"):
        trainer.train(frozen, data, tmp_path / "out", epochs=2)
    for name in ("model.keras", "saved_model/fingerprint.pb"):
        assert (tmp_path / "out" / name).read_bytes() == (tmp_path / "before" / name).read_bytes()


def test_an_export_that_is_impossible_or_depends_on_its_batch_fails_the_run(tmp_path, data):
    source = """
        class Odd(keras.Layer):
            def call(self, x):
                return {}

            def compute_output_shape(self, shape):
                return shape

        def custom_model():
            return keras.Sequential([keras.Input((3,)), Odd(), keras.layers.Dense(1)])
    """
    model = variant(tmp_path, source.format("x - tf.reduce_mean(x, 0)"))
    with pytest.raises(DataprepError, match="another 'prediction' alone than in a batch"):
        trainer.train(model, data, tmp_path / "a")
    assert not (tmp_path / "a/model.keras").exists()
    python = "tf.ensure_shape(tf.numpy_function(abs, [x], tf.float32), x.shape)"
    with pytest.raises(DataprepError, match=r"calls Python.*--no-saved-model"):
        trainer.train(variant(tmp_path, source.format(python)), data, tmp_path / "b")
    assert (tmp_path / "b/model.keras").exists() and not (tmp_path / "b/saved_model").exists()


def test_odd_inputs_and_outputs_are_exported_and_python_is_not(tmp_path):
    from trainer.model import serving

    class Odd(keras.Model):
        def call(self, inputs):
            rows = inputs["A"] - inputs["a"]
            if self.name == "python":
                return tf.numpy_function(abs, [rows], tf.float32)
            return {"ragged": tf.RaggedTensor.from_tensor(rows), "text": tf.as_string(rows)}

    features = {"A": tf.constant(X), "a": tf.ones_like(X)}
    spec = dict.fromkeys(features, tf.TensorSpec([None, 3]))
    (model := Odd())(features)
    serving.export(model, spec, None, tmp_path)
    serving.check_export(tmp_path, model, spec, features, None)
    named = tf.saved_model.load(tmp_path).signatures["serving_default"](A=X, a_=np.ones_like(X))
    np.testing.assert_array_equal(named["ragged"].to_tensor(), X - 1)
    (model := Odd(name="python"))(features)
    with pytest.raises(DataprepError, match="calls Python"):
        serving.export(model, spec, None, tmp_path / "python")
