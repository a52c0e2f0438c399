"""The Estimator in the caller's process, with Keras's own `fit` as the oracle."""

import json
import random
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dataprep
from readers import open_reader
from readers.errors import DataprepError
from tests.trainer.estimator import models
from tests.trainer.estimator.models import RECORDS, compile_args, linear
from trainer import Estimator

slow = pytest.mark.slow
X, Y = models.line_data()
COLUMNS = {"feature_cols": ["a", "b"], "label_cols": ["y"]}
SAVED = Path(__file__).parents[2] / "fixtures" / "estimator-v1.zip"


def creator(config):
    import tensorflow as tf

    return tf.data.Dataset.from_tensor_slices((X, Y)).batch(config["batch_size"])


def unbatched(config):
    return creator(config).unbatch()


def dataset_fn(rows, mode):
    import tensorflow as tf

    return rows.map(lambda row: (tf.stack([row["a"], row["b"]]), row["y"]))


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    path = tmp_path_factory.mktemp("estimator") / "line.parquet"
    columns = {"a": X[:, 0], "b": X[:, 1], "y": Y, "gaps": [None] + [1] * (RECORDS - 1)}
    pq.write_table(pa.table(columns), path, row_group_size=30)
    return path


@pytest.fixture(scope="module")
def kinds(table):
    dataprep.convert([table], table.with_name("dataset"), workers=1)
    return {
        "table": (table, COLUMNS),
        "dataset": (str(table.with_name("dataset")), COLUMNS),
        "reader": (open_reader(table, columns=["a", "b", "y"]), {"dataset_fn": dataset_fn}),
        "creator": (creator, {}),
        "unbatched": (unbatched, {}),
    }


@slow
@pytest.mark.parametrize("kind", ["table", "dataset", "reader", "creator", "unbatched"])
def test_each_kind_of_data_lowers_the_loss_and_is_predicted_in_order(kinds, kind):
    data, options = kinds[kind]
    estimator = Estimator(linear, compile_args, {"batch_size": 16})
    untrained = np.mean((estimator.get_model()(X).numpy()[:, 0] - Y) ** 2)
    before = estimator.evaluate(data, **options)["validation_loss"]
    assert before == pytest.approx(untrained, rel=1e-5)
    result = estimator.fit(data, epochs=5, validation_data=data, **options)
    assert list(result) == ["train_loss", "train_mae", "validation_loss", "validation_mae"]
    assert result["validation_loss"] < before / 100

    options = {key: value for key, value in options.items() if key != "label_cols"}
    echoed = Estimator(models.identity, config={"shape": (2,)}).predict(data, 7, **options)
    np.testing.assert_array_equal(echoed, X)


@slow
def test_calls_and_saved_files_carry_on_as_one_keras_fit(tmp_path):
    import keras

    def schedule():
        return [keras.callbacks.LearningRateScheduler(lambda epoch, _: 0.02 / (epoch + 1))]

    first = Estimator(linear, compile_args)
    reference = first.get_model()
    history = reference.fit(X, Y, 16, 3, 0, schedule(), shuffle=False).history

    first.fit(creator, batch_size=16, callbacks=schedule())
    first.fit(creator, data_config={"batch_size": 16}, callbacks=schedule())
    second = Estimator(linear, compile_args, {"batch_size": 999})
    second.load(first.save(tmp_path / "new" / "state"))
    result = second.fit(creator, batch_size=16, callbacks=schedule())
    assert result["train_loss"] == pytest.approx(history["loss"][-1], rel=1e-5)
    model = second.get_model()
    for ours, theirs in zip(
        model.weights + model.optimizer.variables,
        reference.weights + reference.optimizer.variables,
        strict=True,
    ):
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), atol=1e-6)


