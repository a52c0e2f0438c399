"""The names and arguments that Orca's programs use."""

import functools

import numpy as np
import pandas as pd
import pytest

from readers.errors import DataprepError
from tests.trainer.estimator import models
from tests.trainer.estimator.models import RECORDS, compile_args, linear
from trainer import Estimator, orca
from trainer.estimator.columns import ColumnChoice
from trainer.orca.data.pandas import read_csv

slow = pytest.mark.slow
X, Y = models.line_data()
CLASSES = np.digitize(Y, [0, 2])
WEIGHTS = {0: 3.0, 2: 0.25}


def creator(config, batch_size):
    import tensorflow as tf

    return tf.data.Dataset.from_tensor_slices((X, CLASSES)).batch(batch_size)


def assert_same_weights(estimator, model):
    for ours, theirs in zip(estimator.get_model().get_weights(), model.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize("backend", ["tf2", "horovod"])
def test_from_keras_counts_its_workers(backend):
    estimator = Estimator.from_keras(model_creator=linear, backend=backend, workers_per_node=3)
    assert estimator.num_workers == 3 * orca.RayContext.get().num_ray_nodes == 3


@slow
def test_class_weights_and_the_default_batch_size_equal_keras(tmp_path):
    table = tmp_path / "classes.parquet"
    pd.DataFrame({"x": X.tolist(), "y": CLASSES}).to_parquet(table)
    make = functools.partial(
        Estimator.from_keras,
        model_creator=linear,
        compile_args_creator=compile_args,
        config={"seed": 3},
    )
    model = make().get_model()
    history = model.fit(X, CLASSES, class_weight=WEIGHTS, shuffle=False, verbose=0).history
    unweighted = np.mean((model(X).numpy()[:, 0] - CLASSES) ** 2)
    for data, columns in [(creator, {}), (table, {"feature_cols": "x", "label_cols": "y"})]:
        estimator = make()
        result = estimator.fit(
            data, class_weight=WEIGHTS, validation_data=data, shuffle=False, **columns
        )
        estimator.shutdown()
        assert_same_weights(estimator, model)
        assert result["train_loss"] == pytest.approx(history["loss"][0], rel=1e-5)
        assert result["train_val_loss"] == pytest.approx(unweighted, rel=1e-5)
    with pytest.raises(KeyError, match="train_val_auc"):
        result["train_val_auc"]
    with pytest.raises(DataprepError, match="one label for each example"):
        make().fit(lambda c: creator(c, 8).map(lambda x, y: (x, x)), class_weight=WEIGHTS)


@slow
def test_num_steps_and_validation_freq_limit_the_evaluations():
    import keras

    estimator = Estimator(linear, compile_args, backend="tf2")
    first_rows = np.mean((estimator.get_model()(X[:14]).numpy()[:, 0] - CLASSES[:14]) ** 2)
    result = estimator.evaluate(creator, batch_size=7, num_steps=2)
    assert result["validation_loss"] == result["results"] == pytest.approx(first_rows, rel=1e-5)

    losses = []
    note = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda _, to: losses.append(to.get("val_loss"))
    )
    for frequency in (2, [4]):
        result = estimator.fit(creator, 3, 64, 0, [note], creator, validation_freq=frequency)
        assert result["validation_loss"] == next(filter(None, reversed(losses)))
    assert [epoch for epoch, loss in enumerate(losses, 1) if loss] == [2, 4]


@slow
def test_a_warm_up_asks_for_the_steps_only_if_they_are_unknown():
    from trainer.callbacks import LearningRateWarmupCallback

    def filtered(config, batch_size=1):
        return creator(config, batch_size).filter(lambda x, y: True)

    estimator = Estimator(linear, compile_args)
    with pytest.raises(DataprepError, match="Give the callback steps_per_epoch"):
        estimator.fit(filtered, callbacks=[LearningRateWarmupCallback(0.25)])
    warm_up = LearningRateWarmupCallback(0.25, steps_per_epoch=4)
    assert estimator.fit(filtered, callbacks=[warm_up])["train_lr"] == 0.25
    assert int(estimator.get_model().optimizer.iterations) == 4


