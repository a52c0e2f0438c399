"""The model file's contract, with NumPy and plain Keras as the oracles."""

import numpy as np
import pyarrow.parquet as pq
import pytest

import trainer
from readers.errors import CorruptDataError, DataprepError
from tests.trainer.runs import IDS, REGRESSION, X, Y, stored, variant, write_shards

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("model-file") / "data")


@pytest.fixture(scope="module")
def trained(data):
    output = data.parent / "trained"
    trainer.train(REGRESSION, data, output, epochs=2, model_params={"units": 5})
    return output


@pytest.fixture(scope="module")
def outputs(trained):
    import keras

    return keras.models.load_model(trained / "model.keras")(X).numpy()[:, 0]


def penalty(trained):
    return 0.01 * np.sum(stored(trained)[0] ** 2)


def train(folder, data, source, **options):
    model = variant(folder, source)
    return trainer.train(model, data, folder / "out", **{"saved_model": False, **options})


def test_evaluation_covers_the_short_last_batch_and_adds_regularisation(data, trained, outputs):
    result = trainer.evaluate(REGRESSION, trained, data, batch_size=33)
    assert result.records == 100
    assert result.metrics == pytest.approx(
        {
            "loss": np.mean((outputs - Y) ** 2) + penalty(trained),
            "error": np.mean(abs(outputs - Y)),
        },
        rel=1e-5,
    )


def test_predictions_keep_the_order_and_their_keys(tmp_path, data, trained, outputs):
    result = trainer.predict(REGRESSION, trained, data, tmp_path / "p.parquet", key_columns="id")
    table = pq.read_table(tmp_path / "p.parquet")
    assert result.records == 100
    np.testing.assert_array_equal(table["id"], IDS)
    np.testing.assert_allclose(table["prediction"], outputs, atol=1e-5)


def test_the_saved_model_serves_the_same_outputs(trained, outputs):
    import tensorflow as tf

    loaded = tf.saved_model.load(trained / "saved_model")
    np.testing.assert_allclose(loaded.serve(X)[:, 0], outputs, atol=1e-5)


def test_a_processor_gets_predictions_from_a_checkpoint_folder(tmp_path, data, trained, outputs):
    source = f"""
        def dataset_fn(dataset, mode, metadata):  # Gives labels even when predicting.
            return dataset.map(parse).map(lambda row: (row["x"], row["y"]))

        class PredictionOutputsProcessor:
            def process(self, predictions, worker_id):
                with open({str(tmp_path / "seen")!r}, "ab") as file:
                    file.write(predictions.tobytes())
    """
    trainer.predict(variant(tmp_path, source), trained / "checkpoints/step-000000008", data)
    np.testing.assert_allclose(np.fromfile(tmp_path / "seen", np.float32), outputs, atol=1e-5)


@pytest.mark.parametrize(
    "source",
    [
        """
        def loss(output, labels):
            return tf.reduce_mean(output - 2 * labels)

        def eval_metrics_fn(predictions, labels):
            return {"gap": tf.reduce_mean(predictions - labels)}
        """,
        """
        def loss(y_true, y_pred):
            return y_pred - 2 * y_true

        def eval_metrics_fn():
            return {"gap": lambda a, b: b - a}
        """,
    ],
    ids=["predictions first", "labels first"],
)
def test_both_orders_and_both_metric_forms(tmp_path, data, trained, outputs, source):
    metrics = trainer.evaluate(variant(tmp_path, source), trained, data, batch_size=33).metrics
    assert metrics == pytest.approx(
        {"loss": np.mean(outputs - 2 * Y) + penalty(trained), "gap": np.mean(outputs - Y)}, rel=1e-5
    )


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("labels, predictions", True),
        ("y, logits", True),
        ("target, x", True),
        ("true_labels, predicted_labels", True),
        ("outputs, y", False),
        ("y_pred, y_true", False),
        ("a, b", None),
        ("y, target", False),
        ("x, y", None),
        ("y, y_", None),
        ("logits, probs", None),
    ],
)
def test_the_order_comes_from_the_names(names, expected):
    from trainer.model.objective import labels_first

    assert labels_first(eval(f"lambda {names}: 0")) is expected


@pytest.mark.parametrize("loss", ["", "loss = keras.losses.MeanSquaredError()"])
def test_weights_weigh_the_loss(tmp_path, data, trained, outputs, loss):
    source = f"""
        {loss}
        def feed(dataset, mode, metadata):
            return dataset.map(parse).map(lambda row: (row["x"], row["y"], row["id"] % 3))
        del dataset_fn
    """
    metrics = trainer.evaluate(variant(tmp_path, source), trained, data).metrics
    expected = np.mean((outputs - Y) ** 2 * (IDS % 3)) + penalty(trained)
    assert metrics["loss"] == pytest.approx(expected, rel=1e-5)