@slow
def test_epochs_of_a_few_steps_go_on_through_the_data():
    import keras
    import tensorflow as tf

    def numbered(config):
        return tf.data.Dataset.from_tensor_slices(models.numbered_data()).batch(10)

    estimator = Estimator(models.counting, compile_args, {"batch_size": 10})
    # 11 batches make epochs of 5, 5 and 1, and the fourth starts again.
    estimator.fit(numbered, epochs=4, steps_per_epoch=5)
    assert models.visits(estimator) == [2] * 50 + [1] * 51

    seen = []
    watch = keras.callbacks.LambdaCallback(
        on_test_batch_end=lambda number, logs: seen.append(number), on_test_end=seen.append
    )
    result = estimator.evaluate(lambda c: numbered(c).repeat(), steps=2, callbacks=[watch])
    assert seen == [0, 1, {"loss": result["validation_loss"], "mae": result["validation_mae"]}]
    with pytest.raises(DataprepError, match="repeats without end"):
        estimator.fit(lambda config: numbered(config).repeat())


@slow
def test_columns_reach_the_inputs_of_their_name_and_embedding_rows_carry_over(tmp_path):
    import keras

    from trainer.layers import Embedding

    def model_creator(config):
        inputs = {
            "user": keras.Input((), dtype="int64", name="user"),
            "a": keras.Input((1,), name="a"),
        }
        return keras.Model(inputs, Embedding(1)(inputs["user"]) + inputs["a"])

    users = np.array([2**62 + 1, 2**62 + 2] * 8)
    path = tmp_path / "users.parquet"
    pq.write_table(pa.table({"user": users, "a": np.ones(16), "y": [3.0, -2.0] * 8}), path)
    estimator = Estimator(model_creator, compile_args, {"batch_size": 4})
    for _ in range(2):
        estimator.fit(path, epochs=4, feature_cols=["a", "user"], label_cols="y")
    predictions = estimator.predict(path, feature_cols=["user", "a"])
    np.testing.assert_allclose(predictions[:, 0], [3, -2] * 8, atol=0.02)


@slow
def test_the_callers_random_numbers_are_left_alone():
    import keras
    import tensorflow as tf

    estimator = Estimator(linear, compile_args, {"batch_size": 16})

    def draws_after(call):
        keras.utils.set_random_seed(5)
        call()
        return random.random(), np.random.rand(), float(tf.random.uniform(()))

    assert draws_after(lambda: estimator.fit(creator)) == draws_after(lambda: None)


@slow
def test_several_labels_reach_the_outputs_of_their_name(table):
    import keras

    def model_creator(config):
        x = keras.Input((2,))
        model = keras.Model(x, {name: keras.layers.Dense(1, name=name)(x) for name in ("y", "a")})
        model.compile(keras.optimizers.SGD(0.3), {"y": "mse", "a": "mse"})
        return model

    estimator = Estimator(model_creator, config={"batch_size": 16})
    result = estimator.fit(table, 8, feature_cols=["a", "b"], label_cols=["a", "y"])
    assert set(result) == {"train_loss", "train_a_loss", "train_y_loss"}
    predictions = estimator.predict(table, feature_cols=["a", "b"])
    np.testing.assert_allclose(predictions["y"][:, 0], Y, atol=0.01)
    np.testing.assert_allclose(predictions["a"][:, 0], X[:, 0], atol=0.01)


@slow
def test_a_failed_call_is_explained_and_changes_nothing(table):
    import keras

    estimator = Estimator(linear, compile_args, {"batch_size": 16})
    estimator.fit(creator)
    weights = estimator.get_model().get_weights()
    crash = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: 1 / 0)
    for data, options, message in [
        (creator, {"callbacks": [crash]}, "ZeroDivisionError"),
        (table, {}, "Name the columns to use in feature_cols. The data has: a, b, y"),
        (table, {**COLUMNS, "label_cols": "z"}, "no column 'z'"),
        (table, {**COLUMNS, "label_cols": "gaps"}, "'gaps' has nulls"),
        (lambda config: [1], {}, "must give a Dataset"),
        (lambda config: creator(config).take(0), {}, "is empty"),
    ]:
        with pytest.raises(DataprepError, match=message):
            estimator.fit(data, **options)
    np.testing.assert_equal(estimator.get_model().get_weights(), weights)
    with pytest.raises(DataprepError, match="compile_args_creator"):
        Estimator(linear).fit(creator, batch_size=4)