@slow
@pytest.mark.system
def test_two_workers_follow_horovods_schedule_for_30_epochs_over_two_calls(tmp_path):
    import keras

    import trainer as hvd

    def note(epoch, logs):
        (tmp_path / f"{epoch:02}.rate").write_text(str(logs["lr"]))

    callbacks = [
        hvd.callbacks.LearningRateWarmupCallback(initial_lr=0.04, warmup_epochs=4),
        hvd.callbacks.LearningRateScheduleCallback(0.04, 0.5, start_epoch=12, end_epoch=21),
        hvd.callbacks.LearningRateScheduleCallback(0.04, 0.05, start_epoch=21),
        keras.callbacks.LambdaCallback(on_epoch_end=note),
    ]
    callbacks[-1].chief_only = True
    estimator = Estimator(linear, compile_args, backend="horovod", workers_per_node=2)
    for epochs in (2, 28):
        # The last batch has one example, so one worker has none to weigh.
        estimator.fit(creator, epochs, 50, callbacks=callbacks, class_weight=WEIGHTS)
    rates = [float(file.read_text()) for file in sorted(tmp_path.glob("*.rate"))]
    expected = [0.025, 0.03, 0.035] + [0.04] * 9 + [0.02] * 9 + [0.002] * 9
    assert rates == pytest.approx(expected, rel=1e-6)


def test_a_pandas_shard_gives_its_columns_exactly():
    grids = np.arange(8, dtype="float32").reshape(2, 2, 2)
    frame = pd.DataFrame(
        {
            "id": pd.array([2**62 + 1, 5], "Int64"),
            "kind": pd.Categorical(["b", "a"]),
            "pair": [[1, 2], [3, 4]],
            "grid": list(grids),
            "y": [0.1, 0.2],
            "gap": [1, np.nan],
            "mixed": [1, "a"],
            "uneven": [np.ones(1), np.ones(2)],
        },
        index=[7, 3],
    )
    features, labels = ColumnChoice.of(["id", "kind", "pair", "grid"], "y").of_shard(frame)
    expected = [[2**62 + 1, 5], ["b", "a"], [[1, 2], [3, 4]], grids.tolist(), [0.1, 0.2]]
    assert [array.tolist() for array in (*features, labels)] == expected
    for name, message in [
        (None, "Name the columns to use in feature_cols"),
        ("gap", "'gap' has nulls"),
        ("mixed", "'mixed' must hold values of one type"),
        ("uneven", "'uneven' must hold values of one type and shape"),
    ]:
        with pytest.raises(DataprepError, match=message):
            ColumnChoice.of(name, "y").of_shard(frame)


@slow
@pytest.mark.system
def test_csv_files_train_and_are_predicted_as_pandas_shards(spark, tmp_path):
    from trainer.callbacks import LearningRateScheduleCallback

    assert orca.init_orca_context(cores=2, init_ray_on_spark=True) is spark.sparkContext
    assert orca.init_nncontext() is orca.OrcaContext.get_spark_context() is spark.sparkContext
    rows = pd.DataFrame(models.numbered_data()[0], columns=["a", "b", "n"]).assign(y=CLASSES)
    for number, part in enumerate([rows[:90], rows[:0], rows[90:]]):
        part.to_csv(tmp_path / f"part-{number}.csv", sep=";", index=False)
    (tmp_path / "_SUCCESS").touch()
    shards, features = read_csv(tmp_path, sep=";"), ["a", "b", "n"]

    estimator = Estimator(models.counting, compile_args)
    fading = LearningRateScheduleCallback(0.1, lambda epoch: 1 - epoch, staircase=False)
    result = estimator.fit(
        shards, callbacks=[fading], class_weight=WEIGHTS, feature_cols=features, label_cols="y"
    )
    assert models.visits(estimator) == [1] * RECORDS
    assert result["train_lr"] == pytest.approx(0.1 / 4)  # The last of four steps.

    echo = Estimator(models.identity, config={"shape": (3,)})
    predicted = echo.predict(shards, feature_cols=features).collect()
    assert np.concatenate([shard["n"] for shard in predicted]).tolist() == list(range(RECORDS))
    echoed = np.concatenate([shard["prediction"] for shard in predicted])
    np.testing.assert_allclose(echoed, rows[features], rtol=1e-6)


def test_a_cluster_to_start_and_a_folder_without_files_are_refused(tmp_path):
    with pytest.raises(DataprepError, match="Run the program with spark-submit"):
        orca.init_orca_context("yarn-client", cores=4, num_nodes=2)
    with pytest.raises(DataprepError, match="holds no files"):
        read_csv(tmp_path)
