"""What only Spark Connect needs tested. test_connect.py runs these, in a client of its server."""

import operator
import os
import time

import numpy as np
import pytest

import dataprep
from dataprep.runtime.engines import start_engine
from dataprep.spark import executors
from readers import DataprepError
from readers.errors import UsageError
from tests.trainer.estimator import models
from tests.trainer.estimator.test_spark import X, frame  # noqa: F401
from trainer import Estimator, XShards, orca

# This is the test's folder here, and the server's own on the executors.
HERE = "/proc/self/cwd"


@pytest.mark.skipif(not os.path.isdir(HERE), reason="needs Linux")
def test_paths_of_the_client_alone_are_refused_before_any_work(spark, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.csv").write_text("id\n1\n")
    dataprep.convert("in.csv", "data", workers=1)
    source, data = f"{HERE}/in.csv", f"{HERE}/data"
    for problem, call in [
        ("can't read .*in.csv", lambda: dataprep.convert(source, "out", engine="spark")),
        ("can't read .*in.csv", lambda: dataprep.read_dataframe(spark, source)),
        ("can't read .*data", lambda: dataprep.stats(data, engine="spark")),
        ("can't read .*data", lambda: dataprep.export(data, "out", engine="spark")),
        ("don't see the output", lambda: dataprep.convert(spark.range(1), f"{HERE}/out")),
    ]:
        with pytest.raises(DataprepError, match=f"{problem}.*Use a URL"):
            call()
        assert not (tmp_path / "out").exists()
    monkeypatch.setattr(executors, "_stamp", lambda path: (1, 2))
    with pytest.raises(DataprepError, match=r"have another file at .*in\.csv"):
        dataprep.convert("in.csv", "out", engine="spark")


def test_other_code_on_the_executors_is_refused(spark, tmp_path, monkeypatch):
    monkeypatch.setattr(executors, "_PACKAGES", ("dataprep",))
    with pytest.raises(DataprepError, match="another version of dataprep"):
        dataprep.convert(spark.range(1), tmp_path / "out")


def test_results_come_while_the_job_runs_and_leaving_frees_its_slots(spark):
    with start_engine("spark", None, None) as engine:
        results = engine.run(operator.call, time.sleep, [0, 600, 600])
        assert next(results) == (0, None)
        results.close()
        assert engine.run_together(lambda host: host.gather(host.ranks[0]), 2) == [[0, 1]] * 2
    assert not spark.getTags()


def test_a_later_rank_that_fails_ends_those_that_wait_for_it(spark):
    def function(host):
        if host.ranks == [1]:
            raise UsageError("no such\n\ncafé")
        host.gather(None)

    with start_engine("spark", None, None) as engine:
        with pytest.raises(UsageError, match=r"^no such\n\ncafé$"):
            engine.run_together(function, engine.default_ranks())
        with pytest.raises(DataprepError, match="has room for 2 tasks"):
            engine.run_together(function, 3)


def test_an_estimator_trains_on_each_row_once_and_predicts(frame):  # noqa: F811
    estimator = Estimator(
        models.counting, models.compile_args, {"batch_size": 16}, workers_per_node=2
    )
    features = ["the.vector", "number"]
    with pytest.raises(DataprepError, match="has no rows"):
        estimator.fit(frame.where("number < 0"), feature_cols=features, label_cols=["y"])
    estimator.fit(frame, epochs=2, feature_cols=features, label_cols=["y"])
    assert models.visits(estimator) == [2] * models.RECORDS
    rows = estimator.predict(frame.coalesce(1), feature_cols=features).collect()
    expected = estimator.get_model()(X).numpy()
    np.testing.assert_allclose([row.prediction.toArray() for row in rows], expected, atol=1e-5)


def test_what_cannot_work_says_so(spark):
    with pytest.raises(DataprepError, match="A source is a path"):
        dataprep.stats(spark.range(1), engine="spark")
    with pytest.raises(DataprepError, match="Spark Connect has only DataFrames"):
        XShards.partition({"x": X})
    with pytest.raises(DataprepError, match="Spark Connect has none"):
        orca.init_orca_context()