@slow
def test_a_file_of_the_first_format_still_opens():
    estimator = Estimator(linear, compile_args)
    estimator.load(SAVED)
    model = estimator.get_model()
    np.testing.assert_allclose(model(X).numpy()[:, 0], Y, atol=0.01)
    assert int(model.optimizer.iterations) == 70

    other = Estimator(models.counting, compile_args)
    other.load(SAVED)
    with pytest.raises(DataprepError, match="Use the model and the options"):
        other.get_model()


def test_a_newer_damaged_or_foreign_file_is_refused(tmp_path):
    estimator, path = Estimator(linear), tmp_path / "state"
    for members, message in [
        ({"estimator.json": json.dumps({"version": 2})}, "Upgrade dataprep"),
        ({"estimator.json": json.dumps({"version": 1}), "../escape": ""}, "holds '../escape'"),
        ({"config.json": "{}"}, "not written by Estimator.save"),
    ]:
        with zipfile.ZipFile(path, "w") as archive:
            for name, text in members.items():
                archive.writestr(name, text)
        with pytest.raises(DataprepError, match=message):
            estimator.load(path)
    flipped = bytearray(SAVED.read_bytes())
    flipped[500] ^= 1
    path.write_bytes(flipped)
    with pytest.raises(DataprepError, match="is damaged"):
        estimator.load(path)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Estimator(linear, backend="ray"), 'backend must be "tf"'),
        (lambda: Estimator(linear, workers_per_node=0), "workers_per_node must be"),
        (lambda: Estimator(None), "model_creator must be a function"),
        (lambda: Estimator(linear).fit(creator, class_weight=[1, 2]), "class_weight must map"),
        (lambda: Estimator(linear).fit(creator, class_weight={"a": 1}), "class_weight must map"),
        (lambda: Estimator(linear).fit(creator, class_weight={0: -1}), "class_weight must map"),
        (lambda: Estimator(linear).fit(creator, validation_freq=0), "validation_freq must be"),
        (lambda: Estimator(linear).evaluate(creator, num_steps=0), "num_steps must be"),
        (lambda: Estimator(linear).evaluate(creator, num_steps=1, steps=2), "Give one of them"),
        (lambda: Estimator(linear).fit(creator, 0, 8), "epochs must be"),
        (lambda: Estimator(linear).fit((X, Y), 1, 8), r"XShards\.partition"),
        (lambda: Estimator(linear, workers_per_node=3).fit(creator, 1, 2), "can't share 2"),
        (lambda: Estimator(linear).fit(creator, 1, 8, dataset_fn=dataset_fn), "only to a path"),
        (lambda: Estimator(linear).fit(creator, 1, 8, **COLUMNS), "Leave feature_cols"),
        (lambda: Estimator(linear).save("anywhere"), "nothing to save"),
    ],
)
def test_a_mistaken_call_is_refused_at_once(call, message):
    with pytest.raises(DataprepError, match=message):
        call()


@slow
def test_a_split_dataset_trains_on_one_split_and_validates_on_the_other(tmp_path):
    x, y = models.numbered_data()
    pq.write_table(
        pa.table({"x": x.tolist(), "y": y, "id": range(RECORDS)}), tmp_path / "rows.parquet"
    )
    out = tmp_path / "out"
    dataprep.convert(
        tmp_path / "rows.parquet", out, split="train=0.7,val=0.3", split_key="id", workers=1
    )
    estimator = Estimator(models.counting, compile_args, {"batch_size": 16})
    columns = {"feature_cols": "x", "label_cols": "y"}
    result = estimator.fit(out, **columns)
    held_out = Estimator(models.identity, config={"shape": (3,)})
    held_out = held_out.predict(out / "val", feature_cols="x")[:, 2]
    assert 0 < len(held_out) < RECORDS
    assert models.visits(estimator) == [number not in held_out for number in range(RECORDS)]
    assert result.items() >= estimator.evaluate(out / "val", **columns).items()
    with pytest.raises(DataprepError, match="must not be mixed"):
        estimator.evaluate(out, **columns)