def test_a_subclassed_model_with_several_inputs_and_outputs(tmp_path, data):
    source = """
        class CustomModel(keras.Model):
            def __init__(self, **options):
                super().__init__(**options)
                self.value, self.sign = keras.layers.Dense(1), keras.layers.Dense(1, "sigmoid")

            def call(self, inputs):
                x = tf.concat(inputs, 1)
                return {"value": self.value(x), "sign": self.sign(x)}
        del custom_model

        def dataset_fn(dataset, mode):
            def split(row):
                x = row["x"][:1], row["x"][1:]
                labels = {"value": row["y"], "sign": tf.cast(row["y"] > 3, tf.float32)}
                return x if mode == "prediction" else (x, labels)
            return dataset.map(parse).map(split)

        def loss(labels, predictions):
            sign = keras.losses.binary_crossentropy(labels["sign"], predictions["sign"])
            return keras.losses.mean_squared_error(labels["value"], predictions["value"]) + sign

        def optimizer():
            return keras.optimizers.SGD(0.3)

        def eval_metrics_fn():
            return {"sign": {"accuracy": keras.metrics.BinaryAccuracy()}}
    """
    result = train(tmp_path, data, source, epochs=4, batch_size=10, saved_model=True)
    assert result.metrics["sign_accuracy"] > 0.9
    assert result.saved_model
    trainer.predict(tmp_path / "model.py", tmp_path / "out", data, tmp_path / "p.parquet")
    np.testing.assert_allclose(pq.read_table(tmp_path / "p.parquet")["value"], Y, atol=0.01)


def test_a_models_own_train_step_is_honoured(tmp_path, data):
    source = """
        class Stepper(keras.Model):
            def build(self, shape):
                self.total = self.add_weight((), "zeros")

            def call(self, x):
                return x[:, :1] * 0

            def train_step(self, data):
                x, y = data
                self.total.assign_add(tf.reduce_sum(y))
                return {"loss": self.compute_loss(x, y, self(x)), "total": self.total + 0}

        custom_model = Stepper
    """
    result = train(tmp_path, data, source, batch_size=100)
    assert result.metrics == pytest.approx({"loss": np.mean(Y**2), "total": Y.sum()}, rel=1e-5)
    assert stored(tmp_path / "out")[0] == pytest.approx(Y.sum(), rel=1e-5)


def pipeline(stages):
    return f"""
        plain = dataset_fn
        def dataset_fn(dataset, mode):
            return plain(dataset, mode){stages}
    """


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def loss(a, b): return a - b", "Name the two parameters"),
        ("def loss(labels, predictions): pass", "loss must return a mean"),
        ("del optimizer", "has no `optimizer`"),
        ("del dataset_fn", "has no dataset_fn.*--label"),
        ("def custom_model(): return 3", "must give a Model; it gave a int"),
        ("def custom_model(): return 1 / 0", r"(?s)model.py.*in custom_model.*ZeroDivisionError"),
        ("def eval_metrics_fn(): return ['mae']", "must return a dict"),
        ("def callbacks(): return [keras.callbacks.BackupAndRestore('x')]", "BackupAndRestore"),
        (pipeline(".repeat()"), r"Remove repeat\(\)"),
        (pipeline(".cache('file')"), "caches to a file"),
        (pipeline(".map(lambda *x: x, 2, deterministic=False)"), "deterministic=False"),
        (pipeline(".filter(lambda *_: False)"), "gives no examples"),
        (pipeline(".map(lambda x, y: (x[:2], y))"), r"failed on a batch of float32\[32, 2\]"),
        (
            pipeline(".map(lambda x, y: (tf.debugging.check_numerics(x / 0, 'oh no'), y))"),
            "dataset_fn failed on a record.*oh no",
        ),
    ],
)
def test_a_faulty_file_is_refused_with_the_cause(tmp_path, data, source, message):
    with pytest.raises(DataprepError, match=message):
        train(tmp_path, data, source)


@pytest.mark.parametrize(
    ("stages", "message"),
    [(".shuffle(9)", "shuffles when predicting"), (".skip(1)", "matched with their keys")],
)
def test_predictions_that_would_be_misplaced_are_refused(tmp_path, data, trained, stages, message):
    model = variant(tmp_path, pipeline(stages))
    with pytest.raises(DataprepError, match=message):
        trainer.predict(model, trained, data, tmp_path / "p.csv", key_columns=["id"])
    assert not (tmp_path / "p.csv").exists()


def test_a_readers_error_passes_even_ignore_errors(tmp_path, data):
    from readers import Reader, open_reader

    class Failing(Reader):
        inner = open_reader(data)

        def create_shards(self):
            return self.inner.create_shards()

        def read_records(self, task):
            if task.shard_name.endswith("2.recordio") and task.end > 32:
                raise CorruptDataError("the third shard is damaged")
            return self.inner.read_records(task)

    with pytest.raises(CorruptDataError, match=r"^the third shard is damaged$"):
        train(tmp_path, Failing(), pipeline(".ignore_errors()"))


def test_weights_of_another_model_are_refused(data, trained):
    with pytest.raises(DataprepError, match="don't load into this model"):
        trainer.evaluate(REGRESSION, trained, data, model_params="units=6")


@pytest.mark.slow
def test_a_text_parameter_is_not_stored_and_still_tells_runs_apart(tmp_path, data):
    source = """
        def custom_model(units, activation, hub):
            x = keras.Input((3,), name="x")
            return keras.Model(x, keras.layers.Dense(1)(keras.layers.Dense(units, activation)(x)))
    """
    model, run, params = variant(tmp_path, source), tmp_path / "run", "units=2;activation=relu;hub="
    trainer.train(model, data, run, model_params=params + "SEKRET")
    assert not [
        path for path in run.rglob("*") if path.is_file() and b"SEKRET" in path.read_bytes()
    ]
    with pytest.raises(DataprepError, match="other --model-params"):
        trainer.train(model, data, run, epochs=2, model_params=params + "other")
    assert trainer.train(model, data, run, model_params=params + "SEKRET").resumed_from_step
    with pytest.raises(DataprepError, match=r"with --model-params hub\. .*Give them again"):
        trainer.evaluate(model, run, data)
    assert trainer.evaluate(model, run, data, model_params="hub=rotated").records
