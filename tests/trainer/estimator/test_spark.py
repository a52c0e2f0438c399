"""The Estimator on DataFrames and XShards."""

import numpy as np
import pytest

from readers.errors import DataprepError
from tests.trainer.estimator import models
from tests.trainer.estimator.models import RECORDS, compile_args, counting
from trainer import Estimator, XShards

pytestmark = [pytest.mark.slow, pytest.mark.system]

X, Y = models.numbered_data()


@pytest.fixture
def frame(spark):
    from pyspark.ml.linalg import Vectors

    def vector(row):
        return Vectors.dense(row[:2]) if row[2] % 2 else Vectors.sparse(2, enumerate(row[:2]))

    rows = [
        (vector(x), x[2], y, f"row {x[2]:.0f}") for x, y in zip(X.tolist(), Y.tolist(), strict=True)
    ]
    return spark.createDataFrame(rows, ["the.vector", "number", "y", "note"])


@pytest.fixture
def uneven(spark):
    bounds = [(0, 0), (0, 99), (99, 100), (100, 101)]
    shards = [{"x": X[start:end], "y": Y[start:end]} for start, end in bounds]
    return XShards(spark.sparkContext.parallelize(shards, 3))


@pytest.fixture
def collected(spark, monkeypatch):
    """Record the size of everything that Spark hands to the driver."""
    import pickle

    from pyspark import RDD

    sizes = []
    for owner in (RDD, type(spark.range(0))):

        def collect(self, original=owner.collect):
            result = original(self)
            sizes.append(len(pickle.dumps(result)))
            return result

        monkeypatch.setattr(owner, "collect", collect)
    return sizes


def test_a_dataframe_with_vectors_trains_on_each_row_once(frame):
    estimator = Estimator(counting, compile_args, {"batch_size": 16}, workers_per_node=2)
    columns = {"feature_cols": ["the.vector", "number"], "label_cols": ["y"]}
    # One validation row leaves a worker with none.
    result = estimator.fit(frame, epochs=4, validation_data=frame.where("number = 7"), **columns)
    assert models.visits(estimator) == [4] * RECORDS
    assert models.true_loss(estimator) < 0.05
    error = estimator.get_model()(X[7:8]).numpy().item() - Y[7]
    assert result["validation_mae"] == pytest.approx(abs(error), abs=1e-5)

    rows = estimator.predict(frame, feature_cols=columns["feature_cols"]).collect()
    expected = estimator.get_model()(X).numpy()
    np.testing.assert_allclose([row.prediction.toArray() for row in rows], expected, atol=1e-5)


def test_uneven_shards_train_on_each_row_once_and_stay_off_the_driver(uneven, collected, tmp_path):
    def pad(shard, width):
        return {**shard, "x": np.pad(shard["x"], [(0, 0), (0, width)])}

    # 4 MB, which is several chunks.
    wide = uneven.transform_shard(pad, 10_000)
    estimator = Estimator(counting, compile_args, {"batch_size": 16}, workers_per_node=2)
    estimator.fit(wide, epochs=4)
    assert models.visits(estimator) == [4] * RECORDS
    alone = Estimator(counting, compile_args, {"batch_size": 16})
    alone.load(estimator.save(tmp_path / "state"))
    loss = alone.evaluate(wide)["validation_loss"]
    assert loss == pytest.approx(models.true_loss(estimator), rel=1e-3)
    assert loss < 0.05
    assert 0 < sum(collected) < 20_000


def test_an_identity_model_gives_each_row_its_own_input(spark, frame, uneven):
    estimator = Estimator(models.identity, config={"shape": (3,)})
    predicted = estimator.predict(frame.repartition(3), 7, feature_cols=["the.vector", "number"])
    assert predicted.columns == [*frame.columns, "prediction"]
    by_note = {row.note: row.prediction.toArray().tolist() for row in predicted.collect()}
    assert by_note == {f"row {number}": x for number, x in enumerate(X.tolist())}
    assert estimator.predict(frame.limit(0), feature_cols="number").collect() == []

    shards = estimator.predict(uneven, 7).collect()
    assert [shard["prediction"].shape for shard in shards] == [(0, 3), (99, 3), (1, 3), (1, 3)]
    np.testing.assert_array_equal(np.concatenate([shard["prediction"] for shard in shards]), X)
    np.testing.assert_array_equal(np.concatenate([shard["y"] for shard in shards]), Y)


def test_several_outputs_become_a_struct(spark):
    def model_creator(config):
        import keras

        grid = keras.Input((2, 2), dtype="int64")
        return keras.Model(grid, {"grid": grid + 0, "sum": keras.ops.sum(grid, (1, 2))})

    grids = spark.range(3).selectExpr("array(array(id, 1), array(2, 3)) as grid")
    rows = Estimator(model_creator).predict(grids, feature_cols="grid").collect()
    expected = [{"grid": [[n, 1], [2, 3]], "sum": n + 6} for n in range(3)]
    assert [row.prediction.asDict() for row in rows] == expected


def test_bad_rows_are_reported_without_a_java_stack_trace(spark, frame):
    estimator = Estimator(models.linear, compile_args, {"batch_size": 4})
    gaps = frame.selectExpr("if(number = 50, null, `the.vector`) as v", "y")
    with pytest.raises(DataprepError) as raised:
        estimator.fit(gaps, feature_cols="v", label_cols="y")
    assert str(raised.value) == (
        "Column 'v' has nulls, which a model can't take. Fill them or drop their rows."
    )
    with pytest.raises(DataprepError, match=r"no column 'w'\. The columns are: 'v', 'y'"):
        estimator.fit(gaps, feature_cols="w", label_cols="y")
    with pytest.raises(DataprepError, match="already has 'prediction'"):
        estimator.predict(gaps.withColumnRenamed("y", "Prediction"), feature_cols="v")


def test_partition_cuts_nested_arrays_in_order(spark):
    shards = XShards.partition({"x": [X, X[:, 0]], "y": Y}, 4)
    assert shards.num_partitions() == 4
    parts = shards.collect()
    assert [len(part["y"]) for part in parts] == [25, 25, 25, 26]
    np.testing.assert_array_equal(np.concatenate([part["x"][0] for part in parts]), X)
